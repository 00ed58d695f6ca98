"""The engine's one loop. It delivers events to the server, and stops where its caller asks."""

from typing import NamedTuple

import numpy as np

from qba_gym._compile import Record, inlined, spliced
from qba_gym.engine import lifecycle, server
from qba_gym.engine.state import NO_REQUEST, Sim, is_over
from qba_gym.scheduling import queue
from qba_gym.scheduling.state import LONG, SHORT, count_waiting
from qba_gym.scheduling.status import would_fit

# Why the loop returned. After UNFINISHED, calling again carries on; Python hears Ctrl-C in between.
PAUSED, OVER, UNFINISHED = range(3)
BATCHES_PER_CALL = 1_000_000


class Stop(NamedTuple):
    """Where `advance` returns, if the episode is not over first."""

    batches: int  # UNFINISHED once this many have run in all
    started: int  # PAUSED at a boundary, once this many requests have started in all
    at_choice: bool  # and then only where the rule matters
    for_picks: bool  # PAUSED inside a batch before each new request, for the caller to set `episode.pick`


@spliced
def advance(sim: Sim, stop: Stop) -> int:
    episode = sim.episode
    while True:
        if not episode.forming and server.coast(
            sim, stop.batches, _next_deadline(sim), episode.started < stop.started
        ):
            queue.begin_batch(sim.queue, episode.clock, False)
        else:
            if (episode.forming or _open_batch(sim)) and _fill_batch(sim, stop.for_picks):
                return PAUSED
            server.run_batch(sim)
            episode.forming = False
        deliver_arrivals(sim)
        if is_over(episode):
            return OVER
        if episode.started >= stop.started and (not stop.at_choice or _at_choice(sim)):
            return PAUSED
        if episode.batches >= stop.batches:
            return UNFINISHED


@inlined
def deliver_arrivals(sim: Sim) -> None:
    """Queue everything that has arrived. An idle server first waits for the next request."""
    episode = sim.episode
    if episode.arrived == episode.finished and episode.arrived < episode.length:
        episode.clock = max(episode.clock, episode.next_arrival)
    while episode.next_arrival <= episode.clock:
        if episode.arrived == sim.config.warmup:
            _restart_totals(episode)
        lifecycle.arrive(sim, episode.arrived)
        episode.arrived += 1
        expect_next_arrival(sim)


@inlined
def expect_next_arrival(sim: Sim) -> None:
    episode = sim.episode
    has_more = episode.arrived < episode.length
    episode.next_arrival = sim.requests[episode.arrived].arrival if has_more else np.inf


@inlined
def _next_deadline(sim: Sim) -> float:
    """The time of the next event that even a full server must stop for: the end of the warm-up."""
    return sim.episode.next_arrival if sim.episode.arrived <= sim.config.warmup else np.inf


@spliced
def _open_batch(sim: Sim) -> bool:
    sim.episode.forming = True
    may_admit = server.open_batch(sim)
    queue.begin_batch(sim.queue, sim.episode.clock, may_admit)
    return may_admit


@spliced
def _fill_batch(sim: Sim, for_picks: bool) -> bool:
    """Admit until the budget ends or a request does not fit. Returns whether it stopped for a pick."""
    while server.has_room(sim):
        index = server.next_interrupted(sim)
        if index == NO_REQUEST:
            if count_waiting(sim.queue.state) == 0:
                break
            index, sim.episode.pick = sim.episode.pick, NO_REQUEST
        if index == NO_REQUEST:
            entry = sim.queue.entries[queue.peek(sim.queue)]
            if for_picks:  # the queue then ranks by prompt, so if this does not fit, no pick would
                return would_fit(server.status(sim), entry.prompt, 0)
            index = entry.id
        if not server.admit(sim, index):
            break
    return False


@inlined
def _at_choice(sim: Sim) -> bool:
    waiting = sim.queue.state.waiting
    return waiting[SHORT] > 0 and waiting[LONG] > 0 and server.admission_possible(sim)


@inlined
def _restart_totals(episode: Record) -> None:
    episode.warmup_batches = episode.batches
    episode.charged_tokens = episode.kv_peak = episode.overflows = 0
    episode.promotions = episode.preemptions = 0
