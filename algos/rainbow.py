# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "ale-py>=0.12.1", "tyro>=1.0.17", "wandb>=0.32", "numpy>=2.4",
#     "pydantic>=2.12", "psutil>=7.2", "filelock>=3.20", "pygame-ce>=2.5.9", "imageio[ffmpeg]>=2.37"]
# ///
"""Rainbow (Hessel et al. 2018, "Rainbow: Combining Improvements in Deep Reinforcement Learning"). Parent: c51.py.

The flaw: each improvement to DQN mends one fault and leaves the others.
The fix: use six at once. To C51 add double_dqn.py, dueling.py and per.py, and two more: n-step returns, which carry
a reward back n steps in one update, and noisy layers, whose learned noise explores in place of ε.

    m = project(Σ_k<n γ^k r_k + γ^n z, p(s_n, argmax_a Q(s_n, a; θ); θ⁻))        loss = −w Σ_i m_i log p_i(s, a; θ)

    python rainbow.py --env-id ALE/Pong-v5 --track"""

import copy
import gc
import json
import os
import random
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import ale_py
import filelock
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import psutil
import torch
import tyro
import wandb
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

Few = Annotated[int, Field(ge=1, le=16_384)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Metrics = dict[str, Tensor]


class Args(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Defaults follow --env-id. Periods count agent steps, summed over environments. On Atari one step is 4 frames."""

    env_id: str = "CartPole-v1"  # any Gymnasium id with discrete actions; your own as module:Name-v0
    env_kwargs: dict[str, Any] = {}  # passed to the environment, such as '{"capacity": 3000}'
    family: Literal["flat", "image", "atari"] = "flat"  # follows from the observations, and chooses the defaults
    total_timesteps: PositiveInt = 480_000  # length of the run, in steps
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # fixes the weights, the random draws and the environments
    num_envs: Few = 48  # environments stepped together; the number of updates stays the same
    max_episode_steps: NonNegativeInt = 0  # time limit in steps; 0 is the environment's own
    normalize: bool = True  # standardise observations and scale values, so that their units do not matter
    hidden_size: Few = 128  # neurons in each hidden layer
    learning_rate: NonNegativeFloat = 1.5e-3  # Adam's step size
    anneal_lr: bool = True  # lower the step size linearly to 0 over the run
    adam_eps: PositiveFloat = 1e-8  # added to Adam's denominator
    max_grad_norm: NonNegativeFloat = 0.0  # clip the gradient to this norm; 0 is off
    gamma: Fraction = 0.99  # discount per step
    batch_size: Few = 192  # transitions per update
    buffer_size: PositiveInt = 240_000  # steps that the replay holds
    learning_starts: NonNegativeInt = 1_000  # steps before the first update
    train_frequency: PositiveInt = 24  # steps per update
    target_network_frequency: PositiveInt = 400  # steps between copies to the target network
    start_e: Fraction = 1.0  # epsilon, the chance of starting a random action, until learning starts
    end_e: Fraction = 0.05  # and after the decay
    exploration_steps: NonNegativeInt = 30_000  # steps that the decay takes
    max_hold: PositiveInt = 30  # a random action is repeated for up to this many steps, and mostly for one
    n_atoms: Annotated[Few, Field(ge=2)] = 51  # returns that the distribution can take
    v_min: float | None = None  # the lowest of them; by default it follows the returns seen (-10 with --no-normalize)
    v_max: float | None = None  # and the highest
    distributional: bool = True  # learn a distribution over those returns, and not only its mean
    huber: bool = False  # with --no-distributional: Huber loss instead of the squared error
    double: bool = True  # the online network selects the next action
    dueling: bool = True  # separate streams for value and advantage
    prioritized: bool = True  # draw transitions by their last loss
    alpha: Fraction = 0.3  # how strongly priorities skew the draws; 0 is uniform
    beta: Fraction = 0.4  # how much of that skew the weights undo at first; rises to 1 over the run
    n_step: Few = 3  # rewards summed before the bootstrap; 1 is off
    noisy: bool = True  # explore by noise in the weights; with --max-hold 1, it takes the place of epsilon
    noise_scale: NonNegativeFloat = 0.1  # the noise that the weights start with
    small_encoder: bool = False  # on Atari, the two 5x5 convolutions of data-efficient Rainbow
    eval_frequency: NonNegativeInt = 100_000  # steps between evaluations; 0 is only at the end
    eval_episodes: Annotated[int, Field(ge=0, le=100_000)] = 10  # episodes per evaluation; 0 turns evaluation off
    eval_e: Fraction = 0.0  # chance of a random action in evaluation
    capture_video: bool = False  # film the first episode of each evaluation
    log_frequency: PositiveInt = 5_000  # steps between rows of losses and speed
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = Field(default_factory=lambda: os.getenv("WANDB_PROJECT", "dqn-lineage"))  # its project
    wandb_entity: str | None = None  # its team
    run_dir: str | Path | None = None  # the run's folder; by default a new one under runs/
    resume: str | None = None  # continue the run in this folder, with its settings
    evaluate: str | None = None  # evaluate the network in this folder, and do not train
    checkpoint_seconds: NonNegativeFloat = 300.0  # time between checkpoints
    keep_checkpoint: bool = False  # keep the checkpoint at the end, so that the run can be extended
    device: str = "auto"  # cpu, cuda or cuda:N; auto gives images to a GPU if there is one
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: TF32 on a GPU, bfloat16 for images on a CPU
    cuda_graphs: bool = True  # capture acting and updating on a GPU; turn it off to debug them
    compile: bool = False  # on a GPU, torch.compile the loss: slower to start, then faster

    def __init__(self, **flags: Any) -> None:
        with refusing("error"):
            super().__init__(**default_flags(flags) | flags)
            low, high = -1e-9 if self.v_min is None else self.v_min, 1e-9 if self.v_max is None else self.v_max
            require(low < high, "--v-min must be below --v-max; one given alone must leave 0 in the range")
            require(not (self.huber and self.distributional), "--huber needs --no-distributional")
            require(self.family == "atari" or not self.small_encoder, "--small-encoder is for Atari")


class NoisyLinear(nn.Linear):
    """Weights μ + σ ⊙ (ε_out ε_inᵀ), with fresh noise ε at every pass in training, and none in evaluation."""

    def __init__(self, inputs: int, outputs: int, scale: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, scale / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, scale / inputs**0.5))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        noise = torch.randn(self.in_features + self.out_features, device=x.device)
        noise_in, noise_out = noise.abs().sqrt().copysign(noise).to(x.dtype).tensor_split([self.in_features])  # ±√|ε|
        if len(x) > self.in_features:
            weight = self.weight.addcmul(self.weight_sigma, noise_out.outer(noise_in))
            return nn.functional.linear(x, weight, self.bias.addcmul(self.bias_sigma, noise_out))
        # For a batch that is smaller than the matrix, scaling the inputs and the outputs gives the same for less.
        return super().forward(x) + nn.functional.linear(x * noise_in, self.weight_sigma, self.bias_sigma) * noise_out


class QNetwork(nn.Module):  # shapes: B batch, A actions, N atoms
    def __init__(self, args: Args, envs: "Environments", precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.space, self.side, self.start, self.precision = envs.space, envs.side, envs.start, precision
        self.units, self.encoder = Units(args.normalize, envs.obs), make_encoder(args, envs.obs.shape[1:])
        linear: Any = (lambda i, o: NoisyLinear(i, o, args.noise_scale)) if args.noisy else nn.Linear
        self.n_outputs = args.n_atoms if args.distributional else 1  # per action: logits, or else just Q
        self.hidden = linear(self.encoder(envs.obs.float()).shape[1], args.hidden_size * (2 if args.dueling else 1))
        self.output = linear(args.hidden_size, envs.n_actions * self.n_outputs)  # with dueling, the advantages
        self.value = linear(args.hidden_size, self.n_outputs) if args.dueling else None
        fixed = torch.linspace(args.v_min or 0, args.v_max or 0, args.n_atoms)  # atoms = fixed + scaled × units.scale
        scaled = torch.linspace(-10 if args.v_min is None else 0, 10 if args.v_max is None else 0, args.n_atoms)
        self.fixed, self.scaled = nn.Buffer(fixed, persistent=False), nn.Buffer(scaled, persistent=False)

    @property
    def atoms(self) -> Tensor:
        """N evenly spaced returns, from --v-min to --v-max. An end that is not given is at ±10 times the scale."""
        return self.fixed + self.scaled * self.units.scale

    def forward(self, obs: Tensor) -> Tensor:  # (B, A, N): logits of the atoms' probabilities
        with torch.autocast(obs.device.type, torch.bfloat16, self.precision == torch.bfloat16, cache_enabled=False):
            hidden = self.hidden(self.encoder(self.units.standardise(obs))).relu()  # only these are ever in bfloat16
        streams = hidden.float().split(self.output.in_features, dim=1)  # advantages, and with dueling the value
        logits: Tensor = self.output(streams[0]).view(len(obs), -1, self.n_outputs)
        return logits if self.value is None else dueling(self.value(streams[1])[:, None], logits)

    def expectation(self, logits: Tensor) -> Tensor:
        """The mean return, Q: (..., N) to (...)."""
        return logits.softmax(dim=-1) @ self.atoms if self.n_outputs > 1 else self.units.scale * logits[..., 0]

    @torch.no_grad()
    def greedy(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.expectation(self(obs)).max(dim=1)  # the best action's value, and that action

    def act(self, observation: Any) -> int:  # the environment's own action for one of its own observations
        return self.start + int(self.greedy(encode(self.space, [observation], self.side).to(self.units.std.device))[1])


def dueling(value: Tensor, advantages: Tensor) -> Tensor:
    """V + A − the mean of A over actions. Without that mean, any constant could drift from one stream to the other."""
    return value + advantages - advantages.mean(dim=1, keepdim=True)


def make_encoder(args: Args, shape: tuple[int, ...]) -> nn.Sequential:
    if len(shape) == 1:
        return nn.Sequential(nn.Linear(shape[0], args.hidden_size), nn.ReLU())
    if min(shape[1:]) < 36:  # (channels, height, width) too small for the Nature paper's convolutions, as in MinAtar
        return nn.Sequential(nn.Conv2d(shape[0], 16, 3), nn.ReLU(), nn.Flatten())
    convolutions = [nn.Conv2d(shape[0], 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2), nn.Conv2d(64, 64, 3)]
    if args.small_encoder:
        convolutions = [nn.Conv2d(shape[0], 32, 5, stride=5), nn.Conv2d(32, 64, 5, stride=5)]
    return nn.Sequential(*[layer for convolution in convolutions for layer in (convolution, nn.ReLU())], nn.Flatten())


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    rewards: Tensor  # the discounted sum over k steps: n, or fewer where `Replay.sample` cuts it short
    discounts: Tensor  # γ^k, or 0 where the episode terminated; a time limit still bootstraps
    next_obs: Tensor
    weights: Tensor  # 0 for a drawn reset, which is no transition; else how much each loss counts
    slots: Tensor  # where each lies in the replay


def take(per_action: Tensor, actions: Tensor) -> Tensor:
    """Each row's entry for its own action: (B, A, N) to (B, N)."""
    return per_action[torch.arange(len(actions), device=actions.device), actions]


def project(probs: Tensor, returns: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor]:
    """Split the probability of each return between the two atoms around it: (B, N) and (B, N) to (B, N).

    Also gives how much of each row landed beyond the atoms, and was clipped to the last one."""
    top = len(atoms) - 1
    landing = (returns - atoms[0]) * (top / (atoms[-1] - atoms[0]))  # as an index
    position = landing.clamp(0, top)
    below = position.long().clamp(0, top - 1)  # never the top atom, so that an exact hit on it is kept too
    upper = probs * (position - below)  # the part for the atom above
    projected = torch.zeros_like(probs).scatter_add_(1, below, probs - upper).scatter_add_(1, below + 1, upper)
    return projected, (probs * ((landing - position).abs() > 1e-3)).sum(dim=1)


def compute_loss(online: QNetwork, target: QNetwork, batch: Batch, args: Args) -> tuple[Tensor, Tensor, Metrics]:
    """Each transition's loss and priority, free of the rewards' units, and the metrics whose means are logged."""
    next_logits = target(batch.next_obs).detach()  # no gradient flows through the target
    best = online.greedy(batch.next_obs)[1] if args.double else target.expectation(next_logits).argmax(dim=1)
    next_logits, logits = take(next_logits, best), take(online(batch.obs), batch.actions)  # (B, N)
    q, scale = online.expectation(logits), online.units.scale
    if not args.distributional:  # as in per.py
        errors = (batch.rewards + batch.discounts * target.expectation(next_logits) - q) / scale
        losses = nn.functional.huber_loss(errors, torch.zeros_like(q), reduction="none") if args.huber else errors**2
        metrics = {"losses/td_loss": losses * scale**2, "losses/q_values": q, "losses/priority": errors.abs()}
        return losses, errors.abs(), metrics
    moved = batch.rewards[:, None] + batch.discounts[:, None] * target.atoms  # r + γz
    m, clipped = project(next_logits.softmax(dim=1), moved, online.atoms)
    losses = -(m * logits.log_softmax(dim=1)).sum(dim=1)
    metrics = {"losses/td_loss": losses, "losses/q_values": q, "losses/clipped_mass": clipped}
    return losses, losses, metrics | {"losses/priority": losses}


class Priorities(nn.Module):
    """Each slot's priority to the power α. They lie in a square table: draw a row by its sum, then an entry."""

    def __init__(self, args: Args, ages: Tensor) -> None:
        super().__init__()
        self.alpha, self.ages, side = args.alpha, ages, int(len(ages) ** 0.5) + 1
        self.table = nn.Buffer(torch.zeros(side, side, dtype=torch.float64))  # float32 sums would lose the small ones
        self.largest = nn.Buffer(torch.ones(1, dtype=torch.float64))  # of all so far, which a new transition is given
        self.beta = nn.Buffer(torch.tensor(args.beta), persistent=False)

    def put(self, slots: Tensor, entries: Tensor) -> None:
        self.table.view(-1)[slots] = entries * (self.ages[slots] > 0) + 1e-100  # resets get almost 0

    def update(self, slots: Tensor, priorities: Tensor) -> None:
        entries = (priorities.detach().double() + 1e-6) ** self.alpha  # so that a zero error can be drawn again
        self.put(slots, entries)
        self.largest.clamp_(min=entries.max())

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Lay the entries end to end, and pick a point in each of `count` equal parts. Gives slots and weights."""
        parts = torch.arange(count, dtype=torch.float64, device=self.table.device)
        row_ends = self.table.sum(dim=1).cumsum(dim=0)
        points = (parts + 1 - torch.rand_like(parts)) / count * row_ends[-1]  # above 0, so never on an empty entry
        rows = torch.searchsorted(row_ends, points).clamp(max=len(row_ends) - 1)  # first each point's row,
        ends = self.table.index_select(0, rows).cumsum(dim=1)  # and then its place in that row
        within = (ends[:, -1] - (row_ends[rows] - points)).clamp(min=1e-200)  # the point's distance into its row
        slots = (rows * len(row_ends) + torch.searchsorted(ends, within[:, None])[:, 0]).clamp(max=len(self.ages) - 1)
        entries = self.table.view(-1)[slots]
        return slots, (entries.min() / entries).pow(self.beta).float()  # the largest weight is 1


class Replay:
    """A ring on the training device, with a slot for each step of each environment. Each frame is stored once.

    age       0   1   2   0   1      One environment's slots, `width` apart. A slot holds a frame, and the action and
    frame     s0  s1  s2  s0  s1     reward that led to it, so it ends a transition that began one slot earlier. Age
    action    -   a0  a1  -   a0     counts steps since the reset. A reset ends no transition: drawn, it weighs 0."""

    def __init__(self, args: Args, envs: "Environments", device: torch.device) -> None:
        self.args, self.width, self.stack = args, args.num_envs, 4 if envs.atari else 1
        self.size = (args.buffer_size // self.width + 1 + self.stack) * self.width  # and the frames before the oldest
        self.frames = envs.obs.new_empty(self.size + 1, *envs.obs.shape[2 if envs.atari else 1 :], device=device)
        self.frames[-1] = 0  # a blank frame pads the stacks at the start of an episode
        self.actions, self.ages = torch.zeros(2, self.size, dtype=torch.int64, device=device)
        self.rewards, self.continues, self.held = torch.zeros(3, self.size, device=device)
        self.columns = [self.frames, self.actions, self.rewards, self.continues, self.ages, self.held]
        self.added, self.end = 0, torch.zeros(1, dtype=torch.int64, device=device)  # slots so far, on host and device
        self.priorities = Priorities(args, self.ages).to(device)

    def add(self, envs: "Environments") -> None:
        row = [envs.obs[:, -1] if envs.atari else envs.obs, envs.actions, envs.rewards, envs.continues, envs.ages]
        row += [(envs.holds >= 0) & (self.args.max_hold > 1)]  # a random action, in a run that holds them
        for column, values in zip(self.columns, map(torch.as_tensor, row), strict=True):
            values = values.to(column.dtype).contiguous().pin_memory() if column.is_cuda else values  # async copy
            column.narrow(0, self.added % self.size, self.width).copy_(values, non_blocking=True)
        self.added += self.width
        self.end.fill_(self.added)
        newest = torch.arange(self.added - self.width, self.added, device=self.end.device)
        self.priorities.put(newest % self.size, self.priorities.largest)  # so that each is likely to be drawn soon
        self.priorities.table.view(-1).index_fill_(0, (newest - self.args.buffer_size) % self.size, 0)  # too old now

    def observations(self, slots: Tensor) -> Tensor:  # what the policy saw there: on Atari, the last four frames
        if self.stack == 1:
            return self.frames.index_select(0, slots % self.size)
        lags = torch.arange(self.stack - 1, -1, -1, device=slots.device)
        history = (slots[:, None] - lags * self.width) % self.size
        history = history.where(lags <= self.ages[history[:, -1:]], self.size)  # or else the blank frame
        return self.frames.index_select(0, history.flatten()).view(*history.shape, *self.frames.shape[1:])

    def sample(self) -> Batch:
        if self.args.prioritized:
            slots, weights = self.priorities.draw(self.args.batch_size)
        else:
            draws = torch.randint(2**62, (self.args.batch_size,), device=self.end.device)
            slots = (self.end - 1 - draws % self.end.clamp(max=self.args.buffer_size)) % self.size
            weights = torch.ones_like(slots, dtype=torch.float32)
        # Follow each transition n steps on. With n = 3 and a time limit after two steps, `inside` is (1, 1, 0),
        # `before` is (1, γ, γ²) and `after` is (γ, γ², γ²): the sum is r₀ + γ r₁, and the bootstrap counts γ².
        ahead = torch.arange(self.args.n_step, device=slots.device)
        path = (slots[:, None] + ahead * self.width) % self.size  # (B, n)
        played = ahead * self.width <= (self.end - 1 - slots[:, None]) % self.size  # not beyond the newest slot
        inside = played & (self.ages[path] == self.ages[path[:, :1]] + ahead)  # and still in the same episode
        inside = (inside & (ahead * self.held[path] == 0)).cummin(dim=1)[0]  # and before a held action, to avoid bias
        after = torch.where(inside, self.args.gamma * self.continues[path], 1).cumprod(dim=1)  # the discount so far
        before = nn.functional.pad(after[:, :-1], (1, 0), value=1)
        is_step, rewards = self.ages[slots] > 0, (inside * before * self.rewards[path]).sum(dim=1)
        obs = self.observations(slots - is_step * self.width)
        next_obs = self.observations(slots + (inside.sum(dim=1) - 1) * self.width)
        return Batch(obs, self.actions[slots], rewards, after[:, -1], next_obs, weights * is_step, slots)

    def state_dict(self) -> dict[str, Any]:
        """The filled slots, in pieces that leave a GPU one by one. Without from_dlpack, each would save the whole."""
        pieces = [piece for column in self.columns for piece in column[: self.added].split(10_000)]
        return {"added": self.added, "pieces": [torch.utils.dlpack.from_dlpack(piece) for piece in pieces]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.added = saved["added"]
        for piece, stored in zip(self.state_dict()["pieces"], saved["pieces"], strict=False):  # `held` may be absent
            piece.copy_(stored)


def explore(greedy: Tensor, envs: "Environments", epsilon: float, max_hold: int = 1) -> np.ndarray:
    """ε-greedy actions. To get further, a random one can be held for n steps, P(n) ∝ n⁻² (Dabney et al. 2021)."""
    actions = np.where(envs.holds > 0, envs.actions, greedy.cpu())  # the loop's one wait for a GPU
    explores = (envs.holds <= 0) & (envs.rng.random(len(actions)) < epsilon)  # `holds`: the repeats left
    envs.holds = np.where(explores, np.minimum(envs.rng.zipf(2, len(actions)), max_hold), envs.holds) - 1
    return np.where(explores, envs.rng.integers(envs.n_actions, size=len(actions)), actions)


def train(args: Args) -> QNetwork:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    envs, online, device = prepare(args)
    target, replay = copy.deepcopy(online).requires_grad_(False), Replay(args, envs, device)
    rate = torch.tensor(args.learning_rate, device=device)  # a tensor, so that a CUDA graph sees it change
    settings: Any = {"eps": args.adam_eps, "weight_decay": 0, "capturable": (gpu := rate.is_cuda)}
    optimizer = torch.optim.AdamW(online.parameters(), rate, fused=True, **settings)
    loss = torch.compile(compute_loss) if args.compile and gpu else compute_loss

    def choose() -> Any:  # each environment's greedy action, for its newest observation
        return online.greedy(replay.observations(replay.end + torch.arange(-replay.width, 0, device=device)))[1]

    def update() -> Any:
        batch = replay.sample()  # DQN's first fix
        losses, priorities, metrics = loss(online, target, batch, args)
        replay.priorities.update(batch.slots, priorities)
        optimizer.zero_grad()
        (batch.weights * losses).mean().backward()
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(online.parameters(), args.max_grad_norm)
        optimizer.step()
        for name, values in (metrics | {"weight": torch.ones_like(losses)}).items():  # for the log alone
            run.sums.setdefault(name, rate.new_zeros(())).add_(values.detach() @ batch.weights)

    choose, update = [captured(f).__next__ if args.cuda_graphs and gpu else f for f in (choose, update)]  # for speed
    parts = {"online": online, "target": target, "optimizer": optimizer, "replay": replay}
    with Run(args, envs, **parts, priorities=replay.priorities) as run, envs:
        replay.add(envs)
        while run.goes_on():  # it also logs, evaluates and saves
            decay = min(1, max(0, run.step - args.learning_starts) / max(1, args.exploration_steps))
            epsilon = run.notes["charts/epsilon"] = args.start_e + decay * (args.end_e - args.start_e)
            if args.noisy and args.max_hold == 1:  # noise replaces ε, but it cannot hold an action
                epsilon = run.notes["charts/epsilon"] = 0
            envs.send(explore(choose(), envs, epsilon, args.max_hold))  # start env.step
            optimizer.param_groups[0]["lr"].fill_(args.learning_rate * (1 - run.progress if args.anneal_lr else 1))
            beta = run.notes["charts/beta"] = args.beta + run.progress * (1 - args.beta)
            replay.priorities.beta.fill_(beta)
            for _ in range(min(np.count_nonzero(~envs.done), args.total_timesteps - run.step)):  # resets are no steps
                since = run.step - args.learning_starts
                if since >= 0 and since % args.target_network_frequency == 0:
                    online.units.fit((batch := replay.sample()).obs)  # the observations' mean and deviation
                    y = batch.rewards + batch.discounts * target.greedy(batch.next_obs)[0]  # the atoms must reach y
                    online.units.scale.clamp_(min=args.normalize * args.distributional * y.abs().max() / 10)
                    target.load_state_dict(online.state_dict())  # DQN's second fix: θ⁻ ← θ, and then θ⁻ stands still
                if since >= 0 and since % args.train_frequency == 0:
                    update()
                    run.updates += 1
                run.step += 1
            replay.add(envs.recv())  # finish env.step: Atari has played while we learned
            online.units.scale.clamp_(min=args.normalize * envs.largest_return / 10)  # keeps the outputs within ±10
    return online.eval()


# The algorithm ends here. The rest is plumbing: units, environments, evaluation, device, run folder and command line.
THREADS = torch.get_num_threads()  # the emulators keep these, even while a run holds torch itself to one
SCRIPT, TITLE = Path(globals().get("__file__", "notebook.py")), str(__doc__).partition("\n")[0]
FIXED_BY_MODEL = ["family", "normalize", "hidden_size", "n_atoms", "v_min", "v_max"]  # what a saved network depends on
FIXED_BY_MODEL += ["distributional", "dueling", "noisy", "small_encoder"]
FIXED_BY_REPLAY = ["env_id", "env_kwargs", "num_envs", "buffer_size", "prioritized", "alpha"]  # and a saved replay
IMAGE = {"total_timesteps": 2e6, "num_envs": 32, "batch_size": 64, "buffer_size": 1e5, "learning_starts": 5e3}
IMAGE |= {"train_frequency": 16, "target_network_frequency": 4e3, "adam_eps": 1e-4, "alpha": 0.5, "noise_scale": 0.5}
IMAGE |= {"learning_rate": 2e-3, "end_e": 0.1, "exploration_steps": 1e5, "max_hold": 1}
ATARI = IMAGE | {"total_timesteps": 1e7, "normalize": False, "hidden_size": 512, "batch_size": 32, "buffer_size": 1e6}
ATARI |= {"learning_starts": 2e4, "train_frequency": 4, "target_network_frequency": 8e3, "exploration_steps": 2.5e5}
ATARI |= {"end_e": 0.01, "eval_e": 0.001, "eval_frequency": 1e6, "anneal_lr": False, "log_frequency": 1e4}
ATARI |= {"learning_rate": 6.25e-5, "adam_eps": 1.5e-4, "eval_e": 0, "max_grad_norm": 10}  # the clip is dqn_zoo's


class Units(nn.Module):  # measures a problem as it is played, so that the layers see the same numbers in any units
    def __init__(self, on: bool, obs: Tensor) -> None:
        super().__init__()
        self.on, self.divisor, shape = on, 255 if obs.dtype == torch.uint8 else 1, (obs.shape[1], 1, 1)[: obs.dim() - 1]
        self.sums = nn.Buffer(torch.zeros(3, *shape, dtype=torch.float64), persistent=on)  # of 1, x and x², by feature
        self.mean, self.std = nn.Buffer(torch.zeros(shape), persistent=on), nn.Buffer(torch.ones(shape), persistent=on)
        self.scale = nn.Buffer(torch.tensor(1e-12 if on else 1.0), persistent=on)  # Q is this times the layers' output

    def standardise(self, obs: Tensor) -> Tensor:
        return ((obs.float() - self.mean) / self.std).clamp(-10, 10) if self.on else obs / self.divisor

    def fit(self, obs: Tensor) -> None:
        self.sums.add_(torch.stack([obs.double().pow(power).sum_to_size(self.mean.shape) for power in range(3)]))
        mean, square = self.sums[1:] / self.sums[0]
        self.mean.copy_(mean.where(square != mean, 0))  # a feature that is only ever 0 or 1 stays as it is
        self.std.copy_((square - mean**2).sqrt().where((square != mean) & (square - mean**2 > 1e-13 * square), 1))


def encode(space: Any, observations: Any, side: float) -> Tensor:
    """Observations as one tensor: images (at least `side` wide) with channels first, or else flat, choices one-hot."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return torch.cat([encode(space[key], [obs[key] for obs in observations], max(side, 16)) for key in keys], dim=1)
    given, real = np.reshape(observations, (len(observations), *space.shape)), space.dtype.kind == "f"
    array = given.astype(np.float32 if real else space.dtype, copy=False)
    require(np.all(np.isfinite(array) if real else array == given), "an observation is not finite, or not of its dtype")
    if not isinstance(space, gym.spaces.Box):
        require(all(map(space.contains, array)), "an observation is outside its space")
        return torch.from_numpy(np.array([gym.spaces.flatten(space, obs) for obs in array], np.float32))
    pixels = array.dtype == bool or (array.dtype == np.uint8 and space.high.max() == 255)
    obs = torch.as_tensor(array, dtype=None if pixels else torch.float32)
    image = obs.movedim(-1, -3) if obs.dim() > 3 and obs.shape[-3] >= min(obs.shape[-2:]) else obs
    side = side if obs.dim() > 3 else max(side, 16) if obs.dim() == 3 and space.is_bounded() else np.inf
    return image.reshape(len(obs), -1, *image.shape[-2:]) if min(image.shape[-2:]) >= side else obs.view(len(obs), -1)


class Environments(ExitStack):  # of any family, seen alike; one that has ended ignores its next action and resets
    def __init__(self, args: Args, count: int, *stream: int) -> None:
        super().__init__()
        self.gamma, self.atari, self.v4 = args.gamma, args.family == "atari", "NoFrameskip" in str(args.env_id)
        self.rng, self.side = np.random.default_rng([args.seed, *stream]), np.inf if args.family == "flat" else 3
        sys.path += {os.getcwd()} - set(sys.path)  # where a user's own module is most likely to be
        options: Any = {"max_episode_steps": int(args.max_episode_steps) or None, "disable_env_checker": True}
        options |= args.env_kwargs | ({"render_mode": "rgb_array"} if args.capture_video and not self.atari else {})
        px = {k: options.pop(k) for k in args.env_kwargs if "ALE/" in args.env_id and "img_" in k}  # the frames' size
        with refusing(f"cannot make --env-id {args.env_id} (register your own, and name it like module:Name-v0)"):
            if args.env_id.startswith("MinAtar/") and args.env_id not in gym.registry:
                gym.envs.registration.load_env_creator("minatar.gym:register_envs")()
            envs: Any = [self.enter_context(gym.make(args.env_id, **options)) for _ in range(self.atari or count)]
            self.space, actions, self.spec = envs[0].observation_space, envs[0].action_space, envs[0].spec
            require(options.get("render_mode") in (None, *envs[0].metadata.get("render_modes", ())), "it cannot render")
            self.rules: Any = {"repeat_action_probability": 0.25, "noop_max": 30 * self.v4, "use_fire_reset": self.v4}
            if self.atari:  # Dopamine's protocol, or the Nature paper's for a -v4 id
                self.rules |= self.spec.kwargs | px | {"reward_clipping": False} | ({"frameskip": 4} if self.v4 else {})
                self.rules |= {"max_num_frames_per_episode": 4 * n} if (n := self.spec.max_episode_steps) else {}
                envs = [ale_py.AtariVectorEnv(**self.rules, num_envs=count, num_threads=THREADS)]
                self.space = envs[0].single_observation_space
        require(isinstance(actions, gym.spaces.Discrete), f"{args.env_id} has actions {actions}; use Discrete ones")
        self.envs: Any = envs if self.atari else [gym.wrappers.Autoreset(env) for env in envs]
        starts = [env.reset(seed=int(self.rng.integers(2**30)))[0] for env in self.envs]
        with refusing(f"cannot use the observations of {self.space} (see the wrapper recipe in docs/customising.md)"):
            self.obs, self.n_actions = encode(self.space, starts[0] if self.atari else starts, self.side), actions.n
        self.actions = self.rewards = self.ages = self.scores = self.holds = self.lives = np.zeros(count, np.int64)
        self.continues, self.done, self.stretches, self.start = self.ages == 0, self.ages != 0, 0, int(actions.start)

    def send(self, actions: np.ndarray) -> None:
        self.actions, pairs = actions, zip(self.envs, actions + self.start, strict=False)
        self.steps = self.envs[0].send(actions) if self.atari else (env.step(action) for env, action in pairs)  # lazily

    def recv(self) -> "Environments":
        obs, rewards, ended, cut, infos = self.envs[0].recv() if self.atari else zip(*self.steps, strict=True)
        with refusing("the environment's observation or reward is not what it declares"):
            self.obs, rewards = encode(self.space, obs, self.side), np.concatenate(rewards, axis=None, dtype=float)
            require(len(rewards) == len(obs) and np.isfinite(rewards).all(), "a reward is not one finite number")
        self.ages, self.scores = (self.ages + 1) * ~self.done, (self.scores + rewards) * ~self.done
        self.rewards, self.done = rewards.clip(-1, 1) if self.atari else rewards, np.logical_or(ended, cut)
        lives = dict(infos)["lives"] if self.atari and self.v4 else self.lives  # a lost one cuts the bootstrap
        self.continues, self.lives = np.logical_not(ended) & (lives >= self.lives), lives
        stretches = np.where(self.ages, self.gamma, 1) * self.stretches + [rewards, -rewards]  # best gain, worst loss
        self.largest_return, self.stretches = stretches.max(), stretches.clip(0) * self.continues  # they restart at 0
        return self


def evaluate(network: QNetwork, args: Args, step: int = 0, video: Path | None = None) -> dict[str, float]:
    """Play fresh episodes, in no more environments than training has. With no time limit, cut at 27,000 steps."""
    network, device, episodes = copy.deepcopy(network).eval(), network.units.scale.device, list[Any]()
    os.makedirs(video.parent if video else ".", exist_ok=True)
    for first in range(0, count := args.eval_episodes or 10, args.num_envs):  # 0 is for training alone
        with Environments(args, min(args.num_envs, count - first), step, 1 + first) as envs:
            film = video and not first and envs.enter_context(imageio.get_writer(video, fps=30, macro_block_size=2))
            predicted, playing = network.greedy(envs.obs.to(device))[0], ~envs.done
            scores, earned, discounts = 0.0 * playing, 0.0 * playing, 1.0 * playing
            while playing.any() and envs.ages.max() < (envs.spec.max_episode_steps or 27_000):
                if film and playing[0]:
                    film.append_data(envs.obs[0, -1].numpy() if envs.atari else envs.envs[0].render())
                envs.send(explore(network.greedy(envs.obs.to(device))[1], envs, args.eval_e))
                earned, scores = earned + discounts * envs.recv().rewards, np.where(playing, envs.scores, scores)
                discounts, playing = discounts * args.gamma * envs.continues * ~envs.done, playing & ~envs.done
            episodes += zip(scores, predicted.tolist(), earned, playing, strict=True)
    names = ["eval/episodic_return", "eval/start_value", "eval/discounted_return", "eval/share_cut_short"]
    error = np.std(episodes, axis=0)[0] / max(1, len(episodes) - 1) ** 0.5
    return dict(zip(names, np.mean(episodes, axis=0).tolist(), strict=True)) | {"eval/standard_error": float(error)}


def load(folder: str | Path, **flags: Any) -> QNetwork:  # a run's trained network; on the CPU, unless a flag moves it
    envs, network, _ = prepare(Args(**{"evaluate": str(folder), "device": "cpu", "num_envs": 1} | flags))
    with envs, refusing(f"cannot use the network in {folder}"):
        network.load_state_dict(torch.load(Path(folder, "model.pt"), weights_only=True))
    return network.eval()


def prepare(args: Args) -> tuple[Environments, QNetwork, torch.device]:  # it tries the device before anything else
    auto = "cuda" if args.family != "flat" and torch.cuda.is_available() else "cpu"
    with refusing(f"cannot use --device {args.device}{' with --compile' * args.compile}"):
        if (device := torch.device(auto if args.device == "auto" else args.device)).type != "cpu":
            torch.cuda.set_device(device.index or 0)
            torch.compile(torch.neg, disable=not args.compile)(torch.ones(1, device=device)).item()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = args.precision != "float32"
    torch.backends.cudnn.benchmark = True
    envs = Environments(args, args.num_envs, time.time_ns() if args.resume else 0)  # a resume plays new episodes
    torch.empty(30_000_000, dtype=torch.uint8)  # once it has freed a block this big, glibc reuses smaller ones
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    fits = int(0.8 * free / (envs.obs[0].nbytes / (4 if envs.atari else 1) + 48))
    require(args.evaluate or args.buffer_size < 1.1 * fits, f"{device} lacks memory; --buffer-size {fits} would fit")
    pays = device.type == "cpu" and args.family != "flat" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    precision = torch.bfloat16 if args.precision == "bfloat16" or (args.precision == "auto" and pays) else torch.float32
    return envs, QNetwork(args, envs, precision).to(device, memory_format=torch.channels_last), device  # type: ignore


def captured(function: Any) -> Any:  # run it three times, record its kernels as a CUDA graph, and then replay that
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    for recording in (False, False, False, True):  # cuDNN and the compiler do their first-call work unrecorded
        gc.collect()  # an old graph freed during the recording would spoil it
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.graph(graph, stream=side) if recording else torch.cuda.stream(side):
            result = function()
        torch.cuda.current_stream().wait_stream(side)
        while recording:
            graph.replay()
            yield result
        yield result


class Run(ExitStack):  # the folder and the log; however the run ends, it saves its parts, and --resume restores them
    def __init__(self, args: Args, envs: Environments, **parts: Any) -> None:
        super().__init__()
        self.args, self.envs, self.parts, gpu = args, envs, parts, parts["online"].units.scale.is_cuda
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{SCRIPT.stem}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}")
        self.folder = folder = Path(args.run_dir or f"runs/{name}-{os.urandom(3).hex()}")
        with refusing(f"cannot start in {folder}"):
            self.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
            held = {"config.json", "metrics.jsonl", "model.pt", "checkpoint.pt", SCRIPT.name} & set(os.listdir(folder))
            require(args.resume or not held, "it already holds a run; use --resume or another --run-dir")
            old: Any = json.loads((folder / "config.json").read_text()) if held else {"changes": [], "finished": False}
            saved = torch.load(folder / "checkpoint.pt", "cpu", mmap=True) if "checkpoint.pt" in held else {}
            for name, part in parts.items() if saved else ():
                if isinstance(part, torch.optim.Optimizer):  # it keeps the flags' settings, and lets go of the file
                    saved[name] = part.state_dict() | {"state": copy.deepcopy(saved[name]["state"])}
                part.load_state_dict(saved[name])
            self.step, self.updates, seconds, length = saved.get("run", (np.inf if old["finished"] else 0, 0, 0.0, 0))
            require(self.step <= args.total_timesteps, "to go on needs --keep-checkpoint and more --total-timesteps")
            old["changes"] += [{"step": self.step, name: old[name]} for name, new in args if old.get(name, new) != new]
            self.config = old | dict(args) | {"algorithm": SCRIPT.stem, "format": 2, "run_dir": str(folder)}
            self.config["versions"] = {module.__name__: module.__version__ for module in (torch, gym, ale_py, np)}
            self.config["hardware"] = torch.cuda.get_device_name() if gpu else "cpu"
            self.config["atari"] = envs.rules if envs.atari else None
            options: Any = {"name": os.getenv("WANDB_NAME", folder.name), "config": self.config, "resume": "allow"}
            where = args.wandb_entity, args.wandb_project_name, folder.absolute(), old.get("wandb_id")
            self.wandb: Any = wandb.init(*where, reinit="finish_previous", **options) if args.track else None
        if self.wandb:
            self.push(lambda error, *_: self.wandb.finish(exit_code=int(bool(error))))  # frees its id for a resume
            self.callback(lambda: [self.wandb.save(folder / name, folder) for name in (SCRIPT.name, "model.pt")])
            self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step cannot go back to a checkpoint
            self.config["wandb_id"] = self.wandb.id
        if max(folder.glob("*.pt"), key=os.path.getmtime, default=folder).name == "model.pt":  # ahead of the checkpoint
            (folder / "model.pt").rename(folder / f"model-{time.time_ns()}.pt")
        if SCRIPT.exists() and not held:
            (folder / SCRIPT.name).write_bytes(SCRIPT.read_bytes())
        self.metrics = self.enter_context(open(folder / "metrics.jsonl", "a", buffering=1))  # noqa: SIM115
        self.metrics.seek(self.metrics.truncate(min(length, self.metrics.tell())))  # newer rows will be lived again
        print(args.family, [*envs.obs.shape[1:]], self.config["hardware"], parts["online"].precision, folder, sep=", ")
        self.sums, self.notes, self.started = dict[str, Tensor](), dict[str, float](), time.monotonic() - seconds
        self.logged, self.due, self.leaving = (self.step, seconds), 0.0, False
        self.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1 if gpu or envs.obs[0].numel() < 4096 else torch.get_num_threads())  # more would slow it
        hangup = [signal.SIGHUP] if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
        with suppress(ValueError):  # in any thread but the main one
            for n in [signal.SIGINT, signal.SIGTERM, *hangup]:
                self.callback(signal.signal, n, signal.signal(n, lambda n, _: self.leaving or sys.exit(128 + n)))
        self.callback(self.save, leaving=True)

    def log(self, metrics: dict[str, Any], video: Path | None = None) -> None:
        row = {"global_step": self.step, "seconds": round(time.monotonic() - self.started, 3), **metrics}
        print(json.dumps(row, allow_nan=False), file=self.metrics)  # a loss that is not finite ends the run
        if "charts/episodic_length" not in row:
            print(*(f"{name.split('/')[-1]} {value:.7g}" for name, value in row.items()), sep=", ", flush=True)
        if self.wandb:
            self.wandb.log(row | {"eval/video": wandb.Video(str(video), format="mp4")} if video else row)

    def goes_on(self) -> bool:
        args, envs, now, stepped = self.args, self.envs, time.monotonic() - self.started, np.sum(self.envs.ages > 0)
        for index in np.flatnonzero(envs.done):
            self.log({"charts/episodic_return": envs.scores[index], "charts/episodic_length": int(envs.ages[index])})
        if (last := self.step == args.total_timesteps) or self.step % args.log_frequency < stepped:
            weight, speed = float(self.sums.get("weight", 0)), (self.step - self.logged[0]) / (now - self.logged[1])
            means = {name: total.item() / weight for name, total in self.sums.items() if weight and name != "weight"}
            self.log(means | self.notes | {"charts/SPS": speed, "charts/updates": self.updates})
            self.logged, _ = (self.step, now), [total.zero_() for total in self.sums.values()]
        if args.eval_episodes and (last or (args.eval_frequency and self.step % args.eval_frequency < stepped)):
            video = self.folder / "videos" / f"step-{self.step}.mp4" if args.capture_video else None
            self.log(evaluate(self.parts["online"], args, self.step, video), video)
        if last and not self.updates:
            print("Nothing was learned: the run ended before its first update.", file=sys.stderr)
        self.config["finished"], self.progress = last, self.step / args.total_timesteps
        if now >= self.due and not last:
            self.save()
        return not last

    def save(self, leaving: bool = False) -> None:
        self.leaving, model = leaving, {name: value.cpu() for name, value in self.parts["online"].state_dict().items()}
        require(all(value.isfinite().all() for value in model.values()), "weights not finite; lower --learning-rate")
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state["run"] = self.step, self.updates, time.monotonic() - self.started, self.metrics.tell()
        for name, content in {"model.pt": model, "config.json": self.config, "checkpoint.pt": state}.items():
            if content is state and self.config["finished"] and not self.args.keep_checkpoint:
                return (self.folder / name).unlink(missing_ok=True)
            try:  # a crash leaves the old file or the new one, never a part
                with open(partial := self.folder / f"{name}.partial", "wb") as file:
                    torch.save(content, file) if ".pt" in name else file.write(json.dumps(content, indent=2).encode())
                    file.flush()
                    os.fsync(file)
                partial.replace(self.folder / name)
            except (OSError, RuntimeError) as error:
                partial.unlink(missing_ok=True)
                if isinstance(error.__context__, SystemExit) and not leaving:  # torch.save turns a signal into an error
                    raise error.__context__ from None
                require(content is state, message := f"cannot write {self.folder / name}; is the disk full? ({error})")
                print(message, file=sys.stderr)
        self.due = time.monotonic() - self.started + self.args.checkpoint_seconds


class Refusal(SystemExit, Exception):
    """A problem for the user to fix. Uncaught, it ends the program with its message and no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextmanager
def refusing(message: str) -> Any:
    try:
        yield
    except Exception as error:
        raise Refusal(f"{message}: {' '.join(str(error).split(' [type=')[0].split())}") from error


def default_flags(given: dict[str, Any]) -> dict[str, Any]:  # a folder's settings, or else the defaults of a family
    if folder := given.get("resume") or given.get("evaluate"):
        config = json.loads(Path(folder, "config.json").read_text()) | {"run_dir": folder, "resume": None}
        require(config["format"] == 2, f"{folder} has an older format; run python algos/tools/migrate.py {folder}")
        require(config["algorithm"] == SCRIPT.stem, f"{folder} is a run of {config['algorithm']}.py; use that script")
        for name in given.keys() & {"run_dir", *FIXED_BY_MODEL, *(FIXED_BY_REPLAY if given.get("resume") else [])}:
            require(given[name] == (old := config.get(name, False)), f"{name} cannot change: {folder} has {old}")
        return {name: config[name] for name in Args.model_fields.keys() & config}
    with Environments(Args.model_construct(None, **{"family": "image"} | given | {"seed": 0}), 1) as envs:
        atari = envs.spec.entry_point == "ale_py.env:AtariEnv" and not envs.spec.additional_wrappers
    family = given.get("family", "flat" if envs.obs.dim() == 2 else "atari" if atari else "image")
    return {"family": family} | {"image": IMAGE, "atari": ATARI}.get(family, {})


def parse_args(argv: list[str]) -> Args:
    switch = r"(?i)^--(?!wandb|run|resume)([\w-]+)=(true|(false))$"  # a W&B Sweeps agent writes --huber=False
    words = [re.sub(switch, lambda match: f"--no-{match[1]}" if match[3] else f"--{match[1]}", word) for word in argv]
    with refusing("--env-kwargs must be JSON"):
        found = re.findall(r"--(env.id|env.kwargs|family|resume|evaluate)[=\0]([^\0]*)", "\0".join(words))
        early = {name.replace("-", "_"): json.loads(text) if "kwargs" in name else text for name, text in found}
    registry, read = tyro.constructors.ConstructorRegistry(), lambda w: json.loads(w[0]) if "{" in w[0] else float(w[0])
    spec = tyro.constructors.PrimitiveConstructorSpec(1, "VALUE", read, lambda _: True, lambda v: [json.dumps(v)])
    registry.primitive_rule(lambda info: spec if info.type in (int, dict[str, Any]) else None)  # 1e7, JSON
    return tyro.cli(Args, args=words, default=Args(**early), registry=registry, description=f"{TITLE} {Args.__doc__}")


if __name__ == "__main__" and SCRIPT.exists():
    if (args := parse_args(sys.argv[1:])).evaluate:
        video = Path(f"{args.evaluate}/videos/evaluate-{time.time_ns()}.mp4") if args.capture_video else None
        print(json.dumps(evaluate(load(args.evaluate, **dict(args)), args, 0, video), indent=2))
    else:
        train(args)
