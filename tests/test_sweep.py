"""sweep.py, mostly on a stand-in script that keeps the run-folder contract and starts in milliseconds."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import wandb
from helpers import QUICK, ROOT, words

from algos.tools import sweep

STAND_IN = '''
"""Logs its calls. --fail-seed fails one seed; while a file named `hold` exists, runs wait."""
import argparse, json, os, pathlib, shutil, signal, sys, time

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ["--run-dir", "--resume", "--env-id", "--device", "--note"]:
    parser.add_argument(flag)
for flag in ["--seed", "--fail-seed"]:
    parser.add_argument(flag, type=int)
parser.add_argument("--total-timesteps", type=float, default=100)
parser.add_argument("--env-kwargs", type=json.loads, default={})
parser.add_argument("--huber", action=argparse.BooleanOptionalAction, default=False)
args, script = parser.parse_args(), pathlib.Path(__file__)
folder = pathlib.Path(args.resume or args.run_dir)
config = json.loads((folder / "config.json").read_text()) if args.resume else vars(args)

def save(finished):
    (folder / "new").write_text(json.dumps(config | {"algorithm": script.stem, "finished": finished}))
    (folder / "new").replace(folder / "config.json")

def stop(number, _):
    signal.signal(number, signal.SIG_IGN)
    while script.with_name("stuck").exists():
        (folder / "saving").touch()
        time.sleep(0.01)
    time.sleep(0.3)
    (folder / "checkpoint.pt").touch()
    sys.exit(128 + number)

signal.signal(signal.SIGTERM, stop)
save(False)
shutil.copy(script, folder)
(folder / "metrics.jsonl").touch()
with script.with_name("calls").open("a") as calls:
    env = {key: value for key, value in os.environ.items() if key.startswith(("OMP", "CUDA", "WANDB"))}
    print(json.dumps({"argv": sys.argv[1:], "pid": os.getpid(), **env}), file=calls)
if config["seed"] == config["fail_seed"]:
    sys.exit("error: this seed is unlucky")
while script.with_name("hold").exists():
    time.sleep(0.01)
save(True)
'''
GRID = "--algos a.py --env-ids E-v0 --seeds 1 2 --out study --jobs 2"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ["a.py", "b.py"]:
        Path(name).write_text(STAND_IN)
    yield
    for name in ["hold", "stuck"]:  # lets any stand-in that a failed test left behind end
        (tmp_path / name).unlink(missing_ok=True)


def run(command):
    return sweep.main(shlex.split(command))


def launch(command):
    command = [sys.executable, sweep.__file__, *shlex.split(command)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()] if Path("calls").exists() else []


def configs():
    return {p.parent.relative_to("study").as_posix(): json.loads(p.read_text()) for p in Path().rglob("config.json")}


def snapshot():
    return {path: path.read_bytes() for path in Path("study").rglob("*") if path.is_file()}


def grid(**changes):
    args = {"algos": ("a.py",), "env_ids": ("E-v0",), "seeds": (1, 2, 3, 4), "out": Path("study")} | changes
    return sweep.make_grid(sweep.Args(**args), [])


# The grid


def test_runs_every_method_on_every_environment():
    variants = "--variants 'short=--total-timesteps 5' 'b:huber=--huber'"
    command = f"--algos a.py b.py {variants} --env-ids E-v0 ALE/Pong-v5 --seeds 7 --out study --jobs 4"
    assert run(f"{command} -- --total-timesteps 20") == 0
    methods = {"a": (20, False), "b": (20, False), "a-short": (5, False), "b-short": (5, False), "b-huber": (20, True)}
    assert {key: (c["env_id"], c["seed"], c["total_timesteps"], c["huber"]) for key, c in configs().items()} == {
        f"{method}/{folder}/seed-7": (env_id, 7, *values)
        for method, values in methods.items()
        for env_id, folder in [("E-v0", "E-v0"), ("ALE/Pong-v5", "ALE_Pong-v5")]
    }


def test_a_variant_can_run_without_its_plain_script():
    jobs = grid(algos=(), variants=("dqn,a.py:low=--gamma 0.5",), seeds=(1,))
    assert [(j.name, j.script) for j in jobs] == [("dqn-low", sweep.ALGOS / "dqn.py"), ("a-low", Path.cwd() / "a.py")]


def test_a_new_script_is_bundled_without_being_listed(monkeypatch):
    monkeypatch.setattr(sweep, "ALGOS", Path.cwd())
    Path("pqn.py").write_text(STAND_IN)
    assert sweep.find_script("pqn") == Path.cwd() / "pqn.py"


@pytest.mark.parametrize("tool", ["sweep", "compare"])
@pytest.mark.parametrize("as_module", [False, True])
def test_a_tool_starts_as_a_file_and_as_a_module(tool, as_module):
    Path("dqn_lineage").symlink_to(ROOT / "algos")
    start = ["-m", f"dqn_lineage.tools.{tool}"] if as_module else [ROOT / f"algos/tools/{tool}.py"]
    result = subprocess.run([sys.executable, "-W", "error::ImportWarning", *start, "--help"], capture_output=True)
    assert result.returncode == 0 and b"--allow-code-changes" in result.stdout


def test_text_stays_text():
    text = "../$(touch oops); `touch oops` *"
    assert run(f"--algos a.py --env-ids '{text}' .. --seeds 1 --out study -- --note '{text}'") == 0
    assert {(c["env_id"], c["note"]) for c in configs().values()} == {(text, text), ("..", text)}
    assert all(len(Path(key).parts) == 3 for key in configs()) and not list(Path().rglob("oops"))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--algos dqm", "no script 'dqm'.* dqn"),
        ("--algos q_learning", "no script"),
        ("--algos a.py ./a.py", "would share"),
        ("--seeds 1 1", "would share"),
        ("--env-ids A/B A_B", "would share"),
        ("--seeds", "at least one"),
        ("--jobs 0", "at least 1"),
        ("--variants '../up=--huber'", "must look like"),
        ("--variants 'c:x=--huber'", "no script 'c'"),
        ("--variants 'x=--note \"open'", "closing quotation"),
        ("--variants x=0.5", "expected a script's flag"),
        ("-- --run_dir=x", "chooses --run-dir"),
        ("-- --seed 3", "chooses --seed"),
        ("--gpus 1", "need --slurm"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(extra, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(f"{GRID} {extra}")
    assert not Path("study").exists()


# Running again


def test_later_sweeps_run_only_what_is_new():
    assert run(f"{GRID} -- --total-timesteps 1000 --huber") == 0
    assert run(f"{GRID} -- --huber --total_timesteps=1e3 --device cpu") == 0
    assert len(calls()) == 2
    assert run(f"{GRID} --seeds 2 3 -- --total-timesteps 1_000 --huber") == 0
    assert run(f"{GRID} --env-ids F-v0 --seeds 1 -- --total-timesteps 5") == 0
    assert len(calls()) == len(configs()) == 4


@pytest.mark.parametrize(
    ("again", "message"),
    [
        ("-- --total-timesteps 6", "total_timesteps: 5.0 there, 6 now"),
        ("--seeds 9 -- --total-timesteps 6", "total_timesteps: 5.0 there, 6 now"),
        ("-- --total-timesteps 5 --huber", "huber: False there, True now"),
        ("", "total_timesteps: 5 there, not given now"),
    ],
)
def test_other_settings_are_refused(again, message):
    run(f"{GRID} -- --total-timesteps 5")
    before = snapshot()
    with pytest.raises(SystemExit, match=message):
        run(f"{GRID} {again}")
    assert snapshot() == before
    assert run(f"{GRID} -- --total-timesteps 5 --no-huber") == 0  # spelling out a default changes nothing


def test_env_kwargs_pass_through_and_are_recognised_in_any_spelling():
    assert run(f"""{GRID} -- --env-kwargs '{{"a": 1, "b": "x=$y z"}}'""") == 0
    assert [config["env_kwargs"] for config in configs().values()] == [{"a": 1, "b": "x=$y z"}] * 2
    assert run(f"""{GRID} -- --env_kwargs='{{"b":"x=$y z","a":1}}'""") == 0
    for again in ["""-- --env-kwargs '{"a": 2, "b": "x=$y z"}'""", "-- --env-kwargs {}", ""]:
        with pytest.raises(SystemExit, match=r"other settings .env_kwargs"):
            run(f"{GRID} {again}")
    assert len(calls()) == 2


def test_json_that_an_older_sweep_recorded_as_text_is_recognised():
    command = f"""{GRID} --seeds 1 -- --note '{{"a": 1}}'"""
    run(command)
    Path("study/a/E-v0/seed-1/sweep.json").write_text(json.dumps({"name": "a", "flags": {"note": '{"a": 1}'}}))
    assert run(command) == 0 and len(calls()) == 1


def test_a_run_of_format_1_is_continued_by_its_own_script_and_refused_by_a_new_one(capsys):
    zipfile.ZipFile(ROOT / "tests/data/format_1.zip").extractall("old")
    folder = Path("study/dqn/CartPole-v1/seed-1")
    folder.parent.mkdir(parents=True)
    Path("old/dqn").rename(folder)
    Path("dqn.py").write_bytes((folder / "dqn.py").read_bytes())
    (folder / "sweep.json").write_text(json.dumps({"name": "dqn", "flags": {}}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"finished": False, "total_timesteps": 240}))

    command = "--env-ids CartPole-v1 --seeds 1 --out study"
    with pytest.raises(SystemExit, match="ran other code"):
        run(f"{command} --algos dqn")
    assert run(f"{command} --algos dqn --allow-code-changes -- --no-normalize --max-hold 1") == 1
    assert "migrate.py" in capsys.readouterr().out
    assert run(f"{command} --algos dqn.py") == 0
    assert "1 of 1 runs finished" in capsys.readouterr().out


def test_edited_code_is_refused_but_edited_comments_are_not():
    run(GRID)
    Path("a.py").write_text(STAND_IN.replace("Logs its calls", "Notes its calls") + "# a comment\n")
    assert run(f"{GRID} --seeds 3") == 0
    Path("a.py").write_text(STAND_IN + "loss = 2\n")
    with pytest.raises(SystemExit, match="ran other code"):
        run(f"{GRID} --seeds 4")
    assert run(f"{GRID} --seeds 4 --allow-code-changes") == 0
    assert len(calls()) == 4


def test_a_waiting_job_does_not_run_code_edited_since_the_sweep_began():
    jobs = grid(seeds=(1,))
    Path("a.py").write_text(STAND_IN + "loss = 2\n")
    assert "changed after the sweep began" in sweep.run_locally(jobs, [{}], [])["a E-v0 seed 1"]
    assert calls() == []


def test_a_failure_is_named_and_does_not_stop_the_rest(capsys):
    assert run(f"{GRID} --jobs 1 -- --fail-seed 1") == 1
    summary = capsys.readouterr().out
    assert "FAILED a E-v0 seed 1\n  exit code 1: error: this seed is unlucky" in summary
    assert f"log: {Path.cwd() / 'study/a/E-v0/seed-1/log.txt'}" in summary
    assert {c["seed"]: c["finished"] for c in configs().values()} == {1: False, 2: True}


def test_a_mistyped_flag_does_not_block_the_corrected_command():
    assert run(f"{GRID} -- --hubre") == 1
    assert run(f"{GRID} -- --huber") == 0


def test_the_summary_gives_the_message_in_tyros_box(capsys):
    flags = shlex.join(words(**QUICK))
    assert run(f"--algos dqn --env-ids CartPole-v1 --seeds 1 --out study -- {flags} --hubre") == 1
    assert "exit code 2: Unrecognized options: --hubre\n" in capsys.readouterr().out

    (job,) = grid(algos=("dqn",), env_ids=("CartPole-v1",), seeds=(1,))
    with job.log.open("a") as log:
        print("a later failure", file=log)
    assert job.last_words() == "a later failure"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_sweep_saves_and_then_resumes(number):
    Path("hold").touch()
    previous = signal.signal(number, signal.SIG_DFL)  # pytest may have been started with the signal ignored
    process = launch(f"{GRID} --seeds 1 2 3 -- --huber")
    signal.signal(number, previous)
    wait_until(lambda: len(calls()) == 2)
    os.killpg(process.pid, number)  # as a terminal does
    assert "0 of 3 runs finished" in process.communicate()[0]
    assert process.returncode == 128 + number
    assert len(list(Path().rglob("checkpoint.pt"))) == len(calls()) == 2

    Path("hold").unlink()
    assert run(f"{GRID} --seeds 1 2 3 --jobs 1 -- --huber --device cpu") == 0
    assert calls()[2]["argv"] == [f"--resume={Path.cwd() / 'study/a/E-v0/seed-1'}", "--device", "cpu"]
    assert [call["argv"][0].partition("=")[0] for call in calls()[3:]] == ["--resume", "--run-dir"]


def test_a_further_ctrl_c_ends_a_run_that_is_stuck():
    Path("hold").touch()
    Path("stuck").touch()
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    process = launch(f"{GRID} --seeds 1")
    signal.signal(signal.SIGINT, previous)
    wait_until(calls)
    process.send_signal(signal.SIGINT)
    assert any("Another Ctrl-C" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=120)
    assert process.returncode == 130 and not list(Path().rglob("checkpoint.pt"))


# Sharing the machine


@pytest.mark.parametrize(
    ("env_id", "at_once", "gpus", "expected"),
    [
        ("E-v0", None, [], [("2", "")] * 4),
        ("E-v0", 3, ["4", "6"], [("2", "4"), ("2", "6"), ("2", "4")]),
        ("ALE/Pong-v5", None, ["0", "1"], [("4", "0"), ("4", "1")]),
        ("PongNoFrameskip-v4", None, [], [("8", "")]),
    ],
)
def test_eight_cores_and_the_gpus_are_shared_out(monkeypatch, env_id, at_once, gpus, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    slots = sweep.make_slots(grid(env_ids=(env_id,)), at_once, 8, gpus)
    assert [(slot["OMP_NUM_THREADS"], slot["CUDA_VISIBLE_DEVICES"]) for slot in slots] == expected


def test_runs_get_their_slot_and_their_wandb_group(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    run(GRID)
    assert sorted(call["CUDA_VISIBLE_DEVICES"] for call in calls()) == ["2", "5"]
    shared = {(call["OMP_NUM_THREADS"], call["WANDB_RUN_GROUP"], call["WANDB_JOB_TYPE"]) for call in calls()}
    assert shared == {("3", "study/a/E-v0", "a")}


@pytest.mark.parametrize("own", ["", "mine"])
def test_wandb_names_tell_runs_apart(monkeypatch, own):
    monkeypatch.setenv("WANDB_NAME", own)
    run(GRID)
    assert {call["WANDB_NAME"] for call in calls()} == {f"{own or 'study'}/a/E-v0/seed-{seed}" for seed in (1, 2)}


def test_a_real_run_resumes_under_its_wandb_id(monkeypatch):
    for key, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    wandb.setup()  # as in a notebook: the runs then share a service that outlives them, and that refuses an id in use
    Path("held.py").write_text(
        "import pathlib, time, gymnasium\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Held(CartPoleEnv):\n"
        "    def step(self, action):\n"
        "        if pathlib.Path('hold').exists():\n"
        "            pathlib.Path('stepping').touch()\n"
        "            time.sleep(0.05)\n"
        "        return super().step(action)\n"
        "gymnasium.register('Held-v0', Held, max_episode_steps=20)\n"
    )
    Path("hold").touch()
    command = "--algos dqn --env-ids held:Held-v0 --seeds 1 --out study -- --total-timesteps 1200 --track"
    folder = Path("study/dqn/held_Held-v0/seed-1")
    process = launch(command)
    wait_until(lambda: (Path("stepping").exists() and (folder / "metrics.jsonl").exists()) or process.poll())
    process.terminate()
    process.communicate()
    (stopped,) = configs().values()
    assert not stopped["finished"] and (folder / "checkpoint.pt").exists()

    Path("hold").unlink()
    assert run(command) == 0
    steps = [json.loads(line)["global_step"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert steps == sorted(steps) and steps[-1] == 1200
    logs = list(folder.glob("wandb/offline-run-*/run-*.wandb"))
    assert [log.stem for log in logs] == [f"run-{stopped['wandb_id']}"] * 2
    assert all(b"study/dqn/held:Held-v0/seed-1" in log.read_bytes() for log in logs)


# Slurm, with stand-ins for its commands; docs/development.md shows how to try the real one


@pytest.fixture
def cluster(monkeypatch):
    commands = {
        "sbatch": 'cat "$1" >> submitted; echo Submitted batch job 42',
        "squeue": "cat queue",
        "scontrol": 'echo "$@" $(find . -name checkpoint.pt) >> requeued',
        "srun": "",
    }
    Path("bin").mkdir()
    Path("queue").touch()
    for name, body in commands.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd() / 'bin'}{os.pathsep}{os.environ['PATH']}")


def start_on_node():
    """What the submitted sbatch file would start, for the array's first task."""
    env = {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "43", "SLURM_ARRAY_JOB_ID": "42", "SLURM_ARRAY_TASK_ID": "0"}
    return subprocess.Popen([sys.executable, "-m", "submitit.core._submit", "study/slurm"], env=os.environ | env)


def test_slurm_gets_the_resources_and_no_job_twice(cluster, capsys):
    command = f"{GRID} --env-ids ALE/Pong-v5 --slurm --partition gpu --minutes 60 --sbatch 'comment=a b' exclusive"
    assert run(command) == 0
    expected = "array=0-1%2 partition=gpu time=60 gpus-per-node=1 cpus-per-task=8 mem=16G signal=USR2@180 requeue"
    lines = Path("submitted").read_text().splitlines()
    assert {f"#SBATCH --{option}" for option in [*expected.split(), "comment='a b'", "exclusive"]} <= set(lines)

    Path("queue").write_text("42_0\n42_1\n")
    assert run(command) == 0
    with pytest.raises(SystemExit, match="queued with other settings"):
        run(f"{command} -- --huber")
    assert Path("submitted").read_text().splitlines() == lines

    Path("queue").write_text("42_1\n")
    assert run(command) == 0
    report = capsys.readouterr().out
    assert "STOPPED a ALE/Pong-v5 seed 1" in report and "Submitted 1 run" in report


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--minutes 3", "no time is left"),
        ("--cpus 0", "above 0"),
        ("--out 5%j", "misread"),
        ("--sbatch =x", "such as"),
        ("--partition 'a\nb'", "not a partition"),
    ],
)
def test_bad_slurm_input_is_refused(cluster, extra, message):
    with pytest.raises(SystemExit, match=message):
        run(f"{GRID} --slurm {extra}")
    assert not Path("submitted").exists()


@pytest.mark.parametrize("preempted", [False, True])
def test_a_slurm_job_saves_before_it_is_requeued_and_then_resumes(cluster, preempted):
    assert "Submitted 2" in launch(f"{GRID} --slurm").communicate()[0]
    Path("hold").touch()
    task = start_on_node()
    wait_until(calls)
    for pid in (calls()[0]["pid"], task.pid):  # Slurm signals every process of the job
        os.kill(pid, signal.SIGTERM if preempted else signal.SIGUSR2)
    if preempted:
        wait_until(lambda: list(Path().rglob("checkpoint.pt")))
        with pytest.raises(subprocess.TimeoutExpired):  # a job that ends by itself would not be requeued
            task.wait(timeout=0.7)
        task.kill()
    task.wait(timeout=120)
    if not preempted:
        assert Path("requeued").read_text() == "requeue 42_0 ./study/a/E-v0/seed-1/checkpoint.pt\n"

    Path("hold").unlink()
    assert start_on_node().wait(timeout=120) == 0
    assert calls()[1]["argv"][0].startswith("--resume=") and configs()["a/E-v0/seed-1"]["finished"]
