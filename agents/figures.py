"""Draw agents/trade-off.png and agents/ppo-k.png. Usage: python agents/figures.py"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import HERE
from matplotlib.colors import LogNorm
from results import RULES, SCENARIO

import qba_gym
from qba_gym.experiments.plots import STYLES

# Where each agent's label goes, in points from its star.
AGENTS = {
    "ppo-k": (-60, 20),
    "ppo-k-gamma": (-5, -62),
    "ppo-full": (-15, -42),
    "ppo-admit": (-20, -12),
    "ppo-admit-fair": (-50, -5),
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
        "policy.k": [1, 2, 3, 4, 5, 6, 8, 10, 14, 30, 1000],
        "policy.gamma": [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0],
        "policy.exponent": [0.25, 0.5, 0.75, 1.0, 1.25, 1.5],
        "policy.long_weight": [0.5, 1.0, 2.0, 4.0],
    }
    table = qba_gym.sweep(
        RULES | {name: qba_gym.agents.load(name) for name in AGENTS}, grid, scenario=SCENARIO
    )
    means = table.groupby(["policy", *grid], dropna=False)[["mean_wait", "long_p99_wait"]].mean()

    figure, axis = plt.subplots(figsize=(8, 4.8))
    for name in RULES:
        points, (colour, marker, _) = means.loc[name], STYLES[name]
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
    axis.set(xlabel="Mean wait (s)", ylabel="Mean true-long P99 wait (s)", xlim=0, ylim=0)
    axis.set_title("Fixed settings and the agents on paper-hard; lower left is better", fontsize=11)
    axis.legend(frameon=False, loc="upper right")
    figure.savefig(HERE / "trade-off.png")


def decisions(agent, seed):
    env = agent.make_env(scenario=SCENARIO)
    observation, _ = env.reset(options={"workload_seed": seed})
    terminated = False
    while not terminated:
        view, (action, _) = env.unwrapped.view, agent.predict(observation)
        short, long = view.waiting[~view.waiting.predicted_long], view.waiting[view.waiting.predicted_long]
        if len(short) and len(long):
            k = agent.env_kwargs["k_values"][action]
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
        "reduce_C_function": np.median,
        "norm": LogNorm(1, 1000),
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
    figure.colorbar(cells, ax=axes["prompt"], label="Median k chosen", format="%g")

    episode = steps[steps["seed"] == 42]
    axes["time"].plot(episode["time"], episode["long_wait"], color="#D55E00", label="oldest long")
    axes["time"].plot(episode["time"], episode["short_wait"], "--", color="#0072B2", label="oldest short")
    axes["time"].set(ylabel="Wait (s)")
    axes["time"].legend(frameon=False, loc="upper left")
    axes["k"].sharex(axes["time"])
    axes["k"].plot(episode["time"], episode["k"], "k.", markersize=3)
    axes["k"].set(xlabel="Time on seed 42 (s)", ylabel="k chosen", yscale="log")
    axes["k"].yaxis.set_major_formatter("{x:g}")
    figure.savefig(HERE / "ppo-k.png")


if __name__ == "__main__":
    trade_off()
    what_ppo_k_does()
