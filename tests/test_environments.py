"""Environments as people write them: each gives the right result, or a refusal that names the cause."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import Player, column, config, everything, network, quick, rows, train, weights
from tiny_envs import Quiz, Scripted, Shaped, register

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
    "grey": (spaces.Box(0, 255, (40, 48), np.uint8), "image", (1, 40, 48)),
    "stack of photos": (spaces.Box(0, 255, (2, 40, 48, 3), np.uint8), "image", (6, 40, 48)),
    "table of readings": (spaces.Box(-np.inf, np.inf, (20, 20)), "flat", (400,)),
    "bytes": (spaces.Box(0, 255, (5,), np.uint8), "flat", (5,)),
    "switches": (spaces.MultiBinary((2, 3)), "flat", (6,)),
    "choices": (spaces.MultiDiscrete([2, 3]), "flat", (5,)),
    "nested": (spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)]), b=spaces.Box(0, 1, (3, 3, 3), bool)), "flat", (29,)),
}


@pytest.mark.parametrize("name", SPACES)
def test_any_observations_and_shifted_actions(name):
    space, family, shape = SPACES[name]
    player = Player(dqn, env_id=register(Shaped, 5, observations=space, actions=spaces.Discrete(2, start=1))).play(9)
    assert (player.args.family, player.envs.obs.shape[1:]) == (family, shape)
    assert all((step.rewards == step.actions + 1)[step.ages > 0].all() for step in player.history)
    assert torch.equal(everything(player.replay).obs[0], player.history[0].obs[0])
    assert player.loss()[0].isfinite().all() and player.online.act(observation := space.sample()) in (1, 2)
    if family == "flat":
        assert np.allclose(dqn.encode(space, [observation], np.inf)[0], spaces.flatten(space, observation))


def test_every_script_acts_on_a_picture_after_loading(algo, tmp_path):
    space = SPACES["photo"][0]
    env_id = register(Shaped, 5, observations=space, actions=spaces.Discrete(2, start=7))
    trained, loaded = train(algo, tmp_path, env_id=env_id, total_timesteps=60), algo.load(tmp_path)
    obs = algo.encode(space, [picture := space.sample()], 3)
    assert type(loaded) is type(trained) and torch.equal(loaded.greedy(obs)[0], trained.greedy(obs)[0])
    assert loaded.act(picture) == 7 + trained.greedy(obs)[1]


LEARN = {"total_timesteps": 1500, "num_envs": 8, "batch_size": 32, "buffer_size": 2000, "learning_rate": 0.01}
LEARN |= {"gamma": 0.5, "exploration_steps": 500, "max_hold": 1, "eval_episodes": 8}


def stripe(answer, rng, dtype=np.uint8):
    """A bright row or column, anywhere in a grey picture."""
    picture = np.full((16, 16), 100, dtype)
    picture[rng.integers(16)] = 250
    return picture.T if answer else picture


def box(*shape, dtype=np.float32):
    return spaces.Box(0, 255, shape, dtype)


LEARNED = {
    "a large offset": {"space": box(2), "show": lambda answer, rng: [rng.normal(1e5, 10), answer]},
    "a tiny signal": {"space": box(1), "show": lambda answer, rng: np.float64([5 + answer / 1000])},
    "grey pictures": {"space": box(16, 16, dtype=np.uint8), "show": stripe},
    "float pixels": {"space": box(16, 16, 1), "show": lambda answer, rng: stripe(answer, rng, float)[..., None]},
    "wider integers": {"space": box(2, dtype=np.uint8), "show": lambda answer, rng: np.array([199 * answer, 3])},
    "a bare number": {"space": box(1), "show": lambda answer, rng: float(answer)},
    "rewards in arrays": {"pay": lambda right: np.array([right], np.float32)},
    "infos that do not stack": {"info": lambda answer: {"who": answer or None, "path": np.ones(answer + 1)}},
}


@pytest.mark.parametrize("name", LEARNED)
def test_it_is_learned(name, tmp_path):
    train(dqn, tmp_path, env_id=register(Quiz, **LEARNED[name]), **LEARN)
    assert column(tmp_path, "eval/episodic_return") == [5]


CAMERA = spaces.Dict(view=box(16, 16, 3, dtype=np.uint8), fuel=box(1))
REFUSED = {
    "not of its dtype": {"space": spaces.Dict(a=box(1, dtype=int)), "show": lambda answer, rng: {"a": [answer / 2]}},
    "outside its space": {"show": lambda answer, rng: 2 * answer - 1},
    "not finite": {"space": box(1), "show": lambda answer, rng: [np.inf if answer else 0]},
    "cannot reshape": {"space": box(2), "show": lambda answer, rng: np.zeros(3)},
    "not one finite number": {"pay": lambda right: np.ones(2)},
    "'view'.*wrapper recipe": {"space": CAMERA, "show": lambda answer, rng: CAMERA.sample()},
    "'goal'.*wrapper recipe": {"space": spaces.Dict(goal=gym.Space()), "show": lambda answer, rng: {"goal": "go"}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused(message, tmp_path):
    with pytest.raises(dqn.Refusal, match=message) as refusal:
        train(dqn, tmp_path, env_id=register(Quiz, **REFUSED[message]))
    assert "\n" not in str(refusal.value)


def test_a_family_that_is_given_wins():
    env_id = register(Shaped, observations=CAMERA)
    assert Player(dqn, env_id=env_id, family="flat").envs.obs.shape == (2, 769)


@pytest.mark.parametrize("pick", [lambda: np.random.randint(2), lambda: random.randrange(2)], ids=["numpy", "random"])
def test_an_environment_that_uses_a_global_generator_repeats(pick, tmp_path):
    env_id = register(Quiz, pick=pick)
    assert torch.equal(*(weights(train(dqn, tmp_path / name, env_id=env_id)) for name in "ab"))


def test_evaluation_opens_no_more_environments_than_training(tmp_path):
    class Shared(Quiz):
        def __init__(self, simulator={}):  # noqa: B006
            self.__dict__ = simulator
            super().__init__()

    train(dqn, tmp_path, env_id=register(Shared), **LEARN | {"num_envs": 1})
    assert column(tmp_path, "eval/episodic_return") == [5]


def test_each_evaluation_plays_fresh_episodes_and_gives_their_error():
    bet = {"sure": 0, "prize": 1, "fine": 0, "chance": 0.5}
    args = quick(dqn, env_id="tiny_envs:Lottery-v0", env_kwargs=bet, eval_episodes=99, num_envs=20)
    online = dqn.prepare(args)[1]
    online.output.bias.data[1] = 1e3
    results = [dqn.evaluate(online, args, step) for step in (1, 2, 3)]
    assert len({result["eval/episodic_return"] for result in results}) > 1
    mean = results[0]["eval/episodic_return"]
    assert results[0]["eval/standard_error"] == pytest.approx((mean * (1 - mean) / 98) ** 0.5)


def test_only_evaluation_is_cut_without_a_time_limit_and_it_says_so(tmp_path):
    env_id, flags = register(Scripted, rewards=[0] * 27_009 + [1]), {"train_frequency": 10**6, "log_frequency": 10**6}
    train(dqn, tmp_path, env_id=env_id, total_timesteps=27_010, num_envs=1, eval_episodes=1, **flags)
    assert column(tmp_path, "charts/episodic_return") == [1]
    assert rows(tmp_path)[-1].items() >= {"eval/episodic_return": 0, "eval/share_cut_short": 1}.items()


def test_an_id_that_is_registered_again_is_read_again():
    for limit in (3, 5):
        gym.registry.pop("Again-v0", None)
        gym.register("Again-v0", Scripted, max_episode_steps=limit, kwargs={"rewards": [1] * 9})
        assert dqn.evaluate(network(dqn), quick(dqn, env_id="Again-v0"))["eval/episodic_return"] == limit


def test_each_episode_is_logged_once(tmp_path):
    train(dqn, tmp_path, env_id=register(Scripted), total_timesteps=60)
    assert column(tmp_path, "charts/episodic_return") == column(tmp_path, "charts/episodic_length") == [3] * 20


def test_neighbouring_seeds_share_no_environment():
    starts = [dqn.Environments(quick(dqn, seed=seed), 4).obs for seed in (1, 2)]
    assert len(torch.cat(starts).unique(dim=0)) == 8


def test_minatar(replaying):
    player = Player(replaying, env_id="MinAtar/Breakout-v1").play(9)
    assert player.loss()[0].isfinite().all()
    assert (player.args.family, player.replay.frames.dtype) == ("image", torch.bool)


def test_atari_frames_can_be_smaller(algo, tmp_path):
    size = {"img_height": 60, "img_width": 48}
    train(algo, tmp_path, env_id="ALE/Pong-v5", env_kwargs=size, total_timesteps=60, eval_episodes=0)
    assert config(tmp_path)["atari"].items() >= size.items()
    assert algo.load(tmp_path).act(np.zeros((4, 60, 48), np.uint8)) in range(6)


def test_an_atari_registration_keeps_its_own_settings():
    def pong(**kwargs):
        gym.register(
            env_id := f"ALE/Pong{next(iter(kwargs))}-v5", "ale_py.env:AtariEnv", kwargs={"game": "pong"} | kwargs
        )
        return Player(dqn, env_id=env_id, num_envs=1).envs

    assert pong(obs_type="ram").obs.shape == (1, 128)
    assert pong(full_action_space=True).n_actions == 18
    assert pong(frameskip=2).rules.items() >= {"frameskip": 2, "repeat_action_probability": 0.25}.items()
    assert pong(max_num_frames_per_episode=400).rules["max_num_frames_per_episode"] == 400
    with pytest.raises(dqn.Refusal, match="mode"):
        pong(mode=1)


def atari(algo, env_id, **settings):
    settings |= {"n_step": 1} if algo is rainbow else {}
    return Player(algo, env_id=env_id, num_envs=1, buffer_size=1000, total_timesteps=10_000, **settings)


@pytest.mark.parametrize("limit", [0, 20], ids=["terminated", "truncated"])
@pytest.mark.parametrize("algo", [dqn, rainbow])
def test_atari_stacks_are_what_the_policy_saw(algo, limit):
    player = atari(algo, "ALE/Breakout-v5", max_episode_steps=limit).play(45 if limit else 150, action=1)
    batch, history = everything(player.replay), player.history
    ends = [index for index, step in enumerate(history) if step.ages[0]]
    assert {bool(step.continues[0]) for step in history[:-5] if step.done[0]} == {bool(limit)}
    assert torch.equal(batch.obs, torch.cat([history[index - 1].obs for index in ends]))
    assert torch.equal(batch.next_obs, torch.cat([history[index].obs for index in ends]))


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_one_step_is_four_frames(env_id):
    envs = atari(dqn, env_id).envs.envs[0]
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


def test_a_lost_life_cuts_the_bootstrap_and_play_goes_on():
    player = atari(dqn, "BreakoutNoFrameskip-v4").play(1)
    while player.envs.lives[0] == 5:
        player.play(1)
    discounts = everything(player.play(1).replay).discounts.tolist()
    assert discounts[-3:] == [0.5, 0, 0.5] and discounts.count(0) == 1
    assert player.envs.lives[0] == 4 and not any(step.done[0] for step in player.history)


@pytest.mark.parametrize(("env_id", "sticky"), [("ALE/Breakout-v5", 0.25), ("BreakoutNoFrameskip-v4", 0)])
def test_one_protocol_for_training_evaluation_and_the_config(env_id, sticky, tmp_path, monkeypatch):
    made, make = [], dqn.ale_py.AtariVectorEnv
    monkeypatch.setattr(dqn.ale_py, "AtariVectorEnv", lambda **settings: made.append(settings) or make(**settings))
    train(dqn, tmp_path, env_id=env_id, total_timesteps=30, max_episode_steps=10, eval_episodes=1)
    recorded = config(tmp_path)["atari"]
    assert recorded["noop_max"] / 30 == recorded["use_fire_reset"] == (not sticky)
    assert recorded["repeat_action_probability"] == sticky
    assert len(made) == 2 and all(settings.items() >= recorded.items() for settings in made)
    assert column(tmp_path, "charts/episodic_length") == [10, 10]


def test_evaluation_of_a_game_that_is_never_served_ends():
    args = quick(dqn, env_id="ALE/Breakout-v5", max_episode_steps=30, eval_e=0)
    online = dqn.prepare(args)[1]
    online.output.bias.data[0] = 1e3  # always the no-op
    assert dqn.evaluate(online, args)["eval/episodic_return"] == 0
