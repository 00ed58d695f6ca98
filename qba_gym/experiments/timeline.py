"""Runs along the clock: each request as a bar, each replica's load as a band, or an agent's decisions."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qba_gym._checks import InputError
from qba_gym.engine.clients import FINISHED, LOST, TIMED_OUT
from qba_gym.engine.simulator import History
from qba_gym.experiments.plots import new_figure, wrapped

Span = tuple[float, float]

MAX_ROWS = 120  # in a panel; thinner bars would blur together
_MIN_ROWS = 12  # so that a lone request is a bar, not a block
_THINNEST = 0.002  # of the span: about a pixel
_CLASSES = ("True-short", "True-long")
# Okabe and Ito's colours, far enough apart in lightness to work in grey.
_PHASES = {
    "waiting": ("arrival", "start", "#D55E00"),
    "prefill": ("start", "first_token", "#000000"),
    "decode": ("first_token", "finish", "#9AD2F2"),
}
_PREEMPTED = "#F0E442"


def draw_timeline(histories: Sequence[History], names: Sequence[str], span: Span | None) -> Figure:
    """A column for each run, and a row of panels for each true class that has requests in the span."""
    histories = [_with_every_time(history) for history in histories]
    runs = [history.requests for history in histories]
    workload, *others = (run[np.argsort(run["turn"], kind="stable")] for run in runs)
    for other in others:
        if not all(np.array_equal(other[key], workload[key]) for key in ("prompt", "response", "true_class")):
            raise InputError("these runs had different requests; simulate them with one seed and workload")
    start, end = span = _default_span(histories) if span is None else check_span(span)
    arrival, finish = (np.array([run[time] for run in runs]) for time in ("arrival", "finish"))
    # Turns that wait arrive in another order in each run, whose rows then cannot be the same requests.
    if shares_rows := all(np.array_equal(run["turn"], runs[0]["turn"]) for run in runs):
        arrival, finish = arrival.min(axis=0), finish.max(axis=0)
    is_present = (arrival <= end) & (finish >= start) & np.array([run["role"] != LOST for run in runs])
    if not is_present.any():
        raise InputError(
            f"no request is in the system from {start:g} to {end:g} s; choose another span between "
            f"{arrival.min():g} and {finish.max():g} s"
        )
    true_classes = np.array([run["true_class"] for run in runs])
    classes = {
        name: [*map(np.flatnonzero, present)]
        for true_class, name in enumerate(_CLASSES)
        if (present := is_present & (true_classes == true_class)).any()
    }

    columns = len(histories)
    figure, axes = new_figure(columns, len(classes), max(3.8, 7.6 / columns), 3.2 if len(classes) > 1 else 4)
    panels = np.reshape(axes, (len(classes), columns))
    for row, (class_name, by_run) in zip(panels, classes.items(), strict=True):
        per_row = math.ceil(max(map(len, by_run)) / MAX_ROWS)
        for axis, history, present in zip(row, histories, by_run, strict=True):
            _draw_panel(axis, history, present, per_row, span)
        thinned = f"\n(the most delayed of every {per_row:,})" if per_row > 1 else ""
        row[0].set_ylabel(f"{class_name} requests, by arrival{thinned}")
        for axis in row[1:]:
            axis.tick_params(labelleft=not shares_rows)
    for top, bottom, history, name in zip(panels[0], panels[-1], histories, names, strict=True):
        top.annotate(
            wrapped(name, 32), (0.5, 1), (0, 20), "axes fraction", "offset points", ha="center", weight="bold"
        )
        unrecorded = f"\nOnly the run's first {len(history.preemptions):,} preemptions are shown"
        bottom.set_xlabel("Time (s)" + ("" if history.has_every_preemption else unrecorded))
    keys = {artist.get_label(): artist for axis in axes for artist in (*axis.collections, *axis.lines)}
    figure.legend(
        keys.values(),
        keys,
        loc="outside lower center",
        ncols=len(keys),
        frameon=False,
        columnspacing=1,
        handlelength=1.2,
    )
    return figure


def _with_every_time(history: History) -> History:
    """A dropped request's last phase ends where its client gave up."""
    requests = history.requests.copy()
    gone = requests["arrival"] + np.where(requests["outcome"] == TIMED_OUT, history.timeout or 0, 0)
    for time in ("start", "first_token", "finish"):
        requests[time] = np.where(np.isnan(requests[time]), gone, requests[time])
    return history._replace(requests=requests)


def check_span(span: Any) -> Span:
    ends = list(span) if isinstance(span, tuple | list | np.ndarray) and np.iterable(span) else []
    are_times = all(isinstance(end, numbers.Real) and abs(end) < 1e15 for end in ends)  # type: ignore[operator]
    if len(ends) != 2 or not are_times or not ends[0] < ends[1]:
        raise InputError(f"span must be a start and a later end in seconds, such as 10, 40, not {span!r}")
    return float(ends[0]), float(ends[1])


def _default_span(histories: Sequence[History]) -> Span:
    """The life of the most delayed request of any run, or the whole of a small episode."""
    runs = [history.requests for history in histories]
    if len(runs[0]) <= MAX_ROWS:
        start, end = runs[0]["arrival"][0], max(requests["finish"].max() for requests in runs)
    else:
        worst = max((requests[requests["delay"].argmax()] for requests in runs), key=lambda one: one["delay"])
        start, end = worst["arrival"], worst["finish"]
    margin = 0.25 * (end - start) or 1.0
    return max(0.0, float(start - margin)), float(end + margin)


def _most_delayed(delays: np.ndarray, per_row: int) -> np.ndarray:
    """A position in each group of neighbours. An even sample would miss the few that starve."""
    groups = np.pad(delays, (0, -len(delays) % per_row), constant_values=-np.inf).reshape(-1, per_row)
    return groups.argmax(axis=1) + per_row * np.arange(len(groups))


def _draw_panel(axis: Axes, history: History, present: np.ndarray, per_row: int, span: Span) -> None:
    if len(present) == 0:
        axis.set(xlim=span, yticks=[])
        return
    shown = present[_most_delayed(history.requests["delay"][present], per_row)]
    requests, rows = history.requests[shown], np.arange(len(shown))
    for phase, (begins, ends, colour) in _PHASES.items():
        _draw_bars(axis, rows, requests[begins], requests[ends], colour, phase)
    if (brief := requests["finish"] - requests["arrival"] < _THINNEST * (span[1] - span[0])).any():
        axis.plot(requests["arrival"][brief], rows[brief], ".", color="#777777", markersize=2, label="brief")

    preempted = history.preemptions[np.isin(history.preemptions["request"], shown)]
    if len(preempted):
        own_rows, times = np.searchsorted(shown, preempted["request"]), preempted["preempted_at"]
        _draw_bars(axis, own_rows, times, preempted["resumed_at"], _PREEMPTED, "preempted")
        axis.plot(times, own_rows, "kx", markersize=3, markeredgewidth=0.6, label="preemption")
    if (dropped := requests["outcome"] != FINISHED).any():
        axis.plot(requests["finish"][dropped], rows[dropped], "k>", markersize=4, label="dropped")
    if (promoted := requests["promoted"]).any():
        marker: dict[str, Any] = {"markersize": 3, "markerfacecolor": "white", "markeredgewidth": 0.6}
        axis.plot(requests["start"][promoted], rows[promoted], "kD", label="promotion", **marker)

    ticks = np.unique(np.linspace(0, len(rows) - 1, 5).round().astype(int))
    axis.set_yticks(ticks, [f"{index:,}" for index in present[::per_row][ticks]])
    axis.set(xlim=span, ylim=(max(len(rows), _MIN_ROWS), -1))
    axis.grid(False, axis="y")
    axis.locator_params(axis="x", nbins=5)
    axis.ticklabel_format(axis="x", useOffset=False)
    longest = (history.requests["start"][present] - history.requests["arrival"][present]).max()
    seconds = f"{longest:,.0f}" if longest >= 100 else f"{longest:.3g}"
    axis.set_title(f"max wait here: {seconds} s", fontsize=9)


def _draw_bars(
    axis: Axes, rows: np.ndarray, begins: np.ndarray, ends: np.ndarray, colour: str, label: str
) -> None:
    xs = np.column_stack([begins, ends, ends, begins])
    ys = rows[:, None] + np.array([-0.42, -0.42, 0.42, 0.42])
    bars = PolyCollection(list(np.dstack([xs, ys])), facecolors=colour, linewidths=0, label=label)
    bars.set_snap(False)  # rounding to pixels would merge some rows and not others
    axis.add_collection(bars, autolim=False)


_BINS = 240
# Each counts the requests from their arrival until this time.
_LOADS = {
    "finish": ("Requests in flight", "Blues"),
    "first_token": ("Without a token yet", "Oranges"),
}


def draw_replicas(
    histories: Sequence[History], sizes: Sequence[int], names: Sequence[str], span: Span | None
) -> Figure:
    """A column for each run. The panels of a row share their scale."""
    runs = [_with_every_time(history).requests for history in histories]
    start, end = (0.0, max(run["finish"].max() for run in runs) or 1.0) if span is None else check_span(span)
    edges = np.linspace(start, end, _BINS + 1)
    figure, axes = new_figure(len(runs), len(_LOADS), max(3.8, 7.6 / len(runs)), 2.4)
    panels = np.reshape(axes, (len(_LOADS), len(runs)))
    for row, (until, (label, colours)) in zip(panels, _LOADS.items(), strict=True):
        loads = [mean_loads(run, size, until, edges) for run, size in zip(runs, sizes, strict=True)]
        highest = max(load.max() for load in loads) or 1
        for axis, load in zip(row, loads, strict=True):
            extent = start, end, len(load) - 0.5, -0.5
            image = axis.imshow(
                load, colours, aspect="auto", interpolation="nearest", vmin=0, vmax=highest, extent=extent
            )
            axis.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
            axis.grid(False)
        row[0].set_ylabel("Replica")
        figure.colorbar(image, ax=list(row), label=label, pad=0.02)
    for top, bottom, name in zip(panels[0], panels[-1], names, strict=True):
        top.set_title(wrapped(name, 32), fontsize=10, weight="bold")
        bottom.set_xlabel("Time (s)")
    return figure


def mean_loads(requests: np.ndarray, replicas: int, until: str, edges: np.ndarray) -> np.ndarray:
    """By replica and span between edges, the mean number of requests that have arrived and not got so far."""
    loads = []
    for replica in range(replicas):
        own = requests[requests["replica"] == replica]
        loads.append(_mean_present(own["arrival"], own[until], edges))
    return np.array(loads)


def _mean_present(comings: np.ndarray, goings: np.ndarray, edges: np.ndarray) -> np.ndarray:
    seconds = _time_since(comings, edges) - _time_since(goings, edges)
    return np.maximum(np.diff(seconds) / np.diff(edges), 0)


def _time_since(events: np.ndarray, times: np.ndarray) -> np.ndarray:
    """At each time, summed over the events before it."""
    events = np.sort(events)
    counts = np.searchsorted(events, times)
    return counts * times - np.append(0, np.cumsum(events))[counts]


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
    requests = _with_every_time(history).requests[was_sent]
    last = float(requests["finish"].max())
    start, end = span = (0.0, last or 1.0) if span is None else check_span(span)
    if start > last or end < 0:
        raise InputError(f"nothing happens from {start:g} to {end:g} s; choose a span from 0 to {last:g} s")

    names = [name for name in decisions if name not in ("time", "waiting")]
    figure, axes = new_figure(1, len(names) + 2, 8, 1.8)
    *tops, load, queue = axes
    for axis, name in zip(tops, names, strict=True):
        _draw_choices(axis, name, decisions["time"], decisions[name], (start, min(end, last)))
    edges = np.linspace(start, end, _BINS + 1)
    if sessions is None:
        _draw_level(load, *_arrival_rates(requests["arrival"], span), _LOAD, "Arrivals a second")
    else:
        in_flight = _mean_present(*_lives(sessions[was_sent], requests), edges)
        _draw_level(load, in_flight, edges, _LOAD, "Sessions in flight")
    waiting = _mean_present(requests["arrival"], requests["start"], edges)
    _draw_level(queue, waiting, edges, _PHASES["waiting"][2], "Requests waiting")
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
        is_log, used = axis.get_yscale() == "log", np.flatnonzero(totals)
        means = np.bincount(bins, np.log(heights) if is_log else heights)[used] / totals[used]
        axis.plot(middles[used], np.exp(means) if is_log else means, color="#000000", linewidth=0.9)
        title += f", and the line is their {'geometric ' * is_log}mean"
    axis.set_title(title, fontsize=8, loc="right")


def _arrival_rates(arrivals: np.ndarray, span: Span) -> tuple[np.ndarray, np.ndarray]:
    inside = np.count_nonzero((arrivals >= span[0]) & (arrivals <= span[1]))
    counts, edges = np.histogram(arrivals, np.clip(inside // _ARRIVALS_PER_BIN, _FEWEST_BINS, _BINS), span)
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
