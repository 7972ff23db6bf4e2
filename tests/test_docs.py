import re
import shlex
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SCRIPTS, column, config, edited, resume, train, watching, weights
from test_capture import ALWAYS_CAPTURE, DEVICES, gap_to_eager
from test_losses import first_action
from tiny_envs import Quiz, register

from algos import dqn

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Follows one section of customising.md in an empty folder. Gives the edited script, and its command's flags."""

    def follow(heading, *more_edits):
        text = (ROOT / "docs/customising.md").read_text().partition(f"\n## {heading}")[2].partition("\n## ")[0]
        assert text
        edits = [
            ["".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"]
            for diff in blocks(text, "diff")
        ]
        for name, source in zip(re.findall(r"as `(\w+\.py)`", text), blocks(text, "python"), strict=True):
            (tmp_path / name).write_text(source)
        return edited(dqn, *edits, *more_edits), shlex.split("".join(blocks(text, "sh")).replace("\\\n", ""))[2:]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return follow


@pytest.mark.parametrize(("heading", "score"), [("Your own environment", -5), ("Wrappers and factories", 0.9)])
def test_a_recipe_for_an_environment(heading, score, recipe, tmp_path):
    script, flags = recipe(heading)
    script.train(script.parse_args(flags))
    assert column(tmp_path / "runs/mine", "eval/episodic_return")[-1] >= score


def test_the_recipe_for_illegal_actions(recipe, tmp_path):
    """Seats raises on an illegal move. Later moves cost 1, so a target that took in illegal ones would be higher."""
    script, flags = recipe("Illegal actions")
    assert script.parse_args(flags).family == "flat"
    flags += ["--env-kwargs", '{"name": "Seats-v0"}', "--total-timesteps=12000", "--end-e=1", "--eval-e=0", "--gamma=1"]
    script.train(script.parse_args(flags))
    assert column(tmp_path / "runs/mine", "eval/episodic_return") == [0]
    assert column(tmp_path / "runs/mine", "eval/start_value") == pytest.approx([0], abs=0.1)


def test_the_recipe_for_a_network(recipe, tmp_path):
    assert train(recipe("Your own network")[0], tmp_path).state_dict()["encoder.1.weight"].dim() == 1


def test_the_munchausen_recipe(recipe, tmp_path):
    script, q = recipe("Your own loss")[0], torch.tensor([[0.0, 1]])
    networks = lambda obs: q, lambda obs: q
    networks[0].units = dqn.Units(False, q)
    batch = script.Batch(q, *first_action(2.0, 0.5).values(), q, None)
    for action, bonus in [(0, -1), (1, 1 - 1.0635)]:  # at τ = 0.5 the soft max is 1.0635, and −1.0635 is clipped
        losses, _ = script.compute_loss(*networks, batch._replace(actions=torch.tensor([action])), script.Args(tau=0.5))
        assert losses.sqrt().item() == pytest.approx(2 + 0.9 * bonus + 0.5 * 1.0635 - q[0, action].item(), abs=1e-3)
    train(script, tmp_path)
    assert config(tmp_path)["tau"] == 0.03 and max(column(tmp_path, "losses/bonus")) < 0


def test_the_polyak_recipe(recipe, tmp_path):
    script, seen = recipe("A Polyak target")[0], []
    with watching(script, lambda run: seen.append([weights(run.parts[name]) for name in ("online", "target")])):
        train(script, tmp_path, num_envs=1, train_frequency=1, total_timesteps=42)
    (_, before), (online, after) = seen[-2:]
    torch.testing.assert_close(after, 0.95 * before + 0.05 * online)
    assert not torch.equal(after, before)


def test_a_third_network_survives_a_resume(recipe, tmp_path):
    script, seen = recipe("A third network")[0], []
    with watching(script, lambda run: seen.append(weights(run.parts["older"]))):
        train(script, tmp_path, keep_checkpoint=True)
        count = len(seen)
        resume(script, tmp_path, total_timesteps=210)
    assert torch.equal(seen[count], seen[count - 1]) and not torch.equal(seen[count], seen[0])


def test_the_recipe_for_logging(recipe, tmp_path):
    train(recipe("Logging a value")[0], tmp_path, env_id=register(Quiz, info=lambda answer: {"is_success": answer}))
    assert set(column(tmp_path, "charts/success")) == {0, 1}


@pytest.mark.parametrize("device", DEVICES)
def test_the_recipe_for_an_optimiser(device, recipe, tmp_path):
    script = recipe("Your own optimiser")[0]
    train(script, tmp_path, keep_checkpoint=True, device=device)
    resume(script, tmp_path, total_timesteps=400)
    state = torch.load(tmp_path / "checkpoint.pt")["optimizer"]["state"][0]
    assert "square_avg" in state and state["step"] == column(tmp_path, "charts/updates")[-1]


@pytest.mark.parametrize("heading", ["Your own loss", "A Polyak target", "A third network"])
def test_recipes_can_be_captured(heading, recipe, tmp_path):
    assert gap_to_eager(recipe(heading, ALWAYS_CAPTURE)[0], tmp_path, "cpu") == 0


def test_the_page_on_using_a_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["dqn", "c51", "qrdqn"]:
        train(SCRIPTS[name], tmp_path / "runs" / name)
    *ours, theirs = blocks((ROOT / "docs/deploying.md").read_text(), "python")
    exec("\n".join(ours).replace("dqn_lineage", "algos"), page := {})
    assert page["q"].shape == (2,) and page["q"].argmax() == page["network"].act(page["observation"])
    assert page["probabilities"].sum(dim=1).tolist() == pytest.approx([1, 1]) and page["quantiles"].shape == (2, 32)
    alone = "import sys; sys.modules.update(dict.fromkeys(['algos', 'gymnasium', 'ale_py', 'tyro', 'wandb']))\n"
    printed = subprocess.check_output([sys.executable, "-I", "-c", alone + theirs], text=True)
    assert int(printed) == page["network"].act([0, 0, 0.1, 0])


def test_the_dqn_page_quotes_the_script():
    quotes = blocks((ROOT / "docs/algorithms/dqn.md").read_text(), "python")
    assert quotes and all(quote in dqn.SCRIPT.read_text() for quote in quotes)


def test_the_flags_by_topic_are_those_of_the_help_in_its_order():
    section = (ROOT / "docs/usage.md").read_text().partition("## Flags by topic")[2].partition("\n## ")[0]
    listed = re.findall(r"`--([\w-]+)`", section.partition("|")[2])
    assert listed == [name.replace("_", "-") for name in dqn.Args.model_fields]


COMMANDS = {
    command
    for page in PAGES
    for block in blocks(page.read_text(), "sh")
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
