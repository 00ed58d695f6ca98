"""The engine's memory: plain arrays, so that a simulation pickles and copies at any point."""

from typing import Any, NamedTuple

import numba
import numpy as np

from qba_gym._compile import inlined

Record = Any  # one element of a structured array, whose fields compiled code reads as attributes
Array = Any

SHORT, LONG = 0, 1
NOBODY = -1
NEVER = 2**62

# The paper's rules come first: an action's rule index is one of them.
FCFS, PSF, AA, QBA, HIGHEST_WAIT_PER_SIZE, SMALLEST_SIZE, PICKED = range(7)

FAN_OUT = 32


def _record(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


_PER_CLASS_COUNT = ("i8", 2)
_PER_CLASS_SUM = ("f8", 2)

CONFIG_FIELDS = {
    "token_budget": "i8",
    "decode_block": "i8",
    "base_time": "f8",
    "time_per_token": "f8",
    "knee_tokens": "f8",
    "time_per_kv_token": "f8",
    "concurrency_slowdown": "f8",
    "jitter": "f8",
}

STATE = _record(
    **CONFIG_FIELDS,
    running_limit="i8",
    kv_capacity="i8",
    kv_safe="f8",
    preempts="?",
    ages_by_queue="?",
    is_observed="?",  # by an env, which needs the running cost and the queues' sums
    keeps_history="?",
    tail_weight=_PER_CLASS_SUM,
    tail_power="i8",
    size="i8",
    warmup="i8",
    jitter_seed="u8",
    # The policy.
    rule="i8",
    k="i8",
    gamma="f8",
    quota="i8",
    debt="?",
    threshold="f8",
    threshold_known="?",
    # Progress.
    clock="f8",
    next_arrival="f8",
    batches="i8",
    arrived="i8",
    arrived_long="i8",
    started="i8",
    finished="i8",
    # Requests that have not started, by predicted class.
    waiting=_PER_CLASS_COUNT,
    head=_PER_CLASS_COUNT,
    waiting_arrival_sum=_PER_CLASS_SUM,
    waiting_prompt_sum=_PER_CLASS_SUM,
    waiting_work=_PER_CLASS_SUM,
    first_long_leaf="i8",
    # Started requests. `active` holds the running ones, then the continuation, then the evicted.
    running="i8",
    running_long="i8",
    running_prompt_sum="i8",
    prefilled="i8",
    next_finish="i8",
    next_shortfall="i8",
    kv="i8",
    # The batch being formed, or the last one.
    forming="?",
    decoding="i8",
    decode_charged="i8",
    prefill_tokens="i8",
    kv_committed="i8",
    kv_growth="i8",
    # Cost, by true class.
    cost="f8",
    cost_clock="f8",
    stalled=_PER_CLASS_COUNT,
    stalled_sums=("f8", (3, 2)),
    # The history of waits.
    history_root="i8",
    history_height="i8",
    history_nodes="i8",
    # Where the current env step began.
    step_clock="f8",
    step_started="i8",
    step_finished="i8",
    # Totals since the warm-up ended.
    warmup_batches="i8",
    charged_tokens="i8",
    kv_peak="i8",
    overflows="i8",
    promotions="i8",
    preemptions="i8",
)

REQUEST = _record(
    arrival="f8",
    start="f8",
    first_token="f8",
    finish="f8",
    stalled="f8",  # the wait, plus any time spent evicted
    size="f8",  # what a ranking rule orders by
    predicted_tokens="f8",
    prompt="i4",
    response="i4",
    older="i4",  # neighbours among the unstarted requests of the same predicted class
    younger="i4",
    leaf="i4",
    true_class="u1",
    predicted_class="u1",
)

ACTIVE = _record(
    last_batch="i8",  # knowing when it will finish spares a running request any work per batch
    evicted_at="f8",
    request="u4",
    shortfall="i4",  # of its last block, against a full one
    generated="i4",  # while interrupted
)

ORDER = _record(started="u4", finished="u4")
HISTORY_NODE = _record(key=("f8", FAN_OUT), upto=("i4", FAN_OUT), child=("u4", FAN_OUT), used="i8")
MATCH = _record(expiry="f8", winner="i4")
SETTING = _record(rule="i8", k="i8", gamma="f8")


class Sim(NamedTuple):
    """One simulation. Python holds the same fields with a leading axis, one row per slot."""

    state: Record
    requests: Array
    active: Array
    order: Array
    history: Array
    queue_counts: Array
    matches: Array


DTYPES = Sim(STATE, REQUEST, ACTIVE, ORDER, HISTORY_NODE, np.dtype("i4"), MATCH)


def array_type(dtype: Any, dimensions: int = 1) -> Any:
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")


SLOTS = numba.types.Tuple([array_type(STATE), *(array_type(dtype, 2) for dtype in DTYPES[1:])])


@numba.njit(inline="always")  # a compiled function cannot return a record inside a tuple
def sim_in(slots: tuple[Array, ...], slot: int) -> Sim:
    states, requests, active, order, history, queue_counts, matches = slots
    return Sim(
        states[slot],
        requests[slot],
        active[slot],
        order[slot],
        history[slot],
        queue_counts[slot],
        matches[slot],
    )


@inlined
def is_over(state: Record) -> bool:
    return state.finished == state.size


@inlined
def count_waiting(state: Record) -> int:
    return state.arrived - state.started


@inlined
def count_interrupted(state: Record) -> int:
    """Started requests that are not running: the continuation and the evicted."""
    return state.started - state.finished - state.running


@inlined
def work_of(prompt: int, response: int) -> float:
    """KV held × tokens decoded: the share of a memory-bound server that a request takes."""
    return response * (prompt + response / 2)
