"""Our batch times against measured step times. Usage: python benchmarks/step_tables.py fit|coverage FOLDER

FOLDER has the ten tables that docs/measurements.md credits. `fit` gives the error of the roofline form on
each, and that of an estimate whose efficiencies were fitted without that GPU. `coverage` calibrates on
simulated servers whose batches take the tables' own times, and counts how often the 95% interval holds their
capacity.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp()  # `coverage` compiles an engine of its own

import numpy as np
import pandas as pd
from calibration import MODELS
from scipy.optimize import least_squares

import qba_gym
from qba_gym._compile import inlined
from qba_gym.baselines import FCFS
from qba_gym.engine.timing import time_for_tokens
from qba_gym.engine.vllm_server import batch, skipping
from qba_gym.scenario import Engine, resolve, step_time
from qba_gym.sizing.estimating import Efficiency, kv_capacity_of, machine_of, timing_of

# The manual's recipe: the token budget, clients, requests, and mean prompt and response tokens.
RECIPE = [
    (2048, 1, 60, 600, 100),
    (2048, 4, 160, 2000, 150),
    (2048, 128, 1000, 1000, 200),
    (256, 32, 400, 1000, 100),
]


def tables_in(folder):
    for path in sorted(Path(folder).glob("*.csv")):
        gpu, _, model = path.stem.partition("-")
        name, _, count = gpu.replace("rtx", "RTX").partition("x")
        table = pd.read_csv(path)
        chunk, context = table["prefill_tokens"], table["prefill_context"]
        table = table.assign(n=table["decodes"] + chunk, m=table["decode_kv_tokens"] + context)
        machine = machine_of(name, MODELS[model], int(count or 1))
        yield path.stem, machine, table.assign(pairs=chunk * (context + chunk / 2))


def errors_of(timing, table):
    times = step_time(Engine(timing="roofline", **timing), table["n"], table["m"], table["pairs"])
    return (times / table["seconds"] - 1).to_numpy()


def fitted(errors, start):
    """The positive values, by name, that make the errors least."""
    named = lambda logs: dict(zip(start, np.exp(logs).tolist(), strict=True))  # noqa: E731
    found = least_squares(
        lambda logs: np.log1p(errors(named(logs))), np.log([*start.values()]), loss="soft_l1", f_scale=0.05
    )
    return named(found.x)


def efficiency_on(tables):
    def errors(values):
        return np.concatenate(
            [errors_of(timing_of(machine, Efficiency(**values)), table) for _, machine, table in tables]
        )

    return Efficiency(**fitted(errors, Efficiency()._asdict()))


def fit(folder):
    tables = list(tables_in(folder))
    print("on all:", {name: f"{value:.2g}" for name, value in efficiency_on(tables)._asdict().items()})
    print(
        "median errors: of the form; of the estimate without that GPU, and its bias; true over estimated "
        "times"
    )
    for name, machine, table in tables:
        own = fitted(lambda timing, table=table: errors_of(timing, table), timing_of(machine))
        estimated = timing_of(machine, efficiency_on([each for each in tables if each[1].gpu != machine.gpu]))
        form, left_out = errors_of(own, table), errors_of(estimated, table)
        ratios = " ".join(f"{own[key] / estimated[key]:.2f}" for key in own)
        print(
            f"{name:24} {np.median(abs(form)):.1%}  {np.median(abs(left_out)):5.1%} "
            f"{np.median(left_out):+6.1%}  {ratios}"
        )


def use_curves(curves):
    """From now on an engine whose knee is 10⁸ + i takes curve i's time for a batch's tokens."""

    @inlined
    def from_curve(config, tokens):
        if config.knee_tokens >= 1e8:
            return curves[int(config.knee_tokens - 1e8), tokens]
        return time_for_tokens(config, tokens)

    batch.time_for_tokens = skipping.time_for_tokens = from_curve


def true_server(index, machine, table):
    """The table's own staircase for a batch's tokens, and the attention that its other rows add."""
    timing = fitted(lambda timing: errors_of(timing, table), timing_of(machine))
    alone = table[table["m"] == 0].sort_values("n")
    dense = alone["seconds"] - timing["time_per_pair"] * alone["pairs"]
    limits = {"server": "vllm", "max_running": 256, "kv_capacity": kv_capacity_of(machine, 2048)}
    engine = limits | timing | {"knee_tokens": 1e8 + index, "request_overhead": 0.01}
    return engine, np.interp(np.arange(2049), alone["n"], dense)


def lengths(random, count, prompt, response):
    tokens = (random.integers(mean // 10, mean * 19 // 10, count) for mean in (prompt, response))
    return pd.DataFrame(dict(zip(("prompt_tokens", "response_tokens"), tokens, strict=True)))


def recipe_logs(engine, recipe, random):
    """Each batch's time varies by 5%, and each answer reaches its client up to a few milliseconds late."""
    for budget, clients, count, *means in recipe:
        workload = {"trace": lengths(random, count, *means), "concurrency": clients, "max_tokens": None}
        noisy = engine | {"token_budget": budget, "jitter": 0.05}
        log = qba_gym.simulate(FCFS(), int(random.integers(10**6)), engine=noisy, workload=workload).requests
        yield log.assign(
            **{name: log[name] + random.normal(0, 0.001, count) for name in ("first_token", "finish")}
        )


def coverage(folder):
    """Each table gives one server that is measured by the recipe, and one measured at 2,048 alone."""
    tables = list(tables_in(folder))
    servers = [true_server(index, *each[1:]) for index, each in enumerate(tables)]
    use_curves(np.array([curve for _, curve in servers]))
    rows = []
    for index, ((name, machine, _), (engine, curve)) in enumerate(zip(tables, servers, strict=True)):
        limits = {key: engine[key] for key in ("max_running", "kv_capacity")}
        random, slo = np.random.default_rng(100 + index), {"ttft": 10 * curve[2048], "tpot": 4 * curve[16]}
        traffic = {
            "trace": lengths(random, 24_000, 1200, 150),
            "rate": 1,
            "requests": 1000,
            "max_tokens": None,
        }

        def capacity(scenario, budget, split, slo=slo, traffic=traffic, limits=limits):
            settings = {"engine": limits | {"token_budget": budget}, "workload": traffic | {"split": split}}
            return qba_gym.capacity(FCFS(), scenario=scenario, objective={"slo": slo}, **settings)

        truth = {
            budget: capacity(resolve(engine=engine), budget, (0.25, 1)).rate for budget in (256, 512, 2048)
        }
        gpu, model = dict(machine.gpu), MODELS[name.partition("-")[2]]
        scenarios = {"estimate": qba_gym.estimate(gpu, model, machine.gpus)}
        for kind, recipe in (("two budgets", RECIPE), ("one budget", [(2048, *run[1:]) for run in RECIPE])):
            logs, budgets = list(recipe_logs(engine, recipe, random)), [run[0] for run in recipe]
            scenarios[kind] = qba_gym.calibrate(logs, token_budget=budgets, **limits).scenario
        for kind, scenario in scenarios.items():
            for budget, true in truth.items():
                found = capacity(scenario, budget, (0, 0.25))
                rate, width = found.rate or 0, (found.high - found.low) / 2 / true
                rows.append((kind, budget, found.low <= true <= found.high, abs(rate / true - 1), width))
                print(
                    f"{name} {kind} {budget}: {true:.3g}, found {rate:.3g} [{found.low:.3g}, "
                    f"{found.high:.3g}]",
                    flush=True,
                )
    table = pd.DataFrame(rows, columns=["kind", "budget", "held", "error", "half_width"]).groupby(
        ["kind", "budget"]
    )
    print(table.agg({"held": "sum", "error": ["median", "max"], "half_width": "median"}).round(3))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"fit": fit, "coverage": coverage}[sys.argv[1]](sys.argv[2])
