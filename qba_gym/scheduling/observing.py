"""The observations that an agent can have of a queue, alike in the simulator and in a live server.

The bounded one is here, and the others' formulas are in `scale_free.py` and `cache_pressure.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qba_gym._compile import Array, inlined
from qba_gym.scheduling import cache_pressure, scale_free, tiers
from qba_gym.scheduling.aging import aging_threshold
from qba_gym.scheduling.candidates import COUNT
from qba_gym.scheduling.rules import LONG, SHORT
from qba_gym.scheduling.state import NOBODY, RECENT_ARRIVALS, SLOW_ARRIVALS, Queue
from qba_gym.scheduling.status import Status, budget_left, would_fit
from qba_gym.scheduling.waiting import oldest_waiting

BOUNDED, SCALE_FREE, CACHE, TIERS, FORECAST = range(5)
_TIER_NAMES = ("priority", "waiting_in_better_tiers", "waiting_in_worse_tiers", "longest_wait_in_other_tiers")
_TIER_COLUMNS = len(_TIER_NAMES)

# Each bounded entry is x / (x + scale): bounded for any load, and 0.5 where x equals the scale.
SCALES = {
    "short_waiting": 20,
    "short_head_wait": 2,
    "short_mean_wait": 2,
    "short_head_prompt": 100,
    "short_mean_prompt": 100,
    "long_waiting": 20,
    "long_head_wait": 4,
    "long_mean_wait": 4,
    "long_head_prompt": 200,
    "long_mean_prompt": 200,
    "long_next_prompt": 200,
    "kv_share": 0.7,
    "running_share": 0.7,
    "running_long": 2,
    "running_prompt_share": 0.15,
    "prefill_left": 100,
    "evicted": 2,
    "quota": 5,
    "debt": 1,
    "aging_threshold": 4,
    "long_head_aged": 1,
    "recent_rate": 32,
    "slow_rate": 32,
    "long_share": 0.2,
}
NAMES = tuple(SCALES)
_LENGTH = len(NAMES)
_SCALES = np.array(list(SCALES.values()), np.float32)
CONTEXT = (*NAMES, "prefill_budget", "kv_room", "long_is_oldest")
FEATURES = ("present", "predicted_long", "wait", "prompt", "predicted_tokens", "fits")

_BATCH_COLUMN, _FIRST_SLOT_COLUMN, _FEATURE_COUNT = len(NAMES), len(CONTEXT), len(FEATURES)
# On log scales, rules such as wait / prompt are linear.
_WAIT_UNIT, LOG_MAX_WAIT, LOG_MAX_TOKENS = 0.01, np.log1p(1e5), np.log1p(2.0**20)


@inlined
def observe_queue(queue: Queue, status: Status, now: float, kind: int, out: Array) -> None:
    """Of any kind but BOUNDED, which is apart so that the default env compiles no other."""
    if kind == CACHE:
        cache_pressure.observe(queue, status, now, out)
    else:
        scale_free.observe(queue, status, now, out[_observe_tiers(queue, now, kind, out) :])


@inlined
def observe_candidates(
    queue: Queue, status: Status, now: float, kind: int, offered: Array, out: Array
) -> None:
    """Likewise. A FORECAST needs zeros first, and then `note_running` for each request, oldest first."""
    rest = out[_observe_tiers(queue, now, kind, out) :]
    if kind == FORECAST:
        scale_free.observe_forecast(queue, status, now, offered, rest)
    else:
        scale_free.observe_candidates(queue, status, now, offered, rest)


@inlined
def note_running(queue: Queue, handle: int, generated: int, out: Array) -> None:
    scale_free.add_running(queue, handle, generated, out[_TIER_COLUMNS:])


@inlined
def _observe_tiers(queue: Queue, now: float, kind: int, out: Array) -> int:
    """Returns the number of entries written, which is 0 for a kind without them."""
    if kind < TIERS:
        return 0
    for column, value in enumerate(tiers.standing(queue, now)):
        out[column] = np.sign(value) * min(np.log1p(abs(value)) / 2, scale_free.LIMIT)
    return _TIER_COLUMNS


@inlined
def observe_bounded(queue: Queue, status: Status, now: float, out: Array) -> None:
    """Write the values of SCALES, in its order."""
    state, entries = queue.state, queue.entries
    short, long = _class_values(queue, SHORT, now), _class_values(queue, LONG, now)
    threshold, capacity = aging_threshold(queue, now), status.kv_capacity
    out[0], out[1], out[2], out[3], out[4] = short
    out[5], out[6], out[7], out[8], out[9] = long
    out[10] = entries[entries[state.oldest[LONG]].younger].prompt * (state.waiting[LONG] > 1)
    out[11], out[12] = status.kv_used / capacity, status.running / status.running_limit
    out[13], out[14] = state.decoding_long, state.decoding_prompt_sum / capacity
    out[15], out[16] = status.prefill_left, status.preempted
    out[17], out[18] = state.quota, state.debt
    out[19], out[20] = threshold, long[1] > threshold
    out[21] = min(RECENT_ARRIVALS, state.arrived - 1) / max(now - state.recent_since, 1e-6)
    out[22] = min(SLOW_ARRIVALS, state.arrived - 1) / max(now - state.slow_since, 1e-6)
    out[23] = state.arrived_long / max(state.arrived, 1)
    for column in range(min(_LENGTH, len(out))):  # a length unknown to the compiler makes it vectorise
        out[column] /= out[column] + _SCALES[column]


@inlined
def _class_values(queue: Queue, kind: int, now: float) -> tuple[float, float, float, float, float]:
    """All are 0 for an empty class, without a branch."""
    state = queue.state
    count, head = state.waiting[kind], queue.entries[state.oldest[kind]]
    any_waits, share = count > 0, 1 / max(count, 1)
    return (
        float(count),
        (now - head.arrival) * any_waits,
        max(now - state.arrival_sum[kind] * share, 0.0) * any_waits,
        float(head.prompt),
        state.prompt_sum[kind] * share,
    )


@inlined
def observe_bounded_candidates(
    queue: Queue, status: Status, now: float, candidates: Array, out: Array
) -> None:
    observe_bounded(queue, status, now, out)
    out[_BATCH_COLUMN] = budget_left(status) / status.token_budget
    out[_BATCH_COLUMN + 1] = max(status.kv_safe - status.kv_planned, 0.0) / status.kv_safe
    out[_BATCH_COLUMN + 2] = queue.state.waiting[LONG] and oldest_waiting(queue) == queue.state.oldest[LONG]
    for slot in range(COUNT):
        first = _FIRST_SLOT_COLUMN + slot * _FEATURE_COUNT
        for column, value in enumerate(_features(queue, status, now, candidates[slot])):
            out[first + column] = value


@inlined
def _features(queue: Queue, status: Status, now: float, handle: int) -> tuple[float, ...]:
    """The values of FEATURES, in its order."""
    if handle == NOBODY:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    entry = queue.entries[handle]
    return (
        1.0,
        float(entry.predicted_class),
        min(np.log1p((now - entry.arrival) / _WAIT_UNIT) / LOG_MAX_WAIT, 1.0),
        _log_tokens(entry.prompt),
        0.0 if np.isnan(entry.predicted_tokens) else _log_tokens(entry.predicted_tokens),
        # A whole block of first tokens is assumed: the true number would reveal a short response.
        1.0 if would_fit(status, entry.prompt, status.first_tokens) else 0.0,
    )


@inlined
def _log_tokens(tokens: float) -> float:
    return min(np.log(1.0 + tokens) / LOG_MAX_TOKENS, 1.0)


def waits_from(features: np.ndarray) -> np.ndarray:
    return np.expm1(features * LOG_MAX_WAIT) * _WAIT_UNIT


def prompts_from(features: np.ndarray) -> np.ndarray:
    return np.maximum(np.expm1(features * LOG_MAX_TOKENS).round(), 1)


class Observation(NamedTuple):
    kind: int
    queue_names: tuple[str, ...]
    context_names: tuple[str, ...]  # those and the open batch's, before the candidates
    feature_names: tuple[str, ...]  # of each candidate
    low: float
    high: float
    # A candidate's wait and prompt are logarithms, up to a shift, divided by these.
    wait_spread: float
    prompt_spread: float
    # From those features back to waits and prompts, up to a common factor.
    waits: Callable[[np.ndarray], np.ndarray]
    prompts: Callable[[np.ndarray], np.ndarray]


OBSERVATIONS = {
    "bounded": Observation(
        BOUNDED,
        *(NAMES, CONTEXT, FEATURES, 0.0, 1.0),
        *(LOG_MAX_WAIT, LOG_MAX_TOKENS, waits_from, prompts_from),
    ),
    "scale_free": Observation(
        SCALE_FREE,
        *(scale_free.NAMES, scale_free.CONTEXT, scale_free.FEATURES, -scale_free.LIMIT, scale_free.LIMIT),
        *(scale_free.WAIT_SPREAD, scale_free.LENGTH_SPREAD, scale_free.waits_from, scale_free.prompts_from),
    ),
}
OBSERVATIONS["cache"] = OBSERVATIONS["scale_free"]._replace(kind=CACHE, queue_names=cache_pressure.NAMES)
OBSERVATIONS["tiers"] = OBSERVATIONS["scale_free"]._replace(
    kind=TIERS,
    queue_names=(*_TIER_NAMES, *scale_free.NAMES),
    context_names=(*_TIER_NAMES, *scale_free.CONTEXT),
)
OBSERVATIONS["forecast"] = OBSERVATIONS["tiers"]._replace(
    kind=FORECAST,
    context_names=(*_TIER_NAMES, *scale_free.FORECAST_NAMES, *scale_free.CONTEXT),
    feature_names=(*scale_free.FEATURES, *scale_free.FORECAST_FEATURES),
)
