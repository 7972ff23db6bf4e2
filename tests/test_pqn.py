"""Q(λ), against worked examples and a plain loop, and what else pqn.py does in place of a replay."""

import signal
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import column, config, edited, quick, resume, train, watching, weights
from hypothesis import given
from hypothesis import strategies as st
from test_capture import ALWAYS_CAPTURE, DEVICES, TOLERANCE, gap_to_eager
from tiny_envs import Scripted, register

from algos import pqn


def played(steps, q_lambda=0.5, **script):
    """A rollout of a scripted environment at γ = 0.5, in which a state's value is 100 plus its observation."""
    flags = {"num_envs": 1, "num_steps": steps, "batch_size": 1, "gamma": 0.5, "q_lambda": q_lambda}
    args = quick(pqn, env_id=register(Scripted, **script), **flags)
    envs, _, device = pqn.prepare(args)
    rollout = pqn.Rollout(args, envs, device)
    for _ in range(steps):
        envs.send(np.zeros(1, int))
        rollout.add(100 + rollout.newest[:, 0], envs.recv())
    rollout.finish(100 + rollout.newest[:, 0])
    return rollout.batch(torch.arange(steps))


@pytest.mark.parametrize(("q_lambda", "returns"), [(0, [51.5, 53, 4]), (0.5, [33.375, 28.5, 4]), (1, [3, 4, 4])])
def test_an_episode_by_hand(q_lambda, returns):
    assert played(3, q_lambda, rewards=[1, 2, 4]).returns.tolist() == returns


def test_a_time_limit_bootstraps_from_the_last_state_and_a_reset_teaches_nothing():
    batch = played(4, rewards=[1, 2], terminated=False, truncated=True)
    assert batch.obs[:, 0].tolist() == [0, 1, 2, 10] and batch.weights.tolist() == [1, 1, 0, 1]
    assert batch.returns[batch.weights > 0].tolist() == [1 + (101 + 53) / 4, 2 + 102 / 2, 1 + 111 / 2]


def forward_view(steps, values, gamma, q_lambda):
    """The λ-weighted mean of the n-step returns from the first step, up to the end of its episode or of the rollout."""
    n_step, total, discount = [], 0, 1
    for (reward, terminated, done), value in zip(steps, values[1:], strict=True):
        total, discount = total + discount * reward, discount * gamma * (not terminated)
        n_step.append(total + discount * value)
        if done:
            break
    shares = [(1 - q_lambda) * q_lambda**n for n in range(len(n_step) - 1)] + [q_lambda ** (len(n_step) - 1)]
    return np.dot(shares, n_step)


@given(st.integers(1, 12), st.integers(1, 3), st.floats(0, 1), st.floats(0, 1), st.integers(0, 2**32))
def test_returns_match_a_plain_loop(length, width, gamma, q_lambda, seed):
    rng = np.random.default_rng(seed)
    args = quick(pqn, num_steps=length, num_envs=width, batch_size=1, gamma=gamma, q_lambda=q_lambda)
    envs = SimpleNamespace(obs=torch.zeros(width, 1), actions=np.zeros(width, int))
    rollout, done = pqn.Rollout(args, envs, torch.device("cpu")), np.zeros(width, bool)
    for _ in range(2):  # the second overwrites the first
        values, rows, is_step = rng.normal(size=(length + 1, width)).astype(np.float32), [], []
        for row in values[:-1]:
            is_step.append(~done)
            terminated, truncated = (rng.random((2, width)) < 0.2) & ~done
            envs.rewards, envs.continues, envs.ages = rng.normal(size=width) * ~done, ~terminated, 1 * ~done
            rows.append([envs.rewards, terminated, done := terminated | truncated])
            rollout.add(torch.tensor(row), envs)
        rollout.finish(torch.tensor(values[-1]))
        assert rollout.is_step.bool().tolist() == np.array(is_step).tolist()
        for t, e in zip(*np.nonzero(is_step), strict=True):
            expected = forward_view(np.array(rows)[t:, :, e], values[t:, e], gamma, q_lambda)
            assert rollout.returns[t, e].item() == pytest.approx(expected, abs=1e-4)


def test_each_epoch_takes_each_step_once(tmp_path):
    with mock.patch.object(pqn, "compute_loss", wraps=pqn.compute_loss) as loss:
        flags = {"num_envs": 1, "num_steps": 12, "batch_size": 4, "update_epochs": 2, "total_timesteps": 25}
        train(pqn, tmp_path, env_id=register(Scripted, rewards=[1] * 99), **flags)
    epochs = torch.cat([call.args[1].obs[:, 0] for call in loss.call_args_list]).view(4, 12)
    assert epochs.sort().values.tolist() == [list(range(12))] * 2 + [list(range(12, 24))] * 2
    assert not torch.equal(epochs[0], epochs[1]) and column(tmp_path, "charts/updates")[-1] == 12


def test_convolutions_are_normalised_over_channels_alone():
    images = torch.rand(2, 5, 3, 4)
    expected = (images - images.mean(1, keepdim=True)) / (images.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(pqn.ChannelNorm(5)(images), expected)


def test_standardising_each_pixel_leaves_what_moves():
    frames = torch.tensor([[[[90, 200, 40]]], [[[90, 200, 240]]]], dtype=torch.uint8)
    units = pqn.Units(True, frames, per_pixel=True)
    units.fit(frames)
    assert units.standardise(frames).flatten(1).tolist() == [[0, 0, -1], [0, 0, 1]]


def test_a_run_keeps_its_pixels_statistics(tmp_path):
    flags = {"env_id": "ALE/Pong-v5", "env_kwargs": {"img_height": 84, "img_width": 44}, "per_pixel": True}
    with pytest.raises(pqn.Refusal, match="--per-pixel needs --normalize"):
        train(pqn, tmp_path, **flags)
    trained = train(pqn, tmp_path, normalize=True, eval_episodes=0, **flags)
    assert trained.units.mean.shape == (4, 84, 44) and torch.equal(pqn.load(tmp_path).units.mean, trained.units.mean)
    with pytest.raises(pqn.Refusal, match="per_pixel cannot change"):
        pqn.load(tmp_path, per_pixel=False)


def test_the_atari_settings_are_the_papers():
    args = pqn.Args(env_id="ALE/Pong-v5")
    assert (args.num_envs, args.num_steps, args.update_epochs, args.batch_size) == (128, 32, 2, 128 * 32 // 32)
    assert (args.learning_rate, args.q_lambda, args.end_e, args.max_grad_norm) == (2.5e-4, 0.65, 0.001, 10)


def test_a_stopped_run_carries_on_with_any_number_of_environments(tmp_path):
    interrupt, seen = watching(pqn, lambda run: run.step >= 80 and signal.raise_signal(signal.SIGINT)), []
    with interrupt, pytest.raises(SystemExit, match="130"):
        train(pqn, tmp_path)
    saved = weights(pqn.load(tmp_path))
    with watching(pqn, lambda run: seen.append((weights(run.parts["online"]), run.parts["optimizer"]))):
        resume(pqn, tmp_path, num_envs=4)
    assert torch.equal(seen[0][0], saved) and not torch.equal(seen[-1][0], saved) and config(tmp_path)["finished"]
    assert seen[0][1].state_dict()["state"][0]["step"] == column(tmp_path, "charts/updates")[-1]


@pytest.mark.parametrize(("flags", "message"), [({"batch_size": 9}, "exceeds a rollout"), ({}, "--num-steps 3 would")])
def test_a_rollout_too_small_or_too_large_is_refused(flags, message, tmp_path):
    free = mock.patch("psutil.virtual_memory", return_value=SimpleNamespace(available=10**9 if flags else 500))
    with free, pytest.raises(pqn.Refusal, match=message):
        train(pqn, tmp_path, num_steps=4, **flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("device", DEVICES)
def test_the_comparison_with_an_eager_run_fails_on_frozen_draws(device, tmp_path):
    script = edited(pqn, ALWAYS_CAPTURE, ("slots.copy_(shuffled)", "slots = shuffled"))
    assert gap_to_eager(script, tmp_path, device, num_steps=12) > 5 * TOLERANCE
