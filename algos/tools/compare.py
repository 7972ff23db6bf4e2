"""Turn run folders into learning curves, a table of final scores and an aggregate, with 95% bootstrap intervals.

    python algos/tools/compare.py runs/study

Only runs that differ in nothing but the seed are averaged. Whatever is left out is listed under the tables.
"""

import csv
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

if not __package__:  # started as a file: stand in for the package, so that relative imports find the files beside it
    __package__, __path__ = __name__, [str(Path(__file__).resolve().parent)]

from . import estimates, figures, results
from .results import note

TITLES = {results.RETURNS["eval"]: "Evaluation return", results.RETURNS["train"]: "Training return"}
ENVIRONMENT = {"max_episode_steps", "env_kwargs", "atari"}  # the settings that change the problem, not the method


@dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]]
    """run folders, or folders with runs at any depth"""
    out: Path | None = None
    """where the figures and tables go; by default `comparison` in the first folder"""
    returns: Literal["eval", "train"] = "eval"
    """the returns of evaluations, or of the episodes played while training"""
    metric: str | None = None
    """any logged metric to use instead of the returns, such as losses/q_values or one of your own"""
    last: float = 0.1
    """a run's final score is its mean over this last share of its steps; 0 is its last value alone"""
    bins: int = 100
    """curves are means over this many stretches of steps; fewer are smoother"""
    format: Literal["png", "pdf", "svg"] = "png"
    """the figures' file type"""
    unfinished: bool = False
    """also draw unfinished runs; a curve then ends with its shortest run"""
    per_env_settings: bool = False
    """let the aggregate include methods whose settings differ from one environment to the next"""
    allow_code_changes: bool = False
    """average runs even if their script was edited in between"""

    @property
    def key(self) -> str:
        return results.RETURNS[self.returns] if self.metric is None else self.metric

    @property
    def title(self) -> str:
        return TITLES.get(self.key, self.key)


# Tables


def format_estimate(estimate: estimates.Estimate) -> str:
    value, low, high = map(float, estimate)
    decimals = 0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2 if abs(value) >= 1 else 3
    style = ".3g" if 0 < abs(value) < 0.01 else f".{decimals}f"  # a small loss is not 0.000
    return f"{value:{style}}" + ("" if math.isnan(low) else f" [{low:{style}}, {high:{style}}]")


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*|<$~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.splitlines()))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[escape_markdown(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def csv_cell(value: Any) -> str:
    if isinstance(value, str):  # a spreadsheet would run a name such as =A1 as a formula
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if math.isnan(value) else str(round(value)) if abs(value) >= 1e6 else f"{value:.6g}"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *(map(csv_cell, row) for row in rows)])


# The three results


def save_curves(groups: Sequence[results.Group], out: Path, args: Args) -> None:
    curves = [estimates.mean_curve(group) for group in groups]
    for group in (curve.group for curve in curves if not len(curve.steps)):
        note(f"Drew no curve for {group.label} on {group.env_id}: its seeds share no stretch of steps.")
    styles = figures.line_styles([group.label for group in groups])
    for name, column, by_time in [("curves_steps", "global_step", False), ("curves_time", "seconds", True)]:
        figures.draw_curves(curves, styles, by_time, args.title, out / f"{name}.{args.format}")
        rows = (
            (curve.group.env_id, curve.group.label, len(curve.group.runs), *point)
            for curve in curves
            for point in zip(curve.seconds if by_time else curve.steps, *curve.values, strict=True)
        )
        write_csv(out / f"{name}.csv", ["env_id", "method", "seeds", column, "mean", "low", "high"], rows)


def save_scores(groups: Sequence[results.Group], out: Path, args: Args) -> str:
    """Returns the report's section."""
    scored = [group for group in groups if len(group.scores)]
    rows = [(g.env_id, g.label, len(g.scores), g.settings["total_timesteps"]) for g in scored]
    means = [estimates.mean(group.scores) for group in scored]
    header = ["env_id", "method", "seeds", "total_timesteps", "mean", "low", "high"]
    write_csv(out / "scores.csv", header, ((*row, *mean) for row, mean in zip(rows, means, strict=True)))
    each_run = ((g.env_id, g.label, run.seed, run.score) for g in scored for run in g.runs if run.score is not None)
    write_csv(out / "runs.csv", ["env_id", "method", "seed", "score"], each_run)
    table = markdown_table(
        ["Environment", "Method", "Seeds", "Steps", "Score"],
        ((*row[:3], f"{row[3]:,}", format_estimate(mean)) for row, mean in zip(rows, means, strict=True)),
    )
    window = f"over the last {args.last * 100:g}% of steps" if args.last else "at the end"
    return f"## Final scores\n\n{escape_markdown(args.title)} {window}: mean over seeds [95% interval].\n\n{table}"


def save_aggregates(groups: Sequence[results.Group], out: Path, args: Args) -> list[str]:
    """Returns the report's sections, one for each suite. Only returns have a scale to be pooled on."""
    aggregates = estimates.aggregate(groups, args.per_env_settings) if args.key in TITLES else []
    if not aggregates:
        for stale in (out / "iqm.csv", out / f"iqm.{args.format}"):
            stale.unlink(missing_ok=True)
        return []
    styles = figures.line_styles([group.label for group in groups])
    figures.draw_aggregates(aggregates, styles, out / f"iqm.{args.format}")
    header = ["suite", "scale", "method", "environments", "runs", "iqm", "low", "high"]
    write_csv(out / "iqm.csv", header, ((*result[:-1], *result.iqm) for result in aggregates))
    sections = []
    for suite, same in results.group_by(aggregates, lambda result: result.suite).items():
        rows = ((result.label, result.environments, result.runs, format_estimate(result.iqm)) for result in same)
        table = markdown_table(["Method", "Environments", "Runs", "IQM"], rows)
        caption = f"Interquartile mean of normalised scores ({same[0].scale}) [95% interval]."
        sections.append(f"## Across environments: {suite}\n\n{caption}\n\n{table}")
    return sections


def caveats(groups: Sequence[results.Group]) -> Iterable[str]:
    """What a reader should know before trusting the figures."""
    if single := sum(len(group.scores) == 1 for group in groups):
        yield f"{single} of the scores come from one seed, so they and any IQM that uses them have no interval."
    for env_id, same_env in results.group_by(groups, lambda group: group.env_id).items():
        if len({group.settings["total_timesteps"] for group in same_env}) > 1:
            yield f"The methods on {env_id} trained for different numbers of steps."
        if len(hardware := {run.hardware for group in same_env for run in group.runs}) > 1:
            yield f"Wall times on {env_id} come from different hardware: {', '.join(sorted(hardware))}."
    games = {group.env_id: game for group in groups if (game := group.settings.get("atari.game"))}
    for name, same in results.group_by(groups, lambda group: games.get(group.env_id, group.env_id)).items():
        keys = results.differing([group.settings for group in same])
        if rules := sorted(key for key in keys if key.partition(".")[0] in ENVIRONMENT):
            sides = defaultdict(list)
            for group in same:
                sides[", ".join(f"{key}={group.settings.get(key)!r}" for key in rules)].append(group.label)
            who = "; ".join(f"{values} for {', '.join(labels)}" for values, labels in sides.items())
            yield f"The scores on {name} are not comparable, as the environments differ: {who}."


def compare(args: Args) -> None:
    if not (args.folders and args.bins >= 1 and 0 <= args.last <= 1):
        raise ValueError("give at least one folder, --bins of at least 1, and --last from 0 to 1")
    if args.metric is not None and args.returns != "eval":
        raise ValueError("give --metric or --returns, not both")
    results.NOTES.clear()
    runs, folders = [], results.find_folders(args.folders)
    for folder in folders:
        try:
            options = (args.key, args.bins, args.last, args.unfinished, args.allow_code_changes)
            runs.append(results.read_run(folder, *options))
        except (ValueError, OSError, SyntaxError) as reason:
            note(f"Left out {folder}: {reason}.")
    if not runs:
        if args.metric is not None and (names := results.metric_names(folders)) and args.metric not in names:
            raise ValueError(f"no run logged {args.metric!r}; the metrics are {', '.join(names)}")
        raise ValueError("\n".join([f"no runs to compare in {', '.join(map(str, args.folders))}", *results.NOTES]))
    groups = results.make_groups(runs)

    out = args.out or args.folders[0] / "comparison"
    out.mkdir(parents=True, exist_ok=True)
    save_curves(groups, out, args)
    sections = [save_scores(groups, out, args), *save_aggregates(groups, out, args)]
    if notes := [*results.NOTES, *caveats(groups)]:
        sections.append("## Notes\n\n" + "\n".join(f"- {escape_markdown(text)}" for text in notes))
    report = "\n\n".join(sections) + "\n"
    (out / "scores.md").write_text(report, encoding="utf-8")
    print(f"{report}\nFigures and tables are in {out}")


def main(argv: Sequence[str]) -> None:
    try:
        compare(tyro.cli(Args, args=argv, description=__doc__))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
