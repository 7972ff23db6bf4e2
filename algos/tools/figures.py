"""The figures of a comparison."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from .estimates import Aggregate, Curve
from .results import group_by

STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "savefig.dpi": 130,
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
}
COLORS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000"]  # Okabe and Ito's


def line_styles(labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    """One look for each method, to be used in every figure."""
    dashes = ["-", "--", ":", "-."]
    return {
        label: {"color": COLORS[i % len(COLORS)], "linestyle": dashes[i // len(COLORS) % len(dashes)]}
        for i, label in enumerate(sorted(set(labels)))
    }


@matplotlib.rc_context(STYLE)
def draw_curves(
    curves: Sequence[Curve], styles: dict[str, dict[str, Any]], by_time: bool, y_label: str, path: Path
) -> None:
    by_env = group_by(curves, lambda curve: curve.group.env_id)
    columns = len(by_env) if len(by_env) <= 3 else math.ceil(math.sqrt(len(by_env)))
    rows = math.ceil(len(by_env) / columns)
    width, entry_width = max(6.0, 4.0 * columns), 0.7 + 0.08 * max(map(len, styles))  # in inches
    legend_columns = min(len(styles), max(1, int(width / entry_width)))
    height = 3.0 * rows + 0.25 * math.ceil(len(styles) / legend_columns) + 0.2
    figure = Figure(figsize=(max(width, entry_width), height), layout="constrained")
    for place, (env_id, same_env) in enumerate(by_env.items()):
        axes = figure.add_subplot(rows, columns, place + 1)
        longest = max(curve.seconds.max(initial=0) for curve in same_env)
        unit, seconds = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 180 else ("seconds", 1)
        for curve in same_env:
            x, style = curve.seconds / seconds if by_time else curve.steps, styles[curve.group.label]
            axes.plot(x, curve.values.value, marker="o" if len(x) <= 12 else "", markersize=3, **style)
            axes.fill_between(x, curve.values.low, curve.values.high, color=style["color"], alpha=0.18, linewidth=0)
            if len(x) == 1:  # a band would have no width
                axes.vlines(x, curve.values.low, curve.values.high, color=style["color"], alpha=0.4)
        axes.set(title=env_id, xlabel=f"Wall time ({unit})" if by_time else "Agent steps")
        axes.set(ylabel="" if place % columns else y_label, xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        if not by_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, list(styles), loc="outside lower center", ncols=legend_columns, frameon=False)
    figure.savefig(path)


@matplotlib.rc_context(STYLE)
def draw_aggregates(aggregates: Sequence[Aggregate], styles: dict[str, dict[str, Any]], path: Path) -> None:
    by_suite = group_by(aggregates, lambda result: result.suite)
    heights = [0.9 + 0.3 * len(results) for results in by_suite.values()]
    width = 5.5 + 0.08 * max(len(result.label) for result in aggregates)
    figure = Figure(figsize=(width, sum(heights) + 0.2), layout="constrained")
    grid = figure.add_gridspec(len(by_suite), height_ratios=heights)
    for place, (suite, results) in enumerate(by_suite.items()):
        axes = figure.add_subplot(grid[place])
        for y, result in enumerate(results):
            color = styles[result.label]["color"]
            axes.hlines(y, result.iqm.low, result.iqm.high, color=color, alpha=0.4, linewidth=10)
            axes.plot(result.iqm.value, y, "o", color=color)
        axes.set_yticks(range(len(results)), [result.label for result in results])
        axes.set(title=f"{suite}: {results[0].environments} environments", ylim=(len(results) - 0.5, -0.5))
        axes.set(xlabel=f"IQM of final scores ({results[0].scale})")
    figure.savefig(path)
