import gc
import importlib
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref

import imageio_ffmpeg
import psutil
import pytest
import torch
from helpers import QUICK, column, config, everything, quick, resume, rows, train, watching, weights, words
from tiny_envs import Quiz, Scripted, register

from algos import double_dqn, dqn

PROCESSES = multiprocessing.get_context("forkserver")  # real processes, without importing torch in each
PROCESSES.set_forkserver_preload(["torch._dynamo", "gymnasium", "ale_py", "tyro", "pytest", "wandb", "imageio.v2"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


def test_a_finished_folder(algo, tmp_path):
    network = train(algo, tmp_path, total_timesteps=203)
    assert set(contents(tmp_path)) == {"config.json", "metrics.jsonl", "model.pt", algo.SCRIPT.name}
    assert contents(tmp_path)[algo.SCRIPT.name] == algo.SCRIPT.read_bytes()
    saved = config(tmp_path)
    assert saved.items() >= dict(quick(algo, total_timesteps=203, run_dir=str(tmp_path))).items()
    assert (saved["algorithm"], saved["format"], saved["finished"]) == (algo.SCRIPT.stem, 2, True)
    torch.testing.assert_close(torch.load(tmp_path / "model.pt", weights_only=True), dict(network.state_dict()))
    assert column(tmp_path, "seconds") == sorted(column(tmp_path, "seconds"))
    last = {key: value for row in rows(tmp_path) if row["global_step"] == 203 for key, value in row.items()}
    assert last.keys() >= {"charts/SPS", "charts/updates", "charts/epsilon", "eval/start_value"}
    assert rows(tmp_path, "losses/td_loss") == rows(tmp_path, "losses/q_values") != []
    evaluation = algo.evaluate(algo.load(tmp_path), algo.parse_args(["--evaluate", str(tmp_path)]), 203)
    assert len(evaluation) == 5 and last.items() >= evaluation.items()


def test_evaluating_from_the_command_line(tmp_path):
    train(dqn, tmp_path, eval_episodes=0, max_episode_steps=5)
    output = subprocess.check_output([sys.executable, dqn.SCRIPT, "--evaluate", tmp_path, "--capture-video"])
    assert json.loads(output)["eval/episodic_return"] == 5 and len(list(tmp_path.glob("videos/evaluate-*.mp4"))) == 1


def test_a_run_begins_by_saying_what_it_is_and_ends_by_saying_if_it_never_learned(tmp_path, capsys):
    train(dqn, tmp_path, learning_starts=500)
    printed = capsys.readouterr()
    assert printed.out.splitlines()[0] == f"flat, [4], cpu, torch.float32, {tmp_path}"
    assert "Nothing was learned" in printed.err and column(tmp_path, "charts/updates")[-1] == 0


def test_runs_of_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "noon")
    for _ in range(2):
        dqn.train(quick(dqn, env_id="tiny_envs:Chain-v0"))
    assert len(list(tmp_path.glob("runs/tiny_envs_Chain-v0__dqn__1__noon-*/model.pt"))) == 2


def test_refusals_leave_the_folder_as_it_was(tmp_path):
    train(dqn, tmp_path, keep_checkpoint=True)
    before = contents(tmp_path)
    attempts = {
        "already holds": lambda: train(dqn, tmp_path),
        "hidden_size cannot change": lambda: dqn.parse_args(words(evaluate=tmp_path, hidden_size=5)),
        "normalize cannot change": lambda: resume(dqn, tmp_path, normalize=False),
        "env_id cannot change": lambda: resume(dqn, tmp_path, env_id="Acrobot-v1"),
        "env_kwargs cannot change": lambda: resume(dqn, tmp_path, env_kwargs='{"sutton_barto_reward": true}'),
        "buffer_size cannot change": lambda: resume(dqn, tmp_path, buffer_size=5),
        "num_envs cannot change": lambda: resume(dqn, tmp_path, num_envs=5),
        "run_dir cannot change": lambda: resume(dqn, tmp_path, run_dir=tmp_path / "elsewhere"),
        "more --total-timesteps": lambda: resume(dqn, tmp_path, total_timesteps=100),
        "use that script": lambda: resume(double_dqn, tmp_path),
        "cannot use the network": lambda: dqn.load(tmp_path, env_id="Acrobot-v1"),
    }
    for message, attempt in attempts.items():
        with pytest.raises((dqn.Refusal, double_dqn.Refusal), match=message):
            attempt()
    assert contents(tmp_path) == before


def test_a_missing_or_damaged_checkpoint_loses_nothing(tmp_path):
    train(dqn, tmp_path)
    logged = rows(tmp_path)
    with pytest.raises(dqn.Refusal, match="--keep-checkpoint"):
        resume(dqn, tmp_path, total_timesteps=400)
    (tmp_path / "checkpoint.pt").write_text("damaged")
    with pytest.raises(dqn.Refusal, match="cannot start"):
        resume(dqn, tmp_path, total_timesteps=400)
    assert rows(tmp_path) == logged


def state(run):
    saved = {name: part.state_dict() for name, part in run.parts.items()}
    return saved | {"optimizer": saved["optimizer"]["state"]}, run.step, run.updates


def test_resuming_restores_everything_and_carries_on(replaying, tmp_path, monkeypatch):
    runs, start = [], replaying.Run.__init__

    def start_and_compare(run, *args, **parts):
        start(run, *args, **parts)
        runs.append(run)
        torch.testing.assert_close(state(run), state(runs[0]), atol=0, rtol=0)

    monkeypatch.setattr(replaying.Run, "__init__", start_and_compare)
    interrupt = watching(replaying, lambda run: run.step >= 80 and signal.raise_signal(signal.SIGINT))
    with interrupt, pytest.raises(SystemExit, match="130"):
        train(replaying, tmp_path, env_id=register(Scripted, rewards=[1] * 7), buffer_size=400)
    assert not config(tmp_path)["finished"]
    resume(replaying, tmp_path)
    optimizer = runs[1].parts["optimizer"]
    assert optimizer.state_dict()["state"][0]["step"] == column(tmp_path, "charts/updates")[-1] == 20
    assert optimizer.param_groups[0]["lr"] < runs[0].parts["optimizer"].param_groups[0]["lr"] / 10
    assert column(tmp_path, "charts/epsilon") == sorted(column(tmp_path, "charts/epsilon"), reverse=True)
    batch = everything(runs[1].parts["replay"])
    assert ((batch.next_obs > batch.obs) & (batch.next_obs // 10 == batch.obs // 10)).all()  # none crosses the restart


def test_a_resume_records_the_flags_that_it_changes(tmp_path):
    train(dqn, tmp_path, keep_checkpoint=True)
    resume(dqn, tmp_path, total_timesteps=220, gamma=0.5)
    assert config(tmp_path)["gamma"] == 0.5 and {"step": 200, "gamma": 0.99} in config(tmp_path)["changes"]


def test_a_young_atari_checkpoint_is_small(tmp_path):
    flags = {"buffer_size": 100_000, "total_timesteps": 100, "eval_episodes": 0, "keep_checkpoint": True}
    train(dqn, tmp_path, env_id="ALE/Pong-v5", **flags)
    assert (tmp_path / "checkpoint.pt").stat().st_size < 4e6


def test_a_large_replay_is_saved_in_pieces(tmp_path):
    """torch.save brings one storage at a time from a GPU, so the largest is all the host memory that it needs."""
    flags = {"num_envs": 500, "buffer_size": 22_000, "train_frequency": 10**6, "target_network_frequency": 10**6}
    train(dqn, tmp_path, total_timesteps=25_000, keep_checkpoint=True, **flags)
    pieces = torch.load(tmp_path / "checkpoint.pt")["replay"]["pieces"]
    assert len(pieces) == 15 and max(piece.untyped_storage().nbytes() for piece in pieces) == 10_000 * 16


def run_script(name, argv, fatal_save=None, file_limit=None):
    """Runs in a process of its own. If asked to, it dies half way through one call of torch.save."""
    save, saves, script = torch.save, [], importlib.import_module(name)

    def save_and_die(state, file):
        save(state, file)
        saves.append(file.name)
        if len(saves) == fatal_save:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save_and_die
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    script.train(script.parse_args(argv))


def in_a_process(argv, **options):
    process = PROCESSES.Process(target=run_script, args=(dqn.__name__, argv), kwargs=options)
    process.start()
    return process


def assert_whole(folder, total):
    assert column(folder, "global_step") == sorted(column(folder, "global_step"))
    logged = [row["global_step"] for row in rows(folder, "charts/updates")]
    assert len(logged) - len(set(logged)) <= 1 and logged[-1] == total
    assert column(folder, "charts/updates")[-1] == (total - 33) // 8
    assert config(folder)["finished"] and not list(folder.glob("checkpoint*"))


def wait_for_an_update(folder, alive):
    while not (folder / "metrics.jsonl").exists() or b"td_loss" not in (folder / "metrics.jsonl").read_bytes():
        assert alive()
        time.sleep(0.01)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves(number, tmp_path):
    process = in_a_process(words(**QUICK | {"run_dir": tmp_path, "total_timesteps": 10**6}))
    try:
        wait_for_an_update(tmp_path, process.is_alive)
        with pytest.raises(dqn.Refusal, match="lock"):
            resume(dqn, tmp_path)
    finally:
        os.kill(process.pid, number)
        process.join()
    assert process.exitcode == 128 + number
    before = rows(tmp_path)
    total = torch.load(tmp_path / "checkpoint.pt")["run"][0] + 100
    resume(dqn, tmp_path, total_timesteps=total)
    assert rows(tmp_path)[: len(before)] == before and config(tmp_path)["finished"]
    assert column(tmp_path, "global_step") == sorted(column(tmp_path, "global_step"))


def test_nohup_is_respected_and_the_handlers_are_put_back(tmp_path):
    previous, term = signal.signal(signal.SIGHUP, signal.SIG_IGN), signal.getsignal(signal.SIGTERM)
    with watching(dqn, lambda _: signal.raise_signal(signal.SIGHUP)):
        train(dqn, tmp_path)
    signal.signal(signal.SIGHUP, previous)
    assert config(tmp_path)["finished"] and signal.getsignal(signal.SIGTERM) == term


def test_another_signal_does_not_cut_the_last_save_short(tmp_path, monkeypatch):
    def stop(run):
        if run.step >= 80:
            monkeypatch.setattr(torch, "save", lambda *args: (signal.raise_signal(signal.SIGTERM), save(*args)))
            signal.raise_signal(signal.SIGINT)

    save = torch.save
    with watching(dqn, stop), pytest.raises(SystemExit, match="130"):
        train(dqn, tmp_path)
    assert torch.load(tmp_path / "checkpoint.pt")["run"][0] >= 80


def test_a_signal_in_the_middle_of_a_checkpoint_still_stops_the_run(tmp_path, monkeypatch):
    class Interrupted:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if self.file.tell() > 30_000 and next(large_writes) == 0:
                signal.raise_signal(signal.SIGTERM)
            return self.file.write(data)

    save, large_writes = torch.save, iter(range(10**6))
    monkeypatch.setattr(torch, "save", lambda state, file: save(state, Interrupted(file) if "run" in state else file))
    with pytest.raises(SystemExit, match="143"):
        train(dqn, tmp_path, hidden_size=128)
    assert torch.load(tmp_path / "checkpoint.pt")["run"][0] == 0


@pytest.mark.parametrize("checkpoint", ["gone", "older"])
def test_a_model_that_is_ahead_of_its_checkpoint_is_kept(checkpoint, tmp_path):
    train(dqn, tmp_path, keep_checkpoint=True)
    model = (tmp_path / "model.pt").read_bytes()
    (tmp_path / "config.json").write_text(json.dumps(config(tmp_path) | {"finished": False}))
    (tmp_path / "checkpoint.pt").unlink() if checkpoint == "gone" else os.utime(tmp_path / "checkpoint.pt", (0, 0))
    resume(dqn, tmp_path, total_timesteps=100 if checkpoint == "gone" else 300)
    assert [path.read_bytes() for path in tmp_path.glob("model-*.pt")] == [model]


def test_training_in_a_thread(tmp_path):
    (thread := threading.Thread(target=train, args=(dqn, tmp_path))).start()
    thread.join()
    assert config(tmp_path)["finished"]


@pytest.mark.parametrize("fatal_save", [2, 60, 61])
def test_sigkill_during_a_save(fatal_save, tmp_path):
    (process := in_a_process(words(**QUICK, run_dir=tmp_path, checkpoint_seconds=0), fatal_save=fatal_save)).join()
    assert process.exitcode == -signal.SIGKILL
    kept = rows(tmp_path, "charts/updates")
    resume(dqn, tmp_path, checkpoint_seconds=300)
    assert rows(tmp_path, "charts/updates")[: len(kept)] == kept
    assert_whole(tmp_path, 200)


def test_sigkill_just_after_the_last_model(tmp_path):
    train(dqn, tmp_path, keep_checkpoint=True)
    (tmp_path / "config.json").write_text(json.dumps(config(tmp_path) | {"finished": False}))
    resume(dqn, tmp_path, keep_checkpoint=False)
    assert_whole(tmp_path, 200)


@pytest.mark.parametrize(("fault", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: float("nan"), dqn.Refusal)])
def test_a_fault_in_the_environment_leaves_a_checkpoint_from_that_step(fault, error, tmp_path):
    steps = iter(range(10**6))
    with pytest.raises(error):
        train(dqn, tmp_path, env_id=register(Quiz, pay=lambda right: fault() if next(steps) == 100 else right))
    saved = torch.load(tmp_path / "checkpoint.pt")
    assert saved["run"][0] == 102 and all(piece.isfinite().all() for piece in saved["replay"]["pieces"])
    assert weights(resume(dqn, tmp_path)).isfinite().all()
    assert_whole(tmp_path, 200)


def test_a_checkpoint_that_does_not_fit_costs_neither_training_nor_the_model(tmp_path):
    flags = QUICK | {"hidden_size": 128, "run_dir": tmp_path, "keep_checkpoint": True}
    (process := in_a_process(words(**flags), file_limit=100_000)).join()
    assert process.exitcode == 0 and config(tmp_path)["finished"] and not list(tmp_path.glob("checkpoint*"))
    assert dqn.load(tmp_path).act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "MinAtar/Freeway-v1"])
def test_video_has_a_frame_per_step(env_id, tmp_path):
    train(dqn, tmp_path, env_id=env_id, total_timesteps=10, max_episode_steps=12, capture_video=True)
    frames = list(imageio_ffmpeg.read_frames(tmp_path / "videos/step-10.mp4"))[1:]
    assert len(frames) == 12 and frames[0] != frames[-1]


def wandb_records(folder):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(folder)]
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def test_wandb_gets_the_same_rows_and_the_video(tmp_path):
    settings = {"track": True, "capture_video": True, "wandb_project_name": "mine", "wandb_entity": "us"}
    train(dqn, tmp_path, max_episode_steps=5, **settings)
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    records = wandb_records(folder)
    (run,) = [record["run"] for record in records if record["type"] == "run"]
    assert (run["project"], run["entity"], run["run_id"]) == ("mine", "us", config(tmp_path)["wandb_id"])
    assert any(record.get("metric", {}).get("step_metric") == "global_step" for record in records)
    history = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert [{k: v for k, v in row.items() if not k.startswith(("_", "eval/video"))} for row in history] == rows(
        tmp_path
    )
    assert history[-1]["eval/video._type"] == "video-file" and list(folder.glob("files/media/videos/eval/*.mp4"))
    sent = {file["path"] for record in records if record["type"] == "files" for file in record["files"]["files"]}
    for name in ("dqn.py", "model.pt"):
        assert name in sent and (folder / "files" / name).read_bytes() == (tmp_path / name).read_bytes()


def test_a_resumed_run_keeps_its_wandb_id(tmp_path):
    train(dqn, tmp_path, track=True, keep_checkpoint=True)
    first = config(tmp_path)["wandb_id"]
    resume(dqn, tmp_path, total_timesteps=220)
    assert {path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {f"run-{first}.wandb"}


def test_wandb_follows_a_change_of_directory_between_runs(tmp_path, monkeypatch):
    """As in a notebook: wandb's own process outlives the first run, and stays in the directory where it began."""
    for place in (tmp_path / "first", tmp_path / "second"):
        place.mkdir()
        monkeypatch.chdir(place)
        train(dqn, "mine", track=True)
        (folder,) = place.glob("mine/wandb/offline-run-*")
        assert any(record["type"] == "history" for record in wandb_records(folder))
        assert (folder / "files/model.pt").read_bytes() == (place / "mine/model.pt").read_bytes()


def test_wandbs_own_variables_are_honoured(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "ours")
    monkeypatch.setenv("WANDB_NAME", "first try")
    train(dqn, tmp_path, track=True)
    records = wandb_records(*tmp_path.glob("wandb/offline-run-*"))
    (run,) = [record["run"] for record in records if record["type"] == "run"]
    assert (run["project"], run["display_name"]) == ("ours", "first try")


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
    assert children and process.wait() and torch.load(tmp_path / "checkpoint.pt")["run"][1] > 0


def test_a_failing_evaluation_loses_no_training(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dqn, "evaluate", lambda *_: 1 / 0)
        train(dqn, tmp_path)
    trained = torch.load(tmp_path / "model.pt")
    torch.testing.assert_close(dict(resume(dqn, tmp_path).state_dict()), trained, atol=0, rtol=0)
    assert config(tmp_path)["finished"] and rows(tmp_path, "eval/episodic_return")


def test_weights_that_diverge_replace_no_good_ones(tmp_path):
    good = weights(train(dqn, tmp_path, keep_checkpoint=True))
    with pytest.raises(dqn.Refusal, match="not finite"):
        resume(dqn, tmp_path, total_timesteps=400, learning_rate=1e15)
    assert torch.equal(weights(dqn.load(tmp_path)), good)
    assert weights(resume(dqn, tmp_path, learning_rate=1e-3)).isfinite().all()


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def save(state, file):
        raise OSError(28, "No space left on device")

    train(dqn, tmp_path, keep_checkpoint=True)
    before = contents(tmp_path)
    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(dqn.Refusal, match="disk full"):
        resume(dqn, tmp_path, total_timesteps=220)
    assert contents(tmp_path).keys() == before.keys() and contents(tmp_path)["checkpoint.pt"] == before["checkpoint.pt"]


def test_the_replay_is_freed_and_the_threads_restored_when_train_returns(tmp_path):
    replays, threads = [], torch.get_num_threads()
    train(dqn, tmp_path / "first")  # a process's first optimiser imports modules, which hold on to the frames above
    torch.set_num_threads(3)
    gc.disable()
    try:
        with watching(dqn, lambda run: replays.append(weakref.ref(run.parts["replay"]))):
            train(dqn, tmp_path / "second")
        assert replays[-1]() is None and torch.get_num_threads() == 3
    finally:
        gc.enable()
        torch.set_num_threads(threads)
