"""Baird's counterexample against the figures of Sutton and Barto, chapter 11."""

import os
import runpy
import shutil
import subprocess
import sys
from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest
from pytest import approx

from algos import baird_divergence as baird


def run(name, steps=1000, **flags):
    """Up to 1,000, a step is also its index in the curves."""
    flags |= {"tdc": True, "emphatic": True, "layer_norm": True, "target_network_frequency": (1, 10, 100)}
    curves = baird.measure(name, baird.Args(steps=min(steps, 1000), long_steps=steps, table_steps=steps, **flags))
    return curves["weights"], curves


@pytest.fixture
def cli(monkeypatch, tmp_path, capsys):
    def call(*flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["baird_divergence.py", *flags])
        runpy.run_path(baird.__file__, run_name="__main__")
        return capsys.readouterr().out

    return call


def test_the_start():
    assert (baird.FEATURES @ baird.START).tolist() == [3] * 6 + [12]
    assert not (baird.FEATURES @ [1, 1, 1, 1, 1, 1, 4, -2]).any()  # the true values can be represented
    _, curves = run("triad, expected", steps=1)
    assert (curves["value_error"][0], curves["bellman_error"][0]) == approx((5.318, 8.221), abs=5e-4)


def test_the_sampled_update_by_hand(monkeypatch):
    monkeypatch.setattr(baird, "transitions", lambda _: [(3, 0, 0), (0, 7, 6), (6, 0, 2)])
    start, after_dashed, after_solid = (w for w, _ in baird.td(alpha=0.1, gamma=0.5, seed=0))
    assert np.array_equal(start, after_dashed)
    assert after_solid - start == approx([4.2, 0, 0, 0, 0, 0, 0, 2.1])  # 0.1 · 7 · (0.5 · 12 − 3) · x(1)


def test_expected_updates_diverge():
    weights, curves = run("triad, expected")
    assert weights[1, [0, -1]] == approx([1.025371, 1.075771], abs=5e-7)
    assert weights[-1] == approx([114.434] * 6 + [6.850, 335.001], abs=5e-4)
    assert curves["weight_norm"][-1] == approx(436.9, abs=0.05)
    assert curves["value_error"][-1] == approx(581.355, abs=5e-4)


def test_sampled_updates_diverge_as_fast():
    last = [run("triad, sampled", seed=seed)[0][-1, -1] for seed in range(30)]
    assert np.median(last) == approx(323, abs=45)  # three standard errors; 90% of single runs end in 230 to 459
    assert len(set(last)) == 30
    assert run("triad, sampled", seed=0)[0][-1, -1] == last[0]


@pytest.mark.parametrize(
    ("name", "gamma"),
    [
        ("triad, expected", 0.8),
        ("no bootstrapping", 0.99),
        ("on-policy (behaviour)", 0.99),
        ("on-policy (target)", 0.99),
    ],
)
def test_controls_stay_bounded(name, gamma):
    _, curves = run(name, steps=20_000, gamma=gamma)
    assert curves["weight_norm"][1000:].max() < 11
    assert baird.verdict(curves) in ("bounded", "converged")


def test_on_policy_data_fixes_only_the_states_it_visits():
    assert run("on-policy (behaviour)", steps=50_000)[1]["value_error"][-1] < 1e-3
    assert run("on-policy (target)", steps=20_000)[1]["value_error"][-1] == approx(1.67, abs=5e-3)


def test_a_table_grows_at_first_but_never_passes_its_largest_value():
    values, curves = run("no approximation", steps=10_000)
    assert curves["value_error"][[1000, -1]] == approx([10.0, 10.4], abs=0.05)
    assert np.abs(values).max() <= 12
    assert baird.verdict(curves) == "bounded"
    assert baird.verdict(run("no approximation")[1]) == "still growing"


def test_a_swing_through_zero_is_not_convergence():
    curves = {"step": np.arange(101), "weight_norm": np.ones(101), "value_error": np.linspace(1, 0, 101)}
    assert baird.verdict(curves) == "bounded"


def test_tdc_removes_the_bellman_error_but_stalls_on_the_value_error():
    weights, curves = run("TDC, expected")
    assert weights[-1] == approx([2.135] * 6 + [6.628, -2.338], abs=5e-4)
    assert curves["value_error"][-1] == approx(1.935, abs=5e-4)
    assert curves["bellman_error"][-1] == approx(0.0074, abs=5e-5)
    assert run("TDC, sampled", steps=5000)[1]["value_error"][-1] == approx(1.935, abs=0.05)


def test_emphatic_td_finds_the_true_values():
    weights, curves = run("emphatic TD")
    assert weights[-1] == approx([1.692] * 6 + [6.769, -3.385], abs=5e-4)
    assert curves["value_error"][-1] < 1e-9


def test_a_target_network_helps_only_if_it_is_slow_enough():
    assert np.array_equal(run("target period 1")[0], run("triad, expected")[0])
    assert baird.verdict(run("target period 10", steps=20_000)[1]) == "diverged"
    _, curves = run("target period 100", steps=20_000)
    assert curves["weight_norm"][1000] == approx(41, abs=0.5)
    assert curves["weight_norm"][-1] < 11
    assert baird.verdict(curves) == "bounded"


@pytest.mark.parametrize(("layer_norm", "l2"), [(False, 0), (True, 0.1)])
def test_the_networks_update_follows_the_semi_gradient(layer_norm, l2):
    def values(weights):
        z = baird.FEATURES @ weights[:-16].reshape(8, 16)
        if layer_norm:
            z = np.array([(row - row.mean()) / np.sqrt(row.var() + 1e-5) for row in z])
        return np.maximum(z, 0) @ weights[-16:]

    def loss(weights):
        return (np.mean((0.9 * v[6] - values(weights)) ** 2) + l2 * np.sum(weights[-16:] ** 2)) / 2

    (before, v), (after, _) = islice(baird.network(0.5, 0.9, 0, layer_norm, l2), 2)
    gradient = np.array([loss(before + h) - loss(before - h) for h in 1e-6 * np.eye(len(before))]) / 2e-6
    assert v == approx(values(before))
    assert after - before == approx(-0.5 * gradient, abs=1e-7)


def test_layer_norm_with_a_penalty_cures_a_network_that_diverges():
    assert baird.verdict(run("network")[1]) == "diverged (overflow)"
    assert baird.verdict(run("network, LayerNorm, l2", steps=20_000)[1]) == "converged"


def test_a_lone_copy_with_no_flags(tmp_path):
    script = shutil.copy(baird.__file__, tmp_path)
    output = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    lines = output.splitlines()
    assert lines[0].endswith(" w8") and lines[2].endswith(" 335.0")
    assert [line.split()[-1] for line in lines[6:12]] == ["diverged"] * 2 + ["converged"] * 2 + ["bounded"] * 2
    assert lines[9].startswith("no approximation") and float(lines[9].split()[5]) < 0.01  # its last value error
    assert [path.name for path in tmp_path.glob("runs/*/*")] == ["plot.png"]


def test_the_drawing_agrees_with_the_features():
    figure = baird.plot({name: run(name, 10)[1] for name in ("triad, sampled", "triad, expected")}, 10)
    states, *panels, _ = ([text.get_text().strip() for text in axes.texts] for axes in figure.axes)
    for number, row in enumerate(baird.FEATURES, 1):
        terms = [f"{'2' * int(x == 2)}w{digit}" for x, digit in zip(row, "₁₂₃₄₅₆₇₈", strict=True) if x]
        assert f"{number}\n{'+'.join(terms)}" in states
    assert panels == [["w₁…w₆", "w₇", "w₈"]] * 2


@pytest.mark.filterwarnings("error")
def test_overflow_is_reported_as_divergence(cli):
    assert "diverged (overflow)" in cli(
        "--learning-rate", "5", "--long-steps", "2e3", "--table-steps", "1", "--layer-norm"
    )


def test_flags_add_methods_and_log_them(cli, monkeypatch):
    wandb = Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    flags = "--steps 10 --long-steps 50 --table-steps 50 --tdc --emphatic --layer-norm --target-network-frequency 1e1"
    output = cli(*flags.split(), "--track", "--wandb-entity", "lab")
    (row,) = wandb.init().log.call_args.args
    assert row["global_step"] == 50
    assert wandb.init.call_args_list[0].kwargs["entity"] == "lab"
    for name in ("TDC, sampled", "TDC, expected", "emphatic TD", "target period 10", "network, LayerNorm, l2"):
        assert name in output and f"value_error/{name}" in row


@pytest.mark.parametrize(
    "flags",
    ["--steps 0", "--steps 1.5", "--gamma nan", "--learning-rate 0", "--target-network-frequency 0", "--seed -1"],
)
def test_bad_values_are_refused_in_one_line(flags):
    with pytest.raises(baird.Refusal, match=f"^{flags.split()[0]}: [^\\n]+$"):
        baird.parse_args(flags.split())


def test_flags_as_the_deep_scripts_read_them():
    args = baird.parse_args(["--seed", "1e5", "--track=True", "--run-dir=True"])
    assert (args.seed, args.track, args.run_dir.name) == (100_000, True, "True")
    assert baird.parse_args(["--seed", str(2**63 + 1), "--track=False"]).seed == 2**63 + 1
    assert [baird.parse_args([f"--track={word}"]).track for word in ("true", "false")] == [True, False]
    with pytest.raises(baird.Refusal, match="--gama"):
        baird.Args(gama=0.9)


def test_help_opens_with_the_algorithm_on_a_windows_console():
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([sys.executable, baird.__file__, "--help"], env=env, encoding="cp1252")
    assert output.split("\n\n")[1].startswith("Baird's counterexample")


@pytest.mark.parametrize("folder", [".", "plot.png"])
def test_nothing_is_overwritten(cli, tmp_path, folder):
    (tmp_path / "plot.png").write_text("mine")
    with pytest.raises(SystemExit, match="another --run-dir"):
        cli("--run-dir", folder)
    assert (tmp_path / "plot.png").read_text() == "mine"
