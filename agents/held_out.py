"""Write agents/held-out.md: the general agents on a server and traffic that they were not trained on.

Usage: python agents/held_out.py RUNS LENGTHS_CSV

RUNS holds a folder <recipe>/seed-<n> for each run. The file holds the lengths of arXiv summaries that
microsoft/vidur (MIT) publishes.
"""

import itertools
import sys
import warnings

import numpy as np
import pandas as pd
from common import HERE, cost_change, markdown, runs, summaries

import qba_gym
from qba_gym import routers
from qba_gym._display import figure
from qba_gym.baselines import QBA
from qba_gym.baselines.names import label_of
from qba_gym.experiments.scoring import BESIDE_COST
from qba_gym.experiments.tuning import default_grid
from qba_gym.scenario import resolve

SHAPES = ("summaries", "bursts", "documents", "mostly documents")
REPLICAS = (4, 8, 32)
ROUTERS = [getattr(routers, name)() for name in routers.__all__ if name != "Score"]
GRID_SEEDS = range(1000, 1010)
SHOWN = {name: title for name, title in BESIDE_COST.items() if name != "timeouts"}


def documents(share):
    """This share of the requests are long documents with short answers, and the rest are short questions."""
    random, count = np.random.default_rng(0), 100_000
    is_document = random.random(count) < share
    prompts, responses = np.where(is_document, 8000, 150), np.where(is_document, 30, 250)
    lengths = {"prompt_tokens": prompts, "response_tokens": responses}
    return pd.DataFrame(
        {
            name: np.ceil(usual * random.lognormal(0, 0.5, count)).astype(int)
            for name, usual in lengths.items()
        }
    )


def scenario_of(traffic, lengths, replicas=1):
    """An RTX 5070 Ti, under one of four shapes of traffic."""
    parts = {"parts": (0.3, 0.2, 0.5), "long_tokens": 400}
    workload, kv_capacity = {
        "summaries": ({"trace": lengths, **parts}, 40_000),
        "bursts": ({"arrival_cv2": 4, "drift": 0.3, "max_tokens": 4096}, 20_000),
        "documents": ({"trace": documents(0.2), **parts}, 100_000),
        "mostly documents": ({"trace": documents(0.85), **parts}, 100_000),
    }[traffic]
    requests = max(700, 80 * replicas)
    return resolve(
        "vllm-rtx5070ti-qwen25-05b",
        workload=workload | {"load": 0.95, "requests": requests, "warmup": requests // 7},
        predictor={"learned": True, "long_by": "size"},
        engine={"kv_capacity": kv_capacity, "fit": None},
        objective={"measure": "ttft"},
        fleet={"replicas": replicas},
    )


def rows(title, scenario, first, others):
    table = qba_gym.evaluate({label_of(first): first, **others}, scenario=scenario)
    return [
        {
            "traffic": title,
            "policy": name,
            "cost": figure(summary["shown"]["cost"]),
            "against the first": cost_change(summary),
            **{heading: figure(summary["shown"][metric]) for metric, heading in SHOWN.items()},
        }
        for name, summary in summaries(table, label_of(first)).items()
    ]


def shipped_and_runs(folder, name):
    return {name: qba_gym.agents.load(name), f"{name}, all runs": runs(folder, name)}


def adapting_k(lengths, agents, **changes):
    for traffic in SHAPES:
        yield from rows(traffic, resolve(scenario_of(traffic, lengths), **changes), QBA(), agents)


def best_router(scenario):
    options = {"seeds": GRID_SEEDS, "progress": False, "scenario": scenario}
    tuned = {
        label_of(rule): qba_gym.tune(rule, **options).best if default_grid(rule, scenario.predictor) else rule
        for rule in ROUTERS
    }
    costs = qba_gym.evaluate(tuned, range(1000, 1050), scenario=scenario).groupby("policy")["cost"].mean()
    return tuned[costs.idxmin()]


def routing(lengths, agents):
    others = {"RoundRobin": routers.RoundRobin(), **agents}
    for traffic, replicas in itertools.product(SHAPES[:2], REPLICAS):
        scenario = scenario_of(traffic, lengths, replicas)
        yield from rows(f"{traffic}, {replicas} replicas", scenario, best_router(scenario), others)


def main(folder, lengths):
    warnings.simplefilter("ignore")  # seeds share windows, and the agents trained elsewhere, both by design
    routing_agents, k_agents = (shipped_and_runs(folder, name) for name in ("router-vllm", "ppo-k-size"))
    by_response = {"predictor": {"learned": False, "long_by": "response"}, "workload": {"long_tokens": None}}
    sections = {
        "Routing, against the best tuned router": routing(lengths, routing_agents),
        "Adapting k with classes by size, against default QBA": adapting_k(lengths, k_agents),
        "Adapting k where the 15% longest responses are long, against default QBA": adapting_k(
            lengths, {name: qba_gym.agents.load(name) for name in ("ppo-k-size", "ppo-k")}, **by_response
        ),
    }
    heading = (
        "# On a server and traffic kept out of training\n\n`python agents/held_out.py RUNS LENGTHS_CSV` "
        "writes this page, and [the manual](../docs/benchmark.md#on-other-servers) explains it. An agent's "
        f"name stands for its shipped run, and all runs are {len(k_agents['ppo-k-size, all runs'])}. The "
        "longest wait is the worst in any episode, and the other figures are means over episodes.\n"
    )
    tables = (f"## {title}\n\n{markdown(list(lines), labels=2)}" for title, lines in sections.items())
    (HERE / "held-out.md").write_text("\n".join([heading, *tables]))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
