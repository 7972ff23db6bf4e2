# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium>=1.4", "matplotlib>=3.11", "numpy>=2.4", "tyro>=1.0.17", "wandb>=0.32"]
# ///
"""Tabular Q-learning (Watkins, 1989), the root of the lineage, and Double Q-learning (van Hasselt, 2010).

Keep one number per state and action. After each step, move it towards the reward plus the best next value:

    Q(s, a) += α · (r + γ · max_a' Q(s', a') − Q(s, a))

The max describes the greedy policy, whichever policy acted, so the agent may explore while it learns the optimum.
A max over noisy estimates is too high on average. --double keeps two tables: one picks a', the other values it.

    python algos/q_learning.py --env-id CliffWalking-v1
"""

import sys
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import tyro
from matplotlib.figure import Figure
from numpy.typing import NDArray

Array = NDArray[Any]  # shapes: T tables (one, or two with --double), S states, A actions
Env = gym.Env[Any, Any]


def integer(words: list[str]) -> int:
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(float(words[0]))


Int = Annotated[  # an integer flag that also takes 1e5
    int, tyro.constructors.PrimitiveConstructorSpec(1, "INT", integer, lambda x: type(x) is int, lambda x: [str(x)])
]


@dataclass
class Args:
    env_id: str = "FrozenLake-v1"
    """a Gymnasium environment with discrete observations and actions; your own is module:Name-v0"""
    total_timesteps: Int = 300_000
    """steps to train for"""
    seed: Int = 1
    """seeds the agent and the environment"""
    run_dir: Path | None = None
    """a new or empty folder for the plot and the table (default: a new one under runs/)"""
    double: bool = False
    """Double Q-learning"""
    learning_rate: float = 0.1
    """the step size α"""
    gamma: float = 0.99
    """the discount γ"""
    start_e: float = 1.0
    """the chance ε of a random action at the start"""
    end_e: float = 0.1
    """ε once it has decayed"""
    exploration_steps: Int = 150_000
    """steps over which ε decays"""
    eval_episodes: Int = 100
    """greedy episodes after training (0 turns evaluation off)"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "dqn-lineage"
    """the project to log to"""
    wandb_entity: str | None = None
    """the team or user that owns the project"""

    def __post_init__(self) -> None:
        for name in ("learning_rate", "gamma", "start_e", "end_e"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"--{name.replace('_', '-')} must be between 0 and 1")
        for name, least in {"total_timesteps": 1, "seed": 0, "exploration_steps": 0, "eval_episodes": 0}.items():
            if getattr(self, name) < least:
                raise ValueError(f"--{name.replace('_', '-')} must be at least {least}")


def epsilon_greedy(values: Array, epsilon: float, rng: np.random.Generator) -> Any:
    """With chance ε any action, otherwise a best one; ties are broken at random. (..., A) -> (...)"""
    explore = rng.random((*values.shape[:-1], 1)) < epsilon
    candidates = explore | (values == values.max(-1, keepdims=True))
    return (candidates + rng.random(values.shape)).argmax(-1)


def update(q: Array, transition: tuple[Any, ...], learning_rate: float, rng: np.random.Generator) -> None:
    """Learn from a transition (or arrays of them, in distinct states), changing the tables q (T, S, A) in place."""
    state, action, reward, next_state, discount = transition  # the discount is γ, or 0 after a termination
    learner = rng.integers(len(q), size=np.shape(state))  # a coin flip between two tables
    judge = len(q) - 1 - learner  # the other table; a lone table judges its own choice, which is the max
    best = epsilon_greedy(q[learner, next_state], 0, rng)
    target = reward + discount * q[judge, next_state, best]
    q[learner, state, action] += learning_rate * (target - q[learner, state, action])


def exact_values(model: Any, gamma: float) -> Array | None:
    """Q* (S, A) by value iteration, or None if that does not settle, as can happen with γ = 1.

    model[s][a] lists the outcomes (probability, next state, reward, terminated), like Gymnasium's env.unwrapped.P.
    """
    rows = [(s, a, *outcome) for s in range(len(model)) for a in range(len(model[s])) for outcome in model[s][a]]
    state, action, chance, next_state, reward, terminated = map(np.array, zip(*rows, strict=True))
    q = np.zeros((len(model), len(model[0])))
    for _ in range(100_000):
        previous, q = q, np.zeros_like(q)
        np.add.at(q, (state, action), chance * (reward + gamma * (1 - terminated) * previous.max(1)[next_state]))
        if np.abs(q - previous).max() < 1e-12:
            return q
    return None


def train(args: Args) -> Array:
    """Returns the learned values (S, A)."""
    env, shape, exact = make_env(args)
    folder, tracker = start_run(args)
    rng = np.random.default_rng(args.seed)
    q = np.zeros((2 if args.double else 1, *shape))
    visited = np.zeros(shape[0], bool)  # errors count these states only: nobody ever acts in a hole or on the goal
    rows: list[dict[str, float]] = []

    state, _ = env.reset(seed=args.seed)
    for step in range(1, args.total_timesteps + 1):
        epsilon = args.end_e + (args.start_e - args.end_e) * max(0, 1 - step / max(args.exploration_steps, 1))
        action = epsilon_greedy(q[:, state].sum(0), epsilon, rng)
        next_state, reward, terminated, truncated, _ = env.step(action)
        discount = 0 if terminated else args.gamma  # a time limit is no part of the task, so it still bootstraps
        update(q, (state, action, reward, next_state, discount), args.learning_rate, rng)
        visited[state] = True
        state = env.reset()[0] if terminated or truncated else next_state

        if step % max(args.total_timesteps // 100, 1) == 0 or step == args.total_timesteps:
            row = {"global_step": step, "charts/epsilon": epsilon}
            if returns := env.get_wrapper_attr("return_queue"):
                row["charts/episodic_return"] = float(np.mean(returns))  # of the last 100 episodes
            if exact is not None:
                error = (q.mean(0) - exact)[visited]
                row["losses/q_error"] = float(np.sqrt(np.mean(error**2)))  # root mean square distance to Q*
            rows.append(row)
            if tracker:
                tracker.log(row)

    values: Array = q.mean(0)
    summary = rows[-1] | evaluate(env, values, exact, args, rng)
    env.close()
    if tracker:
        tracker.log(summary)
        tracker.finish()
    report(summary, rows, values, folder)
    return values


def evaluate(env: Env, q: Array, exact: Array | None, args: Args, rng: np.random.Generator) -> dict[str, float]:
    """What the greedy policy earns, beside what the table predicted and what the best policy would earn."""
    episodes = []
    for _ in range(args.eval_episodes):
        state, _ = env.reset()
        episode = {"eval/start_value": q[state].max()}
        if exact is not None:
            episode["eval/exact_start_value"] = exact[state].max()
        rewards, terminated, truncated = [], False, False
        while not (terminated or truncated):
            state, reward, terminated, truncated, _ = env.step(epsilon_greedy(q[state], 0, rng))
            rewards.append(float(reward))
        episode["eval/discounted_return"] = sum(reward * args.gamma**t for t, reward in enumerate(rewards))
        episodes.append(episode | {"eval/episodic_return": sum(rewards)})
    return {name: float(np.mean([episode[name] for episode in episodes])) for name in episodes[0]} if episodes else {}


def make_env(args: Args) -> tuple[Env, tuple[int, int], Array | None]:
    """The environment with its states and actions numbered from 0, the table's shape, and Q* if it has a model."""
    try:
        env = gym.make(args.env_id)
    except (gym.error.Error, ImportError, ValueError) as error:
        sys.exit(f"Cannot make --env-id {args.env_id}: {error}")
    space, actions = env.observation_space, env.action_space
    parts: Any = space if isinstance(space, gym.spaces.Tuple | gym.spaces.MultiDiscrete) else [space]
    if not isinstance(actions, gym.spaces.Discrete) or not all(isinstance(p, gym.spaces.Discrete) for p in parts):
        sys.exit(f"A table needs discrete observations and actions, unlike {args.env_id}'s. Try Taxi-v4, or dqn.py.")
    starts, sizes = np.array([(part.start, part.n) for part in parts]).T
    if sizes.prod(dtype=float) * actions.n > 1e8:
        sys.exit(f"{args.env_id} has too many states for a table. Try dqn.py.")
    has_model = hasattr(env.unwrapped, "P") and len(parts) == 1 and starts[0] == actions.start == 0
    exact = exact_values(env.get_wrapper_attr("P"), args.gamma) if has_model else None
    if env.spec and not env.spec.max_episode_steps:  # CliffWalking would let a poor policy walk for ever
        env = gym.wrappers.TimeLimit(env, 1000)
    env = gym.wrappers.TransformObservation(env, lambda obs: np.ravel_multi_index(tuple(obs - starts), sizes), None)
    env = gym.wrappers.TransformAction(env, lambda action: int(actions.start + action), None)
    return gym.wrappers.RecordEpisodeStatistics(env), (int(sizes.prod()), int(actions.n)), exact


def start_run(args: Args) -> tuple[Path, Any]:
    """A folder that holds nothing yet, and the wandb run if there is one."""
    folder = args.run_dir or Path("runs", f"q_learning_{datetime.now():%Y%m%d_%H%M%S_%f}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot create {folder}: {error.strerror}. Choose another --run-dir.")
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty. Choose another --run-dir.")
    if not args.track:
        return folder, None
    try:
        import wandb

        tracker = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, config=asdict(args))
    except Exception as error:
        sys.exit(f"Cannot --track: {error}\nInstall wandb and run `wandb login`, or set WANDB_MODE=offline.")
    tracker.define_metric("*", step_metric="global_step")
    return folder, tracker


def report(summary: dict[str, float], rows: list[dict[str, float]], q: Array, folder: Path) -> None:
    for name, value in summary.items():
        print(f"{name:24}{value:10.{0 if name == 'global_step' else 3}f}")
    curves = [name for name in rows[-1] if name != "global_step"]
    figure = Figure(figsize=(4 * len(curves), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
        axes.plot([row["global_step"] for row in rows], [row.get(name, np.nan) for row in rows])
        axes.set(title=name, xlabel="steps")
        axes.locator_params(nbins=4)
    figure.savefig(folder / "plot.png")
    np.save(folder / "q.npy", q)
    print(f"Saved plot.png and q.npy in {folder}")


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
