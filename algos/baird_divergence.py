# /// script
# requires-python = ">=3.11"
# dependencies = ["matplotlib>=3.11", "numpy>=2.4", "pydantic>=2.12", "tyro>=1.0.17", "wandb>=0.32"]
# ///
"""Baird's counterexample (Sutton and Barto, 2nd edition, chapter 11): the deadly triad in seven states.

Every reward is 0, so every true value is 0, and the linear model v(s) = x(s)·w can say so. Yet TD learning,

    w += α · ρ · (γ·v(s') − v(s)) · x(s),

sends w to infinity. It takes bootstrapping, function approximation and off-policy data together, as in DQN.
Raising v(s) towards γ·v(7) raises a shared weight that counts twice in v(7), and state 7 is corrected too rarely.

    python algos/baird_divergence.py
    python algos/baird_divergence.py --tdc --emphatic --layer-norm --target-network-frequency 10 100
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count, repeat
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

Array = NDArray[Any]  # shapes: S states, W weights, H hidden units
Learner = Iterator[tuple[Array, Array]]  # the weights (W) and the values (S): at the start, then after each update
Steps = Annotated[int, Field(ge=1, le=10**9)]


class Args(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Baird's counterexample: off-policy TD learning with a linear model diverges on seven states. Then, the cures."""

    steps: Steps = 1000  # updates after which the weights are shown; an expected update is a sweep over all states
    long_steps: Steps = 20_000  # updates after which a method is judged, as some grow for a while and then settle
    table_steps: Steps = 500_000  # the same for the table ("no approximation"), which is slow to converge
    seed: NonNegativeInt = 1  # fixes the sampled updates and the networks' first weights
    learning_rate: PositiveFloat = 0.01  # the step size; TDC and emphatic TD keep the book's
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.99  # discount per step
    tdc: bool = False  # add TDC, which follows the true gradient of the projected Bellman error
    emphatic: bool = False  # add emphatic TD, which weights each state by how much the others bootstrap from it
    layer_norm: bool = False  # add a small network: plain, with LayerNorm, and with LayerNorm and an l2 penalty
    target_network_frequency: tuple[PositiveInt, ...] = ()  # add a target network for each period, in updates
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = Field(default_factory=lambda: os.getenv("WANDB_PROJECT", "dqn-lineage"))  # its project
    wandb_entity: str | None = None  # its team
    run_dir: Path | None = None  # a new or empty folder for the results; by default a new one under runs/

    def __init__(self, **flags: Any) -> None:
        try:
            super().__init__(**flags)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise Refusal(f"--{str(error['loc'][0]).replace('_', '-')}: {error['msg']}") from invalid


FEATURES = np.array(  # (S, W); states 1 to 6 are worth 2·w_i + w_8, and state 7 is worth w_7 + 2·w_8
    [
        [2, 0, 0, 0, 0, 0, 0, 1],
        [0, 2, 0, 0, 0, 0, 0, 1],
        [0, 0, 2, 0, 0, 0, 0, 1],
        [0, 0, 0, 2, 0, 0, 0, 1],
        [0, 0, 0, 0, 2, 0, 0, 1],
        [0, 0, 0, 0, 0, 2, 0, 1],
        [0, 0, 0, 0, 0, 0, 1, 2.0],
    ]
)
START = np.array([1, 1, 1, 1, 1, 1, 10, 1.0])
# The *solid* action leads to state 7, the *dashed* one to any other. So a policy is its distribution of next states.
TARGET = np.array([0, 0, 0, 0, 0, 0, 1.0])  # always solid
BEHAVIOUR = np.full(7, 1 / 7)  # solid one time in 7


def transitions(seed: int) -> Iterator[tuple[int, float, int]]:
    """The behaviour policy's walk: a state, the importance ratio ρ (7 after solid, 0 after dashed), the next state."""
    rng = np.random.default_rng(seed)
    next_state = int(rng.integers(7))
    while True:
        state, next_state = next_state, int(rng.integers(7))
        yield state, TARGET[next_state] / BEHAVIOUR[next_state], next_state


def td(alpha: float, gamma: float, seed: int) -> Learner:
    """Semi-gradient off-policy TD, which diverges."""
    w = START
    for state, rho, next_state in transitions(seed):
        yield w, (v := FEATURES @ w)
        w = w + alpha * rho * (gamma * v[next_state] - v[state]) * FEATURES[state]


def expected_td(
    alpha: float, gamma: float, x: Array = FEATURES, w: Array = START, acting: Array = BEHAVIOUR, policy: Array = TARGET
) -> Learner:
    """The same update, averaged over all transitions. It diverges too, so noise is not to blame."""
    while True:
        yield w, (v := x @ w)
        w = w + alpha * (acting * (gamma * (policy @ v) - v)) @ x  # a state counts as often as `acting` visits it


# The cures. Taking away a leg of the triad needs only other arguments to `expected_td`: see `methods`.
# The functions below keep all three legs, and change the update.


def target_network(alpha: float, gamma: float, period: int) -> Learner:
    """DQN's cure: bootstrap from values that stand still for `period` updates."""
    w = START
    for step in count():
        yield w, (v := FEATURES @ w)
        if step % period == 0:
            target = gamma * (TARGET @ v)
        w = w + alpha * (BEHAVIOUR * (target - v)) @ FEATURES


def tdc(alpha: float, beta: float, gamma: float, shares: Iterator[Array]) -> Learner:
    """Add the part of the gradient that TD ignores: the target moves with w too."""
    w, helper = START, np.zeros(8)  # the helper's weights learn to predict the TD error
    for share in shares:  # (S): how much each state counts in this update
        yield w, (v := FEATURES @ w)
        td_error, predicted = gamma * (TARGET @ v) - v, FEATURES @ helper
        w = w + alpha * (share * td_error - gamma * (share @ predicted) * TARGET) @ FEATURES
        helper = helper + beta * (share * (td_error - predicted)) @ FEATURES


def emphatic_td(alpha: float, gamma: float) -> Learner:
    """A state inherits the emphasis of those that bootstrap from it. Sampled, this is too noisy to converge."""
    w, emphasis = START, BEHAVIOUR
    while True:
        yield w, (v := FEATURES @ w)
        w = w + alpha * (emphasis * (gamma * (TARGET @ v) - v)) @ FEATURES
        emphasis = BEHAVIOUR + gamma * emphasis.sum() * TARGET


def network(alpha: float, gamma: float, seed: int, layer_norm: bool = False, l2: float = 0) -> Learner:
    """v = ReLU(LayerNorm(x·M))·w, with an ℓ2 penalty on w (after Gallici et al. 2025, arXiv:2407.04811)."""
    rng = np.random.default_rng(seed)
    m, w = rng.normal(0, 8**-0.5, (8, 16)), rng.normal(0, 16**-0.5, 16)
    while True:
        z = FEATURES @ m  # (S, H)
        if layer_norm:  # however M grows, the hidden units cannot
            z = (z - z.mean(1, keepdims=True)) / (std := np.sqrt(z.var(1, keepdims=True) + 1e-5))
        yield np.append(m, w), (v := z.clip(0) @ w)
        error = BEHAVIOUR * (gamma * (TARGET @ v) - v)
        back = np.outer(error, w) * (z > 0)  # backpropagation, by hand
        if layer_norm:
            back = (back - back.mean(1, keepdims=True) - z * (back * z).mean(1, keepdims=True)) / std
        m, w = m + alpha * FEATURES.T @ back, w + alpha * (error @ z.clip(0) - l2 * w)


def methods(args: Args) -> dict[str, Learner]:
    alpha, gamma, seed = args.learning_rate, args.gamma, args.seed
    chosen = {
        "triad, sampled": td(alpha, gamma, seed),
        "triad, expected": expected_td(alpha, gamma),
        "no bootstrapping": expected_td(alpha, gamma=0),  # the target is the real return, which is always 0
        "no approximation": expected_td(alpha, gamma, x=np.eye(7), w=FEATURES @ START),
        "on-policy (behaviour)": expected_td(alpha, gamma, policy=BEHAVIOUR),
        "on-policy (target)": expected_td(alpha, gamma, acting=TARGET),
    }
    chosen |= {f"target period {n}": target_network(alpha, gamma, n) for n in args.target_network_frequency}
    if args.tdc:
        chosen["TDC, sampled"] = tdc(0.005, 0.05, gamma, (rho * np.eye(7)[s] for s, rho, _ in transitions(seed)))
        chosen["TDC, expected"] = tdc(0.005, 0.05, gamma, repeat(BEHAVIOUR))
    if args.emphatic:
        chosen["emphatic TD"] = emphatic_td(0.03, gamma)
    if args.layer_norm:
        chosen["network"] = network(alpha, gamma, seed)
        chosen["network, LayerNorm"] = network(alpha, gamma, seed, layer_norm=True)
        chosen["network, LayerNorm, l2"] = network(alpha, gamma, seed, layer_norm=True, l2=0.1)
    return chosen


METRICS = "weight_norm", "value_error", "bellman_error"


@np.errstate(over="ignore", invalid="ignore")  # overflow is a result here, and reads as inf
def measure(name: str, args: Args) -> dict[str, Array]:
    """Run a method, and keep its weights and errors at some of the steps. Errors are root mean squares over states."""
    end = max(args.steps, args.table_steps if name == "no approximation" else args.long_steps)
    kept = set(np.r_[np.linspace(0, args.steps, 1001), np.geomspace(1, end, 500)].round().astype(int).tolist())
    rows = [(step, *now) for step, now in zip(range(end + 1), methods(args)[name], strict=False) if step in kept]
    steps, weights, values = map(np.array, zip(*rows, strict=True))
    policy = BEHAVIOUR if name == "on-policy (behaviour)" else TARGET
    bellman = args.gamma * (values @ policy)[:, None] - values  # the features span all values: no projection
    squares = np.array([np.sum(weights**2, 1), np.mean(values**2, 1), np.mean(bellman**2, 1)])
    roots = np.where(np.isnan(squares), np.inf, np.sqrt(squares))
    return {"step": steps, "weights": weights} | dict(zip(METRICS, roots, strict=True))


def verdict(run: dict[str, Array]) -> str:
    norms, progress = run["weight_norm"], run["step"] / run["step"][-1]
    if norms[-1] > 100 * norms[0]:
        return "diverged" if np.isfinite(norms[-1]) else "diverged (overflow)"
    if run["value_error"][progress > 0.9].max() < 0.05:  # for a while, as some swing through 0
        return "converged"
    return "still growing" if norms[-1] > 1.01 * norms[progress <= 0.5].max() else "bounded"


def main(args: Args) -> None:
    folder, tracker = start_run(args)
    runs = {name: measure(name, args) for name in methods(args)}

    print(f"{f'after {args.steps} updates':22}", *(f"{f'w{i}':>9}" for i in range(1, 9)))
    for name in ("triad, sampled", "triad, expected"):
        (weights,) = runs[name]["weights"][runs[name]["step"] == args.steps]
        print(f"{name:22}", *(f"{w:9.{'1f' if abs(w) < 1e7 else '2g'}}" for w in weights))
    print(f"\n{'':22}", *(f"{metric:>19}" for metric in METRICS))
    print(f"{'':22}", *[f"{args.steps:9} {'end':>9}"] * 3, "    end at")
    for name, run in runs.items():
        columns = (f"{run[metric][run['step'] == args.steps][0]:9.4g} {run[metric][-1]:9.3g}" for metric in METRICS)
        print(f"{name:22}", *columns, f"{run['step'][-1]:10} ", verdict(run))

    if tracker:
        rows: dict[int, dict[str, float]] = {}
        for name, run in runs.items():
            for index, step in enumerate(run["step"].tolist()):
                rows.setdefault(step, {}).update({f"{metric}/{name}": run[metric][index] for metric in METRICS})
        for step in sorted(rows):
            tracker.log(rows[step] | {"global_step": step})
        tracker.finish()
    plot(runs, args.steps).savefig(folder / "plot.png")
    print(f"\nSaved plot.png in {folder}")


def plot(runs: dict[str, dict[str, Array]], steps: int) -> Figure:
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    top, bottom = np.ravel(figure.subfigures(2, squeeze=False))
    states, *panels = top.subplots(1, 3, width_ratios=[1.9, 1, 1])
    draw_states(states)
    for axes, name in zip(panels, ("triad, sampled", "triad, expected"), strict=True):
        weights = runs[name]["weights"][shown := runs[name]["step"] <= steps].clip(-1e100, 1e100)
        for label, columns, colour in ("w₁…w₆", slice(6), "C0"), ("w₇", 6, "C2"), ("w₈", 7, "C3"):
            axes.plot(runs[name]["step"][shown], weights[:, columns], colour, linewidth=1)
            axes.annotate(f" {label}", (steps, weights[-1, columns].mean()), color=colour, va="center")
        axes.set(title=name, xlabel="updates", ylabel="weights", xlim=(0, 1.3 * steps))
    errors = bottom.subplots()
    errors.set(xlabel="updates", ylabel="value error", xscale="log", yscale="log", ylim=(3e-3, 1e4))
    for index, (name, run) in enumerate(runs.items()):
        errors.plot(run["step"], run["value_error"].clip(max=1e100), "-" if index < 6 else "--", label=name)
    errors.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def draw_states(axes: Axes) -> None:
    circle = {"boxstyle": "circle", "facecolor": "white"}
    arrow = {"arrowstyle": "-|>", "shrinkA": 26, "shrinkB": 26, "color": "black"}
    for i, digit in enumerate("₁₂₃₄₅₆"):
        axes.text(i, 2, f"{i + 1}\n2w{digit}+w₈", ha="center", va="center", size=9, bbox=circle)
        axes.annotate("", (2.5, 0), (i, 2), arrowprops=arrow)
        axes.annotate("", (i, 2), (i, 3), arrowprops=arrow | {"shrinkA": 0, "linestyle": "--"})
    axes.text(2.5, 0, "7\nw₇+2w₈", ha="center", va="center", size=9, bbox=circle)
    axes.annotate(
        "",
        (2.85, -0.3),
        (2.85, 0.1),
        arrowprops={"arrowstyle": "-|>", "connectionstyle": "arc3,rad=-1.6", "color": "black"},
    )
    axes.text(2.5, 3.1, "dashed, from any state: 6 times in 7 in the data", ha="center")
    axes.text(2.5, -0.95, "solid: 1 time in 7 in the data, always in the target policy", ha="center")
    axes.set(title="the seven states and their values", xlim=(-0.6, 5.6), ylim=(-1.1, 3.5))
    axes.set_axis_off()


def start_run(args: Args) -> tuple[Path, Any]:
    """A folder that holds nothing yet, and the wandb run if there is one."""
    folder = args.run_dir or Path("runs", f"baird_divergence_{datetime.now():%Y%m%d_%H%M%S_%f}")
    with refusing(f"cannot start in {folder} (choose another --run-dir)"):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise Refusal("it is not empty")
    if not args.track:
        return folder, None
    with refusing("cannot --track (install wandb and run `wandb login`, or set WANDB_MODE=offline)"):
        import wandb

        tracker = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, config=dict(args))
    tracker.define_metric("*", step_metric="global_step")
    return folder, tracker


class Refusal(SystemExit, Exception):
    """A problem for the user to fix. Uncaught, it ends the program with its message and no traceback."""


@contextmanager
def refusing(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Refusal(f"{message}: {' '.join(str(error).split())}") from error


def parse_args(argv: list[str]) -> Args:
    """Also reads 1e5 as an integer, and --track=False, which is how a W&B Sweeps agent writes a switch."""
    switch = r"(?i)^--(?!wandb|run)([\w-]+)=(true|(false))$"
    words = [re.sub(switch, lambda match: f"--no-{match[1]}" if match[3] else f"--{match[1]}", word) for word in argv]
    registry, read = tyro.constructors.ConstructorRegistry(), lambda w: int(w[0]) if w[0].isdigit() else float(w[0])
    spec = tyro.constructors.PrimitiveConstructorSpec(1, "INT", read, lambda _: True, lambda value: [str(value)])
    registry.primitive_rule(lambda info: spec if info.type is int else None)
    return tyro.cli(Args, args=words, default=Args(), registry=registry)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
