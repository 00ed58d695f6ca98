"""What an env's step added to the quantity behind a metric, so that a trainer can charge for it."""

import numba
import numpy as np

from qba_gym._compile import Array, Record, array_type, inlined, kernel
from qba_gym.engine.clients import FINISHED
from qba_gym.engine.cost import compiled_tpot, meets_slo
from qba_gym.engine.state import Sim, sim_in
from qba_gym.scheduling import tiers
from qba_gym.scheduling.rules import LONG, SHORT
from qba_gym.scheduling.state import NOBODY

WAIT, UNCACHED, LATENCY, TPOT, MISSED, DROPPED = range(6)  # the first two are known at a request's start
ANY = 2**40  # as a class or a priority


@kernel(*[numba.int64] * 4, array_type("f8", 2))
def blame(sims: Sim, quantity: int, power: int, true_class: int, priority: int, sums: Array) -> None:
    """Two sums of the quantity to this power for each env: what its last step settled, and what is pending.

    Waits are pending while they grow, so that holding a request back is charged, and not starting it.
    """
    for env in range(len(sums)):
        sim, settled, pending = sim_in(sims, env), 0.0, 0.0
        traffic, at_start = sim.traffic, quantity <= UNCACHED
        first = traffic.step_started if at_start else traffic.step_finished
        for rank in range(first, traffic.started if at_start else traffic.finished):
            request = sim.requests[sim.order[rank].started if at_start else sim.order[rank].finished]
            settled += _is_among(request, true_class, priority) * _value(sim, request, quantity) ** power
        for place in range(len(sim.queue.matches) * (quantity == WAIT)):
            for kind in (SHORT, LONG):
                handle = tiers.oldest_in(sim.queue, place, kind)
                while handle != NOBODY:
                    request = sim.requests[sim.queue.entries[handle].id]
                    wait = sim.replica.clock - request.arrival
                    pending += _is_among(request, true_class, priority) * wait**power
                    handle = sim.queue.entries[handle].younger
        sums[env, 0], sums[env, 1] = settled, pending


@inlined
def _is_among(request: Record, true_class: int, priority: int) -> bool:
    return (true_class == ANY or request.true_class == true_class) and (
        priority == ANY or request.priority == priority
    )


@inlined
def _value(sim: Sim, request: Record, quantity: int) -> float:
    if quantity == WAIT:
        return request.start - request.arrival
    if quantity == UNCACHED:
        return float(request.prompt - request.cached_tokens)
    if quantity == MISSED:
        return 0.0 if meets_slo(sim.config, request) else 1.0
    if quantity == DROPPED:
        return 0.0 if request.outcome == FINISHED else 1.0
    tpot = compiled_tpot(request.first_token, request.finish, request.response)
    seconds = request.finish - request.arrival if quantity == LATENCY else tpot
    return 0.0 if np.isnan(seconds) else seconds
