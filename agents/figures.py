"""Draw agents/trade-off.png and agents/ppo-k.png. Usage: python agents/figures.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import qba_gym
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA

HERE = Path(__file__).parent
RULES = {
    "FCFS": ("#000000", "s"),
    "PSF": ("#E69F00", "^"),
    "AA": ("#009E73", "D"),
    "QBA": ("#0072B2", "o"),
    "HRRN": ("#777777", "v"),
}
# Where each agent's label goes, in points from its star.
AGENTS = {
    "ppo-k": (5, -60),
    "ppo-k-gamma": (-12, -62),
    "ppo-full": (-35, -22),
    "ppo-robust": (-40, -12),
    "ppo-admit": (-20, -12),
    "ppo-admit-fair": (-80, 0),
}
plt.rcParams.update(
    {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        "savefig.dpi": 150,
    }
)


def trade_off():
    grid = {
        "policy.k": [1, 2, 3, 4, 5, 6, 8, 10, 12, 14],
        "policy.gamma": [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0],
        "policy.exponent": [0.25, 0.5, 0.75, 1.0, 1.25, 1.5],
        "policy.long_weight": [0.5, 1.0, 2.0, 4.0],
    }
    policies = {"FCFS": FCFS(), "PSF": PSF(), "AA": AA(), "QBA": QBA(), "HRRN": HRRN()}
    table = qba_gym.sweep(policies | {name: qba_gym.agents.load(name) for name in AGENTS}, grid)
    means = table.groupby(["policy", *grid], dropna=False)[["mean_wait", "long_p99_wait"]].mean()

    figure, axis = plt.subplots(figsize=(8, 4.8))
    for name, (colour, marker) in RULES.items():
        points = means.loc[name]
        label = f"{name}, {len(points)} settings" if len(points) > 1 else name
        axis.scatter(
            *points.to_numpy().T,
            s=22 if len(points) > 1 else 60,
            c=colour,
            marker=marker,
            alpha=0.75,
            linewidths=0,
            label=label,
        )
    stars = np.array([means.loc[name].iloc[0] for name in AGENTS])
    axis.scatter(
        *stars.T, s=190, c="#D55E00", marker="*", edgecolors="white", linewidths=0.5, label="trained agents"
    )
    leader = {"arrowstyle": "-", "color": "#A04700", "linewidth": 0.6, "shrinkB": 5, "relpos": (1, 0.5)}
    for (name, offset), star in zip(AGENTS.items(), stars, strict=True):
        axis.annotate(
            name, star, offset, textcoords="offset points", ha="right", color="#A04700", arrowprops=leader
        )
    axis.set(xlabel="Mean wait (s)", ylabel="True-long P99 wait (s)", xlim=0, ylim=0)
    axis.set_title("Every fixed setting and the agents; lower left is better", fontsize=11)
    axis.legend(frameon=False, loc="upper right")
    figure.savefig(HERE / "trade-off.png")


def decisions(agent, seed):
    env = agent.make_env()
    observation, _ = env.reset(options={"workload_seed": seed})
    terminated = False
    while not terminated:
        view, (action, _) = env.unwrapped.view, agent.predict(observation)
        short, long = view.waiting[~view.waiting.predicted_long], view.waiting[view.waiting.predicted_long]
        if len(short) and len(long):
            k = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14)[action]
            yield {
                "seed": seed,
                "time": view.time,
                "k": k,
                "short_wait": short.wait[0],
                "long_wait": long.wait[0],
                "long_prompt": long.prompt_tokens[0],
            }
        observation, _, terminated, _, _ = env.step(action)


def what_ppo_k_does():
    agent = qba_gym.agents.load("ppo-k")
    steps = pd.DataFrame(row for seed in range(42, 142) for row in decisions(agent, seed))
    figure, axes = plt.subplot_mosaic(
        [["waits", "prompt"], ["time", "time"], ["k", "k"]], figsize=(9, 7.5), height_ratios=[2.2, 1, 0.9]
    )
    shading = {
        "C": steps["k"],
        "gridsize": 26,
        "mincnt": 5,
        "cmap": "viridis",
        "vmin": 1,
        "vmax": 14,
        "linewidths": 0.2,
    }
    axes["waits"].hexbin(steps["short_wait"], steps["long_wait"], extent=(0, 6, 0, 16), **shading)
    axes["waits"].set(
        xlabel="Wait of the oldest short request (s)", ylabel="Wait of the oldest long request (s)"
    )
    cells = axes["prompt"].hexbin(
        steps["long_prompt"], steps["long_wait"], xscale="log", extent=(1.7, 3.62, 0, 16), **shading
    )
    axes["prompt"].set(xlabel="Prompt of the oldest long request (tokens)")
    figure.colorbar(cells, ax=axes["prompt"], label="Mean k chosen")

    episode = steps[steps["seed"] == 42]
    axes["time"].plot(episode["time"], episode["long_wait"], color="#D55E00", label="oldest long")
    axes["time"].plot(episode["time"], episode["short_wait"], "--", color="#0072B2", label="oldest short")
    axes["time"].set(ylabel="Wait (s)")
    axes["time"].legend(frameon=False, loc="upper left")
    axes["k"].sharex(axes["time"])
    axes["k"].plot(episode["time"], episode["k"], "k.", markersize=3)
    axes["k"].set(xlabel="Time on seed 42 (s)", ylabel="k chosen", yticks=[1, 5, 10, 14])
    figure.savefig(HERE / "ppo-k.png")


if __name__ == "__main__":
    trade_off()
    what_ppo_k_does()
