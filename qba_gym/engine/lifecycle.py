"""A request's life, on any server. Each event updates the truth and the cost, and tells the queue."""

import numpy as np

from qba_gym._compile import Record, inlined, spliced
from qba_gym.engine.cost import begin_delay, charge_so_far, end_delay, meets_slo, meets_ttft
from qba_gym.engine.state import LATENCY, SLO, TTFT, WAIT, Sim, work_of
from qba_gym.scheduling import queue


@spliced
def arrive(sim: Sim, index: int) -> None:
    request = sim.requests[index]
    predicted = request.response if sim.config.reveals_lengths else request.predicted_tokens
    is_long = request.predicted_class != 0
    request.handle = queue.arrive(sim.queue, index, request.arrival, request.prompt, is_long, predicted)
    if sim.config.is_observed:
        _count_work(sim.episode, request, 1)
        if sim.config.measure != SLO:
            waited = sim.episode.clock - request.arrival
            begin_delay(sim.config, sim.episode, request.true_class, waited)
            charge_so_far(sim.config, sim.episode, request.true_class, waited)


@spliced
def start(sim: Sim, index: int) -> None:
    episode, request = sim.episode, sim.requests[index]
    request.promoted = queue.start(sim.queue, request.handle)
    episode.promotions += request.promoted
    request.start = episode.clock
    request.delay = episode.clock - request.arrival
    if _accrues(sim, WAIT):
        end_delay(sim.config, episode, request.true_class, request.delay)
    if sim.config.is_observed:
        _count_work(episode, request, -1)
    sim.order[episode.started].started = index
    episode.started += 1


@inlined
def prompt_done(sim: Sim, index: int) -> None:
    queue.prompt_done(sim.queue, sim.requests[index].handle)


@inlined
def first_token(sim: Sim, index: int) -> None:
    request = sim.requests[index]
    if np.isnan(request.first_token):  # a resumed request has had it
        request.first_token = sim.episode.clock
        if _accrues(sim, TTFT):
            end_delay(sim.config, sim.episode, request.true_class, request.first_token - request.arrival)
        elif _accrues(sim, SLO):  # a miss is charged as soon as it shows
            sim.episode.cost += not meets_ttft(sim.config, request)


@inlined
def evict(sim: Sim, index: int) -> None:
    request = sim.requests[index]
    queue.evict(sim.queue, request.handle)
    sim.episode.preemptions += 1
    if _accrues(sim, WAIT):
        begin_delay(sim.config, sim.episode, request.true_class, request.delay)


@inlined
def resume(sim: Sim, index: int, evicted_at: float) -> None:
    request = sim.requests[index]
    request.delay += sim.episode.clock - evicted_at
    if sim.episode.resumptions < len(sim.evictions):
        eviction = sim.evictions[sim.episode.resumptions]
        eviction.request, eviction.evicted_at, eviction.resumed_at = index, evicted_at, sim.episode.clock
    sim.episode.resumptions += 1
    if _accrues(sim, WAIT):
        end_delay(sim.config, sim.episode, request.true_class, request.delay)


@inlined
def finish(sim: Sim, index: int) -> None:
    episode, request = sim.episode, sim.requests[index]
    queue.remove(sim.queue, request.handle)
    request.finish = episode.clock
    if _accrues(sim, LATENCY):
        end_delay(sim.config, episode, request.true_class, request.finish - request.arrival)
    elif _accrues(sim, SLO):
        episode.cost += meets_ttft(sim.config, request) and not meets_slo(sim.config, request)
    sim.order[episode.finished].finished = index
    episode.finished += 1


@inlined
def _accrues(sim: Sim, measure: int) -> bool:
    return sim.config.is_observed and sim.config.measure == measure


@inlined
def _count_work(episode: Record, request: Record, change: int) -> None:
    episode.waiting_work[request.predicted_class] += change * work_of(request.prompt, request.response)
