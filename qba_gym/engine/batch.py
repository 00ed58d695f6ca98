"""One batch: open it, admit requests into it one at a time, and run it.

All progress is in the state, so a driver can stop between any two admissions.
"""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.cost import count_stalled
from qba_gym.engine.queues import start_request
from qba_gym.engine.running import (
    begin_running,
    decode_tokens,
    evict_newest,
    retire_finished,
    stamp_first_tokens,
)
from qba_gym.engine.state import SHORT, Record, Sim, count_interrupted
from qba_gym.engine.timing import batch_time


@inlined
def open_batch(sim: Sim) -> bool:
    """Schedule the decoding. Returns whether the gate lets anything prefill."""
    state = sim.state
    state.debt |= state.quota >= state.k
    evicted = False
    while state.preempts and state.kv + decode_tokens(state) > state.kv_capacity:
        evict_newest(sim)
        evicted = True
    decode = decode_tokens(state)
    state.forming = True
    state.decoding = state.running
    state.decode_charged = min(decode, state.token_budget)
    state.prefill_tokens = 0
    state.kv_growth = decode
    state.kv_committed = state.kv + (decode if state.preempts else state.decode_charged)
    if state.preempts:
        return not evicted
    return state.kv < state.kv_safe and state.running < state.running_limit


@inlined
def prefill_budget(state: Record) -> int:
    return state.token_budget - state.decode_charged - state.prefill_tokens


@inlined
def has_room(state: Record) -> bool:
    """Whether the open batch can try one more request."""
    return prefill_budget(state) > 0 and not (state.preempts and state.running >= state.running_limit)


@inlined
def fits(state: Record, prefill: int, first_tokens: int, is_new: bool) -> bool:
    """The KV test for a request with this much left to prefill."""
    if state.preempts:
        limit = state.kv_safe if is_new else state.kv_capacity
        return state.kv_committed + prefill + first_tokens <= limit
    budget = prefill_budget(state)
    return state.kv_committed + (prefill + first_tokens if prefill <= budget else budget) <= state.kv_safe


@inlined
def admit(sim: Sim, index: int) -> bool:
    """Give a request its next chunk, if that fits. Interrupted requests must be offered first."""
    state, request = sim.state, sim.requests[index]
    is_new = count_interrupted(state) == 0
    entry = sim.active[state.running]
    generated = 0 if is_new else entry.generated
    prefill = request.prompt + generated - state.prefilled
    first_tokens = min(state.decode_block, request.response - generated)
    if not fits(state, prefill, first_tokens, is_new):
        return False

    if is_new:
        start_request(sim, index)
    elif not np.isnan(entry.evicted_at):
        request.stalled += state.clock - entry.evicted_at
        count_stalled(state, request.true_class, request.stalled, -1)
        entry.evicted_at = np.nan

    chunk = min(prefill, prefill_budget(state))
    growth = chunk
    state.prefill_tokens += chunk
    state.prefilled += chunk
    if chunk == prefill:
        growth += first_tokens
        begin_running(sim)
        state.quota += request.predicted_class == SHORT and generated == 0 and not state.debt
    state.kv_growth += growth
    state.kv_committed += growth
    return True


@inlined
def run_batch(sim: Sim) -> None:
    state = sim.state
    tokens = state.decode_charged + state.prefill_tokens
    state.clock += batch_time(state, tokens, state.decoding, state.kv, state.batches)
    state.kv += state.kv_growth
    state.kv_peak = max(state.kv_peak, state.kv)
    state.overflows += state.kv >= state.kv_capacity
    state.charged_tokens += tokens
    stamp_first_tokens(sim)
    if state.next_finish == state.batches:
        retire_finished(sim)
    state.batches += 1
    state.forming = False
