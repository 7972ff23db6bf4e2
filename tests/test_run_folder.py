import gc
import importlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import weakref

import imageio_ffmpeg
import psutil
import pytest
import torch
from helpers import QUICK, ROOT, SCRIPTS, column, config, everything, quick, resume, rows, train, weights, words
from tiny_envs import Scripted, register

from algos import double_dqn, dqn

PROCESSES = multiprocessing.get_context("forkserver")  # real processes, without importing torch in each
PROCESSES.set_forkserver_preload(["torch._dynamo", "gymnasium", "ale_py", "tyro", "pytest", "imageio_ffmpeg"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


def test_a_finished_folder(algo, tmp_path):
    network = train(algo, tmp_path, total_timesteps=203)
    assert set(contents(tmp_path)) == {"config.json", "metrics.jsonl", "model.pt", algo.SCRIPT.name}
    assert contents(tmp_path)[algo.SCRIPT.name] == algo.SCRIPT.read_bytes()
    saved = config(tmp_path)
    assert saved.items() >= vars(quick(algo, total_timesteps=203, run_dir=str(tmp_path))).items()
    assert (saved["algorithm"], saved["format"], saved["finished"]) == (algo.SCRIPT.stem, 1, True)
    torch.testing.assert_close(torch.load(tmp_path / "model.pt", weights_only=True), dict(network.state_dict()))
    assert column(tmp_path, "seconds") == sorted(column(tmp_path, "seconds"))
    last = {key: value for row in rows(tmp_path) if row["global_step"] == 203 for key, value in row.items()}
    assert last.keys() >= {"charts/SPS", "charts/updates", "charts/epsilon", "eval/start_value"}
    assert rows(tmp_path, "losses/td_loss") == rows(tmp_path, "losses/q_values") != []
    evaluation = algo.evaluate_folder(algo.parse_args(["--evaluate", str(tmp_path)]))
    assert len(evaluation) == 3 and last.items() >= evaluation.items()


def test_runs_of_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "noon")
    for _ in range(2):
        dqn.train(quick(dqn, env_id="tiny_envs:Chain-v0"))
    assert len(list(tmp_path.glob("runs/tiny_envs_Chain-v0__dqn__1__noon-*/model.pt"))) == 2


def test_refusals_leave_the_folder_as_it_was(algo, tmp_path):
    train(algo, tmp_path, keep_checkpoint=True)
    before, other = contents(tmp_path), dqn if algo is not dqn else double_dqn
    attempts = {
        "already holds": lambda: train(algo, tmp_path),
        "--hidden-size cannot change": lambda: algo.parse_args(words(evaluate=tmp_path, hidden_size=5)),
        "--env-id cannot change": lambda: resume(algo, tmp_path, env_id="Acrobot-v1"),
        "--buffer-size cannot change": lambda: resume(algo, tmp_path, buffer_size=5),
        "--num-envs cannot change": lambda: resume(algo, tmp_path, num_envs=5),
        "--run-dir cannot change": lambda: resume(algo, tmp_path, run_dir="elsewhere"),
        "already at step 200": lambda: resume(algo, tmp_path),
        "higher --total-timesteps": lambda: resume(algo, tmp_path, total_timesteps=100),
        "use that script": lambda: resume(other, tmp_path),
        "come from parse_args": lambda: algo.Args(resume=str(tmp_path)),
        "cannot use the network": lambda: algo.evaluate_folder(
            algo.parse_args(words(evaluate=tmp_path, env_id="Acrobot-v1"))
        ),
    }
    for message, attempt in attempts.items():
        with pytest.raises((algo.Refusal, other.Refusal), match=message):
            attempt()
    assert contents(tmp_path) == before


def test_a_missing_or_damaged_checkpoint_loses_nothing(tmp_path):
    train(dqn, tmp_path)
    logged = rows(tmp_path)
    with pytest.raises(dqn.Refusal, match="--keep-checkpoint"):
        resume(dqn, tmp_path, total_timesteps=400)
    (tmp_path / "checkpoint.pt").write_text("damaged")
    with pytest.raises(dqn.Refusal, match="cannot read"):
        resume(dqn, tmp_path, total_timesteps=400)
    assert rows(tmp_path) == logged


def state(agent):
    replay = {name: value for name, value in vars(agent.replay).items() if name != "frames"}
    networks = weights(agent.online), weights(agent.target), agent.optimizer.state_dict()["state"]
    return networks, replay, everything(agent.replay), agent.steps, agent.learned, agent.updates


def test_resuming_restores_everything_and_carries_on(algo, tmp_path, monkeypatch):
    agents, store, load = [], algo.Agent.store, algo.Run.load

    def store_and_interrupt(agent, step):
        store(agent, step)
        agents.append(agent)
        if len(agents) == 40:
            signal.raise_signal(signal.SIGINT)

    def load_and_compare(run):
        result = load(run)
        torch.testing.assert_close(state(run.agent), state(agents[0]), atol=0, rtol=0)
        return result

    monkeypatch.setattr(algo.Agent, "store", store_and_interrupt)
    monkeypatch.setattr(algo.Run, "load", load_and_compare)
    with pytest.raises(SystemExit, match="130"):
        train(algo, tmp_path, env_id=register(Scripted, rewards=[1] * 7), buffer_size=400)
    assert not config(tmp_path)["finished"]
    resume(algo, tmp_path)
    assert agents[-1] is not agents[0] and agents[-1].optimizer.state_dict()["state"][0]["step"] == 20
    assert column(tmp_path, "charts/updates")[-1] == 20
    assert column(tmp_path, "charts/epsilon") == sorted(column(tmp_path, "charts/epsilon"), reverse=True)
    batch = everything(agents[-1].replay)
    assert ((batch.next_obs > batch.obs) & (batch.next_obs // 10 == batch.obs // 10)).all()  # none crosses the restart


def run_script(name, argv, fatal_save=None):
    """Runs in a process of its own, and kills it half way through writing one checkpoint, if asked to."""
    save, saves = torch.save, []

    def save_and_die(state, file):
        save(state, file)
        saves.append("replay" in state)
        if saves.count(True) == fatal_save:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save, sys.argv = save_and_die, [name, *argv]
    importlib.import_module(name).main()


def assert_whole(folder, total):
    assert column(folder, "global_step") == sorted(column(folder, "global_step"))
    logged = [row["global_step"] for row in rows(folder, "charts/updates")]
    assert len(logged) - len(set(logged)) <= 1 and logged[-1] == total
    assert column(folder, "charts/updates")[-1] == total // 8 - 5
    assert config(folder)["finished"] and not list(folder.glob("checkpoint*"))


def wait_for_an_update(folder, alive):
    while not (folder / "metrics.jsonl").exists() or b"td_loss" not in (folder / "metrics.jsonl").read_bytes():
        assert alive()
        time.sleep(0.01)


def test_sigterm_checkpoints(algo, tmp_path):
    argv = words(**QUICK | {"run_dir": tmp_path, "total_timesteps": 10**6})
    process = PROCESSES.Process(target=run_script, args=(algo.__name__, argv))
    process.start()
    try:
        wait_for_an_update(tmp_path, process.is_alive)
        with pytest.raises(algo.Refusal, match="another run"):
            resume(algo, tmp_path)
    finally:
        process.terminate()
        process.join()
    assert process.exitcode == 143
    before = rows(tmp_path)
    resume(algo, tmp_path, total_timesteps=before[-1]["global_step"] + 100)
    assert rows(tmp_path)[: len(before)] == before
    assert_whole(tmp_path, before[-1]["global_step"] + 100)


@pytest.mark.parametrize("fatal_save", [1, 30])
def test_sigkill_during_a_save(algo, fatal_save, tmp_path):
    argv = words(**QUICK, run_dir=tmp_path, checkpoint_seconds=0)
    process = PROCESSES.Process(target=run_script, args=(algo.__name__, argv, fatal_save))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    *kept, newer_than_checkpoint = rows(tmp_path, "charts/updates")
    resume(algo, tmp_path, checkpoint_seconds=300)
    assert rows(tmp_path, "charts/updates")[: len(kept)] == kept and newer_than_checkpoint not in rows(tmp_path)
    assert_whole(tmp_path, 200)


def test_a_broken_loss_stops_the_run_and_keeps_the_checkpoint(algo, tmp_path):
    env_id = register(Scripted, rewards=[1] * 30, later_reward=float("nan"))
    with pytest.raises(algo.Refusal, match="no longer finite"):
        train(algo, tmp_path, env_id=env_id, checkpoint_seconds=0)
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert saved["counters"][0] >= 58 and all(tensor.isfinite().all() for tensor in saved["online"].values())


def test_an_edited_script_is_kept_beside_the_first(tmp_path):
    train(dqn, tmp_path, keep_checkpoint=True)
    (tmp_path / "dqn.py").write_text("# as it once was")
    resume(dqn, tmp_path, total_timesteps=220)
    assert (tmp_path / "dqn.py").read_text() == "# as it once was"
    assert (tmp_path / "dqn_from_step_200.py").read_bytes() == dqn.SCRIPT.read_bytes()


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "MinAtar/Freeway-v1"])
def test_video_has_a_frame_per_step(env_id, tmp_path):
    train(dqn, tmp_path, env_id=env_id, total_timesteps=10, max_episode_steps=12, capture_video=True)
    frames = list(imageio_ffmpeg.read_frames(tmp_path / "videos/step-10.mp4"))[1:]
    assert len(frames) == 12 and frames[0] != frames[-1]


def wandb_records(folder):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(folder)]
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def test_wandb_gets_the_same_rows_and_the_video(algo, tmp_path):
    settings = {"track": True, "capture_video": True, "wandb_project_name": "mine", "wandb_entity": "us"}
    train(algo, tmp_path, max_episode_steps=5, **settings)
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    records = wandb_records(folder)
    (run,) = [record["run"] for record in records if record["type"] == "run"]
    assert (run["project"], run["entity"], run["run_id"]) == ("mine", "us", config(tmp_path)["wandb_id"])
    assert any(record.get("metric", {}).get("step_metric") == "global_step" for record in records)
    history = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert [{k: v for k, v in row.items() if k[0] != "_"} for row in history if "seconds" in row] == rows(tmp_path)
    assert history[-1]["eval/video._type"] == "video-file" and list(folder.glob("files/media/videos/eval/*.mp4"))


def test_a_resumed_run_keeps_its_wandb_id(tmp_path):
    train(dqn, tmp_path, track=True, keep_checkpoint=True)
    first = config(tmp_path)["wandb_id"]
    resume(dqn, tmp_path, total_timesteps=220)
    assert {path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {f"run-{first}.wandb"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_format_1_folders_still_open(name, tmp_path):
    """data/format_1.zip holds a small run of each script, as first released. Never rewrite it."""
    shutil.unpack_archive(ROOT / "tests/data/format_1.zip", tmp_path)
    algo, folder = SCRIPTS[name], tmp_path / name
    before = rows(folder)
    evaluation = algo.evaluate_folder(algo.parse_args(["--evaluate", str(folder)]))
    assert evaluation == pytest.approx({key: before[-1][key] for key in evaluation}, abs=1e-4)
    resume(algo, folder, total_timesteps=280, keep_checkpoint=False)
    assert rows(folder)[: len(before)] == before
    assert_whole(folder, 280)


def test_losing_wandb_to_the_same_signal_does_not_lose_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # left by other tests; the script must start its own
    command = [sys.executable, dqn.SCRIPT, *words(**QUICK | {"run_dir": tmp_path, "total_timesteps": 10**6}), "--track"]
    process = psutil.Popen(command)
    try:
        wait_for_an_update(tmp_path, lambda: process.poll() is None)
        children = process.children(recursive=True)
        for child in children:  # as Slurm does
            child.terminate()
        psutil.wait_procs(children, timeout=0.5)
    finally:
        process.terminate()
    assert children and process.wait() == 143 and (tmp_path / "checkpoint.pt").exists()


def test_a_failing_evaluation_loses_no_training(algo, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(algo, "evaluate", lambda *_: 1 / 0)
        train(algo, tmp_path)
    trained = torch.load(tmp_path / "model.pt")
    torch.testing.assert_close(dict(resume(algo, tmp_path).state_dict()), trained, atol=0, rtol=0)
    assert config(tmp_path)["finished"] and rows(tmp_path, "eval/episodic_return")


def test_a_resume_that_diverges_leaves_the_old_settings(tmp_path):
    train(dqn, tmp_path, keep_checkpoint=True)
    with pytest.raises(dqn.Refusal, match="no longer finite"):
        resume(dqn, tmp_path, total_timesteps=400, learning_rate=1e15)
    resume(dqn, tmp_path, total_timesteps=400)
    assert config(tmp_path).items() >= {"learning_rate": dqn.Args().learning_rate, "total_timesteps": 400}.items()


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def save(state, file):
        raise OSError(28, "No space left on device")

    train(dqn, tmp_path, keep_checkpoint=True)
    before = contents(tmp_path)
    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(dqn.Refusal, match="disk full"):
        resume(dqn, tmp_path, total_timesteps=220)
    assert contents(tmp_path).keys() == before.keys() and contents(tmp_path)["checkpoint.pt"] == before["checkpoint.pt"]


def test_a_second_ctrl_c_stops_a_stuck_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(dqn.Environments, "recv", lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train(dqn, tmp_path)


def test_the_replay_is_freed_when_train_returns(algo, tmp_path, monkeypatch):
    replays, add = [], algo.Replay.add
    monkeypatch.setattr(
        algo.Replay, "add", lambda replay, step: (add(replay, step), replays.append(weakref.ref(replay)))
    )
    train(algo, tmp_path / "first")  # a process's first optimiser imports modules, which hold on to the frames above
    gc.disable()
    try:
        train(algo, tmp_path / "second")
        assert replays[-1]() is None
    finally:
        gc.enable()
