"""The paper's server. Importing this registers its functions with `server.py`.

All progress is in the state, so a driver can stop between any two admissions. Started requests stay in one
list, in their order of admission: the running ones, then a partly processed prompt, then the preempted.
Preempting and resuming only move the border, `state.running`.
"""

from typing import NamedTuple

import numpy as np

from qba_gym._compile import Array, Record, inlined, record
from qba_gym.engine import lifecycle, server
from qba_gym.engine.state import NEVER, NO_REQUEST, Sim, Stop
from qba_gym.engine.timing import batch_time, is_time_variable, pairs_in, time_for_tokens
from qba_gym.scenario import Engine, limits_of
from qba_gym.scheduling.state import count_waiting
from qba_gym.scheduling.status import Status, kv_needed, would_fit

LIMITS = record(
    token_budget="i8", decode_block="i8", running_limit="i8", kv_capacity="i8", kv_safe="f8", preempts="?"
)

STATE = record(
    kv="i8",
    running="i4",
    interrupted="i4",  # started and not running: the continuation and the preempted
    prefilled="i4",  # of the continuation's prompt
    prefill_left="i4",
    next_finish="i8",  # the next batch in which a request ends
    next_shortfall="i8",  # the tokens by which that batch falls short of full blocks
    # The batch being formed, or the last one.
    decoding="i4",
    decode_charged="i4",
    prefill_tokens="i4",
    pairs="f8",
    kv_committed="i8",
    kv_growth="i8",
)

ACTIVE = record(
    last_batch="i8",  # knowing when it will finish spares a running request any work per batch
    preempted_at="f8",
    request="u4",
    shortfall="i4",  # of its last block, against a full one
    generated="i4",  # while interrupted
    ended="u4",  # scratch: the list of requests that end in a batch
)


class PaperServer(NamedTuple):
    limits: Record
    state: Record
    active: Array  # the running requests, then the continuation, then the preempted


def allocate(engine: Engine, rows: int, requests: int) -> PaperServer:
    limits, derived = np.zeros(rows, LIMITS), limits_of(engine)
    limits[:] = (
        *(engine.token_budget, engine.decode_block, derived.running),
        *(derived.kv, derived.kv_safe, engine.kv_overflow == "preempt"),
    )
    states = np.zeros(rows, STATE)
    states["next_finish"] = NEVER
    # New requests start only when none is interrupted, and one batch starts at most one for each token.
    most_started = min(requests, derived.running + engine.token_budget)
    return PaperServer(limits, states, np.zeros((rows, most_started + 1), ACTIVE))


@server.open_server.register(PaperServer)
def _open(sim: Sim) -> None:
    pass


@server.find_cached.register(PaperServer)
def _no_prefix_cache(sim: Sim, index: int) -> tuple[int, int]:
    return 0, 0


@server.age_overwritten.register(PaperServer)
def _nothing_overwritten(sim: Sim, tokens: int) -> float:
    return sim.queue.state.terms.protect_cache


@server.change_response.register(PaperServer)
def _has_planned_its_ends(sim: Sim, position: int, tokens: int) -> None:
    pass


@server.quiet_until.register(PaperServer)
def _never_quiet(sim: Sim) -> float:
    return sim.replica.clock


@server.copy_server.register(PaperServer)
def _copy(sims: Sim, row: int, copies: Sim, to: int) -> None:
    copies.server.state[to] = sims.server.state[row]


@inlined
def prefill_budget(paper: PaperServer) -> int:
    return paper.limits.token_budget - paper.state.decode_charged - paper.state.prefill_tokens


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
def preempt_newest(sim: Sim) -> None:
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
    entry.preempted_at = sim.replica.clock
    lifecycle.preempt(sim, entry.request)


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
        if np.isnan(entry.preempted_at):  # the continuation
            state.kv -= state.prefilled
            state.prefilled = state.prefill_left = 0
        else:
            lifecycle.resume(sim, index, entry.preempted_at)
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
        place.request, place.generated, place.preempted_at = (
            entry.request,
            entry.generated,
            entry.preempted_at,
        )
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


@server.open_batch.register(PaperServer)
def open_batch(sim: Sim) -> bool:
    limits, state = sim.server.limits, sim.server.state
    preempted = False
    while limits.preempts and state.kv + decode_tokens(sim.server, sim.replica.batches) > limits.kv_capacity:
        preempt_newest(sim)
        preempted = True
    decode = decode_tokens(sim.server, sim.replica.batches)
    state.decoding = state.running
    state.decode_charged = min(decode, limits.token_budget)
    state.prefill_tokens, state.pairs = 0, 0.0
    state.kv_growth = decode
    state.kv_committed = state.kv + (decode if limits.preempts else state.decode_charged)
    has_memory_and_seats = state.kv < limits.kv_safe and state.running < limits.running_limit
    may_admit = not preempted if limits.preempts else has_memory_and_seats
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


@server.next_waiting.register(PaperServer)
def next_waiting(sim: Sim) -> int:
    return lifecycle.next_by_rule(sim)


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
    elif not np.isnan(entry.preempted_at):
        lifecycle.resume(sim, index, entry.preempted_at)
    entry.preempted_at = np.nan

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
        preempted=state.interrupted - (state.prefilled > 0),
        prefill_left=state.prefill_left,
        first_tokens=limits.decode_block,
        reserves_prompts=limits.preempts,
    )


@server.admission_possible.register(PaperServer)
def admission_possible(sim: Sim) -> bool:
    limits, state = sim.server.limits, sim.server.state
    decode = state.running * limits.decode_block
    has_memory = state.kv + decode < limits.kv_safe or (limits.preempts and state.interrupted > 0)
    return has_memory and state.running < limits.running_limit and decode < limits.token_budget


@server.skip_batches.register(PaperServer)
def skip_batches(sim: Sim, stop: Stop, until: float) -> bool:
    limits, state = sim.server.limits, sim.server.state
    first, decode = sim.replica.batches, state.running * limits.decode_block
    last, chunk = min(state.next_finish, stop.batches), 0
    if admission_possible(sim):
        if state.prefilled > 0 and sim.traffic.started < stop.started and not limits.preempts:
            chunk = limits.token_budget - decode
            last = min(last, first + (state.prefill_left - 1) // chunk)
            last = min(last, first + (int(limits.kv_safe) - state.kv) // limits.token_budget)
        elif count_waiting(sim.queue.state) + state.interrupted == 0:
            until = min(until, sim.traffic.next_arrival)
        else:
            return False
    if limits.preempts:
        last = min(last, first + (limits.kv_capacity - state.kv) // max(decode, 1))
    if last > first:
        _run_stretch(sim, last, until, chunk)
    return last > first


@inlined
def _run_stretch(sim: Sim, last: int, until: float, chunk: int) -> None:
    limits, state, config, replica = sim.server.limits, sim.server.state, sim.config, sim.replica
    running, first = state.running, replica.batches
    decode = running * limits.decode_block
    charged = min(decode, limits.token_budget)
    clock, kv, batch, overflows = replica.clock, state.kv, first, 0
    for_tokens, time_varies, time = time_for_tokens(config, charged + chunk), is_time_variable(config), 0.0
    while batch < last and clock < until:
        if time_varies or batch == first:
            pairs = pairs_in(chunk, state.prefilled + chunk * (batch - first))
            time = batch_time(sim, for_tokens, running, kv, pairs, batch)
        clock += time
        kv += decode + chunk
        overflows += kv >= limits.kv_capacity
        batch += 1

    replica.clock, state.kv, replica.batches = clock, kv, batch
    replica.batch_kv, replica.kv_peak = kv, max(replica.kv_peak, kv)
    replica.overflows += overflows
    replica.charged_tokens += (charged + chunk) * (batch - first)
    state.prefilled += chunk * (batch - first)
    state.prefill_left -= chunk * (batch - first)
    state.decoding, state.decode_charged, state.prefill_tokens = running, charged, chunk
