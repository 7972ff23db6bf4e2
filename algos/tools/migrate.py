"""Bring run folders of format 1 to format 2, so that today's scripts can evaluate and resume them.

    python algos/tools/migrate.py runs/mine

Every run at or under the given folders is converted in place. Its old config and checkpoint stay beside the new ones,
as config.format_1.json and checkpoint.format_1.pt. Running the command again finishes what an interruption left.
"""

import json
import sys
from pathlib import Path
from typing import Any

import filelock
import torch
import tyro
from torch import Tensor

# The settings that format 1 lacks, as it behaved.
NEW_SETTINGS = {"env_kwargs": {}, "normalize": False, "max_hold": 1, "weight_decay": 0.0, "changes": []}
COLUMNS = ["frames", "actions", "rewards", "continues", "ages"]


def kept_slots(replay: dict[str, Any], size: int) -> Tensor:
    """The old ring's filled slots, oldest first, as far as a ring of this size holds them."""
    end = replay["row"] * replay["width"]
    start = end - replay["size"] if replay["totals"][-1] else 0  # its last row has a total once it has gone round
    return torch.arange(start, end)[-size:] % int(replay["size"])


def convert_priorities(replay: dict[str, Any], slots: Tensor, size: int, buffer_size: int) -> dict[str, Tensor]:
    """Format 1 lists priorities by their place in a queue of transitions, and format 2 by their slot."""
    largest = replay.get("largest", torch.ones((), dtype=torch.float64)).reshape(1)
    by_slot = largest.repeat(replay["size"])  # also for transitions that were still waiting for their n steps
    if "masses" in replay:
        places = torch.arange(replay["first"], replay["end"]) % replay["size"]
        by_slot[replay["queue"][places]] = replay["masses"][places]
    side = int(size**0.5) + 1
    table = torch.zeros(side * side, dtype=torch.float64)
    table[: len(slots)] = by_slot[slots] * (replay["ages"][slots] > 0) + 1e-100
    table[: max(0, len(slots) - buffer_size)] = 0  # kept only for their frames
    return {"table": table.view(side, side), "largest": largest}


def convert_checkpoint(old: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    replay, (steps, _, updates), (_, seconds, logged_bytes) = old["replay"], old["counters"], old["run"]
    size = (config["buffer_size"] // replay["width"] + 1 + replay["stack"]) * replay["width"]
    slots = kept_slots(replay, size)
    pieces = [replay[column][piece] for column in COLUMNS for piece in slots.split(10_000)]
    # Format 1's parameters share one tensor for the count of updates, which torch's Adam would raise once for each.
    moments = {i: {name: value.clone() for name, value in row.items()} for i, row in old["optimizer"]["state"].items()}
    new = {name: state for name, state in old.items() if name != "counters"}
    new |= {"optimizer": {"state": moments}, "replay": {"added": len(slots), "pieces": pieces}}
    if "alpha" in config:
        new["priorities"] = convert_priorities(replay, slots, size, config["buffer_size"])
    return new | {"run": (steps, updates, seconds, logged_bytes)}


def migrate(folder: Path) -> bool:
    """Convert one run, unless it has format 2 already. Its config changes last, so it is never half converted."""
    text = (folder / "config.json").read_text(encoding="utf-8")
    config = json.loads(text)
    if config["format"] == 2:
        return False
    if config["format"] != 1:
        raise ValueError(f"its format is {config['format']}, which is newer than this tool")
    checkpoint, backup = folder / "checkpoint.pt", folder / "checkpoint.format_1.pt"
    with filelock.FileLock(folder / ".lock", blocking=False):
        if source := next((path for path in (checkpoint, backup) if path.exists()), None):
            old = torch.load(source, "cpu", weights_only=True, mmap=True)
            if "counters" in old:  # or else it was converted before an interruption
                torch.save(convert_checkpoint(old, config), folder / "checkpoint.pt.partial")
                del old  # an open file cannot be renamed on Windows
                source.replace(backup)
                (folder / "checkpoint.pt.partial").replace(checkpoint)
        (folder / "config.format_1.json").write_text(text, encoding="utf-8")
        config = NEW_SETTINGS | config | {"format": 2}
        (folder / "config.json.partial").write_text(json.dumps(config, indent=2), encoding="utf-8")
        (folder / "config.json.partial").replace(folder / "config.json")
    return True


def main(folders: list[Path], /) -> None:
    runs = [path.parent for folder in folders for path in sorted(folder.rglob("metrics.jsonl"))]
    failures = [] if runs else [f"no run folder in {', '.join(map(str, folders))}"]
    for run in runs:
        try:
            print(f"{run}: {'converted' if migrate(run) else 'has format 2 already'}")
        except Exception as error:  # one damaged run must not hold up the others
            failures.append(f"{run} is unchanged: {error!r}")
    if failures:
        sys.exit("\n".join(f"error: {failure}" for failure in failures))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
