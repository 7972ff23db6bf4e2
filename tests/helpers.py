import copy
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import torch
from gymnasium import spaces
from tiny_envs import Shaped, register

from algos import c51, double_dqn, dqn, dueling, iqn, per, pqn, qrdqn, rainbow

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = {script.SCRIPT.stem: script for script in [dqn, double_dqn, dueling, per, c51, qrdqn, iqn, rainbow, pqn]}
WITH_REPLAY = [name for name in SCRIPTS if name != "pqn"]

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
REPLAY_FLAGS = {"buffer_size", "learning_starts", "train_frequency", "target_network_frequency"}


def quick_flags(algo, **settings):
    """pqn.py has no use for the replay's flags. It gets a short rollout, which holds two batches."""
    flags = QUICK | settings
    if algo.SCRIPT.stem != "pqn":
        return flags
    rollout = {"num_steps": 2 * -(-flags["batch_size"] // flags["num_envs"]), "update_epochs": 1, "warmup_updates": 4}
    return rollout | {name: value for name, value in flags.items() if name not in REPLAY_FLAGS}


def quick(algo, **settings):
    return algo.Args(**quick_flags(algo, **settings))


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


def edited(algo, *edits, name=None):
    """A copy of a script as a module, with each (old, new) text replaced."""
    source, module = algo.SCRIPT.read_text(encoding="utf-8"), ModuleType(name or f"edited_{len(sys.modules)}")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    sys.modules[module.__name__], module.__file__ = module, str(algo.SCRIPT)
    exec(compile(source, module.__name__, "exec"), vars(module))
    return module


def watching(algo, look):
    """A context in which look(run) is called once a round."""
    goes_on = algo.Run.goes_on
    return mock.patch.object(algo.Run, "goes_on", lambda run: (look(run), goes_on(run))[1])


def network(algo, shape=(1,), n_actions=4, **settings):
    """A new network, whose outputs are not scaled."""
    env_id = register(Shaped, observations=spaces.Box(0, 1, shape), actions=spaces.Discrete(n_actions))
    return algo.prepare(quick(algo, **{"env_id": env_id, "normalize": False} | settings))[1]


class Player:
    """A network, a replay and environments, stepped by hand with random actions."""

    def __init__(self, algo, **settings):
        torch.manual_seed(0)
        self.algo, self.args, self.rng = algo, quick(algo, **{"gamma": 0.5} | settings), np.random.default_rng(0)
        self.envs, self.online, device = algo.prepare(self.args)
        self.envs.holds = self.envs.holds - 1  # its actions count as the policy's own
        self.replay, self.history = algo.Replay(self.args, self.envs, device), []
        self.store()

    def store(self):
        self.replay.add(self.envs)
        self.history.append(SimpleNamespace(**vars(self.envs)))

    def play(self, rounds, action=None):
        for _ in range(rounds):
            actions = self.rng.integers(self.envs.n_actions, size=self.args.num_envs)
            self.envs.send(actions if action is None else np.full_like(actions, action))
            self.envs.recv()
            self.store()
        return self

    def loss(self):
        return self.algo.compute_loss(self.online, copy.deepcopy(self.online), self.replay.sample(), self.args)


def everything(replay):
    """Every transition that can be drawn, oldest first."""
    back = torch.arange(min(replay.added, replay.args.buffer_size)).flip(0)
    drawn = (replay.added - 1 - back) % replay.size, torch.ones(len(back))
    with mock.patch("torch.randint", return_value=back), mock.patch.object(replay, "priorities", create=True) as fake:
        fake.draw.return_value = drawn
        batch = replay.sample()
    return type(batch)(*(column[batch.weights > 0] for column in batch))


def records(replay):
    """(start, return, successor, discount) of each transition, for observations of one number."""
    batch = everything(replay)
    columns = [batch.obs[:, 0], batch.rewards, batch.next_obs[:, 0], batch.discounts]
    return [tuple(record) for record in torch.stack(columns, dim=1).tolist()]
