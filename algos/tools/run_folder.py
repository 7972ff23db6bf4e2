"""What sweep and compare both know about a run folder: its files, and what makes two runs the same experiment."""

import ast
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

FORMAT = 1
SWEEP_FILE = "sweep.json"  # added by a sweep: the method's name and the learning flags that it was given

# Flags that change how a run is carried out, but not what it learns.
OPERATIONAL = {
    *("run_dir", "resume", "evaluate", "device", "compile", "cuda_graphs"),
    *("track", "wandb_project_name", "wandb_entity", "capture_video"),
    *("checkpoint_seconds", "keep_checkpoint", "log_frequency"),
}
BOOKKEEPING = {"format", "versions", "hardware", "wandb_id", "finished"}

_code_versions: dict[bytes, str] = {}  # by source; a functools.cache could not be pickled for Slurm


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object")
    return content


def is_started(folder: Path) -> bool:
    return (folder / "config.json").exists()


def is_finished(folder: Path) -> bool:
    return is_started(folder) and read_json(folder / "config.json").get("finished") is True


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """The entries of a config that runs must share to be seeds of one experiment."""
    flags = {key: value for key, value in config.items() if key not in OPERATIONAL | BOOKKEEPING | {"seed", "atari"}}
    return flags | {f"atari.{key}": value for key, value in (config.get("atari") or {}).items()}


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
    """The code version of a run: several, joined by +, if it was resumed with an edited script."""
    pattern = re.escape(algorithm) + r"(_from_step_\d+)?\.py"
    versions = {code_version(path) for path in folder.iterdir() if re.fullmatch(pattern, path.name)}
    return "+".join(sorted(versions)) or "unknown"


def last_lines(path: Path) -> list[str]:
    """The last few lines of a file that may be large, missing or still being written."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
        return file.read().decode(errors="replace").strip().splitlines()


def progress(folder: Path) -> float:
    """The share of its steps that a run has logged."""
    for line in reversed(last_lines(folder / "metrics.jsonl")):
        try:
            return float(json.loads(line)["global_step"] / read_json(folder / "config.json")["total_timesteps"])
        except (ValueError, OSError):  # half written
            continue
    return 0.0
