"""Stretches of batches in which nothing is decided, in a tight loop with the arithmetic of `run_batch`."""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.running import prefill_left
from qba_gym.engine.state import Record, Sim, count_interrupted, count_waiting
from qba_gym.engine.timing import batch_time, is_time_variable


@inlined
def admission_possible(state: Record) -> bool:
    """False if, until a request finishes or is evicted, no order of the queue could admit anything."""
    decode = state.running * state.decode_block
    has_memory = state.kv + decode < state.kv_safe or (state.preempts and count_interrupted(state) > 0)
    return has_memory and state.running < state.running_limit and decode < state.token_budget


@inlined
def coast(sim: Sim, batch_limit: int, through_prefill: bool) -> bool:
    """Run batches that only decode or, if allowed, only carry on with one prompt. Returns whether any ran."""
    state = sim.state
    first, decode = state.batches, state.running * state.decode_block
    last, chunk, horizon = min(state.next_finish, batch_limit), 0, np.inf
    if admission_possible(state):
        if state.prefilled > 0 and through_prefill and not state.preempts:
            chunk = state.token_budget - decode
            last = min(last, first + (prefill_left(sim) - 1) // chunk)
            last = min(last, first + (int(state.kv_safe) - state.kv) // state.token_budget)
        elif count_waiting(state) + count_interrupted(state) == 0:
            horizon = state.next_arrival
        else:
            return False
    if state.preempts:
        last = min(last, first + (state.kv_capacity - state.kv) // max(decode, 1))
    if state.arrived <= state.warmup:  # the arrival that ends the warm-up restarts the totals
        horizon = state.next_arrival
    if last > first:
        _run_stretch(state, last, horizon, chunk)
    return last > first


@inlined
def _run_stretch(state: Record, last: int, horizon: float, chunk: int) -> None:
    running, first = state.running, state.batches
    decode = running * state.decode_block
    charged = min(decode, state.token_budget)
    clock, kv, batch, overflows = state.clock, state.kv, first, 0
    time, time_varies = batch_time(state, charged + chunk, running, kv, batch), is_time_variable(state)
    while batch < last and clock < horizon:
        clock += batch_time(state, charged + chunk, running, kv, batch) if time_varies else time
        kv += decode + chunk
        overflows += kv >= state.kv_capacity
        batch += 1

    state.clock, state.kv, state.batches = clock, kv, batch
    state.kv_peak = max(state.kv_peak, kv)
    state.overflows += overflows
    state.prefilled += chunk * (batch - first)
    state.charged_tokens += (charged + chunk) * (batch - first)
    state.debt |= state.quota >= state.k
    state.decoding, state.decode_charged, state.prefill_tokens = running, charged, chunk
