import os
import re
import subprocess
import sys

import pytest
from gymnasium import spaces
from helpers import QUICK, SCRIPTS, config, words
from tiny_envs import Scripted, Shaped, register

from algos import c51, dqn, iqn, qrdqn, rainbow


def test_defaults_follow_the_family_everywhere(replaying):
    atari = replaying.Args(env_id="ALE/Pong-v5")
    assert replaying.parse_args(["--env-id", "ALE/Pong-v5"]) == atari
    assert (atari.batch_size, atari.train_frequency, atari.buffer_size) == (32, 4, 1_000_000)
    assert (atari.learning_starts, atari.target_network_frequency, atari.exploration_steps) == (20_000, 8_000, 250_000)
    optimizer = {c51: (2.5e-4, 0.01 / 32), qrdqn: (5e-5, 0.01 / 32), iqn: (5e-5, 0.01 / 32)}.get(
        replaying, (6.25e-5, 1.5e-4)
    )
    assert (atari.learning_rate, atari.adam_eps) == optimizer
    assert replaying.Args(env_id="ale_py:PongNoFrameskip-v4").family == "atari"


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MinAtar/Breakout-v0"])
def test_outside_atari_every_script_has_the_same_defaults(algo, env_id):
    ours, shared = dict(algo.Args(env_id=env_id)), dict(dqn.Args(env_id=env_id))
    assert {name: ours[name] for name in ours.keys() & shared} == {name: shared[name] for name in ours.keys() & shared}


def test_explicit_flags_win_even_when_they_equal_another_default():
    flat = dqn.Args().batch_size
    assert dqn.parse_args(["--batch-size", str(flat), "--env_id=ALE/Pong-v5"]).batch_size == flat != 32


def test_help_shows_the_family_and_the_units(algo, capsys):
    with pytest.raises(SystemExit, match="0"):
        algo.parse_args(["--env-id", "ALE/Pong-v5", "--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "neurons in each hidden layer (default: 512)" in text and "one step is 4 frames" in text
    assert text.partition("[OPTIONS] ")[2].startswith(algo.__doc__.splitlines()[0])


@pytest.mark.parametrize("text", ["1e7", "10_000_000", "10000000.0"])
def test_integers(text):
    for args in (dqn.parse_args(["--total-timesteps", text]), dqn.Args(total_timesteps=1e7)):
        assert args.total_timesteps == 10**7 and type(args.total_timesteps) is int


def test_every_integer_flag_reads_that_way():
    names = [name for name, field in rainbow.Args.model_fields.items() if field.annotation is int]
    args = rainbow.parse_args(words(**dict.fromkeys(names, "1e2")))
    assert "max_episode_steps" in names and {repr(getattr(args, name)) for name in names} == {"100"}


def test_the_arguments_of_a_wandb_agent():
    args = dqn.parse_args(["--learning_rate=1e-05", "--track=True", "--anneal_lr=false", "--wandb_entity=True"])
    assert (args.learning_rate, args.track, args.anneal_lr, args.wandb_entity) == (1e-5, True, False, "True")


def test_env_kwargs_reach_the_environment_and_the_config(tmp_path):
    flags = ["--env-id", register(Scripted), "--env-kwargs", '{"rewards": [2, 5], "truncated": true}']
    network = dqn.train(args := dqn.parse_args(flags + words(**QUICK, run_dir=tmp_path)))
    assert dqn.evaluate(network, args)["eval/episodic_return"] == 7
    assert config(tmp_path)["env_kwargs"] == {"rewards": [2, 5], "truncated": True}


def refusal(algo, argv):
    with pytest.raises(SystemExit) as stopped:
        algo.train(algo.parse_args(argv))
    assert stopped.value.code
    return str(stopped.value.code)


BAD = {
    "--env-id Nowhere-v0": "module:Name-v0",
    "--env-id no_such_module:Env-v0": "no_such_module",
    "--env-id a:b:c": "cannot make --env-id",
    "--env-id LunarLander-v2": "LunarLander-v3",
    "--env-id Pendulum-v1": "use Discrete",
    "--env-id Pong-v4": "frameskip",
    f"--env-id {register(Shaped, observations=spaces.Sequence(spaces.Discrete(2)))}": "wrapper recipe",
    "--env-id tiny_envs:Chain-v0 --capture-video": "render",
    "--env-kwargs {colour:1}": "must be JSON",
    '--env-kwargs {"colour":1}': "colour",
    "--gamma 1.5": "gamma",
    "--learning-rate nan": "learning_rate",
    "--learning-rate inf": "learning_rate",
    "--adam-eps 0": "adam_eps",
    "--batch-size 0": "batch_size",
    "--seed -1": "seed",
    "--seed 1e10": "seed",
    "--num-envs 1e7": "16384",
    "--eval-episodes 1e9": "100000",
    "--device cuda:99": "--device cuda:99",
    "--device gpu": "--device gpu",
    "--buffer-size 1e14": "would fit",
    "--resume nowhere": "nowhere/config.json",
    "--evaluate nowhere": "nowhere/config.json",
}


@pytest.mark.parametrize("argv", BAD, ids=range(len(BAD)))
def test_bad_input_is_refused_before_anything_is_written(argv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = refusal(dqn, argv.split())
    assert BAD[argv] in message and "\n" not in message
    assert not list(tmp_path.iterdir())


def test_a_refusal_ends_the_program_with_one_line(tmp_path):
    result = subprocess.run([sys.executable, dqn.SCRIPT, "--gamma", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and "gamma" in result.stderr


def test_an_environment_in_place_of_its_id_is_refused():
    with pytest.raises(dqn.Refusal, match="register your own"):
        dqn.Args(env_id=Scripted())


def test_help_prints_through_a_windows_pipe():
    for script in SCRIPTS.values():
        flags = script.SCRIPT.read_text(encoding="utf-8").partition("class Args")[2].partition("def ")[0]
        assert flags.isascii() and script.TITLE.isascii()
    command, env = [sys.executable, rainbow.SCRIPT, "--help"], os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"--noise-scale" in subprocess.check_output(command, env=env)


def test_a_script_pasted_in_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    exec(dqn.SCRIPT.read_text(encoding="utf-8"), cell := {"__name__": "__main__"})
    trained = cell["train"](cell["Args"](**QUICK, run_dir=str(tmp_path)))
    assert cell["load"](tmp_path).act([0, 0, 0.1, 0]) == trained.act([0, 0, 0.1, 0])


@pytest.mark.parametrize("text", ["1.5", "ten", "inf", "nan"])
def test_what_is_no_integer_is_refused(text, capsys):
    assert re.search("batch.size", refusal(dqn, ["--batch-size", text]) + capsys.readouterr().err)


@pytest.mark.parametrize("algo", [c51, rainbow])
@pytest.mark.parametrize("argv", ["--v-min 1 --v-max 1", "--v-min 1", "--n-atoms 1"])
def test_an_empty_support_is_refused(algo, argv):
    assert re.search("v-min|n_atoms", refusal(algo, argv.split()))


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minatar.gym", None)
    monkeypatch.delitem(dqn.gym.registry, "MinAtar/Asterix-v1", raising=False)
    assert "minatar.gym" in refusal(dqn, ["--env-id", "MinAtar/Asterix-v1"])


def test_the_suggested_buffer_size_is_accepted(tmp_path, monkeypatch):
    memory = dqn.psutil.virtual_memory()._replace(available=10**7)
    monkeypatch.setattr(dqn.psutil, "virtual_memory", lambda: memory)
    argv = words(env_id="ALE/Pong-v5", device="cpu", num_envs=2, total_timesteps=4, eval_episodes=0, run_dir=tmp_path)
    suggestion = re.search(r"--buffer-size \d+", refusal(dqn, argv))[0].split()
    dqn.train(dqn.parse_args(argv + suggestion))
    assert 1000 < config(tmp_path)["buffer_size"] < 1417
