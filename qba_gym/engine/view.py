"""Read-only pictures of a simulation, holding only what a real scheduler would know."""

from dataclasses import dataclass

import numpy as np

from qba_gym.engine.simulator import Simulator

# Column: (field of the engine's request, type).
_KNOWN = {
    "arrival": ("arrival", "f8"),
    "prompt_tokens": ("prompt", "i8"),
    "predicted_long": ("predicted_class", "?"),
    "predicted_tokens": ("predicted_tokens", "f8"),
}
CACHED = {"cached_tokens": ("cached_tokens", "i8")}
_STARTED = {"start": ("start", "f8"), "first_token": ("first_token", "f8")}
_TRUTH = {"response_tokens": ("response", "i8"), "true_long": ("true_class", "?")}
FINISHED_COLUMNS = _STARTED | {"finish": ("finish", "f8")} | _TRUTH


@dataclass(frozen=True)
class View:
    """The time, and record arrays of requests: read `view.waiting.wait` or `view.waiting["wait"]`.

    All have `id`, `arrival`, `wait`, `prompt_tokens`, `priority`, `predicted_long` and `predicted_tokens`
    (NaN without a numeric predictor). Started requests add `start` and `first_token` (NaN until it comes).
    Only finished ones have `finish`, `response_tokens` and `true_long`. Prefix caching gives waiting ones
    `cached_tokens`.
    """

    time: float
    kv_tokens: int
    waiting: np.recarray
    """Arrived and not started, oldest first."""
    running: np.recarray
    """Started and not finished, in order of admission; part-prefilled and evicted requests included."""
    started: np.recarray
    """Started during the last step."""
    finished: np.recarray
    """Finished during the last step."""


def view_of(simulator: Simulator, row: int) -> View:
    traffic, order = simulator.sims.traffic[row], simulator.sims.order[row]
    started = order["started"][traffic["step_started"] : traffic["started"]]
    finished = order["finished"][traffic["step_finished"] : traffic["finished"]]
    return View(
        time=simulator.clock(row),
        kv_tokens=simulator.status(row).kv_used,
        waiting=waiting_table(simulator, row),
        running=_table(simulator, row, simulator.unfinished(row), _STARTED),
        started=_table(simulator, row, started, _STARTED),
        finished=_table(simulator, row, finished, FINISHED_COLUMNS),
    )


def waiting_table(
    simulator: Simulator, row: int, *, with_truth: bool = False, in_turn: bool = False
) -> np.recarray:
    ids = simulator.waiting(row, in_turn=in_turn)
    cached = simulator.cached_tokens(row, ids) if simulator.scenario.engine.prefix_caching else None
    return _table(simulator, row, ids, _TRUTH if with_truth else {}, cached)


def _table(
    simulator: Simulator,
    row: int,
    ids: np.ndarray,
    extra: dict[str, tuple[str, str]],
    cached: np.ndarray | None = None,
) -> np.recarray:
    requests = simulator.sims.requests[row].take(ids)
    if cached is not None:
        requests["cached_tokens"], extra = cached, extra | CACHED
    waits = np.fmin(requests["start"], simulator.clock(row)) - requests["arrival"]
    return table_of(requests, ids, waits, requests["priority"], extra)


def table_of(
    requests: np.ndarray,
    ids: np.ndarray,
    waits: np.ndarray,
    priorities: np.ndarray,
    extra: dict[str, tuple[str, str]],
) -> np.recarray:
    """`requests` are the engine's records, or without its truth a queue's entries."""
    columns = _KNOWN | extra
    table = np.empty(
        len(ids),
        [
            ("id", "i8"),
            ("wait", "f8"),
            *((name, kind) for name, (_, kind) in columns.items()),
            ("priority", "i8"),
        ],
    )
    table["id"], table["wait"], table["priority"] = ids, waits, priorities
    for name, (field, _) in columns.items():
        table[name] = requests[field]
    table.flags.writeable = False
    return table.view(np.recarray)
