"""Each replica's load over time, as a band whose colour is a number of requests."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qba_gym.engine.simulator import History
from qba_gym.evaluation.plots import new_figure, wrapped
from qba_gym.evaluation.timeline import Span, check_span, with_every_time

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
    runs = [with_every_time(history).requests for history in histories]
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
        seconds = _time_since(own["arrival"], edges) - _time_since(own[until], edges)
        loads.append(np.diff(seconds) / np.diff(edges))
    return np.maximum(loads, 0)


def _time_since(events: np.ndarray, times: np.ndarray) -> np.ndarray:
    """At each time, summed over the events before it."""
    events = np.sort(events)
    counts = np.searchsorted(events, times)
    return counts * times - np.append(0, np.cumsum(events))[counts]
