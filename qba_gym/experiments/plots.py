"""The house style for figures, and policies on the plane of two metrics."""

import io
import itertools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from qba_gym._checks import InputError, unknown
from qba_gym._display import marked
from qba_gym._files import replacing
from qba_gym.engine.metrics import (
    HIGHER_IS_BETTER,
    OPTIONAL_METRICS,
    TIER_METRICS,
    metrics_of,
    missing_metric,
    split_tier_metric,
    tier_metric,
)
from qba_gym.experiments.comparison import (
    check_table,
    compare,
    conditions_in,
    display_names,
    is_shown_at_worst,
    metrics_in,
    shown_values,
)
from qba_gym.experiments.frontiers import Point, frontiers_of, label_settings, setting_text, short
from qba_gym.traffic.source import Source


class Style(NamedTuple):
    color: str
    marker: str
    linestyle: Any = "-"


# Okabe and Ito's colours, with markers and dashes that also work in grey.
STYLES = {
    "FCFS": Style("#000000", "s", (0, (1, 1))),
    "PSF": Style("#E69F00", "^", (0, (4, 1.5))),
    "AA": Style("#009E73", "D", (0, (4, 1.5, 1, 1.5))),
    "QBA": Style("#0072B2", "o"),
    "HRRN": Style("#777777", "v", (0, (2, 2))),
}
_OTHER_COLOURS, _OTHER_MARKERS = ("#D55E00", "#CC79A7", "#56B4E9", "#882255", "#999933"), "*PXph<>"


def styles_for(names: Iterable[str]) -> dict[str, Style]:
    """A rule keeps its colour in every figure, whatever its settings."""
    colours, markers = itertools.cycle(_OTHER_COLOURS), itertools.cycle(_OTHER_MARKERS)
    styles: dict[str, Style] = {}
    for name in dict.fromkeys(names):
        family = next((rule for rule in STYLES if name.upper().replace("(", " ").split()[:1] == [rule]), None)
        style = STYLES[family] if family else Style(next(colours), next(markers))
        styles[name] = style._replace(marker=next(markers)) if style in styles.values() else style
    return styles


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only once pyplot has been used."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(
    columns: int = 1, rows: int = 1, width: float = 3.6, height: float = 3.1
) -> tuple[Figure, list[Any]]:
    figure = _Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25, linewidth=0.6)
        axis.set_axisbelow(True)
    return figure, axes


def literal(text: str) -> str:
    """Text that Matplotlib neither typesets as mathematics nor hides from a legend."""
    return ("\u200a" if text.startswith("_") else "") + text.replace("$", r"\$")


def wrapped(text: str, width: int = 26) -> str:
    """Literal text in short lines, so that a long name leaves room for the picture."""
    return literal(textwrap.fill(text, width, max_lines=4, placeholder="…")) or " "


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(scratch, dpi=200, metadata={"CreationDate": None} if path.suffix == ".pdf" else None)


_STATISTICS = {"mean": "Mean", "p50": "Median", "p90": "P90", "p99": "P99", "max": "Max"}
_TIMES = {
    "wait": "wait",
    "ttft": "time to first token",
    "tpot": "time per output token",
    "latency": "latency",
}

AXIS_LABELS = {
    "cost": "Mean cost of a request",
    **{
        f"{statistic}_{time}": f"{adjective} {noun} (s)"
        for statistic, adjective in _STATISTICS.items()
        for time, noun in _TIMES.items()
    },
    "short_p99_wait": "True-short P99 wait (s)",
    "long_p99_wait": "True-long P99 wait (s)",
    "throughput": "Throughput (tokens/s)",
    "utilization": "Token budget used (share)",
    "kv_peak": "Peak KV in use (tokens)",
    "kv_overflow_rate": "KV overflow (share of batches)",
    "preemptions": "Preemptions (per episode)",
    "promotions": "Promotions (per episode)",
    "batches": "Batches (per episode)",
    "prefix_hit_rate": "Prompt tokens found in the cache (share)",
    "imbalance": "Busiest replica's tokens above the mean (share)",
    "timeouts": "Time-outs (per episode)",
    "rejections": "Rejected requests (per episode)",
    "slo_attainment": "Requests that meet the SLO (share)",
    "goodput": "Goodput (requests/s)",
    "turns_per_hour": "Turns an hour",
    "lost_turns": "Lost turns (per episode)",
}
# A comparison has many episodes, so its labels say how their percentiles and peaks were combined.
_OVER_EPISODES = {
    **AXIS_LABELS,
    **{
        f"{percentile}_{time}": f"Mean {percentile.upper()} {noun} (s)"
        for percentile in ("p50", "p90", "p99")
        for time, noun in _TIMES.items()
    },
    "short_p99_wait": "Mean true-short P99 wait (s)",
    "long_p99_wait": "Mean true-long P99 wait (s)",
    "max_wait": "Longest wait in any episode (s)",
    "max_ttft": "Worst time to first token (s)",
    "kv_peak": "Mean peak KV in use (tokens)",
}
_NEITHER_IS_BETTER = ("promotions", "batches")


def label_with_direction(metric: str) -> str:
    """For a comparison. A column of the user's own keeps its name, and claims no direction."""
    if (tier := split_tier_metric(metric)) and tier[1] in AXIS_LABELS:
        return f"Priority {tier[0]}\n{label_with_direction(tier[1])}"
    if metric not in _OVER_EPISODES or metric in _NEITHER_IS_BETTER:
        return _OVER_EPISODES.get(metric, metric)
    return f"{_OVER_EPISODES[metric]}; {'higher' if metric in HIGHER_IS_BETTER else 'lower'} is better"


_LEGEND_LINE_INCHES = 0.22


def plot_comparison(
    table: pd.DataFrame,
    x: str | None = None,
    y: str | Sequence[str] | None = None,
    *,
    against: str | None = None,
    confidence: float = 0.95,
) -> Figure:
    """Draw each policy of a table from `evaluate` or `sweep` at its means of the metrics `x` and `y`.

    A bar is the interval of the paired difference from the policy `against` (by default the first), so one
    that does not cross that policy's dotted line shows a real difference. `max_wait` and `max_ttft` are drawn
    at the worst of all episodes, which has no interval. The default metrics are `mean_wait` and
    `long_p99_wait`, and on sessions `turns_per_hour` and `max_ttft`.

    One rule's settings are joined into a line, its frontier. They may be swept, as by "policy.k", or be
    policies with names such as `QBA(k=1)`. By default `against` is then the first that was not swept.

    If `x` is a swept setting of the scenario, such as "workload.concurrency", each policy is a line along
    it, with a panel for each metric in `y`.
    """
    check_table(table, "plot_comparison")
    usual = ("turns_per_hour", "max_ttft") if "turns_per_hour" in table else ("mean_wait", "long_p99_wait")
    x = usual[0] if x is None else x
    metrics: list[Any]
    if is_swept := x in conditions_in(table):
        metrics = [*usual] if y is None else [*y] if isinstance(y, list | tuple) and y else [y]
    else:
        metrics = [x, usual[1] if y is None else y]
    check_metrics(metrics, metrics_in(table))
    for name in conditions_in(table):
        if name != x and table[name].nunique(dropna=False) > 1:
            remedy = "plot the rows of one at a time" + ", or give that as x" * (not is_swept)
            raise InputError(f"the table has several values of {name}; {remedy}")
    if is_swept:
        return _draw_lines(_summary_of(table, against, confidence), x, metrics)
    given = table["policy"].unique().tolist()
    table, points = frontiers_of(table)
    if against is None:
        against = next((name for name in given if name in points), table["policy"].iloc[0])
    elif against in given and against not in points:
        settings = ", ".join(repr(name) for name in points if name not in given)
        raise InputError(f"{against!r} was swept over its own settings; compare against one, from {settings}")
    return _draw_plane(_summary_of(table, against, confidence), points, x, metrics[1], against, confidence)


def _summary_of(table: pd.DataFrame, against: str | None, confidence: float) -> pd.DataFrame:
    summary = compare(table, against, confidence=confidence)
    return summary.assign(label=display_names(summary), shown=shown_values(summary))


def _draw_lines(summary: pd.DataFrame, setting: str, metrics: Sequence[str]) -> Figure:
    """With a band for the paired interval, if the summary has one."""
    swept = [name for name in summary if name.startswith("policy.")]
    labels = [
        ", ".join([row["label"], *(setting_text(name, row[name]) for name in swept if pd.notna(row[name]))])
        for row in summary.to_dict("records")
    ]
    summary = summary.assign(label=labels)
    if is_numeric := pd.api.types.is_numeric_dtype(summary[setting]) and summary[setting].notna().all():
        summary = summary.sort_values(setting, kind="stable")
    else:
        summary[setting] = [wrapped(short(value), 14) for value in summary[setting]]
    counts_sessions = setting == "workload.concurrency" and "turns_per_hour" in set(summary["metric"])

    styles = styles_for(labels)
    figure, axes = new_figure(len(metrics), width=max(3.6, 6 / len(metrics)), height=2.8 + len(styles) / 15)
    for axis, metric in zip(axes, metrics, strict=True):
        for label, style in styles.items():
            own = summary[(summary["metric"] == metric) & (summary["label"] == label)]
            axis.plot(own[setting], own["shown"], **style._asdict(), markersize=4, label=wrapped(label))
            if "difference" in own and not is_shown_at_worst(metric):
                axis.fill_between(
                    own[setting], *_paired_ends(own), color=style.color, alpha=0.15, linewidth=0
                )
        axis.set_xlabel("Sessions in flight" if counts_sessions else literal(setting))
        axis.set_ylabel(literal(label_with_direction(metric).replace("; ", ";\n")))
        axis.set_ylim(bottom=0 if axis.dataLim.y0 >= 0 else None)
        if is_numeric and pd.api.types.is_integer_dtype(summary[setting]):
            axis.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10]))
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _paired_ends(rows: pd.DataFrame) -> list[pd.Series]:
    return [rows["mean"] + rows[f"difference_{end}"] - rows["difference"] for end in ("low", "high")]


def _draw_plane(
    summary: pd.DataFrame, points: Mapping[str, Point], x: str, y: str, against: str | None, confidence: float
) -> Figure:
    xs, ys = (summary[summary["metric"] == metric].reset_index() for metric in (x, y))
    by_line: dict[str, list[int]] = {}
    for index, row in enumerate(xs.to_dict("records")):
        by_line.setdefault(marked(points[row["policy"]].line, row.get("oracle") is True), []).append(index)

    names = {label: wrapped(label) for label in by_line}
    lines = sum(name.count("\n") + 1 for name in names.values())
    figure, [axis] = new_figure(width=8, height=max(4.8, _LEGEND_LINE_INCHES * (lines + 2)))
    drawn = []
    for label, style in styles_for(names).items():
        own = sorted(by_line[label], key=lambda index: points[xs["policy"][index]].value or 0)
        places = np.column_stack([xs["shown"][own], ys["shown"][own]])
        name = names[label] + " (undefined)" * bool(np.isnan(places).any(axis=1).all())
        _draw_policy(axis, xs.loc[own], ys.loc[own], style, name)
        drawn.append((style.color, [points[policy] for policy in xs["policy"][own]], places))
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
    if len(by_line) < len(xs):
        figure.draw_without_rendering()  # which settles where things are
        label_settings(axis, drawn)
    return figure


def metrics_on(source: Source) -> list[str]:
    """Those that a table will have, for a check before anything runs."""
    known = metrics_of(source.scenario)
    by_tier = (
        tier_metric(each, name) for each in source.priorities for name in TIER_METRICS if name in known
    )
    return [*known, *by_tier]


def check_metrics(wanted: Sequence[str], known: Sequence[str]) -> None:
    for metric in wanted:
        if not isinstance(metric, str) or metric not in (*known, *OPTIONAL_METRICS):
            raise InputError(unknown("metric", metric, known))
        if metric not in known:
            raise missing_metric(metric)


def _draw_policy(axis: Axes, xs: pd.DataFrame, ys: pd.DataFrame, style: Style, label: str) -> None:
    """A point, or a line through a rule's settings, which is lighter so that points stand out from it."""
    is_line = len(xs) > 1
    for along, across, draw_bars in ((xs, ys, axis.hlines), (ys, xs, axis.vlines)):
        if not is_shown_at_worst(along["metric"].iloc[0]):
            low, high = _paired_ends(along)
            draw_bars(across["shown"], low, high, color=style.color, linewidth=1.1, alpha=1 - 0.6 * is_line)
    look = {"markersize": 5} if is_line else {"markersize": 8, "linestyle": "none", "zorder": 3}
    axis.plot(xs["shown"], ys["shown"], **style._asdict() | look, label=label)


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


def _percent(value: float, _position: int) -> str:
    return f"{value:+,g}%".replace("-", "−") if round(value, 9) else "0%"
