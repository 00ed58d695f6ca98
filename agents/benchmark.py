"""Write agents/benchmark.md: the trained runs of every recipe on the benchmark's tasks.

Usage: python agents/benchmark.py [ARXIV_LENGTHS_CSV]

That file holds the lengths of arXiv summaries that microsoft/vidur (MIT) publishes. With it, ppo-vllm is also
scored outside the tasks, which takes much longer, since each scenario's bar is tuned first.
"""

import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import qba_gym
from qba_gym.baselines import QBA, Priority
from qba_gym.benchmark.bars import BARS
from qba_gym.benchmark.score_table import change, figure, markdown
from qba_gym.scenario import resolve

HERE = Path(__file__).parent
TIMED_TASKS = ["paper-hard", "chat", "long-context"]
K_VALUES = [*range(1, 15), 20, 30, 100, 1000]


def runs(recipe):
    return [qba_gym.agents.load(run) for run in sorted((HERE / "trained" / recipe).glob("seed-*"))]


def held_out(lengths):
    """A server that no agent was trained on, under two shapes of traffic that none has seen."""
    papers = {"trace": lengths, "parts": (0.3, 0.2, 0.5), "requests": 500, "rate": 25, "long_tokens": 400}
    bursts = {"requests": 300, "rate": 18, "arrival_cv2": 4, "drift": 0.3, "max_tokens": 4096}
    return {
        name: resolve(
            "vllm-rtx5070ti-qwen25-05b",
            workload=workload,
            predictor={"log_error": 0.5},
            engine={"kv_capacity": kv_capacity, "fit": None},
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
        changes = []
        for summary in summaries:
            cost = summary.loc[name, "cost"]
            bounds = cost[["difference_low", "difference_high"]] / (cost["mean"] - cost["difference"])
            changes.append(change(cost["change"], *bounds) if cost["difference"] else "")
        means = summaries[0].loc[name, "mean"]
        beside = (
            figure(means.get(metric, 0)) for metric in ("p99_ttft", "max_wait", "preemptions", "timeouts")
        )
        yield f"| {' | '.join([task, name, figure(means['cost']), *changes, *beside])} |\n"


def shipped_and_runs(name):
    return {name: qba_gym.agents.load(name), f"{name}, all runs": runs(name)}


def four_tasks():
    specialists = {"specialist": {task: runs(f"specialist-{task}") for task in BARS}}
    policies = {**shipped_and_runs("ppo-vllm"), **specialists, "planner": {"code": tuned_planner()}}
    return f"## The four tasks\n\n{markdown(qba_gym.score(policies))}"


def elsewhere(title, name, scenario):
    with tempfile.TemporaryDirectory() as folder:
        scenario.save(path := Path(folder, "task.toml"))
        table = qba_gym.score(shipped_and_runs("ppo-vllm"), path).assign(task=name)
    return f"## {title}\n\n{markdown(table)}"


def adapting_k():
    own = {"paper-hard": {"k specialist": runs("k-specialist-paper-hard")}}
    general = {"ppo-k-vllm, all runs": runs("ppo-k-vllm")}
    rows = [row for task in TIMED_TASKS for row in against_fixed_k(task, general | own.get(task, {}))]
    return (
        "## Adapting k\n\n| task | policy | cost | against default QBA | against the best fixed k | P99 TTFT "
        f"| max wait | preemptions | time-outs |\n|---|---|{'--:|' * 7}\n{''.join(rows)}"
    )


def main(lengths=None):
    sections = [(four_tasks,), (adapting_k,)]
    if lengths:
        sections += [(elsewhere, f"Held out: {name}", name, task) for name, task in held_out(lengths).items()]
        sections += [(elsewhere, "The paper's scenario", "paper", resolve())]
    with ProcessPoolExecutor(2, initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        written = [job.result() for job in [pool.submit(*section) for section in sections]]
    recipes = ["ppo-vllm", "ppo-k-vllm", *(f"specialist-{task}" for task in BARS), "k-specialist-paper-hard"]
    counts = ", ".join(f"`{recipe}` {len(runs(recipe))}" for recipe in recipes)
    heading = (
        "# The benchmark's results\n\n`python agents/benchmark.py` writes this page, and "
        "[the manual](../docs/benchmark.md) explains it. "
        f"A specialist's row, or one of all runs, covers this many training seeds: {counts}.\n"
    )
    (HERE / "benchmark.md").write_text("\n".join([heading, *written]))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) <= 2 else sys.exit(__doc__)
