"""Send a sweep's jobs to a Slurm cluster as one job array, through submitit."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import run_folder
from .job import Job, caught_signals, recorded_flags

JOB_ID_FILE = "slurm_job_id.txt"


@dataclass(frozen=True)
class Resources:
    """What each run asks of Slurm."""

    partition: str | None = None
    """by default the cluster's"""
    minutes: int = 240
    """time limit of one turn; a run that needs longer saves a checkpoint and queues again"""
    warning_seconds: int = 180
    """how long before the limit a run starts to save"""
    max_timeouts: int = 50
    """how often a run may queue again after reaching the limit"""
    cpus: int | None = None
    """by default 8 with Atari, otherwise 1"""
    gpus: int | None = None
    """by default 1 with Atari, otherwise 0"""
    memory_gb: int | None = None
    """by default 16 with Atari, otherwise 4"""
    sbatch: tuple[str, ...] = ()
    """more options for sbatch, without their dashes: account=lab qos=low exclusive"""


class Task:
    """What a node runs, at the first start and after every requeue."""

    def __call__(self, job: Job, cpus: int) -> None:
        if run_folder.is_finished(job.folder):
            return
        # SIGUSR2 warns of the time limit. Slurm may send it to the script too, which inherits this and survives it.
        requeue = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        try:
            process = job.start({"OMP_NUM_THREADS": str(cpus)})
        except ValueError as error:
            with job.log.open("a", encoding="utf-8") as log:  # where the next sweep looks for the cause
                print(f"not started: {error}", file=log)
            raise
        signal.signal(signal.SIGUSR2, requeue)
        with caught_signals("SIGUSR2", "SIGTERM") as signals:
            while process.poll() is None and not signals:
                time.sleep(0.2)
            process.terminate()  # the script saves a checkpoint and exits
            failure = job.failure(process.wait())
            # Slurm requeues a pre-empted job only if it has to kill it, so SIGTERM must not end this process.
            while failure and signals and signal.SIGUSR2 not in signals:
                time.sleep(0.2)
        if failure and signals:
            signal.raise_signal(signal.SIGUSR2)  # only now may submitit requeue, which kills what is still running
        if failure:
            raise RuntimeError(f"{job}: {failure} (log: {job.log})")

    def checkpoint(self, job: Job, cpus: int) -> Any:
        """submitit's hook for what to run after a requeue: the same, as the run's folder holds all state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job, cpus)


def parameters(jobs: Sequence[Job], resources: Resources, at_once: int | None) -> dict[str, Any]:
    """submitit's settings for these jobs."""
    cpus, gpus, memory_gb = (8, 1, 16) if any(job.is_atari for job in jobs) else (1, 0, 4)
    cpus = cpus if resources.cpus is None else resources.cpus
    gpus = gpus if resources.gpus is None else resources.gpus
    memory_gb = memory_gb if resources.memory_gb is None else resources.memory_gb
    if min(cpus, memory_gb, resources.warning_seconds) < 1 or min(gpus, resources.max_timeouts) < 0:
        raise ValueError(
            "--cpus, --memory-gb and --warning-seconds must be above 0; --gpus and --max-timeouts may be 0"
        )
    if resources.minutes * 60 <= resources.warning_seconds + 60:  # Slurm may send the warning a minute early
        raise ValueError("--minutes must exceed --warning-seconds by more than a minute, or no time is left to train")
    if not (resources.partition or "").isprintable():  # a line break would end sbatch's comment line
        raise ValueError(f"{resources.partition!r} is not a partition's name")
    options: dict[str, str | bool] = {"requeue": True}
    for option in resources.sbatch:
        key, equals, value = option.partition("=")
        if not (key.replace("-", "").isalnum() and value.isprintable()):
            raise ValueError(f"--sbatch takes options such as account=lab, not {option!r}")
        options[key] = value if equals else True
    return {
        "job_name": jobs[0].out.name,
        "partition": resources.partition,
        "time": resources.minutes,
        "signal_delay_s": resources.warning_seconds,
        "cpus_per_task": cpus,
        "gpus_per_node": gpus or None,
        "mem": f"{memory_gb}G",
        "array_parallelism": at_once or len(jobs),
        "stderr_to_stdout": True,
        "srun_args": [f"--cpus-per-task={cpus}"],  # some versions of srun do not inherit it
        "additional_parameters": options,
    }


def queued_ids() -> set[str]:
    try:
        listing = subprocess.run(["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True)
    except FileNotFoundError:
        raise ValueError("found no squeue; --slurm works on a cluster's login node") from None
    if listing.returncode:
        raise ValueError(f"squeue failed: {listing.stderr.decode().strip()}")
    return set(listing.stdout.decode().split())


def submit(jobs: Sequence[Job], resources: Resources, at_once: int | None) -> None:
    """Submit the jobs that are not in the queue already, and return without waiting for them."""
    try:
        import cloudpickle
        import submitit
    except ImportError:
        raise ValueError("--slurm needs submitit: pip install submitit") from None
    logs = jobs[0].out / "slurm"
    if set(str(logs)) & set("%\\'\"\n"):
        raise ValueError(f"Slurm would misread the path {jobs[0].out}; choose an --out without %, \\ or quotes")
    settings = parameters(jobs, resources, at_once)

    queued, wanted = queued_ids(), []
    for job in jobs:
        job_id = "".join(run_folder.last_lines(job.folder / JOB_ID_FILE))
        if job_id in queued:
            waiting = not run_folder.is_started(job.folder)  # so no config.json could be checked
            if waiting and recorded_flags(job.folder) != job.learning_flags:
                raise ValueError(f"{job} is queued with other settings; `scancel {job_id}`, or use another --out")
            print(f"In the queue as {job_id}, at {run_folder.progress(job.folder):.0%}: {job}")
            continue
        if job_id:
            print(f"STOPPED {job}\n  {job.last_words()}\n  logs: {job.log} and {logs / job_id}_0_log.out")
        wanted.append(job)
    if not wanted:
        return

    for module in (run_folder.__name__, Job.__module__, __name__):  # so that nodes need not import these tools
        cloudpickle.register_pickle_by_value(sys.modules[module])
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=resources.max_timeouts)
        executor.update_parameters(**settings)
        submitted = executor.map_array(Task(), wanted, [settings["cpus_per_task"]] * len(wanted))
    except RuntimeError as error:
        raise ValueError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
    for job, entry in zip(wanted, submitted, strict=True):
        job.write_record()
        (job.folder / JOB_ID_FILE).write_text(f"{entry.job_id}\n")
    array_id = submitted[0].job_id.partition("_")[0]
    print(f"Submitted {len(wanted)} run(s) as job {array_id}. The same command shows their progress.")
