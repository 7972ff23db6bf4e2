"""The look that all figures share, and one way to sum up seeds: their median, and their whole range."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

BLUE, ORANGE, GREEN, PINK = COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7"  # safe for colour-blind readers
EXACT: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}  # for what is known, not learned


def panels(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    matplotlib.rc("axes", titlesize=10, titleweight="bold", titlelocation="left", labelsize=9)
    matplotlib.rc("axes.spines", top=False, right=False)
    matplotlib.rc("legend", frameon=False, fontsize=8.5)
    matplotlib.rc("font", size=8.5)
    figure = Figure(figsize=(9, 0.9 + 2.2 * rows), dpi=100, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def band(axes: Axes, x: ArrayLike, runs: ArrayLike, colour: str, label: str, **line: Any) -> None:
    """Draw runs (seeds, points). The range of five seeds is a 94% confidence interval for the median."""
    low, middle, high = np.quantile(np.asarray(runs), [0, 0.5, 1], axis=0)
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.plot(x, middle, color=colour, label=label, **line)


def spread(seeds: ArrayLike) -> str:
    """The same summary in words."""
    return "{1:.4g} ({0:.4g} to {2:.4g})".format(*np.quantile(np.asarray(seeds), [0, 0.5, 1]))


def save(figure: Figure, name: str) -> None:
    path = Path(__file__).parents[1] / "figures" / f"{name}.png"
    figure.savefig(path)
    print(f"Saved {path}")
