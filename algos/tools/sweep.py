"""Run every script on every environment with every seed. Flags after `--` go to the scripts.

    python algos/tools/sweep.py --algos dqn per path/to/my_copy.py --env-ids CartPole-v1 Acrobot-v1 \\
        --seeds 1 2 3 --out runs/study -- --total-timesteps 200000

Runs go to OUT/METHOD/ENVIRONMENT/seed-N. The same command again skips the finished ones and resumes the rest.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from tqdm import tqdm

if not __package__:  # started as a file: stand in for the package, so that relative imports find the files beside it
    __package__, __path__ = __name__, [str(Path(__file__).resolve().parent)]

from . import run_folder
from .job import Job, caught_signals, split_flags
from .slurm import Resources, submit

ALGOS = Path(__file__).resolve().parents[1]
SET_BY_THE_SWEEP = {"env_id", "seed", "run_dir", "resume", "evaluate"}


@dataclass(kw_only=True)
class Args:
    algos: tuple[str, ...] = ()
    """scripts to run as they are: names of the bundled ones (dqn, per, ...) or paths of .py files"""
    variants: tuple[str, ...] = ()
    """further methods: 'NAME=FLAGS' varies each of --algos, 'SCRIPT,SCRIPT:NAME=FLAGS' only the scripts named"""
    env_ids: tuple[str, ...]
    """Gymnasium environment ids"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """one run per seed, for each method and environment"""
    out: Path
    """the study's folder; later sweeps may add methods, environments and seeds to it"""
    jobs: int | None = None
    """runs at a time; by default one per core, or with Atari one per GPU; on Slurm, all"""
    allow_code_changes: bool = False
    """continue and join runs whose script has been edited since"""
    slurm: bool = False
    """submit the runs to a Slurm cluster and return"""
    resources: Annotated[Resources, tyro.conf.arg(prefix_name=False, name="")] = Resources()


# The grid


def find_script(name: str) -> Path:
    bundled = {path.stem: path for path in sorted(ALGOS.glob("*.py")) if b"--resume" in path.read_bytes()}
    if name in bundled:
        return bundled[name]
    if name.endswith(".py") and Path(name).is_file():
        return Path(name).absolute()
    raise ValueError(f"no script {name!r}; give the path of a .py file or one of: {', '.join(bundled)}")


def methods(args: Args) -> Iterator[tuple[str, Path, list[str]]]:
    """Each method's name, script and own flags."""
    scripts = [find_script(name) for name in args.algos]
    by_stem = {script.stem: script for script in scripts}
    for script in scripts:
        yield script.stem, script, []
    for variant in args.variants:
        match = re.fullmatch(r"(?:(?P<scripts>[^=]+):)?(?P<name>\w[\w.+-]*)=(?P<flags>.*\S.*)", variant, re.DOTALL)
        if not match:
            raise ValueError(
                f"variant {variant!r} must look like 'fast=--learning-rate 1e-3' or 'dqn,per:fast=--learning-rate 1e-3'"
            )
        try:
            flags = shlex.split(match["flags"])
        except ValueError as error:
            raise ValueError(f"variant {variant!r}: {error}") from None
        names = match["scripts"].split(",") if match["scripts"] else list(by_stem)
        if not names:
            raise ValueError(f"variant {variant!r} applies to no script; add --algos, or write 'SCRIPT:{variant}'")
        for script in (by_stem.get(name) or find_script(name) for name in names):
            yield f"{script.stem}-{match['name']}", script, flags


def make_grid(args: Args, shared_flags: Sequence[str]) -> list[Job]:
    """All jobs, seed by seed, so that a sweep stopped early has something for every method."""
    jobs = []
    for name, script, own_flags in methods(args):
        flags = split_flags(shared_flags) | split_flags(own_flags)
        if taken := sorted(SET_BY_THE_SWEEP & flags.keys()):
            raise ValueError(f"the sweep chooses --{taken[0].replace('_', '-')}; use --env-ids, --seeds and --out")
        try:
            code = None if args.allow_code_changes else run_folder.code_version(script)
        except SyntaxError as error:
            raise ValueError(f"{script}, line {error.lineno}: {error.msg}") from None
        out = args.out.resolve()
        jobs += [Job(name, script, code, flags, env_id, seed, out) for env_id in args.env_ids for seed in args.seeds]
    if not jobs or "" in args.env_ids:
        raise ValueError("give at least one script (--algos), environment (--env-ids) and seed (--seeds)")
    for folder, count in Counter(job.folder for job in jobs).items():
        if count > 1:
            raise ValueError(f"{count} runs would share {folder}; script names, variants, ids and seeds must differ")
    return sorted(jobs, key=lambda job: args.seeds.index(job.seed))


# Running on this machine


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    import torch  # slow, so only when needed

    return [str(index) for index in range(torch.cuda.device_count())]


def make_slots(jobs: Sequence[Job], at_once: int | None, cores: int, gpus: Sequence[str]) -> list[dict[str, str]]:
    """One set of environment variables for each run at a time, giving it a share of the cores and one GPU."""
    if at_once is None:
        atari = any(job.is_atari for job in jobs)
        at_once = max(1, len(gpus)) if atari else cores  # an Atari replay takes 7 GB
    count = min(at_once, len(jobs))
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, cores // count)))
    gpus = gpus or [""]
    return [{"OMP_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} for i in range(count)]


def wait_for_checkpoints(processes: Sequence[subprocess.Popen[bytes]], signals: list[int]) -> None:
    earlier = len(signals)
    if processes:
        print(f"Saving {len(processes)} checkpoint(s). Another Ctrl-C settles for the previous ones.", flush=True)
    for process in processes:
        while process.poll() is None:
            if signal.SIGINT in signals[earlier:]:
                process.kill()
            time.sleep(0.05)


def run_locally(jobs: Sequence[Job], slots: Sequence[dict[str, str]], signals: list[int]) -> dict[str, str]:
    """Run jobs until all have ended or a signal arrives. Returns a report for each one that failed."""
    waiting = deque(jobs)
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}  # by slot
    failures: dict[str, str] = {}
    ended = 0
    bar = tqdm(total=len(jobs), bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}", disable=None, smoothing=0)

    def report(job: Job, failure: str | None) -> None:
        nonlocal ended
        ended += 1
        bar.write(f"[{ended}/{len(jobs)}] {'FAILED' if failure else 'finished'} {job}")
        sys.stdout.flush()
        if failure:
            failures[str(job)] = failure

    try:
        while (waiting or running) and not signals:
            for slot, env in enumerate(slots):
                if slot not in running and waiting:
                    job = waiting.popleft()
                    try:
                        if run_folder.is_finished(job.folder):  # by another sweep, in the meantime
                            report(job, None)
                        else:
                            running[slot] = job, job.start(env)
                    except (ValueError, OSError, SyntaxError) as error:
                        report(job, f"not started: {error}")
            time.sleep(0.1)
            for slot, (job, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    failure = job.failure(process.returncode)
                    report(job, failure and f"{failure}\n  log: {job.log}")
            if not bar.disable:
                bar.n = ended + sum(run_folder.progress(job.folder) for job, _ in running.values())
                bar.set_postfix_str(f"{len(running)} running, {len(waiting)} waiting, {len(failures)} failed")
    finally:
        for _, process in running.values():
            process.terminate()  # the script saves a checkpoint and exits
        bar.close()
        wait_for_checkpoints([process for _, process in running.values()], signals)
    return failures


def sweep(args: Args, script_flags: Sequence[str]) -> int:
    """Run what is left of the grid, and return the exit code."""
    if args.jobs is not None and args.jobs < 1:
        raise ValueError("--jobs must be at least 1")
    if args.resources != Resources() and not args.slurm:
        raise ValueError("--partition, --minutes, --cpus, --gpus and the like need --slurm")
    grid = make_grid(args, script_flags)
    for job in {job.folder.parent: job for job in grid}.values():  # one check covers all seeds
        job.check()
    args.out.mkdir(parents=True, exist_ok=True)
    jobs = [job for job in grid if not run_folder.is_finished(job.folder)]
    resumed = sum(run_folder.is_started(job.folder) for job in jobs)
    print(f"{len(grid)} run(s): {len(grid) - len(jobs)} finished, {resumed} to resume, {len(jobs) - resumed} new")
    if not jobs:
        return 0
    if args.slurm:
        submit(jobs, args.resources, args.jobs)
        return 0

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    slots = make_slots(jobs, args.jobs, cores, visible_gpus())
    print(f"Running {len(slots)} at a time, with OMP_NUM_THREADS={slots[0]['OMP_NUM_THREADS']}", flush=True)
    with caught_signals("SIGINT", "SIGTERM", "SIGHUP") as signals:
        failures = run_locally(jobs, slots, signals)
    for name, failure in failures.items():
        print(f"FAILED {name}\n  {failure}")
    finished = sum(run_folder.is_finished(job.folder) for job in grid)
    advice = "" if finished == len(grid) else "; the same command continues the rest"
    print(f"{finished} of {len(grid)} runs finished in {args.out}{advice}")
    return 128 + signals[0] if signals else int(bool(failures))


def main(argv: Sequence[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    args = tyro.cli(Args, args=argv[:split], description=__doc__)
    try:
        return sweep(args, argv[split + 1 :])
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:  # before any run began
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
