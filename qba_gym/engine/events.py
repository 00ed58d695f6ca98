"""What started and what finished in the last step of many simulations, gathered by one compiled call."""

from typing import NamedTuple

import numba
import numpy as np

from qba_gym._compile import Array, Record, array_type, kernel, record, spliced
from qba_gym.engine.simulator import Simulator
from qba_gym.engine.state import Sim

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
