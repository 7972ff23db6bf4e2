"""Maximisation bias: Sutton and Barto's Example 6.7, then what dqn.py and double_dqn.py predict and earn."""

from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from algos import double_dqn, dqn, q_learning
from docs.experiments import style
from docs.experiments.common import SEEDS, Array, train_seeds

BETS, ROUNDS = 10, 10
FLAGS: dict[str, dict[str, Any]] = {
    "Casino-v0": {"total_timesteps": 16_000, "eval_frequency": 2000, "eval_episodes": 200},
    # Values grow by about 1 per target copy, so they need hundreds of copies to reach CartPole's returns.
    "CartPole-v1": {"total_timesteps": 40_000, "eval_frequency": 4000, "target_network_frequency": 80},
}


def example_6_7(tables: int, runs: int, episodes: int = 300) -> Array:
    """The share of runs that go left in each episode. All runs learn at once, each in its own two rows of the table.

    In A, right ends the episode with 0 and left leads to B. There every bet ends it with a reward from N(−0.1, 1).
    """
    rng, q = np.random.default_rng(0), np.zeros((tables, 2 * runs, BETS))
    a, b = np.arange(2 * runs).reshape(2, runs)
    shares = []
    for _ in range(episodes):
        actions = q_learning.epsilon_greedy(q[:, a, :2].sum(0), 0.1, rng)
        left = actions == 0
        q_learning.update(q, (a, actions, 0, b, left), 0.1, rng)  # the discount is 1 after left, and 0 after right
        bets = q_learning.epsilon_greedy(q[:, b[left]].sum(0), 0.1, rng)
        q_learning.update(q, (b[left], bets, rng.normal(-0.1, 1, len(bets)), b[left], 0), 0.1, rng)
        shares.append(left.mean())
    return np.array(shares)


class Casino(gym.Env[int, int]):
    """State B, ten rounds in a row. The observation is the round, and every policy loses 0.1 a round on average."""

    def __init__(self) -> None:
        self.observation_space: Any = gym.spaces.Discrete(ROUNDS + 1)
        self.action_space: Any = gym.spaces.Discrete(BETS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.round = 0
        return self.round, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.round += 1
        return self.round, self.np_random.normal(-0.1, 1), self.round == ROUNDS, False, {}


gym.register("Casino-v0", lambda **_: Casino())


def run(script: ModuleType, env_id: str, seeds: range, **flags: Any) -> dict[str, Array]:
    return train_seeds(script, seeds, env_id=env_id, huber=False, **FLAGS[env_id] | flags)


def measure() -> dict[str, dict[str, Any]]:
    book = {"Q-learning": example_6_7(1, 10_000), "Double Q-learning": example_6_7(2, 10_000)}
    scripts = {"DQN": dqn, "Double DQN": double_dqn}
    return {"book": book} | {env: {name: run(script, env, SEEDS) for name, script in scripts.items()} for env in FLAGS}


def draw(results: dict[str, dict[str, Any]]) -> None:
    figure, (book, *deep) = style.panels(3)
    colours = style.ORANGE, style.BLUE
    for (name, shares), colour in zip(results["book"].items(), colours, strict=True):
        book.plot(range(1, len(shares) + 1), 100 * shares, color=colour, label=name)
        print(f"{name}: % left at episodes 1, 50, 100, 300: {(100 * shares[[0, 49, 99, 299]]).round(1)},", end=" ")
        print(f"peak {shares.max():.1%} at episode {shares.argmax() + 1}")
    book.axhline(5, label="best possible", **style.EXACT)
    book.set(title="Example 6.7", xlabel="episodes", ylabel="% of runs that go left", ylim=(0, 100))
    book.legend()
    for axes, env_id in zip(deep, FLAGS, strict=True):
        for (name, runs), colour in zip(results[env_id].items(), colours, strict=True):
            predicted, earned = runs["eval/start_value"], runs["eval/discounted_return"]
            style.band(axes, runs["global_step"][0] / 1000, predicted, colour, f"{name} predicts")
            style.band(axes, runs["global_step"][0] / 1000, earned, colour, f"{name} earns", linestyle=":")
            print(f"{env_id}, {name}: predicts {style.spread(predicted.mean(1))}, earns {style.spread(earned.mean(1))}")
        axes.set(title=env_id[:-3], xlabel="thousand steps", ylabel="discounted return")
    deep[1].set_ylim(bottom=0)
    figure.legend(*deep[0].get_legend_handles_labels(), loc="outside lower right", ncols=4)
    style.save(figure, "maximisation_bias")


if __name__ == "__main__":
    draw(measure())
