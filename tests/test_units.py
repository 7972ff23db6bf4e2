"""A problem's units change nothing but the units of the answer."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import SCRIPTS, Player, column, quick, rows, train, watching
from tiny_envs import Lottery, Purchase, Scripted, register

from algos import c51, dqn, iqn, qrdqn

STRETCH, SHIFT = np.float32([1, 4000, 0.002, 1]), np.float32([0, 9000, -0.01, 0])


def cartpole(reward=1, stretch=1, shift=0):
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda given: reward * given)
    space = gym.spaces.Box(-np.inf, np.inf, (4,))
    return gym.wrappers.TransformObservation(env, lambda obs: obs * stretch + shift, space)


@pytest.mark.parametrize("change", [{"reward": 1000}, {"reward": 0.001}, {"stretch": STRETCH, "shift": SHIFT}])
def test_other_units_give_the_same_policy_and_values(algo, change, tmp_path):
    """Whole runs, which act on what they learn. They are short, as rounding drives any two runs apart in the end."""
    flags = {"total_timesteps": 500, "learning_starts": 100, "batch_size": 32, "adam_eps": 1e-4}
    factor = change.get("reward", 1)
    plain = train(algo, tmp_path / "plain", env_id=register(cartpole), **flags)
    other = train(algo, tmp_path / "other", env_id=register(cartpole, **change), **flags)
    obs = np.random.default_rng(0).normal(0, 0.1, (50, 4)).astype(np.float32)
    values, actions = plain.greedy(torch.tensor(obs))
    moved = other.greedy(torch.tensor(obs * change.get("stretch", 1) + change.get("shift", 0)))
    assert torch.equal(moved[1], actions)
    torch.testing.assert_close(moved[0] / factor, values, rtol=1e-3, atol=1e-2)
    for name in ["charts/episodic_return", "losses/q_values", "eval/start_value", "eval/discounted_return"]:
        expected = [factor * value for value in column(tmp_path / "plain", name)]
        assert column(tmp_path / "other", name) == pytest.approx(expected, rel=1e-3, abs=1e-3 * factor), name


def test_a_growing_scale_does_not_inflate_the_targets(tmp_path):
    seen = []
    with watching(dqn, lambda run: seen.append([run.parts[name].units.scale.item() for name in ("online", "target")])):
        train(dqn, tmp_path, env_id=register(Scripted, rewards=[1] * 999))
    online, target = (len(set(scales)) for scales in zip(*seen, strict=True))
    assert (online, target) == (101, 6)


def test_what_is_standardised():
    obs = torch.tensor([[0, 7, 1e4 - 1, 0], [1, 7, 1e4 + 1, 2]])
    units = dqn.Units(True, obs)
    for half in obs.split(1):
        units.fit(half)
    assert units.standardise(obs).tolist() == [[0, 0, -1, -1], [1, 0, 1, 1]]  # a switch stays, and a constant is 0
    assert units.standardise(torch.tensor([[0, 8, 1e9, 1]])).tolist() == [[0, 1, 10, 0]]


def test_atari_stays_as_the_papers_have_it():
    player = Player(dqn, env_id="ALE/Pong-v5").play(2)
    player.online.units.fit(player.envs.obs)
    assert torch.equal(player.online.units.standardise(player.envs.obs), player.envs.obs / 255)
    assert player.online.units.scale == 1 and not player.online.units.state_dict()


@pytest.mark.parametrize(("script", "largest"), [
    ({"rewards": [-4, 4, 4]}, 6),  # not the whole episode's 5
    ({"rewards": [1, -8]}, 8),
    ({"rewards": [1], "terminated": False, "truncated": True}, 2),  # values run on past a time limit
])  # fmt: skip
def test_the_scale_is_a_tenth_of_the_largest_return(script, largest, tmp_path):
    network = train(dqn, tmp_path, env_id=register(Scripted, **script), gamma=0.5)
    assert network.units.scale.item() == pytest.approx(largest / 10)


BET = {"num_envs": 50, "batch_size": 256, "train_frequency": 50, "total_timesteps": 20_000, "buffer_size": 40_000}
BET |= {"learning_rate": 0.03, "end_e": 1, "log_frequency": 10**6, "target_network_frequency": 1000}
# iqn.py's own width and step size. At BET's, the few units that embed its level all die.
WIDE = {name: iqn.Args.model_fields[name].default for name in ("hidden_size", "learning_rate", "train_frequency")}


def test_returns_in_the_thousands(algo, tmp_path):
    train(algo, tmp_path, env_id=register(Lottery, sure=3000, prize=5000), **BET | {"total_timesteps": 10_000})
    assert rows(tmp_path)[-1]["eval/episodic_return"] == 5000
    assert rows(tmp_path)[-1]["eval/start_value"] == pytest.approx(5000, rel=0.05)


@pytest.mark.parametrize(("algo", "bet", "flags"), [
    (c51, {"sure": 1, "prize": 5, "fine": -500, "chance": 0.02}, {}),
    (qrdqn, {"sure": 1, "prize": 3, "fine": -100, "chance": 0.05}, {}),
    (qrdqn, {"sure": 0, "prize": 6, "fine": -1, "chance": 0.3}, {"cvar_alpha": 0.25}),
    (iqn, {"sure": 1, "prize": 3, "fine": -100, "chance": 0.05}, WIDE),
    (iqn, {"sure": 0, "prize": 6, "fine": -1, "chance": 0.3}, {"cvar_alpha": 0.25}),
])  # fmt: skip
def test_a_rare_loss_is_seen(algo, bet, flags, tmp_path):
    assert train(algo, tmp_path, env_id=register(Lottery, **bet), **BET | flags).act(0) == 0


@pytest.mark.parametrize("name", ["c51", "rainbow"])
def test_the_support_covers_a_large_reward_followed_by_small_ones(name, tmp_path):
    flags = {"total_timesteps": 6000, "hidden_size": 32, "batch_size": 32, "buffer_size": 2000, "learning_rate": 5e-3}
    network = train(SCRIPTS[name], tmp_path, env_id=register(Purchase), gamma=0.7, end_e=1, **flags)
    values = network.expectation(network(torch.eye(9)[:1]))[0]
    assert values.tolist() == pytest.approx([-130, -100 - 30 * (0.7 + 0.7**2 + 0.7**3 + 0.7**4)], rel=0.04)


@pytest.mark.parametrize("name", ["c51", "rainbow"])
def test_a_support_that_is_given_is_in_the_users_units(name, tmp_path):
    env_id = register(Lottery, sure=3000, prize=5000)
    for flags, ends in [({}, [-5000, 5000]), ({"v_min": 100, "v_max": 9000}, [100, 9000]), ({"v_min": 0}, [0, 5000])]:
        network = train(SCRIPTS[name], tmp_path / str(ends), env_id=env_id, **flags)
        assert network.atoms[[0, -1]].tolist() == pytest.approx(ends)


def test_a_kappa_that_is_given_is_in_the_users_units():
    player = Player(qrdqn, env_id=register(Lottery, sure=50, prize=50), kappa=20, n_quantiles=1).play(9)
    player.online.units.scale.fill_(7)
    player.online.output.weight.data.zero_(), player.online.output.bias.data.zero_()
    assert player.loss()[1]["losses/td_loss"].max().item() == pytest.approx(0.5 * 20 * (50 - 20 / 2))
    assert quick(qrdqn).kappa is None
