"""The effects that docs/experiments.md shows, on the first of its seeds and a shorter run."""

import numpy as np
import pytest
from pytest import approx

from algos import double_dqn, dqn, dueling, q_learning
from docs.experiments import (
    blind_cliffwalk,
    distributions,
    maximisation_bias,
    redundant_actions,
    tabular_step,
    target_period,
    two_fixes,
)


@pytest.mark.parametrize(("table_rate", "same"), [(0.2, True), (0.1, False)])
def test_an_sgd_step_is_the_tabular_update_with_twice_the_step_size(table_rate, same):
    table, weights = tabular_step.run(table_rate, sgd_rate=0.1, updates=400, seed=0)
    assert table.max() > 0.1
    assert np.allclose(table, weights, rtol=0, atol=1e-15) == same


def test_replay_prevents_collapses_and_the_target_network_holds_values_back():
    both, no_replay = (two_fixes.run(name, 16_000, range(2)) for name in ("both fixes", "no replay"))
    worst = [runs["eval/episodic_return"][:, 1:].min(axis=1).mean() for runs in (both, no_replay)]
    assert worst[0] > 2 * worst[1]
    no_target = two_fixes.run("no target network", 12_000, range(1))
    assert both["eval/start_value"].max() < 100 < no_target["eval/start_value"].max()  # 1 / (1 − γ) is the ceiling


def test_a_long_target_period_is_value_iteration_and_a_short_one_is_faster():
    slow, ideal = target_period.run(200, updates=600, seed=0)
    fast, fast_ideal = target_period.run(1, updates=200, seed=0)
    assert slow[::200] == approx(ideal, rel=0.02)
    assert fast[3] > 2 * fast_ideal[3]
    assert fast[200] < slow[200] / 10


@pytest.mark.parametrize(("tables", "percent", "peak"), [(1, [50, 82, 47, 12.5], 94), (2, [50, 14, 9, 7], 51)])
def test_example_6_7(tables, percent, peak):
    left = 100 * maximisation_bias.example_6_7(tables, runs=10_000)
    assert left[[0, 49, 99, 299]] == approx(percent, abs=1)  # half a point of rounding, and half a point of sampling
    assert left.max() == approx(peak, abs=1)


def test_double_dqn_overestimates_less_but_still_does():
    plain, double = (
        maximisation_bias.run(script, "Casino-v0", range(2), total_timesteps=6000) for script in (dqn, double_dqn)
    )
    assert plain["eval/start_value"].mean() > double["eval/start_value"].mean() > 0
    assert double["eval/discounted_return"].mean() == approx(-0.956, abs=0.45)  # three standard errors


def test_dueling_helps_among_many_redundant_actions_but_not_among_two():
    def gain(n_actions, seeds, updates):
        single, dual = (
            sum(redundant_actions.run(script, n_actions, False, seed, updates) for seed in range(seeds))
            for script in (double_dqn, dueling)
        )
        return single / dual

    assert gain(320, seeds=2, updates=600) > 1.25 > gain(2, seeds=2, updates=300)


def test_the_blind_cliffwalk_is_the_papers():
    n, model = 5, [[[], []] for _ in range(5)]
    transitions = list(blind_cliffwalk.memory(n))
    assert len(transitions) == 2 ** (n + 1) - 2
    assert sum(reward for _, _, reward, _, _ in transitions) == 1
    for state, action, reward, next_state, discount in transitions:
        model[state][action] = [(1, next_state, reward, discount == 0)]
    assert blind_cliffwalk.exact_values(n) == approx(q_learning.exact_values(model, 1 - 1 / n))


def test_priorities_save_more_updates_the_rarer_the_reward():
    def updates(sampler, n, linear=False):
        return np.median([blind_cliffwalk.run(sampler, n, linear, seed) for seed in range(3)])

    uniform, prioritized, oracle = (updates(sampler, 8) for sampler in ("uniform", "prioritized", "oracle"))
    assert uniform > 3 * prioritized > 6 * oracle
    assert uniform / prioritized > updates("uniform", 3) / updates("prioritized", 3)
    assert updates("uniform", 8, linear=True) > 2 * updates("prioritized", 8, linear=True)


def test_c51_and_qrdqn_learn_the_distribution_which_the_huber_loss_distorts():
    returns = distributions.true_returns([1, 1, 1])
    truth, errors = distributions.cdf(returns), {}
    for agent in ("C51", "QR-DQN, κ = 0", "QR-DQN, κ = 1"):
        policy, predicted = distributions.run(agent, 8000, seed=0)
        assert policy == [1, 1, 1]  # risky has the better mean
        errors[agent] = distributions.wasserstein(predicted, truth)
    only_the_mean = distributions.wasserstein(distributions.cdf(returns.mean(keepdims=True)), truth)
    assert max(errors["C51"], errors["QR-DQN, κ = 0"]) < only_the_mean / 5 < errors["QR-DQN, κ = 1"]


def test_the_cvar_policy_plays_safe():
    assert distributions.run("CVaR", 4000, seed=0)[0] == [0, 0, 0]


def test_the_operator_contracts_wasserstein_but_not_kl():
    wasserstein, kl = distributions.contraction(seed=0)
    assert wasserstein == approx(distributions.GAMMA ** np.arange(len(kl)), rel=1e-3)
    assert kl == approx(1, rel=1e-3)
