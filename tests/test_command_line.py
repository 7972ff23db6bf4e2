import dataclasses
import re
import sys

import pytest
from gymnasium import spaces
from helpers import config, words
from tiny_envs import Shaped, register

from algos import c51, dqn, qrdqn, rainbow


def test_defaults_follow_the_family_everywhere(algo):
    atari = algo.Args(env_id="ALE/Pong-v5")
    assert algo.parse_args(["--env-id", "ALE/Pong-v5"]) == atari
    assert (atari.batch_size, atari.train_frequency, atari.buffer_size) == (32, 4, 1_000_000)
    assert (atari.learning_starts, atari.target_network_frequency, atari.exploration_steps) == (20_000, 8_000, 250_000)
    optimizer = {c51: (2.5e-4, 0.01 / 32), qrdqn: (5e-5, 0.01 / 32)}.get(algo, (6.25e-5, 1.5e-4))
    assert (atari.learning_rate, atari.adam_eps) == optimizer
    assert algo.Args(env_id="ale_py:PongNoFrameskip-v4").family == "atari"
    with pytest.raises(algo.Refusal, match="these are flat settings"):
        dataclasses.replace(algo.Args(), env_id="ALE/Pong-v5")


def test_explicit_flags_win_even_when_they_equal_another_default(algo):
    flat = algo.Args().batch_size
    assert algo.parse_args(["--batch-size", str(flat), "--env_id=ALE/Pong-v5"]).batch_size == flat != 32


def test_help_shows_the_family_and_the_units(algo, capsys):
    with pytest.raises(SystemExit, match="0"):
        algo.parse_args(["--env-id", "ALE/Pong-v5", "--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "steps before the first update (default: 20000)" in text and "one step is 4 frames" in text


@pytest.mark.parametrize("text", ["1e7", "10_000_000", "10000000.0"])
def test_integers(algo, text):
    for args in (algo.parse_args(["--total-timesteps", text]), algo.Args(total_timesteps=1e7)):
        assert args.total_timesteps == 10**7 and type(args.total_timesteps) is int


def test_the_arguments_of_a_wandb_agent(algo):
    args = algo.parse_args(["--learning_rate=1e-05", "--track=True", "--anneal_lr=False", "--wandb_entity=true"])
    assert (args.learning_rate, args.track, args.anneal_lr, args.wandb_entity) == (1e-5, True, False, "true")


def refusal(algo, argv, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", *argv])
    with pytest.raises(SystemExit) as stopped:
        algo.main()
    assert stopped.value.code
    return str(stopped.value.code)


BAD = {
    "--env-id Nowhere-v0": "cannot make --env-id Nowhere-v0",
    "--env-id no_such_module:Env-v0": "no_such_module",
    "--env-id a:b:c": "cannot make --env-id",
    "--env-id LunarLander-v2": "LunarLander-v3",
    "--env-id Pendulum-v1": "use Discrete",
    "--env-id Pong-v4": "ALE/Pong-v5",
    f"--env-id {register(Shaped, observations=spaces.Sequence(spaces.Discrete(2)))}": "fixed size",
    "--env-id tiny_envs:Chain-v0 --capture-video": "cannot render",
    "--capture-video --eval-episodes 0": "--eval-episodes",
    "--gamma 1.5": "--gamma",
    "--learning-rate nan": "--learning-rate",
    "--learning-rate inf": "--learning-rate",
    "--adam-eps 0": "--adam-eps",
    "--batch-size 0": "--batch-size",
    "--seed -1": "--seed",
    "--device cuda:99": "choose from cpu",
    "--buffer-size 1e14": "would fit",
    "--resume nowhere": "not a run folder",
    "--evaluate nowhere": "not a run folder",
}


@pytest.mark.parametrize("argv", BAD, ids=range(len(BAD)))
def test_bad_input_is_refused_before_anything_is_written(algo, argv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = refusal(algo, argv.split(), monkeypatch)
    assert message.startswith("error: ") and BAD[argv] in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["1.5", "ten", "inf", "nan"])
def test_what_is_no_integer_is_refused(text, monkeypatch, capsys):
    refusal(dqn, ["--batch-size", text], monkeypatch)
    assert "--batch-size" in capsys.readouterr().err


@pytest.mark.parametrize("algo", [c51, rainbow])
@pytest.mark.parametrize("argv", ["--v-min 1 --v-max 1", "--n-atoms 1"])
def test_an_empty_support_is_refused(algo, argv, monkeypatch):
    assert argv.split()[0] in refusal(algo, argv.split(), monkeypatch)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minatar.gym", None)
    monkeypatch.delitem(dqn.gym.registry, "MinAtar/Breakout-v0", raising=False)
    assert "pip install minatar" in refusal(dqn, ["--env-id", "MinAtar/Asterix-v1"], monkeypatch)


def test_the_suggested_buffer_size_is_accepted(tmp_path, monkeypatch):
    memory = dqn.psutil.virtual_memory()._replace(available=10**7)
    monkeypatch.setattr(dqn.psutil, "virtual_memory", lambda: memory)
    argv = words(env_id="ALE/Pong-v5", device="cpu", num_envs=2, total_timesteps=4, eval_episodes=0, run_dir=tmp_path)
    suggestion = re.search(r"--buffer-size \d+", refusal(dqn, argv, monkeypatch))[0].split()
    dqn.train(dqn.parse_args(argv + suggestion))
    assert 1000 < config(tmp_path)["buffer_size"] < 1417
