import shutil
import subprocess

import pytest
from helpers import SCRIPTS

from algos.tools import lineage


def test_no_shared_definition_has_drifted():
    assert lineage.drift() == []


@pytest.mark.parametrize("child", lineage.PARENTS)
def test_the_docs_show_the_current_diff(child):
    path, current = lineage.page(child)
    assert "```diff\n@@" in current
    assert path.read_text() == current, "run: python algos/tools/lineage.py docs"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Puts the scripts in a repository of their own, and gives a way to edit them."""
    for script in SCRIPTS.values():
        shutil.copy(script.SCRIPT, tmp_path)
    for command in ["init", "add .", "-c user.name=test -c user.email=test@example.com commit -m All"]:
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(lineage, "ALGOS", tmp_path)

    def replace(name, old, new):
        assert old in lineage.read(name)
        (tmp_path / f"{name}.py").write_text(lineage.read(name).replace(old, new))

    return replace


def holding(text):
    return {name for name in SCRIPTS if text in lineage.read(name)}


def test_an_edit_is_drift_until_it_is_carried(edit):
    edit("dqn", "urandom(3)", "urandom(9)")
    with pytest.raises(SystemExit, match=r"c51\.py: Run\.__init__ has drifted from dqn\.py"):
        lineage.check()
    lineage.carry()
    lineage.carry()
    assert holding("urandom(9)") == set(SCRIPTS) and lineage.drift() == []


def test_rainbow_follows_per(edit):
    edit("per", "+ 1e-6)", "+ 1e-5)")
    assert lineage.drift() == ["rainbow.py: Priorities has drifted from per.py"]
    lineage.carry()
    assert holding("+ 1e-5)") == {"per", "rainbow"}


@pytest.mark.parametrize(("old", "new", "problem"), [
    ("def add(", "def store(", "Replay.add of double_dqn.py is lost"),
    ("gamma: Fraction = 0.99", "gamma: Fraction = 0.5", "Args.gamma has drifted from double_dqn.py"),
    ('"max_grad_norm": 10}', '"max_grad_norm": 10, "gamma": 0.5}', "ATARI's gamma is neither"),
    ('"max_grad_norm": 10}', '"max_grad_norm": 5}', "ATARI's max_grad_norm is neither"),
    ("IMAGE |= {", 'IMAGE |= {"huber": True, ', "IMAGE's huber is neither"),
    ("sys.argv[1:]", "sys.argv[2:]", "other statements has drifted"),
])  # fmt: skip
def test_what_a_child_may_not_do(edit, old, new, problem):
    edit("dueling", old, new)
    with pytest.raises(SystemExit, match=f"dueling.py: {problem}"):
        lineage.check()


def test_a_conflict_stops_only_its_own_branch(edit):
    edit("dqn", "B batch, A actions", "B rows, A actions")
    ours = {name: lineage.read(name) for name in ("c51", "qrdqn")}
    with pytest.raises(SystemExit, match=r"carry --resolved c51 qrdqn$"):
        lineage.carry()
    assert holding("<<<<<<<") == ours.keys() and "per" in holding("B rows") and "rainbow" not in holding("B rows")
    for name, text in ours.items():
        (lineage.ALGOS / f"{name}.py").write_text(text.replace("urandom(3)", "urandom(9)"))
    lineage.carry(resolved=("c51", "qrdqn"))
    assert holding("urandom(9)") >= {"c51", "rainbow"} and not holding("<<<<<<<")


def test_the_scripts_stay_within_their_lines():
    lines = lineage.read("dqn").splitlines()
    assert len(lines) <= 550 and lines.index("    return online.eval()") < 280
    assert len(lineage.read("rainbow").splitlines()) <= 700
