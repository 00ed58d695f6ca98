"""One batch of the paper's server: open it, admit requests into it one at a time, and run it.

All progress is in the state, so a driver can stop between any two admissions.
"""

import numpy as np

from qba_gym.engine import lifecycle, server
from qba_gym.engine.paper_server.running import begin_running, decode_tokens, evict_newest, retire_finished
from qba_gym.engine.paper_server.state import PaperServer, prefill_budget
from qba_gym.engine.state import NO_REQUEST, Sim
from qba_gym.engine.timing import batch_time, pairs_in, time_for_tokens
from qba_gym.scheduling.status import Status, kv_needed, would_fit


@server.open_batch.register(PaperServer)
def open_batch(sim: Sim) -> bool:
    limits, state = sim.server.limits, sim.server.state
    evicted = False
    while limits.preempts and state.kv + decode_tokens(sim.server, sim.replica.batches) > limits.kv_capacity:
        evict_newest(sim)
        evicted = True
    decode = decode_tokens(sim.server, sim.replica.batches)
    state.decoding = state.running
    state.decode_charged = min(decode, limits.token_budget)
    state.prefill_tokens, state.pairs = 0, 0.0
    state.kv_growth = decode
    state.kv_committed = state.kv + (decode if limits.preempts else state.decode_charged)
    has_memory_and_seats = state.kv < limits.kv_safe and state.running < limits.running_limit
    may_admit = not evicted if limits.preempts else has_memory_and_seats
    lifecycle.begin_batch(sim, may_admit)
    return may_admit


@server.has_room.register(PaperServer)
def has_room(sim: Sim) -> bool:
    limits, state = sim.server.limits, sim.server.state
    return prefill_budget(sim.server) > 0 and not (limits.preempts and state.running >= limits.running_limit)


@server.next_interrupted.register(PaperServer)
def next_interrupted(sim: Sim) -> int:
    state, active = sim.server.state, sim.server.active
    return active[state.running].request if state.interrupted else NO_REQUEST


@server.might_admit.register(PaperServer)
def might_admit(sim: Sim, shortest_prompt: int) -> bool:
    return would_fit(server.status(sim), shortest_prompt, 0)


@server.admit.register(PaperServer)
def admit(sim: Sim, index: int) -> bool:
    limits, state, active = sim.server.limits, sim.server.state, sim.server.active
    request, entry, is_new = sim.requests[index], active[state.running], state.interrupted == 0
    generated = 0 if is_new else entry.generated
    prefill, budget = request.prompt + generated - state.prefilled, prefill_budget(sim.server)
    first_tokens = min(limits.decode_block, request.response - generated)
    limit = limits.kv_capacity if limits.preempts and not is_new else limits.kv_safe
    if state.kv_committed + kv_needed(prefill, first_tokens, budget, limits.preempts) > limit:
        return False

    if is_new:
        entry.request, entry.generated = index, 0
        state.interrupted += 1
        lifecycle.start(sim, index)
    elif not np.isnan(entry.evicted_at):
        lifecycle.resume(sim, index, entry.evicted_at)
    entry.evicted_at = np.nan

    growth = chunk = min(prefill, budget)
    state.prefill_tokens += chunk
    state.pairs += pairs_in(chunk, state.prefilled)
    state.prefilled += chunk
    state.prefill_left = prefill - chunk
    if chunk == prefill:
        growth += first_tokens
        begin_running(sim)
    state.kv_growth += growth
    state.kv_committed += growth
    return True


@server.run_batch.register(PaperServer)
def run_batch(sim: Sim) -> None:
    limits, state, active, replica = sim.server.limits, sim.server.state, sim.server.active, sim.replica
    tokens = state.decode_charged + state.prefill_tokens
    for_tokens = time_for_tokens(sim.config, tokens)
    replica.clock += batch_time(sim, for_tokens, state.decoding, state.kv, state.pairs, replica.batches)
    state.kv += state.kv_growth
    replica.batch_kv, replica.kv_peak = state.kv, max(replica.kv_peak, state.kv)
    replica.overflows += state.kv >= limits.kv_capacity
    replica.charged_tokens += tokens
    for position in range(state.decoding, state.running):
        lifecycle.first_token(sim, active[position].request)
    if state.next_finish == replica.batches:
        retire_finished(sim)
    replica.batches += 1


@server.status.register(PaperServer)
def status(sim: Sim) -> Status:
    limits, state = sim.server.limits, sim.server.state
    return Status(
        kv_used=state.kv,
        kv_capacity=limits.kv_capacity,
        kv_safe=limits.kv_safe,
        kv_planned=state.kv_committed,
        token_budget=limits.token_budget,
        decode_tokens=state.decode_charged,
        prefill_tokens=state.prefill_tokens,
        decoding=state.decoding,
        running=state.running,
        running_limit=limits.running_limit,
        evicted=state.interrupted - (state.prefilled > 0),
        prefill_left=state.prefill_left,
        first_tokens=limits.decode_block,
        reserves_prompts=limits.preempts,
    )
