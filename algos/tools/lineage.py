"""Keep the scripts of the lineage in step: each differs from its parent by one idea, and by nothing else.

Edit shared code in the topmost script that has it, then, before you commit:

    python algos/tools/lineage.py carry       merge the uncommitted edits into every descendant
    python algos/tools/lineage.py check       fail if a shared definition or default has drifted, or is lost
    python algos/tools/lineage.py diff per    print a script's difference from its parent
    python algos/tools/lineage.py docs        write those differences into docs/algorithms/
"""

import ast
import difflib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tyro

ALGOS = Path(__file__).resolve().parents[1]

# Parents come before their children.
PARENTS = {"double_dqn": "dqn", "dueling": "double_dqn", "per": "double_dqn", "c51": "dqn", "qrdqn": "dqn"}
PARENTS |= {"rainbow": "c51", "iqn": "qrdqn", "pqn": "dqn"}

# The definitions that a script's idea changes or drops. It may also add some.
NETWORK = "QNetwork QNetwork.__init__ QNetwork.forward QNetwork.greedy FIXED_BY_MODEL compute_loss"
PRIORITIES = "FIXED_BY_REPLAY compute_loss Replay.__init__ Replay.add Replay.sample train"
CHANGES = {
    "double_dqn": "compute_loss",
    "dueling": "QNetwork.__init__ QNetwork.forward",
    "per": PRIORITIES,
    "c51": f"{NETWORK} Args.huber Args.weight_decay train Args.__init__",
    "qrdqn": f"{NETWORK} Args.huber Args.weight_decay train",
    "rainbow": f"{PRIORITIES} Args.__init__ FIXED_BY_MODEL QNetwork.__init__ QNetwork.forward QNetwork.expectation "
    "make_encoder Batch.rewards Batch.discounts Replay.load_state_dict",
    "iqn": "Args.n_quantiles QNetwork.__init__ QNetwork.forward FIXED_BY_MODEL compute_loss",
    "pqn": "Args.num_envs Args.buffer_size Args.learning_starts Args.train_frequency Args.target_network_frequency "
    "Args.start_e QNetwork.__init__ QNetwork.forward make_encoder Batch.rewards Batch.discounts Batch.next_obs "
    "compute_loss Replay Replay.__init__ Replay.add Replay.observations Replay.sample Replay.state_dict "
    "Replay.load_state_dict train FIXED_BY_REPLAY prepare Args.__init__ FIXED_BY_MODEL Units.__init__",
}

# The Atari settings in which a script's paper departs from its parent's.
PAPERS: dict[str, dict[str, float]] = {
    "dueling": {"max_grad_norm": 10},
    "per": {"alpha": 0.6},
    "c51": {"learning_rate": 2.5e-4, "adam_eps": 0.01 / 32, "max_grad_norm": 10},
    "qrdqn": {"learning_rate": 5e-5, "adam_eps": 0.01 / 32, "max_grad_norm": 10, "n_quantiles": 200, "kappa": 1},
    "rainbow": {"learning_rate": 6.25e-5, "adam_eps": 1.5e-4, "eval_e": 0},
    "iqn": {"n_quantiles": 64, "n_draws": 64},
    "pqn": {"num_envs": 128, "num_steps": 32, "update_epochs": 2, "batch_size": 128, "max_grad_norm": 10}
    | {"learning_rate": 2.5e-4, "adam_eps": 1e-8, "end_e": 0.001, "exploration_steps": 1e6, "warmup_updates": 500},
}
# A paper's values for its own flags, on all images, where flat observations need others.
IMAGES: dict[str, dict[str, float]] = {"rainbow": {"alpha": 0.5, "noise_scale": 0.5}, "pqn": {"q_lambda": 0.65}}
FAMILIES = ["IMAGE", "ATARI"]

# What rainbow.py takes, to the letter, from scripts that are not its parent.
BORROWED = {"per": ["Priorities"], "dueling": ["dueling"]}


def read(name: str) -> str:
    return (ALGOS / f"{name}.py").read_text(encoding="utf-8")


def definitions(source: str) -> dict[str, str]:
    """The text of each function, constant and class, and of each member of a class as `Class.member`."""
    lines, found = source.splitlines(keepends=True), dict[str, str]()

    def visit(nodes: list[ast.stmt], prefix: str) -> None:
        for node in nodes:
            start = node.lineno
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    start = min(part.lineno for part in [node, *node.decorator_list])
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                    pass
                case ast.AugAssign(target=ast.Name(id=name)):
                    pass
                case (
                    ast.Expr(value=ast.Constant()) | ast.Import() | ast.ImportFrom()
                ):  # docstrings; ruff checks imports
                    continue
                case _:
                    name = "other statements"
            found[prefix + name] = found.get(prefix + name, "") + "".join(lines[start - 1 : node.end_lineno])
            if isinstance(node, ast.ClassDef):
                visit(node.body, f"{name}.")

    visit(ast.parse(source).body, "")
    return found


def family_defaults(found: dict[str, str]) -> dict[str, dict[str, Any]]:
    tables: dict[str, Any] = {}
    exec("".join(found[name] for name in FAMILIES), {}, tables)
    return tables


def drift_of(child: str) -> list[str]:
    """Every way in which a script departs from its parent, other than CHANGES, PAPERS and IMAGES."""
    parent, expected = PARENTS[child], set(CHANGES[child].split())
    ours, theirs = definitions(read(child)), definitions(read(parent))
    problems, tables, wanted = [], family_defaults(ours), family_defaults(theirs)
    wanted["ATARI"] |= PAPERS.get(child, {})
    for family in FAMILIES:
        wanted[family] |= IMAGES.get(child, {})
        flags = {flag for flag, _ in tables[family].items() ^ wanted[family].items() if f"Args.{flag}" in ours}
        problems += [f"{family}'s {flag} is neither {parent}.py's nor its paper's" for flag in sorted(flags)]
    for found in (ours, theirs):  # a class is compared by its first line, and member by member
        found.update({name: text.partition("\n")[0] for name, text in found.items() if text.startswith("class ")})
    changed = {name for name in theirs if name not in FAMILIES and ours.get(name) != theirs[name]}
    problems += [f"{name} has drifted from {parent}.py" for name in sorted((changed & ours.keys()) - expected)]
    problems += [f"{name} of {parent}.py is lost" for name in sorted(changed - ours.keys() - expected)]
    problems += [f"{name} is in CHANGES, but is unchanged" for name in sorted(expected - changed)]
    return [f"{child}.py: {problem}" for problem in problems]


def drift() -> list[str]:
    """Every way in which the scripts depart from CHANGES, PAPERS, IMAGES and BORROWED."""
    problems, rainbow = [problem for child in PARENTS for problem in drift_of(child)], definitions(read("rainbow"))
    for lender, names in BORROWED.items():
        lent = definitions(read(lender))
        drifted = [name for name in names if rainbow.get(name) != lent.get(name)]
        problems += [f"rainbow.py: {name} has drifted from {lender}.py" for name in drifted]
    return problems


def difference(child: str) -> str:
    """The unified diff from the parent, less the opening docstring, with hunks named by their definition."""
    texts = [read(name)[read(name).index("\nimport ") :] for name in (PARENTS[child], child)]
    for name, lender in [("Priorities", "per"), ("dueling", "dueling")] if child == "rainbow" else []:
        borrowed = definitions(read(child))[name]
        texts[1] = texts[1].replace(borrowed, borrowed.partition("\n")[0] + f" ...  # as in {lender}.py\n")
    before, after = (text.splitlines() for text in texts)
    lines = []
    for line in list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]:
        if hunk := re.match(r"@@ -\S+ \+(\d+)", line):
            above = [text for text in after[: int(hunk[1]) + 1] if re.match(r"(class|def) |[A-Z_]+ \|?=", text)]
            line = "@@ " + (
                re.split(r"[(:]| ", above[-1].removeprefix("class ").removeprefix("def "))[0] if above else "imports"
            )
        lines.append(line.rstrip())
    return "\n".join(lines) + "\n"


def page(child: str) -> tuple[Path, str]:
    """A script's page in the docs, and the text that it should have."""
    path = ALGOS.parent / "docs" / "algorithms" / f"{child}.md"
    block = f"```diff\n{difference(child)}```"
    return path, re.sub(r"```diff\n.*?```", lambda _: block, path.read_text(encoding="utf-8"), flags=re.DOTALL)


def committed(name: str) -> str:
    shown = subprocess.run(["git", "show", f"HEAD:./{name}.py"], cwd=ALGOS, capture_output=True, encoding="utf-8")
    if shown.returncode:
        sys.exit(f"error: carry compares with the last commit, and git says: {shown.stderr.strip()}")
    return shown.stdout


def merge(child: str, base: str, parent: str) -> str:
    """Apply the edit from `base` to `parent` to `child`. A conflict is left between git's markers."""
    with tempfile.TemporaryDirectory() as folder:
        texts = {"child": child, "base": base, "parent": parent}
        for name, text in texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        merged = subprocess.run(["git", "merge-file", "-p", *texts], cwd=folder, capture_output=True, encoding="utf-8")
    if merged.stderr:
        sys.exit(f"error: {merged.stderr.strip()}")
    return merged.stdout


def conflicted(text: str) -> bool:
    return "\n<<<<<<< " in text


def carry(*, resolved: tuple[str, ...] = ()) -> None:
    """Merge each script's uncommitted edits into its descendants.

    Args:
        resolved: scripts whose conflicts you have settled; they are carried down, and not merged into again
    """
    stuck = {name for name in ["dqn", *PARENTS] if conflicted(read(name))}
    for child, parent in PARENTS.items():
        if parent in stuck:
            stuck.add(child)
        if child in stuck or child in resolved:
            continue
        text = merge(read(child), committed(parent), read(parent))
        for lender, names in BORROWED.items() if child == "rainbow" else ():
            for name in names if lender not in stuck and not conflicted(text) else ():
                # A borrowed definition is held equal, so the lender's text replaces one that has not been edited.
                text = text.replace(definitions(committed(lender))[name], definitions(read(lender))[name])
        if text != read(child):
            (ALGOS / f"{child}.py").write_text(text, encoding="utf-8")
            print(f"{parent}.py -> {child}.py")
        if conflicted(text):
            stuck.add(child)
    if marked := [name for name in ["dqn", *PARENTS] if conflicted(read(name))]:
        again = " ".join([*resolved, *marked])
        sys.exit(f"error: settle the conflicts marked in {', '.join(marked)}, then: carry --resolved {again}")


def check() -> None:
    """Fail if a shared definition or default has drifted, or is lost."""
    if problems := drift():
        sys.exit("\n".join(problems))
    print("The scripts differ only by their ideas.")


def diff(script: str, /) -> None:
    """Print a script's difference from its parent."""
    if Path(script).stem not in PARENTS:
        sys.exit(f"error: {script} has no parent; choose from {', '.join(PARENTS)}")
    print(difference(Path(script).stem), end="")


def docs() -> None:
    """Write each script's difference from its parent into its page."""
    for path, text in map(page, PARENTS):
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"carry": carry, "check": check, "diff": diff, "docs": docs})
