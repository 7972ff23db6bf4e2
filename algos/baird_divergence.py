# /// script
# requires-python = ">=3.11"
# dependencies = ["matplotlib>=3.11", "numpy>=2.4", "tyro>=1.0.17", "wandb>=0.32"]
# ///
"""Baird's counterexample (Sutton and Barto, 2nd edition, chapter 11): the deadly triad in seven states.

Every reward is 0, so every true value is 0, and the linear model v(s) = x(s)·w can say so. Yet TD learning,

    w += α · ρ · (γ·v(s') − v(s)) · x(s),

sends w to infinity. It takes bootstrapping, function approximation and off-policy data together, as in DQN.
Raising v(s) towards γ·v(7) raises a shared weight that counts twice in v(7), and state 7 is corrected too rarely.

    python algos/baird_divergence.py
    python algos/baird_divergence.py --tdc --emphatic --target-network-frequency 10 100
"""

import sys
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import tyro
from matplotlib.figure import Figure
from numpy.typing import NDArray

Array = NDArray[np.float64]  # shapes: S states, W weights


def integer(words: list[str]) -> int:
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(float(words[0]))


Int = Annotated[  # an integer flag that also takes 1e5
    int, tyro.constructors.PrimitiveConstructorSpec(1, "INT", integer, lambda x: type(x) is int, lambda x: [str(x)])
]


@dataclass
class Args:
    steps: Int = 1000
    """updates after which the weights are shown; an expected update is a sweep over all states"""
    long_steps: Int = 20_000
    """updates after which a method is judged, because some grow for a while and then settle"""
    seed: Int = 1
    """seeds the sampled updates"""
    run_dir: Path | None = None
    """a new or empty folder for the plot (default: a new one under runs/)"""
    learning_rate: float = 0.01
    """the step size α"""
    gamma: float = 0.99
    """the discount γ"""
    tdc: bool = False
    """add TDC, which follows the true gradient of the projected Bellman error (α 0.005, β 0.05)"""
    emphatic: bool = False
    """add emphatic TD, which weights each state by how much the others bootstrap from it (α 0.03)"""
    target_network_frequency: tuple[Int, ...] = ()
    """add TD with a target network for each of these periods, in updates"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "dqn-lineage"
    """the project to log to"""
    wandb_entity: str | None = None
    """the team or user that owns the project"""

    def __post_init__(self) -> None:
        if not 0 <= self.gamma <= 1 or not 0 < self.learning_rate < np.inf:
            raise ValueError("--gamma must be between 0 and 1, and --learning-rate positive")
        if min(self.steps, self.long_steps, *self.target_network_frequency) < 1 or self.seed < 0:
            raise ValueError("--steps, --long-steps and --target-network-frequency must be at least 1, and --seed 0")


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


@dataclass
class Method:
    """The defaults are the whole triad."""

    learning_rate: float
    rule: Literal["td", "monte carlo", "tdc", "emphatic"] = "td"
    features: Array = field(default_factory=FEATURES.copy)
    start: Array = field(default_factory=START.copy)
    acting: Array = field(default_factory=BEHAVIOUR.copy)  # the policy that gathers the data
    evaluated: Array = field(default_factory=TARGET.copy)  # the policy whose values are learned
    sampled: bool = False  # one transition per update, instead of the average over all of them
    target_period: int = 1


def methods(args: Args) -> dict[str, Method]:
    alpha = args.learning_rate
    chosen = {
        "triad, sampled": Method(alpha, sampled=True),
        "triad, expected": Method(alpha),
        "no bootstrapping": Method(alpha, "monte carlo"),
        "no approximation": Method(alpha, features=np.eye(7), start=FEATURES @ START),
        "on-policy (behaviour)": Method(alpha, evaluated=BEHAVIOUR),
        "on-policy (target)": Method(alpha, acting=TARGET),
    }
    if args.tdc:
        chosen |= {"TDC, sampled": Method(0.005, "tdc", sampled=True), "TDC, expected": Method(0.005, "tdc")}
    if args.emphatic:  # sampled, its variance is too high for it to converge in practice
        chosen["emphatic TD"] = Method(0.03, "emphatic")
    return chosen | {f"target period {n}": Method(alpha, target_period=n) for n in args.target_network_frequency}


@np.errstate(over="ignore", invalid="ignore")  # overflow is a result here
def learn(method: Method, gamma: float, steps: int, seed: int) -> Array:
    """The weights before and after every update, (steps + 1, W)."""
    rng = np.random.default_rng(seed)
    x, next_x = method.features, method.evaluated @ method.features  # (S, W), and (W) whatever the state
    w, history = method.start, [method.start]
    helper = np.zeros_like(w)  # TDC's second weights, which learn to predict the TD error
    state, share = rng.choice(7, p=method.acting), method.acting  # share (S): how much each state counts in an update
    for step in range(steps):
        if step % method.target_period == 0:
            target_w = w
        if method.sampled:  # only this state counts, by the importance ratio ρ: 7 after solid, 0 after dashed
            next_state = rng.choice(7, p=method.acting)
            share = np.eye(7)[state] * method.evaluated[next_state] / method.acting[next_state]
            state = next_state
        if method.rule == "emphatic" and step > 0:  # a state inherits the emphasis of those that bootstrap from it
            share = method.acting + gamma * share.sum() * method.evaluated

        target = 0 if method.rule == "monte carlo" else gamma * next_x @ target_w  # every real return is 0
        td_error = target - x @ w  # (S)
        direction = (share * td_error) @ x
        if method.rule == "tdc":  # add the part of the gradient that TD ignores: the target moves with w too
            direction -= gamma * next_x * (share @ x @ helper)
            helper = helper + 0.05 * (share * (td_error - x @ helper)) @ x
        w = w + method.learning_rate * direction
        history.append(w)
    return np.array(history)


@np.errstate(over="ignore", invalid="ignore")
def measure(method: Method, weights: Array, gamma: float) -> dict[str, Array]:
    """Three curves over the updates. The errors are root mean squares over the states, and overflow reads as inf."""
    values = weights @ method.features.T
    bellman = gamma * (values @ method.evaluated)[:, None] - values  # the features span all values: no projection
    squares = {
        "weight_norm": np.sum(weights**2, 1),
        "value_error": np.mean(values**2, 1),
        "bellman_error": np.mean(bellman**2, 1),
    }
    return {name: np.where(np.isnan(square), np.inf, np.sqrt(square)) for name, square in squares.items()}


def verdict(norms: Array) -> str:
    """Diverged means a hundred times the first norm. Short of that, a new record in the last half leaves it open."""
    if norms[-1] > 100 * norms[0]:
        return "diverged" if np.isfinite(norms[-1]) else "diverged (overflow)"
    return "still growing" if norms[-1] > 1.01 * norms[: len(norms) // 2].max() else "bounded"


def main(args: Args) -> None:
    folder, tracker = start_run(args)
    end = max(args.steps, args.long_steps)
    weights = {name: learn(method, args.gamma, end, args.seed) for name, method in methods(args).items()}
    curves = {name: measure(method, weights[name], args.gamma) for name, method in methods(args).items()}

    print(f"Weights after {args.steps} updates")
    for name in ("triad, sampled", "triad, expected"):
        print(f"{name:22}", *(f"{w:9.{'1f' if abs(w) < 1e7 else '2g'}}" for w in weights[name][args.steps]))
    print(f"\n{'':22}", *(f"{column:>19}" for column in curves["triad, expected"]))
    print(f"{'updates':22}", *[f"{args.steps:9} {end:9}"] * 3)
    for name, curve in curves.items():
        columns = (f"{values[args.steps]:9.4g} {values[end]:9.3g}" for values in curve.values())
        print(f"{name:22}", *columns, "", verdict(curve["weight_norm"]))

    if tracker:
        for step in np.unique(np.linspace(0, end, 201, dtype=int)):
            row = {f"{metric}/{name}": values[step] for name in curves for metric, values in curves[name].items()}
            tracker.log(row | {"global_step": step})
        tracker.finish()
    plot(weights, curves, args.steps).savefig(folder / "plot.png")
    print(f"\nSaved plot.png in {folder}")


def plot(weights: dict[str, Array], curves: dict[str, dict[str, Array]], steps: int) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    *panels, errors = figure.subplots(1, 3, width_ratios=[1, 1, 1.3])
    for axes, name in zip(panels, ("triad, sampled", "triad, expected"), strict=True):
        axes.plot(weights[name][: steps + 1].clip(-1e100, 1e100), label=[f"w{i}" for i in range(1, 9)])
        axes.set(title=name, xlabel="updates", ylabel="weights")
    panels[0].legend(ncols=2)
    errors.set(title="every method", xlabel="updates", ylabel="value error", xscale="log", yscale="log")
    errors.set_ylim(1e-2, 1e4)
    for index, (name, curve) in enumerate(curves.items()):
        errors.plot(curve["value_error"], "-" if index < 6 else "--", label=name)
    errors.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def start_run(args: Args) -> tuple[Path, Any]:
    """A folder that holds nothing yet, and the wandb run if there is one."""
    folder = args.run_dir or Path("runs", f"baird_divergence_{datetime.now():%Y%m%d_%H%M%S_%f}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot create {folder}: {error.strerror}. Choose another --run-dir.")
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty. Choose another --run-dir.")
    if not args.track:
        return folder, None
    try:
        import wandb

        tracker = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, config=asdict(args))
    except Exception as error:
        sys.exit(f"Cannot --track: {error}\nInstall wandb and run `wandb login`, or set WANDB_MODE=offline.")
    tracker.define_metric("*", step_metric="global_step")
    return folder, tracker


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
