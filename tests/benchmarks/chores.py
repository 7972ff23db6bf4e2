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
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np


@contextmanager
def timed(label):
    start = time.perf_counter()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"| {label} | {time.perf_counter() - start:.1f} s | {peak / 1e9:.2f} GB |", flush=True)


def fill_and_save(script, args):
    rng = np.random.default_rng(0)
    with ExitStack() as cleanup:
        envs = script.Environments(args, args.num_envs)
        agent = cleanup.enter_context(closing(script.Agent(args, envs)))
        run, step = script.Run(agent, cleanup), envs.reset(rng)
        while agent.steps < args.buffer_size:
            agent.store(step._replace(ages=step.ages + agent.steps // args.num_envs + 1))
        agent.learned = agent.steps
        for rounds in (4, 1600 // args.num_envs):
            with timed(f"{rounds * args.num_envs} steps of training"):
                for _ in range(rounds):
                    envs.send(agent.act(step.obs))
                    agent.learn()
                    agent.store(step := envs.recv())
        with timed("An evaluation"):
            script.evaluate(agent.online, args)
        with timed("An evaluation with video"):
            script.evaluate(agent.online, args, Path(args.run_dir, "video.mp4"))
        with timed("A checkpoint"):
            run.save()
        return agent.steps


def main(name, env_id, *flags):
    script = importlib.import_module(f"algos.{name}")
    print("| Chore | Time | Peak memory so far |\n|---|---|---|")
    with timed("`--help`"):
        subprocess.run([sys.executable, script.SCRIPT, "--help"], check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder:
        steps = fill_and_save(script, script.parse_args(["--env-id", env_id, "--run-dir", folder, *flags[1:]]))
        with timed("Resuming, and one more step"):
            script.train(script.parse_args(["--resume", folder, f"--total-timesteps={steps + 1}", "--eval-episodes=0"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
