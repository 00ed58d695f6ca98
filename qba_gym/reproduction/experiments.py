"""The paper's sweeps, each reduced to a table of means and 95% intervals."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from qba_gym import surrogate
from qba_gym.baselines.names import PAPER_RULES
from qba_gym.evaluation.comparison import interval
from qba_gym.scenario import resolve
from qba_gym.supply.source import Source

Sweep = Callable[..., pd.DataFrame]  # `sweep`, with its workers chosen

WAITS = ["mean_wait", "p99_wait", "short_p99_wait", "long_p99_wait"]
_ERRORS = [round(0.05 * step, 2) for step in range(9)]
AXES: dict[str, Sequence[float]] = {
    "workload.rate": range(26, 41),
    "policy.k": range(2, 15, 2),
    "policy.gamma": [round(0.5 + 0.05 * step, 2) for step in range(11)],
    "predictor.short_to_long": _ERRORS,
    "predictor.long_to_short": _ERRORS,
}
FORMULA_RATES = range(27, 33)
_TRACE_PROTOCOL = {"rate": 32, "token_scale": 0.44}


def curves(sweep: Sweep, policies: Mapping[str, Any], seeds: Sequence[int], requests: int) -> pd.DataFrame:
    """A row for each axis, policy, value and metric. The value is NaN for a policy without that setting."""
    rows = []
    for axis, values in AXES.items():
        episodes = sweep(policies, {axis: values}, seeds, workload={"requests": requests})
        for (policy, value), group in episodes.groupby(["policy", axis], sort=False, dropna=False):
            by_seed = group.groupby("seed")[WAITS].mean() if "run" in group else group
            rows += [(axis, policy, value, metric, *interval(by_seed[metric].to_numpy())) for metric in WAITS]
    return pd.DataFrame(rows, columns=["axis", "policy", "value", "metric", "mean", "low", "high"])


def formula_waits() -> pd.DataFrame:
    model = surrogate.fit()
    rows = [
        (name, rate, model.mean_wait(rule, rate))
        for name, rule in PAPER_RULES.items()
        for rate in FORMULA_RATES
    ]
    return pd.DataFrame(rows, columns=["policy", "rate", "mean_wait"])


def trace_protocol(trace: Any, seeds: Sequence[int], requests: int) -> tuple[dict[str, Any], list[int]]:
    """Table II's workload, and a seed for each of its non-overlapping windows."""
    workload = {"trace": trace, "requests": requests, **_TRACE_PROTOCOL}
    windows = Source(resolve("paper", workload=workload)).windows
    assert windows is not None
    return workload, list({windows.index(seed): seed for seed in reversed(seeds)}.values())[::-1]


def trace_table(
    sweep: Sweep, policies: Mapping[str, Any], workload: dict[str, Any], seeds: Sequence[int]
) -> pd.DataFrame:
    """Table II. Windows are of one size, so the mean of their means is the pooled mean."""
    episodes = sweep(policies, None, seeds, workload=workload)
    episodes["overflow_batches"] = np.round(episodes["kv_overflow_rate"] * episodes["batches"]).astype(int)
    medians = {name: (name, "median") for name in (*WAITS[1:], "p99_ttft")}
    means = {name: (name, "mean") for name in ("throughput", "utilization")}
    table = episodes.groupby("policy", sort=False).agg(
        mean_wait=("mean_wait", "mean"),
        **medians,
        **means,
        overflow_batches=("overflow_batches", "sum"),
        windows=("window", "nunique"),
    )
    return table.reset_index()
