"""Write agents/held-out.md: the general agents on a server and traffic that they were not trained on.

Usage: python agents/held_out.py LENGTHS_CSV

That file holds the lengths of arXiv summaries that microsoft/vidur (MIT) publishes.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from benchmark import HERE, runs

import qba_gym
from qba_gym import routers
from qba_gym.agents.training.recipe import read_recipe
from qba_gym.baselines import FCFS, QBA
from qba_gym.baselines.names import label_of, parse_baseline
from qba_gym.evaluation.wording import change, figure
from qba_gym.scenario import resolve
from qba_gym.sweeps.tuning import default_grid
from qba_gym.tasks.score_table import BESIDE_COST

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


def rows(title, scenario, rival, others, seeds=range(42, 142)):
    table = qba_gym.evaluate({label_of(rival): rival, **others}, seeds, scenario=scenario)
    for name, results in qba_gym.compare(table, label_of(rival)).groupby("policy", sort=False):
        results = results.set_index("metric")
        cost = results.loc["cost"]
        against = change(*cost[["change", "change_low", "change_high"]]) if cost["difference"] else ""
        beside = (figure(results["mean"].get(metric, 0)) for metric in SHOWN)
        yield f"| {' | '.join([title, name, figure(cost['mean']), against.replace('-', '−'), *beside])} |\n"


def shipped_and_runs(name):
    return {name: qba_gym.agents.load(name), f"{name}, all runs": runs(name)}


def picking(traffic, lengths):
    scenario = scenario_of(traffic, lengths)
    recipe, _ = read_recipe(HERE / "rollout-vllm.toml", changes={}, keywords={})
    others = {
        "FCFS": FCFS(),
        "ppo-vllm": qba_gym.agents.load("ppo-vllm"),
        "the LeastWork that rollout-vllm starts from": parse_baseline(recipe.reference),
        **shipped_and_runs("rollout-vllm"),
    }
    return "".join(rows(traffic, scenario, qba_gym.bar(scenario), others))


def adapting_k(traffic, lengths):
    scenario = scenario_of(traffic, lengths)
    return "".join(rows(traffic, scenario, QBA(), shipped_and_runs("ppo-k-size")))


def adapting_k_by_response(traffic, lengths):
    papers = {"predictor": {"learned": False, "long_by": "response"}, "workload": {"long_tokens": None}}
    scenario = resolve(scenario_of(traffic, lengths), **papers)
    others = {name: qba_gym.agents.load(name) for name in ("ppo-k-vllm", "ppo-k-size")}
    return "".join(rows(traffic, scenario, QBA(), others))


def routing(traffic, lengths, replicas):
    scenario = scenario_of(traffic, lengths, replicas)
    options = {"seeds": GRID_SEEDS, "jobs": 1, "progress": False, "scenario": scenario}
    tuned = {
        label_of(rule): qba_gym.tune(rule, **options).best if default_grid(rule, scenario.predictor) else rule
        for rule in ROUTERS
    }
    costs = qba_gym.evaluate(tuned, range(1000, 1050), scenario=scenario).groupby("policy")["cost"].mean()
    best = tuned[costs.idxmin()]
    others = {"RoundRobin": routers.RoundRobin(), **shipped_and_runs("router-vllm")}
    return "".join(rows(f"{traffic}, {replicas} replicas", scenario, best, others))


def main(lengths):
    shapes = ("summaries", "bursts", "documents", "mostly documents")
    with ProcessPoolExecutor(2, initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        sections = {
            "Picking requests, against the best tuned rule": [
                pool.submit(picking, traffic, lengths) for traffic in shapes[:3]
            ],
            "Routing, against the best tuned router": [
                pool.submit(routing, traffic, lengths, count) for traffic in shapes[:2] for count in REPLICAS
            ],
            "Adapting k with classes by size, against default QBA": [
                pool.submit(adapting_k, traffic, lengths) for traffic in shapes
            ],
            "Adapting k where the 15% longest responses are long, against default QBA": [
                pool.submit(adapting_k_by_response, traffic, lengths) for traffic in shapes
            ],
        }
    titles = ["traffic", "policy", "cost", "against the first", *SHOWN.values()]
    header = f"| {' | '.join(titles)} |\n|---|---|{'--:|' * (len(titles) - 2)}\n"
    heading = (
        "# On a server and traffic kept out of training\n\n`python agents/held_out.py LENGTHS_CSV` writes "
        "this page, and [the manual](../docs/benchmark.md#on-other-servers) explains it.\n"
    )
    tables = (
        f"## {title}\n\n{header}{''.join(job.result() for job in jobs)}" for title, jobs in sections.items()
    )
    (HERE / "held-out.md").write_text("\n".join([heading, *tables]))


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
