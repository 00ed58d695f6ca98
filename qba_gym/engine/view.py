"""Read-only pictures of a simulation, holding only what a real scheduler would know."""

from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np

from qba_gym._compile import Array, Record, array_type, kernel, record, spliced
from qba_gym.engine.simulator import Simulator
from qba_gym.engine.state import Sim

# Column: (field of the engine's request, type).
_KNOWN = {
    "arrival": ("arrival", "f8"),
    "prompt_tokens": ("prompt", "i8"),
    "predicted_long": ("predicted_class", "?"),
    "predicted_tokens": ("predicted_tokens", "f8"),
}
CACHED = {"cached_tokens": ("cached_tokens", "i8")}
_STARTED_COLUMNS = {"start": ("start", "f8"), "first_token": ("first_token", "f8")}
_TRUTH = {"response_tokens": ("response", "i8"), "true_long": ("true_class", "?")}
FINISHED_COLUMNS = _STARTED_COLUMNS | {"finish": ("finish", "f8")} | _TRUTH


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
    """Started and not finished, in order of admission; part-prefilled and preempted requests included."""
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
        running=_table(simulator, row, simulator.unfinished(row), _STARTED_COLUMNS),
        started=_table(simulator, row, started, _STARTED_COLUMNS),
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


_FIELDS = {
    **{"env": "i8", "id": "i8", "wait": "f8", "arrival": "f8", "prompt_tokens": "i8", "predicted_long": "?"},
    **{"predicted_tokens": "f8", "priority": "i8", "start": "f8", "first_token": "f8"},
}
_STARTED, _FINISHED = record(**_FIELDS), record(**_FIELDS, finish="f8", response_tokens="i8", true_long="?")


class Events(NamedTuple):
    """Record arrays with the fields of a `View`'s, and `env`, the index of the env. They are sorted by it."""

    started: np.recarray
    finished: np.recarray


def events_of(simulator: Simulator, rows: range) -> tuple[np.ndarray, np.ndarray]:
    starts, finishes = simulator.call(_count, rows.start, rows.stop)
    started, finished = np.empty(starts, _STARTED), np.empty(finishes, _FINISHED)
    simulator.call(_gather, rows.start, rows.stop, started, finished)
    return started, finished


@kernel(numba.int64, numba.int64)
def _count(sims: Sim, first: int, end: int) -> tuple[int, int]:
    starts = finishes = 0
    for traffic in sims.traffic[first:end]:
        starts += traffic.started - traffic.step_started
        finishes += traffic.finished - traffic.step_finished
    return starts, finishes


@kernel(numba.int64, numba.int64, array_type(_STARTED), array_type(_FINISHED))
def _gather(sims: Sim, first: int, end: int, started: Array, finished: Array) -> None:
    starts = finishes = 0
    for row in range(first, end):
        traffic, requests, order = sims.traffic[row], sims.requests[row], sims.order[row]
        now = sims.replica[row].clock
        for rank in range(traffic.step_started, traffic.started):
            _describe(started[starts], now, row, order[rank].started, requests[order[rank].started])
            starts += 1
        for rank in range(traffic.step_finished, traffic.finished):
            out, request = finished[finishes], requests[order[rank].finished]
            _describe(out, now, row, order[rank].finished, request)
            out.finish, out.response_tokens, out.true_long = (
                request.finish,
                request.response,
                request.true_class,
            )
            finishes += 1


@spliced  # it writes records of two types
def _describe(out: Record, now: float, row: int, index: int, request: Record) -> None:
    out.env, out.id, out.arrival, out.priority = row, index, request.arrival, request.priority
    out.wait = (request.start if request.start < now else now) - request.arrival
    out.prompt_tokens, out.predicted_long = request.prompt, request.predicted_class
    out.predicted_tokens, out.start, out.first_token = (
        request.predicted_tokens,
        request.start,
        request.first_token,
    )
