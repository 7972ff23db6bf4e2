import pickle

import numpy as np
import pytest
import torch
from helpers import Player, column, network, train
from torch import tensor
from torch.testing import assert_close

from algos import dueling, rainbow


def test_dueling_centres_each_row_over_actions():
    q = dueling.dueling(tensor([[1.0], [50]]), tensor([[1.0, 2, 3], [9, -4, 70]]))
    assert q[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("algo", [dueling, rainbow])
def test_the_mean_over_actions_is_the_value_stream(algo):
    torch.manual_seed(0)
    online, seen = network(algo, (4,), 3), []
    online.value.register_forward_hook(lambda module, inputs, output: seen.append(output))
    outputs = online(torch.randn(5, 4))
    assert_close(outputs.mean(dim=1), seen[0].squeeze(1))


def test_noise_is_factorised():
    torch.manual_seed(0)
    layer = rainbow.NoisyLinear(16, 4, 0.5)
    assert (layer.weight_sigma == 0.125).all() and (layer.bias_sigma == 0.125).all()
    outputs = layer(torch.cat([torch.eye(16), torch.zeros(1, 16)]))
    weight_noise = (outputs[:16] - outputs[16]).T - layer.weight
    assert torch.linalg.matrix_rank(weight_noise, atol=1e-5) == 1
    assert torch.linalg.matrix_rank(torch.column_stack([weight_noise, outputs[16] - layer.bias]), atol=1e-5) == 1
    draws = torch.stack([layer(torch.zeros(16)) - layer.bias for _ in range(2000)]) / 0.125
    assert draws.square().mean().item() == pytest.approx(np.sqrt(2 / np.pi), rel=0.05)  # f(x)² = |x|


def test_large_and_small_batches_get_the_same_noise():
    layer, inputs, outputs = rainbow.NoisyLinear(4, 3, 0.5), torch.randn(9, 4), []
    for count in (2, 9):
        torch.manual_seed(0)
        outputs.append(layer(inputs[:count])[:2])
    assert_close(*outputs)


def test_noise_explores_before_any_update_and_is_off_in_evaluation():
    online, obs = network(rainbow, noise_scale=0.5), torch.zeros(1, 1)
    assert len({online.act([0]) for _ in range(100)}) > 1
    assert torch.equal(online.eval()(obs), online(obs))


@pytest.mark.parametrize(("noisy", "max_hold", "random"), [(True, 1, False), (True, 30, True), (False, 1, True)])
def test_noise_takes_the_place_of_random_actions_unless_they_are_held(noisy, max_hold, random, tmp_path):
    train(rainbow, tmp_path, log_frequency=20, noisy=noisy, max_hold=max_hold)
    assert {epsilon > 0 for epsilon in column(tmp_path, "charts/epsilon")} == {random}


def test_every_pass_of_an_update_draws_its_own_noise():
    player, drawn = Player(rainbow).play(20), []
    player.online.hidden.register_forward_pre_hook(lambda module, inputs: torch.zeros_like(inputs[0]))
    player.online.hidden.register_forward_hook(lambda module, inputs, output: drawn.append(output[0].sum().item()))
    player.loss()
    player.loss()
    assert len(set(drawn)) == len(drawn) == 6


@pytest.mark.parametrize(("small", "features"), [(False, 3136), (True, 576)])
def test_atari_encoders(small, features):
    assert network(rainbow, env_id="ALE/Pong-v5", small_encoder=small).hidden.in_features == features


def test_bfloat16_keeps_the_outputs_in_float32(algo):
    outputs = []
    for precision in ["float32", "bfloat16"]:
        torch.manual_seed(0)
        outputs.append(network(algo, (4, 10, 10), precision=precision)(torch.rand(2, 4, 10, 10)))
    assert_close(*outputs, atol=0.02, rtol=0)
    assert not torch.equal(*outputs)


def test_a_network_can_be_pickled(algo):
    online = network(algo).eval()
    assert_close(pickle.loads(pickle.dumps(online)).greedy(torch.ones(1, 1)), online.greedy(torch.ones(1, 1)))
