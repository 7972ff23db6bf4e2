"""An SGD step on dqn.py's loss, for a linear network on one-hot states, is q_learning.py's update."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from algos import dqn, q_learning
from docs.experiments import style
from docs.experiments.common import SEEDS, Array, descend, every_transition, select

ALPHA, GAMMA, UPDATES = 0.2, 0.9, 4000


def run(table_rate: float, sgd_rate: float, updates: int, seed: int) -> Array:
    """Give both the same random FrozenLake transitions. Gives the table and the weights, (2, updates, S, A)."""
    rng, args = np.random.default_rng(seed), dqn.Args(huber=False)
    data = every_transition(gym.make("FrozenLake-v1").get_wrapper_attr("P"), GAMMA)
    data = data._replace(obs=data.obs.double(), next_obs=data.next_obs.double())
    table = np.zeros((1, 16, 4))
    network: Any = torch.nn.Linear(16, 4, bias=False, dtype=torch.float64)
    network.units = dqn.Units(False, data.obs)
    torch.nn.init.zeros_(network.weight)
    optimizer = torch.optim.SGD(network.parameters(), sgd_rate)
    history = np.zeros((2, updates, 16, 4))
    for update in range(updates):
        batch = select(data, torch.tensor([rng.integers(len(data.obs))]))
        descend(optimizer, dqn.compute_loss(network, network, batch, args)[0])
        columns = batch.obs.argmax(), batch.actions, batch.rewards, batch.next_obs.argmax(), batch.discounts
        q_learning.update(table, tuple(column.item() for column in columns), table_rate, rng)
        history[:, update] = table[0], network.weight.detach().T
    return history


def measure() -> dict[str, Array]:
    rates = {"SGD step size α / 2": ALPHA / 2, "SGD step size α": ALPHA}
    return {name: np.stack([run(ALPHA, rate, UPDATES, seed) for seed in SEEDS]) for name, rate in rates.items()}


def draw(results: dict[str, Array]) -> None:
    figure, (left, right) = style.panels(2)
    table, weights = results["SGD step size α / 2"][0].max(axis=-1)[:, :, [14, 13, 10, 9]]
    left.plot(table, color=style.BLUE, linewidth=4, alpha=0.35, label=["table"] + [None] * 3)
    left.plot(weights, color="black", linewidth=0.8, label=["network, SGD step size α / 2"] + [None] * 3)
    left.set(title="Four states' values in one run", xlabel="updates", ylabel="value", ylim=(None, 1.15))
    left.legend(loc="upper left", ncols=2)
    for (name, runs), colour in zip(results.items(), style.COLOURS, strict=False):
        gaps = np.maximum.accumulate(np.abs(runs[:, 0] - runs[:, 1]).max(axis=(2, 3)), axis=1)
        style.band(right, range(UPDATES), gaps, colour, name)
        print(f"{name}: largest difference {style.spread(gaps[:, -1])}")
    right.set(title="Network against table", xlabel="updates", ylabel="largest difference so far")
    right.set_yscale("symlog", linthresh=1e-16, linscale=2)
    right.set(ylim=(-3e-17, 10), yticks=[0, 1e-15, 1e-10, 1e-5, 1])
    right.legend(loc="center right")
    style.save(figure, "tabular_step")


if __name__ == "__main__":
    draw(measure())
