"""The paper's experiments, Figures 2–5 and Table II, written into one folder."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from qba_gym import surrogate
from qba_gym._display import marked
from qba_gym._files import check_new, write_each, write_table
from qba_gym.baselines.names import PAPER_RULES
from qba_gym.experiments.comparison import interval
from qba_gym.experiments.evaluation import Named, name_policies
from qba_gym.experiments.plots import AXIS_LABELS, Style, literal, new_figure, save_figure, styles_for
from qba_gym.experiments.sweeps import sweep
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source
from qba_gym.traffic.traces.errors import TraceError
from qba_gym.traffic.traces.files import PUBLIC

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


def curves(sweep: Sweep, policies: Named, seeds: Sequence[int], requests: int) -> pd.DataFrame:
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
    sweep: Sweep, policies: Named, workload: dict[str, Any], seeds: Sequence[int]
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


_X_LABELS = {
    "workload.rate": "Arrival rate λ (requests/s)",
    "policy.k": "Quota k (short admissions)",
    "policy.gamma": "Aging quantile γ",
    "predictor.short_to_long": "Short-to-long error rate",
    "predictor.long_to_short": "Long-to-short error rate",
}
_BY_CLASS = ("mean_wait", "short_p99_wait", "long_p99_wait")
# Each panel's axis and metric. An axis of None is the surrogate's formula.
PANELS: dict[str, list[tuple[str | None, str]]] = {
    "figure2": [(None, "mean_wait"), ("workload.rate", "mean_wait"), ("workload.rate", "p99_wait")],
    "figure3": [("policy.k", "mean_wait"), ("policy.k", "p99_wait"), ("policy.gamma", "p99_wait")],
    "figure4": [("predictor.short_to_long", metric) for metric in _BY_CLASS],
    "figure5": [("predictor.long_to_short", metric) for metric in _BY_CLASS],
}


def draw(name: str, curves: pd.DataFrame, formula: pd.DataFrame) -> Figure:
    figure, axes = new_figure(3)
    styles, handles = styles_for(curves["policy"]), {}
    for letter, panel, (axis, metric) in zip("abc", axes, PANELS[name], strict=True):
        if axis is None:
            rows = formula.rename(columns={"rate": "value", metric: "mean"})
        else:
            rows = curves[(curves["axis"] == axis) & (curves["metric"] == metric)]
        for policy, curve in rows.groupby("policy", sort=False):
            handles[policy] = _draw_curve(panel, curve, styles[policy])
        panel.set(xlabel=_X_LABELS[axis or "workload.rate"], ylabel=AXIS_LABELS[metric], ylim=0)
        panel.locator_params("x", integer=axis in (None, "workload.rate", "policy.k"), steps=[1, 2, 5, 10])
        panel.set_title(f"({letter}) {'Simulation' if axis else 'M/G/n surrogate'}", loc="left", fontsize=10)
    figure.legend(
        handles.values(),
        map(literal, handles),
        loc="outside upper center",
        ncols=min(len(handles), 6),
        frameon=False,
        handlelength=3.5,
    )
    return figure


def _draw_curve(panel: Any, curve: pd.DataFrame, style: Style) -> Any:
    if curve["value"].isna().all():  # the policy lacks this setting, and is a reference line
        return panel.axhline(
            curve["mean"].iloc[0], color=style.color, linestyle=style.linestyle, linewidth=1.3
        )
    if "low" in curve:
        panel.fill_between(
            curve["value"], curve["low"], curve["high"], color=style.color, alpha=0.14, linewidth=0
        )
    return panel.plot(curve["value"], curve["mean"], **style._asdict(), markersize=4, linewidth=1.3)[0]


def reproduce(
    folder: Path,
    extra: Named,
    seeds: Sequence[int],
    requests: int,
    trace: str | None,
    jobs: int | None,
    cluster: str | None,
    overwrite: bool,
) -> list[Path]:
    """Returns the files written. Every path, and the trace, is checked before the first episode."""
    files = [
        "curves.csv",
        "surrogate.csv",
        *(f"{name}.{kind}" for name in PANELS for kind in ("png", "pdf")),
    ]
    try:
        protocol = trace and trace_protocol(trace, seeds, requests)
    except TraceError as error:
        if trace not in PUBLIC:
            raise
        warnings.warn(f"Table II is left out: {error}", stacklevel=2)
        protocol = None
    paths = {
        name: check_new(folder / name, overwrite) for name in (*files, *(["table2.csv"] if protocol else []))
    }
    policies = _with_paper_rules(extra)
    if not protocol and (folder / "table2.csv").exists():
        warnings.warn(f"{folder / 'table2.csv'} is from an earlier run, and is left as it is", stacklevel=2)
    run = functools.partial(sweep, scenario="paper", jobs=jobs, cluster=cluster)

    tables = {"curves.csv": curves(run, policies, seeds, requests), "surrogate.csv": formula_waits()}
    if protocol:
        tables["table2.csv"] = trace_table(run, policies, *protocol).assign(trace=Path(str(trace)).name)
    writes = [functools.partial(write_table, table, paths[name], "%.6g") for name, table in tables.items()]
    write_each(itertools.chain(writes, _figure_writes(tables, paths)))
    return list(paths.values())


def _with_paper_rules(extra: Named) -> Named:
    policies: dict[str, Any] = name_policies(PAPER_RULES)
    for name, runs in extra.items():
        label = marked(name, getattr(runs[0], "oracle", False))
        while policies.setdefault(label, runs) != runs:  # a run's folder may have a rule's name
            label = f"agent {label}"
    return policies


def _figure_writes(tables: Mapping[str, Any], paths: Mapping[str, Path]) -> Iterator[Callable[[], None]]:
    for name in PANELS:
        figure = draw(name, tables["curves.csv"], tables["surrogate.csv"])
        for kind in ("png", "pdf"):
            yield functools.partial(save_figure, figure, paths[f"{name}.{kind}"])
            figure.set_layout_engine("none")  # the first file has settled the layout
