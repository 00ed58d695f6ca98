"""What adapting k gains where the load shifts. Every rule is tuned on validation data.

Usage: python benchmarks/adapting.py stock RUNS
       python benchmarks/adapting.py task TASK AGENTS ... [--max-wait SECONDS]
       python benchmarks/adapting.py unseen TRACE

`stock` trains SB3's default PPO on sessions-shifting, into RUNS/seed-<n>. Each of AGENTS is a shipped agent,
or a folder of such runs. TRACE is a file of sessions, such as those of callanjfox/kv-cache-tester.
"""

import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
from common import REPORTING_SEEDS, VALIDATION_SEEDS, run
from policies import stock_ppo
from sessions import MAX_THINK, halves_of, shuffled

import qba_gym
from qba_gym._display import change, figure
from qba_gym.baselines import QBA, Pinning
from qba_gym.baselines.rules import K_BY_CACHE
from qba_gym.experiments.limits import closest
from qba_gym.scenario import resolve
from qba_gym.scheduling.observing import OBSERVATIONS

TUNING_SEEDS = VALIDATION_SEEDS[:48]
KS = sorted({*K_BY_CACHE, 4, 7})
# For each observation, the entries on which a rule may switch its k, and the thresholds to try.
SWITCHES = {
    "cache": {"long_head_wait": (-0.5, 0.1, 0.7, 1.3), "age_overwritten": (-1.2, -0.5, 0.2)},
    "scale_free": {"long_head_wait": (-1, -0.5, 0, 0.5, 1)},
}
H100 = {  # about that of a model of 8 billion weights
    **{"server": "vllm", "timing": "roofline", "token_budget": 8192, "kv_capacity": 460000},
    **{
        "base_time": 0.0067,
        "time_per_token": 1.9e-05,
        "time_per_kv_token": 4.6e-08,
        "time_per_pair": 8.3e-10,
    },
}


def stock(runs: Path, count: int = 3, first: int = 0, steps: int = 100_000):
    for seed in range(first, first + count):
        model = stock_ppo(gym.make("QBATuneK-v0", scenario="sessions-shifting"), seed, steps)
        qba_gym.agents.save(model, runs / f"seed-{seed}")


def two_valued(observation, entry, threshold, low, high):
    """QBA with the low k while this entry is above the threshold. It may switch after every start."""
    column = OBSERVATIONS[observation].queue_names.index(entry)
    options = {"observation": observation, "k_values": [high, low], "hold": 1}
    return qba_gym.Agent(lambda seen: 1 * (seen[:, column] > threshold), "QBATuneK-v0", options, batched=True)


def best_of(candidates, scenario, limits):
    """The cheapest that meets the limits, or else the closest."""
    table = qba_gym.evaluate(candidates, TUNING_SEEDS, scenario=scenario)
    rows = table.groupby("policy").agg({"cost": "mean", "max_wait": "max"}).sort_values("cost")
    name = rows.index[closest(limits, rows.to_dict("records"))]
    print(f"validation: {name} costs {rows['cost'][name]:.4g}, longest wait {rows['max_wait'][name]:.4g} s")
    return name, candidates[name]


def agents_in(name):
    return [qba_gym.agents.load(each) for each in sorted(Path(name).glob("seed-*")) or [name]]


def task(name: str, agents: list[str], max_wait: float = np.inf):
    """The agents on the test part, against the best fixed k and against rules that have more knobs."""
    limits = {"max_wait": max_wait} if max_wait < np.inf else {}
    by_cache = resolve(name).predictor.long_by == "cache"
    observation = "cache" if by_cache else "scale_free"
    against, fixed = best_of({f"k = {k}": QBA(k) for k in KS}, name, limits)
    rules = {against: fixed, "k = 5": QBA()}
    near = [k for k in KS if fixed.k / 2 <= k <= 2 * fixed.k]
    searches = [{f"k = {k}, γ = {gamma}": QBA(k, gamma) for k in near for gamma in (0.5, 0.9, 0.95)}]
    for entry, thresholds in SWITCHES[observation].items():
        settings = itertools.product(thresholds, (1, 2, 3), (5, 1000))
        searches.append(
            {
                f"k = {high}, or {low} while {entry} > {at}": two_valued(observation, entry, at, low, high)
                for at, low, high in settings
            }
        )
    rules |= dict(best_of(each, name, limits) for each in searches) | {"the bar": qba_gym.bar(name)}
    for agent in agents:
        runs = agents_in(agent)
        rules |= {agent: runs}
    table = qba_gym.evaluate(rules, REPORTING_SEEDS, scenario=name)
    for base in [against, *list(rules)[-len(agents) - len(searches) : -len(agents)]]:
        report(table, base, rules if base == against else agents)


def report(table, against, names):
    print(f"against {against}: cost, mean latency, mean P99 TTFT, longest wait")
    summary = qba_gym.compare(table, against).set_index(["policy", "metric"])
    for name in names:
        own = summary.loc[name]
        changes = [
            change(*own.loc[metric, ["change", "change_low", "change_high"]])
            for metric in ("cost", "mean_latency", "p99_ttft")
        ]
        rows = table[table["policy"] == name]
        by_sample = rows.groupby(["run", "window"])["cost"].mean() if "run" in rows else None
        print(
            f"  {name}: {own['mean']['cost']:.4g}",
            *changes,
            f"{figure(own['worst']['max_wait'])} s",
            sep=" | ",
        )
        if by_sample is not None and rows["run"].any():
            each = by_sample.groupby("run").mean() / summary["mean"][against, "cost"] - 1
            print("    by run:", ", ".join(f"{value:+.1%}" for value in each))


def unseen(trace: Path, agent: str = "ppo-k-sessions", orders: int = 12):
    """On three servers that the agent never saw, in a closed loop and under a shifting rate.

    Half of the sessions choose each server's k, and the other half are played twice over in random orders.
    """
    servers = {
        "RTX 4090's timing": resolve("vllm-rtx4090-llama31-8b", engine={"kv_capacity": 600_000}),
        "RTX 5070 Ti": resolve("vllm-rtx5070ti-qwen25-05b"),
        "H100, estimated": resolve(engine=H100),
    }
    halves = [[shuffled(half, seed, 2) for seed in range(orders)] for half in halves_of(trace)]
    policies = {f"k = {k}": QBA(k) for k in K_BY_CACHE} | {"Pinning": Pinning(30)}
    policies["agent"] = qba_gym.agents.load(agent)
    for name, server in servers.items():
        scenario = resolve(server, engine={"max_model_len": None}, objective=resolve("sessions").objective)
        for pace, workload in paces_for(scenario, halves[0][0]).items():
            tuning, testing = (play(policies, scenario, half, workload) for half in halves)
            costs = [
                each[each["policy"].str.startswith("k")].groupby("policy")["cost"].mean()
                for each in (tuning, testing)
            ]
            print(f"\n{name}, {scenario.engine.kv_capacity:,} tokens, {pace}")
            chosen, best = (each.idxmin() for each in costs)
            report(testing, chosen, dict.fromkeys([chosen, best, "k = 5", "Pinning", "agent"]))
            if best != chosen:  # which only hindsight could choose
                report(testing, best, ["agent"])


def paces_for(scenario, sessions):
    """Twice as many in flight as the cache has room for, and a rate that swings around what fills it."""
    room = round(scenario.engine.kv_capacity / sessions["prompt_tokens"].mean())
    workload = {"trace": sessions, "concurrency": room, "max_think": MAX_THINK}
    turns_per_hour = qba_gym.simulate(QBA(), scenario=scenario, workload=workload).metrics["turns_per_hour"]
    seconds = len(sessions) / turns_per_hour * 3600
    schedule = [(seconds * sixth / 6, 1.8 if sixth % 2 else 0.5) for sixth in range(6)]
    shifting = {"rate": sessions["session"].nunique() / seconds, "schedule": schedule}
    return {f"{2 * room} in flight": {"concurrency": 2 * room}, "a shifting rate": shifting}


def play(policies, scenario, traces, workload):
    tables = (
        qba_gym.evaluate(
            policies, scenario=scenario, workload={"trace": trace, "max_think": MAX_THINK, **workload}
        )
        for trace in traces
    )
    return pd.concat(table.assign(seed=order, window=order) for order, table in enumerate(tables))


if __name__ == "__main__":
    run(__doc__, stock, task, unseen)
