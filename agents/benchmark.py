"""Write agents/benchmark.md: the trained runs of every recipe on the benchmark's tasks.

Usage: python agents/benchmark.py [ARXIV_LENGTHS_CSV]

That file holds the lengths of arXiv summaries that microsoft/vidur (MIT) publishes. With it, ppo-vllm is
also scored on a server and traffic that it has not seen, which takes longer, since their bars must be tuned.
"""

import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import qba_gym
from qba_gym.baselines import QBA, Priority
from qba_gym.baselines.bars import BARS, EDITIONS
from qba_gym.evaluation.wording import change, figure
from qba_gym.scenario import resolve
from qba_gym.tasks.score_table import BESIDE_COST, markdown

HERE = Path(__file__).parent
TIMED_TASKS = ["paper-hard", "chat", "long-context"]
# An RTX 5070 Ti, in the knee timing that all of the benchmark's first edition has.
UNSEEN_SERVER = {
    **{
        "server": "vllm",
        "token_budget": 2048,
        "max_running": 256,
        "base_time": 0.002022,
        "knee_tokens": 223.5,
    },
    **{"time_per_token": 5.477e-6, "time_per_kv_token": 5.716e-8, "lone_token_time": 2.976e-6},
    "request_overhead": 0.006125,
}
K_VALUES = [*range(1, 15), 20, 30, 100, 1000]


def runs(recipe):
    return [qba_gym.agents.load(run) for run in sorted((HERE / "trained" / recipe).glob("seed-*"))]


def held_out(lengths):
    """A server that no agent was trained on, under two shapes of traffic that none has seen."""
    papers = {
        "trace": lengths,
        "max_tokens": None,
        "parts": (0.3, 0.2, 0.5),
        "requests": 500,
        "rate": 25,
        "long_tokens": 400,
    }
    bursts = {"requests": 300, "rate": 18, "arrival_cv2": 4, "drift": 0.3, "max_tokens": 4096}
    return {
        name: resolve(
            workload=workload,
            predictor={"log_error": 0.5},
            engine=UNSEEN_SERVER | {"kv_capacity": kv_capacity},
            objective={"measure": "ttft"},
        )
        for name, workload, kv_capacity in (("summaries", papers, 200_000), ("bursts", bursts, 20_000))
    }


def planner(limit, seconds_per_token):
    """Moore and Hodgson's algorithm: give up the longest prompts until the rest can all be in time."""

    def plan(waiting, now):
        needs, slack = waiting.prompt_tokens * seconds_per_token, limit - waiting.wait
        kept = []
        for index in np.flatnonzero(needs <= slack):
            kept.append(index)
            if needs[kept].sum() > slack[index]:
                kept.remove(max(kept, key=lambda other: needs[other]))
        return np.arange(len(waiting)) == kept[0] if kept else -needs

    return Priority(plan)


def tuned_planner():
    grid = {"limit": [4.6, 4.8, 5], "seconds_per_token": [1.8e-4, 2e-4, 2.2e-4]}
    return qba_gym.tune(planner, grid, scenario="code", jobs=1).best


def against_fixed_k(task, agents):
    best = qba_gym.tune(QBA(), {"k": K_VALUES}, seeds=range(1000, 1050), scenario=task, jobs=1).best
    table = qba_gym.evaluate({"QBA": QBA(), f"best fixed k, {best.k}": best, **agents}, scenario=task)
    summaries = [
        qba_gym.compare(table, name).set_index(["policy", "metric"]) for name in table["policy"].unique()[:2]
    ]
    for name in table["policy"].unique():
        costs = [summary.loc[name, "cost"] for summary in summaries]
        changes = [
            signed(*cost[["change", "change_low", "change_high"]]) if cost["difference"] else ""
            for cost in costs
        ]
        means = summaries[0].loc[name, "mean"]
        beside = (figure(means.get(metric, 0)) for metric in BESIDE_COST)
        yield line(task, name, figure(means["cost"]), *changes, *beside)


def signed(*values):
    return change(*values).replace("-", "−")


def line(*cells):
    return f"| {' | '.join(cells)} |\n"


def shipped_and_runs(name):
    return {name: qba_gym.agents.load(name), f"{name}, all runs": runs(name)}


def four_tasks():
    specialists = {"specialist": {task: runs(f"specialist-{task}") for task in EDITIONS["v1"]}}
    own = {"planner": {"code": tuned_planner()}}
    return qba_gym.score({"QBA": QBA(), **shipped_and_runs("ppo-vllm"), **specialists, **own})


def elsewhere(name, scenario, others):
    with tempfile.TemporaryDirectory() as folder:
        scenario.save(path := Path(folder, "task.toml"))
        return qba_gym.score(shipped_and_runs("ppo-vllm") | others, path).assign(task=name)


def adapting_k():
    own, general = (
        {"paper-hard": {"k specialist": runs("k-specialist-paper-hard")}},
        shipped_and_runs("ppo-k-vllm"),
    )
    rows = [row for task in TIMED_TASKS for row in against_fixed_k(task, general | own.get(task, {}))]
    header = line(
        "task", "policy", "cost", "against default QBA", "against the best fixed k", *BESIDE_COST.values()
    )
    return f"{header}|---|---|{'--:|' * 7}\n{''.join(rows)}"


def overview(scores):
    """The README's table."""
    tasks, scores = ["paper", *BARS], scores.set_index(["task", "policy"])
    policies = {"FCFS": "FCFS", "QBA": "QBA", "`ppo-vllm`": "ppo-vllm, all runs", "specialist": "specialist"}
    rows = [line("cost of the bar", *(figure(scores.loc[(task, "bar"), "cost"]) for task in tasks))]
    for label, policy in policies.items():
        rows.append(
            line(label, *(signed(*scores.loc[(task, policy), ["change", "low", "high"]]) for task in tasks))
        )
    for metric, label in BESIDE_COST.items():
        sides = [
            [figure(scores.loc[(task, each), metric]) for each in ("FCFS", "bar", "specialist")]
            for task in tasks
        ]
        rows.append(line(label, *map(" / ".join, sides)))
    return f"{line('', *tasks)}|---|{'--:|' * len(tasks)}\n{''.join(rows)}"


def main(lengths=None):
    with ProcessPoolExecutor(2, initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        on_paper = pool.submit(elsewhere, "paper", resolve(), {"QBA": QBA(), "specialist": runs("ppo-admit")})
        unseen = held_out(lengths) if lengths else {}
        outside = {name: pool.submit(elsewhere, name, task, {}) for name, task in unseen.items()}
        tasks, k_table = pool.submit(four_tasks), pool.submit(adapting_k)
    sections = {
        "Overview": overview(pd.concat([on_paper.result(), tasks.result()])),
        "The four tasks": markdown(tasks.result()),
        "Adapting k": k_table.result(),
        **{f"Held out: {name}": markdown(job.result()) for name, job in outside.items()},
        "The paper's scenario": markdown(on_paper.result()),
    }
    heading = (
        "# The benchmark's results\n\n`python agents/benchmark.py` writes this page, and "
        "[the manual](../docs/benchmark.md) explains it. Every recipe was trained with three seeds. "
        "On the paper's scenario the specialist is `ppo-admit`.\n"
    )
    (HERE / "benchmark.md").write_text(
        "\n".join([heading, *(f"## {title}\n\n{text}" for title, text in sections.items())])
    )


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) <= 2 else sys.exit(__doc__)
