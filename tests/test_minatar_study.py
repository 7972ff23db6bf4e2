"""The MinAtar study's file of evaluations, and the tables that are made from it."""

import json

import numpy as np
import pytest
from helpers import ROOT

from docs.experiments import minatar


def write_run(study, method, seed, first_score, finished=True, steps=minatar.STEPS):
    folder = study / method / f"seed-{seed}"
    folder.mkdir(parents=True)
    config = {"algorithm": "dqn", "env_id": "MinAtar/Breakout-v0", "seed": seed, "hardware": "cpu"}
    config |= {"total_timesteps": steps, "eval_episodes": 30, "finished": finished}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "sweep.json").write_text(json.dumps({"name": method}))
    rest = {"seconds": 1, "eval/standard_error": 1, "eval/start_value": 6, "eval/discounted_return": 4}
    rows = [{"global_step": 100_000 * (i + 1), "eval/episodic_return": first_score + i, **rest} for i in range(10)]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_finished_runs_join_the_file_and_a_rerun_replaces_its_row(tmp_path):
    table, old, new = tmp_path / "study.csv", tmp_path / "old", tmp_path / "new"
    write_run(old, "dqn", 1, first_score=50)
    write_run(old, "dqn", 2, first_score=2)
    write_run(new, "dqn", 1, first_score=1)
    write_run(new, "per", 1, first_score=0)
    write_run(new, "dqn", 3, first_score=99, finished=False)
    minatar.update(table, [old])
    minatar.update(table, [new])
    tables = minatar.tables(minatar.update(table, []))
    assert tables["Breakout, scores"].splitlines()[2:] == [
        "| `dqn` | 10.0, 11.0 | 10.5 | 5.5, 6.5 | 6.0 |",
        "| `per` | 9.0 | 9.0 | 4.5 | 4.5 |",
    ]
    assert "| `dqn` | 6.0, 6.0 | 4.0, 4.0 | 1.50 |" in tables["Breakout, values"]


def test_a_run_of_another_length_is_refused(tmp_path):
    write_run(tmp_path, "dqn", 1, first_score=1, steps=2_000_000)
    with pytest.raises(SystemExit, match="not a run of 1000000 steps"):
        minatar.update(tmp_path / "study.csv", [tmp_path])
    assert not (tmp_path / "study.csv").exists()


@pytest.mark.parametrize(("own", "arrow"), [([7, 8, 9], " ↑"), ([1, 2, 3], " ↓"), ([6, 8, 9], ""), ([8, 9], "")])
def test_an_arrow_needs_three_seeds_all_beyond_the_others(own, arrow):
    assert minatar.side(np.array(own), np.array([4, 5, 6])) == arrow


def test_the_manual_gives_the_files_tables():
    tables, page = minatar.tables(minatar.update(minatar.TABLE, [])), (ROOT / "docs/scores.md").read_text()
    assert tables and [title for title, table in tables.items() if f"\n{table}\n\n" not in page] == []
