import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Player, everything, quick, records
from hypothesis import given
from hypothesis import strategies as st
from test_losses import cases
from tiny_envs import Scripted, register

from algos import dqn, rainbow


def played(algo, rounds, n_step=1, **script):
    settings = {"n_step": n_step} if algo is rainbow else {}
    return Player(algo, env_id=register(Scripted, **script), num_envs=1, **settings).play(rounds)


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(True, False, 1), (False, True, 6), (True, True, 1)])
def test_only_termination_cuts_the_bootstrap(replaying, terminated, truncated, target):
    batch = everything(played(replaying, 1, rewards=[1], terminated=terminated, truncated=truncated).replay)
    assert batch.rewards + 10 * batch.discounts == target


def test_episodes_do_not_run_together(replaying):
    """The scripted environment also reuses its array, so this shows that observations are copied."""
    replay = played(replaying, 8, terminated=False, truncated=True).replay
    assert records(replay) == [(start, 1, start + 1, 0.5) for start in [0, 1, 2, 10, 11, 12]]


def test_n_step_keeps_the_tail_of_an_episode():
    replay = played(rainbow, 4, n_step=3, rewards=[1, 2, 4]).replay
    assert records(replay) == [(0, 3, 3, 0), (1, 4, 3, 0), (2, 4, 3, 0)]


def test_n_step_stops_at_a_time_limit():
    player = played(rainbow, 5, n_step=3, rewards=[1, 2, 4], terminated=False, truncated=True, later_reward=100)
    assert records(player.replay) == [(0, 3, 3, 0.125), (1, 4, 3, 0.25), (2, 4, 3, 0.5), (10, 100, 11, 0.5)]


@pytest.mark.parametrize(("max_hold", "first"), [(30, (0, 2, 2, 0.25)), (1, (0, 3, 3, 0.125))])
def test_n_step_stops_before_a_random_action_where_those_are_held(max_hold, first):
    player = Player(rainbow, env_id=register(Scripted, rewards=[1, 2, 4, 8]), num_envs=1, max_hold=max_hold)
    for epsilon in (1, 0, 1):
        player.envs.holds = np.zeros(1)  # no hold goes on
        player.play(1, rainbow.explore(torch.zeros(1), player.envs, epsilon, max_hold)[0])
    assert records(player.replay)[0] == first


def test_episodes_shorter_than_n():
    player = played(rainbow, 31, n_step=3, rewards=[1, 1])
    taken = [step.actions[0] for step in player.history if step.ages[0]]
    assert everything(player.replay).actions.tolist() == taken


def test_environments_do_not_mix():
    pay = itertools.cycle([1, 100])
    player = Player(rainbow, env_id=register(lambda: Scripted([next(pay)] * 50)), n_step=3).play(20)
    assert set(everything(player.replay).rewards[:-4].tolist()) == {1.75, 175}


def row(stack=1, **columns):
    """Stands in for the environments, after one step."""
    arrays = {name: np.array(values) for name, values in ({"holds": [-1]} | columns).items()}
    return SimpleNamespace(**arrays | {"obs": torch.tensor(arrays["obs"], dtype=torch.float32), "atari": stack == 4})


@cases("n_step_bootstrapped_returns")
def test_n_step_against_rlax(inputs, expected):
    args = quick(rainbow, num_envs=1, n_step=inputs["n"], gamma=inputs["gamma"])
    replay, age = rainbow.Replay(args, row(obs=[[0]]), torch.device("cpu")), 0

    def add(value, reward, terminated, age):
        replay.add(row(obs=[[value]], actions=[0], rewards=[reward], continues=[not terminated], ages=[age]))

    add(0, 0, False, 0)
    for step in zip(*(inputs[key].tolist() for key in ["value_next", "reward", "terminated"]), strict=True):
        age += 1
        add(*step, age)
        if step[2]:
            add(0, 0, False, age := 0)
    batch = everything(replay)
    torch.testing.assert_close(batch.rewards, expected["reward_sum"])
    torch.testing.assert_close(batch.discounts, expected["bootstrap_discount"])
    torch.testing.assert_close(batch.rewards + batch.discounts * batch.next_obs[:, 0], expected["n_step_return"])


def random_column(rng, rows, frames, stack):
    """One environment's rows as plain dictionaries. Endings include lost lives, and the cut of a restart."""
    column = []
    for _ in range(rows):
        fresh = not column or column[-1]["done"] or rng.random() < 0.05
        done = not fresh and rng.random() < 0.25
        column.append({
            "obs": [*([0] * stack if fresh else column[-1]["obs"])[1:], next(frames)],
            "actions": rng.integers(9),
            "rewards": rng.integers(-4, 5),
            "continues": rng.random() > (0.5 if done else 0.1),
            "ages": 0 if fresh else column[-1]["ages"] + 1,
            "done": done,
            "holds": rng.integers(-4, 2),  # from 0 up, the action was random
        })  # fmt: skip
    return column


def true_record(column, row, n, held):
    total, discount, last = 0, 1, None
    later = itertools.takewhile(
        lambda step: step["ages"] and not (held and step["holds"] >= 0), column[row + 1 : row + n]
    )
    for last in [column[row], *later]:
        total, discount = total + discount * last["rewards"], discount * 0.5 * last["continues"]
    return column[row - 1]["obs"], column[row]["actions"], total, discount, last["obs"]


@given(st.integers(1, 3), st.integers(1, 12), st.sampled_from([1, 4]), st.integers(1, 4), st.integers(0, 2**32))
def test_replay_matches_a_plain_list(replaying, width, capacity, stack, n, seed):
    n, rng, frames = n if replaying is rainbow else 1, np.random.default_rng(seed), itertools.count(1)
    flags = {"max_hold": int(rng.choice([1, 30]))} | ({"n_step": n} if replaying is rainbow else {})
    args = quick(replaying, num_envs=width, buffer_size=capacity, gamma=0.5, **flags)
    replay = replaying.Replay(args, row(stack, obs=[[0] * stack]), torch.device("cpu"))
    columns = [random_column(rng, 25, frames, stack) for _ in range(width)]
    torch.manual_seed(seed)
    for now in range(25):
        replay.add(row(stack, **{key: [column[now][key] for column in columns] for key in columns[0][0]}))
        kept = [(column[: now + 1], time) for time in range(now + 1) for column in columns][-capacity:]
        truth = [true_record(column, time, n, args.max_hold > 1) for column, time in kept if column[time]["ages"]]
        assert list(zip(*(part.tolist() for part in everything(replay)[:5]), strict=True)) == truth
        replay.args = args.model_copy(update={"batch_size": 400})
        batch, replay.args = replay.sample(), args
        assert batch.obs.isfinite().all() and batch.weights.isfinite().all()
        assert set(batch.obs[batch.weights > 0, -1].tolist()) == {record[0][-1] for record in truth}


def test_draws_are_uniform_over_transitions():
    torch.manual_seed(0)
    batch = (
        Player(dqn, env_id=register(Scripted), num_envs=1, buffer_size=40, batch_size=16_000).play(99).replay.sample()
    )
    counts = batch.obs[batch.weights > 0].unique(return_counts=True)[1]
    assert counts.tolist() == pytest.approx([16_000 / 40] * 30, rel=0.2)


def test_a_million_atari_steps_take_7_gb():
    envs = SimpleNamespace(obs=torch.zeros(32, 4, 84, 84, dtype=torch.uint8), atari=True)
    replay = dqn.Replay(dqn.Args(env_id="ALE/Pong-v5"), envs, torch.device("meta"))
    assert 7.05e9 < sum(column.nbytes for column in replay.columns) < 7.15e9
