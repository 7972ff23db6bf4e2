import json
from pathlib import Path

import numpy as np
import torch

from algos import c51, double_dqn, dqn, dueling, per, qrdqn, rainbow

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = {script.SCRIPT.stem: script for script in [dqn, double_dqn, dueling, per, c51, qrdqn, rainbow]}

# A run that takes a fraction of a second, and still reaches every branch of the loop.
QUICK = {
    "total_timesteps": 200,
    "num_envs": 2,
    "hidden_size": 16,
    "batch_size": 8,
    "buffer_size": 128,
    "learning_starts": 40,
    "train_frequency": 8,
    "target_network_frequency": 32,
    "exploration_steps": 100,
    "eval_episodes": 2,
    "log_frequency": 50,
    "device": "cpu",
}


def quick(algo, **settings):
    return algo.Args(**QUICK | settings)


def words(**settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def train(algo, folder, **settings):
    return algo.train(quick(algo, run_dir=str(folder), **settings))


def resume(algo, folder, **settings):
    return algo.train(algo.parse_args(words(resume=folder, **settings)))


def rows(folder, key="global_step"):
    return [row for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) if key in row]


def column(folder, key):
    return [row[key] for row in rows(folder, key)]


def config(folder):
    return json.loads((folder / "config.json").read_text())


def weights(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


class Player:
    """An agent and its environments, stepped by hand with random actions."""

    def __init__(self, algo, **settings):
        self.args, self.rng = quick(algo, **settings), np.random.default_rng(0)
        self.envs = algo.Environments(self.args, self.args.num_envs)
        torch.manual_seed(0)
        self.agent = algo.Agent(self.args, self.envs)
        self.history = [self.envs.reset(self.rng)]
        self.agent.store(self.history[0])

    def play(self, rounds, action=None):
        for _ in range(rounds):
            actions = self.rng.integers(self.envs.n_actions, size=self.args.num_envs)
            self.envs.send(actions if action is None else np.full_like(actions, action))
            self.history.append(self.envs.recv())
            self.agent.store(self.history[-1])
        return self


def everything(replay, gamma=0.5):
    """Every transition that can be sampled, oldest first."""
    return replay.transitions(torch.arange(replay.first, replay.end) % replay.size, gamma)


def records(replay, gamma=0.5):
    """(start, return, successor, discount) of each transition, for observations of one number."""
    batch = everything(replay, gamma)
    columns = [batch.obs[:, 0], batch.rewards, batch.next_obs[:, 0], batch.discounts]
    return [tuple(record) for record in torch.stack(columns, dim=1).tolist()]
