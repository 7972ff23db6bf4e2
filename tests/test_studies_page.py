"""Follow docs/studies.md with the real scripts, on a smaller grid."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from algos import rainbow
from algos.tools import sweep

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/studies.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


COPY, SWEEP, COMPARE, METRIC, ABLATIONS = (shlex.split(block.replace("\\\n", "")) for block in blocks("bash"))


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "algos", tmp_path / "algos")
    monkeypatch.chdir(tmp_path)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for key, value in {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **offline}.items():
        monkeypatch.setenv(key, value)


def run(words):
    subprocess.run([sys.executable if word == "python" else word for word in words], check=True)


def last_value(folder, key):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row][-1]


def test_from_a_copy_of_dqn_to_a_figure():
    run(COPY)
    old, new = ("".join(line[1:] for line in blocks("diff")[0].splitlines(True) if line[0] != sign) for sign in "+-")
    source = Path("my_dqn.py").read_text(encoding="utf-8")
    assert source.count(old) == 1
    Path("my_dqn.py").write_text(source.replace(old, new), encoding="utf-8")

    split = SWEEP.index("--")  # of a repeated flag, the last wins
    shorter = ["--total-timesteps", "1600", "--learning-starts", "800", "--eval-episodes", "1"]
    run([*SWEEP[:split], "--env-ids", "CartPole-v1", "--seeds", "1", *SWEEP[split:], *shorter])
    run(COMPARE)

    figure = Path(re.search(r"draws `(.*?)`", PAGE)[1])
    assert figure.read_bytes().startswith(b"\x89PNG")
    plotted = csv.DictReader(figure.with_suffix(".csv").read_text().splitlines())
    assert {row["method"] for row in plotted} == {"my_dqn", "dqn", "double_dqn"}
    mine, plain = (last_value(f"runs/study/{name}/CartPole-v1/seed-1", "losses/q_values") for name in ["my_dqn", "dqn"])
    assert mine != plain

    run(METRIC)
    assert "losses/q_values over the last" in Path(METRIC[-1], "scores.md").read_text()


def test_the_variants_have_the_names_and_flags_that_the_page_says(monkeypatch):
    jobs = []
    monkeypatch.setattr(sweep, "run_locally", lambda grid, *_: jobs.extend(grid) or {})
    sweep.main(ABLATIONS[2:])
    assert {job.name for job in jobs} == set(re.findall(r"`(.*?)`", re.search(r"The methods are .*", PAGE)[0]))
    for job in (job for job in jobs if job.script.stem == "rainbow"):
        args = rainbow.parse_args([word for words in job.flags.values() for word in words])
        assert job.learning_flags.items() <= vars(args).items()


def test_a_script_accepts_what_a_wandb_agent_builds_from_the_sweep_file():
    run(COPY)
    search = yaml.safe_load(blocks("yaml")[0])
    chosen = {key: p.get("value") or p.get("min") or p["values"][0] for key, p in search["parameters"].items()}
    flags = create_sweep_command_args({"args": {key: {"value": value} for key, value in chosen.items()}})["args"]
    macros = {"${env}": [], "${interpreter}": ["python"], "${program}": [search["program"]], "${args}": flags}
    run([*(word for item in search["command"] for word in macros.get(item, [item])), "--total-timesteps=200"])

    (folder,) = Path("runs").iterdir()
    config = json.loads((folder / "config.json").read_text())
    assert chosen.items() <= config.items() and config["wandb_id"]
    assert last_value(folder, search["metric"]["name"]) > 0
