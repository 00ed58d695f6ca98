"""Policies on the plane of two metrics, with paired intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from qba_gym._checks import InputError, unknown
from qba_gym.engine.metrics import OPTIONAL_METRICS, missing_metric
from qba_gym.evaluation.comparison import (
    check_table,
    compare,
    conditions_in,
    is_shown_at_worst,
    metrics_in,
    shown_values,
)
from qba_gym.evaluation.metric_labels import label_with_direction
from qba_gym.evaluation.plots import Style, literal, new_figure, styles_for, wrapped
from qba_gym.evaluation.tables import display_names

_LEGEND_LINE_INCHES = 0.22


def plot_comparison(
    table: pd.DataFrame,
    x: str = "mean_wait",
    y: str = "long_p99_wait",
    *,
    against: str | None = None,
    confidence: float = 0.95,
) -> Figure:
    """Draw each policy of a table from `evaluate` or `sweep` at its means of the metrics `x` and `y`.

    A bar is the interval of the paired difference from the policy `against` (by default the first), so one
    that does not cross that policy's dotted line shows a real difference. `max_wait` is drawn at the worst
    of all episodes, which has no interval.
    """
    check_table(table, "plot_comparison")
    check_metrics((x, y), metrics_in(table))
    for name in conditions_in(table):
        if table[name].nunique(dropna=False) > 1:
            raise InputError(f"the table has several values of {name}; plot the rows of one at a time")
    against = table["policy"].iloc[0] if against is None else against
    summary = compare(table, against, confidence=confidence)
    summary = summary.assign(label=display_names(summary), shown=shown_values(summary))
    xs, ys = (summary[summary["metric"] == metric].reset_index() for metric in (x, y))

    names = {label: wrapped(label) for label in xs["label"]}
    lines = sum(name.count("\n") + 1 for name in names.values())
    figure, [axis] = new_figure(width=8, height=max(4.8, _LEGEND_LINE_INCHES * (lines + 2)))
    for label, style in styles_for(names).items():
        own = xs["label"] == label
        is_defined = (xs["shown"].notna() & ys["shown"].notna())[own].any()
        _draw_policy(axis, xs[own], ys[own], style, names[label] + ("" if is_defined else " (undefined)"))
    reference = xs.index[xs["policy"] == against][0]
    _draw_reference(axis, xs["shown"][reference], ys["shown"][reference])
    axis.set(xlabel=literal(label_with_direction(x)), ylabel=literal(label_with_direction(y)))
    axis.margins(0.08)

    name, samples = xs["label"][reference], max(xs["samples"].max(), ys["samples"].max())
    title = f"Change from {name}"
    if samples > 1 and not (is_shown_at_worst(x) and is_shown_at_worst(y)):
        title += f", with paired {100 * confidence:g}% intervals over {samples} workloads"
    figure.suptitle(wrapped(title, 90), fontsize=10)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def check_metrics(wanted: Sequence[str], known: Sequence[str]) -> None:
    for metric in wanted:
        if not isinstance(metric, str) or metric not in (*known, *OPTIONAL_METRICS):
            raise InputError(unknown("metric", metric, known))
        if metric not in known:
            raise missing_metric(metric)


def _draw_policy(axis: Axes, xs: pd.DataFrame, ys: pd.DataFrame, style: Style, label: str) -> None:
    for along, across, draw_bars in ((xs, ys, axis.hlines), (ys, xs, axis.vlines)):
        if not is_shown_at_worst(along["metric"].iloc[0]):
            low, high = (
                along["mean"] + along[f"difference_{end}"] - along["difference"] for end in ("low", "high")
            )
            draw_bars(across["shown"], low, high, color=style.color, linewidth=1.1)
    axis.plot(xs["shown"], ys["shown"], style.marker, color=style.color, markersize=7, label=label)
    swept = [name for name in xs if name.startswith("policy.") and xs[name].nunique() > 1]
    for row in xs.index if swept else ():
        text = literal(", ".join(f"{name.removeprefix('policy.')}={_short(xs[name][row])}" for name in swept))
        axis.annotate(text, (xs["shown"][row], ys["shown"][row]), (5, 5), textcoords="offset points", size=8)


def _draw_reference(axis: Axes, x: float, y: float) -> None:
    """Dotted lines through the reference, and on the far sides scales of the change from it."""
    sides = ((x, axis.axvline, axis.secondary_xaxis, "top"), (y, axis.axhline, axis.secondary_yaxis, "right"))
    for value, draw_line, add_scale, side in sides:
        if np.isfinite(value):
            draw_line(value, color="#555555", linestyle=":", linewidth=0.9, zorder=1)
        if np.isfinite(value) and value > 0:
            change = _Change(value)
            scale = add_scale(side, functions=(change.of, change.applied))  # type: ignore[arg-type]
            (scale.xaxis if side == "top" else scale.yaxis).set_major_formatter(FuncFormatter(_percent))
            scale.tick_params(labelsize=8, colors="#555555")


class _Change:
    """Methods rather than lambdas, so that the figure pickles."""

    def __init__(self, base: float) -> None:
        self.base = base

    def of(self, value: np.ndarray) -> np.ndarray:
        return 100 * (value / self.base - 1)

    def applied(self, percent: np.ndarray) -> np.ndarray:
        return self.base * (1 + percent / 100)


def _short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _percent(value: float, _position: int) -> str:
    return f"{value:+,g}%".replace("-", "−") if round(value, 9) else "0%"
