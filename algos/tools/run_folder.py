"""What sweep and compare both know about a run folder: its files, and what makes two runs the same experiment."""

import ast
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

FORMATS = (1, 2)  # copies of the older scripts go on writing format 1
SWEEP_FILE = "sweep.json"  # added by a sweep: the method's name and the learning flags that it was given

# Flags that change how a run is carried out, but not what it learns.
OPERATIONAL = {
    *("run_dir", "resume", "evaluate", "device", "compile", "cuda_graphs"),
    *("track", "wandb_project_name", "wandb_entity", "capture_video"),
    *("checkpoint_seconds", "keep_checkpoint", "log_frequency"),
}
BOOKKEEPING = {"format", "versions", "hardware", "wandb_id", "finished", "changes"}

# How the scripts of format 1 behaved, in the flags that format 2 added.
FORMAT_1_FLAGS = {"env_kwargs": {}, "normalize": False, "max_hold": 1, "weight_decay": 0.0}
# The emulator's settings that format 1 spells out, and format 2 leaves to their defaults.
EMULATOR = {"maxpool": True, "stack_num": 4, "grayscale": True, "img_height": 84, "img_width": 84}
EMULATOR |= {"episodic_life": False, "life_loss_info": False}

_code_versions: dict[bytes, str] = {}  # by source; a functools.cache could not be pickled for Slurm


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """A run's config, with the same entries in either format."""
    config = read_json(folder / "config.json")
    if config.get("atari"):
        older = "NoFrameskip" in config.get("env_id", "")
        config["atari"] = EMULATOR | {"life_loss_cuts_bootstrap": older} | config["atari"]
    return FORMAT_1_FLAGS | config if config.get("format") == 1 else config


def read_rows(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """The rows in these lines of a metrics.jsonl. A damaged or half-written line gives an empty one."""
    for line in lines:
        try:
            row = json.loads(line)
            row["global_step"], row["seconds"] = float(row["global_step"]), float(row["seconds"])
        except (ValueError, TypeError, KeyError):
            row = {}
        yield row


def is_started(folder: Path) -> bool:
    return (folder / "config.json").exists()


def is_finished(folder: Path) -> bool:
    return is_started(folder) and read_json(folder / "config.json").get("finished") is True


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """The entries of a config that runs must share to be seeds of one experiment."""
    flags = {key: value for key, value in config.items() if key not in OPERATIONAL | BOOKKEEPING | {"seed", "atari"}}
    return flags | {f"atari.{key}": value for key, value in (config.get("atari") or {}).items()}


def learning_changes(config: dict[str, Any]) -> list[tuple[int, str, Any]]:
    """The step, name and old value of each learning flag that a resume changed. Format 1 does not record them."""
    changes = config.get("changes", [])
    if not (isinstance(changes, list) and all(isinstance(change, dict) and "step" in change for change in changes)):
        raise ValueError("the changes in its config.json are not a list of steps and flags")
    ignored = OPERATIONAL | {"step"}
    return [(change["step"], flag, old) for change in changes for flag, old in change.items() if flag not in ignored]


def code_version(script: Path) -> str:
    """A short hash of a script's code. Comments, docstrings and layout do not count."""
    source = script.read_bytes()
    if source not in _code_versions:
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        _code_versions[source] = hashlib.sha256(ast.dump(tree).encode()).hexdigest()[:7]
    return _code_versions[source]


def code_that_ran(folder: Path, algorithm: str) -> str:
    """The code version of a run: several, joined by +, if it has format 1 and was resumed with an edited script."""
    pattern = re.escape(algorithm) + r"(_from_step_\d+)?\.py"
    versions = {code_version(path) for path in folder.iterdir() if re.fullmatch(pattern, path.name)}
    return "+".join(sorted(versions)) or "unknown"


def last_lines(path: Path) -> list[str]:
    """The last few lines of a file that may be large, missing or still being written."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16_384))
        return file.read().decode(errors="replace").strip().splitlines()


def progress(folder: Path) -> float:
    """The share of its steps that a run has logged."""
    row = next(filter(None, read_rows(reversed(last_lines(folder / "metrics.jsonl")))), None)
    return float(row["global_step"] / read_config(folder)["total_timesteps"]) if row and is_started(folder) else 0.0
