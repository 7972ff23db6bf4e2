"""Time to a solved task: dqn.py with no flags, beside Stable-Baselines3's DQN with the tuned settings of its zoo.

    pip install -e ".[peers]"
    python -m tests.benchmarks.solve --seeds 1 2 3

Each run has a process of its own, and is timed from the launch, imports included, to the end of training. Its network
then plays ten greedy episodes. The zoo's settings are those of rl-baselines3-zoo's hyperparams/dqn.yml.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout

import tyro

ZOO_NAMES = ["learning_rate", "batch_size", "buffer_size", "gamma", "target_update_interval", "train_freq"]
ZOO_NAMES += ["gradient_steps", "exploration_fraction", "exploration_final_eps"]
ZOO = {  # the run's steps, and the settings
    "CartPole-v1": (50_000, [2.3e-3, 64, 100_000, 0.99, 10, 256, 128, 0.16, 0.04]),
    "MountainCar-v0": (120_000, [4e-3, 128, 10_000, 0.98, 600, 16, 8, 0.2, 0.07]),
}


def train_ours(env_id, seed):
    from algos import dqn

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        return dqn.train(dqn.Args(env_id=env_id, seed=seed, run_dir=folder)).act


def train_zoo(env_id, seed):
    import stable_baselines3 as sb3
    import torch

    torch.set_num_threads(1)  # the peer is faster so, as we are
    steps, values = ZOO[env_id]
    settings = dict(zip(ZOO_NAMES, values, strict=True)) | {"learning_starts": 1_000, "seed": seed, "device": "cpu"}
    model = sb3.DQN("MlpPolicy", env_id, policy_kwargs={"net_arch": [256, 256]}, **settings).learn(steps)
    return lambda observation: int(model.predict(observation, deterministic=True)[0])


def contest(train, env_id, seed):
    import gymnasium as gym

    act, finished = train(env_id, seed), time.time()
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id))
    for episode in range(10):
        observation, ends = env.reset(seed=episode)[0], ()
        while not any(ends):
            observation, _, *ends, _ = env.step(act(observation))
    return finished, sum(env.return_queue) / 10


def main(seeds: tuple[int, ...] = (1, 2, 3), env_ids: tuple[str, ...] = tuple(ZOO)):
    print("| Task | Seed | Program | Seconds | Score |", "|---" * 5 + "|", sep="\n")
    for env_id in env_ids:
        for seed in seeds:
            for name, train in [("dqn.py", train_ours), ("SB3's zoo", train_zoo)]:
                launched = time.time()
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    finished, score = process.submit(contest, train, env_id, seed).result()
                print(f"| {env_id} | {seed} | {name} | {finished - launched:.1f} | {score:.1f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
