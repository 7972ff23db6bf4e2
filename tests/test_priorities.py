import pytest
import torch
from helpers import Player, column, train
from hypothesis import given
from hypothesis import strategies as st
from tiny_envs import Scripted, register
from torch import tensor

from algos import per, rainbow


@pytest.fixture(params=[per, rainbow])
def algo(request):
    return request.param


def filled(algo, count, **settings):
    settings |= {"n_step": 1} if algo is rainbow else {}
    return Player(algo, env_id=register(Scripted, rewards=[1] * 99), num_envs=1, alpha=0.5, **settings).play(count)


def test_frequencies_and_weights(algo):
    replay, places = filled(algo, 4).agent.replay, torch.arange(4)
    replay.prioritize(places, tensor([1.0, 4, 9, 16]))
    frequencies = torch.cat([replay.draw(3) for _ in range(3000)]).bincount() / 9000
    assert frequencies.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)
    assert replay.weights(places, tensor(1.0)).tolist() == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4], rel=1e-5)
    assert replay.weights(places[1:], tensor(0.5)).tolist() == pytest.approx([1, (2 / 3) ** 0.5, 0.5**0.5], rel=1e-5)


@pytest.mark.parametrize(("places", "losses", "mean"), [([0, 1], [1.0, 3], 1.25), ([1], [3.0], 3)])
def test_each_loss_meets_its_own_weight(algo, monkeypatch, places, losses, mean):
    agent = filled(algo, 2, beta=1).agent
    agent.replay.masses[:2] = tensor([1, 2])
    agent.replay.draw = lambda _: tensor(places)
    monkeypatch.setattr(algo, "compute_loss", lambda *_: (tensor(losses), {"losses/priority": tensor(losses)}))
    assert agent.loss()[0] == mean


def test_priorities_leave_the_weight_out_and_new_ones_get_the_largest(algo):
    player = filled(algo, 2, beta=1, gamma=0, **({"distributional": False, "noisy": False} if algo is rainbow else {}))
    agent = player.agent
    for name, parameter in agent.online.named_parameters():
        parameter.data.fill_({"output.bias": 5, "value.bias": 5}.get(name, 0))  # Q is 5 and the reward 1: error 4
    agent.replay.masses[:2] = tensor([1, 4])  # weights 1 and 0.25
    agent.replay.draw = lambda _: tensor([0, 1])
    agent.update()
    player.play(1)
    assert agent.replay.masses[:4].tolist() == pytest.approx([2, 2, 2, 0])


def test_rainbow_prioritizes_by_cross_entropy():
    agent = filled(rainbow, 1, batch_size=1).agent
    loss, _ = agent.loss()
    assert agent.replay.masses[0].item() == pytest.approx(loss.item() ** 0.5)


def test_an_empty_place_is_never_found():
    masses = torch.zeros(1000, dtype=torch.float64)
    masses[[40, 41, 700]] = tensor([0.1, 0.7, 0.3], dtype=torch.float64)
    fractions = tensor([0, 0.5, 1, 1 + 1e-9], dtype=torch.float64)
    assert per.find_in_table(masses.view(40, 25), fractions).tolist() == [40, 41, 700, 700]


@given(st.lists(st.sampled_from([0, 0, 1e-6, 0.3, 1, 1e4]), min_size=12, max_size=12).filter(any), st.floats(0, 1))
def test_whatever_is_found_has_mass(masses, fraction):
    masses = tensor(masses, dtype=torch.float64)
    assert masses[per.find_in_table(masses.view(3, 4), tensor([fraction], dtype=torch.float64))] > 0


def test_exact_for_a_million_skewed_entries():
    torch.manual_seed(0)
    masses = (4 * torch.randn(1_000_000, dtype=torch.float64)).clamp(-8, 8).exp()
    middles = (masses.cumsum(0) - masses / 2) / masses.sum()
    places = torch.cat([masses.argsort()[:2000], torch.randint(1_000_000, (2000,))])
    assert torch.equal(per.find_in_table(masses.view(1000, 1000), middles[places]), places)


def test_masses_stay_true_through_repeats_and_wraps(algo):
    player = Player(algo, buffer_size=12, batch_size=32).play(5)
    replay = player.agent.replay
    for _ in range(40):
        player.play(1).agent.update()
        live = sorted(place % replay.size for place in range(replay.first, replay.end))
        assert replay.masses.nonzero()[:, 0].tolist() == live
        assert replay.masses.max() <= replay.largest


def test_a_nan_priority_stops_the_run(algo, tmp_path, monkeypatch):
    prioritize = algo.PrioritizedReplay.prioritize
    monkeypatch.setattr(algo.PrioritizedReplay, "prioritize", lambda s, at, p: prioritize(s, at, p * torch.nan))
    with pytest.raises(algo.Refusal, match="no longer finite"):
        train(algo, tmp_path)


def test_beta_rises_to_one(algo, tmp_path):
    train(algo, tmp_path, log_frequency=1, num_envs=1)
    betas = column(tmp_path, "charts/beta")
    assert betas == sorted(betas) and betas[0] < 0.6 and betas[-1] == 1
