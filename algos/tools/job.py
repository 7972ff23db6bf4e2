"""One run of a sweep: where it lives, whether it may join the runs already there, and how it starts or resumes."""

import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import run_folder


def split_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Group a command line's words by field name. As in the scripts, the last repeat of a flag wins."""
    flags: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            field = word[2:].partition("=")[0].replace("-", "_").removeprefix("no_")
            flags[field] = [word]
        elif flags:
            flags[field].append(word)
        else:
            raise ValueError(f"expected a script's flag, such as --gamma, but got {word!r}")
    return flags


def flag_value(words: Sequence[str]) -> Any:
    """A flag's value as config.json would hold it, so that `--steps 1e5` equals `--steps=100_000`."""
    flag, equals, attached = words[0].partition("=")
    texts = [attached, *words[1:]] if equals else words[1:]
    values = [literal(text) for text in texts] or [not flag.startswith(("--no-", "--no_"))]
    return values[0] if len(values) == 1 else values


def literal(text: str) -> Any:
    with suppress(ValueError):
        if text.lstrip().startswith("{"):
            return json.loads(text)
        if math.isfinite(number := float(text)):
            return int(number) if number.is_integer() else number
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def recorded_flags(folder: Path) -> dict[str, Any]:
    """The learning flags that a sweep gave this run. An older sweep recorded a JSON value as text."""
    flags = run_folder.read_json(folder / run_folder.SWEEP_FILE)["flags"]
    return {key: literal(value) if isinstance(value, str) else value for key, value in flags.items()}


def folder_name(text: str) -> str:
    """One harmless path component: `ALE/Pong-v5` becomes `ALE_Pong-v5`."""
    return re.sub(r"[^\w.+-]|^[.-]", "_", text)


@contextmanager
def caught_signals(*names: str) -> Iterator[list[int]]:
    """Collect signals in a list, rather than be cut short by them. An ignored one, as under nohup, stays ignored."""
    caught: list[int] = []
    wanted = [s for s in signal.Signals if s.name in names and signal.getsignal(s) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in wanted}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@dataclass(frozen=True)
class Job:
    name: str  # the script's stem, with the variant's name if there is one
    script: Path
    code: str | None  # the script's code version when the sweep began; None accepts any
    flags: dict[str, list[str]]
    env_id: str
    seed: int
    out: Path

    def __str__(self) -> str:
        return f"{self.name} {self.env_id} seed {self.seed}"

    @property
    def folder(self) -> Path:
        return self.out / folder_name(self.name) / folder_name(self.env_id) / f"seed-{self.seed}"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def is_atari(self) -> bool:
        """A guess from the id, used only to choose default resources."""
        return "ALE/" in self.env_id or "NoFrameskip" in self.env_id

    @property
    def learning_flags(self) -> dict[str, Any]:
        return {key: flag_value(words) for key, words in self.flags.items() if key not in run_folder.OPERATIONAL}

    def check(self) -> None:
        """Refuse to continue or to join a run, of any seed, that has other settings or code."""
        if self.code and run_folder.code_version(self.script) != self.code:
            raise ValueError(f"{self.script} changed after the sweep began; restore it, or pass --allow-code-changes")
        for folder in filter(run_folder.is_started, sorted(self.folder.parent.glob("seed-*"))):
            if not (folder / run_folder.SWEEP_FILE).exists():
                raise ValueError(f"{folder} holds a run that no sweep started; move it, or use another --out")
            config, given = run_folder.read_config(folder), recorded_flags(folder)
            wanted = self.learning_flags | {"env_id": self.env_id, "algorithm": self.script.stem}
            # A flag that is left out now means the script's default, which only the script knows.
            changes = [f"{key}: {given[key]} there, not given now" for key in given if key not in wanted]
            stored = config | {k: v for k, v in given.items() if not isinstance(config.get(k), int | float)}
            changes += [f"{k}: {stored.get(k)} there, {v} now" for k, v in wanted.items() if stored.get(k) != v]
            if changes:
                raise ValueError(
                    f"{folder} has other settings ({'; '.join(changes)}); use another --out, or name a variant"
                )
            copied = self.code and (folder / "metrics.jsonl").exists()  # a script opens it once its copy is complete
            if copied and run_folder.code_that_ran(folder, self.script.stem) not in (self.code, "unknown"):
                raise ValueError(
                    f"{folder} ran other code than {self.script} has now; use another --out, rename the script, "
                    "or pass --allow-code-changes if the edit does not affect learning"
                )

    def write_record(self) -> None:
        """Note in a new run's folder what it is asked to do. A started run keeps its record."""
        if not run_folder.is_started(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = self.folder / f"{run_folder.SWEEP_FILE}.{uuid.uuid4().hex}"
            partial.write_text(json.dumps({"name": self.name, "flags": self.learning_flags}, indent=2) + "\n")
            partial.replace(self.folder / run_folder.SWEEP_FILE)

    def start(self, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start or resume the run in a session of its own, so that a Ctrl-C reaches it only through the sweep."""
        self.check()  # again, as the job may have waited for hours
        if run_folder.is_started(self.folder):
            words = [f"--resume={self.folder}"]
            words += [word for key in self.flags if key in run_folder.OPERATIONAL for word in self.flags[key]]
        else:
            self.write_record()
            words = [f"--run-dir={self.folder}", f"--env-id={self.env_id}", f"--seed={self.seed}"]
            words += [word for flag in self.flags.values() for word in flag]
        command = [sys.executable, "-u", str(self.script), *words]
        wandb = {"WANDB_RUN_GROUP": f"{self.out.name}/{self.name}/{self.env_id}", "WANDB_JOB_TYPE": self.name}
        # One WANDB_NAME for all runs would not tell them apart, so a user's own only begins each name.
        run_name = f"{os.environ.get('WANDB_NAME') or self.out.name}/{self.name}/{self.env_id}/seed-{self.seed}"
        with self.log.open("a", encoding="utf-8") as log:
            print("$", shlex.join(command), file=log, flush=True)
            return subprocess.Popen(
                command,
                env={**wandb, **os.environ, "WANDB_NAME": run_name, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def last_words(self) -> str:
        """The log's last line or, if it ends with a box in which tyro refuses a flag, that box's first paragraph."""
        lines = run_folder.last_lines(self.log)
        if box := re.search(r"╭.*\n((?:│ [^─].*\n)+)(?:│.*\n)*╰.*\Z", "\n".join(lines)):
            return " ".join(box[1].replace("│", " ").split())
        return "".join(lines[-1:])

    def failure(self, exit_code: int) -> str | None:
        """Why the process that has just ended did not finish the run, or None if it did."""
        if exit_code == 0:
            return None if run_folder.is_finished(self.folder) else "the script ended without finishing its run"
        cause = f"exit code {exit_code}" if exit_code > 0 else f"killed by signal {-exit_code}"
        return f"{cause}: {self.last_words()}"
