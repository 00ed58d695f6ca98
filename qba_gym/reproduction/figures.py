"""Figures 2–5."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from qba_gym.evaluation.metric_labels import AXIS_LABELS
from qba_gym.evaluation.plots import Style, literal, new_figure, styles_for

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
