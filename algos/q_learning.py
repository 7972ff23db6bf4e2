# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium>=1.4", "matplotlib>=3.11", "numpy>=2.4", "pydantic>=2.12", "tyro>=1.0.17", "wandb>=0.32"]
# ///
"""Tabular Q-learning (Watkins, 1989), the root of the lineage, and Double Q-learning (van Hasselt, 2010).

Keep one number per state and action. After each step, move it towards the reward plus the best next value:

    Q(s, a) += α · (r + γ · max_a' Q(s', a') − Q(s, a))

The max describes the greedy policy, whichever policy acted, so the agent may explore while it learns the optimum.
A max over noisy estimates is too high on average. --double keeps two tables: one picks a', the other values it.

    python algos/q_learning.py --env-id CliffWalking-v1
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv
from matplotlib.figure import Figure
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

Array = NDArray[Any]  # shapes: T tables (one, or two with --double), S states, A actions
Env = gym.Env[Any, Any]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Args(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Tabular Q-learning: after each step, move Q(s, a) towards the reward plus the best next value."""

    env_id: str = "FrozenLake-v1"  # a Gymnasium id with discrete observations and actions; your own as module:Name-v0
    total_timesteps: PositiveInt = 300_000  # length of the run, in steps
    seed: NonNegativeInt = 1  # fixes the exploration and the environment
    double: bool = False  # Double Q-learning
    learning_rate: Fraction = 0.1  # the step size
    gamma: Fraction = 0.99  # discount per step
    start_e: Fraction = 1.0  # chance of a random action at the start
    end_e: Fraction = 0.1  # and after the decay
    exploration_steps: NonNegativeInt = 150_000  # steps that the decay takes
    eval_episodes: NonNegativeInt = 100  # greedy episodes after training; 0 turns evaluation off
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = Field(default_factory=lambda: os.getenv("WANDB_PROJECT", "dqn-lineage"))  # its project
    wandb_entity: str | None = None  # its team
    run_dir: Path | None = None  # a new or empty folder for the results; by default a new one under runs/

    def __init__(self, **flags: Any) -> None:
        try:
            super().__init__(**flags)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise Refusal(f"--{str(error['loc'][0]).replace('_', '-')}: {error['msg']}") from invalid


def learn(q: Array, state: int, action: int, reward: float, next_state: int, discount: float, alpha: float) -> None:
    """Q-learning on a table q (S, A), in place. The discount is γ, or 0 after a termination."""
    q[state, action] += alpha * (reward + discount * q[next_state].max() - q[state, action])


def epsilon_greedy(values: Array, epsilon: float, rng: np.random.Generator) -> Any:
    """With chance ε any action, otherwise a best one; ties are broken at random. (..., A) -> (...)"""
    explore = rng.random((*values.shape[:-1], 1)) < epsilon
    candidates = explore | (values == values.max(-1, keepdims=True))
    return (candidates + rng.random(values.shape)).argmax(-1)


def update(q: Array, transition: tuple[Any, ...], learning_rate: float, rng: np.random.Generator) -> None:
    """Double Q-learning on tables q (T, S, A), in place; with one table it equals `learn`.

    The transition may hold arrays, in distinct states, so that an experiment can advance many runs at once.
    """
    state, action, reward, next_state, discount = transition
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
        if args.double:
            update(q, (state, action, reward, next_state, discount), args.learning_rate, rng)
        else:
            learn(q[0], state, action, float(reward), next_state, discount, args.learning_rate)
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
    draw_grid(env.unwrapped, values, visited, folder / "grid.png")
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
    sys.path += {os.getcwd()} - set(sys.path)  # where a user's own module is most likely to be
    with refusing(f"cannot make --env-id {args.env_id} (register your own, and name it like module:Name-v0)"):
        env = gym.make(args.env_id)
    space, actions = env.observation_space, env.action_space
    parts: Any = space if isinstance(space, gym.spaces.Tuple | gym.spaces.MultiDiscrete) else [space]
    if not isinstance(actions, gym.spaces.Discrete) or not all(isinstance(p, gym.spaces.Discrete) for p in parts):
        raise Refusal(f"a table needs discrete observations and actions, unlike {args.env_id}'s; try Taxi-v4 or dqn.py")
    starts, sizes = np.array([(part.start, part.n) for part in parts]).T
    if sizes.prod(dtype=float) * actions.n > 1e8:
        raise Refusal(f"{args.env_id} has too many states for a table; try dqn.py")
    has_model = hasattr(env.unwrapped, "P") and len(parts) == 1 and starts[0] == actions.start == 0
    exact = exact_values(env.get_wrapper_attr("P"), args.gamma) if has_model else None
    if env.spec and not env.spec.max_episode_steps:  # CliffWalking would let a poor policy walk for ever
        env = gym.wrappers.TimeLimit(env, 1000)
    env = gym.wrappers.TransformObservation(env, lambda obs: np.ravel_multi_index(tuple(obs - starts), sizes), None)
    env = gym.wrappers.TransformAction(env, lambda action: int(actions.start + action), None)
    return gym.wrappers.RecordEpisodeStatistics(env), (int(sizes.prod()), int(actions.n)), exact


def report(summary: dict[str, float], rows: list[dict[str, float]], q: Array, folder: Path) -> None:
    for name, value in summary.items():
        print(f"{name:24}{value:10.{0 if name == 'global_step' else 3}f}")
    if {"charts/episodic_return", "eval/episodic_return"} <= summary.keys():
        print("Why the returns can differ: charts/ is the last 100 training episodes, in which the table still changed")
        print("and an action was random with chance epsilon. eval/ always takes the final table's best action.")
    curves = [name for name in rows[-1] if name != "global_step"]
    figure = Figure(figsize=(4 * len(curves), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
        axes.plot([row["global_step"] for row in rows], [row.get(name, np.nan) for row in rows])
        axes.set(title=name, xlabel="steps")
        axes.locator_params(nbins=4)
    figure.savefig(folder / "plot.png")
    np.save(folder / "q.npy", q)
    print(f"Saved {', '.join(sorted(os.listdir(folder)))} in {folder}")


def draw_grid(env: object, q: Array, visited: Array, path: Path) -> None:
    """Each cell's value, and an arrow for each of its best actions, if the environment is a grid that we know."""
    if isinstance(env, FrozenLakeEnv):
        cells, arrows = np.array(env.desc, str), np.array([*"←↓→↑"])
    elif isinstance(env, CliffWalkingEnv):
        cells, arrows = np.array([*"F" * 36, "S", *"C" * 10, "G"]).reshape(4, 12), np.array([*"↑→↓←"])
    else:
        return
    inches = min(0.8, 24 / max(cells.shape))  # of one cell
    figure = Figure(figsize=(inches * cells.shape[1] + 0.5, inches * cells.shape[0] + 0.5), layout="constrained")
    axes = figure.subplots()
    axes.imshow(np.where(visited, q.max(1), np.nan).reshape(cells.shape), cmap="viridis", alpha=0.6)
    axes.set(title="max Q and the greedy actions", xticks=[], yticks=[], facecolor="0.95")
    for state, ((row, column), cell) in enumerate(np.ndenumerate(cells)):
        name, best = {"S": "start ", "H": "hole", "C": "cliff", "G": "goal"}.get(cell, ""), q[state].max()
        text = f"{name}{''.join(arrows[q[state] == best])}\n{best:.2f}" if visited[state] else name
        axes.text(column, row, text, ha="center", va="center", size=14 * inches)
    figure.savefig(path)


def start_run(args: Args) -> tuple[Path, Any]:
    """A folder that holds nothing yet, and the wandb run if there is one."""
    folder = args.run_dir or Path("runs", f"q_learning_{datetime.now():%Y%m%d_%H%M%S_%f}")
    with refusing(f"cannot start in {folder} (choose another --run-dir)"):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise Refusal("it is not empty")
    if not args.track:
        return folder, None
    with refusing("cannot --track (install wandb and run `wandb login`, or set WANDB_MODE=offline)"):
        import wandb

        tracker = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, config=dict(args))
    tracker.define_metric("*", step_metric="global_step")
    return folder, tracker


class Refusal(SystemExit, Exception):
    """A problem for the user to fix. Uncaught, it ends the program with its message and no traceback."""


@contextmanager
def refusing(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Refusal(f"{message}: {' '.join(str(error).split())}") from error


def parse_args(argv: list[str]) -> Args:
    """Also reads 1e5 as an integer, and --track=False, which is how a W&B Sweeps agent writes a switch."""
    switch = r"(?i)^--(?!wandb|run)([\w-]+)=(true|(false))$"
    words = [re.sub(switch, lambda match: f"--no-{match[1]}" if match[3] else f"--{match[1]}", word) for word in argv]
    registry, read = tyro.constructors.ConstructorRegistry(), lambda w: int(w[0]) if w[0].isdigit() else float(w[0])
    spec = tyro.constructors.PrimitiveConstructorSpec(1, "INT", read, lambda _: True, lambda value: [str(value)])
    registry.primitive_rule(lambda info: spec if info.type is int else None)
    return tyro.cli(Args, args=words, default=Args(), registry=registry)


if __name__ == "__main__":
    train(parse_args(sys.argv[1:]))
