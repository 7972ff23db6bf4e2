"""The maths, against worked examples and against numbers computed with DeepMind's rlax 0.1.9 (data/loss_cases.json)."""

import json

import pytest
import torch
from helpers import ROOT, network, quick
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from algos import c51, double_dqn, dqn, dueling, iqn, per, qrdqn, rainbow

RLAX = json.loads((ROOT / "tests/data/loss_cases.json").read_text())["functions"]
SCALAR = {"distributional": False}


def cases(function):
    def tensors(values):
        return {key: tensor(value) if isinstance(value, list) else value for key, value in values.items()}

    found = [pytest.param(tensors(c["inputs"]), tensors(c["expected"]), id=c["name"]) for c in RLAX[function]["cases"]]
    return pytest.mark.parametrize(("inputs", "expected"), found)


def run_loss(algo, settings, inputs, online, target_next, online_next=None):
    """A script's own compute_loss, with networks that give these outputs. Returns the losses and their gradient."""
    args, outputs = quick(algo, normalize=False, **settings), online.clone().requires_grad_()
    networks = network(algo, **settings), network(algo, **settings)
    lift = (lambda q: q[..., None]) if settings.get("distributional") is False else (lambda q: q)
    networks[0].forward = lambda obs: lift({"now": outputs, "next": online_next}[obs])
    networks[1].forward = lambda obs: lift({"next": target_next}[obs])
    columns = ["now", inputs["action"], inputs["reward"], inputs["discount"], "next", None, None]
    losses = algo.compute_loss(*networks, algo.Batch(*columns[: len(algo.Batch._fields)]), args)[0]
    losses.sum().backward()
    gradient = c51.take(outputs.grad, inputs["action"])
    assert outputs.grad.count_nonzero() == gradient.count_nonzero()
    return losses.detach(), gradient


def project(probs, atoms, rewards, discounts):
    return c51.project(probs, rewards[:, None] + discounts[:, None] * atoms, atoms)


def close(actual, expected):
    assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), atol=1e-4, rtol=1e-6)


@cases("q_learning")
@pytest.mark.parametrize(("algo", "settings"), [(dqn, {}), (rainbow, SCALAR | {"double": False})])
def test_q_learning(algo, settings, inputs, expected):
    losses, gradient = run_loss(algo, settings, inputs, inputs["q_online"], inputs["q_target_next"])
    close(losses, expected["td_error"] ** 2)
    close(gradient, -2 * expected["td_error"])


@cases("double_q_learning")
@pytest.mark.parametrize(("algo", "settings"), [(double_dqn, {}), (dueling, {}), (per, {}), (rainbow, SCALAR)])
def test_double_q_learning(algo, settings, inputs, expected):
    outputs = inputs["q_online"], inputs["q_target_next"], inputs["q_online_next"]
    losses, gradient = run_loss(algo, settings, inputs, *outputs)
    close(losses, expected["td_error"] ** 2)
    close(gradient, -2 * expected["td_error"])


@cases("categorical_l2_project")
def test_projection(inputs, expected):
    projected, _ = project(inputs["probs"], inputs["support"], inputs["reward"], inputs["discount"])
    close(projected, expected["projected_probs"])


@cases("categorical_q_learning")
@pytest.mark.parametrize(("algo", "settings"), [(c51, {}), (rainbow, {"double": False})])
def test_categorical(algo, settings, inputs, expected):
    settings = settings | {key: inputs[key] for key in ["v_min", "v_max", "n_atoms"]}
    losses, gradient = run_loss(algo, settings, inputs, inputs["logits_online"], inputs["logits_target_next"])
    close(losses, expected["loss"])
    close(gradient, expected["grad_taken_action"])


@cases("categorical_double_q_learning")
def test_categorical_double(inputs, expected):
    settings = {key: inputs[key] for key in ["v_min", "v_max", "n_atoms"]}
    outputs = inputs["logits_online"], inputs["logits_target_next"], inputs["logits_online_next"]
    losses, gradient = run_loss(rainbow, settings, inputs, *outputs)
    close(losses, expected["loss"])
    close(gradient, expected["grad_taken_action"])


@cases("quantile_q_learning")
def test_quantile(inputs, expected):
    settings = {key: inputs[key] for key in ["kappa", "n_quantiles"]}
    losses, gradient = run_loss(qrdqn, settings, inputs, inputs["quantiles_online"], inputs["quantiles_target_next"])
    close(losses, expected["loss"])
    close(gradient, expected["grad_taken_action"])


def first_action(reward, discount, count=1):
    return {"action": tensor([0] * count), "reward": tensor([reward] * count), "discount": tensor([discount] * count)}


def test_double_target_is_below_the_max():
    outputs = torch.zeros(1, 2), tensor([[5.0, 3]]), tensor([[1.0, 2]])
    assert run_loss(double_dqn, {}, first_action(0.0, 0.5), *outputs)[0] == 1.5**2
    assert run_loss(dqn, {}, first_action(0.0, 0.5), *outputs)[0] == 2.5**2


def test_huber_gradient_never_vanishes():
    losses, gradient = run_loss(dqn, {"huber": True}, first_action(0.0, 0.0, 2), tensor([[0.5], [5]]), torch.ones(2, 1))
    assert (losses.tolist(), gradient.tolist()) == ([0.125, 4.5], [0.5, 1])


@pytest.mark.parametrize(("reward", "discount", "projected", "clipped"), [
    (0.25, 0.5, [0.05, 0.5, 0.45], 0), (0.0, 0.0, [0, 1, 0], 0),
    (7.0, 0.0, [0, 0, 1], 1), (0.5, 1.0, [0.1, 0.25, 0.65], 0.5),
])  # fmt: skip
def test_projection_by_hand(reward, discount, projected, clipped):
    result = project(tensor([[0.2, 0.3, 0.5]]), tensor([-1.0, 0, 1]), tensor([reward]), tensor([discount]))
    close(result[0], [projected])
    close(result[1], [clipped])


@pytest.mark.parametrize("support", [(0, 500, 31), (0, 500, 61), (-10, 10, 124)])
def test_projection_at_the_edge(support):
    probs = torch.full((1, support[2]), 1 / support[2])
    projected, _ = project(probs, torch.linspace(*support), tensor([1e9]), tensor([0.99]))
    assert not projected[0, :-1].any()
    close(projected[0, -1], 1)


@given(st.integers(2, 60), st.floats(-30, 30), st.floats(0, 1), st.integers(0, 99))
def test_projection_keeps_the_mass_and_the_clipped_mean(n, reward, discount, seed):
    probs = torch.randn(1, n, generator=torch.Generator().manual_seed(seed)).softmax(1)
    atoms = torch.linspace(-10, 10, n)
    projected, _ = project(probs, atoms, tensor([reward]), tensor([discount]))
    assert projected.min() >= 0
    close(projected.sum(), 1)
    close(projected @ atoms, probs @ (reward + discount * atoms).clamp(-10, 10))


def test_an_unlikely_atom_still_has_a_gradient():
    logits = tensor([[[0.0, -15, 0]]])
    loss, gradient = run_loss(c51, {"n_atoms": 3}, first_action(0.0, 0.0), logits, logits)
    assert loss.item() == pytest.approx(15.69, abs=0.005)
    close(gradient, [[0.5, -1, 0.5]])


def test_quantile_loss_by_hand():
    assert qrdqn.quantile_loss(tensor([[0.0, 1]]), tensor([[0.5, 3]]), tensor([0.25, 0.75]), huber=True) == 0.90625


@pytest.mark.parametrize(("algo", "flag"), [(qrdqn, "n_quantiles"), (iqn, "n_draws")])
@pytest.mark.parametrize("count", [8, 64])
@pytest.mark.parametrize("family", ["image", "atari"])
def test_a_quantile_loss_is_the_size_of_dqns_on_images_and_the_papers_on_atari(algo, flag, count, family):
    torch.manual_seed(0)
    online, error = network(algo, **{flag: count}), 0.5
    for parameter in online.output.parameters():
        parameter.data.zero_()
    obs, (actions, rewards, discounts) = torch.zeros(500, 1), first_action(error, 0.0, count=500).values()
    args = quick(algo, **{flag: count}).model_copy(update={"family": family})
    losses = algo.compute_loss(online, online, algo.Batch(obs, actions, rewards, discounts, obs, None), args)[0]
    assert losses.mean().item() == pytest.approx(error**2 * (1 if family == "image" else count / 4), rel=0.03)


@pytest.mark.parametrize(("alpha", "expected"), [(1, 3), (0.5, 0.5), (0.3, 0), (0.01, 0), (0, 0)])
def test_cvar_sorts_and_keeps_at_least_one(alpha, expected):
    assert qrdqn.cvar(tensor([8.0, 0, 3, 1]), alpha) == expected


def test_cvar_picks_the_bootstrap_action():
    inputs = first_action(0.0, 1.0)
    now, safe_or_risky = torch.ones(1, 2, 2), tensor([[[1.0, 1], [9, -1]]])
    assert run_loss(qrdqn, {"n_quantiles": 2, "cvar_alpha": 0.5}, inputs, now, safe_or_risky)[0] == 0
    assert run_loss(qrdqn, {"n_quantiles": 2}, inputs, now, safe_or_risky)[0] > 0
