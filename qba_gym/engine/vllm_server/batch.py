"""One step of vLLM's scheduler: running requests first, then the preempted, then new ones.

With async scheduling a batch is chosen while the one before it runs, so a step ends when that one does.
"""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.engine import lifecycle, server
from qba_gym.engine.state import NO_REQUEST, Sim
from qba_gym.engine.timing import batch_time, pairs_in, time_for_tokens
from qba_gym.engine.vllm_server import pool
from qba_gym.engine.vllm_server.state import VllmServer
from qba_gym.scheduling.state import count_waiting
from qba_gym.scheduling.status import Status, seemingly_decoding
from qba_gym.scheduling.tiers import priority_in_turn


@server.open_batch.register(VllmServer)
def open_batch(sim: Sim) -> bool:
    limits, state, active = sim.server.limits, sim.server.state, sim.server.active
    state.decoding = state.ending = state.prefill_tokens = state.context = 0
    state.pairs = 0.0
    state.kv_at_opening = kv_used(sim.server)
    cap, preempted_before, position = _chunk_cap(sim), state.preempted, 0
    while position < state.running and _budget_left(sim.server) > 0:
        entry, keeps_running = active[position], True
        entry.chunk = 0
        if entry.known + entry.in_flight >= entry.total:
            state.ending += 1
        else:
            chunk = min(entry.known + entry.in_flight - entry.computed, cap, _budget_left(sim.server))
            if entry.computed + chunk > entry.held * limits.block_size:
                more = pool.blocks_for(limits, entry.computed + chunk) - entry.held
                if more > state.free_blocks:
                    position, keeps_running = _make_room(sim, position, more)
            if keeps_running:
                _schedule(sim, active[position], chunk)
        position += keeps_running

    may_admit = state.preempted == preempted_before
    lifecycle.begin_batch(sim, may_admit)
    for position in range(state.running if state.prefill_tokens else 0):
        _note_if_prompt_done(sim, active[position])
    return may_admit


@server.has_room.register(VllmServer)
def has_room(sim: Sim) -> bool:
    return _budget_left(sim.server) > 0 and sim.server.state.running < sim.server.limits.running_limit


@server.next_interrupted.register(VllmServer)
def next_interrupted(sim: Sim) -> int:
    state = sim.server.state
    if state.preempted == 0:
        return NO_REQUEST
    index = sim.server.active[state.running].request
    if sim.server.limits.resumes_first or count_waiting(sim.queue.state) == 0:
        return index
    return index if sim.requests[index].priority <= priority_in_turn(sim.queue) else NO_REQUEST


@server.might_admit.register(VllmServer)
def might_admit(sim: Sim, shortest_prompt: int) -> bool:
    may_share = len(sim.prefixes) > 0
    return (1 if may_share else pool.blocks_for(sim.server.limits, shortest_prompt)) <= room(sim.server)


@server.admit.register(VllmServer)
def admit(sim: Sim, index: int) -> bool:
    """The whole prompt must fit, although only its first chunk gets blocks now."""
    state, request = sim.server.state, sim.requests[index]
    if is_known_misfit(sim.server, index):
        return False
    entry, is_new = sim.server.active[state.running], np.isnan(request.start)
    known = request.prompt if is_new else entry.known
    hits, hits_in_use = pool.find_hits(sim, index, known)
    needs = pool.blocks_for(sim.server.limits, known) - hits_in_use
    if needs > room(sim.server):
        state.misfit, state.misfit_needs = index, needs
        return False

    cap = _chunk_cap(sim)
    if is_new:
        if state.preempted:
            _move(sim.server, state.running + state.preempted, state.running)
        entry.request, entry.prompt, entry.total = index, request.prompt, request.prompt + request.response
        entry.known, entry.emits, entry.in_flight = known, False, False
        request.cached_tokens = hits * sim.server.limits.block_size
        lifecycle.start(sim, index)
    else:
        state.preempted -= 1
        lifecycle.resume(sim, index, entry.preempted_at)
    pool.take_hits(sim, entry, hits)
    entry.is_prefilling = True
    state.running += 1
    state.prefill_left += known - entry.computed
    _schedule(sim, entry, min(known - entry.computed, cap, _budget_left(sim.server)))
    _note_if_prompt_done(sim, entry)
    return True


@server.run_batch.register(VllmServer)
def run_batch(sim: Sim) -> None:
    state, replica, is_async = sim.server.state, sim.replica, sim.server.limits.is_async
    begins = replica.busy_until = max(replica.clock, replica.busy_until)
    tokens = state.decoding + state.prefill_tokens
    if tokens > 0:
        for_tokens = time_for_tokens(sim.config, tokens)
        replica.busy_until += batch_time(
            sim, for_tokens, state.decoding, state.context, state.pairs, replica.batches
        )
        replica.batch_kv = kv_used(sim.server)
        replica.kv_peak = max(replica.kv_peak, replica.batch_kv)
        replica.charged_tokens += tokens
        replica.batches += 1
    replica.clock = begins if is_async else replica.busy_until

    active, running, kept = sim.server.active, state.running, 0
    for position in range(running + state.preempted):
        entry = active[position]
        gets_token = entry.in_flight if is_async else entry.emits
        entry.in_flight, entry.emits = is_async and entry.emits, False
        if gets_token:  # even if it has been preempted since
            entry.known += 1
            if entry.known == entry.prompt + 1:
                lifecycle.first_token(sim, entry.request)
            if position < running:
                pool.publish(sim, entry, entry.known - 1)
            if entry.known == entry.total:
                _let_go(sim, entry, position < running)
                lifecycle.finish(sim, entry.request)
                continue
        if kept < position:
            active[kept] = entry
        kept += 1


@server.abort.register(VllmServer)
def abort(sim: Sim, index: int) -> int:
    state, active, position = sim.server.state, sim.server.active, 0
    while active[position].request != index:
        position += 1
    left = active[position].total - active[position].known
    _let_go(sim, active[position], position < state.running)
    for later in range(position, state.running + state.preempted):
        active[later] = active[later + 1]
    return left


@server.started_request.register(VllmServer)
def started_request(sim: Sim, position: int) -> tuple[int, int]:
    entry = sim.server.active[position]
    return entry.request, entry.total - entry.known


@server.change_response.register(VllmServer)
def change_response(sim: Sim, position: int, tokens: int) -> None:
    entry = sim.server.active[position]
    sim.requests[entry.request].response, entry.total = tokens, entry.prompt + tokens


@server.find_cached.register(VllmServer)
def find_cached(sim: Sim, index: int) -> tuple[int, int]:
    hits, in_use = pool.find_hits(sim, index, sim.requests[index].prompt)
    return hits * sim.server.limits.block_size, in_use * sim.server.limits.block_size


@server.status.register(VllmServer)
def status(sim: Sim) -> Status:
    limits, state = sim.server.limits, sim.server.state
    return Status(
        kv_used=state.kv_at_opening if sim.replica.forming else kv_used(sim.server),
        kv_capacity=limits.usable_blocks * limits.block_size,
        kv_safe=float(max(limits.usable_blocks - limits.watermark_blocks, 1) * limits.block_size),
        kv_planned=kv_used(sim.server),
        token_budget=limits.token_budget,
        decode_tokens=state.decoding,
        prefill_tokens=state.prefill_tokens,
        decoding=seemingly_decoding(state.decoding, state.ending, _budget_left(sim.server)),
        running=state.running,
        running_limit=limits.running_limit,
        preempted=state.preempted,
        prefill_left=state.prefill_left,
        first_tokens=1,
        reserves_prompts=True,
    )


@inlined
def kv_used(vllm: VllmServer) -> int:
    return (vllm.limits.usable_blocks - vllm.state.free_blocks) * vllm.limits.block_size


@inlined
def room(vllm: VllmServer) -> int:
    """The blocks that an admission may count on. The watermark holds only while something is running."""
    return vllm.state.free_blocks - (vllm.limits.watermark_blocks if vllm.state.running else 0)


@inlined
def is_known_misfit(vllm: VllmServer, index: int) -> bool:
    return index == vllm.state.misfit and vllm.state.misfit_needs > room(vllm)


@inlined
def _budget_left(vllm: VllmServer) -> int:
    return vllm.limits.token_budget - vllm.state.decoding - vllm.state.prefill_tokens


@inlined
def _chunk_cap(sim: Sim) -> int:
    """The long-prefill cap is waived for a lone request."""
    limits, state = sim.server.limits, sim.server.state
    is_alone = (
        state.running + state.preempted + count_waiting(sim.queue.state) + sim.queue.state.waiting_elsewhere
        == 1
    )
    return limits.token_budget if is_alone else limits.chunk_limit


@inlined
def _schedule(sim: Sim, entry: Record, chunk: int) -> None:
    limits, state = sim.server.limits, sim.server.state
    if chunk == 1 and entry.computed >= entry.prompt:
        state.context += entry.computed + 1
    else:
        state.context += entry.computed
        state.pairs += pairs_in(chunk, entry.computed)
    entry.computed, entry.chunk = entry.computed + chunk, chunk
    if entry.computed > entry.held * limits.block_size:
        pool.grow(sim.server, entry, pool.blocks_for(limits, entry.computed))
    pool.publish(sim, entry, min(entry.computed, entry.known))
    entry.emits = entry.computed == entry.known + entry.in_flight
    if entry.is_prefilling:
        state.prefill_tokens += chunk
        state.prefill_left -= chunk
        state.misfit = NO_REQUEST  # it may find these blocks
    else:
        state.decoding += 1


@inlined
def _note_if_prompt_done(sim: Sim, entry: Record) -> None:
    if entry.is_prefilling and entry.emits:
        entry.is_prefilling = False
        lifecycle.prompt_done(sim, entry.request)


@rarely_called
def _make_room(sim: Sim, position: int, blocks: int) -> tuple[int, bool]:
    """Preempt until a running request can have these. Returns its new position, and whether it still runs."""
    state, active = sim.server.state, sim.server.active
    while blocks > state.free_blocks:
        victim = state.running - 1
        for other in range(state.running if sim.server.limits.is_by_priority else 0):
            victim = other if _ranks_before(sim, active[victim], active[other]) else victim
        if victim < position:
            _unschedule(sim, active[victim])
        _preempt(sim, victim)
        if victim == position:
            return position, False
        position -= victim < position
    return position, True


@inlined
def _ranks_before(sim: Sim, one: Record, other: Record) -> bool:
    """By priority, and then by arrival."""
    own, others = sim.requests[one.request].priority, sim.requests[other.request].priority
    return own < others or (own == others and one.request < other.request)


@inlined
def _unschedule(sim: Sim, entry: Record) -> None:
    """The batch gets its tokens back. Blocks that it would have filled stay cached, as they do in vLLM."""
    state, chunk, before = sim.server.state, entry.chunk, entry.computed - entry.chunk
    if chunk:
        decodes = chunk == 1 and before >= entry.prompt
        state.context -= before + decodes
        state.pairs -= 0 if decodes else pairs_in(chunk, before)
        state.prefill_tokens -= chunk * entry.is_prefilling
        state.decoding -= not entry.is_prefilling
        entry.emits = False


@inlined
def _preempt(sim: Sim, position: int) -> None:
    """It becomes the first of the preempted, or takes its place among them by priority."""
    state, active = sim.server.state, sim.server.active
    entry = active[position]
    _stop_running(sim, entry)
    state.preempted += 1
    entry.preempted_at = sim.replica.clock
    lifecycle.preempt(sim, entry.request)
    to = state.running
    for other in range(state.running + 1, state.running + state.preempted * sim.server.limits.is_by_priority):
        to += _ranks_before(sim, active[other], entry)
    _move(sim.server, position, to)


@rarely_called
def _move(vllm: VllmServer, position: int, to: int) -> None:
    """Those in between make way. The array's last place is spare."""
    active, step = vllm.active, 1 if to > position else -1
    active[len(active) - 1] = active[position]
    for between in range(position, to, step):
        active[between] = active[between + step]
    active[to] = active[len(active) - 1]


@rarely_called
def _let_go(sim: Sim, entry: Record, is_running: bool) -> None:
    """For a request that leaves the server."""
    if is_running:
        _stop_running(sim, entry)
    else:
        sim.server.state.preempted -= 1
        lifecycle.resume(sim, entry.request, entry.preempted_at)


@inlined
def _stop_running(sim: Sim, entry: Record) -> None:
    state = sim.server.state
    if entry.is_prefilling:
        state.prefill_left -= entry.known - entry.computed
    pool.release(sim, entry)
    state.running, state.misfit = state.running - 1, NO_REQUEST
