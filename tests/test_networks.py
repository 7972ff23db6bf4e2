import copy

import numpy as np
import pytest
import torch
from helpers import Player, column, quick, resume, train
from torch import nn, tensor
from torch.testing import assert_close

from algos import dueling, rainbow


def test_dueling_centres_each_row_over_actions():
    q = dueling.dueling(tensor([[1.0], [50]]), tensor([[1.0, 2, 3], [9, -4, 70]]))
    assert q[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("algo", [dueling, rainbow])
def test_the_mean_over_actions_is_the_value_stream(algo):
    torch.manual_seed(0)
    network, seen = algo.QNetwork(quick(algo), (4,), 3), []
    network.value.register_forward_hook(lambda module, inputs, output: seen.append(output))
    outputs = network(torch.randn(5, 4))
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


def test_noise_explores_before_any_update_and_is_off_in_evaluation():
    player = Player(rainbow)
    agent, obs = player.agent, player.history[0].obs
    assert len({agent.act(obs)[0] for _ in range(100)}) > 1
    assert rainbow.epsilon_at(0, player.args) == 0
    assert rainbow.epsilon_at(0, quick(rainbow, noisy=False)) == 1
    agent.online.eval()
    assert torch.equal(agent.online(agent.obs), agent.online(agent.obs))


def test_every_pass_of_an_update_draws_its_own_noise():
    agent, drawn = Player(rainbow, learning_rate=0).play(20).agent, []
    for network in (agent.online, agent.target):
        network.hidden.register_forward_pre_hook(lambda module, inputs: torch.zeros_like(inputs[0]))
        network.hidden.register_forward_hook(lambda module, inputs, output: drawn.append(output[0].sum().item()))
    agent.update()
    agent.update()
    assert len(set(drawn)) == len(drawn) == 6


@pytest.mark.parametrize(("small", "features"), [(False, 3136), (True, 576)])
def test_atari_encoders(small, features):
    args = quick(rainbow, env_id="ALE/Pong-v5", small_encoder=small)
    assert rainbow.QNetwork(args, (4, 84, 84), 6).hidden.in_features == features


def test_bfloat16_keeps_the_outputs_in_float32(algo):
    outputs = []
    for precision in ["float32", "bfloat16"]:
        torch.manual_seed(0)
        network = algo.QNetwork(quick(algo, precision=precision), (4, 10, 10), 3)
        outputs.append(network(torch.randint(256, (2, 4, 10, 10), dtype=torch.uint8)))
    assert_close(*outputs, atol=0.02, rtol=0)
    assert not torch.equal(*outputs)


def test_adam_matches_torchs_and_takes_its_state(algo):
    """With a falling step size, a channels-last weight and a frozen one. Format 1's first checkpoints are torch's."""
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 1)).to(memory_format=torch.channels_last)
    ours[0].bias.requires_grad_(False)
    theirs, rate = copy.deepcopy(ours), tensor(0.1)
    lean = algo.Adam(ours.parameters(), rate, eps=0.01)
    full = torch.optim.Adam(theirs.parameters(), rate, eps=0.01, fused=True)
    for step, inputs in enumerate(torch.randn(10, 4, 2, 3, 3)):
        if step == 5:
            lean = algo.Adam(ours.parameters(), rate, eps=0.01)
            lean.load_state_dict(full.state_dict())
        for network, optimizer in [(ours, lean), (theirs, full)]:
            optimizer.zero_grad()
            network(inputs).square().mean().backward()
            optimizer.step()
        rate *= 0.9
    assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_a_torch_optimizer_can_stand_in(algo, tmp_path, monkeypatch):
    monkeypatch.setattr(algo, "Adam", torch.optim.RMSprop)
    train(algo, tmp_path, keep_checkpoint=True)
    resume(algo, tmp_path, total_timesteps=400)
    state = torch.load(tmp_path / "checkpoint.pt")["optimizer"]["state"][0]
    assert "square_avg" in state and state["step"] == column(tmp_path, "charts/updates")[-1]
