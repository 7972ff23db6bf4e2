from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import column, edited, quick, rows, train, watching, weights
from tiny_envs import Chain, Scripted, register

from algos import c51, dqn, iqn, pqn, qrdqn, rainbow

ALL_OFF = {"distributional": False, "double": False, "dueling": False, "prioritized": False, "noisy": False}
ALL_OFF |= {"n_step": 1}

# Random play in a tiny environment, for long enough to fit its values.
FIT = {"total_timesteps": 4500, "num_envs": 8, "batch_size": 64, "buffer_size": 9000, "learning_rate": 0.02}
FIT |= {"end_e": 1, "max_hold": 1, "train_frequency": 8, "target_network_frequency": 100, "log_frequency": 1000}


def action_values(network):
    outputs = network(torch.eye(2))
    if outputs.dim() == 2:
        return outputs
    return network.expectation(outputs) if hasattr(network, "expectation") else outputs.mean(dim=-1)


@pytest.mark.parametrize(("terminates", "expected"), [(True, [0.5, 1.5, 0, 1]), (False, [1, 2, 1, 2])])
def test_learns_known_values(algo, terminates, expected, tmp_path):
    """Both episodes last two steps; only the one cut by a time limit bootstraps past its end."""
    settings = {rainbow: {"n_step": 1, "noisy": False}, pqn: {"q_lambda": 0}}.get(algo, {})  # as play is random
    network = train(algo, tmp_path, env_id=register(Chain, 2, terminates=terminates), gamma=0.5, **FIT, **settings)
    assert action_values(network).flatten().tolist() == pytest.approx(expected, abs=0.05)
    assert rows(tmp_path)[-1]["eval/start_value"] == pytest.approx(expected[1], abs=0.05)
    assert rows(tmp_path)[-1]["eval/discounted_return"] == 1.5


@pytest.mark.parametrize(("terminated", "expected"), [(True, 1.75), (False, 2)])
def test_whole_rainbow_learns_known_values(terminated, expected, tmp_path):
    class Timed(Scripted):  # shows the time, but the state at the limit is the first one again
        def step(self, action):
            obs, *rest = super().step(action)
            return obs % 10 % 3, *rest

        def reset(self, **options):
            return super().reset(**options)[0] % 10, {}

    env_id = register(Timed, terminated=terminated, truncated=True)
    train(rainbow, tmp_path, env_id=env_id, gamma=0.5, **FIT)
    assert rows(tmp_path)[-1]["eval/start_value"] == pytest.approx(expected, abs=0.05)


GAMBLE = FIT | {"env_id": "tiny_envs:SafeOrRisky-v0", "gamma": 0.5, "total_timesteps": 6000}


def test_c51_learns_the_distribution(tmp_path):
    network = train(c51, tmp_path, **GAMBLE, v_min=-2, v_max=4, n_atoms=7)
    before, choice = network(torch.eye(2)).softmax(dim=-1)
    assert choice[0].tolist() == pytest.approx([0, 0, 0, 1, 0, 0, 0], abs=0.04)
    assert choice[1].tolist() == pytest.approx([0.25, 0, 0, 0, 0, 0, 0.75], abs=0.04)
    assert before[0].tolist() == pytest.approx([0, 0.25, 0, 0, 0.75, 0, 0], abs=0.04)


@pytest.mark.parametrize(("alpha", "action", "bootstrapped"), [(1, 1, [-1, -1] + [2] * 6), (0.25, 0, [0.5] * 8)])
def test_qrdqn_learns_the_distribution_and_cvar_plays_safe(alpha, action, bootstrapped, tmp_path):
    network = train(qrdqn, tmp_path, **GAMBLE, n_quantiles=8, kappa=0, cvar_alpha=alpha)
    before, choice = network(torch.eye(2))
    assert choice[0].tolist() == pytest.approx([1] * 8, abs=0.1)
    assert choice[1].tolist() == pytest.approx([-2, -2] + [4] * 6, abs=0.1)
    assert before[0].tolist() == pytest.approx(bootstrapped, abs=0.1)
    assert network.greedy(torch.eye(2))[1][1] == action
    args = quick(qrdqn, **GAMBLE, eval_episodes=200)
    scores = [qrdqn.evaluate(qrdqn.load(tmp_path, cvar_alpha=level), args) for level in (0.25, 1)]
    assert scores[0]["eval/episodic_return"] == 1 and scores[1]["eval/episodic_return"] > 2


@pytest.mark.parametrize(("alpha", "action", "bootstrapped"), [(1, 1, [-1, -1, 2, 2, 2]), (0.2, 0, [0.5] * 5)])
def test_iqn_learns_the_distribution_at_any_level_and_cvar_plays_safe(alpha, action, bootstrapped, tmp_path):
    flags = {"hidden_size": 64, "learning_rate": 0.004, "total_timesteps": 9000}  # it has a whole function to fit
    network = train(iqn, tmp_path, **GAMBLE | flags, kappa=0, cvar_alpha=alpha)
    before, choice = network(torch.eye(2), torch.tensor([0.07, 0.16, 0.37, 0.6, 0.9]).expand(2, 5))
    assert choice[0].tolist() == pytest.approx([1] * 5, abs=0.2)
    assert choice[1].tolist() == pytest.approx([-2, -2, 4, 4, 4], abs=0.2)
    assert before[0].tolist() == pytest.approx(bootstrapped, abs=0.2)
    assert network.greedy(torch.eye(2))[1][1] == action
    assert iqn.load(tmp_path, n_quantiles=1000)(torch.eye(2)).shape == (2, 2, 1000)


@pytest.mark.parametrize("algo", [c51, rainbow])
def test_a_narrow_support_shows_in_the_log(algo, tmp_path):
    train(algo, tmp_path, v_min=-1, v_max=1)
    assert min(column(tmp_path, "losses/clipped_mass")) > 0.05


@pytest.mark.parametrize("huber", [False, True])
def test_rainbow_with_every_part_off_is_dqn(huber, tmp_path):
    plain = train(dqn, tmp_path / "dqn", huber=huber, weight_decay=0)
    assert torch.equal(weights(plain), weights(train(rainbow, tmp_path / "rainbow", huber=huber, **ALL_OFF)))


def test_updates_leave_the_target_alone_between_copies(replaying, tmp_path):
    seen = []
    with watching(
        replaying, lambda run: seen.append([weights(run.parts[name]).sum().item() for name in ("online", "target")])
    ):
        train(replaying, tmp_path)
    online, target = (len(set(sums)) for sums in zip(*seen, strict=True))
    assert (online, target) == (21, 5)  # 20 updates; 5 copies, of which the first comes before any update


@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_updates_and_copies_follow_the_steps(num_envs, tmp_path):
    copy = "target.load_state_dict(online.state_dict())"
    script = edited(dqn, (copy, "EVENTS.append('T')"), ("  update()", "  EVENTS.append('u')"))
    script.EVENTS = []
    train(script, tmp_path, num_envs=num_envs, total_timesteps=1100, train_frequency=10, target_network_frequency=501)
    assert "".join(script.EVENTS) == "T" + "u" * 51 + "T" + "u" * 50 + "T" + "u" * 5


def test_the_smallest_buffer_and_no_warm_up(replaying, tmp_path):
    train(replaying, tmp_path, env_id=register(Scripted, rewards=[1]), buffer_size=1, learning_starts=0, num_envs=1)
    assert column(tmp_path, "charts/updates")[-1] == 25


def test_epsilon_schedule(tmp_path):
    train(dqn, tmp_path, env_id=register(Scripted, rewards=[1] * 999), num_envs=1, end_e=0.2, log_frequency=1)
    epsilons = column(tmp_path, "charts/epsilon")
    assert [epsilons[step] for step in (0, 40, 90, 140, 199)] == pytest.approx([1, 1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize(("max_hold", "share"), [(1, 0.1), (100, 0.28)])
def test_random_actions_are_held(max_hold, share):
    """Up to 100 steps, a hold lasts 3.76 on average, so 0.376 / (0.376 + 0.9) of the actions are random."""
    envs = SimpleNamespace(rng=np.random.default_rng(0), n_actions=10**9, holds=np.zeros(200), actions=np.zeros(200))
    played = []
    for _ in range(500):
        envs.actions = dqn.explore(torch.zeros(200), envs, 0.1, max_hold)
        played.append(envs.actions)
    assert np.mean(np.array(played) > 0) == pytest.approx(share, abs=0.02)
    lengths = np.unique(played, return_counts=True)[1][1:]
    assert lengths.max() == max_hold and np.mean(lengths == 1) == pytest.approx(1 if max_hold == 1 else 0.61, abs=0.02)


def test_one_seed_gives_one_result(algo, tmp_path):
    runs = [(weights(train(algo, tmp_path / str(i), seed=seed)), column(tmp_path / str(i), "charts/episodic_length"))
            for i, seed in enumerate([0, 0, 1])]  # fmt: skip
    assert torch.equal(runs[0][0], runs[1][0]) and runs[0][1] == runs[1][1]
    assert not torch.equal(runs[0][0], runs[2][0]) and runs[0][1] != runs[2][1]


def test_evaluation_does_not_touch_training(algo, tmp_path):
    network = train(algo, tmp_path / "with", eval_frequency=50)
    assert torch.equal(weights(network), weights(train(algo, tmp_path / "without", eval_episodes=0)))
    assert len(rows(tmp_path / "with", "eval/episodic_return")) == 4
    assert not rows(tmp_path / "without", "eval/episodic_return")
    assert algo.evaluate(network, quick(algo)) == algo.evaluate(network, quick(algo))
    one, two = (algo.evaluate(network, quick(algo, eval_episodes=n))["eval/start_value"] for n in (1, 2))
    assert one != two  # so the episodes differ


# These flags have tests of their own.
ELSEWHERE = "run_dir resume evaluate track wandb_project_name wandb_entity capture_video checkpoint_seconds "
ELSEWHERE += "keep_checkpoint device cuda_graphs compile family small_encoder cvar_alpha env_kwargs per_pixel"
OTHER = {"env_id": "MountainCar-v0", "precision": "bfloat16", "max_episode_steps": 5, "max_grad_norm": 1e-4}
OTHER |= {"eval_frequency": 30, "eval_e": 1, "adam_eps": 0.1, "buffer_size": 8, "end_e": 1, "start_e": 0}
OTHER |= {"kappa": 0, "v_min": -1, "v_max": 1, "max_hold": 1, "num_steps": 5, "update_epochs": 2}
NEEDS = {"huber": {"distributional": False}}


def test_every_flag_changes_something(algo, tmp_path):
    """Each script answers for the flags that it adds to dqn.py's, or whose code its idea changes."""

    def outcome(name, **settings):
        network = train(algo, tmp_path / name, **{"total_timesteps": 120, "exploration_steps": 60} | settings)
        logged = [row | {"seconds": 0, "charts/SPS": 0} for row in rows(tmp_path / name)]
        return weights(network).sum().item(), logged

    base, defaults = outcome("base"), dict(quick(algo, total_timesteps=120, exploration_steps=60))
    shared = set() if algo is dqn else dqn.Args.model_fields.keys() - {"gamma", "huber", "batch_size", "normalize"}
    for name in sorted(defaults.keys() - shared - set(ELSEWHERE.split())):
        value, needs = defaults[name], NEEDS.get(name, {}) if algo is rainbow else {}
        other = OTHER[name] if name in OTHER else not value if isinstance(value, bool) else type(value)(value / 2)
        assert outcome(name, **needs, **{name: other}) != (outcome(name + "-base", **needs) if needs else base), name
