"""How well estimates match measured servers of quantised, mixture-of-experts and dense models.

Usage: python benchmarks/models.py latencies|caches|hybrids|experts FOLDER

FOLDER has the runs, start-up logs and configs that docs/measurements.md credits.
"""

import heapq
from pathlib import Path

import numpy as np
import pandas as pd
from common import run

import qba_gym
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve
from qba_gym.sizing.machines import machine_of
from qba_gym.sizing.memory import GIB, free_bytes

REQUESTS_A_CLIENT = 10
FITTED_UP_TO, CHECKED = 16, 64  # clients
HELD_OUT = ("kimi-k2.5-int4", "kimi-k2.5-nvfp4", "llama-70b-nvfp4")  # when the constants were last adjusted


def rows_in(folder: Path, name="runs.csv"):
    """Each has its model's folder as `config`."""
    table = pd.read_csv(folder / name)
    return table.assign(config=[folder / "models" / model for model in table["model"]])


def workload_of(row):
    """A closed loop, in which both lengths are uniform from `least_share` of the row's to all of it."""
    random, count = np.random.default_rng(42), REQUESTS_A_CLIENT * row.clients
    lengths = {
        f"{part}_tokens": random.integers(int(row.least_share * most), most, count, endpoint=True)
        for part, most in (("prompt", row.prompt), ("response", row.response))
    }
    return {"trace": pd.DataFrame(lengths), "concurrency": row.clients, "requests": count, "max_tokens": None}


def scenario_of(row):
    """The estimated server of one of `rows_in`, with that run's flags and clients."""
    server = qba_gym.estimate(row.gpu, row.config, row.gpus, "fp8" if row.kv_bytes == 1 else "auto")
    flags = {"token_budget": row.token_budget, "prefix_caching": False}
    return resolve(server, engine=flags, workload=workload_of(row))


def errors_of(row):
    """Of the simulated means, as shares of the measured ones."""
    requests = qba_gym.simulate(FCFS(), 42, scenario=scenario_of(row)).requests
    ttft = requests["first_token"] - requests["arrival"]
    tpot = (requests["finish"] - requests["first_token"]) / (requests["response_tokens"] - 1)
    return {"tpot": 1000 * tpot.mean() / row.tpot_ms - 1, "ttft": 1000 * ttft.mean() / row.ttft_ms - 1}


def with_errors(rows):
    return rows.join(pd.DataFrame([errors_of(row) for row in rows.itertuples()], index=rows.index))


def summary(name, rows):
    figures = (
        f"{key} {errors.abs().median():5.1%} (bias {errors.median():+6.1%}, "
        f"P90 {errors.abs().quantile(0.9):4.0%})"
        for key in ("tpot", "ttft")
        if len(errors := rows[key].dropna())
    )
    print(f"{name:22} {len(rows):3} runs  {'  '.join(figures)}")


def latencies(folder: Path):
    """The median errors of the mean TPOT and TTFT, by model and GPU."""
    rows = with_errors(rows_in(folder))
    for (model, gpu), group in rows.groupby(["model", "gpu"]):
        summary(f"{model} {gpu}", group)
    for model, group in rows.groupby("model"):
        if group["gpu"].nunique() > 1:
            summary(model, group)
    is_held_out = rows["model"].isin(HELD_OUT)
    for name, group in (("fitted", rows[~is_held_out]), ("held out", rows[is_held_out]), ("all", rows)):
        summary(name, group)


def hybrids(folder: Path):
    """The same for a hybrid model, which was measured on SGLang, and whose flags are assumed."""
    flags = {"least_share": 0.8, "kv_bytes": 2, "token_budget": 16_384, "ttft_ms": np.nan}
    summary("hybrid", with_errors(rows_in(folder, "sglang-hybrid.csv").assign(**flags)))


def cache_errors(folder: Path):
    """Of the weights and the cache on each H100, at the share of its memory that the server was given."""
    rows = rows_in(folder, "kv.csv")
    for index, row in rows.iterrows():
        machine = machine_of("h100", row.config, row.gpus)
        free, layers = free_bytes(machine, row.share), machine.model.layers
        rows.loc[index, "weights"] = machine.weight_bytes / GIB / row.weights_gib - 1
        # These logs count every layer as full.
        rows.loc[index, "tokens"] = free / machine.layer_kv_bytes / layers / row.logged_tokens - 1
    return rows[["model", "gpus", "weights", "tokens"]]


def caches(folder: Path):
    """The errors of the weights' size and of the KV cache's, against vLLM's start-up logs."""
    print(cache_errors(folder).to_string(index=False, float_format="{:+.1%}".format))


def log_of(row):
    """Only a run's means were published, so every request is given those."""
    random, free, requests = np.random.default_rng(0), [0.0] * row.clients, []
    for _ in range(REQUESTS_A_CLIENT * row.clients):
        prompt, response = (
            round(most * random.uniform(row.least_share, 1)) for most in (row.prompt, row.response)
        )
        first_token = (arrival := heapq.heappop(free)) + row.ttft_ms / 1000
        heapq.heappush(free, finish := first_token + (response - 1) * row.tpot_ms / 1000)
        requests.append((arrival, prompt, response, first_token, finish))
    return pd.DataFrame(
        requests, columns=["arrival", "prompt_tokens", "response_tokens", "first_token", "finish"]
    )


def experts(folder: Path):
    """A mixture's TPOT at 64 clients, once it has been calibrated on up to 16."""
    errors = []
    for (name, gpu, gpus, prompt), rows in pd.read_csv(folder / "runs.csv").groupby(
        ["model", "gpu", "gpus", "prompt"]
    ):
        fitted, checked = (
            list(each.itertuples())
            for each in (rows.query(f"clients <= {FITTED_UP_TO}"), rows.query(f"clients == {CHECKED}"))
        )
        hardware = {"gpu": gpu, "model": folder / "models" / name, "gpus": gpus}
        hardware["kv_dtype"] = "fp8" if rows["kv_bytes"].iloc[0] == 1 else "auto"
        if len(fitted) < 2 or not checked or not machine_of(**hardware).expert_share:
            continue
        fit = qba_gym.calibrate(
            [log_of(row) for row in fitted],
            token_budget=fitted[0].token_budget,
            concurrency=[row.clients for row in fitted],
            engine={"prefix_caching": False},
            **hardware,
        )
        errors.append(fit.check(log_of(checked[0]), concurrency=CHECKED)["mean_tpot"])
        print(f"{name} on {gpus} {gpu}, prompts of {prompt}: {errors[-1]:+.1%}")
    print(
        f"median error of {len(errors)}: {np.median(np.abs(errors)):.1%}; worst {max(errors, key=abs):+.1%}"
    )


if __name__ == "__main__":
    run(__doc__, latencies, caches, hybrids, experts)
