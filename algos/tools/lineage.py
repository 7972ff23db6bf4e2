"""Keep the scripts of the lineage in step: each differs from its parent by one idea, and by nothing else.

Edit shared code in the topmost script that has it, then, before you commit:

    python algos/tools/lineage.py carry       merge the uncommitted edits into every descendant
    python algos/tools/lineage.py check       fail if a shared definition has drifted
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

import tyro

ALGOS = Path(__file__).resolve().parents[1]

# Parents come before their children.
PARENTS = {"double_dqn": "dqn", "dueling": "double_dqn", "per": "double_dqn", "c51": "dqn", "qrdqn": "c51"}
PARENTS |= {"rainbow": "c51"}

# The definitions that a script's idea changes. It may also add or drop definitions, and give flags other defaults.
CHANGES = {
    "double_dqn": "td_target compute_loss",
    "dueling": "QNetwork.__init__ QNetwork.forward",
    "per": "FIXED_BY_REPLAY compute_loss Agent.__init__ Agent._loss Agent.learn",
    "c51": "Args.__post_init__ FIXED_BY_MODEL QNetwork.__init__ QNetwork.forward QNetwork.greedy compute_loss "
    "Run.log_training",
    "qrdqn": "Args.__post_init__ FIXED_BY_MODEL QNetwork.__init__ QNetwork.forward QNetwork.greedy compute_loss "
    "Run.log_training",
    "rainbow": "Args.__post_init__ FIXED_BY_MODEL FIXED_BY_REPLAY make_encoder QNetwork.__init__ QNetwork.forward "
    "QNetwork.expectation Batch.rewards Batch.discounts compute_loss Replay.__init__ Replay.add Replay.transitions "
    "epsilon_at Agent.__init__ Agent._loss Agent.learn",
}

# What rainbow.py takes, to the letter, from scripts that are not its parent.
BORROWED = {"per": ["find_in_table", "PrioritizedReplay", "Agent.learn"], "dqn": ["td_loss"]}


def read(name: str) -> str:
    return (ALGOS / f"{name}.py").read_text(encoding="utf-8")


def definitions(source: str) -> dict[str, str]:
    """The text of each function, constant and class, and of each member of a class as `Class.member`."""
    lines, found = source.splitlines(keepends=True), {}

    def visit(nodes: list[ast.stmt], prefix: str) -> None:
        for node in nodes:
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    start = min(part.lineno for part in [node, *node.decorator_list])
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                    start = node.lineno
                case _:
                    continue
            found[prefix + name] = "".join(lines[start - 1 : node.end_lineno])
            if isinstance(node, ast.ClassDef):
                visit(node.body, f"{name}.")

    visit(ast.parse(source).body, "")
    return found


def drift() -> list[str]:
    """Every way in which the scripts depart from CHANGES and BORROWED."""
    problems = []
    for child, parent in PARENTS.items():
        ours, theirs = definitions(read(child)), definitions(read(parent))
        classes = {name.partition(".")[0] for name in ours if "." in name}  # compared member by member
        for found in (ours, theirs):
            found.update({name: re.sub(r" = .*  #", " #", text) for name, text in found.items() if "Args." in name})
        changed = {name for name in ours.keys() & theirs.keys() - classes if ours[name] != theirs[name]}
        expected = set(CHANGES[child].split())
        problems += [f"{child}.py: {name} has drifted from {parent}.py" for name in sorted(changed - expected)]
        problems += [f"{child}.py: {name} is in CHANGES, but is unchanged" for name in sorted(expected - changed)]
    rainbow = definitions(read("rainbow"))
    for lender, names in BORROWED.items():
        lent = definitions(read(lender))
        problems += [
            f"rainbow.py: {name} has drifted from {lender}.py" for name in names if rainbow[name] != lent[name]
        ]
    return problems


def difference(child: str) -> str:
    """The unified diff from the parent, less the opening docstring, with hunks named by their definition."""
    texts = [read(name)[read(name).index("\nimport ") :] for name in (PARENTS[child], child)]
    for name in ["find_in_table", "PrioritizedReplay"] if child == "rainbow" else []:
        borrowed = definitions(read(child))[name]
        texts[1] = texts[1].replace(borrowed, borrowed.partition("\n")[0] + " ...  # as in per.py\n")
    before, after = (text.splitlines() for text in texts)
    lines = []
    for line in list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]:
        if hunk := re.match(r"@@ -\S+ \+(\d+)", line):
            above = [text for text in after[: int(hunk[1]) + 1] if re.match(r"(class|def) |[A-Z_]+ =", text)]
            line = "@@ " + (re.split(r"[(:]| =", above[-1])[0] if above else "imports")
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
    """Fail if a shared definition has drifted."""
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
