"""Show where a script's time goes on a CPU, in microseconds per agent step.

    python -m tests.benchmarks.phases dqn --total-timesteps 60000
    python -m tests.benchmarks.phases rainbow --env-id ALE/Pong-v5 --total-timesteps 2000 --learning-starts 500

The flags go to the script. The first half of the run is warm-up. Each phase is timed by the clock around its calls.
A second run times each of torch's operators in the same way, and lists the costliest. torch.profiler would mislead:
its records fragment the heap, and the page faults that follow are charged to whichever operator writes first.
"""

import importlib
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def phases(script):
    store = getattr(script, "Replay", None) or script.Rollout
    return {
        "Environments": [(script.Environments, "send"), (script.Environments, "recv")],
        "Acting": [(script.QNetwork, "greedy"), (script, "explore")],
        "Storing and drawing": [(store, "add"), (store, "sample" if hasattr(store, "sample") else "batch")],
        "Loss": [(script, "compute_loss")],
        "Backward pass": [(torch.Tensor, "backward")],
        "Adam and clipping": [(torch.optim.AdamW, "step"), (torch.nn.utils, "clip_grad_norm_")],
    }


def train(script, flags, at_half):
    """Train, and call `at_half` halfway. Gives the steps and the seconds of the second half."""
    marks, goes_on = [], script.Run.goes_on

    def marked(run):
        if 2 * run.step >= run.args.total_timesteps:
            if not marks:
                at_half()
            marks.append((run.step, time.perf_counter()))
        return goes_on(run)

    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(None),
        mock.patch.object(script.Run, "goes_on", marked),
    ):
        script.train(script.parse_args(["--device", "cpu", "--eval-episodes", "0", "--run-dir", folder, *flags]))
    return marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1]


def by_phase(script, flags):
    spent, inside = Counter(), []

    def timed(phase, function):
        def call(*args, **kwargs):
            inside.append(time.perf_counter())
            result = function(*args, **kwargs)
            began = inside.pop()
            spent[phase] += 0 if inside else time.perf_counter() - began  # a call within another counts for that one
            return result

        return call

    with ExitStack() as patches:
        for phase, places in phases(script).items():
            for owner, name in places:
                patches.enter_context(mock.patch.object(owner, name, timed(phase, getattr(owner, name))))
        steps, seconds = train(script, flags, spent.clear)
    rows = {phase: spent[phase] for phase in phases(script)} | {"The rest": seconds - spent.total(), "All": seconds}
    return {name: total / steps * 1e6 for name, total in rows.items()}


def by_operator(script, flags):
    spent = Counter()

    class Timing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            began = time.perf_counter()
            result = operator(*args, **kwargs or {})
            spent[operator.overloadpacket.__name__] += time.perf_counter() - began
            return result

    with Timing():
        steps, _ = train(script, flags, spent.clear)
    return {name: total / steps * 1e6 for name, total in spent.most_common(8)}


def main():
    script, flags = importlib.import_module(f"algos.{sys.argv[1]}"), sys.argv[2:]
    for title, measure in [("Phase", by_phase), ("Operator", by_operator)]:
        rows = [f"| {name} | {micros:,.1f} |" for name, micros in measure(script, flags).items()]
        print(f"| {title} | µs per step |", "|---|---|", *rows, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
