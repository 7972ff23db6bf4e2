"""Time compare.py on 300 made-up runs of Atari length (6 methods, 10 games, 5 seeds; 1.5 GB in a temporary folder).

python tests/benchmarks/compare_speed.py
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

ALGOS = Path(__file__).parents[2] / "algos"
METHODS = ["dqn", "double_dqn", "per", "c51", "qrdqn", "rainbow"]
GAMES = ["alien", "amidar", "assault", "asterix", "boxing", "breakout", "enduro", "pong", "qbert", "seaquest"]
SCRIPT = (ALGOS / "dqn.py").read_bytes()
STEPS = 50_000_000


def write_run(folder: Path, method: str, game: str, seed: int, rng: np.random.Generator) -> None:
    folder.mkdir(parents=True)
    config = {"format": 1, "algorithm": method, "env_id": f"ALE/{game.title()}-v5", "family": "atari", "seed": seed}
    config |= {"total_timesteps": STEPS, "atari": {"game": game, "repeat_action_probability": 0.25}, "finished": True}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / f"{method}.py").write_bytes(SCRIPT)
    rank = METHODS.index(method)
    best, speed = rng.normal(1000 + 300 * rank, 150), rng.normal(3000 - 250 * rank, 50)

    def rows(count: int, *keys: str) -> pl.DataFrame:
        steps = np.arange(1, count + 1) * STEPS // count
        values = {key: best * np.tanh(3 * steps / STEPS) + rng.normal(0, 50, count) for key in keys}
        return pl.DataFrame({"global_step": steps, "seconds": steps / speed, **values})

    kinds = [
        rows(int(rng.integers(10_000, 50_000)), "charts/episodic_return", "charts/episodic_length"),
        rows(5000, "charts/SPS", "losses/td_loss", "losses/q_values"),
        rows(200, "eval/episodic_return"),
    ]
    lines = pl.concat(kind.select("global_step", line=pl.struct(pl.all()).struct.json_encode()) for kind in kinds)
    (folder / "metrics.jsonl").write_text("\n".join(lines.sort("global_step")["line"].to_list()) + "\n")


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as study:
        for method, game, seed in product(METHODS, GAMES, range(5)):
            write_run(Path(study, method, game, str(seed)), method, game, seed, rng)
        print(f"{sum(path.stat().st_size for path in Path(study).rglob('*.jsonl')) / 1e9:.2f} GB of metrics")
        for returns in ("eval", "train"):
            start = time.perf_counter()
            command = [sys.executable, str(ALGOS / "tools/compare.py"), study, "--returns", returns, *sys.argv[1:]]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"--returns {returns}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
