"""The events that clients cause: sending requests, and giving up on them."""

import numpy as np

from qba_gym._compile import Record, generic, inlined, rarely_called, spliced
from qba_gym.engine import lifecycle, server
from qba_gym.engine.state import PENDING, PlainClients, RealClients, Sim


@generic("clients")
def deliver_events(sim: Sim) -> None:
    """Bring the queue and the server up to the clock. An idle server first waits for the next request."""


@deliver_events.register(PlainClients)
def _deliver_arrivals(sim: Sim) -> None:
    _wait_if_idle(sim.episode)
    while sim.episode.next_arrival <= sim.episode.clock:
        lifecycle.arrive(sim, _take_next(sim))


@deliver_events.register(RealClients)
def _deliver_all(sim: Sim) -> None:
    episode = sim.episode
    while True:
        _wait_if_idle(episode)
        if episode.next_arrival <= episode.clock:
            _accept_or_reject(sim, _take_next(sim))
        elif episode.next_timeout <= episode.clock:
            _expire_oldest(sim)
        else:
            return


@inlined
def next_interruption(sim: Sim) -> float:
    """When even a full server must stop: at a time-out, or at the arrival that ends the warm-up."""
    episode = sim.episode
    return min(episode.next_timeout, episode.next_arrival if episode.arrived <= sim.config.warmup else np.inf)


@inlined
def _wait_if_idle(episode: Record) -> None:
    if episode.arrived == episode.finished and episode.clock < episode.next_arrival < np.inf:
        episode.clock = max(episode.next_arrival, episode.busy_until)


@inlined
def _take_next(sim: Sim) -> int:
    episode = sim.episode
    if episode.arrived == sim.config.warmup:
        _restart_totals(episode)
    episode.arrived += 1
    lifecycle.expect_next_arrival(sim)
    return episode.arrived - 1


@spliced
def _accept_or_reject(sim: Sim, index: int) -> None:
    episode = sim.episode
    if episode.expiring == index:
        episode.next_timeout = sim.requests[index].arrival + sim.config.timeout
    if sim.requests[index].prompt + sim.requests[index].response > sim.config.longest_request:
        lifecycle.reject(sim, index)
    else:
        lifecycle.arrive(sim, index)


@rarely_called
def _expire_oldest(sim: Sim) -> None:
    """All clients are equally patient, so requests time out in the order of their arrival."""
    episode, index = sim.episode, sim.episode.expiring
    if sim.requests[index].outcome == PENDING:
        if not np.isnan(sim.requests[index].start):
            server.abort(sim, index)
        lifecycle.time_out(sim, index)
    episode.expiring += 1
    has_next = episode.expiring < episode.arrived
    episode.next_timeout = sim.requests[episode.expiring].arrival + sim.config.timeout if has_next else np.inf


@inlined
def _restart_totals(episode: Record) -> None:
    episode.warmup_batches = episode.batches
    episode.charged_tokens = episode.kv_peak = episode.overflows = 0
    episode.promotions = episode.preemptions = 0
