"""Runs along the clock: each request as a bar, or each replica's load as a band."""

import math
import numbers
from collections.abc import Sequence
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
PHASES = {
    "waiting": ("arrival", "start", "#D55E00"),
    "prefill": ("start", "first_token", "#000000"),
    "decode": ("first_token", "finish", "#9AD2F2"),
}
_PREEMPTED = "#F0E442"


def draw_timeline(histories: Sequence[History], names: Sequence[str], span: Span | None) -> Figure:
    """A column for each run, and a row of panels for each true class that has requests in the span."""
    histories = [with_every_time(history) for history in histories]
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
        unrecorded = f"\nOnly {len(history.preemptions):,} of the run's preemptions are shown"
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


def with_every_time(history: History) -> History:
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
    for phase, (begins, ends, colour) in PHASES.items():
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


BINS = 240
# Each counts the requests from their arrival until this time.
_LOADS = {
    "finish": ("Requests in flight", "Blues"),
    "first_token": ("Without a token yet", "Oranges"),
}


def draw_replicas(
    histories: Sequence[History], sizes: Sequence[int], names: Sequence[str], span: Span | None
) -> Figure:
    """A column for each run. The panels of a row share their scale."""
    runs = [with_every_time(history).requests for history in histories]
    start, end = (0.0, max(run["finish"].max() for run in runs) or 1.0) if span is None else check_span(span)
    edges = np.linspace(start, end, BINS + 1)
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
        loads.append(mean_present(own["arrival"], own[until], edges))
    return np.array(loads)


def mean_present(comings: np.ndarray, goings: np.ndarray, edges: np.ndarray) -> np.ndarray:
    seconds = _time_since(comings, edges) - _time_since(goings, edges)
    return np.maximum(np.diff(seconds) / np.diff(edges), 0)


def _time_since(events: np.ndarray, times: np.ndarray) -> np.ndarray:
    """At each time, summed over the events before it."""
    events = np.sort(events)
    counts = np.searchsorted(events, times)
    return counts * times - np.append(0, np.cumsum(events))[counts]
