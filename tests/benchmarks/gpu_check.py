"""Check a GPU: the tests of the captured path, speed beside Stable-Baselines3, and a short Atari run that must learn.

    pip install -e ".[test]"
    python -m tests.benchmarks.gpu_check
    python -m tests.benchmarks.gpu_check --device cpu     the same steps, far too short to time or to learn

It goes on after a failure, and exits with 1 if there was one. The speed is reported, not judged.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import torch
import tyro

ROOT = Path(__file__).parents[2]
BREAKOUT = "--env-id ALE/Breakout-v5 --seed 2 --total-timesteps 200000 --num-envs 16 --learning-rate 1e-4 "
BREAKOUT += "--adam-eps 1e-8 --target-network-frequency 2000 --exploration-steps 80000 --buffer-size 200000"
NEEDED = 5  # well under what docs/scores.md gives for this run; a random policy earns about 1.2


def python(*words):
    start = time.monotonic()
    passed = subprocess.run([sys.executable, *" ".join(words).split()], cwd=ROOT).returncode == 0
    return passed, time.monotonic() - start


def learning(device, small):
    short = "--total-timesteps 200 --learning-starts 100 --num-envs 2 --eval-episodes 1 --max-episode-steps 50"
    flags = f"{BREAKOUT} --device {device} {short if small else '--max-episode-steps 2000'}".split()
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        if subprocess.run([sys.executable, "algos/dqn.py", *flags, "--run-dir", folder], cwd=ROOT).returncode:
            return False, time.monotonic() - start
        score = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["eval/episodic_return"]
    print(f"Breakout: {score:.1f}" + ("" if small else f", and it must reach {NEEDED}"))
    return small or score >= NEEDED, time.monotonic() - start


def main(device: Literal["cuda", "cpu"] = "cuda"):
    small = device == "cpu"
    if not small and not torch.cuda.is_available():
        sys.exit("error: this torch sees no GPU; --device cpu runs the check scaled down")
    tests = "tests/test_capture.py " + ("-k planted_fault" if small else "-k cuda -n auto")
    sizes = "--steps 64 --fill 32 --peer-envs 4 -- --num-envs 4" if small else "--steps 6400 --peer-envs 16"
    results = {
        "tests": python("-m pytest -q", tests),
        "speed": python(
            f"-m tests.benchmarks.speed --env-id ALE/Pong-v5 --algos dqn --num-envs 0 --device {device}",
            sizes if small else f"{sizes} --",
            "--buffer-size 10000",
        ),
        "learning": learning(device, small),
    }
    for name, (passed, seconds) in results.items():
        print(f"{name}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    sys.exit(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
