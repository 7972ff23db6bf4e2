"""Two ways to drive the real scripts: a whole training run, or their losses on a problem with a known model."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from algos import dqn

Array = NDArray[Any]
SEEDS = range(5)
SETTINGS: dict[str, Any] = {  # spelled out, so that the figures do not depend on the scripts' defaults
    "device": "cpu",
    "num_envs": 8,
    "normalize": False,
    "max_hold": 1,
    "weight_decay": 0,
    "hidden_size": 64,
    "learning_rate": 2e-3,
    "anneal_lr": False,
    "adam_eps": 1e-8,
    "max_grad_norm": 0,
    "gamma": 0.99,
    "batch_size": 64,
    "buffer_size": 50_000,
    "learning_starts": 1000,
    "train_frequency": 8,
    "target_network_frequency": 400,
    "start_e": 1,
    "end_e": 0.05,
    "exploration_steps": 10_000,
    "eval_episodes": 10,
    "eval_e": 0,
}


def train(script: ModuleType, **flags: Any) -> tuple[Any, dict[str, Array]]:
    """Run a script in a temporary folder. Gives its network, and each evaluation metric over time."""
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        shared = {name: value for name, value in SETTINGS.items() if name in script.Args.model_fields}
        network = script.train(script.Args(**shared | flags, run_dir=folder))
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines() if "eval/" in line]
    return network, {name: np.array([row[name] for row in rows]) for name in rows[0]}


def train_seeds(script: ModuleType, seeds: range, **flags: Any) -> dict[str, Array]:
    """Each evaluation metric as (seeds, evaluations)."""
    runs = [train(script, seed=seed, **flags)[1] for seed in seeds]
    return {name: np.stack([run[name] for run in runs]) for name in runs[0]}


def every_transition(model: Any, gamma: float) -> dqn.Batch:
    """Each outcome of a model once, with one-hot states. Outcomes of one action must be equally likely.

    model[s][a] lists (probability, next state, reward, terminated), as for `q_learning.exact_values`.
    """
    rows = [(s, a, *outcome) for s in range(len(model)) for a in range(len(model[s])) for outcome in model[s][a]]
    states, actions, _, next_states, rewards, terminated = map(torch.tensor, zip(*rows, strict=True))
    one_hot, weights = torch.eye(len(model)), torch.ones(len(rows))
    return dqn.Batch(one_hot[states], actions, rewards.float(), gamma * ~terminated, one_hot[next_states], weights)


def make_network(script: ModuleType, args: Any, n_states: int, n_actions: int) -> Any:
    """A script's network for one-hot states, with no environment behind it."""
    space, obs = gym.spaces.Discrete(n_states), torch.zeros(1, n_states)
    return script.QNetwork(args, SimpleNamespace(space=space, obs=obs, n_actions=n_actions, side=3, start=0))


def select(batch: dqn.Batch, rows: torch.Tensor) -> dqn.Batch:
    return dqn.Batch(*(column[rows] for column in batch))


def descend(optimizer: torch.optim.Optimizer, losses: torch.Tensor) -> None:
    optimizer.zero_grad()
    losses.mean().backward()
    optimizer.step()


def rms(errors: Array) -> float:
    return float(np.sqrt(np.mean(errors**2)))
