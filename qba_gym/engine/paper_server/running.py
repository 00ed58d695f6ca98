"""Started requests, in their order of admission: decoding, eviction and completion.

Eviction takes the newest and readmission the oldest victim, so one list stays in order: the running
requests, then the continuation, then the victims. Both only move the border, `state.running`.
"""

import numpy as np

from qba_gym._compile import Record, inlined
from qba_gym.engine import lifecycle, server
from qba_gym.engine.paper_server.state import PaperServer
from qba_gym.engine.state import NEVER, Sim


@inlined
def decode_tokens(paper: PaperServer, batch: int) -> int:
    """What the running requests really generate in this batch."""
    state = paper.state
    return state.running * paper.limits.decode_block - state.next_shortfall * (state.next_finish == batch)


@server.started_request.register(PaperServer)
def started_request(sim: Sim, position: int) -> tuple[int, int]:
    entry = sim.server.active[position]
    if position < sim.server.state.running:
        return entry.request, _tokens_left(sim, entry)
    return entry.request, sim.requests[entry.request].response - entry.generated


@inlined
def begin_running(sim: Sim) -> None:
    """The first interrupted request has completed its prompt, and emits a block in this batch."""
    state, block = sim.server.state, sim.server.limits.decode_block
    entry = sim.server.active[state.running]
    remaining = sim.requests[entry.request].response - entry.generated
    later_batches = (remaining - 1) // block
    entry.last_batch = sim.replica.batches + later_batches
    entry.shortfall = (later_batches + 1) * block - remaining
    state.next_finish, state.next_shortfall = _sooner(
        state.next_finish, state.next_shortfall, entry.last_batch, entry.shortfall
    )
    state.prefilled = 0
    state.running += 1
    state.interrupted -= 1
    lifecycle.prompt_done(sim, entry.request)


@inlined
def evict_newest(sim: Sim) -> None:
    """Free the continuation's KV, or else the newest running request's."""
    state = sim.server.state
    was_running = state.prefilled == 0
    entry = sim.server.active[state.running - was_running]
    request = sim.requests[entry.request]
    if was_running:
        entry.generated = request.response - _tokens_left(sim, entry)
        state.next_shortfall -= entry.shortfall * (entry.last_batch == state.next_finish)
        state.kv -= request.prompt + entry.generated
        state.running -= 1
        state.interrupted += 1
    else:
        state.kv -= state.prefilled
        state.prefilled = state.prefill_left = 0
    entry.evicted_at = sim.replica.clock
    lifecycle.evict(sim, entry.request)


@server.abort.register(PaperServer)
def abort(sim: Sim, index: int) -> int:
    state, active = sim.server.state, sim.server.active
    position = 0
    while active[position].request != index:
        position += 1
    entry, request, left = active[position], sim.requests[index], server.started_request(sim, position)[1]
    if position < state.running:
        state.kv -= request.prompt + request.response - left
        # If it was the next to finish, that batch retires nothing and finds the real next one.
        state.next_shortfall -= entry.shortfall * (entry.last_batch == state.next_finish)
        state.running -= 1
    else:
        state.interrupted -= 1
        if np.isnan(entry.evicted_at):  # the continuation
            state.kv -= state.prefilled
            state.prefilled = state.prefill_left = 0
        else:
            lifecycle.resume(sim, index, entry.evicted_at)
    while position < state.running + state.interrupted:
        active[position] = active[position + 1]
        position += 1
    return left


@inlined
def retire_finished(sim: Sim) -> None:
    state, active = sim.server.state, sim.server.active
    batch, running = sim.replica.batches, state.running
    kept, next_finish, shortfall = 0, NEVER, 0
    # Which request ends is unpredictable, so this writes each one to both lists and advances one of them.
    for position in range(running):
        entry, place = active[position], active[np.uint64(kept)]
        request, last_batch, short_by = entry.request, entry.last_batch, entry.shortfall
        place.request, place.last_batch, place.shortfall = request, last_batch, short_by
        active[np.uint64(position - kept)].ended = request
        stays = last_batch != batch
        next_finish, shortfall = _sooner(next_finish, shortfall, last_batch if stays else NEVER, short_by)
        kept += stays
    for position in range(state.interrupted):
        entry, place = active[running + position], active[kept + position]
        place.request, place.generated, place.evicted_at = entry.request, entry.generated, entry.evicted_at
    state.running, state.next_finish, state.next_shortfall = kept, next_finish, shortfall
    for position in range(running - kept):
        index = active[position].ended
        state.kv -= sim.requests[index].prompt + sim.requests[index].response
        lifecycle.finish(sim, index)


@inlined
def _tokens_left(sim: Sim, entry: Record) -> int:
    """The response that a running request has yet to generate, before this batch."""
    return (entry.last_batch + 1 - sim.replica.batches) * sim.server.limits.decode_block - entry.shortfall


@inlined
def _sooner(next_finish: int, shortfall: int, last_batch: int, short_by: int) -> tuple[int, int]:
    """The next batch in which a request ends, and the tokens that it falls short of full blocks by."""
    shortfall = (shortfall if next_finish <= last_batch else 0) + (
        short_by if last_batch <= next_finish else 0
    )
    return min(next_finish, last_batch), shortfall
