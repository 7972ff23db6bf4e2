import importlib.util
import re
import shlex
import sys

import pytest
from helpers import ROOT, SCRIPTS, column, config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_customising_page(tmp_path, monkeypatch):
    page, source = ROOT / "docs/customising.md", SCRIPTS["dqn"].SCRIPT.read_text()
    for diff in blocks(page, "diff"):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "my_dqn.py").write_text(source)
    (tmp_path / "corridor.py").write_text(blocks(page, "python")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", shlex.split(blocks(page, "sh")[1])[1:])
    spec = importlib.util.spec_from_file_location("my_dqn", tmp_path / "my_dqn.py")
    script = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "my_dqn", script)
    spec.loader.exec_module(script)
    script.main()
    run = tmp_path / "runs/corridor"
    assert (config(run)["algorithm"], config(run)["q_penalty"]) == ("my_dqn", 0.001)
    assert column(run, "eval/episodic_return") == [-4] and min(column(run, "losses/penalty")) > 0
    assert script.torch.load(run / "model.pt")["encoder.1.weight"].dim() == 1


COMMANDS = {
    command
    for page in PAGES
    for block in blocks(page, "sh")
    for command in re.findall(rf"python algos/({'|'.join(SCRIPTS)})\.py([^#\n]*)", block.replace("\\\n", " "))
    if not re.search("--(resume|evaluate|help)|LunarLander", command[1])
}


@pytest.mark.parametrize(("name", "flags"), sorted(COMMANDS), ids=range(len(COMMANDS)))
def test_documented_commands_are_accepted(name, flags):
    assert SCRIPTS[name].parse_args(shlex.split(flags)).family


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|\$\$.*?\$\$", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
