"""The target period as a dial from online Q-learning to fitted Q iteration, on all of FrozenLake's transitions."""

import copy

import gymnasium as gym
import numpy as np
import torch

from algos import dqn, q_learning
from docs.experiments import style
from docs.experiments.common import SEEDS, Array, descend, every_transition, make_network, rms

GAMMA, PERIODS, UPDATES = 0.9, (1, 10, 50, 200), 3000


def run(period: int, updates: int, seed: int) -> tuple[Array, Array]:
    """The distance to Q* at every update, and that of exact value iteration, from the same start, at every sweep."""
    torch.manual_seed(seed)
    model, args = gym.make("FrozenLake-v1").get_wrapper_attr("P"), dqn.Args(hidden_size=64, normalize=False)
    batch, exact, states = every_transition(model, GAMMA), q_learning.exact_values(model, GAMMA), torch.eye(16)
    online = make_network(dqn, args, 16, 4)
    target, table = copy.deepcopy(online), online(states).detach()
    optimizer = torch.optim.Adam(online.parameters(), 1e-3, fused=True)

    errors = []
    for update in range(updates + 1):
        errors.append(rms(online(states).detach().numpy() - exact))
        if update % period == 0:
            target.load_state_dict(online.state_dict())
        descend(optimizer, dqn.compute_loss(online, target, batch, args)[0])

    ideal, pairs = [], 4 * batch.obs.argmax(dim=1) + batch.actions
    for _ in range(updates // period + 1):  # a perfect regression gives each state and action its mean target
        ideal.append(rms(table.numpy() - exact))
        targets = batch.rewards + batch.discounts * (batch.next_obs @ table).amax(dim=1)
        table = (pairs.bincount(targets) / pairs.bincount()).view(16, 4)
    return np.array(errors), np.array(ideal)


def measure() -> dict[int, list[tuple[Array, Array]]]:
    return {period: [run(period, UPDATES, seed) for seed in SEEDS] for period in PERIODS}


def draw(results: dict[int, list[tuple[Array, Array]]]) -> None:
    figure, (left, right) = style.panels(2)
    copies = UPDATES // max(PERIODS)
    for (period, runs), colour in zip(results.items(), style.COLOURS, strict=True):
        errors, ideal = map(np.array, zip(*runs, strict=True))
        style.band(left, range(UPDATES + 1), errors, colour, f"period {period}")
        style.band(right, range(copies + 1), errors[:, ::period][:, : copies + 1], colour, f"period {period}")
        print(
            f"period {period}: distance below 0.01 after {style.spread((errors < 0.01).argmax(1))} updates;"
            f" after {copies} copies {style.spread(errors[:, copies * period])}"
        )
    print(f"value iteration: after {copies} sweeps {style.spread(ideal[:, copies])}")
    right.plot(np.median(ideal[:, : copies + 1], axis=0), label="value iteration", **style.EXACT)
    left.set(title="Per update, a short period is faster", xlabel="updates", ylabel="distance to Q*", yscale="log")
    left.set_ylim(1e-3, 0.3)
    right.set(title="Per copy, a long period is value iteration", xlabel="copies to the target network")
    right.set(yscale="log", ylim=(1e-3, 0.3), xticks=range(0, copies + 1, 3))
    right.legend(loc="lower left")
    style.save(figure, "target_period")


if __name__ == "__main__":
    draw(measure())
