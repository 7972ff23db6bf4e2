"""Means over seeds and interquartile means over environments, with 95% bootstrap intervals.

The aggregate is that of Agarwal et al. 2021, "Deep reinforcement learning at the edge of the statistical precipice".
"""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from .results import Group, differing, group_by, note

RESAMPLES = 2000


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray  # NaN where one seed gives no interval
    high: np.ndarray


class Curve(NamedTuple):
    group: Group
    steps: np.ndarray
    seconds: np.ndarray  # the mean time at which the seeds reached those steps
    values: Estimate


class Aggregate(NamedTuple):
    suite: str
    scale: str
    label: str
    environments: int
    runs: int
    iqm: Estimate


def bootstrap(strata: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]) -> Estimate:
    """A statistic of all strata together. Seeds, the last axis, are resampled within each stratum."""

    def pooled(*samples: np.ndarray, axis: int) -> np.ndarray:
        return statistic(np.concatenate(samples, axis=axis), axis=axis)

    value = pooled(*strata, axis=-1)
    if min(stratum.shape[-1] for stratum in strata) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    result = stats.bootstrap(strata, pooled, n_resamples=RESAMPLES, axis=-1, method="percentile", rng=0)
    return Estimate(value, *result.confidence_interval)


def mean(values: np.ndarray) -> Estimate:
    return bootstrap([values], np.mean)


def interquartile_mean(scores_by_env: Sequence[np.ndarray]) -> Estimate:
    return bootstrap(scores_by_env, lambda scores, axis: stats.trim_mean(scores, 0.25, axis=axis))


def mean_curve(group: Group) -> Curve:
    """The mean over all seeds, as far as all of them got. A seed with no value in a bin is interpolated there."""
    curves = [run.curve for run in group.runs]
    bins = np.unique(np.concatenate([curve.bins for curve in curves]))
    shared = bins[(bins >= max(c.bins[0] for c in curves)) & (bins <= min(c.bins[-1] for c in curves))]
    steps, seconds, values = np.stack(  # each (bins, seeds)
        [[np.interp(shared, c.bins, column) for column in (c.steps, c.seconds, c.values)] for c in curves], axis=-1
    )
    estimate = mean(values) if len(shared) else Estimate(*np.empty((3, 0)))
    return Curve(group, steps.mean(axis=1), seconds.mean(axis=1), estimate)


def atari_scales() -> dict[str, tuple[float, float]]:
    """Each game's random and human score."""
    lines = Path(__file__).with_name("atari_human_random.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in rows}


def scale_of(groups: Sequence[Group]) -> tuple[float, float]:
    """The returns that count as 0 and as 1 in the environment of these groups."""
    if game := groups[0].settings.get("atari.game"):
        if scale := atari_scales().get(game):
            return scale
        raise ValueError("no human score is known for it")
    seen = np.concatenate([run.curve.values for group in groups for run in group.runs] + [g.scores for g in groups])
    if seen.min() == seen.max():
        raise ValueError("all its returns are equal, so it has no scale")
    return seen.min(), seen.max()


def aggregate(groups: Sequence[Group], per_env_settings: bool) -> list[Aggregate]:
    """The IQM of normalised final scores, for each suite of several environments and each method that covers it."""
    results = []
    scored = [group for group in groups if len(group.scores)]
    for suite, members in sorted(group_by(scored, lambda group: group.runs[0].suite).items()):
        by_env = group_by(members, lambda group: group.env_id)
        if len(by_env) < 2:
            continue
        scales = {}
        for env_id, same_env in by_env.items():
            try:
                scales[env_id] = scale_of(same_env)
            except ValueError as error:
                note(f"Left {env_id} out of the IQM: {error}.")
        scale = "0 = random, 1 = human" if "atari.game" in members[0].settings else "0 = lowest, 1 = highest seen"
        usable = [group for group in members if group.env_id in scales]
        for label, own in sorted(group_by(usable, lambda group: group.label).items()):
            if missing := sorted(scales.keys() - {group.env_id for group in own}):
                note(f"Left {label} out of the IQM ({suite}): it has no score on {', '.join(missing)}.")
                continue
            if varied := ", ".join(sorted(differing([group.settings for group in own]) - {"env_id", "atari.game"})):
                reason = f"its environments differ in {varied}"
                if not per_env_settings:
                    note(f"Left {label} out of the IQM ({suite}): {reason} (--per-env-settings accepts that).")
                    continue
                note(f"The IQM ({suite}) includes {label}, though {reason}.")
            scores = [(group.scores - scales[group.env_id][0]) / np.diff(scales[group.env_id]) for group in own]
            if len({len(seeds) for seeds in scores}) > 1:
                note(f"The IQM ({suite}) of {label} gives more weight to the environments with more seeds.")
            results.append(Aggregate(suite, scale, label, len(own), sum(map(len, scores)), interquartile_mean(scores)))
    return results
