"""Read run folders, and sort the runs into groups that differ only by their seed."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from . import run_folder

METRICS = {"eval": "eval/episodic_return", "train": "charts/episodic_return"}

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class Binned(NamedTuple):
    """A run's means over each stretch of steps in which it logged a return."""

    bins: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    env_id: str
    seed: int
    suite: str
    hardware: str
    settings: dict[str, Any]
    curve: Binned
    score: float | None  # None until the run has finished


@dataclass(frozen=True)
class Group:
    """The seeds of one method on one environment."""

    label: str
    env_id: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def scores(self) -> np.ndarray:
        return np.array([run.score for run in self.runs if run.score is not None])


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def differing(settings: Sequence[dict[str, Any]]) -> set[str]:
    return {key for key in set().union(*settings) if any(other.get(key) != settings[0].get(key) for other in settings)}


def suite_of(config: dict[str, Any]) -> str:
    """Scores are pooled across environments only within a suite."""
    if atari := config.get("atari"):
        return "Atari, sticky actions" if atari.get("repeat_action_probability") else "Atari, older protocol"
    return "Image observations" if config.get("family") == "image" else "Flat observations"


def find_folders(roots: Sequence[Path]) -> list[Path]:
    """Every run folder in or under the roots, once. That includes a sweep's runs that failed to start."""
    found: dict[Path, Path] = {}
    for root in roots:
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder")
        for path in sorted(root.rglob("*.json")):
            if path.name in ("config.json", run_folder.SWEEP_FILE):
                found.setdefault(path.parent.resolve(), path.parent)
    return list(found.values())


def read_returns(path: Path, metric: str, notes: list[str]) -> np.ndarray:
    """The step, seconds and return of every row that has this metric: (3, rows)."""
    content = path.read_bytes()
    if content and not content.endswith((b"\n", b"}")):
        notes.append(f"Skipped the half-written last line of {path}.")
        content = content[: content.rfind(b"\n") + 1]
    schema = dict.fromkeys(["global_step", "seconds", metric], pl.Float64)
    try:
        table = pl.read_ndjson(content, schema=schema)
    except pl.exceptions.ComputeError:  # a damaged line, or a NaN, which only Python's slower reader accepts
        rows, damaged = [], 0
        for line in content.splitlines():
            try:
                row = json.loads(line)
                if metric in row:
                    rows.append([float(row[key]) for key in schema])
            except (ValueError, TypeError, KeyError):
                damaged += 1
        if damaged:
            notes.append(f"Skipped {damaged} damaged line(s) of {path}.")
        table = pl.DataFrame(rows, schema=schema, orient="row")
    return table.drop_nulls().to_numpy().T


def bin_means(rows: np.ndarray, total_steps: int, bins: int) -> Binned:
    # An evaluation due at a bin's edge comes up to --num-envs steps late, so edges lie between the round numbers.
    index = np.rint(rows[0] * bins / total_steps).astype(int)
    filled, place, counts = np.unique(index, return_inverse=True, return_counts=True)
    return Binned(filled, *(np.bincount(place, column) / counts for column in rows))


def final_score(rows: np.ndarray, total_steps: int, last: float) -> float:
    """The mean of the returns logged in the last share of the steps, or else the last return."""
    steps, _, returns = rows
    # Evaluations come a few steps after they are due; the one due just as the window opens stays outside it.
    late = returns[steps > total_steps * (1 - 0.99 * last)]
    return float(late.mean() if len(late) else returns[-1])


def read_run(
    folder: Path, returns: str, bins: int, last: float, unfinished: bool, any_code: bool, notes: list[str]
) -> Run:
    """Raises an error that says why, if the run cannot be used."""
    if not run_folder.is_started(folder):
        raise ValueError("it has not started; see its log.txt")
    config = run_folder.read_json(folder / "config.json")
    if config.get("format") != run_folder.FORMAT:
        raise ValueError(f"its config.json is not of format {run_folder.FORMAT}")
    if missing := {"algorithm", "env_id", "seed", "total_timesteps", "finished"} - config.keys():
        raise ValueError(f"its config.json lacks {', '.join(sorted(missing))}")
    if not (config["finished"] or unfinished):
        raise ValueError(f"it is unfinished, at {run_folder.progress(folder):.0%} (--unfinished draws it)")
    rows = read_returns(folder / "metrics.jsonl", METRICS[returns], notes)
    if not rows.size:
        raise ValueError("it has no evaluations (try --returns train)" if returns == "eval" else "no episode ended")
    if not np.isfinite(rows).all():
        raise ValueError("it logged a return that is not finite")
    if not config["finished"]:
        notes.append(f"Drew {folder} but gave it no score: it is unfinished, at {run_folder.progress(folder):.0%}.")

    record = folder / run_folder.SWEEP_FILE
    code = {} if any_code else {"code": run_folder.code_that_ran(folder, config["algorithm"])}
    return Run(
        folder=folder,
        name=run_folder.read_json(record)["name"] if record.exists() else config["algorithm"],
        env_id=config["env_id"],
        seed=config["seed"],
        suite=suite_of(config),
        hardware=config.get("hardware", "unknown"),
        settings=run_folder.settings(config) | code,
        curve=bin_means(rows, config["total_timesteps"], bins),
        score=final_score(rows, config["total_timesteps"], last) if config["finished"] else None,
    )


def make_groups(runs: Sequence[Run], notes: list[str]) -> list[Group]:
    """Group by name and environment. Where runs of one name differ by more than the seed, the labels say how."""
    groups = []
    for (name, _), named in group_by(runs, lambda run: (run.name, run.suite)).items():
        by_env = group_by(named, lambda run: run.env_id)
        keys = sorted({key for same in by_env.values() for key in differing([run.settings for run in same])})
        if keys:
            advice = " (--allow-code-changes overlooks the code)" if "code" in keys else ""
            notes.append(f"Split {name}, as its runs differ in {', '.join(keys)}{advice}.")
        seeds: dict[tuple[str, str], dict[int, Run]] = defaultdict(dict)
        for run in sorted(named, key=lambda run: run.score is None):  # of two with one seed, keep a finished one
            details = ", ".join(f"{key}={run.settings.get(key)!r}" for key in keys)
            kept = seeds[f"{name} ({details})" if keys else name, run.env_id].setdefault(run.seed, run)
            if kept is not run:
                notes.append(f"Left out {run.folder}: it repeats the settings and seed of {kept.folder}.")
        groups += [Group(label, env_id, list(same.values())) for (label, env_id), same in seeds.items()]
    return sorted(groups, key=lambda group: (group.env_id, group.label))
