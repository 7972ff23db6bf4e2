"""Read run folders, and sort the runs into groups that differ only by their seed."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import run_folder

RETURNS = {"eval": "eval/episodic_return", "train": "charts/episodic_return"}

NOTES: list[str] = []  # what the reader of the report that is being made should know
note = NOTES.append

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class Binned(NamedTuple):
    """A run's means over each stretch of steps in which it logged the metric."""

    bins: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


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
    """Every run folder in or under the roots, once, links included. So are a sweep's runs that failed to start."""
    found, seen = [], set()
    for root in roots:
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder")
        for parent, folders, files in os.walk(root, onerror=lambda error: note(f"Skipped: {error}."), followlinks=True):
            folder, is_run = Path(parent), "config.json" in files or run_folder.SWEEP_FILE in files
            if folder.resolve() in seen:  # which also ends a loop of links
                folders.clear()
                continue
            seen.add(folder.resolve())
            folders[:] = sorted(name for name in folders if not (is_run and name == "wandb"))
            if is_run:
                found.append(folder)
            for name in sorted(name for name in files if not os.path.exists(folder / name)):
                note(f"Skipped {folder / name}: it is a link that leads nowhere.")
    return found


def read_lines(folder: Path) -> list[str]:
    return (folder / "metrics.jsonl").read_bytes().decode(errors="replace").split("\n")


def rows_with(metric: str, lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """The rows that give this metric a number, and the damaged ones, empty. For speed, other lines are not parsed."""
    key = json.dumps(metric)
    rows = run_folder.read_rows(line for line in lines if key in line or line.rstrip()[-1:] not in "}")
    return (row for row in rows if not row or isinstance(row.get(metric), (int, float)))


def metric_names(folders: Iterable[Path]) -> list[str]:
    """Every name under which one of these runs logged a number."""
    logs = (read_lines(folder) for folder in folders if (folder / "metrics.jsonl").is_file())
    rows = (row for lines in logs for row in run_folder.read_rows(lines))
    names = {name for row in rows for name, value in row.items() if isinstance(value, (int, float))}
    return sorted(names - {"global_step", "seconds"})


def read_metric(folder: Path, metric: str) -> np.ndarray:
    """The step, seconds and value of every row that has this metric: (3, rows)."""
    lines, path = read_lines(folder), folder / "metrics.jsonl"
    if lines[-1] and not lines[-1].endswith("}"):
        note(f"Skipped the half-written last line of {path}.")
        lines.pop()
    if next(filter(None, rows_with("charts/updates", reversed(lines))), {}).get("charts/updates") == 0:
        raise ValueError("it made no update, so its network is untrained")
    read = list(rows_with(metric, lines))
    rows = list(filter(None, read))
    if damaged := len(read) - len(rows):
        note(f"Skipped {damaged} damaged line(s) of {path}.")
    if not rows:
        reasons = {RETURNS["eval"]: "it has no evaluations (try --returns train)", RETURNS["train"]: "no episode ended"}
        raise ValueError(reasons.get(metric, f"it did not log {metric}"))
    table = np.array([[row[key] for row in rows] for key in ("global_step", "seconds", metric)], float)
    if not np.isfinite(table).all():
        raise ValueError(f"it logged a value of {metric} that is not finite")
    if cut := [share for row in rows if (share := row.get("eval/share_cut_short"))]:
        note(
            f"{len(cut)} of {len(rows)} evaluation(s) of {folder} were cut short, in up to {max(cut):.0%} of their "
            "episodes, which count with their return so far (--max-episode-steps sets the limit)."
        )
    return table


def bin_means(rows: np.ndarray, total_steps: int, bins: int) -> Binned:
    # An evaluation due at a bin's edge comes up to --num-envs steps late, so edges lie between the round numbers.
    index = np.rint(rows[0] * bins / total_steps).astype(int)
    filled, place, counts = np.unique(index, return_inverse=True, return_counts=True)
    return Binned(filled, *(np.bincount(place, column) / counts for column in rows))


def final_score(rows: np.ndarray, total_steps: int, last: float) -> float:
    """The mean of the values logged in the last share of the steps, or else the last value."""
    steps, _, values = rows
    # Evaluations come a few steps after they are due; the one due just as the window opens stays outside it.
    late = values[steps > total_steps * (1 - 0.99 * last)]
    return float(late.mean() if len(late) else values[-1])


def read_run(folder: Path, metric: str, bins: int, last: float, unfinished: bool, any_code: bool) -> Run:
    """Raises an error that says why, if the run cannot be used."""
    if not run_folder.is_started(folder):
        raise ValueError("it has not started; see its log.txt")
    config = run_folder.read_config(folder)
    if config.get("format") not in run_folder.FORMATS:
        raise ValueError(f"its config.json is not of format {' or '.join(map(str, run_folder.FORMATS))}")
    if missing := {"algorithm", "env_id", "seed", "total_timesteps", "finished"} - config.keys():
        raise ValueError(f"its config.json lacks {', '.join(sorted(missing))}")
    if not (config["finished"] or unfinished):
        raise ValueError(f"it is unfinished, at {run_folder.progress(folder):.0%} (--unfinished draws it)")
    changes, rows = run_folder.learning_changes(config), read_metric(folder, metric)
    if not config["finished"]:
        note(f"Drew {folder} but gave it no score: it is unfinished, at {run_folder.progress(folder):.0%}.")

    record = folder / run_folder.SWEEP_FILE
    name = run_folder.read_json(record)["name"] if record.exists() else config["algorithm"]
    if changes:  # its final settings do not describe it, so it shares a name only with runs of the same history
        name += f" [{', '.join(f'{flag}={old!r} until step {step}' for step, flag, old in changes)}]"
        history = ", ".join(f"{flag} from {old!r} at step {step}" for step, flag, old in changes)
        note(f"Kept {folder} apart: a resume changed {history}.")
    code = {} if any_code else {"code": run_folder.code_that_ran(folder, config["algorithm"])}
    return Run(
        folder=folder,
        name=name,
        env_id=config["env_id"],
        seed=config["seed"],
        suite=suite_of(config),
        hardware=config.get("hardware", "unknown"),
        settings=run_folder.settings(config) | code,
        curve=bin_means(rows, config["total_timesteps"], bins),
        score=final_score(rows, config["total_timesteps"], last) if config["finished"] else None,
    )


def make_groups(runs: Sequence[Run]) -> list[Group]:
    """Group by name and environment. Where runs of one name differ by more than the seed, the labels say how."""
    groups = []
    peers = group_by(runs, lambda run: (run.name, run.env_id))  # in any suite, as flags can move a run to another
    for (name, _), named in group_by(runs, lambda run: (run.name, run.suite)).items():
        env_ids = {run.env_id for run in named}
        keys = sorted({key for env_id in env_ids for key in differing([run.settings for run in peers[name, env_id]])})
        if keys:
            advice = " (--allow-code-changes overlooks the code)" if "code" in keys else ""
            note(f"Split {name}, as its runs differ in {', '.join(keys)}{advice}.")
        seeds: dict[tuple[str, str], dict[int, Run]] = defaultdict(dict)
        variants = [[run.settings.get(key) for key in keys] for run in named]
        for run in sorted(named, key=lambda run: run.score is None):  # of two with one seed, keep a finished one
            values = variants[variants.index([run.settings.get(key) for key in keys])]  # equal dicts print alike
            details = ", ".join(f"{key}={value!r}" for key, value in zip(keys, values, strict=True))
            kept = seeds[f"{name} ({details})" if keys else name, run.env_id].setdefault(run.seed, run)
            if kept is not run:
                note(f"Left out {run.folder}: it repeats the settings and seed of {kept.folder}.")
        groups += [Group(label, env_id, list(same.values())) for (label, env_id), same in seeds.items()]
    return sorted(groups, key=lambda group: (group.env_id, group.label))
