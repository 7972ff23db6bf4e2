# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "gymnasium>=1.4", "ale-py>=0.12.1", "tyro>=1.0.17", "wandb>=0.32", "numpy>=2.4",
#     "tqdm>=4.70", "psutil>=7.2", "filelock>=3.20", "pygame-ce>=2.5.9", "imageio-ffmpeg>=0.6",
# ]
# ///
"""QR-DQN (Dabney et al. 2018, "Distributional RL with Quantile Regression"). Parent: c51.py.

The flaw: C51 must be told the range of the returns, and its projection blurs the distribution at every update.
The fix: fix the probabilities and learn the locations. Each q_i is pulled to the quantile τ_i = (i + ½) / N.

    u_ij = r + γ q_j(s′, a*; θ⁻) − q_i(s, a; θ)        loss = Σ_i mean_j |τ_i − [u_ij < 0]| Huber_κ(u_ij)

    python qrdqn.py
    python qrdqn.py --env-id ALE/Breakout-v5 --compile --track
"""

import argparse
import copy
import functools
import gc
import importlib
import json
import math
import os
import re
import signal
import sys
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import ale_py
import filelock
import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from tqdm import tqdm

# ---- Flags ----

Count = Annotated[int, 0, math.inf]  # a type, then the lowest and highest value allowed
Size = Annotated[int, 1, math.inf]
Amount = Annotated[float, 0, math.inf]
Fraction = Annotated[float, 0, 1]


def by_family(flat: object, image: object, atari: object) -> Any:
    """A default that follows the environment: flat observations, small images such as MinAtar's, or Atari."""
    return (flat, image, atari)


@dataclass(frozen=True)
class Args:
    """Periods count agent steps, summed over environments. On Atari one step is 4 frames."""

    env_id: str = "CartPole-v1"  # any Gymnasium id with discrete actions; your own as module:Name-v0
    total_timesteps: Size = by_family(600_000, 1_000_000, 10_000_000)  # length of the run, in steps
    seed: Count = 1  # fixes the weights, the exploration, the replay's draws and the environments
    num_envs: Size = 32  # environments stepped together; the number of updates stays the same
    max_episode_steps: Count = 0  # time limit in steps; 0 is the environment's own, or 27,000 if it has none

    hidden_size: Size = by_family(64, 128, 512)  # units in each hidden layer
    learning_rate: Amount = by_family(4e-3, 2e-3, 5e-5)  # Adam's step size
    anneal_lr: bool = by_family(True, True, False)  # lower the step size linearly to 0 over the run
    adam_eps: Amount = by_family(1e-8, 1e-4, 0.01 / 32)  # added to Adam's denominator
    max_grad_norm: Amount = by_family(0.0, 10.0, 10.0)  # clip the gradient to this norm; 0 is off
    gamma: Fraction = 0.99  # discount per step
    batch_size: Size = by_family(128, 64, 32)  # transitions per update
    buffer_size: Size = by_family(60_000, 100_000, 1_000_000)  # steps that the replay holds
    learning_starts: Count = by_family(1_000, 5_000, 20_000)  # steps before the first update
    train_frequency: Size = by_family(32, 16, 4)  # steps per update
    target_network_frequency: Size = by_family(1_600, 4_000, 8_000)  # steps between copies to the target network
    start_e: Fraction = 1.0  # chance of a random action until learning starts
    end_e: Fraction = by_family(0.1, 0.1, 0.01)  # and after the decay
    exploration_steps: Count = by_family(60_000, 100_000, 250_000)  # steps that the decay takes
    n_quantiles: Size = by_family(10, 32, 200)  # points that stand for the distribution
    kappa: Amount = by_family(10.0, 1.0, 1.0)  # where the loss turns from squared to absolute; 0 gives true quantiles
    cvar_alpha: Fraction = 1.0  # choose actions by the mean of this worst share of returns; 1 is the ordinary mean

    eval_frequency: Count = by_family(100_000, 100_000, 1_000_000)  # steps between evaluations; 0 is only at the end
    eval_episodes: Count = 10  # episodes per evaluation; 0 turns evaluation off
    eval_e: Fraction = by_family(0.0, 0.0, 0.001)  # chance of a random action in evaluation
    capture_video: bool = False  # film the first episode of each evaluation
    log_frequency: Size = by_family(1_000, 5_000, 10_000)  # steps between rows of losses and speed
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "dqn-lineage"  # its project
    wandb_entity: str | None = None  # its team

    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    resume: str | None = None  # continue the run in this folder, with its settings
    evaluate: str | None = None  # evaluate the network in this folder, and do not train
    checkpoint_seconds: Amount = 300.0  # time between checkpoints
    keep_checkpoint: bool = False  # keep the checkpoint at the end, so that the run can be extended

    device: str = "auto"  # cpu, cuda or cuda:N; auto gives images to a GPU if there is one
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto is bfloat16 for images on a CPU that has it
    cuda_graphs: bool = True  # capture acting and updating on a GPU; turn it off to debug them
    compile: bool = False  # torch.compile the loss: slower to start, faster on a GPU
    family: tyro.conf.Suppress[str] = ""  # whose defaults these are; follows from env_id

    def __post_init__(self) -> None:
        resolve_flags(self)


FIXED_BY_MODEL = ["hidden_size", "n_quantiles"]  # flags that a saved network depends on
FIXED_BY_REPLAY = ["env_id", "num_envs", "buffer_size"]  # and a saved replay

# ---- Network ----  Shapes: B batch, A actions, N quantiles.


def make_encoder(args: Args, shape: tuple[int, ...]) -> nn.Sequential:
    """Layers from one observation, a vector or a (channels, height, width) image, to a vector of features."""
    if len(shape) == 1:
        return nn.Sequential(nn.Linear(shape[0], args.hidden_size), nn.ReLU())
    layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # the Nature paper's (channels, kernel, stride)
    if min(shape[1:]) < 36:  # too small for those: MinAtar's
        layers = [(16, 3, 1)]
    encoder, inputs = nn.Sequential(), shape[0]
    for channels, kernel, stride in layers:
        encoder.extend([nn.Conv2d(inputs, channels, kernel, stride), nn.ReLU()])
        inputs = channels
    return encoder.append(nn.Flatten())


def to_float(obs: Tensor) -> Tensor:
    """Bytes become [0, 1], and images take the memory layout that convolutions like best."""
    if obs.dim() == 4:
        obs = obs.contiguous(memory_format=torch.channels_last)
    return obs / 255 if obs.dtype == torch.uint8 else obs.float()


def cvar(quantiles: Tensor, alpha: float) -> Tensor:
    """The mean of the lowest share `alpha` of the quantiles, and of at least one: (..., N) to (...)."""
    if alpha < 1:  # nothing keeps a network's quantiles in order
        kept = max(1, math.floor(alpha * quantiles.shape[-1] + 1e-9))
        quantiles = quantiles.sort(dim=-1).values[..., :kept]
    return quantiles.mean(dim=-1)


class QNetwork(nn.Module):
    def __init__(self, args: Args, shape: tuple[int, ...], n_actions: int) -> None:
        super().__init__()
        self.autocast = uses_bfloat16(args)
        self.encoder = make_encoder(args, shape)
        features = self.encoder(torch.zeros(1, *shape)).shape[1]
        self.hidden = nn.Linear(features, args.hidden_size)
        self.output = nn.Linear(args.hidden_size, n_actions * args.n_quantiles)
        self.taus = nn.Buffer((torch.arange(args.n_quantiles) + 0.5) / args.n_quantiles, persistent=False)
        self.cvar_alpha = args.cvar_alpha

    def forward(self, obs: Tensor) -> Tensor:
        with torch.autocast(obs.device.type, torch.bfloat16, cache_enabled=False) if self.autocast else nullcontext():
            hidden = self.hidden(self.encoder(to_float(obs))).relu()
        quantiles: Tensor = self.output(hidden.float())  # in float32, as the gaps between actions are small
        return quantiles.view(len(obs), -1, len(self.taus))  # (B, A, N)

    def greedy(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The value of the best action, and that action."""
        quantiles = self(obs)
        actions = cvar(quantiles, self.cvar_alpha).argmax(dim=1)  # chosen by its tail, but valued by its mean
        return take(quantiles, actions).mean(dim=1), actions


# ---- Loss ----


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor  # γ, or 0 where the episode terminated; a time limit still bootstraps
    next_obs: Tensor


def take(per_action: Tensor, actions: Tensor) -> Tensor:
    """Each row's entry for its own action: (B, A, ...) to (B, ...)."""
    return per_action[torch.arange(len(actions), device=actions.device), actions]


def quantile_loss(quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Tensor:
    """Hold every quantile against every target: (B, N) and (B, N) to (B,)."""
    q, y = torch.broadcast_tensors(quantiles[:, :, None], targets[:, None, :])  # (B, N quantiles, N targets)
    distances: Tensor = F.huber_loss(q, y, reduction="none", delta=kappa) if kappa else (y - q).abs()
    # A target below pulls with 1 − τ and one above with τ, which balance when a share τ of them lies below.
    pulls: Tensor = (y - q).detach().sign_().mul_(taus[:, None] - 0.5).add_(0.5)  # ½ ± (τ − ½), in place
    return (pulls * distances).sum(dim=(1, 2)) / len(taus)


def compute_loss(online: QNetwork, target: QNetwork, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Each transition's loss, and the metrics whose means are logged."""
    with torch.no_grad():
        next_quantiles = target(batch.next_obs)
        next_quantiles = take(next_quantiles, cvar(next_quantiles, args.cvar_alpha).argmax(dim=1))  # (B, N)
        targets = batch.rewards[:, None] + batch.discounts[:, None] * next_quantiles
    quantiles = take(online(batch.obs), batch.actions)
    return quantile_loss(quantiles, targets, online.taus, args.kappa), {"losses/q_values": quantiles}


# ---- Replay ----


class Step(NamedTuple):
    """What each environment shows now, and the step that led there."""

    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # as the learner sees them: clipped on Atari
    continues: np.ndarray  # false where nothing follows to bootstrap from
    ages: np.ndarray  # steps since the episode began; 0 is a reset, which no action led to
    done: np.ndarray  # the episode is over, terminated or truncated
    scores: np.ndarray  # its raw return so far


class Replay:
    """A ring on the training device with a row per Step and a slot per environment. Each frame is stored once.

    A slot of age 1 or more ends a transition, which began one row earlier. `queue` lists those slots, oldest first.
    """

    def __init__(self, args: Args, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.width, self.stack = args.num_envs, 4 if args.family == "atari" else 1
        self.rows = math.ceil(args.buffer_size / self.width) + self.stack
        self.size = self.rows * self.width
        frame = shape[1:] if self.stack > 1 else shape
        require_memory(self.size, math.prod(frame) * dtype.itemsize, device)
        self.frames = torch.empty(self.size + 1, *frame, dtype=dtype, device=device)
        self.frames[-1] = 0  # pads the stacks at the start of an episode
        self.lags = torch.arange(self.stack - 1, -1, -1, device=device)
        self.actions, self.ages, self.queue = torch.zeros(3, self.size, dtype=torch.int64, device=device)
        self.rewards, self.continues = torch.zeros(2, self.size, device=device)
        self.row, self.totals = 0, [0] * self.rows  # the next row; transitions ever added, as of each row
        self.first = self.end = 0  # the stretch of the queue that can be sampled
        self.window = torch.zeros(2, dtype=torch.int64, device=device)  # the same, for captured code to read

    def __len__(self) -> int:
        return self.end - self.first

    def add(self, step: Step) -> None:
        slots = slice(self.row * self.width, (self.row + 1) * self.width)
        upload(self.frames[slots], step.obs[:, -1] if self.stack > 1 else step.obs)
        upload(self.actions[slots], step.actions)
        upload(self.rewards[slots], step.rewards)
        upload(self.continues[slots], step.continues)
        upload(self.ages[slots], step.ages)

        new, total = slots.start + step.ages.nonzero()[0], self.totals[self.row - 1]
        start = total % self.size
        upload(self.queue[start : start + len(new)], new[: self.size - start])
        if start + len(new) > self.size:  # the queue is a ring too
            upload(self.queue[: start + len(new) - self.size], new[self.size - start :])
        self.totals[self.row] = total + len(new)
        self.first = self.totals[(self.row + self.stack) % self.rows]  # older ones have lost frames to newer rows
        self.end = self.totals[self.row]
        upload(self.window, np.array([self.first, len(self)]))
        self.row = (self.row + 1) % self.rows

    def observations(self, slots: Tensor) -> Tensor:
        """What the policy saw at these slots: on Atari, the last four frames of that episode."""
        if self.stack == 1:
            return self.frames.index_select(0, slots)
        history = (slots[:, None] - self.lags * self.width) % self.size  # (B, stack)
        history = history.where(self.lags <= self.ages[slots, None], self.size)
        return self.frames.index_select(0, history.flatten()).view(*history.shape, *self.frames.shape[1:])

    def transitions(self, places: Tensor, gamma: float) -> Batch:
        """The transitions at these places in the queue."""
        slots = self.queue[places]
        obs = self.observations((slots - self.width) % self.size)
        rewards, discounts = self.rewards[slots], gamma * self.continues[slots]
        return Batch(obs, self.actions[slots], rewards, discounts, self.observations(slots))

    def draw(self, batch_size: int) -> Tensor:
        """Places in the queue, uniformly at random."""
        first, count = self.window.unbind()
        return (first + torch.randint(2**62, (batch_size,), device=count.device) % count) % self.size


# ---- Training ----


def epsilon_at(step: int, args: Args) -> float:
    elapsed = step - args.learning_starts
    if elapsed >= args.exploration_steps:
        return args.end_e
    return args.start_e + (args.end_e - args.start_e) * max(elapsed, 0) / max(args.exploration_steps, 1)


def explore(actions: np.ndarray, epsilon: float, n_actions: int, rng: np.random.Generator) -> np.ndarray:
    """Replace each action, with chance epsilon, by a random one."""
    coins, picks = rng.random((2, len(actions)))
    return np.where(coins < epsilon, (picks * n_actions).astype(np.int64), actions)


class Agent:
    def __init__(self, args: Args, envs: "Environments") -> None:
        self.args, device = args, prepare_device(args)
        self.online = make_network(args, envs, device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.replay = Replay(args, envs.shape, envs.dtype, device)
        self.steps = self.learned = self.updates = 0  # steps taken, steps learned for, updates made
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))  # metrics since the last log

        # A captured function replays the same kernels on the same memory, so whatever changes must be a tensor.
        self.obs = torch.zeros(args.num_envs, *envs.shape, dtype=envs.dtype, device=device)
        rate, graphs = torch.tensor(args.learning_rate, device=device), args.cuda_graphs and device.type == "cuda"
        self.optimizer = Adam(self.online.parameters(), rate, eps=args.adam_eps)
        self.loss = torch.compile(self._loss) if args.compile else self._loss
        self.greedy = captured(self._greedy) if graphs else self._greedy
        self.update = captured(self._update) if graphs else self._update

    @torch.no_grad()
    def _greedy(self) -> Tensor:
        return self.online.greedy(self.obs)[1]

    def _loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        places = self.replay.draw(self.args.batch_size)
        batch = self.replay.transitions(places, self.args.gamma)
        losses, metrics = compute_loss(self.online, self.target, batch, self.args)
        return losses.mean(), metrics

    def _update(self) -> None:
        loss, metrics = self.loss()
        self.optimizer.zero_grad()
        loss.backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], self.args.max_grad_norm, foreach=True)
        self.optimizer.step()
        for name, values in {"losses/td_loss": loss, **metrics}.items():
            self.sums[name] += values.detach().mean()

    def act(self, obs: np.ndarray) -> np.ndarray:
        upload(self.obs, obs)
        return self.greedy().cpu().numpy()  # the loop's one wait for the GPU

    def learn(self) -> None:
        """Make the updates and target copies that the steps taken have earned, in the order they fell due."""
        args = self.args
        if args.anneal_lr:
            self.optimizer.param_groups[0]["lr"].fill_(args.learning_rate * (1 - self.learned / args.total_timesteps))
        while self.learned < self.steps and len(self.replay):
            self.learned += 1
            if self.learned > args.learning_starts and self.learned % args.train_frequency == 0:
                self.update()
                self.updates += 1
            if self.learned > args.learning_starts and self.learned % args.target_network_frequency == 0:
                self.target.load_state_dict(self.online.state_dict())

    def store(self, step: Step) -> None:
        self.replay.add(step)
        self.steps = min(self.steps + int(np.count_nonzero(step.ages)), self.args.total_timesteps)

    def close(self) -> None:
        del self.loss, self.greedy, self.update  # they refer back to the agent, and would keep its replay alive


def train(args: Args) -> QNetwork:
    with ExitStack() as cleanup:
        envs = cleanup.enter_context(closing(Environments(args, args.num_envs)))
        cleanup.enter_context(cpu_threads(envs))
        torch.manual_seed(args.seed)
        agent = cleanup.enter_context(closing(Agent(args, envs)))
        run = Run(agent, cleanup)  # with --resume, this loads the checkpoint into the agent
        rng = np.random.default_rng([args.seed, agent.steps])
        torch.manual_seed(rng.integers(2**62))

        step = envs.reset(rng)
        agent.store(step)
        while agent.steps < args.total_timesteps:
            envs.send(explore(agent.act(step.obs), epsilon_at(agent.steps, args), envs.n_actions, rng))
            agent.learn()  # on Atari the emulators run meanwhile
            step = envs.recv()
            agent.store(step)
            run.report(step)
        agent.learn()
        run.finish()
    return agent.online.eval()


# The algorithm ends here. The rest is plumbing.

# ---- Plumbing: environments ----


@functools.cache
def inspect_env(env_id: str) -> tuple[gym.envs.registration.EnvSpec, str]:
    """The environment's registration and its family."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    require(env_id.count(":") < 2, f"cannot make --env-id {env_id}; name your own like module:Name-v0")
    if ":" in env_id:
        sys.path.append(os.getcwd())  # where a user's own module is most likely to be
    if env_id.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gym.registry:
        with refusing("MinAtar needs `pip install minatar`", ImportError):
            importlib.import_module("minatar.gym").register_envs()
    with refusing(f"cannot make --env-id {env_id}", gym.error.Error, ImportError), gym.make(env_id) as env:
        spec, space, actions = env.spec, env.observation_space, env.action_space
    assert spec is not None
    require(isinstance(actions, gym.spaces.Discrete), f"--env-id {env_id} has actions {actions}; use Discrete ones")
    require(space.is_np_flattenable, f"--env-id {env_id} has observations {space}; use ones of a fixed size")
    if isinstance(env.unwrapped, ale_py.AtariEnv):
        known = re.fullmatch(r"ALE/\w+-v5|\w+NoFrameskip-v4", spec.id)
        require(known, f"--env-id {env_id}: name an Atari game like ALE/Pong-v5 or PongNoFrameskip-v4")
        return spec, "atari"
    return spec, "flat" if channel_axis(space) is None else "image"


def channel_axis(space: gym.Space[Any]) -> int | None:
    """Where an image keeps its channels, or None if this is no image."""
    if not isinstance(space, gym.spaces.Box) or len(space.shape) != 3:
        return None
    axis = 0 if space.shape[0] < min(space.shape[1:]) else 2
    return axis if np.delete(space.shape, axis).min() >= 3 else None


def atari_settings(args: Args) -> dict[str, Any]:
    """Dopamine's protocol for -v5 ids, and the Nature paper's for -v4 ids."""
    spec = inspect_env(args.env_id)[0]
    older = spec.version == 4
    protocol: dict[str, Any] = {
        "game": spec.kwargs["game"],
        "repeat_action_probability": 0.0 if older else 0.25,
        "noop_max": 30 if older else 0,
        "use_fire_reset": older,
        "life_loss_cuts_bootstrap": older,
        "max_num_frames_per_episode": 4 * (args.max_episode_steps or 27_000),
    }
    frames = {"frameskip": 4, "maxpool": True, "stack_num": 4, "grayscale": True, "img_height": 84, "img_width": 84}
    off = {"full_action_space": False, "reward_clipping": False, "episodic_life": False, "life_loss_info": False}
    return protocol | frames | off


class Environments:
    """Environments of any family, seen alike. One that has ended ignores its next action and resets."""

    def __init__(self, args: Args, count: int, film: bool = False) -> None:
        self.atari, self.life_loss_cuts = args.family == "atari", False
        self.envs: Any
        if self.atari:
            settings: dict[str, Any] = atari_settings(args) | {
                "num_envs": count,
                "num_threads": min(count, torch.get_num_threads()),
            }
            if film:
                settings |= {"grayscale": False, "img_height": 210, "img_width": 160}
            self.life_loss_cuts = settings.pop("life_loss_cuts_bootstrap")
            self.envs = ale_py.AtariVectorEnv(**settings, autoreset_mode="NextStep")
        else:
            spec = inspect_env(args.env_id)[0]
            limit = args.max_episode_steps or spec.max_episode_steps or 27_000
            options: dict[str, Any] = {"render_mode": "rgb_array"} if film else {}

            def make() -> gym.Env[Any, Any]:
                env = gym.make(spec.id, max_episode_steps=limit, disable_env_checker=True, **options)
                is_box = isinstance(env.observation_space, gym.spaces.Box)
                return env if is_box else gym.wrappers.FlattenObservation(env)

            self.envs = gym.vector.SyncVectorEnv([make] * count, autoreset_mode="NextStep")
        space, actions = self.envs.single_observation_space, self.envs.single_action_space
        self.n_actions, self.first_action, self.channel_axis = int(actions.n), int(actions.start), channel_axis(space)
        self.shape: tuple[int, ...] = self.arrange(space.low[None]).shape[1:]
        pixels = space.dtype == np.uint8 and space.high.max() == 255
        self.dtype = torch.uint8 if pixels else torch.bool if space.dtype == bool else torch.float32
        self.close = self.envs.close

    def arrange(self, obs: np.ndarray) -> np.ndarray:
        if self.channel_axis is None:
            return obs.reshape(len(obs), -1)
        return obs.transpose(0, 3, 1, 2) if self.channel_axis == 2 else obs

    def reset(self, rng: np.random.Generator) -> Step:
        obs, info = self.envs.reset(seed=int(rng.integers(2**30)))  # so that runs 1 and 2 share no environment
        zeros, self.lives = np.zeros(len(obs), np.int64), info.get("lives")
        self.step = Step(self.arrange(obs), zeros, zeros, zeros == 0, zeros, zeros != 0, zeros)
        return self.step

    def send(self, actions: np.ndarray) -> None:
        self.actions = actions
        if self.atari:
            self.envs.send(actions)

    def recv(self) -> Step:
        result = self.envs.recv() if self.atari else self.envs.step(self.actions + self.first_action)
        obs, rewards, terminated, truncated, info = result
        continues, done, playing = ~terminated, terminated | truncated, ~self.step.done
        if self.life_loss_cuts:
            continues, self.lives = continues & (info["lives"] >= self.lives), info["lives"]
        ages, scores = (self.step.ages + 1) * playing, np.where(playing, self.step.scores + rewards, 0.0)
        rewards = rewards.clip(-1, 1) if self.atari else rewards
        self.step = Step(self.arrange(obs), self.actions, rewards, continues, ages, done, scores)
        return self.step


# ---- Plumbing: evaluation ----


@torch.no_grad()
def evaluate(
    network: QNetwork, args: Args, video: Path | None = None, stop: Callable[[], object] = bool
) -> dict[str, float]:
    """Play one episode in each of a set of fresh environments. Gives nothing if `stop` cuts it short."""
    network, device = copy.deepcopy(network).eval(), next(network.parameters()).device
    rng, seed = np.random.default_rng([args.seed, 0, 1]), [args.seed, 0, 2]
    scores, earned, discounts = np.zeros(args.eval_episodes), np.zeros(args.eval_episodes), np.ones(args.eval_episodes)
    playing, filmed = np.ones(args.eval_episodes, bool), []
    with closing(Environments(args, args.eval_episodes)) as envs:
        step = envs.reset(np.random.default_rng(seed))
        start_values = network.greedy(torch.tensor(step.obs, dtype=envs.dtype, device=device))[0]
        while playing.any():
            if stop():
                return {}
            actions = network.greedy(torch.tensor(step.obs, dtype=envs.dtype, device=device))[1]
            envs.send(explore(actions.cpu().numpy(), args.eval_e, envs.n_actions, rng))
            step = envs.recv()
            if playing[0]:
                filmed.append(step.actions[:1])
            scores[playing] = step.scores[playing]
            earned += playing * discounts * step.rewards
            discounts *= args.gamma * step.continues
            playing &= ~step.done
    if video:
        film_episode(args, np.random.default_rng(seed), filmed, video)
    return {
        "eval/episodic_return": float(scores.mean()),
        "eval/start_value": start_values.mean().item(),
        "eval/discounted_return": float(earned.mean()),
    }


def film_episode(args: Args, rng: np.random.Generator, actions: list[np.ndarray], path: Path) -> None:
    """Play the actions again from the same seed, in an environment that renders."""
    with closing(Environments(args, 1, film=True)) as envs:

        def picture() -> np.ndarray:
            frame = envs.step.obs.reshape(4, 210, 160, 3)[-1] if envs.atari else envs.envs.render()[0]
            return np.ascontiguousarray(frame * 255 if frame.dtype.kind == "f" else frame, np.uint8)

        envs.reset(rng)
        path.parent.mkdir(exist_ok=True)
        height, width, _ = picture().shape
        options = {"fps": 30, "macro_block_size": 1, "output_params": ["-vf", "scale=-2:420:flags=neighbor"]}
        writer = imageio_ffmpeg.write_frames(path.resolve(), (width, height), **options)
        with closing(writer):
            writer.send(None)
            for action in actions:
                writer.send(picture())
                envs.send(action)
                envs.recv()


def evaluate_folder(args: Args) -> dict[str, float]:
    folder = Path(str(args.evaluate))
    require(args.eval_episodes, "--evaluate needs --eval-episodes 1 or more")
    with closing(Environments(args, 1)) as envs:
        network = make_network(args, envs, prepare_device(args))
    with refusing(f"cannot use the network in {folder} for --env-id {args.env_id}", Exception):
        network.load_state_dict(torch.load(folder / "model.pt", weights_only=True))
    video = folder / "videos" / f"evaluate-{unique_suffix()}.mp4"
    return evaluate(network, args, video if args.capture_video else None)


# ---- Plumbing: the device and the optimizer ----


def pick_device(args: Args) -> torch.device:
    if args.device == "auto":
        return torch.device("cuda" if args.family != "flat" and torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    require(args.device in present, f"--device {args.device} is not available; choose from {', '.join(present)}")
    return torch.device(args.device)


def prepare_device(args: Args) -> torch.device:
    device = pick_device(args)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    torch.empty(30_000_000, dtype=torch.uint8)  # once it has freed a block this big, glibc reuses smaller ones
    return device


@contextmanager
def cpu_threads(envs: Environments) -> Iterator[None]:
    """A small network loses more to waking threads than it gains from them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if math.prod(envs.shape) < 4096 else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def uses_bfloat16(args: Args) -> bool:
    if args.precision != "auto":
        return args.precision == "bfloat16"
    native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return bool(native) and args.family != "flat" and pick_device(args).type == "cpu"


def make_network(args: Args, envs: Environments, device: torch.device) -> QNetwork:
    network = QNetwork(args, envs.shape, envs.n_actions)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


class Adam:
    """torch.optim.Adam(fused=True) without the Python around its kernel, which is an eighth of a small update.

    Any optimizer of torch.optim can stand in for it; on a GPU, give that one capturable=True.
    """

    def __init__(self, params: Iterable[Tensor], lr: Tensor, eps: float) -> None:
        self.params, self.count = list(params), torch.zeros_like(lr)
        self.means, self.squares = ([torch.zeros_like(param) for param in self.params] for _ in range(2))
        self.param_groups: list[dict[str, Any]] = [{"params": self.params, "lr": lr}]
        options = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
        self.kernel = functools.partial(torch._fused_adam_, lr=lr, eps=eps, **options)

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        rows = zip(self.params, [param.grad for param in self.params], self.means, self.squares, strict=True)
        params, grads, means, squares = zip(*[row for row in rows if row[1] is not None], strict=True)
        with torch.no_grad():
            self.kernel(params, grads, means, squares, [], [self.count.add_(1)] * len(params))

    def state_dict(self) -> dict[str, Any]:
        moments = enumerate(zip(self.means, self.squares, strict=True))
        return {"state": {i: {"step": self.count, "exp_avg": m, "exp_avg_sq": v} for i, (m, v) in moments}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = self.state_dict()["state"]
        for i, tensors in saved["state"].items():
            for name, tensor in tensors.items():
                state[i][name].copy_(tensor)


def upload(tensor: Tensor, array: np.ndarray) -> None:
    """Copy an array into a tensor, without waiting for a GPU to finish its queued work."""
    source = torch.from_numpy(array)
    tensor.copy_(source.to(tensor.dtype).contiguous().pin_memory() if tensor.is_cuda else source, non_blocking=True)


def require_memory(slots: int, frame_bytes: int, device: torch.device) -> None:
    torch.cuda.empty_cache()  # what an earlier run in this process has let go
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    slot_bytes = frame_bytes + 48
    sizes = f"the replay needs {slots * slot_bytes / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free"
    require(slots * slot_bytes < 0.9 * free, f"{sizes}; --buffer-size {int(0.8 * free / slot_bytes)} would fit")


def captured(function: Callable[[], Any]) -> Callable[[], Any]:
    """Run a function three times, record its kernels as a CUDA graph, and from then on launch them all at once."""
    graph, side, calls, result = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0, None

    def call() -> Any:
        nonlocal calls, result
        calls += 1
        if calls <= 3:  # lets cuDNN and the compiler do their first-call work outside the recording
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                result = function()
            torch.cuda.current_stream().wait_stream(side)
            return result
        if calls == 4:
            gc.collect()  # an old graph freed during the recording would spoil it
            with torch.cuda.graph(graph, stream=side):  # records, and runs nothing
                result = function()
        graph.replay()
        return result

    return call


# ---- Plumbing: the run folder ----

SCRIPT = Path(__file__)


class Run:
    """Keeps a run's folder, progress bar and wandb log, and says when to evaluate, save or stop."""

    def __init__(self, agent: Agent, cleanup: ExitStack) -> None:
        self.agent, self.args, self.wandb = agent, agent.args, None
        args = self.args
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{SCRIPT.stem}__{args.seed}__{unique_suffix()}")
        self.folder = Path(args.resume or args.run_dir or f"runs/{name}")
        with refusing(f"cannot take the folder {self.folder}; is another run using it?", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False))
        self.evaluated, seconds, metrics_bytes, stored = 0, 0.0, 0, {}
        if args.resume:
            stored = check_folder(args)
            self.evaluated, seconds, metrics_bytes = self.load()
            least = agent.steps + 1 if stored["finished"] else agent.steps
            require(args.total_timesteps >= least, f"already at step {agent.steps}; give a higher --total-timesteps")
        else:
            names = ["config.json", "metrics.jsonl", "model.pt", "checkpoint.pt", SCRIPT.name]
            taken = [name for name in names if (self.folder / name).exists()]
            require(not taken, f"{self.folder} already holds {', '.join(taken)}; use --resume or another --run-dir")

        self.config = asdict(args) | {
            "run_dir": str(self.folder),
            "algorithm": SCRIPT.stem,
            "format": 1,
            "versions": {name: version(name) for name in ["torch", "gymnasium", "ale-py", "numpy"]},
            "hardware": torch.cuda.get_device_name() if agent.obs.is_cuda else "cpu",
            "atari": atari_settings(args) if args.family == "atari" else None,
        }
        if args.track:
            self.wandb = cleanup.enter_context(self.start_wandb(stored.get("wandb_id")))
        self.config["wandb_id"] = self.wandb.id if self.wandb else stored.get("wandb_id")
        self.write_config(
            stored | {"wandb_id": self.config["wandb_id"]}
        )  # a resume's new flags wait for its first save
        source, kept = SCRIPT.read_bytes(), self.folder / SCRIPT.name
        if kept.exists() and kept.read_bytes() != source:  # edited since the run began: keep both
            kept = kept.with_stem(f"{SCRIPT.stem}_from_step_{agent.steps}")
        kept.write_bytes(source)
        self.metrics = cleanup.enter_context(open(self.folder / "metrics.jsonl", "a"))  # noqa: SIM115
        self.metrics.truncate(metrics_bytes)  # rows newer than the checkpoint will be lived again

        self.signals: list[int] = []
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))
        print(f"Run folder: {self.folder}", flush=True)
        self.bar = tqdm(total=args.total_timesteps, initial=agent.steps, unit="step", disable=None)
        cleanup.callback(self.bar.close)
        self.saved = time.monotonic()
        self.started, self.logged = self.saved - seconds, (agent.steps, agent.updates, self.saved)

    @contextmanager
    def start_wandb(self, run_id: str | None) -> Iterator[Any]:
        import wandb  # only here, as it takes half a second

        project, entity, name = self.args.wandb_project_name, self.args.wandb_entity, self.folder.name
        with refusing("--track failed; try `wandb login`, or WANDB_MODE=offline", wandb.Error):
            run = wandb.init(entity, project, self.folder, id=run_id, name=name, config=self.config, resume="allow")
        run.define_metric("*", step_metric="global_step")  # wandb's own step cannot go back to a checkpoint
        exit_code = 1
        try:
            yield run
            exit_code = 0
        finally:
            with suppress(ConnectionError):
                run.finish(exit_code)

    def write_config(self, changes: dict[str, Any], finished: bool = False) -> None:
        with atomically(self.folder / "config.json") as file:
            file.write(json.dumps(self.config | changes | {"finished": finished}, indent=2).encode())

    def log(self, metrics: dict[str, Any]) -> None:
        row = {"global_step": self.agent.steps, "seconds": round(time.monotonic() - self.started, 3), **metrics}
        self.metrics.write(json.dumps(row) + "\n")
        if self.wandb:
            with suppress(ConnectionError):  # a scheduler's SIGTERM ends wandb's process too; we must still save
                self.wandb.log(row)

    def report(self, step: Step) -> None:
        args, steps = self.args, self.agent.steps
        for index in step.done.nonzero()[0]:
            self.log({"charts/episodic_return": step.scores[index], "charts/episodic_length": int(step.ages[index])})
            self.bar.postfix = f"return {step.scores[index]:.4g}"
        if steps == args.total_timesteps:
            return  # `finish` takes over
        if steps // args.log_frequency > self.logged[0] // args.log_frequency:
            self.log_training()
        if args.eval_frequency and steps // args.eval_frequency > self.evaluated // args.eval_frequency:
            self.log_evaluation()
        if self.signals or time.monotonic() - self.saved >= args.checkpoint_seconds:
            self.save()
            self.exit_if_signalled()

    def log_training(self) -> None:
        agent, now, (steps, updates, then) = self.agent, time.monotonic(), self.logged
        count = agent.updates - updates
        row = {name: total.item() / count for name, total in agent.sums.items() if count}
        finite = all(map(math.isfinite, row.values())) and all(p.isfinite().all() for p in agent.online.parameters())
        advice = "check the rewards and observations, or lower --learning-rate; any earlier checkpoint is kept"
        require(finite, f"the loss or weights are no longer finite at step {agent.steps} ({row}): {advice}")
        row |= {"charts/SPS": (agent.steps - steps) / max(now - then, 1e-6), "charts/updates": agent.updates}
        self.log(row | {"charts/epsilon": epsilon_at(agent.steps, self.args)})
        self.metrics.flush()
        self.bar.update(agent.steps - steps)
        self.logged = (agent.steps, agent.updates, now)
        for total in agent.sums.values():
            total.zero_()

    def log_evaluation(self) -> None:
        args, steps = self.args, self.agent.steps
        video = self.folder / "videos" / f"step-{steps}.mp4" if args.capture_video else None
        try:
            if args.eval_episodes and (row := evaluate(self.agent.online, args, video, lambda: self.signals)):
                self.log(row)
                self.evaluated = steps
                self.bar.write(f"Step {steps}: evaluation return {row['eval/episodic_return']:.4g}")
                if self.wandb and video:
                    clip = importlib.import_module("wandb").Video(str(video), format="mp4")
                    self.wandb.log({"global_step": steps, "eval/video": clip})
        except Exception:  # must not cost the training so far
            self.save()
            self.exit_if_signalled()
            raise

    def save(self, checkpoint: bool = True) -> None:
        agent = self.agent
        if self.logged[:2] != (agent.steps, agent.updates):
            self.log_training()  # which stops a broken run before it overwrites a good checkpoint
        self.metrics.flush()
        os.fsync(self.metrics.fileno())
        if checkpoint:
            state = {name: getattr(agent, name).state_dict() for name in ["online", "target", "optimizer"]}
            state |= {"replay": vars(agent.replay), "counters": (agent.steps, agent.learned, agent.updates)}
            state["run"] = (self.evaluated, time.monotonic() - self.started, os.fstat(self.metrics.fileno()).st_size)
            with atomically(self.folder / "checkpoint.pt") as file:
                torch.save(state, file)
        with atomically(self.folder / "model.pt") as file:
            torch.save({name: weights.cpu() for name, weights in agent.online.state_dict().items()}, file)
        self.write_config({})
        self.saved = time.monotonic()

    def load(self) -> tuple[int, float, int]:
        """Restore the agent. Gives the step of the last evaluation, the seconds used and the size of the metrics."""
        agent, path = self.agent, self.folder / "checkpoint.pt"
        if not path.exists():
            ended = f"{self.folder} has no checkpoint; a finished run can be extended only after --keep-checkpoint"
            require(not (self.folder / "model.pt").exists(), ended)
            return 0, 0.0, 0  # killed before its first checkpoint
        vars(agent.replay).clear()  # makes room: the loaded tensors become the replay, with no copy
        torch.cuda.empty_cache()
        with refusing(f"cannot read {path}", Exception):
            state = torch.load(path, map_location=agent.obs.device, weights_only=True)
        vars(agent.replay).update(state["replay"])
        agent.online.load_state_dict(state["online"])
        agent.target.load_state_dict(state["target"])
        agent.optimizer.load_state_dict(agent.optimizer.state_dict() | {"state": state["optimizer"]["state"]})
        agent.steps, agent.learned, agent.updates = state["counters"]
        return state["run"]  # type: ignore[no-any-return]

    def on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.signals:  # a second Ctrl-C will not wait
            raise KeyboardInterrupt
        self.signals.append(number)

    def exit_if_signalled(self) -> None:
        if self.signals:
            self.bar.write(f"Stopped at step {self.agent.steps}. Continue with --resume {self.folder}")
            sys.exit(128 + self.signals[0])

    def finish(self) -> None:
        self.log_training()
        if self.evaluated < self.agent.steps:
            self.log_evaluation()
        self.save(checkpoint=self.args.keep_checkpoint or bool(self.signals))
        self.exit_if_signalled()
        self.write_config({}, finished=True)
        (self.folder / "checkpoint.pt.partial").unlink(missing_ok=True)
        if not self.args.keep_checkpoint:
            (self.folder / "checkpoint.pt").unlink(missing_ok=True)


@contextmanager
def atomically(path: Path) -> Iterator[Any]:
    """Write a file so that a crash leaves the old one or the new one, never a part."""
    partial = path.with_name(path.name + ".partial")
    with refusing(f"cannot write {path}; is the disk full?", OSError, RuntimeError), ExitStack() as cleanup:
        cleanup.callback(partial.unlink, missing_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def unique_suffix() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def read_config(folder: str) -> dict[str, Any]:
    with refusing(f"{folder} is not a run folder", OSError, ValueError, KeyError):
        config: dict[str, Any] = json.loads(Path(folder, "config.json").read_text())
        require(config["format"] == 1, f"{folder} has format {config['format']}; use the script that is in it")
        require(config["algorithm"] == SCRIPT.stem, f"{folder} is a run of {config['algorithm']}.py; use that script")
    return config


def check_folder(args: Args) -> dict[str, Any]:
    """Refuse flags that contradict what --resume or --evaluate is about to load."""
    folder = str(args.resume or args.evaluate)
    config = read_config(folder)
    for name in FIXED_BY_MODEL + (FIXED_BY_REPLAY if args.resume else []):
        require(getattr(args, name) == config[name], f"{flag(name)} cannot change: {folder} has {config[name]}")
    return config


# ---- Plumbing: the command line ----


class Refusal(Exception):
    """A problem for the user to fix, which the command line shows without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextmanager
def refusing(message: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise Refusal(f"{message} ({error})") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve_flags(args: Args) -> None:
    """Fill in the defaults of the environment's family, and refuse bad values."""
    spec, family = inspect_env(args.env_id)
    require(args.family in ("", family), f"--env-id {args.env_id} is {family}, but these are {args.family} settings")
    require(not (args.resume and args.evaluate), "give --resume or --evaluate, not both")
    if folder := args.resume or args.evaluate:
        require(args.family, "a folder's settings come from parse_args(['--resume', folder]), not from Args()")
        require(args.run_dir == folder, f"--run-dir cannot change: the run is in {folder}")
        check_folder(args)
    vars(args)["family"] = family
    for field in fields(args):
        value = getattr(args, field.name)
        if isinstance(field.default, tuple) and value is field.default:
            value = vars(args)[field.name] = value[["flat", "image", "atari"].index(family)]
        if getattr(field.type, "__origin__", None) in (int, float):
            kind, low, high = get_args(field.type)
            allowed = low <= value <= high and abs(value) < 2**53 and value == kind(value)
            require(allowed, f"{flag(field.name)} must be a finite {kind.__name__} from {low} to {high}, not {value}")
            vars(args)[field.name] = kind(value)
    require(args.adam_eps > 0, "--adam-eps must be above 0")
    require(args.eval_episodes or not args.capture_video, "--capture-video films evaluations: set --eval-episodes")
    if args.capture_video and family != "atari":
        with refusing(f"--capture-video: {spec.id} cannot render rgb_array", Exception):
            env = gym.make(spec.id, render_mode="rgb_array")
            env.reset()
            require(isinstance(env.render(), np.ndarray), "it gave no picture")
            env.close()


INTEGER = tyro.constructors.PrimitiveConstructorSpec(  # reads 1e7 as well as 10_000_000
    nargs=1,
    metavar="INT",
    instance_from_str=lambda words: int(float(words[0])) if float(words[0]).is_integer() else int(words[0]),
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)


def parse_args(argv: list[str]) -> Args:
    """Explicit flags win over the settings of a run folder, or over the defaults of the environment's family."""
    switches = {field.name for field in fields(Args) if field.type is bool}
    words = []
    for word in argv:  # a W&B Sweeps agent writes --huber=True and --huber=False
        match = re.fullmatch(r"--([\w-]+)=(?i:(true)|false)", word)
        is_switch = match and match[1].replace("-", "_") in switches
        words.append(flag(match[1] if match[2] else f"no-{match[1]}") if match and is_switch else word)

    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--env-id", "--env_id", default=Args.env_id)
    early.add_argument("--resume", "--evaluate", dest="folder")
    known = early.parse_known_args(words)[0]
    settings = {"env_id": known.env_id}
    if known.folder is not None:
        config = read_config(known.folder) | {"run_dir": known.folder, "resume": None}
        settings = {field.name: config[field.name] for field in fields(Args) if field.name in config}

    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: INTEGER if info.type is int else None)
    return tyro.cli(Args, args=words, default=Args(**settings), registry=registry)


def main() -> None:
    try:
        args = parse_args(sys.argv[1:])
        if args.evaluate:
            print(json.dumps(evaluate_folder(args), indent=2))
        else:
            train(args)
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")


if __name__ == "__main__":
    main()
