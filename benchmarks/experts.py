"""How well a mixture of experts that is calibrated on up to 16 clients foretells its time per token at 64.

Usage: python benchmarks/experts.py FOLDER

FOLDER has runs.csv, with the mean times of closed loops from ai-dynamo/aiconfigurator (Apache-2.0), and each
model's config under models/. Only means were published, so every request of a log is given those.
"""

import heapq
from pathlib import Path

import numpy as np
import pandas as pd
from common import run

import qba_gym
from qba_gym.sizing.machines import machine_of

FITTED_UP_TO, CHECKED = 16, 64


def log_of(row, laps):
    random, free, requests = np.random.default_rng(0), [0.0] * row.clients, []
    for _ in range(laps * row.clients):
        prompt, response = (
            round(most * random.uniform(row.least_share, 1)) for most in (row.prompt, row.response)
        )
        first_token = (arrival := heapq.heappop(free)) + row.ttft_ms / 1000
        heapq.heappush(free, finish := first_token + (response - 1) * row.tpot_ms / 1000)
        requests.append((arrival, prompt, response, first_token, finish))
    return pd.DataFrame(
        requests, columns=["arrival", "prompt_tokens", "response_tokens", "first_token", "finish"]
    )


def calibrate(folder: Path, laps: int = 10):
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
            [log_of(row, laps) for row in fitted],
            token_budget=fitted[0].token_budget,
            concurrency=[row.clients for row in fitted],
            engine={"prefix_caching": False},
            **hardware,
        )
        errors.append(fit.check(log_of(checked[0], laps), concurrency=CHECKED)["mean_tpot"])
        print(f"{name} on {gpus} {gpu}, prompts of {prompt}: {errors[-1]:+.1%}")
    print(
        f"median error of {len(errors)}: {np.median(np.abs(errors)):.1%}; worst {max(errors, key=abs):+.1%}"
    )


if __name__ == "__main__":
    run(__doc__, calibrate)
