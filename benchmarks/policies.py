"""How rules, routers and stock learners do: the comparisons in docs/measurements.md.

Usage: python benchmarks/policies.py rules [--requests N]
       python benchmarks/policies.py predictor
       python benchmarks/policies.py tiers
       python benchmarks/policies.py routers [--trace NAME] [--router NAME]
       python benchmarks/policies.py ppo-k [--runs N] [--steps N]
       python benchmarks/policies.py ppo-routing [--seed N] [--steps N]

Whatever is tuned is tuned on the validation seeds. Results are paired, and on a trace are for its test part.
"""

import tempfile

import gymnasium as gym
import pandas as pd
from common import REPORTING_SEEDS, VALIDATION_SEEDS, run

import qba_gym
from qba_gym._display import change, figure
from qba_gym.baselines import FCFS, HRRN, QBA
from qba_gym.baselines.names import ROUTERS
from qba_gym.routers import LMetric, RoundRobin
from qba_gym.scenario import resolve
from qba_gym.sizing.capacity import searches
from qba_gym.traffic.source import Source

SERVERS = {
    "azure2023-conv": "vllm-rtx4090-llama31-8b",
    "azure2023-code": "vllm-rtxpro6000x2-qwen3-32b",
    "mooncake-conversation": "vllm-gb10",
}
RULES = {  # each with its predictor
    "FCFS": (FCFS(), {"enabled": False}),
    "QBA by response, learned": (QBA(), {"learned": True, "long_by": "response"}),
    "QBA by size": (QBA(), {"enabled": False, "long_by": "size"}),
    "QBA by size, learned": (QBA(), {}),
    "HRRN": (HRRN(), {"enabled": False}),
}
TIER_ENGINES = {
    "FCFS": {},
    "strict priority": {"scheduling_policy": "priority"},
    **{f"tier_quota={k}": {"scheduling_policy": "priority", "tier_quota": k} for k in (19, 9, 4)},
}
FLEET_WINDOWS = {"azure2023-conv": 1900, "azure2023-code": 880, "mooncake-conversation": 2000}  # requests
FLEET_ORDERS = ("shortest-prompt", "hrrn", "least-work:cache_weight=1", "deadline:urgency=2,cache_weight=1")
COMMON_ROUTERS = ("round-robin", "least-loaded", "cache-aware", "kv-cost")
FLEET_BUDGETS = (256, 512, 1024, 2048, 4096)


def windows_of(trace, requests, **workload):
    return {"trace": trace, "parts": (0.3, 0.2, 0.5), "requests": requests, **workload}


def report(table, against, metrics):
    """Prints the means of the policy `against`, and each other's change from them."""
    summary = qba_gym.compare(table, against).set_index(["policy", "metric"])
    means = summary["mean"][against]
    print(f"| {against} |", " | ".join(f"{each} {figure(means[each])}" for each in metrics))
    changes = summary[["change", "change_low", "change_high"]]
    for name in table["policy"].unique():
        if name != against:
            print(f"| {name} |", " | ".join(change(*changes.loc[name, each]) for each in metrics))


def rules(requests: int = 500):
    """Rules that see no true length, at 90% load on the public traces, in windows of so many requests."""
    for trace, server in SERVERS.items():
        workload = windows_of(trace, requests, load=0.9)
        table = pd.concat(
            qba_gym.evaluate({name: rule}, scenario=server, workload=workload, predictor=predictor)
            for name, (rule, predictor) in RULES.items()
        )
        print(f"{trace}, {table['window'].nunique()} windows")
        report(table, "FCFS", ("cost", "mean_ttft", "max_wait"))


def predictor():
    """How good the learned lengths are on each whole trace, after 1,000 requests."""
    for trace, server in SERVERS.items():
        workload = {"trace": trace, "load": 0.9, "warmup": 1000}
        quality = qba_gym.simulate(FCFS(), scenario=server, workload=workload).prediction_quality
        print(trace, {name: round(value, 2) for name, value in quality.items()})


def tiers():
    """What a quota between tiers costs the top one, which alone floods the server."""
    rows = [
        {"policy": name, "seed": seed, **tier_figures(engine, seed)}
        for name, engine in TIER_ENGINES.items()
        for seed in REPORTING_SEEDS[:9]  # one for each window
    ]
    summary = qba_gym.compare(pd.DataFrame(rows), "strict priority")
    print(summary[["policy", "metric", "mean", "difference_low", "difference_high"]].round(3).to_string())


def tier_figures(engine, seed, trace="azure2023-conv"):
    workload = windows_of(trace, 1000, load=1.5, timeout=60, priorities={0: 0.8, 10: 0.2})
    episode = qba_gym.simulate(FCFS(), seed, scenario=SERVERS[trace], workload=workload, engine=engine)
    requests, by_tier = episode.requests, episode.by_tier
    during = requests[requests["start"].between(*requests["arrival"].quantile([0.25, 1]))]
    gave_up = by_tier["timeouts"] / by_tier["requests"]
    return {
        "lower tier's share of starts": (during["priority"] == 10).mean(),
        **{f"tier {tier}: mean TTFT": by_tier["mean_ttft"][tier] for tier in by_tier.index},
        **{f"tier {tier}: gave up": gave_up[tier] for tier in by_tier.index},
    }


def routers(trace: list[str] = tuple(SERVERS), router: list[str] = COMMON_ROUTERS):
    """Each router's capacity with 8 replicas, under FCFS and the best order inside the replicas.

    The token budget is chosen for round robin with FCFS, and the order for each router. A cell has the
    requests a second, and in brackets the mean TTFT at that rate of the 2% with the longest prompts.
    """
    for each in trace:
        compare_routers(each, router)


def compare_routers(trace, names):
    def validated(name, budget, order):
        return fleet_search(name, trace, budget, order, VALIDATION_SEEDS).rate

    budget = max(FLEET_BUDGETS, key=lambda budget: validated("round-robin", budget, "fcfs"))
    plain = fleet_search("round-robin", trace, budget, "fcfs", REPORTING_SEEDS)
    print(f"{trace}: a budget of {budget}; round robin saturates at {figure(plain.curve.saturation)}")
    for name in names:
        rates = {order: validated(name, budget, order) for order in FLEET_ORDERS}
        for order in ("fcfs", max(rates, key=rates.get)):
            found = fleet_search(name, trace, budget, order, REPORTING_SEEDS)
            cell = f"{figure(found.rate)} ({ttft_of_the_largest(found):.1f} s)"
            print(f"{trace} | {name} | {order} | {cell} | {change(*found.gain_over(plain))}")


def fleet_search(router, trace, budget, order, seeds):
    """Unlike `capacity`, it works out an interval only when asked for one."""
    scenario = resolve(
        SERVERS[trace],
        workload=windows_of(trace, FLEET_WINDOWS[trace]),
        engine={"token_budget": budget, "max_wait": 60},  # the guard is the plug-in's
        objective={"slo": {"ttft": 5, "tpot": 0.1}},
        fleet={"replicas": 8, "scheduler": order},
    )
    return searches([ROUTERS[router]], 0.9, Source(scenario).one_per_sample(seeds), {"scenario": scenario})[0]


def ttft_of_the_largest(found):
    curve, paced = found.curve, {"scenario": found.curve.scenario, "workload": {"rate": found.rate}}
    requests = pd.concat(qba_gym.simulate(curve.policy, seed, **paced).requests for seed in curve.seeds)
    largest = requests.nlargest(len(requests) // 50, "prompt_tokens")
    return (largest["first_token"] - largest["arrival"]).mean()


def stock_ppo(env, seed, steps):
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    return PPO("MlpPolicy", env, seed=seed).learn(steps)


def ppo_k(runs: int = 5, steps: int = 100_000):
    """SB3's PPO with every default in QBATuneK-v0, against the best fixed k."""
    models = {f"seed {seed}": stock_ppo(gym.make("QBATuneK-v0"), seed, steps) for seed in range(runs)}
    tuned = qba_gym.tune(QBA, {"k": range(1, 15)}, jobs=1)
    best = f"k={tuned.best.k}"
    table = qba_gym.evaluate({best: tuned.best, **models, "all seeds": list(models.values())})
    report(table, best, ("cost", "max_wait"))


def ppo_routing(seed: int = 0, steps: int = 200_000, replicas: list[int] = (8, 4, 16)):
    """SB3's PPO with every default in QBARouting-v0 on Mooncake, against the routers.

    It trains with 8 replicas. The saved agent is then scored with each number of replicas.
    """
    scenario = {
        "scenario": "vllm-rtxpro6000x2-qwen3-32b",
        "workload": windows_of("mooncake-conversation", 600, load=0.7),
        "objective": {"measure": "ttft"},
    }
    model = stock_ppo(gym.make("QBARouting-v0", **scenario, fleet={"replicas": 8}), seed, steps)
    with tempfile.TemporaryDirectory() as folder:
        agent = qba_gym.agents.save(model, folder)
    for count in replicas:
        fleet = scenario | {"fleet": {"replicas": count}}
        best = qba_gym.bar(**fleet)
        policies = {"round robin": RoundRobin(), "lmetric": LMetric(), "best": best, "ppo": agent}
        table = qba_gym.evaluate(policies, **fleet)
        print(f"{count} replicas, where the best router is {best}")
        for against in ("round robin", "best"):
            report(table, against, ("cost", "mean_ttft", "p99_ttft", "mean_latency"))


if __name__ == "__main__":
    run(__doc__, rules, predictor, tiers, routers, ppo_k, ppo_routing)
