"""dqn.py on CartPole, with and without replay, and with and without the target network."""

from algos import dqn
from docs.experiments import style
from docs.experiments.common import SEEDS, SETTINGS, Array, train_seeds

NO_REPLAY = {"buffer_size": SETTINGS["num_envs"]}  # holds only the newest step of each environment
NO_TARGET = {"target_network_frequency": SETTINGS["train_frequency"]}  # a copy after every update
VARIANTS = {"both fixes": {}, "no target network": NO_TARGET, "no replay": NO_REPLAY, "neither": NO_REPLAY | NO_TARGET}


def run(variant: str, steps: int, seeds: range) -> dict[str, Array]:
    flags = {"total_timesteps": steps, "eval_frequency": 4000, "huber": False, **VARIANTS[variant]}
    return train_seeds(dqn, seeds, env_id="CartPole-v1", **flags)


def measure() -> dict[str, dict[str, Array]]:
    return {variant: run(variant, 40_000, SEEDS) for variant in VARIANTS}


def draw(results: dict[str, dict[str, Array]]) -> None:
    figure, panels = style.panels(4, rows=2)
    for (name, runs), top, bottom in zip(results.items(), panels[:4], panels[4:], strict=True):
        steps, returns, values = runs["global_step"][0] / 1000, runs["eval/episodic_return"], runs["eval/start_value"]
        style.band(top, steps, returns, style.BLUE, name)
        top.set(title=name, ylabel="return of the greedy policy", ylim=(0, 510))
        style.band(bottom, steps, values, style.ORANGE, "predicted")
        bottom.axhline(1 / (1 - SETTINGS["gamma"]), label="highest possible", **style.EXACT)
        bottom.set(xlabel="thousand steps", ylabel="value of the start", ylim=(0, 350))
        print(f"{name}: mean return {style.spread(returns.mean(1))}, highest prediction {style.spread(values.max(1))}")
    for axes in panels:
        axes.label_outer()
    panels[4].legend(loc="upper left")
    style.save(figure, "two_fixes")


if __name__ == "__main__":
    draw(measure())
