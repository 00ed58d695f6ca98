"""Stretches of steps in which every running request decodes and nothing else happens.

The loop has the arithmetic of `run_batch`, and only counts blocks. They are handed out afterwards, which
gives the same pool, because decoding takes from the head of the free list whoever does it.
"""

import numpy as np

from qba_gym._compile import inlined, rarely_called
from qba_gym.engine import lifecycle, server
from qba_gym.engine.state import Sim, Stop
from qba_gym.engine.timing import batch_time, least_batch_time, time_for_tokens
from qba_gym.engine.vllm_server import pool
from qba_gym.engine.vllm_server.batch import is_known_misfit, kv_used, room
from qba_gym.engine.vllm_server.state import VllmServer
from qba_gym.scheduling import caching, queue
from qba_gym.scheduling.fitting import favours_fit
from qba_gym.scheduling.rules import SHORT
from qba_gym.scheduling.state import NOBODY, count_waiting

_JUST_UNDER = 1 - 1e-12  # so that rounding cannot hide the moment at which a block stops being recent


@server.admission_possible.register(VllmServer)
def admission_possible(sim: Sim) -> bool:
    limits, state = sim.server.limits, sim.server.state
    is_blocked = (
        limits.resumes_first
        and state.preempted > 0
        and is_known_misfit(sim.server, sim.server.active[state.running].request)
    )
    return state.running < limits.running_limit and room(sim.server) > 0 and not is_blocked


@server.skip_batches.register(VllmServer)
def skip_batches(sim: Sim, stop: Stop, until: float) -> bool:
    state, traffic = sim.server.state, sim.traffic
    if state.running == 0 or state.prefill_left > 0:
        return False
    watches_queue = False
    if admission_possible(sim):
        watches_queue, until = count_waiting(sim.queue.state) > 0, min(until, traffic.next_arrival)
        is_choice = caching.has_choice(sim.queue.state)
        may_pause = stop.for_picks or (traffic.started >= stop.started and (is_choice or not stop.at_choice))
        if state.preempted or (watches_queue and may_pause):
            return False
        if watches_queue and caching.looks_up(sim.queue.state):
            until = min(until, _cache_holds_until(sim))
        if watches_queue and (favours_fit(sim.queue.state) or not _head_is_stuck(sim)):
            return False
    steps = min(_steady_steps(sim), stop.batches - sim.replica.batches)
    if steps > 0:
        steps = _run_stretch(sim, steps, until, watches_queue)
    return steps > 0


@server.quiet_until.register(VllmServer)
def quiet_until(sim: Sim) -> float:
    state, context = sim.server.state, 0
    may_admit = state.preempted or (count_waiting(sim.queue.state) and admission_possible(sim))
    if state.running == 0 or state.prefill_left > 0 or may_admit:
        return sim.replica.clock
    # A full cache would preempt, after which batches are shorter.
    steps = min(_steady_steps(sim), state.free_blocks // state.running * sim.server.limits.block_size)
    for position in range(state.running):
        context += sim.server.active[position].computed
    return sim.replica.clock + max(steps - 1, 0) * least_batch_time(sim.config, state.running, context)


@inlined
def _head_is_stuck(sim: Sim) -> bool:
    lifecycle.begin_batch(sim, True)
    head = sim.queue.entries[queue.peek(sim.queue)]
    return caching.must_spare(sim.queue.state, head) or is_known_misfit(sim.server, head.id)


@rarely_called
def _cache_holds_until(sim: Sim) -> float:
    """Decoding only erases, so long requests stay long, and passed over until recent blocks grow old."""
    state = sim.queue.state
    lifecycle.begin_batch(sim, True)
    handle = server.next_waiting(sim)
    may_change = caching.must_spare(state, sim.queue.entries[handle]) or state.setting.cache_weight > 0
    if state.waiting[SHORT] or (handle != NOBODY and may_change):
        return -np.inf
    seconds = caching.protected_seconds(state)
    return (pool.oldest_recent(sim.server) + seconds) * _JUST_UNDER if seconds else np.inf


@inlined
def _steady_steps(sim: Sim) -> int:
    """How many steps pass before a first or a last token comes back."""
    steps = 2**31
    for position in range(sim.server.state.running):
        entry = sim.server.active[position]
        is_steady = entry.known > entry.prompt and entry.in_flight == sim.server.limits.is_async
        steps = min(steps, entry.total - entry.known - 1 if is_steady else 0)
    return steps


@inlined
def _run_stretch(sim: Sim, most: int, until: float, watches_queue: bool) -> int:
    limits, state, active, due = sim.server.limits, sim.server.state, sim.server.active, sim.server.due
    config, replica, running = sim.config, sim.replica, state.running
    for phase in range(len(due)):
        due[phase] = 0
    context = 0
    for position in range(running):
        due[active[position].held * limits.block_size - active[position].computed] += 1
        context += active[position].computed

    free, steps, phase = state.free_blocks, 0, 0
    clock, busy_until = replica.clock, max(replica.clock, replica.busy_until)
    for_tokens = time_for_tokens(config, running)
    while steps < most and clock < until and due[phase] <= free:
        replica.clock = clock
        if watches_queue and not _head_is_stuck(sim):
            break
        free -= due[phase]
        context += running
        time = batch_time(sim, for_tokens, running, context, 0.0, replica.batches + steps)
        clock = busy_until if limits.is_async else busy_until + time
        busy_until += time
        steps, phase = steps + 1, phase + 1 if phase + 1 < len(due) else 0
    if steps == 0:
        return 0

    for position in range(running):
        entry = active[position]
        entry.computed += steps
        entry.known += steps
        if entry.computed > entry.held * limits.block_size:
            pool.grow(sim.server, entry, pool.blocks_for(limits, entry.computed))
        pool.publish(sim, entry, entry.known - 1)
    replica.clock, replica.busy_until = clock, busy_until
    replica.batches += steps
    replica.charged_tokens += running * steps
    replica.batch_kv = kv_used(sim.server)
    replica.kv_peak = max(replica.kv_peak, replica.batch_kv)
    state.decoding, state.ending, state.prefill_tokens = running, 0, 0
    return steps
