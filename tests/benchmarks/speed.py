"""Time the scripts beside the fastest peers, at equal network, batch size and updates per step, with a greedy policy.

    pip install -e ".[peers,sbx]"
    python -m tests.benchmarks.speed --env-id ALE/Pong-v5
    python -m tests.benchmarks.speed --env-id ALE/Pong-v5 --device cuda -- --compile

Each contestant gets a process of its own, one after another. Flags after `--` go to our scripts. The peer is
Stable-Baselines3's DQN, or sb3-contrib's QR-DQN for qrdqn.py and iqn.py, and on flat observations also SBX's DQN. A
peer takes its settings from the script, and the best at its best number of environments counts. pqn.py has no peer.
"""

import importlib
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tyro

STEPS = {"flat": 24_000, "image": 16_000, "atari": 2_400}


@dataclass
class Options:
    env_id: str = "CartPole-v1"
    device: str = "cpu"
    algos: tuple[str, ...] = ("dqn", "double_dqn", "dueling", "per", "c51", "qrdqn", "iqn", "rainbow", "pqn")
    num_envs: tuple[int, ...] = (1, 0)  # ours; 0 is the script's default
    peer_envs: tuple[int, ...] = (1, 48)  # give none to leave the peer out
    subprocesses: bool = False  # the peer's environments in processes of their own, which pays with many cores
    repeats: int = 1  # rounds of all the contestants; each figure is the median
    fill: int = 1_024  # steps before learning starts; the size of the replay times a full one
    steps: int = 0  # steps after that, of which the first quarter is warm-up; 0 suits the family and device


def settings(name, options, flags, num_envs):
    script = importlib.import_module(f"algos.{name}")
    family = script.Args(env_id=options.env_id).family
    steps = options.steps or STEPS[family] * (10 if options.device != "cpu" and family == "atari" else 1)
    values = {"env_id": options.env_id, "device": options.device, "start_e": 0, "end_e": 0, "eval_episodes": 0}
    values |= {} if name == "pqn" else {"learning_starts": options.fill}
    values |= {"total_timesteps": options.fill + steps, "log_frequency": steps // 8}
    values |= {"num_envs": num_envs} if num_envs else {}
    return script, [f"--{key}={value}" for key, value in values.items()] + flags, options.fill + steps // 4


def workload(name, options, flags):
    script, argv, _ = settings(name, options, flags, 0)
    args = script.parse_args(argv)
    if name == "pqn":
        return ((),)
    peers = ("SB3 QR-DQN",) if name in ("qrdqn", "iqn") else ("SB3 DQN", "SBX DQN")[: 1 + (args.family == "flat")]
    return peers, args.hidden_size, args.batch_size, args.train_frequency, getattr(args, "n_quantiles", 0)


def run_ours(name, options, flags, num_envs):
    script, argv, warm = settings(name, options, flags, num_envs)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        args = script.parse_args([*argv, "--run-dir", folder])
        script.train(args)
        began = Path(folder, script.SCRIPT.name).stat().st_mtime  # written just before the first step
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    marks = [(row["seconds"], row["global_step"], row["charts/updates"]) for row in rows if "charts/updates" in row]
    return args.num_envs, began, [mark for mark in marks if mark[1] >= warm]


def run_peer(peer, name, options, flags, num_envs):
    import gymnasium as gym
    import sb3_contrib
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common import env_util, torch_layers, vec_env

    script, argv, warm = settings(name, options, flags, num_envs)
    args, policy = script.parse_args(argv), "MlpPolicy"
    if args.train_frequency % num_envs and num_envs % args.train_frequency:
        raise ValueError(f"SB3 cannot update once per {args.train_frequency} steps with {num_envs} environments")
    vector = vec_env.SubprocVecEnv if options.subprocesses else vec_env.DummyVecEnv
    network = {"n_quantiles": args.n_quantiles} if peer == "SB3 QR-DQN" else {}
    if args.family == "atari":
        emulator = {"frameskip": 1, "repeat_action_probability": 0.25}
        envs = env_util.make_atari_env(f"ale_py:{args.env_id}", num_envs, env_kwargs=emulator, vec_env_cls=vector)
        envs, policy = vec_env.VecFrameStack(envs, 4), "CnnPolicy"
    else:
        torch.set_num_threads(1)  # the peer is faster so, as we are
        spec = gym.spec(args.env_id.rpartition(":")[2])
        envs = vector([lambda: gym.make(spec)] * num_envs)
        network["net_arch"] = [args.hidden_size] * (2 if args.family == "flat" else 1)
    if args.family == "image":

        class Encoder(torch_layers.BaseFeaturesExtractor):
            def __init__(self, space):
                shape = (space.shape[2], *space.shape[:2])
                layers = script.make_encoder(args, shape)
                super().__init__(space, layers(torch.zeros(1, *shape)).shape[1])
                self.layers = layers

            def forward(self, obs):
                return self.layers(obs.permute(0, 3, 1, 2))

        network["features_extractor_class"] = Encoder

    algorithm = sb3_contrib.QRDQN if peer == "SB3 QR-DQN" else sb3.DQN
    if peer == "SBX DQN":
        algorithm = importlib.import_module("sbx").DQN
    model = algorithm(
        policy,
        envs,
        learning_rate=args.learning_rate,
        buffer_size=min(args.buffer_size, 100_000),  # its million Atari steps would take 56 GB
        learning_starts=args.learning_starts,
        batch_size=args.batch_size,
        train_freq=max(1, args.train_frequency // num_envs),
        gradient_steps=max(1, num_envs // args.train_frequency),
        target_update_interval=args.target_network_frequency,
        exploration_initial_eps=0,
        exploration_final_eps=0,
        policy_kwargs=network,
        device=options.device,
    )
    marks = []
    model.learn(args.total_timesteps, lambda *_: not marks.append((time.time(), model.num_timesteps, model._n_updates)))
    return num_envs, marks[0][0], [mark for mark in marks if mark[1] >= warm]


def measure(runner, *arguments):
    import torch

    result = runner(*arguments)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return *result, host / 1e9, torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_initialized() else 0


def contest(*arguments):
    """Environments, steps/s, updates/s, seconds to start, and peak GB on the host and on the GPU."""
    launched = time.time()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        num_envs, began, marks, host, gpu = process.submit(measure, *arguments).result()
    seconds, steps, updates = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    return num_envs, steps / seconds, updates / seconds, began - launched, host, gpu


def race(peers, names, options, flags):
    """Time scripts that share a workload, and their peers. The rounds alternate, so a slow spell slows them all."""
    entries = [(peer, partial(run_peer, peer), names[0], count) for peer in peers for count in options.peer_envs]
    entries += [(f"{name}.py", run_ours, name, count) for name in names for count in options.num_envs]
    rounds = [
        [contest(runner, name, options, flags, count) for _, runner, name, count in entries]
        for _ in range(options.repeats)
    ]
    medians = [list(map(statistics.median, zip(*results, strict=True))) for results in zip(*rounds, strict=True)]
    best = max((row[1] for row in medians[: len(peers) * len(options.peer_envs)]), default=0)
    for (label, *_), (num_envs, steps, updates, start, host, gpu) in zip(entries, medians, strict=True):
        ratio = f"{steps / best:.2f}" if best else ""
        speeds = f"{num_envs:.0f} | {steps:,.0f} | {updates:,.0f} | {ratio}"
        print(f"| {label} | {speeds} | {start:.1f} | {host:.2f} | {gpu:.2f} |", flush=True)


def main():
    split = [*sys.argv, "--"].index("--")
    options, flags = tyro.cli(Options, args=sys.argv[1:split], description=__doc__), sys.argv[split + 1 :]
    groups = {}
    for name in options.algos:
        groups.setdefault(workload(name, options, flags), []).append(name)
    print("| Program | Environments | Steps/s | Updates/s | x best peer | Start-up s | Peak GB | GPU GB |")
    print("|---" * 8 + "|")
    for (peers, *_), names in groups.items():
        race(peers, names, options, flags)


if __name__ == "__main__":
    main()
