"""A CUDA graph replays the kernels that it recorded. So two calls must run the same ones, and never ask for a value."""

import numpy as np
import pytest
import torch
from helpers import Player, column, resume, train, weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from algos import dqn, rainbow

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WAITS = ["_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "is_nonzero"]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.made, self.inputs = [], {}, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        if "profiler" not in str(op):
            self.ops.append((str(op), [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves]))
        self.inputs |= {x.untyped_storage().data_ptr() for x in leaves if torch.is_tensor(x)} - self.made.keys()
        result = op(*args, **kwargs or {})
        self.made |= {x.untyped_storage().data_ptr(): x for x in tree_leaves(result) if torch.is_tensor(x)}
        return result


def faults(player, function):
    """What would go wrong if the function were captured, and training then went on."""
    recordings = []
    for _ in range(2):
        player.play(14).agent.learn()
        player.agent.act(player.history[-1].obs)
        with Recorder() as recorder:
            function()
        recordings.append(recorder)
    first, second = recordings
    found = {wait for name, _ in first.ops for wait in WAITS if f".{wait}." in name}
    masks = [name for name, leaves in first.ops if "aten.index" in name and "torch.bool" in str(leaves[1:])]
    return found | {fault for fault, present in [
        ("mask", masks), ("frozen", first.ops != second.ops), ("moved", first.inputs != second.inputs)
    ] if present}  # fmt: skip


SETTINGS = {"learning_starts": 0, "buffer_size": 40, "anneal_lr": True, "max_grad_norm": 1, "precision": "float32"}


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ALE/Pong-v5"])
def test_acting_and_updating_can_be_captured(algo, env_id):
    player = Player(algo, env_id=env_id, **SETTINGS)
    assert faults(player, player.agent.update) == set()
    assert faults(player, player.agent.greedy) == set()


def test_the_recorder_finds_each_kind_of_fault():
    player = Player(dqn, **SETTINGS | {"total_timesteps": 1000})
    agent, store, held = player.agent, player.agent.store, [torch.zeros(1)]
    agent.store = lambda step: (store(step), held.append(torch.zeros(1)))
    assert faults(player, lambda: agent.obs * agent.steps) == {"frozen"}
    assert faults(player, lambda: agent.obs.sum().item()) == {"_local_scalar_dense"}
    assert "mask" in faults(player, lambda: agent.obs[agent.obs > 0])
    assert faults(player, lambda: held[-1] + 1) == {"moved"}


def after_training(algo, **settings):
    """The weights after updates that span new transitions, a falling step size and several target copies."""
    player = Player(algo, **SETTINGS | settings)
    actions = []
    for _ in range(40):
        player.play(1).agent.learn()
        actions.append(player.agent.act(player.history[-1].obs))
    return weights(player.agent.online), weights(player.agent.target), torch.tensor(np.array(actions))


def test_the_compiled_loss_is_one_graph_and_matches(algo, monkeypatch):
    """Traces as torch.compile does, but skips the code generation, which takes a minute."""
    graphs, compile = [], torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda f: compile(f, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    )
    torch.testing.assert_close(after_training(algo, compile=True), after_training(algo))
    assert len(graphs) == 1


@cuda
@pytest.mark.parametrize("env_id", ["CartPole-v1", "ALE/Pong-v5"])
def test_the_captured_path_matches_the_eager_one(algo, env_id):
    """A replayed graph draws the same random numbers as eager code. A large eps keeps Adam from magnifying rounding."""
    results = [
        after_training(algo, env_id=env_id, device="cuda", adam_eps=0.01, cuda_graphs=on) for on in (True, False)
    ]
    torch.testing.assert_close(results[0][:2], results[1][:2], atol=1e-4, rtol=1e-3)
    assert (results[0][2] == results[1][2]).float().mean() > 0.9


@cuda
def test_captured_noise_is_fresh():
    player = Player(rainbow, device="cuda")
    actions = [player.agent.act(player.history[0].obs)[0] for _ in range(100)]
    assert len(set(actions[4:])) > 1


@cuda
@pytest.mark.parametrize("compile", [False, True])
def test_a_gpu_run_resumes_on_either_device(algo, compile, tmp_path):
    train(algo, tmp_path, device="cuda", keep_checkpoint=True, compile=compile)
    resume(algo, tmp_path, total_timesteps=300, device="cpu", compile=False)
    resume(algo, tmp_path, total_timesteps=400, device="cuda", compile=compile)
    assert column(tmp_path, "charts/updates")[-1] == 45
