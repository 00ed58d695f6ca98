"""Started requests, in their order of admission: decoding, eviction and completion.

Eviction takes the newest and readmission the oldest victim, so one list stays in order: the running
requests, then the continuation, then the victims. Both only move the border, `state.running`.
"""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.aging import mark_queued
from qba_gym.engine.cost import begin_stall
from qba_gym.engine.state import NEVER, Record, Sim


@inlined
def decode_tokens(sim: Sim) -> int:
    """What the running requests really generate in this batch."""
    state = sim.state
    tokens = state.running * state.decode_block
    if state.next_finish == state.batches:
        for position in range(state.running):
            entry = sim.active[position]
            tokens -= (state.decode_block - entry.last_tokens) * (entry.last_batch == state.batches)
    return tokens


@inlined
def tokens_left(state: Record, entry: Record) -> int:
    """The response that a running request has yet to generate, before this batch."""
    return (entry.last_batch - state.batches) * state.decode_block + entry.last_tokens


@inlined
def begin_running(sim: Sim) -> None:
    """The first interrupted request has completed its prompt, and emits a block in this batch."""
    state = sim.state
    entry = sim.active[state.running]
    request = sim.requests[entry.request]
    remaining = request.response - entry.generated
    later_batches = (remaining - 1) // state.decode_block
    entry.last_batch = state.batches + later_batches
    entry.last_tokens = remaining - later_batches * state.decode_block
    state.next_finish = min(state.next_finish, entry.last_batch)
    state.prefilled = 0
    _count_running(state, request, 1)
    mark_queued(sim, entry.request, -1)


@inlined
def evict_newest(sim: Sim) -> int:
    """Free the continuation's KV, or else the newest running request's. Returns the decode tokens spared."""
    state = sim.state
    was_running = state.prefilled == 0
    entry = sim.active[state.running - was_running]
    request = sim.requests[entry.request]
    spared = 0
    if was_running:
        left = tokens_left(state, entry)
        spared = min(left, state.decode_block)
        entry.generated = request.response - left
        state.kv -= request.prompt + entry.generated
        _count_running(state, request, -1)
        mark_queued(sim, entry.request, 1)
    else:
        state.kv -= state.prefilled
        state.prefilled = 0
    entry.evicted_at = state.clock
    begin_stall(state, request.true_class, request.stalled)
    state.preemptions += 1
    return spared


@inlined
def retire_finished(sim: Sim) -> None:
    state, active = sim.state, sim.active
    running, kept, next_finish = state.running, 0, NEVER
    for position in range(state.started - state.finished):
        entry = active[position]
        if position < running:
            if entry.last_batch == state.batches:
                _finish(sim, entry.request)
                continue
            next_finish = min(next_finish, entry.last_batch)
        active[kept] = entry
        kept += 1
    state.next_finish = next_finish


@inlined
def stamp_first_tokens(sim: Sim) -> None:
    for position in range(sim.state.decoding, sim.state.running):
        request = sim.requests[sim.active[position].request]
        if np.isnan(request.first_token):  # a readmitted request has had its first token
            request.first_token = sim.state.clock


@inlined
def _finish(sim: Sim, index: int) -> None:
    state, request = sim.state, sim.requests[index]
    request.finish = state.clock
    state.kv -= request.prompt + request.response
    sim.order[state.finished].finished = index
    state.finished += 1
    _count_running(state, request, -1)


@inlined
def _count_running(state: Record, request: Record, change: int) -> None:
    state.running += change
    state.running_long += change * request.predicted_class
    state.running_prompt_sum += change * request.prompt
