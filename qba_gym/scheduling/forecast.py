"""The room in the KV cache: what a pick would leave of it, and how much is likely to be freed soon.

A response is taken to outlast x tokens with the chance 1 / (1 + (x / its prediction)^a). Half of all
responses are then within 3^(1/a) times their predictions, so a learned predictor's errors give a.
"""

import numpy as np

from qba_gym._compile import Array, Record, inlined
from qba_gym.scheduling import predictor, scale_free
from qba_gym.scheduling.candidates import COUNT
from qba_gym.scheduling.predictor import UNKNOWN_RESPONSE
from qba_gym.scheduling.state import NOBODY, Queue
from qba_gym.scheduling.status import Status, as_if_none_ends

_HORIZONS = (8, 20, 50, 120)  # in tokens of each running response
NAMES = (
    *(f"freed_within_{tokens}" for tokens in _HORIZONS),
    *("room", "fitting", "prompt_over_budget", "prompt_over_cache", "mean_gap"),
)
FEATURES = ("room_after", "room_soon", "fills", "against_best", "doubt")
_SHARPEST = 15.0
_FREED, _COLUMNS = len(_HORIZONS), len(NAMES)
_FIRST_SLOT_COLUMN = _COLUMNS + len(scale_free.CONTEXT)
_FIRST_FEATURE, _WIDTH = len(scale_free.FEATURES), len(scale_free.FEATURES) + len(FEATURES)


@inlined
def begin(out: Array) -> None:
    for column in range(_FREED):
        out[column] = 0.0


@inlined
def add_running(queue: Queue, handle: int, generated: int, out: Array) -> None:
    """After `begin` or on zeros, call this for each running request in the order of admission."""
    entry = queue.entries[handle]
    scale = 1 / (UNKNOWN_RESPONSE if np.isnan(entry.predicted_tokens) else max(entry.predicted_tokens, 1.0))
    power = min(np.log(3.0) / _error_of(queue, entry), _SHARPEST)
    so_far = 1 + (generated * scale) ** power
    for column, tokens in enumerate(_HORIZONS):
        out[column] += (entry.prompt + generated) * (
            1 - so_far / (1 + ((generated + tokens) * scale) ** power)
        )


@inlined
def observe(queue: Queue, status: Status, now: float, candidates: Array, out: Array) -> None:
    """Write the values of NAMES, and the scale-free observation with FEATURES after each candidate's own."""
    typical, gap = np.exp(queue.state.log_prompt), scale_free.mean_gap(queue.state, now)
    scale_free.observe_candidates(queue, status, now, candidates, out[_COLUMNS:])
    room = status.kv_safe - as_if_none_ends(status).kv_planned
    soon, best, fitting = room + out[1], -np.inf, 0
    for handle in candidates:
        if handle != NOBODY:
            best = max(best, _log_promise(queue.entries[handle], now, gap))
            fitting += queue.entries[handle].prompt < room
    for slot in range(COUNT):
        entry, first = queue.entries[candidates[slot]], _FIRST_SLOT_COLUMN + slot * _WIDTH + _FIRST_FEATURE
        if candidates[slot] != NOBODY:
            out[first] = np.arcsinh(3 * (room - entry.prompt) / typical) / 2
            out[first + 1] = np.arcsinh(3 * (soon - entry.prompt) / typical) / 2
            out[first + 2] = 3 * entry.prompt / room if entry.prompt < room else 0.0
            out[first + 3] = _log_promise(entry, now, gap) - best
            out[first + 4] = np.log(_error_of(queue, entry) / predictor.USUAL_ERROR)
    for column in range(_FREED):
        out[column] = np.log(out[column] / typical + 0.05)
    out[4] = np.log(max(room, 0.0) / typical + 0.05)
    out[5] = np.log1p(fitting) * 1.5 - 1
    out[6] = np.log(typical / status.token_budget)
    out[7] = np.log(typical / status.kv_safe) + 4
    out[8] = np.log(gap) / 1.5 + 1  # since a cost that grows with the square of a wait has a scale in seconds
    scale_free.clip(out)


@inlined
def _error_of(queue: Queue, entry: Record) -> float:
    return (
        predictor.typical_error(queue, entry.prompt)
        if queue.state.terms.learns_lengths
        else predictor.USUAL_ERROR
    )


@inlined
def _log_promise(entry: Record, now: float, gap: float) -> float:
    """The wait over the size, much as LeastWork ranks."""
    response = entry.predicted_tokens if entry.predicted_tokens > 1 else 1.0
    size = np.log(response) / 3 + 0.8 * np.log(entry.prompt - entry.cached_tokens)
    return np.log(now - entry.arrival + 2 * gap) - size
