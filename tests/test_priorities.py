from unittest import mock

import pytest
import torch
from helpers import Player, column, everything, quick, train, watching
from hypothesis import given
from hypothesis import strategies as st
from tiny_envs import Scripted, register
from torch import tensor

from algos import per, rainbow


@pytest.fixture(params=[per, rainbow])
def algo(request):
    return request.param


def table(entries, **settings):
    priorities = per.Priorities(quick(per, **settings), torch.ones(len(entries)))
    priorities.table.view(-1)[: len(entries)] = torch.as_tensor(entries, dtype=torch.float64)
    return priorities


def test_frequencies_and_weights():
    torch.manual_seed(0)
    priorities = table([1] * 4, alpha=0.5, beta=1)
    priorities.update(torch.arange(4), tensor([1.0, 4, 9, 16]))
    frequencies = torch.cat([priorities.draw(3)[0] for _ in range(3000)]).bincount() / 9000
    assert frequencies.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)
    slots, weights = priorities.draw(100)
    torch.testing.assert_close(weights, 1 / (slots + 1))
    priorities.beta.fill_(0.5)
    slots, weights = priorities.draw(100)
    torch.testing.assert_close(weights, (slots + 1) ** -0.5)


@given(st.lists(st.sampled_from([0, 0, 1e-6, 0.3, 1, 1e4]), min_size=12, max_size=12).filter(any), st.floats(0, 1))
def test_an_empty_slot_is_never_drawn(entries, chance):
    with mock.patch("torch.rand_like", lambda parts: torch.full_like(parts, min(chance, 1 - 2**-53))):
        assert all(entries[slot] > 0 for slot in table(entries).draw(3)[0])


def test_exact_for_a_million_skewed_entries():
    torch.manual_seed(0)
    entries = (4 * torch.randn(1_000_000, dtype=torch.float64)).clamp(-8, 8).exp()
    middles = (entries.cumsum(0) - entries / 2) / entries.sum()
    slots = torch.cat([entries.argsort()[:2000], torch.randint(1_000_000, (2000,))])
    with mock.patch("torch.rand_like", lambda parts: parts + 1 - len(parts) * middles[slots]):
        assert torch.equal(table(entries).draw(4000)[0], slots)


def test_each_loss_meets_its_own_weight_and_each_priority_does_not(algo, tmp_path):
    """Every Q is 5 and every reward 1, so each error is 4, each priority 2, and the gradient 8 × the mean weight."""
    seen = {}

    def rig(run):
        seen.update(run.parts)
        for name, parameter in run.parts["online"].named_parameters():
            parameter.data.fill_(5 * (name == "output.bias"))

    flags = {"distributional": False, "noisy": False, "dueling": False, "n_step": 1} if algo is rainbow else {}
    flags |= {"total_timesteps": 6, "learning_starts": 4, "num_envs": 1, "gamma": 0, "alpha": 0.5, "normalize": False}
    draw = mock.patch.object(algo.Priorities, "draw", return_value=(tensor([1, 2]), tensor([1, 0.25])))
    with watching(algo, rig), draw:
        train(algo, tmp_path, env_id=register(Scripted, rewards=[1] * 99), **flags)
    assert seen["online"].output.bias.grad.sum() == 8 * 0.625
    assert seen["priorities"].table.flatten()[:8].tolist() == pytest.approx(
        [0, 2, 2, 1, 1, 2, 2, 0]
    )  # new: the largest


def test_rainbow_prioritizes_by_cross_entropy():
    losses, priorities, metrics = Player(rainbow).play(9).loss()
    assert torch.equal(losses, priorities) and torch.equal(losses, metrics["losses/td_loss"])


def test_the_table_stays_true_through_repeats_and_wraps(algo):
    player = Player(algo, buffer_size=13, batch_size=32).play(5)
    priorities = player.replay.priorities
    for _ in range(40):
        priorities.update(player.play(1).replay.sample().slots, 9 * torch.rand(32))
        live = everything(player.replay).slots.sort().values
        assert torch.equal((priorities.table.flatten() > 1e-99).nonzero()[:, 0], live)
        assert priorities.table.max() <= priorities.largest


def test_a_nan_priority_stops_the_run(algo, tmp_path, monkeypatch):
    update = algo.Priorities.update
    monkeypatch.setattr(algo.Priorities, "update", lambda self, slots, new: update(self, slots, new * torch.nan))
    with pytest.raises(algo.Refusal, match="not finite"):
        train(algo, tmp_path)


def test_beta_rises_to_one(algo, tmp_path):
    train(algo, tmp_path, log_frequency=1, num_envs=1)
    betas = column(tmp_path, "charts/beta")
    assert betas == sorted(betas) and (betas[0], betas[-1]) == pytest.approx((0.4, 1), abs=0.01)
