import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, SCRIPTS, config, quick_flags, words

ENV_IDS = ["CartPole-v1", "FrozenLake-v1", "tiny_envs:Chain-v0", "ALE/Pong-v5"]

# Runs a script as __main__ once per environment, in one process, since starting Python costs more than the runs.
DRIVER = """
import runpy, sys
how, name, ids, *flags = sys.argv[1:]
for index, env_id in enumerate(ids.split()):
    sys.argv = [name, "--env-id", env_id, "--run-dir", f"run{index}", *flags]
    getattr(runpy, how)(name, run_name="__main__")
"""


def trains_everywhere(folder, how, name, prelude=""):
    shutil.copy(ROOT / "tests/tiny_envs.py", folder)
    algo = SCRIPTS[name.removeprefix("dqn_lineage.").removesuffix(".py")]
    flags = words(**quick_flags(algo, total_timesteps=60, max_episode_steps=20, eval_episodes=1, num_envs=1))
    subprocess.run([sys.executable, "-I", "-c", prelude + DRIVER, how, name, " ".join(ENV_IDS), *flags], cwd=folder)
    runs = [config(folder / f"run{index}") for index in range(len(ENV_IDS))]
    return [run["env_id"] for run in runs if run["finished"]] == ENV_IDS


def test_a_script_alone_in_a_folder(algo, tmp_path):
    shutil.copy(algo.SCRIPT, tmp_path)
    assert trains_everywhere(tmp_path, "run_path", algo.SCRIPT.name)


@pytest.mark.parametrize(("source", "script"), [("wheel", "dqn"), ("git", "rainbow")])
def test_the_installed_package(source, script, tmp_path):
    def run(*command):
        subprocess.run(command, cwd=clone, check=True, capture_output=True)

    clone, site, pip = tmp_path / "clone", tmp_path / "site", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "algos", clone / "algos", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "requirements.txt", "README.md"]:
        shutil.copy(ROOT / name, clone)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        run(*pip, "wheel", *offline, ".")
        package = next(clone.glob("*.whl"))
    else:
        run("git", "init")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All")
        package = f"git+{clone.as_uri()}"
    run(*pip, "install", *offline, "--no-compile", "--target", site, package)
    assert {path.name for path in (site / "dqn_lineage").glob("*.py")} == {p.name for p in ROOT.glob("algos/*.py")}
    assert (site / "dqn_lineage/tools/atari_human_random.csv").exists()
    prelude = f"import sys; sys.path.insert(0, {str(site)!r})"
    assert trains_everywhere(tmp_path, "run_module", f"dqn_lineage.{script}", prelude)


@pytest.mark.parametrize("name", [*SCRIPTS, "q_learning", "baird_divergence"])
def test_the_header_names_the_packages_as_the_requirements_do(name):
    source = (ROOT / f"algos/{name}.py").read_text()
    header = tomllib.loads(re.sub(r"(?m)^# ?", "", source.split("# ///")[1].removeprefix(" script")))
    assert set(header["dependencies"]) <= set((ROOT / "requirements.txt").read_text().split())
    named = {re.split(r"[>\[]", line)[0].replace("-", "_") for line in header["dependencies"]}
    imported = set(re.findall(r"(?m)^ *(?:import|from(?= \S+ import)) (\w+)", source))
    assert "numpy" in imported and imported <= named | sys.stdlib_module_names
