"""Write agents/benchmark.md and agents/benchmark.png: the rules and every trained run, on the benchmark.

Usage: python agents/benchmark.py RUNS, where RUNS holds a folder <recipe>/seed-<n> for each run.
"""

import sys
import warnings

import pandas as pd
from common import HERE, markdown, runs
from matplotlib import ticker

import qba_gym
from qba_gym._display import figure
from qba_gym.baselines import HRRN, QBA, ShortestPrompt
from qba_gym.experiments import scoring
from qba_gym.experiments.plots import new_figure
from qba_gym.routers import CacheAware, LMetric, RoundRobin

FLEET, SESSIONS = "fleet-v2", "sessions"
SHIFTING = ("sessions-shifting", "chat-shifting")
IN_WORDS = {
    "paper-hard": "The paper's generated requests",
    "chat-v2": "Chat",
    "tiers-v2": "Chat with two priorities",
    "code-v2": "Code completion",
    "long-context-v2": "Long conversations",
    "sessions-shifting": "Generated sessions, under a shifting load",
}
# Agents are hollow, since they lie on or near the bar.
MARKS = {
    "FCFS": ("#000000", "s"),
    "QBA": ("#0072B2", "o"),
    "HRRN": ("#777777", "v"),
    "ShortestPrompt": ("#E69F00", "^"),
    "RoundRobin": ("#56B4E9", "p"),
    "CacheAware": ("#999933", "h"),
    "LMetric": ("#882255", "<"),
    "bar": ("#009E73", "P"),
    "ppo-k-size": ("#0072B2", "D"),
    "router-vllm": ("#882255", "D"),
    "specialist": ("#D55E00", "o"),
}
K_AGENT, ROUTING_AGENT = "ppo-k-size", "router-vllm"


def policies_on(task, folder):
    if task == SESSIONS:  # which has no specialist
        return {"QBA": QBA()} | {
            f"{name} as shipped": qba_gym.agents.load(name) for name in (K_AGENT, "ppo-k-sessions")
        }
    if task in SHIFTING:
        return {"QBA": QBA(), "specialist": runs(folder, f"specialist-{task}")}
    rules = [RoundRobin(), CacheAware(), LMetric()] if task == FLEET else [QBA(), HRRN(), ShortestPrompt()]
    general = ROUTING_AGENT if task == FLEET else K_AGENT
    policies = {type(rule).__name__: rule for rule in rules} | {general: runs(folder, general)}
    return policies | {"specialist": runs(folder, f"specialist-{task}")}


def overview(scores):
    """The README's table."""
    titles = ["traffic", "FCFS", "QBA", "best tuned rule", "trained agent", "longest wait, FCFS → agent"]
    rows = []
    for task, words in IN_WORDS.items():
        own = scores[scores["task"] == task].set_index("policy")
        costs = 100 * own.loc[["FCFS", "QBA", "bar", "specialist"], "cost"] / own.loc["FCFS", "cost"]
        waits = (f"{figure(own.loc[name, 'max_wait'])} s" for name in ("FCFS", "specialist"))
        cells = [words, *(f"{cost:.{int(cost < 10)}f}" for cost in costs), " → ".join(waits)]
        rows.append(dict(zip(titles, cells, strict=True)))
    return markdown(rows)


def draw(scores):
    picture, axes = new_figure(4, 2)
    handles = {}
    for axis, (task, own) in zip(axes, scores.groupby("task", sort=False), strict=True):
        for row in own[own["policy"].isin(MARKS)].itertuples():
            colour, marker = MARKS[row.policy]
            is_agent = row.policy in (K_AGENT, ROUTING_AGENT, "specialist")
            look = (
                {"facecolors": "none", "edgecolors": colour, "s": 110} if is_agent else {"c": colour, "s": 45}
            )
            handles[row.policy] = axis.scatter(row.max_wait, row.cost, marker=marker, **look)
        axis.set(
            title=task,
            xlabel="Longest wait in any episode (s)",
            ylabel="Mean cost",
            xscale="log",
            yscale="log",
        )
        axis.margins(0.12)
        for scale in (axis.xaxis, axis.yaxis):
            scale.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
            scale.set_major_formatter("{x:g}")
            scale.set_minor_locator(ticker.NullLocator())
    picture.legend(
        [handles[name] for name in MARKS], MARKS, loc="outside lower center", ncols=6, frameon=False
    )
    picture.savefig(HERE / "benchmark.png", dpi=130)


def main(folder):
    warnings.filterwarnings("ignore", ".*trained on another scenario")  # true of every general agent
    entered = {task: policies_on(task, folder) for task in (*IN_WORDS, "chat-shifting", FLEET, SESSIONS)}
    scores = pd.concat(
        [qba_gym.score(policies, task) for task, policies in entered.items()], ignore_index=True
    )
    (HERE / "benchmark.md").write_text(
        "# The benchmark's results\n\n`python agents/benchmark.py RUNS` writes this page, and "
        "[the manual](../docs/benchmark.md) explains it. Each agent's row covers "
        f'{scores["runs"].max()} training runs, unless it says "as shipped". The longest wait is the worst '
        "in any episode of any run, and the other figures are means over episodes.\n\n"
        f"## Overview\n\n{overview(scores)}\n## Every task\n\n{scoring.markdown(scores)}"
    )
    draw(scores[scores["task"] != SESSIONS])


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
