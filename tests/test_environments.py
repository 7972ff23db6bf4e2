import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import Player, column, config, everything, quick, train
from tiny_envs import Scripted, Shaped, register

from algos import dqn, rainbow

SPACES = {
    "integers": (spaces.Box(0, 9, (3,), np.int64), "flat", (3,)),
    "scalar": (spaces.Box(0, 1, (), np.float64), "flat", (1,)),
    "matrix": (spaces.Box(0, 1, (2, 3)), "flat", (6,)),
    "thin box": (spaces.Box(0, 1, (2, 2, 2)), "flat", (8,)),
    "discrete": (spaces.Discrete(5, start=-2), "flat", (5,)),
    "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), "flat", (5,)),
    "dict": (spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3)), "flat", (5,)),
    "channels last": (spaces.Box(0, 1, (6, 7, 2), bool), "image", (2, 6, 7)),
    "channels first": (spaces.Box(0, 1, (2, 6, 7)), "image", (2, 6, 7)),
    "photo": (spaces.Box(0, 255, (40, 48, 3), np.uint8), "image", (3, 40, 48)),
}


@pytest.mark.parametrize("name", SPACES)
def test_any_observations_and_shifted_actions(algo, name):
    space, family, shape = SPACES[name]
    player = Player(algo, env_id=register(Shaped, 5, observations=space, actions=spaces.Discrete(2, start=1))).play(9)
    assert (player.args.family, player.envs.shape) == (family, shape)
    assert all((step.rewards == step.actions + 1)[step.ages > 0].all() for step in player.history)
    assert np.allclose(everything(player.agent.replay).obs[0], player.history[0].obs[0])
    player.agent.update()
    assert set(player.agent.act(player.history[-1].obs)) <= {0, 1}


def test_each_episode_is_logged_once(algo, tmp_path):
    train(algo, tmp_path, env_id=register(Scripted), total_timesteps=60)
    assert column(tmp_path, "charts/episodic_return") == column(tmp_path, "charts/episodic_length") == [3] * 20


def test_an_environment_with_no_limit_gets_one():
    envs = dqn.Environments(quick(dqn, env_id="CliffWalking-v1"), 1)
    assert envs.envs.envs[0].spec.max_episode_steps == 27_000


def test_neighbouring_seeds_share_no_environment():
    starts = [dqn.Environments(quick(dqn), 4).reset(np.random.default_rng([seed, 0])).obs for seed in (1, 2)]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 8


def test_minatar(algo):
    player = Player(algo, env_id="MinAtar/Breakout-v1").play(9)
    player.agent.update()
    assert (player.args.family, player.agent.replay.frames.dtype) == ("image", torch.bool)


def atari(algo, env_id, **settings):
    settings |= {"n_step": 1} if algo is rainbow else {}
    return Player(algo, env_id=env_id, num_envs=1, buffer_size=1000, total_timesteps=10_000, **settings)


@pytest.mark.parametrize("limit", [0, 20], ids=["terminated", "truncated"])
def test_atari_stacks_are_what_the_policy_saw(algo, limit):
    player = atari(algo, "ALE/Breakout-v5", max_episode_steps=limit).play(45 if limit else 150, action=1)
    batch, history = everything(player.agent.replay), player.history
    ends = [index for index, step in enumerate(history) if step.ages[0]]
    assert {bool(step.continues[0]) for step in history[:-5] if step.done[0]} == {bool(limit)}
    assert np.array_equal(batch.obs, [history[index - 1].obs[0] for index in ends])
    assert np.array_equal(batch.next_obs, [history[index].obs[0] for index in ends])


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_one_step_is_four_frames(env_id):
    envs = atari(dqn, env_id).envs.envs
    frames = [envs.step(np.zeros(1, int))[4]["episode_frame_number"][0] for _ in range(3)]
    assert np.diff(frames).tolist() == [4, 4]


@pytest.mark.parametrize(("env_id", "cuts"), [("ALE/SpaceInvaders-v5", 1), ("SpaceInvadersNoFrameskip-v4", 3)])
def test_the_learner_sees_clipped_rewards_and_the_log_the_whole_game(env_id, cuts):
    player = atari(dqn, env_id)
    while not player.history[-1].done[0]:
        player.play(1)
    hits = np.diff([step.scores[0] for step in player.history])
    assert hits[hits > 0].min() >= 5
    assert [step.rewards[0] for step in player.history[1:]] == (hits > 0).tolist()
    assert sum(not step.continues[0] for step in player.history) == cuts


def test_a_lost_life_cuts_the_bootstrap_and_play_goes_on(algo):
    player = atari(algo, "BreakoutNoFrameskip-v4")
    while player.envs.lives[0] == 5:
        player.play(1)
    discounts = everything(player.play(1).agent.replay).discounts.tolist()
    assert discounts[-3:] == [0.5, 0, 0.5] and discounts.count(0) == 1
    assert player.envs.lives[0] == 4 and not any(step.done[0] for step in player.history)


@pytest.mark.parametrize(("env_id", "sticky"), [("ALE/Breakout-v5", 0.25), ("BreakoutNoFrameskip-v4", 0)])
def test_one_protocol_for_training_evaluation_and_the_config(env_id, sticky, tmp_path, monkeypatch):
    made, make = [], dqn.ale_py.AtariVectorEnv
    monkeypatch.setattr(dqn.ale_py, "AtariVectorEnv", lambda **settings: made.append(settings) or make(**settings))
    train(dqn, tmp_path, env_id=env_id, total_timesteps=30, max_episode_steps=10, eval_episodes=1)
    recorded = config(tmp_path)["atari"]
    assert recorded.pop("life_loss_cuts_bootstrap") == recorded["use_fire_reset"] == (not sticky)
    assert recorded["repeat_action_probability"] == sticky
    assert len(made) == 2 and all(settings.items() >= recorded.items() for settings in made)
    assert column(tmp_path, "charts/episodic_length") == [10, 10]


def test_evaluation_of_a_game_that_is_never_served_ends():
    args, calls = quick(dqn, env_id="ALE/Breakout-v5", max_episode_steps=30, eval_e=0), []
    network = dqn.QNetwork(args, (4, 84, 84), 4)
    network.output.bias.data[0] = 1e3  # always the no-op
    assert dqn.evaluate(network, args, stop=lambda: calls.append(1))["eval/episodic_return"] == 0
    assert len(calls) == 30
