"""The MinAtar study's figure and tables. Its runs take many hours, so their evaluations are kept in minatar.csv.

python -m docs.experiments.minatar                 draw what the file holds
python -m docs.experiments.minatar runs/minatar    first put that sweep's finished runs in the file
"""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
import tyro

from algos.tools import results, run_folder
from docs.experiments import style
from docs.experiments.common import Array

TABLE = Path(__file__).with_suffix(".csv")
SCRIPTS = ["dqn", "double_dqn", "dueling", "per", "c51", "qrdqn", "iqn", "rainbow", "pqn"]
STEPS, EPISODES, EVALUATIONS = 1_000_000, 30, 10
LAST = {"error": "eval/standard_error", "predicted": "eval/start_value", "earned": "eval/discounted_return"}
CURVE = [f"score_{(i + 1) * STEPS // EVALUATIONS // 1000}k" for i in range(EVALUATIONS)]

Row = dict[str, str]


def read_run(folder: Path) -> Row:
    """One run as a row: what it was, its last evaluation in full, and the score of each evaluation."""
    config, score = run_folder.read_config(folder), results.RETURNS["eval"]
    evaluations = list(filter(None, results.rows_with(score, results.read_lines(folder))))
    if (config["total_timesteps"], config["eval_episodes"], len(evaluations)) != (STEPS, EPISODES, EVALUATIONS):
        raise SystemExit(f"{folder} is not a run of {STEPS} steps with {EVALUATIONS} {EPISODES}-episode evaluations")
    row = {"game": config["env_id"].removeprefix("MinAtar/").removesuffix("-v0")}
    row["method"] = run_folder.read_json(folder / run_folder.SWEEP_FILE)["name"]
    row |= {"seed": str(config["seed"]), "hardware": config["hardware"]}
    row["code"] = run_folder.code_that_ran(folder, config["algorithm"])
    row |= {name: f"{evaluations[-1][metric]:.2f}" for name, metric in LAST.items()}
    return row | {name: f"{evaluation[score]:.2f}" for name, evaluation in zip(CURVE, evaluations, strict=True)}


def update(table: Path, studies: list[Path]) -> list[Row]:
    """The table's rows, after each finished run has been added to it, or has replaced the same seed's older row."""
    old = list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []
    new = [read_run(folder) for folder in results.find_folders(studies) if run_folder.is_finished(folder)]
    by_run = {(row["game"], row["method"], int(row["seed"])): row for row in old + new}
    rows = [by_run[key] for key in sorted(by_run)]
    if new:
        with table.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    return rows


def curves(rows: list[Row]) -> dict[str, dict[str, Array]]:
    """By game and method, the scores as (seeds, evaluations). A game needs DQN and something to set against it."""
    scores: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        scores[row["game"]][row["method"]].append([float(row[name]) for name in CURVE])
    compared = {game: own for game, own in scores.items() if "dqn" in own and len(own) > 1}
    return {game: {method: np.array(runs) for method, runs in own.items()} for game, own in compared.items()}


def side(own: Array, other: Array) -> str:
    """An arrow if every seed lies beyond every seed of the other. With three each, luck gives one time in ten."""
    enough = min(len(own), len(other)) >= 3
    return " ↑" if enough and own.min() > other.max() else " ↓" if enough and own.max() < other.min() else ""


def scores_table(methods: dict[str, Array], names: list[str]) -> list[str]:
    """Markdown rows for those of the named methods that have run, each set against the first."""
    lines = ["| | At the end | Mean | Over the run | Mean |", "|---|---|---|---|---|"]
    for name in filter(methods.__contains__, names):
        cells = [f"`{name}`"]
        for count in (1, EVALUATIONS):
            seeds, first = (methods[method][:, -count:].mean(axis=1) for method in (name, names[0]))
            cells += [", ".join(f"{seed:.1f}" for seed in seeds), f"{seeds.mean():.1f}{side(seeds, first)}"]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def values_table(rows: list[Row]) -> list[str]:
    """Markdown rows of what each script predicts from the start of an episode, and what it then earns."""
    lines = ["| | Predicted | Earned | Ratio |", "|---|---|---|---|"]
    for name in SCRIPTS:
        if own := [(float(row["predicted"]), float(row["earned"])) for row in rows if row["method"] == name]:
            cells = [", ".join(f"{seed:.1f}" for seed in column) for column in zip(*own, strict=True)]
            lines.append(f"| `{name}` | {' | '.join(cells)} | {np.divide(*np.sum(own, axis=0)):.2f} |")
    return lines


def tables(rows: list[Row]) -> dict[str, str]:
    """Each table of docs/scores.md, by title."""
    made = {}
    for game, methods in curves(rows).items():
        made[f"{game}, scores"] = scores_table(methods, SCRIPTS)
        made[f"{game}, values"] = values_table([row for row in rows if row["game"] == game])
        if "rainbow" in methods and (variants := [name for name in methods if name.startswith("rainbow-")]):
            made[f"{game}, ablation"] = scores_table(methods, ["rainbow", *variants])
    return {title: "\n".join(lines) for title, lines in made.items()}


def draw(rows: list[Row]) -> None:
    """A row of panels for each game: each script against DQN."""
    games = curves(rows)
    figure, panels = style.panels(len(SCRIPTS), rows=len(games))
    steps = np.linspace(0, STEPS / 1e6, EVALUATIONS + 1)[1:]
    for (game, methods), row in zip(games.items(), np.reshape(np.array(panels), (len(games), -1)), strict=True):
        for name, axes in zip(SCRIPTS, row, strict=True):
            if name in methods:
                style.band(axes, steps, methods[name], style.BLUE, name)
            count = len(methods.get(name, ()))
            seeds = f"{count} seed{'s' * (count != 1)}" if count else "not run"
            axes.text(0.95, 0.03, seeds, transform=axes.transAxes, ha="right")
            axes.plot(steps, np.median(methods["dqn"], axis=0), **style.EXACT)
            axes.set(xlim=(0, 1), xticks=[0, 1], xticklabels=["0", "1M"])
            axes.set(ylim=(0, 1.05 * max(runs.max() for runs in methods.values())), ylabel=f"score on {game}")
            axes.set_title(name if row[0] is panels[0] else "", fontsize=9)
            axes.label_outer()
    figure.supxlabel("Steps. The median and the range of the seeds; dashes are DQN's median.", fontsize=9)
    style.save(figure, "minatar")


def main(studies: tyro.conf.Positional[tuple[Path, ...]] = ()) -> None:
    rows = update(TABLE, list(studies))
    print(*(f"{title}\n\n{table}\n" for title, table in tables(rows).items()), sep="\n")
    draw(rows)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
