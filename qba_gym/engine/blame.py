"""What an env's step added to the cost, or to the quantity behind a metric, for a trainer's rewards."""

import numba
import numpy as np

from qba_gym._compile import Array, Record, array_type, inlined, kernel
from qba_gym.engine.clients import FINISHED, PENDING
from qba_gym.engine.cost import compiled_tpot, cost_in_fork, cost_of, meets_slo
from qba_gym.engine.simulator import Simulator
from qba_gym.engine.state import SLO, Sim, sim_in
from qba_gym.scheduling import tiers
from qba_gym.scheduling.rules import LONG, SHORT
from qba_gym.scheduling.state import NOBODY

# The first three are known at a request's start, and the first two grow until then.
WAIT, COST_OF_WAITING, UNCACHED, LATENCY, TPOT, MISSED, DROPPED, REST_OF_COST = range(8)
PARTS_OF_COST = COST_OF_WAITING, REST_OF_COST
ANY = 2**40  # as a class or a priority


@kernel(*[numba.int64] * 4, array_type("f8", 2))
def _blame(sims: Sim, quantity: int, power: int, true_class: int, priority: int, sums: Array) -> None:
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
        for place in range(len(sim.queue.matches) * (quantity <= COST_OF_WAITING)):
            for kind in (SHORT, LONG):
                handle = tiers.oldest_in(sim.queue, place, kind)
                while handle != NOBODY:
                    request = sim.requests[sim.queue.entries[handle].id]
                    pending += (
                        _is_among(request, true_class, priority) * _value(sim, request, quantity) ** power
                    )
                    handle = sim.queue.entries[handle].younger
        sums[env, 0], sums[env, 1] = settled, pending


@kernel(numba.int64, array_type("f8"))
def list_values(sims: Sim, quantity: int, values: Array) -> None:
    """For each request of the first simulation, which is over."""
    sim = sim_in(sims, 0)
    for index in range(len(values)):
        values[index] = _value(sim, sim.requests[index], quantity)


@inlined
def _is_among(request: Record, true_class: int, priority: int) -> bool:
    return (true_class == ANY or request.true_class == true_class) and (
        priority == ANY or request.priority == priority
    )


@inlined
def _value(sim: Sim, request: Record, quantity: int) -> float:
    wait = (sim.replica.clock if np.isnan(request.start) else request.start) - request.arrival
    if quantity == WAIT:
        return wait
    if quantity in (COST_OF_WAITING, REST_OF_COST):
        is_counted = sim.config.measure != SLO and (request.outcome == PENDING or request.start >= 0)
        waiting = cost_of(sim.config, request, wait) if is_counted else 0.0
        return waiting if quantity == COST_OF_WAITING else cost_in_fork(sim.config, request) - waiting
    if quantity == UNCACHED:
        return float(request.prompt - request.cached_tokens)
    if quantity == MISSED:
        return 0.0 if meets_slo(sim.config, request) else 1.0
    if quantity == DROPPED:
        return 0.0 if request.outcome == FINISHED else 1.0
    tpot = compiled_tpot(request.first_token, request.finish, request.response)
    seconds = request.finish - request.arrival if quantity == LATENCY else tpot
    return 0.0 if np.isnan(seconds) else seconds


class Charges:
    """Call it after every step of the simulations, for what that step added in each."""

    def __init__(
        self, simulator: Simulator, quantity: int, power: int = 1, true_class: int = ANY, priority: int = ANY
    ) -> None:
        self._simulator, self._terms = simulator, (quantity, power, true_class, priority)
        self._pending = np.zeros(simulator.count)

    def __call__(self) -> np.ndarray:
        self._simulator.call(_blame, *self._terms, sums := np.empty((self._simulator.count, 2)))
        added, self._pending = sums.sum(1) - self._pending, sums[:, 1]
        return added
