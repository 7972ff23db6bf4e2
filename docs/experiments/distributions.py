"""What c51.py and qrdqn.py learn about a gamble, how a risk-averse policy plays it, and what the operator contracts."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from algos import c51, qrdqn
from docs.experiments import style
from docs.experiments.common import SEEDS, Array, train

ROUNDS, GAMMA, CVAR, SWEEPS = 3, 0.8, 0.25, 12
PAYOFFS = ([0.5], [-3, 2, 2, 2, 2])  # each action's equally likely rewards: safe, and risky with twice the mean
GRID = np.linspace(-8, 6, 1401)
AGENTS: dict[str, tuple[Any, dict[str, float]]] = {
    "C51": (c51, {"n_atoms": 51, "v_min": -8, "v_max": 6}),
    "QR-DQN, κ = 0": (qrdqn, {"n_quantiles": 32, "kappa": 0, "cvar_alpha": 1}),
    "QR-DQN, κ = 1": (qrdqn, {"n_quantiles": 32, "kappa": 1, "cvar_alpha": 1}),
    "CVaR": (qrdqn, {"n_quantiles": 32, "kappa": 0, "cvar_alpha": CVAR}),
}


class Gamble(gym.Env[int, int]):
    """Three rounds of safe or risky. The observation is the round."""

    def __init__(self) -> None:
        self.observation_space: Any = gym.spaces.Discrete(ROUNDS + 1)
        self.action_space: Any = gym.spaces.Discrete(len(PAYOFFS))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.round = 0
        return self.round, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.round += 1
        return self.round, self.np_random.choice(PAYOFFS[action]), self.round == ROUNDS, False, {}


gym.register("Gamble-v0", lambda **_: Gamble())


def true_returns(policy: list[int]) -> Array:
    """All the equally likely returns of taking these actions."""
    episodes = itertools.product(*(PAYOFFS[action] for action in policy))
    return np.array([np.dot(rewards, GAMMA ** np.arange(ROUNDS)) for rewards in episodes])


def cdf(returns: Array, probabilities: Array | None = None) -> Array:
    return np.average(returns[:, None] <= GRID, axis=0, weights=probabilities)


def wasserstein(cdfs: Array, other: Array, grid: Array = GRID) -> Any:
    """The area between distribution functions."""
    return np.abs(cdfs - other).sum(axis=-1) * (grid[1] - grid[0])


def run(agent: str, steps: int, seed: int) -> tuple[list[int], Array]:
    """The action that the agent takes in each round, and the distribution function it predicts at the start."""
    script, flags = AGENTS[agent]
    learning = {"gamma": GAMMA, "anneal_lr": True, "learning_rate": 5e-3, "end_e": 1, "target_network_frequency": 200}
    network, _ = train(script, env_id="Gamble-v0", total_timesteps=steps, seed=seed, **learning, **flags)
    rounds = torch.eye(ROUNDS + 1)[:ROUNDS]
    policy = network.greedy(rounds)[1].tolist()
    output = network(rounds)[0, policy[0]].detach()
    return policy, cdf(network.atoms.numpy(), output.softmax(0).numpy()) if script is c51 else cdf(output.numpy())


def contraction(seed: int) -> Array:
    """Apply Z → 1 + γZ to two random distributions. Gives Wasserstein and KL, (2, sweeps), as shares of their start.

    The atoms are so close together that the projection blurs next to nothing.
    """
    rng, atoms = np.random.default_rng(seed), torch.linspace(-10, 10, 20_001, dtype=torch.float64)
    means, widths = torch.tensor(rng.uniform(-4, 4, (2, 1))), torch.tensor(rng.uniform(1, 2, (2, 1)))
    probs, distances = (-(((atoms - means) / widths) ** 2) / 2).softmax(dim=1), []
    for _ in range(SWEEPS + 1):
        p, q = probs.numpy()
        kl = np.sum(p[p > 0] * np.log(p[p > 0] / q[p > 0]))
        distances.append([wasserstein(p.cumsum(), q.cumsum(), atoms.numpy()), kl])
        probs, _ = c51.project(probs, (1 + GAMMA * atoms).expand_as(probs), atoms)
    return np.transpose(np.divide(distances, distances[0]))


def measure() -> dict[str, list[tuple[list[int], Array]]]:
    return {agent: [run(agent, 12_000, seed) for seed in SEEDS] for agent in AGENTS}


def draw(results: dict[str, list[tuple[list[int], Array]]]) -> None:
    figure, (categorical, quantile, risk, operator) = style.panels(2, rows=2)
    truth = cdf(true_returns([1] * ROUNDS))
    learners = [(categorical, "C51", style.BLUE), (quantile, "QR-DQN, κ = 0", style.BLUE)]
    for axes, name, colour in [*learners, (quantile, "QR-DQN, κ = 1", style.ORANGE)]:
        learned = np.array([predicted for _, predicted in results[name]])
        style.band(axes, GRID, learned, colour, name)
        print(f"{name}: Wasserstein distance to the truth {style.spread(wasserstein(learned, truth))}")
    print(f"Predicting only the mean: {wasserstein(cdf(true_returns([1] * ROUNDS).mean(keepdims=True)), truth):.3g}")
    for axes, title in ((categorical, "C51 learns probabilities"), (quantile, "QR-DQN learns locations")):
        axes.plot(GRID, truth, label="true", **style.EXACT)
        axes.set(title=title, xlabel="predicted return", ylabel="cumulative probability")

    policies = {"QR-DQN, κ = 0": "best mean", "CVaR": f"best CVaR at {CVAR}"}
    for (name, label), colour in zip(policies.items(), (style.BLUE, style.GREEN), strict=True):
        earned = [true_returns(policy) for policy, _ in results[name]]
        style.band(risk, GRID, [cdf(returns) for returns in earned], colour, label)
        tails = [qrdqn.cvar(torch.tensor(returns), CVAR).item() for returns in earned]
        print(f"{label}: mean {style.spread([returns.mean() for returns in earned])}, CVaR {style.spread(tails)}")
    risk.set(title="What two QR-DQN policies earn", xlabel="realised return", ylabel="cumulative probability")

    distances = np.array([contraction(seed) for seed in SEEDS])
    for index, (name, colour) in enumerate({"Wasserstein": style.BLUE, "KL": style.ORANGE}.items()):
        style.band(operator, range(SWEEPS + 1), distances[:, index], colour, name, linewidth=2.5)
        print(f"{name} after {SWEEPS} sweeps: {style.spread(distances[:, index, -1])} of its start")
    operator.plot(GAMMA ** np.arange(SWEEPS + 1), label="γ per sweep", **style.EXACT)
    operator.set(title="The operator contracts one distance", xlabel="sweeps", ylabel="share of the first distance")
    for axes in figure.axes:
        axes.legend()
    style.save(figure, "distributions")


if __name__ == "__main__":
    draw(measure())
