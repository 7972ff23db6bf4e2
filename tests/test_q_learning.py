"""Tabular Q-learning: the update by hand, exact values, learning, and the command line."""

import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from pytest import approx

from algos import q_learning


class Constant(gym.Env):
    """One observation. The last action pays 1 and the other 0, and every step ends as it is told to."""

    def __init__(self, space, observation, terminated=True, truncated=False, actions=None):
        self.observation_space, self.action_space = space, actions or Discrete(2, start=5)
        self.observation, self.ending = observation, (terminated, truncated)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation, {}

    def step(self, action):
        assert action in self.action_space
        return self.observation, float(action == 6), *self.ending, {}


@pytest.fixture
def train(monkeypatch, tmp_path):
    def call(env_id, **flags):
        monkeypatch.chdir(tmp_path)
        if isinstance(env_id, gym.Env):
            spec = gym.envs.registration.EnvSpec("Mine-v0", lambda env=env_id: env, disable_env_checker=True)
            monkeypatch.setitem(gym.registry, env_id := spec.id, spec)
        defaults = {"total_timesteps": 300, "learning_rate": 1, "eval_episodes": 1}
        return q_learning.train(q_learning.Args(env_id=env_id, **defaults | flags))

    return call


def summary(output):
    return {name: float(value) for name, value in map(str.split, output.split("Why")[0].split("Saved")[0].splitlines())}


def test_the_update_by_hand():
    q = np.array([[2.0, 0], [4, 10]])
    q_learning.learn(q, 0, 0, 1, 1, 0.5, 0.25)
    assert q.tolist() == [[3, 0], [4, 10]]  # a quarter of the way from 2 to 1 + 0.5 · 10


def test_the_experiments_update_on_one_table_is_the_textbooks():
    rng, plain, tables = np.random.default_rng(0), np.zeros((4, 3)), np.zeros((1, 4, 3))
    for _ in range(300):
        transition = rng.integers(4), rng.integers(3), rng.normal(), rng.integers(4), rng.choice([0, 0.9])
        q_learning.learn(plain, *transition, 0.3)
        q_learning.update(tables, transition, 0.3, rng)
    assert plain.all() and np.array_equal(plain, tables[0])


def test_double_updates_one_table_whose_choice_the_other_values():
    rng, results = np.random.default_rng(0), []
    for _ in range(200):
        q = np.array([[[0.0, 0], [1, 2]], [[0, 0], [5, 3]]])
        q_learning.update(q, (0, 0, 0, 1, 0.5), 1, rng)
        results.append(tuple(q[:, 0, 0]))
    assert set(results) == {(1.5, 0), (0, 0.5)}
    assert results.count((1.5, 0)) == approx(100, abs=21)


@pytest.mark.parametrize(("epsilon", "shares"), [(0, [0.5, 0, 0.5, 0]), (0.4, [0.4, 0.1, 0.4, 0.1])])
def test_ties_and_exploration_are_uniform(epsilon, shares):
    actions = q_learning.epsilon_greedy(np.tile([1.0, 0, 1, -3], (20_000, 1)), epsilon, np.random.default_rng(0))
    assert np.bincount(actions, minlength=4) / 20_000 == approx(shares, abs=0.011)


def test_exact_values():
    coin = [[[(0.5, 0, 1, False), (0.5, 0, 1, True)], [(1, 0, 0, False)]]]
    assert q_learning.exact_values(coin, 0.5)[0] == approx([4 / 3, 2 / 3])
    cliff = gym.make("CliffWalking-v1").unwrapped.P
    assert q_learning.exact_values(cliff, 1)[36].max() == -13  # the shortest path
    assert q_learning.exact_values([[[(1, 0, 1, False)]]], 1) is None


@pytest.mark.parametrize("double", [False, True])
def test_learns_the_optimum_from_random_actions(train, capsys, double):
    steps = 30_000 * (1 + double)  # as many updates per table
    q = train("FrozenLake-v1", total_timesteps=steps, end_e=1, gamma=0.9, learning_rate=0.1, double=double)
    exact = q_learning.exact_values(gym.make("FrozenLake-v1").unwrapped.P, 0.9)
    alive = exact.any(1)
    error = np.sqrt(np.mean((q - exact)[alive] ** 2))
    assert summary(capsys.readouterr().out)["losses/q_error"] == approx(error, abs=5e-4)
    assert error < 0.5 * np.sqrt(np.mean(exact[alive] ** 2))


def test_finds_the_exact_values_along_the_cliff(train, capsys):
    train("CliffWalking-v1", total_timesteps=15_000, start_e=0.5, end_e=0.5)
    result = summary(capsys.readouterr().out)
    assert (result["eval/episodic_return"], result["losses/q_error"]) == (-13, 0)
    assert result["eval/start_value"] == result["eval/exact_start_value"] == result["eval/discounted_return"]


@pytest.mark.parametrize(("terminated", "truncated", "value"), [(True, False, 1), (False, True, 2), (True, True, 1)])
def test_only_termination_cuts_the_bootstrap(train, terminated, truncated, value):
    assert train(Constant(Discrete(1), 0, terminated, truncated), gamma=0.5).max() == approx(value)


@pytest.mark.parametrize(
    ("space", "observation", "row"),
    [
        (Discrete(3, start=-1), 1, 2),
        (Tuple([Discrete(2), Discrete(3, start=1)]), (1, 2), 4),
        (MultiDiscrete([2, 3], start=[0, 1]), np.array([1, 2]), 4),
    ],
)
def test_other_discrete_spaces(train, space, observation, row):
    assert np.argwhere(train(Constant(space, observation))).tolist() == [[row, 1]]


def test_an_endless_episode_is_cut(train, capsys):
    train(Constant(Discrete(1), 0, terminated=False))
    assert summary(capsys.readouterr().out)["eval/episodic_return"] == 1000


def test_a_seed_repeats_and_runs_do_not_collide(train, tmp_path):
    first, again, other = (train("Taxi-v4", seed=seed, eval_episodes=0, exploration_steps=0) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert len(list(tmp_path.glob("runs/*/q.npy"))) == 3


@pytest.mark.parametrize("eval_episodes", [0, 1])
def test_the_two_returns_are_explained_if_there_are_two(train, capsys, eval_episodes):
    train("FrozenLake-v1", eval_episodes=eval_episodes)
    assert capsys.readouterr().out.count("Why the returns can differ") == eval_episodes


@pytest.mark.parametrize(
    ("env_id", "options"),
    [("CliffWalking-v1", {}), ("FrozenLake-v1", {"desc": ["SFFH", "FFFF", "FFFG"], "is_slippery": False})],
)
def test_arrows_point_where_the_actions_lead(monkeypatch, env_id, options):
    monkeypatch.setattr(q_learning.Figure, "savefig", lambda figure, _: texts.extend(figure.axes[0].texts))
    env = gym.make(env_id, **options).unwrapped
    width = getattr(env, "ncol", 12)
    state, moves = width + 1, {-1: "←", 1: "→", -width: "↑", width: "↓"}
    for action in range(4):
        q, texts = np.zeros((len(env.P), 4)), []
        q[state, action] = 0.25
        q_learning.draw_grid(env, q, q.any(1), None)
        assert texts[state].get_text() == moves[env.P[state][action][0][1] - state] + "\n0.25"
        assert texts[state].get_position() == (1, 1)
        assert (texts[1].get_text(), texts[-1].get_text()) == ("", "goal")  # never visited, so nothing is claimed


def test_a_run_on_a_grid_draws_it(train, tmp_path):
    train("FrozenLake8x8-v1", double=True)
    assert sorted(path.name for path in tmp_path.glob("runs/*/*")) == ["grid.png", "plot.png", "q.npy"]


def test_a_module_in_the_working_folder_is_found(tmp_path):
    (tmp_path / "corridor.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Corridor-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv', kwargs={'desc': ['SFG']})"
    )
    command = [sys.executable, q_learning.__file__, "--env-id", "corridor:Corridor-v0", "--total-timesteps", "1e3"]
    assert summary(subprocess.check_output(command, cwd=tmp_path, text=True))["eval/episodic_return"] == 1


def test_tracking(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    train("FrozenLake-v1", track=True, wandb_project_name="tables")
    assert wandb.init.call_args.kwargs["project"] == "tables"
    (row,) = wandb.init().log.call_args.args
    assert row["global_step"] == 300 and {"losses/q_error", "eval/episodic_return"} < row.keys()
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit, match="install wandb"):
        train("FrozenLake-v1", track=True)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Nothing-v0", "cannot make --env-id Nothing-v0 .*module:Name-v0"),
        ("no_such_module:Mine-v0", "cannot make --env-id"),
        ("a:b:c", "cannot make --env-id"),
        ("CartPole-v1", "discrete observations and actions"),
        (Constant(Discrete(1), 0, actions=Box(-1, 1)), "discrete observations and actions"),
        (Constant(MultiDiscrete([1000] * 8), None), "too many states"),
    ],
)
def test_unfit_environments_are_refused(train, tmp_path, env, message):
    with pytest.raises(q_learning.Refusal, match=message):
        train(env)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("flags", ["--total-timesteps 0", "--total-timesteps 1.5", "--gamma nan", "--end-e 2"])
def test_bad_values_are_refused_in_one_line(flags):
    with pytest.raises(q_learning.Refusal, match=f"^{flags.split()[0]}: [^\\n]+$"):
        q_learning.parse_args(flags.split())


def test_flags_as_the_deep_scripts_read_them():
    args = q_learning.parse_args(["--seed", "1e5", "--track=True", "--run-dir=True"])
    assert (args.seed, args.track, args.run_dir.name) == (100_000, True, "True")
    assert q_learning.parse_args(["--seed", str(2**63 + 1), "--track=False"]).seed == 2**63 + 1
    assert [q_learning.parse_args([f"--track={word}"]).track for word in ("true", "false")] == [True, False]
    with pytest.raises(q_learning.Refusal, match="--gama"):
        q_learning.Args(gama=0.9)


def test_help_opens_with_the_algorithm_on_a_windows_console():
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([sys.executable, q_learning.__file__, "--help"], env=env, encoding="cp1252")
    assert output.split("\n\n")[1].startswith("Tabular Q-learning")


def test_a_lone_copy_runs_and_never_overwrites(tmp_path):
    script = shutil.copy(q_learning.__file__, tmp_path)
    command = [sys.executable, script, "--env-id", "Blackjack-v1", "--total-timesteps", "1e3", "--run-dir", "out"]
    first, second = (subprocess.run(command, cwd=tmp_path, capture_output=True, text=True) for _ in range(2))
    assert summary(first.stdout)["global_step"] == 1000
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["plot.png", "q.npy"]
    assert (second.returncode, second.stderr) == (
        1,
        "cannot start in out (choose another --run-dir): it is not empty\n",
    )
