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
    edit("dqn", "hex[:6]", "hex[:9]")
    with pytest.raises(SystemExit, match=r"c51\.py: unique_suffix has drifted from dqn\.py"):
        lineage.check()
    lineage.carry()
    lineage.carry()
    assert holding("hex[:9]") == set(SCRIPTS) and lineage.drift() == []


def test_rainbow_follows_per(edit):
    edit("per", "+ 1e-6)", "+ 1e-5)")
    assert lineage.drift() == ["rainbow.py: PrioritizedReplay has drifted from per.py"]
    lineage.carry()
    assert holding("+ 1e-5)") == {"per", "rainbow"}


def test_a_conflict_stops_only_its_own_branch(edit):
    edit("dqn", "6.25e-5)", "1e-7)")
    ours = lineage.read("c51")
    with pytest.raises(SystemExit, match=r"carry --resolved c51$"):
        lineage.carry()
    assert holding("<<<<<<<") == {"c51"} and "per" in holding("1e-7") and "qrdqn" not in holding("1e-7")
    (lineage.ALGOS / "c51.py").write_text(ours.replace("hex[:6]", "hex[:9]"))
    lineage.carry(resolved=("c51",))
    assert holding("hex[:9]") == {"c51", "qrdqn", "rainbow"} and not holding("<<<<<<<")
