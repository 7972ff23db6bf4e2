"""Prioritized against uniform replay on the Blind Cliffwalk (Schaul et al. 2016), with per.py's sampler."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from algos import per, q_learning
from docs.experiments import style
from docs.experiments.common import Array

LENGTHS, SEEDS, STEP_SIZE, LIMIT = (2, 4, 6, 8, 10), range(10), 0.25, 1_000_000
Transition = tuple[int, int, float, int, float]  # state, action, reward, next state, discount


def memory(n: int) -> Iterator[Transition]:
    """Every sequence of n actions, played until it ends. The right action alternates, and a wrong one ends it."""
    for actions in itertools.product((0, 1), repeat=n):
        for state, action in enumerate(actions):
            right, last = action == state % 2, state == n - 1
            yield state, action, float(right and last), (state + 1) % n, (1 - 1 / n) * (right and not last)
            if not right:
                break


def exact_values(n: int) -> Array:
    states, q = np.arange(n), np.zeros((n, 2))
    q[states, states % 2] = (1 - 1 / n) ** (n - 1 - states)
    return q


def make_priorities(size: int) -> per.Priorities:
    """per.py's sampler, for this many transitions that are all new."""
    priorities = per.Priorities(per.Args(alpha=0.6), ages=torch.ones(size))
    priorities.put(torch.arange(size), priorities.largest)
    return priorities


def learn(q: Array, transition: Transition, linear: bool, rng: np.random.Generator) -> tuple[Array, float]:
    """The values after one update, and its TD error."""
    new = q.copy()
    q_learning.update(new[None], transition, STEP_SIZE, rng)
    change = new[transition[:2]] - q[transition[:2]]
    return new + linear * change, change / STEP_SIZE  # the constant feature's weight moves every value


@torch.inference_mode()
def run(sampler: str, n: int, linear: bool, seed: int) -> int:
    """Updates until the mean squared error to Q* is below 0.001."""
    torch.manual_seed(seed)
    rng, exact, transitions = np.random.default_rng(seed), exact_values(n), list(memory(n))
    rng.shuffle(transitions)
    priorities, distinct = make_priorities(len(transitions)), sorted(set(transitions))
    q: Any = rng.normal(0, 0.1, (n, 2)) + linear * rng.normal(0, 0.1)
    for update in range(LIMIT):
        if np.mean((q - exact) ** 2) < 1e-3:
            return update
        if sampler == "uniform":
            q, _ = learn(q, transitions[rng.integers(len(transitions))], linear, rng)
        elif sampler == "prioritized":  # alone in its batch, a transition's importance weight is 1
            slot, _ = priorities.draw(1)
            q, error = learn(q, transitions[slot], linear, rng)
            priorities.update(slot, torch.tensor([abs(error)]))
        else:  # the oracle tries every transition, and keeps the update that helps most
            q = min((learn(q, each, linear, rng)[0] for each in distinct), key=lambda q: np.sum((q - exact) ** 2))
    raise RuntimeError(f"{sampler} replay has not converged after {LIMIT} updates")


def measure() -> dict[str, dict[str, Array]]:
    """Each sampler's updates as (seeds, lengths). With a shared weight the greedy oracle can get stuck for good."""

    def grid(sampler: str, linear: bool) -> Array:
        return np.array([[run(sampler, n, linear, seed) for n in LENGTHS] for seed in SEEDS])

    return {
        "Table": {sampler: grid(sampler, False) for sampler in ("uniform", "prioritized", "oracle")},
        "Linear: one-hot and a constant": {sampler: grid(sampler, True) for sampler in ("uniform", "prioritized")},
    }


def draw(results: dict[str, dict[str, Array]]) -> None:
    figure, panels = style.panels(2)
    sizes = [len(list(memory(n))) for n in LENGTHS]
    for axes, (title, samplers) in zip(panels, results.items(), strict=True):
        for (name, updates), colour in zip(samplers.items(), (style.ORANGE, style.BLUE, style.GREEN), strict=False):
            style.band(axes, sizes, updates, colour, name, marker="o", markersize=3)
            print(f"{title}, {name}: medians {np.median(updates, 0)}, longest chain {style.spread(updates[:, -1])}")
        axes.set(title=title, xlabel="transitions in the memory", xscale="log", yscale="log", ylim=(10, 3e5))
    panels[0].set_ylabel("updates to learn Q*")
    panels[0].legend()
    style.save(figure, "blind_cliffwalk")


if __name__ == "__main__":
    draw(measure())
