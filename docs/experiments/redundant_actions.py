"""The value error of dueling.py's and double_dqn.py's networks, as actions that do nothing are added to a corridor."""

import copy
from types import ModuleType
from typing import Any

import numpy as np
import torch

from algos import double_dqn, dueling, q_learning
from docs.experiments import style
from docs.experiments.common import SEEDS, Array, descend, every_transition, make_network, rms, select

CELLS, GAMMA, ACTIONS, UPDATES, PERIOD = 10, 0.9, (2, 5, 20, 80, 320), 1500, 25


def corridor(n_actions: int) -> list[list[Any]]:
    """Left, right, and the rest stay put. Leaving at the right end pays 1."""

    def outcome(cell: int) -> tuple[float, int, float, bool]:
        return 1, min(max(cell, 0), CELLS - 1), float(cell == CELLS), cell == CELLS

    return [[[outcome(cell + move)] for move in [-1, 1] + [0] * (n_actions - 2)] for cell in range(CELLS)]


def run(script: ModuleType, n_actions: int, fixed_policy: bool, seed: int, updates: int = UPDATES) -> float:
    """Learn from uniform draws of all transitions. Gives the distance to Q*, averaged over the run.

    With a fixed policy, Q* selects the next action. That is policy evaluation, with no max over the estimates.
    """
    torch.manual_seed(seed)
    model, args = corridor(n_actions), script.Args(hidden_size=64, normalize=False)
    data, exact = every_transition(model, GAMMA), q_learning.exact_values(model, GAMMA)
    online, optimal = make_network(script, args, CELLS, n_actions), torch.tensor(exact).float()
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-3, fused=True)
    errors = []
    for update in range(updates):
        if update % PERIOD == 0:
            target.load_state_dict(online.state_dict())
            errors.append(rms(online(torch.eye(CELLS)).detach().numpy() - exact))
        batch = select(data, torch.randint(len(data.obs), (32,)))
        with torch.no_grad():
            selector = batch.next_obs @ optimal if fixed_policy else online(batch.next_obs)
            y = batch.rewards + batch.discounts * target(batch.next_obs)[range(32), selector.argmax(dim=1)]
        descend(optimizer, (y - online(batch.obs)[range(32), batch.actions]) ** 2)
    return float(np.mean(errors))


def measure() -> dict[str, dict[str, Array]]:
    """Each network's error as (seeds, numbers of actions)."""

    def grid(script: ModuleType, fixed_policy: bool) -> Array:
        return np.array([[run(script, n_actions, fixed_policy, seed) for n_actions in ACTIONS] for seed in SEEDS])

    tasks = {"Evaluating a fixed policy": True, "Learning the policy too": False}
    return {task: {"single stream": grid(double_dqn, on), "dueling": grid(dueling, on)} for task, on in tasks.items()}


def draw(results: dict[str, dict[str, Array]]) -> None:
    figure, panels = style.panels(2)
    for axes, (task, networks) in zip(panels, results.items(), strict=True):
        for (name, errors), colour in zip(networks.items(), (style.ORANGE, style.BLUE), strict=True):
            style.band(axes, ACTIONS, errors, colour, name, marker="o", markersize=3)
            print(f"{task}, {name}:", *map(style.spread, errors.T), sep="  ")
        axes.set(title=task, xlabel="actions", xscale="log", yscale="log", ylim=(0.06, 1.2))
        axes.set_xticks(ACTIONS, map(str, ACTIONS))
        axes.set_yticks([0.1, 0.2, 0.5, 1], ["0.1", "0.2", "0.5", "1"])
        axes.minorticks_off()
    panels[0].set_ylabel("mean distance to Q* over the run")
    panels[0].legend(loc="upper left")
    style.save(figure, "redundant_actions")


if __name__ == "__main__":
    draw(measure())
