"""compare.py, on small made-up run folders whose answers can be worked out by hand."""

import csv
import json
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SCRIPTS, config, train

from algos.tools import compare, estimates, figures, migrate, run_folder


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
    defaults = {"format": 2, "finished": True, "total_timesteps": 1000, "family": "flat", "atari": False, "gamma": 0.99}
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


def log(folder, *rows):
    with (folder / "metrics.jsonl").open("a") as file:
        for row in rows:
            print(json.dumps({"global_step": 1000, "seconds": 10} | row), file=file)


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


# Any metric


def test_figures_of_a_metric_of_ones_own(monkeypatch):
    name, titles, draw = "my/$\\é*", [], figures.draw_curves
    monkeypatch.setattr(figures, "draw_curves", lambda *args: titles.append(args[3]) or draw(*args))
    for env_id in ["E-v0", "F-v0"]:
        log(write_run([1, 2], env_id=env_id), {name: 3e-5}, {name: "text"}, {name: None})
    write_run([1, 2], "per")
    report = run(f"--metric '{name}'")
    assert titles == [name] * 2 and table("curves_steps", "mean") == [("3e-05",)] * 2
    assert r"my/\$\\é\* over the last" in report and "| 3e-05 " in report
    assert "Left out study/run-2: it did not log my/" in report
    assert not Path("study/comparison/iqm.csv").exists()


def test_a_metric_that_no_run_has_is_refused_with_a_list():
    write_run([1])
    log(write_run([1], "per"), {"my/own": 1, "my/text": "a"})
    names = "charts/SPS, charts/episodic_return, eval/episodic_return, my/own"
    with pytest.raises(SystemExit, match=f"^error: no run logged 'my/onw'; the metrics are {names}$"):
        run("--metric my/onw")


# Both formats


def test_a_run_of_format_1_and_its_migrated_twin_are_seeds_of_one_method():
    zipfile.ZipFile(ROOT / "tests/data/format_1.zip").extractall("study")
    names = sorted(path.name for path in Path("study").iterdir())
    for name in names:
        twin = shutil.copytree(Path("study", name), Path("study/twins", name))
        (twin / "config.json").write_text(json.dumps(config(twin) | {"seed": 2}))
        assert migrate.migrate(twin)
    assert "Notes" not in run()
    assert table("scores", "method", "seeds") == [(name, "2") for name in names]


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_both_formats_spell_one_atari_protocol(env_id):
    older, dqn = env_id.endswith("v4"), SCRIPTS["dqn"]
    old = {"game": "pong", "repeat_action_probability": 0.0 if older else 0.25, "noop_max": 30 * older}
    old |= {"use_fire_reset": older, "life_loss_cuts_bootstrap": older, "max_num_frames_per_episode": 108_000}
    old |= {"frameskip": 4, "maxpool": True, "stack_num": 4, "grayscale": True, "img_height": 84, "img_width": 84}
    old |= dict.fromkeys(["full_action_space", "reward_clipping", "episodic_life", "life_loss_info"], False)
    write_run([1], env_id=env_id, seed=1, format=1, atari=old)
    with dqn.Environments(dqn.Args(env_id=env_id), 1) as envs:
        write_run([3], env_id=env_id, seed=2, atari=envs.rules, **run_folder.FORMAT_1_FLAGS)
    assert "Notes" not in run() and table("scores", "method", "seeds") == [("dqn", "2")]


def test_what_a_real_script_records_about_resumes_and_updates():
    dqn = SCRIPTS["dqn"]
    train(dqn, Path("study/idle"), learning_starts=500)
    train(dqn, Path("study/longer"), keep_checkpoint=True)
    dqn.train(dqn.parse_args(["--resume=study/longer", "--total-timesteps=240", "--log-frequency=20"]))
    assert "Left out study/idle: it made no update" in run()
    assert table("scores", "method") == [("dqn [total_timesteps=200 until step 200]",)]


# Grouping


def test_a_resume_that_changed_learning_keeps_a_run_apart():
    write_run([1], seed=1, changes=[])
    write_run([3], seed=2, changes=[{"step": 400, "resume": None}, {"step": 400, "device": "cuda"}])
    for seed in (3, 4):
        write_run([50], seed=seed, changes=[{"step": 400, "resume": None}, {"step": 400, "gamma": 0.5}])
    write_run([70], seed=5, changes=[{"step": 600, "gamma": 0.5}])
    write_run([90], seed=6, changes=["gamma"])
    report = run()
    assert "Kept study/run-2 apart: a resume changed gamma from 0.5 at step 400" in report
    assert "Left out study/run-5: the changes" in report
    assert table("scores", "method", "seeds", "mean") == [
        ("dqn", "2", "2"),
        ("dqn [gamma=0.5 until step 400]", "2", "50"),
        ("dqn [gamma=0.5 until step 600]", "1", "70"),
    ]


@pytest.mark.parametrize("other", ["per", "dqn"])
@pytest.mark.parametrize(
    ("one", "two", "difference"),
    [
        ({"max_episode_steps": 0}, {"max_episode_steps": 50}, "max_episode_steps=50"),
        ({"env_kwargs": {}}, {"env_kwargs": {"a": 1}}, "env_kwargs={'a': 1}"),
        ({"atari": {"repeat_action_probability": 0.25}}, {"atari": {"repeat_action_probability": 0}}, "probability=0"),
        (
            {"env_id": "ALE/Pong-v5", "atari": {"game": "pong", "noop_max": 0}},
            {"env_id": "PongNoFrameskip-v4", "atari": {"game": "pong", "noop_max": 30}},
            "atari.noop_max=30",
        ),
    ],
)
def test_environments_that_differ_are_pointed_out(other, one, two, difference):
    write_run([1], **one)
    write_run([2], other, **two)
    (note,) = [line for line in run().splitlines() if "are not comparable" in line]
    assert f"{difference} for {other}" in note
    assert len(set(table("scores", "env_id", "method"))) == 2


def test_the_spelling_of_env_kwargs_splits_nothing():
    write_run([1], seed=1, env_kwargs={"a": 1, "b": 2})
    write_run([3], seed=2, env_kwargs={"b": 2.0, "a": 1})
    write_run([9], seed=3, env_kwargs={})
    run()
    assert sorted(table("scores", "mean")) == [("2",), ("9",)]


def test_linked_folders_are_followed_once():
    write_run([1], seed=1)
    write_run([3], seed=2, under="elsewhere")
    for name, target in {"linked": "../elsewhere", "twice": "run-0", "loop": ".", "gone": "../unmounted"}.items():
        Path("study", name).symlink_to(target)
    assert run().endswith("## Notes\n\n- Skipped study/gone: it is a link that leads nowhere.\n")
    assert table("scores", "seeds", "mean") == [("2", "2")]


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


def test_a_run_that_made_no_update_is_left_out():
    log(write_run([1], seed=1), {"charts/updates": 0}, {"charts/updates": 7})
    log(write_run([9], seed=2), {"charts/updates": 0}, {"eval/episodic_return": 9})
    assert "Left out study/run-1: it made no update" in run()
    assert table("scores", "mean") == [("1",)]


def test_evaluations_that_were_cut_short_are_pointed_out():
    log(write_run([1]), *({"eval/episodic_return": 1, "eval/share_cut_short": share} for share in (0, 0.3)))
    assert "1 of 3 evaluation(s) of study/run-0 were cut short, in up to 30%" in run()
    assert "cut short" not in run("--returns train")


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
        ("config.json", '{"format": 3}', "not of format 1 or 2"),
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
        ("--metric x --returns train", "not both"),
        ("--metric x", "no runs to compare in study"),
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
