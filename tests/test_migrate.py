"""The archives in data/ hold a small run of each script in each of its formats, as released. Never rewrite them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SCRIPTS, column, config, everything, resume, rows

from algos.tools import migrate

NAMES = ["dqn", "double_dqn", "dueling", "per", "c51", "qrdqn", "rainbow"]
OUTPUTS = json.loads((ROOT / "tests/data/format_1_outputs.json").read_text())  # from the scripts in those folders


@pytest.fixture
def runs(tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/format_1.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", NAMES)
def test_a_migrated_run_opens_whole(name, runs):
    algo, folder, expected = SCRIPTS[name], runs / name, OUTPUTS[name]
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(algo.Refusal, match=f"python algos/tools/migrate.py {folder}"):
        algo.load(folder)
    migrate.main([runs])
    moved = {"config.json": "config.format_1.json", "checkpoint.pt": "checkpoint.format_1.pt"}
    assert {file: (folder / moved.get(file, file)).read_bytes() for file in before} == before
    values = algo.load(folder).greedy(torch.tensor(OUTPUTS["observations"]))[0]
    assert values.tolist() == pytest.approx(expected["values"], abs=1e-4)

    args = algo.parse_args(["--resume", str(folder)])
    replay, saved = algo.Replay(args, algo.prepare(args)[0], torch.device("cpu")), torch.load(folder / "checkpoint.pt")
    replay.load_state_dict(saved["replay"])
    replay.end.fill_(replay.added)
    batch, entries = everything(replay), saved.get("priorities", {}).get("table")
    found = torch.stack([batch.obs[:, 0], batch.actions, batch.rewards, batch.discounts, batch.next_obs[:, 0]], dim=1)
    found = found if entries is None else torch.column_stack([found, entries.flatten()[batch.slots].float()])
    waiting = 4 if name == "rainbow" else 0  # format 1 held back the newest n − 1 rounds, and kept as many more
    assert len(found) == pytest.approx(len(expected["transitions"]), abs=waiting)
    shared = found[: len(found) - waiting]
    torch.testing.assert_close(shared, torch.tensor(expected["transitions"])[-len(shared) :])

    logged = rows(folder)
    resume(algo, folder, total_timesteps=280)
    assert rows(folder)[: len(logged)] == logged and config(folder)["finished"]
    counts = {state["step"].item() for state in torch.load(folder / "checkpoint.pt")["optimizer"]["state"].values()}
    assert counts == {column(folder, "charts/updates")[-1]} == {30}


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_an_interrupted_migration_can_be_run_again(renames, runs, monkeypatch):
    allowed, replace = iter(range(renames)), Path.replace
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="error"):
        patch.setattr(Path, "replace", lambda path, target: (next(allowed), replace(path, target)))
        migrate.main([runs / "per"])
    for _ in range(2):
        migrate.main([runs / "per"])
    assert "counters" in torch.load(runs / "per/checkpoint.format_1.pt")
    resume(SCRIPTS["per"], runs / "per", total_timesteps=280)
    assert column(runs / "per", "charts/updates")[-1] == 30


def test_one_damaged_run_does_not_hold_up_the_others(runs):
    (runs / "c51/checkpoint.pt").write_text("damaged")
    with pytest.raises(SystemExit, match="c51"):
        migrate.main([runs])
    assert [config(runs / name)["format"] for name in ("c51", "dqn")] == [1, 2]
    with pytest.raises(SystemExit, match="no run folder"):
        migrate.main([runs / "nowhere"])


@pytest.mark.parametrize("name", SCRIPTS)
def test_format_2_folders_open_as_they_are(name, tmp_path):
    shutil.unpack_archive(ROOT / "tests/data" / ("format_2.zip" if name in NAMES else "format_2_pqn_iqn.zip"), tmp_path)
    algo, folder = SCRIPTS[name], tmp_path / name
    logged = rows(folder)
    evaluation = algo.evaluate(algo.load(folder, **dict(args := algo.Args(evaluate=str(folder)))), args, 200)
    assert evaluation == pytest.approx({key: logged[-1][key] for key in evaluation}, abs=1e-4)
    resume(algo, folder, total_timesteps=280)
    assert rows(folder)[: len(logged)] == logged
    counts = {state["step"].item() for state in torch.load(folder / "checkpoint.pt")["optimizer"]["state"].values()}
    assert counts == {column(folder, "charts/updates")[-1]} == {36 if name == "pqn" else 30}
