"""compare.py, on small made-up run folders whose answers can be worked out by hand."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from algos.tools import compare, estimates, figures


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if "figures" not in request.node.name:  # drawing takes most of the time
        monkeypatch.setattr(figures, "draw_curves", lambda *_: None)
        monkeypatch.setattr(figures, "draw_aggregates", lambda *_: None)


def write_run(returns, algorithm="dqn", env_id="E-v0", seed=1, *, under="study", name=None, code="", pace=1, **config):
    """A run of 1000 steps with evenly spaced evaluations. Its training returns are their negatives."""
    folder = Path(under, f"run-{len(list(Path(under).glob('run-*')))}")
    folder.mkdir(parents=True)
    defaults = {"format": 1, "finished": True, "total_timesteps": 1000, "family": "flat", "atari": None, "gamma": 0.99}
    config = defaults | {"algorithm": algorithm, "env_id": env_id, "seed": seed, "run_dir": str(folder)} | config
    (folder / "config.json").write_text(json.dumps(config))
    (folder / f"{algorithm}.py").write_text(code)
    if name:
        (folder / "sweep.json").write_text(json.dumps({"name": name, "flags": {}}))
    with (folder / "metrics.jsonl").open("w") as file:
        for index, value in enumerate(returns, 1):
            step = index * 1000 // len(returns)
            for row in [{"charts/episodic_return": -value}, {"charts/SPS": 1.5}, {"eval/episodic_return": value}]:
                print(json.dumps({"global_step": step, "seconds": step * pace / 100, **row}), file=file)
    return folder


def write_atari(score, game, seed=1, sticky=0.25):
    env_id = f"ALE/{game}-v5" if sticky else f"{game}NoFrameskip-v4"
    atari = {"game": game.lower(), "repeat_action_probability": sticky}
    return write_run([score], env_id=env_id, seed=seed, family="atari", atari=atari)


def run(options=""):
    compare.main(shlex.split(f"study {options}"))
    return Path("study/comparison/scores.md").read_text()


def table(name, *columns):
    with open(f"study/comparison/{name}.csv", newline="") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]


# Scores and curves


def test_scores_curves_and_figures(capsys):
    for env_id in ["E-v0", "F-v0"]:
        write_run([0, 10], env_id=env_id, seed=1)
        write_run([2, 30], env_id=env_id, seed=2, pace=3)
    report = run()
    assert "| E-v0        | dqn    | 2     | 1,000 | 20.0 [10.0, 30.0] |" in report
    assert report in capsys.readouterr().out and "Notes" not in report
    assert table("scores", "seeds", "mean", "low", "high") == [("2", "20", "10", "30")] * 2
    assert table("runs", "seed", "score")[:2] == [("1", "10"), ("2", "30")]
    points = table("curves_steps", "global_step", "mean", "low", "high")
    assert points[:2] == [("500", "1", "0", "2"), ("1000", "20", "10", "30")]
    assert table("curves_time", "seconds", "mean")[:2] == [("10", "1"), ("20", "20")]
    for name in ["curves_steps", "curves_time", "iqm"]:
        assert Path(f"study/comparison/{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "score"), [("", "19.5"), ("--last 0", "20"), ("--last 1", "10.5"), ("--returns train", "-19.5")]
)
def test_the_final_score(options, score):
    write_run(range(1, 21))
    run(options)
    assert table("scores", "mean") == [(score,)]


def test_an_evaluation_a_few_steps_late_stays_out_of_the_final_window():
    rows = [{"global_step": step, "seconds": 1, "eval/episodic_return": step} for step in (900_016, 1_000_000)]
    (write_run([], total_timesteps=1_000_000) / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run()
    assert table("scores", "mean") == [("1000000",)]


def test_each_seed_counts_once_however_many_episodes_it_played():
    write_run([1] * 500, seed=1)
    write_run([3] * 4, seed=2)
    run("--returns train --bins 20")
    assert set(table("curves_steps", "mean")) == {("-2",)}


def test_one_seed_has_no_interval():
    write_run([1, 2])
    assert "one seed" in run()
    assert table("scores", "mean", "low", "high") == [("2", "", "")]


def test_the_interval_of_a_mean_matches_theory_and_repeats():
    values = np.random.default_rng(0).normal(size=200)
    estimate = estimates.mean(values)
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * values.std() / 200**0.5, rel=0.08)
    assert estimates.mean(values) == estimate


# Grouping


def test_runs_with_other_settings_are_never_averaged():
    write_run([1], seed=1)
    write_run([3], seed=2, device="cuda", track=True, log_frequency=7, wandb_id="x", versions={"torch": "9"})
    write_run([50], seed=3, gamma=0.5)
    write_run([70], seed=1, name="dqn-low", gamma=0.5)
    assert "Split dqn, as its runs differ in gamma" in run()
    assert table("scores", "method", "mean") == [
        ("dqn (gamma=0.5)", "50"),
        ("dqn (gamma=0.99)", "2"),
        ("dqn-low", "70"),
    ]


def test_runs_with_other_code_are_not_averaged_unless_asked():
    write_run([1], seed=1, code="loss = 1")
    write_run([3], seed=2, code='"""Now documented."""\nloss = 1  # and commented')
    write_run([8], seed=3, code="loss = 2")
    (write_run([4], seed=4, code="loss = 1") / "dqn_from_step_500.py").write_text("loss = 2")
    run()
    assert sorted(table("scores", "mean")) == [("2",), ("4",), ("8",)]
    run("--allow-code-changes")
    assert table("scores", "method", "mean") == [("dqn", "4")]


def test_several_folders_count_each_seed_once():
    write_run([1], seed=1)
    write_run([3], seed=2, under="more")
    write_run([99], seed=1, under="more")
    assert "Left out more/run-1: it repeats the settings and seed of study/run-0" in run("more more/run-0 ./study")
    assert table("scores", "seeds", "mean") == [("2", "2")]


def test_unequal_budgets_and_hardware_are_pointed_out():
    write_run([1], hardware="cpu")
    write_run([1], "per", hardware="H100", total_timesteps=2000)
    report = run()
    assert "different numbers of steps" in report and "different hardware: H100, cpu" in report


# Across environments


def test_the_iqm_drops_the_top_and_bottom_quarter():
    assert estimates.interquartile_mean([np.array([-90, 1, 2, 900]), np.array([0, 3, 6, 7])]).value == 3


def test_the_bootstrap_resamples_within_environments():
    assert estimates.interquartile_mean([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_atari_is_human_normalised_and_its_protocols_stay_apart():
    for seed in (1, 2):
        write_atari(14.6, "Pong", seed)  # human
        write_atari(1.7, "Breakout", seed)  # random
        write_atari(5, "Adventure", seed)
        write_atari(-20.7 + 2 * 35.3, "Pong", seed, sticky=0)
        write_atari(1.7 + 2 * 28.8, "Breakout", seed, sticky=0)
    write_run([1])
    assert "Left ALE/Adventure-v5 out of the IQM: no human score" in run()
    assert table("iqm", "suite", "runs", "iqm") == [
        ("Atari, older protocol", "4", "2"),
        ("Atari, sticky actions", "4", "0.5"),
    ]
    assert len(estimates.atari_scales()) == 57


def test_the_iqm_leaves_out_methods_that_miss_an_environment_or_change_settings():
    for env_id, low, high, gamma in [("E-v0", 0, 10, 0.9), ("F-v0", -500, -100, 0.5)]:
        write_run([low, (low + high) / 2], "dqn", env_id)
        write_run([low, high], "tuned", env_id, gamma=gamma)
    write_run([0, 1], "partial", "E-v0")
    report = run()
    assert "it has no score on F-v0" in report and "its environments differ in gamma" in report
    assert table("iqm", "method", "iqm") == [("dqn", "0.5")]
    run("--per-env-settings")
    assert table("iqm", "method", "iqm") == [("dqn", "0.5"), ("tuned", "1")]


def test_an_aggregate_that_no_longer_applies_is_removed():
    write_run([0, 1], env_id="E-v0")
    write_run([0, 1], env_id="F-v0", under="more")
    run("more")
    assert Path("study/comparison/iqm.csv").exists()
    run()
    assert not Path("study/comparison/iqm.csv").exists()


# Imperfect folders


def test_unfinished_runs_never_get_a_score():
    write_run([1, 2, 3, 4], seed=1)
    metrics = write_run([3, 4, 5, 6], seed=2, finished=False) / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:6]) + '{"global_step": 75')
    assert "Left out study/run-1: it is unfinished, at 50%" in run()
    assert len(table("curves_steps", "mean")) == 4
    assert "half-written last line" in run("--unfinished")
    assert table("curves_steps", "mean") == [("2",), ("3",)]
    assert table("scores", "seeds", "mean") == [("1", "4")]


def test_figures_of_a_study_with_no_finished_run():
    write_run([1, 2], finished=False)
    assert "gave it no score" in run("--unfinished --format pdf")
    assert table("scores", "mean") == [] and Path("study/comparison/curves_steps.pdf").exists()


def test_a_damaged_line_or_a_nan_loss_costs_no_other_row():
    metrics = write_run([1, 2]) / "metrics.jsonl"
    metrics.write_text('{"glob\n{"global_step": 1, "seconds": 0, "losses/td_loss": NaN}\n' + metrics.read_text())
    assert "Skipped 1 damaged line" in run()
    assert table("curves_steps", "mean") == [("1",), ("2",)]


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", '{"format": 2}', "not of format 1"),
        ("config.json", '{"format": 1}', "lacks algorithm"),
        ("config.json", None, "has not started"),
        ("metrics.jsonl", "", "no evaluations (try --returns train)"),
        ("metrics.jsonl", None, "No such file"),
        ("metrics.jsonl", '{"global_step": 1, "seconds": 1, "eval/episodic_return": NaN}\n', "not finite"),
    ],
)
def test_an_unusable_run_is_named_and_left_out(file, content, reason):
    write_run([1], seed=1)
    path = write_run([9], seed=2, name="dqn") / file
    path.unlink() if content is None else path.write_text(content)
    (note,) = [line for line in run().splitlines() if line.startswith("- Left out study/run-1")]
    assert reason in note
    assert table("scores", "mean") == [("1",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "no runs to compare in study"),
        ("typo", "typo is not a folder"),
        ("--bins 0", "--bins"),
        ("--last 2", "--last"),
    ],
)
def test_an_empty_folder_and_bad_input_are_refused(options, message):
    Path("study").mkdir()
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(options)
    assert not any(Path("study").iterdir())


def test_names_stay_text_in_tables_and_figures():
    write_run([-1], name=r"=A1|$\oops$<b>")
    assert r"=A1\|\$\\oops\$\<b>" in run()
    assert table("scores", "method", "mean") == [(r"'=A1|$\oops$<b>", "-1")]
