"""Started requests, in their order of admission: decoding, eviction and completion.

Eviction takes the newest and readmission the oldest victim, so one list stays in order: the running
requests, then the continuation, then the victims. Both only move the border, `state.running`.
"""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.aging import mark_queued
from qba_gym.engine.cost import count_stalled
from qba_gym.engine.state import NEVER, Record, Sim


@inlined
def decode_tokens(state: Record) -> int:
    """What the running requests really generate in this batch."""
    return state.running * state.decode_block - state.next_shortfall * (state.next_finish == state.batches)


@inlined
def tokens_left(state: Record, entry: Record) -> int:
    """The response that a running request has yet to generate, before this batch."""
    return (entry.last_batch + 1 - state.batches) * state.decode_block - entry.shortfall


@inlined
def prefill_left(sim: Sim) -> int:
    """What the first interrupted request has yet to prefill."""
    entry = sim.active[sim.state.running]
    return sim.requests[entry.request].prompt + entry.generated - sim.state.prefilled


@inlined
def begin_running(sim: Sim) -> None:
    """The first interrupted request has completed its prompt, and emits a block in this batch."""
    state = sim.state
    entry = sim.active[state.running]
    request = sim.requests[entry.request]
    remaining = request.response - entry.generated
    later_batches = (remaining - 1) // state.decode_block
    entry.last_batch = state.batches + later_batches
    entry.shortfall = (later_batches + 1) * state.decode_block - remaining
    state.next_finish, state.next_shortfall = _sooner(
        state.next_finish, state.next_shortfall, entry.last_batch, entry.shortfall
    )
    state.prefilled = 0
    _count_running(state, request, 1)
    mark_queued(sim, entry.request, -1)


@inlined
def evict_newest(sim: Sim) -> None:
    """Free the continuation's KV, or else the newest running request's."""
    state = sim.state
    was_running = state.prefilled == 0
    entry = sim.active[state.running - was_running]
    request = sim.requests[entry.request]
    if was_running:
        entry.generated = request.response - tokens_left(state, entry)
        state.next_shortfall -= entry.shortfall * (entry.last_batch == state.next_finish)
        state.kv -= request.prompt + entry.generated
        _count_running(state, request, -1)
        mark_queued(sim, entry.request, 1)
    else:
        state.kv -= state.prefilled
        state.prefilled = 0
    entry.evicted_at = state.clock
    count_stalled(state, request.true_class, request.stalled, 1)
    state.preemptions += 1


@inlined
def retire_finished(sim: Sim) -> None:
    state, active = sim.state, sim.active
    batch, running, first = state.batches, state.running, state.finished
    kept, next_finish, shortfall = 0, NEVER, 0
    # Which request ends is unpredictable, so this writes each one to both lists and advances one of them.
    ended = np.uint64(first)
    for position in range(running):
        entry, place = active[position], active[np.uint64(kept)]
        request, last_batch, short_by = entry.request, entry.last_batch, entry.shortfall
        place.request, place.last_batch, place.shortfall = request, last_batch, short_by
        sim.order[ended].finished = request
        stays = last_batch != batch
        next_finish, shortfall = _sooner(next_finish, shortfall, last_batch if stays else NEVER, short_by)
        kept += stays
        ended += np.uint64(not stays)
    for position in range(running, state.started - first):
        entry, place = active[position], active[position - running + kept]
        place.request, place.generated, place.evicted_at = entry.request, entry.generated, entry.evicted_at
    state.next_finish, state.next_shortfall = next_finish, shortfall
    state.finished += running - kept
    for rank in range(first, state.finished):
        request = sim.requests[sim.order[rank].finished]
        request.finish = state.clock
        state.kv -= request.prompt + request.response
        _count_running(state, request, -1)


@inlined
def stamp_first_tokens(sim: Sim) -> None:
    for position in range(sim.state.decoding, sim.state.running):
        request = sim.requests[sim.active[position].request]
        if np.isnan(request.first_token):  # a readmitted request has had its first token
            request.first_token = sim.state.clock


@inlined
def _sooner(next_finish: int, shortfall: int, last_batch: int, short_by: int) -> tuple[int, int]:
    """The next batch in which a request ends, and the tokens that it falls short of full blocks by."""
    shortfall = (shortfall if next_finish <= last_batch else 0) + (
        short_by if last_batch <= next_finish else 0
    )
    return min(next_finish, last_batch), shortfall


@inlined
def _count_running(state: Record, request: Record, change: int) -> None:
    state.running += change
    state.running_long += change * request.predicted_class
    state.running_prompt_sum += change * request.prompt
