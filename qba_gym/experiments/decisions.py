"""A picture of what an agent chose over time, above the load and the queue."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qba_gym._checks import InputError
from qba_gym.engine.clients import LOST
from qba_gym.engine.simulator import History
from qba_gym.experiments.plots import new_figure
from qba_gym.experiments.timeline import BINS, PHASES, Span, check_span, mean_present, with_every_time

_CHOICES = {"rule": "Rule", "k": "Quota k", "gamma": "Aging quantile γ"}
_ORDERED = ("k", "gamma")  # a mean of the others would mean nothing
_MOST_STEPS, _DECISION_BINS = 150, 80  # more steps would blur into a block
_FEWEST_BINS, _ARRIVALS_PER_BIN = 10, 50  # fewer arrivals would show only noise
_WIDE = 20  # the ratio of values beyond which k has a log scale
_MOST_TICKS = 10
_CHOSEN, _LOAD = "#0072B2", "#777777"


def draw_decisions(
    decisions: Mapping[str, np.ndarray], history: History, sessions: np.ndarray | None, span: Span | None
) -> Figure:
    """A panel for each part of the action, the load and the queue. `sessions` numbers each request's."""
    was_sent = history.requests["role"] != LOST
    requests = with_every_time(history).requests[was_sent]
    last = float(requests["finish"].max())
    start, end = span = (0.0, last or 1.0) if span is None else check_span(span)
    if start > last or end < 0:
        raise InputError(f"nothing happens from {start:g} to {end:g} s; choose a span from 0 to {last:g} s")

    names = [name for name in decisions if name not in ("time", "waiting")]
    figure, axes = new_figure(1, len(names) + 2, 8, 1.8)
    *tops, load, queue = axes
    for axis, name in zip(tops, names, strict=True):
        _draw_choices(axis, name, decisions["time"], decisions[name], (start, min(end, last)))
    edges = np.linspace(start, end, BINS + 1)
    if sessions is None:
        _draw_level(load, *_arrival_rates(requests["arrival"], span), _LOAD, "Arrivals a second")
    else:
        in_flight = mean_present(*_lives(sessions[was_sent], requests), edges)
        _draw_level(load, in_flight, edges, _LOAD, "Sessions in flight")
    waiting = mean_present(requests["arrival"], requests["start"], edges)
    _draw_level(queue, waiting, edges, PHASES["waiting"][2], "Requests waiting")
    for axis in axes[:-1]:
        axis.sharex(queue)
        axis.tick_params(labelbottom=False)
    queue.set(xlim=span, xlabel="Time (s)")
    queue.ticklabel_format(axis="x", useOffset=False)
    figure.align_ylabels()
    return figure


def _draw_choices(axis: Axes, name: str, times: np.ndarray, values: np.ndarray, span: Span) -> None:
    levels, places = np.unique(values, return_inverse=True)
    heights = places if name == "rule" else values
    is_log = name == "k" and levels[-1] >= _WIDE * levels[0]
    axis.set(ylabel=_CHOICES.get(name, name.capitalize()), yscale="log" if is_log else "linear")
    is_inside = (times >= span[0]) & (times <= span[1])
    if is_inside.sum() > _MOST_STEPS:
        _draw_shares(axis, times[is_inside], heights[is_inside], span, name in _ORDERED)
    elif name in _CHOICES:  # a setting holds until the next, so one from before the span shows too
        first, end = np.searchsorted(times, span, "right")
        held = slice(max(first - 1, 0), end)
        axis.stairs(heights[held], np.append(times[held], span[1]), baseline=None, color=_CHOSEN)
        axis.plot(times[held], heights[held], ".", color=_CHOSEN)
    else:
        axis.plot(times[is_inside], heights[is_inside], ".", color=_CHOSEN)
    if len(levels) <= _MOST_TICKS:
        labels = [level if name == "rule" else f"{level:g}" for level in levels.tolist()]
        axis.set_yticks(np.unique(heights), labels, fontsize=8)
        axis.minorticks_off()
    elif name != "gamma" and not is_log:
        axis.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axis.margins(y=0.12)


def _draw_shares(axis: Axes, times: np.ndarray, heights: np.ndarray, span: Span, has_mean: bool) -> None:
    width = (span[1] - span[0]) / _DECISION_BINS or 1.0
    bins = np.minimum((times - span[0]) // width, _DECISION_BINS - 1).astype(int)
    middles, totals = span[0] + width * (np.arange(_DECISION_BINS) + 0.5), np.bincount(bins)
    cells, counts = np.unique(np.column_stack([bins, heights]), axis=0, return_counts=True)
    own = cells[:, 0].astype(int)
    axis.scatter(middles[own], cells[:, 1], 36 * counts / totals[own], _CHOSEN, alpha=0.6, linewidths=0)
    title = f"A dot's area is that choice's share of the steps in {width:.3g} s"
    if has_mean:
        is_log = axis.get_yscale() == "log"
        # NaN breaks the line where nothing was decided.
        means = np.bincount(bins, np.log(heights) if is_log else heights) / np.where(totals, totals, np.nan)
        axis.plot(middles[: len(means)], np.exp(means) if is_log else means, color="#000000", linewidth=0.9)
        title += f", and the line is their {'geometric ' * is_log}mean"
    axis.set_title(title, fontsize=8, loc="right")


def _arrival_rates(arrivals: np.ndarray, span: Span) -> tuple[np.ndarray, np.ndarray]:
    inside = np.count_nonzero((arrivals >= span[0]) & (arrivals <= span[1]))
    counts, edges = np.histogram(arrivals, np.clip(inside // _ARRIVALS_PER_BIN, _FEWEST_BINS, BINS), span)
    return counts / np.diff(edges), edges


def _lives(sessions: np.ndarray, requests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """When each session's first turn arrived, and when its last one left."""
    order = np.argsort(sessions, kind="stable")
    firsts = np.unique(sessions[order], return_index=True)[1]
    arrivals, finishes = requests["arrival"][order], requests["finish"][order]
    return np.minimum.reduceat(arrivals, firsts), np.maximum.reduceat(finishes, firsts)


def _draw_level(axis: Axes, values: np.ndarray, edges: np.ndarray, colour: str, label: str) -> None:
    axis.stairs(values, edges, fill=True, color=colour, alpha=0.7)
    axis.set(ylabel=label, ylim=(0, None))
