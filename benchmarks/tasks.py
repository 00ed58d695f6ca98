"""How the benchmark's tasks were set, and whether they are well posed.

Usage: python benchmarks/tasks.py knobs SCENARIO ...
       python benchmarks/tasks.py bars SCENARIO ...
       python benchmarks/tasks.py well-posed [TASK ...]
       python benchmarks/tasks.py quotas
       python benchmarks/tasks.py fit-sessions TURNS
       python benchmarks/tasks.py cliffs TURNS

TURNS is a CSV file with a row for each top-level turn of callanjfox/kv-cache-tester's sessions (Callan Fox,
WEKA; Apache-2.0). Its columns are `trace` (the session's number), `in`, `out`, `think_time` and
`shared_blocks` (the first blocks of 64 tokens that the prompt shares with the one before).
"""

from typing import Annotated

import numpy as np
import pandas as pd
import typer
from common import REPORTING_SEEDS, VALIDATION_SEEDS, run

import qba_gym
from qba_gym._display import change
from qba_gym.baselines import FCFS, HRRN, PSF, QBA, Deadline, LeastWork, Pinning, SessionCap
from qba_gym.experiments.tuning import tuned_rules
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source
from qba_gym.traffic.traces.generated import FRESH_BELOW, GENERATED_SESSIONS, LONGEST_TURN, Model

TASKS_ON_TRACES = ["chat-v2", "code-v2", "long-context-v2", "tiers-v2", "fleet-v2", "sessions"]
TASKS_ON_TRACES += ["sessions-shifting", "chat-shifting"]
PARTS = {"training": range(2**31, 2**32, 21_474_837), "validation": VALIDATION_SEEDS, "test": REPORTING_SEEDS}
BUDGETS = [128, 192, 256, 320, 384, 512, 640, 768, 1024, 2048, 4096, 8192, 16384, 32768]
WATERMARKS = [0, 0.005, 0.01, 0.02, 0.05]
SESSION_RIVALS = {  # from `bars sessions`
    "Pinning": Pinning(30),
    "SessionCap": SessionCap(32),
    "LeastWork": LeastWork(0, 0.25, long_weight=0.6, head_start=0, cache_weight=1, fill_weight=1),
}
BLOCK = 64
# A preset, its cache, and the numbers of sessions in flight to try.
SERVERS = {
    "small": ("vllm-rtxpro6000x2-qwen3-32b", 400_000, range(2, 12)),
    "large": ("vllm-gb10", 1_500_000, range(16, 38, 2)),
}


def episodes(rule, seeds, scenario, **sections):
    """Several seeds can give one episode of a trace, which counts once."""
    table = qba_gym.evaluate({"rule": rule}, seeds, scenario=scenario, **sections)
    return table.drop(columns="seed").drop_duplicates()


def cost(rule, seeds, scenario, **sections):
    return episodes(rule, seeds, scenario, **sections)["cost"].mean()


def with_budget(scenario, budget):
    return {"token_budget": budget, "max_running": min(budget, scenario.engine.max_running)}


def knobs(names: list[str], seeds: int = 28):
    """The best token budget and watermark for the best untuned rule, on so many validation seeds."""
    for name in names:
        print(name)
        scenario = resolve(name)
        rules = [HRRN(), LeastWork(), *([Deadline()] if scenario.objective.slo else [])]
        if scenario.workload.sessions:
            rules = [QBA(), LeastWork(cache_weight=1)]
        budgets = [with_budget(scenario, budget) for budget in BUDGETS]
        for engines in (budgets, [{"watermark": watermark} for watermark in WATERMARKS]):
            costs = [
                min(cost(rule, VALIDATION_SEEDS[:seeds], scenario, engine=engine) for rule in rules)
                for engine in engines
            ]
            best = engines[np.argmin(costs)]
            scenario = resolve(scenario, engine=best)
            print(f"  {best}, of costs {np.round(costs, 3).tolist()}")


def bars(names: list[str], seeds: int = 100):
    """Tune every fixed rule on the scenario as it stands, on so many seeds. The cheapest is its bar."""
    for name in names:
        print(name)
        for rule, tuned_cost in tuned_rules(Source(resolve(name)), VALIDATION_SEEDS[:seeds]):
            print(f"  {tuned_cost:.4f}  {rule}")


def well_posed(tasks: Annotated[list[str] | None, typer.Argument()] = None):
    """The bar's cost on each part, and how it changes with windows four times as long or another budget."""
    for task in tasks or TASKS_ON_TRACES:
        print(f"{task}: {'; '.join(findings(qba_gym.bar(task), resolve(task)))}")


def findings(bar, scenario):
    tables = {part: episodes(bar, seeds, scenario) for part, seeds in PARTS.items()}
    costs = {part: table["cost"].mean() for part, table in tables.items()}
    smallest_part = Source(resolve(scenario, workload={"requests": None})).episode_length
    requests = min(4 * scenario.workload.requests, smallest_part)
    for part, seeds in PARTS.items():
        longer = cost(bar, seeds[:24], scenario, workload={"requests": requests})
        yield f"{part} {costs[part]:.3g} (×{longer / costs[part]:.2f} if longer)"
    by_window = tables["test"].groupby("window")["cost"].mean()
    yield f"largest test window {by_window.max() / by_window.sum():.0%}"
    for factor in (0.5, 0.75, 1.5, 2):
        budget = round(factor * scenario.engine.token_budget)
        nearby = cost(bar, VALIDATION_SEEDS, scenario, engine=with_budget(scenario, budget))
        yield f"budget {budget}: {nearby / costs['validation'] - 1:+.1%}"


def quotas():
    """How k and the tuned rivals rank against the bar of `sessions`, also in windows four times as long."""
    rules = {"bar": qba_gym.bar("sessions")} | {f"k = {k}": QBA(k) for k in (1, 2, 10, 20, 100)}
    rules |= {"no quota": PSF(), "FCFS": FCFS(), **SESSION_RIVALS}
    usual = resolve("sessions").workload.requests
    for part, requests in (("validation", usual), ("test", usual), ("test", 4 * usual)):
        print(f"{part}, in windows of {requests:,} turns")
        table = qba_gym.evaluate(rules, PARTS[part], scenario="sessions", workload={"requests": requests})
        worst = table.groupby("policy")["max_ttft"].max()
        costs = table.pivot_table("cost", "window", "policy")
        losses = costs.gt(costs["bar"], axis=0).sum()
        for row in qba_gym.compare(table, "bar").query("metric == 'cost'").itertuples():
            against = change(row.change, row.change_low, row.change_high)
            print(
                f"  {row.policy}: {row.mean:.1f}, {against}, worst TTFT {worst[row.policy]:.0f} s, "
                f"worse in {losses[row.policy]} of {len(costs)} windows"
            )


def real_turns(file, parity):
    """Of the odd or even sessions, each cut before its first turn that is too long. And their uncut sizes."""
    turns = pd.read_csv(file).query(f"trace % 2 == {parity}").fillna({"think_time": 0})
    sizes = turns.groupby("trace").size()
    turns = turns[(turns["in"] + turns["out"] > LONGEST_TURN).groupby(turns["trace"]).cumsum() == 0]
    last = turns.groupby("trace")[["in", "out"]].shift()
    extends = turns["shared_blocks"] >= last["in"] // BLOCK
    return turns.assign(last_in=last["in"], last_out=last["out"], extends=extends), sizes[
        turns["trace"].unique()
    ]


def log_normal(values):
    """The median and sigma that keep the median and the mean, since a server's load follows means."""
    return values.median(), np.sqrt(2 * np.log(values.mean() / values.median()))


def fit_sessions(file: str):
    """The constants of generated-sessions, from the odd-numbered real sessions."""
    turns, sizes = real_turns(file, 1)
    first, later = turns.loc[turns["last_in"].isna(), "in"], turns.dropna(subset="last_in")
    is_rewritten = later["shared_blocks"] * BLOCK < later["last_in"] / 2
    rewritten, others = later[is_rewritten], later[~is_rewritten]
    added = (others["in"] - others["last_in"] - others["last_out"]).clip(lower=0)
    turn = turns.groupby("trace").cumcount()[others.index]
    octave = np.log2(turn).astype(int)
    means = np.log([each.groupby(octave).mean() for each in (turn, added)])
    decay = -np.polyfit(*means, 1, w=np.sqrt(turn.groupby(octave).size()))[0]
    fresh = np.log(first[first < FRESH_BELOW])
    median_think, p90_think, longest_think = later["think_time"].quantile([0.5, 0.9, 0.999])
    exponent = np.log(5) / np.log(p90_think / median_think)
    model = Model(
        turns=log_normal(sizes),
        fresh_prompt=(np.exp(fresh.mean()), fresh.std()),
        resumed=(first >= FRESH_BELOW).mean(),
        response=log_normal(turns["out"]),
        added=log_normal(added * turn**decay),
        added_decay=decay,
        shortest_think=median_think / 2 ** (1 / exponent),
        think_exponent=exponent,
        longest_think=longest_think,
        edited=(~others["extends"]).mean(),
        rewritten=is_rewritten.mean(),
        kept=rewritten["shared_blocks"].median() * BLOCK,
        compacted=(rewritten["in"] < rewritten["last_in"] / 2).mean(),
    )
    for name, values in model._asdict().items():
        print(name, *(f"{float(f'{value:.3g}'):g}" for value in np.atleast_1d(values)))


def as_trace(turns):
    follows = turns["last_in"].notna()
    whole = np.minimum(turns["last_in"] + turns["last_out"].clip(lower=1), turns["in"])
    shared = whole.where(turns["extends"], turns["shared_blocks"] * BLOCK).where(follows, 0).astype(int)
    return pd.DataFrame(
        {
            "session": turns["trace"],
            "prompt_tokens": turns["in"],
            "response_tokens": turns["out"],
            "think": turns["think_time"].clip(lower=0),
            "shares_with": (shared > 0).astype(int),
            "shared_tokens": shared,
        }
    )


def cliffs(file: str, episodes: int = 3):
    """FCFS's cliff on the even-numbered real sessions, and on so many generated episodes of their length.

    The peak is the number in flight with the most turns an hour. The cliff is the number, interpolated, at
    which throughput has first fallen 25% below that.
    """
    real = as_trace(real_turns(file, 0)[0])
    for server, (preset, kv_capacity, counts) in SERVERS.items():
        engine = {"kv_capacity": kv_capacity, "max_running": 128}
        for name, trace in {"real": real, "generated": GENERATED_SESSIONS}.items():
            workload = {"trace": trace, "requests": len(real), "max_think": 600}
            seeds, paces = REPORTING_SEEDS[:episodes], []
            for count in counts:
                workload["concurrency"] = count
                table = qba_gym.evaluate(FCFS(), seeds, scenario=preset, engine=engine, workload=workload)
                paces.append(table["turns_per_hour"].mean())
            peak = np.argmax(paces)
            low = next(place for place in range(peak, len(paces)) if paces[place] < 0.75 * paces[peak])
            cliff = np.interp(
                0.75 * paces[peak], [paces[low], paces[low - 1]], [counts[low], counts[low - 1]]
            )
            print(f"{server}, {name}: peak of {paces[peak]:.0f} at {counts[peak]}, cliff at {cliff:.1f}")
            print(f"  {dict(zip(counts, map(round, paces), strict=True))}")


if __name__ == "__main__":
    run(__doc__, knobs, bars, well_posed, quotas, fit_sessions, cliffs)
