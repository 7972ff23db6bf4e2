"""Time what surrounds training, on Atari with a full replay of a million steps, and report the peak memory.

    python -m tests.benchmarks.chores rainbow ALE/Seaquest-v5 -- --device cuda

The ring is filled by storing one real step again and again, which takes seconds. Needs 7 GB of temporary disk.
"""

import importlib
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path


@contextmanager
def timed(label):
    start = time.perf_counter()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"| {label} | {time.perf_counter() - start:.1f} s | {peak / 1e9:.2f} GB |", flush=True)


def fill_and_save(script, args):
    envs, online, device = script.prepare(args)
    replay = script.Replay(args, envs, device)
    while replay.added < replay.size:
        envs.ages = envs.ages + 1
        replay.add(envs)
    parts = {"online": online, "target": online, "optimizer": script.torch.optim.Adam(online.parameters())}
    parts |= {"replay": replay} | ({"priorities": replay.priorities} if hasattr(replay, "priorities") else {})
    with timed("An evaluation"):
        script.evaluate(online, args)
    with timed("An evaluation with video"):
        script.evaluate(online, args, 0, Path(args.run_dir, "video.mp4"))
    with timed("A checkpoint"), redirect_stdout(None), script.Run(args, envs, **parts) as run:
        run.config["finished"] = False


def main(name, env_id, *flags):
    script = importlib.import_module(f"algos.{name}")
    print("| Chore | Time | Peak memory so far |\n|---|---|---|")
    with timed("`--help`"):
        subprocess.run([sys.executable, script.SCRIPT, "--help"], check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder:
        fill_and_save(script, script.parse_args(["--env-id", env_id, "--run-dir", folder, *flags[1:]]))
        with timed("Resuming, a checkpoint and one more step"), redirect_stdout(None):
            script.train(script.parse_args(["--resume", folder, "--total-timesteps=1", "--eval-episodes=0"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
