"""Baird's counterexample against the figures of Sutton and Barto, chapter 11."""

import runpy
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from pytest import approx

from algos import baird_divergence as baird


def run(name, steps=1000, seed=1, gamma=0.99):
    args = baird.Args(tdc=True, emphatic=True, target_network_frequency=(1, 10, 100))
    method = baird.methods(args)[name]
    weights = baird.learn(method, gamma, steps, seed)
    return weights, baird.measure(method, weights, gamma)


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
    assert baird.verdict(curves["weight_norm"]) == "bounded"


def test_on_policy_data_fixes_only_the_states_it_visits():
    assert run("on-policy (behaviour)", steps=50_000)[1]["value_error"][-1] < 1e-3
    assert run("on-policy (target)", steps=20_000)[1]["value_error"][-1] == approx(1.67, abs=5e-3)


def test_a_table_grows_at_first_but_never_passes_its_largest_value():
    values, curves = run("no approximation", steps=10_000)
    assert curves["value_error"][[1000, 10_000]] == approx([10.0, 10.4], abs=0.05)
    assert np.abs(values).max() <= 12
    assert baird.verdict(curves["weight_norm"]) == "bounded"
    assert baird.verdict(curves["weight_norm"][:1000]) == "still growing"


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
    assert baird.verdict(run("target period 10", steps=20_000)[1]["weight_norm"]) == "diverged"
    norms = run("target period 100", steps=20_000)[1]["weight_norm"]
    assert norms[1000] == approx(41, abs=0.5)
    assert norms[-1] < 11
    assert baird.verdict(norms) == "bounded"


def test_a_lone_copy_with_no_flags(tmp_path):
    script = shutil.copy(baird.__file__, tmp_path)
    output = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[2].endswith(" 335.0")
    assert (output.count("diverged"), output.count("bounded")) == (2, 4)
    assert [path.name for path in tmp_path.glob("runs/*/*")] == ["plot.png"]


@pytest.mark.filterwarnings("error")
def test_overflow_is_reported_as_divergence(cli):
    assert "diverged (overflow)" in cli("--learning-rate", "5", "--long-steps", "2e3")


def test_flags_add_methods_and_log_them(cli, monkeypatch):
    wandb = Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    flags = "--steps 10 --long-steps 50 --tdc --emphatic --target-network-frequency 1e1 --track --wandb-entity lab"
    output = cli(*flags.split())
    (row,) = wandb.init().log.call_args.args
    assert row["global_step"] == 50
    assert wandb.init.call_args_list[0].kwargs["entity"] == "lab"
    for name in ("TDC, sampled", "TDC, expected", "emphatic TD", "target period 10"):
        assert name in output and f"value_error/{name}" in row


@pytest.mark.parametrize(
    "flags",
    ["--steps 0", "--steps 1.5", "--gamma nan", "--learning-rate 0", "--target-network-frequency 0", "--seed -1"],
)
def test_bad_values_are_refused_by_name(cli, capsys, tmp_path, flags):
    with pytest.raises(SystemExit, match="2"):
        cli(*flags.split())
    assert flags.split()[0] in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("folder", [".", "plot.png"])
def test_nothing_is_overwritten(cli, tmp_path, folder):
    (tmp_path / "plot.png").write_text("mine")
    with pytest.raises(SystemExit, match="another --run-dir"):
        cli("--run-dir", folder)
    assert (tmp_path / "plot.png").read_text() == "mine"
