"""How well calibration predicts. Usage: python benchmarks/calibration.py measured FOLDER | coverage [SERVERS]

`measured` needs the logs that docs/real-servers.md credits. `coverage` runs that page's recipe on simulated
servers with noise, and counts how often the 95% intervals hold the truth.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import qba_gym
from qba_gym.baselines import FCFS

LIMITS = {"token_budget": 2048, "max_running": 256}
# Clients, requests, and mean prompt and response tokens, which vary by 90% either way.
RECIPE = [(1, 60, 600, 100), (4, 160, 2000, 150), (32, 500, 300, 200), (128, 1000, 1000, 200)]
SERVERS = {
    "base_time": (0.008, 0.025),
    "time_per_token": (3e-5, 1.5e-4),
    "knee_tokens": (50, 250),
    "time_per_kv_token": (5e-8, 3e-7),
    "request_overhead": (0.003, 0.02),
    "lone_token_time": (0, 0.002),
}
CAPACITY = {
    "objective": {"slo": {"ttft": 1.0, "tpot": 0.08}},
    "workload": {"requests": 400, "max_tokens": 4096},
}


def report(fitted, checked=(), **limits):
    began = time.perf_counter()
    fit = qba_gym.calibrate(fitted, **LIMITS | limits)
    print(f"fitted on {', '.join(log.stem for log in fitted)} in {time.perf_counter() - began:.0f} s")
    for name, errors in {"itself": fit.errors, **{log.stem: fit.check(log) for log in checked}}.items():
        print(f"  {name:20}", "  ".join(f"{key} {error:+.1%}" for key, error in errors.items()), flush=True)


def measured(folder):
    def rtx(*clients):
        return [Path(folder, f"rtx5070ti/c{count}.json") for count in clients]

    def gb10(*names):
        return [Path(folder, f"gb10/{name.replace('_', '_answers_')}.csv") for name in names]

    qba_gym.simulate(FCFS(), engine={"server": "vllm"}, workload={"requests": 10})  # compiling is not fitting
    report(rtx(1, 4, 16), rtx(2, 8))
    report(gb10("short_c1", "short_c16", "long_c1", "long_c16"), gb10("short_c4", "long_c8"))
    report([Path(folder, "rtx4090_llama31_8b.jsonl")], kv_capacity=41408)
    report([Path(folder, "rtxpro6000x2_qwen3_32b.jsonl")], max_running=128)
    report(rtx(1), rtx(4, 16))
    report(rtx(4), rtx(1, 16))
    report(gb10("short_c4", "long_c16"), gb10("short_c1", "long_c8"))
    report([Path(folder, "guidellm_l40s_first40.json")])


def recipe_logs(engine, random):
    """Each batch's time varies by 5%, and each answer reaches its client up to a few milliseconds late."""
    for clients, count, *means in RECIPE:
        prompt, response = (random.integers(mean // 10, mean * 19 // 10, count) for mean in means)
        trace = pd.DataFrame({"arrival": 0.0, "prompt_tokens": prompt, "response_tokens": response})
        log = qba_gym.simulate(
            FCFS(),
            seed=int(random.integers(10**6)),
            engine=engine | {"jitter": 0.05},
            workload={"trace": trace, "concurrency": clients, "max_tokens": None},
        ).requests
        yield log.assign(
            **{name: log[name] + random.normal(0, 0.001, count) for name in ("first_token", "finish")}
        )


def coverage(servers="40"):
    rows = []
    for server in range(int(servers)):
        random = np.random.default_rng(server)
        truth = {name: random.uniform(*ends) for name, ends in SERVERS.items()}
        limits = LIMITS | {"kv_capacity": 400_000}
        engine = {"server": "vllm", **limits, **truth}
        logs = list(recipe_logs(engine, random))
        fit = qba_gym.calibrate(logs, **limits)
        for name, (low, high) in fit.intervals.items():
            error = getattr(fit.engine, name) / truth[name] - 1
            rows.append((name, low <= truth[name] <= high, abs(error), (high - low) / 2 / truth[name]))
        true = qba_gym.capacity(FCFS(), seeds=range(2000, 2060), engine=engine, **CAPACITY).rate
        found = qba_gym.capacity(
            FCFS(), seeds=range(10 * server, 10 * server + 10), scenario=fit.scenario, **CAPACITY
        )
        width = (found.high - found.low) / 2 / true
        rows.append(("capacity", found.low <= true <= found.high, abs(found.rate / true - 1), width))
        minutes = sum(log["finish"].max() for log in logs) / 60
        print(
            f"server {server}: {minutes:.1f} GPU-minutes, undetermined {fit.engine.fit.undetermined}",
            flush=True,
        )
    table = pd.DataFrame(rows, columns=["name", "covered", "error", "half_width"]).groupby("name", sort=False)
    print(table.agg({"covered": "mean", "error": ["median", "max"], "half_width": "median"}).round(3))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"measured": measured, "coverage": coverage}[sys.argv[1]](*sys.argv[2:])
