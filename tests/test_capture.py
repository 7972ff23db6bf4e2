"""The GPU path. A CUDA graph replays the kernels that it recorded, on the memory that they used then.

Without a GPU, a tape of torch's operations stands in for the graph, and the meta device for the GPU's memory.
"""

import contextlib
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import ROOT, column, edited, quick, resume, train, watching, weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from algos import dqn, per, rainbow

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]
ALWAYS_CAPTURE = ("args.cuda_graphs and gpu", "args.cuda_graphs")

# A run with new transitions, greedy actions, a falling step size and several target copies. A large step size makes a
# fault show, and a large eps keeps Adam from magnifying rounding.
SETTINGS = {"total_timesteps": 160, "learning_starts": 16, "train_frequency": 4, "target_network_frequency": 16}
SETTINGS |= {"learning_rate": 0.02, "adam_eps": 0.01, "anneal_lr": True, "max_grad_norm": 1, "precision": "float32"}
SETTINGS |= {"exploration_steps": 20, "eval_episodes": 0}
ATARI = {"env_id": "ALE/Pong-v5", "total_timesteps": 48, "batch_size": 4, "learning_rate": 0.002}


class Tape(TorchDispatchMode):
    """Stands in for torch.cuda.CUDAGraph. It freezes what a graph freezes: the operations, their Python arguments,
    and the tensors that they read and write. It refuses what a graph refuses: asking for a tensor's value."""

    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, tensors = op.overloadpacket.__name__, [x for x in tree_leaves(args[1:]) if torch.is_tensor(x)]
        masked = name in ("index", "index_put", "index_put_") and any(x.dtype == torch.bool for x in tensors)
        assert not masked and name not in ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"), op
        result = op(*args, **kwargs or {})
        if not op.is_view and op.namespace == "aten":
            self.operations.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for op, args, kwargs, recorded in self.operations if self.replays > 1 else []:  # the recording was the first
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.data.copy_(new)


def graphs_on(device):
    """On a CPU, the script's own `captured` gets a tape in place of torch.cuda's graph."""
    fakes = {"CUDAGraph": Tape, "graph": lambda tape, stream: tape, "stream": contextlib.nullcontext}
    fakes |= {"Stream": mock.Mock, "current_stream": mock.Mock}
    return mock.patch.multiple(torch.cuda, **fakes) if device == "cpu" else contextlib.nullcontext()


def gap_to_eager(script, folder, device, **settings):
    """How far a captured run's change to the weights is from an eager run's, relative to the size of that change."""
    changes = []
    for graphs in (True, False):
        first = []
        look = watching(script, lambda run, first=first: first or first.append(weights(run.parts["online"])))
        with look, graphs_on(device), mock.patch("gc.collect"):
            network = train(script, folder / str(graphs), device=device, cuda_graphs=graphs, **SETTINGS | settings)
        changes.append(weights(network) - first[0])
    return ((changes[0] - changes[1]).norm() / changes[1].norm()).item()


TOLERANCE = 0.02  # for a GPU's rounding; the tape has none


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, ATARI], ids=["flat", "atari"])
def test_a_captured_run_matches_an_eager_one(algo, settings, device, tmp_path):
    gap = gap_to_eager(edited(algo, ALWAYS_CAPTURE), tmp_path, device, **settings)
    assert gap == 0 if device == "cpu" else gap < TOLERANCE


KEEP = 'vars(run).setdefault("kept", []).append'  # a graph that read freed memory would give anything at all
FAULTS = {  # each is right when it runs eagerly
    "frozen actions": ("observations(replay.end + ", "observations(replay.added + "),
    "frozen draws": ("self.end - 1 - draws % self.end.clamp(max=", "self.added - 1 - draws % min(self.added, "),
    "frozen step size": (
        'optimizer.param_groups[0]["lr"].fill_(',
        f'{KEEP}(optimizer.param_groups[0]["lr"]); optimizer.param_groups[0]["lr"] = torch.full_like(rate, ',
    ),
    "frozen target": ("target.load_state_dict(online.state_dict())", f"{KEEP}(target); target = copy.deepcopy(online)"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", FAULTS)
def test_that_comparison_fails_on_a_planted_fault(fault, device, tmp_path):
    assert gap_to_eager(edited(dqn, ALWAYS_CAPTURE, FAULTS[fault]), tmp_path, device) > 5 * TOLERANCE


@pytest.mark.parametrize("code", ["batch.rewards.sum().item()", "batch.obs[batch.weights > 0]", "batch.obs[[0, 1]]"])
def test_the_tape_refuses_what_a_graph_refuses(code, tmp_path):
    script = edited(dqn, ALWAYS_CAPTURE, ("optimizer.zero_grad()", code))
    with pytest.raises(AssertionError, match="aten"):
        gap_to_eager(script, tmp_path, "cpu")


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        assert all(x.is_meta for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)), op
        return result


def run_on_meta(script, **settings):
    """Call `choose` and `update` on a device with no data, where a tensor that is on the CPU shows."""

    def prepare(args):
        envs, online, _ = real_prepare(args)
        return envs, online.to("meta"), torch.device("meta")

    functions, real_prepare = [], script.prepare
    run = SimpleNamespace(sums={}, goes_on=lambda: False)
    fakes = {"prepare": prepare, "Run": lambda *_, **__: contextlib.nullcontext(run)}
    fakes["captured"] = lambda function: functions.append(function) or iter(())
    unfused = mock.patch("torch.optim.AdamW", lambda parameters, *_, **__: torch.optim.SGD(parameters))
    with mock.patch.multiple(script, **fakes), unfused:
        script.train(quick(script, **SETTINGS | settings))
    with OnlyMeta(), mock.patch("torch.autocast"):
        return [function() for function in functions]


@pytest.mark.parametrize("settings", [{}, ATARI], ids=["flat", "atari"])
def test_acting_and_updating_stay_on_the_device(algo, settings):
    chosen, _ = run_on_meta(edited(algo, ALWAYS_CAPTURE), **settings)
    assert {tensor.shape for tensor in tree_leaves(chosen)} == {(2,)}


@pytest.mark.parametrize("code", ["torch.randn(3)", "batch.obs[torch.arange(2)]", "losses.cpu()", "losses.unique()"])
def test_the_meta_device_finds_what_leaves_it(code):
    with pytest.raises((AssertionError, NotImplementedError, RuntimeError)):
        run_on_meta(edited(dqn, ALWAYS_CAPTURE, ("optimizer.zero_grad()", code)))


def test_the_compiled_loss_is_one_graph_and_matches(algo, tmp_path):
    """aot_eager traces the forward and backward passes as on a GPU, and skips only the generation of code."""
    script, results = edited(algo, ("args.compile and gpu", "args.compile")), []
    torch.compiler.reset()
    compiler = mock.patch("torch.compile", lambda f, real=torch.compile: real(f, fullgraph=True, backend="aot_eager"))
    with compiler, torch._dynamo.config.patch(error_on_recompile=True):
        for on in (True, False):
            train(script, tmp_path / str(on), compile=on, keep_checkpoint=True, **SETTINGS)
            saved = torch.load(tmp_path / f"{on}/checkpoint.pt")
            results.append([saved["online"], saved.get("priorities", {})])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert algo not in (per, rainbow) or results[0][1]["largest"] > 1


def test_compile_does_nothing_on_a_cpu(tmp_path):
    with mock.patch("torch.compile", side_effect=AssertionError):
        assert torch.equal(weights(train(dqn, tmp_path / "on", compile=True)), weights(train(dqn, tmp_path / "off")))


@pytest.mark.parametrize(("precision", "tf32"), [("float32", False), ("auto", True)])
def test_float32_means_no_tf32(precision, tf32):
    dqn.prepare(quick(dqn, precision=precision))
    assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == tf32


@pytest.mark.parametrize("cause", ["no kernel image is available", "Cannot find a working triton installation"])
def test_a_gpu_or_compiler_that_does_not_work_is_refused_at_the_start(cause, tmp_path):
    broken = mock.patch("torch.ones" if "kernel" in cause else "torch.compile", side_effect=RuntimeError(cause))
    with mock.patch("torch.cuda.set_device"), broken, pytest.raises(dqn.Refusal, match=f"cuda with --compile: {cause}"):
        train(dqn, tmp_path, device="cuda", compile=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_run_holds_torch_to_one_thread_and_never_the_emulators(device, tmp_path):
    seen, settings = set(), {"env_id": "ALE/Pong-v5", "total_timesteps": 8, "eval_episodes": 1, "max_episode_steps": 9}
    emulators = mock.patch("ale_py.AtariVectorEnv", wraps=dqn.ale_py.AtariVectorEnv)
    counting = watching(dqn, lambda _: seen.add(torch.get_num_threads()))
    with emulators as made, mock.patch.object(dqn, "THREADS", 3), counting:
        train(dqn, tmp_path, device=device, **settings)
    assert seen == {1 if device == "cuda" else torch.get_num_threads()}
    assert [call.kwargs["num_threads"] for call in made.call_args_list[-2:]] == [3, 3]  # training's and evaluation's


@cuda
@pytest.mark.parametrize(("algo", "compile"), [(dqn, False), (dqn, True), (rainbow, False), (rainbow, True)])
def test_a_cuda_run_resumes_on_either_device(algo, compile, tmp_path):
    train(algo, tmp_path, device="cuda", keep_checkpoint=True, compile=compile)
    resume(algo, tmp_path, total_timesteps=304, device="cpu")
    assert weights(resume(algo, tmp_path, total_timesteps=400, device="cuda")).isfinite().all()
    assert column(tmp_path, "charts/updates")[-1] == 45


def test_the_gpu_check_runs_scaled_down():
    command = [sys.executable, "-m", "tests.benchmarks.gpu_check", "--device", "cpu"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "| SB3 DQN |" in printed and "| dqn.py |" in printed and printed.count(": passed in") == 3
