"""The kernels behind `Simulator`."""

import numba

from qba_gym._compile import Array, array_type, kernel
from qba_gym.engine import loading, server
from qba_gym.engine.advance import BATCHES_PER_CALL, advance
from qba_gym.engine.state import NEVER, Sim, Stop, sim_in
from qba_gym.scheduling import paper_rules, waiting
from qba_gym.scheduling.status import Status


@kernel(numba.int64, numba.uint64)
def begin(sims: Sim, row: int, seed: int) -> None:
    sim = sim_in(sims, row)
    loading.open_simulation(sim, seed, sim.clients.state.length, sim.config.warmup)


@kernel(numba.int64, numba.boolean, numba.int64)
def run(sims: Sim, row: int, for_picks: bool, pick: int) -> int:
    sim = sim_in(sims, row)
    sim.replica.pick = pick
    return advance(sim, Stop(sim.replica.batches + BATCHES_PER_CALL, NEVER, False, for_picks))


@kernel(numba.int64)
def status(sims: Sim, row: int) -> Status:
    return server.status(sim_in(sims, row))


@kernel(numba.int64, array_type("i8"))
def list_waiting(sims: Sim, row: int, indices: Array) -> None:
    waiting.list_waiting(sim_in(sims, row).queue, indices)


@kernel(numba.int64, array_type("i8"))
def list_unfinished(sims: Sim, row: int, indices: Array) -> None:
    sim = sim_in(sims, row)
    for position in range(len(indices)):
        indices[position] = server.started_request(sim, position)[0]


@kernel(numba.int64, array_type("i8"), array_type("i8"))
def list_cached(sims: Sim, row: int, indices: Array, tokens: Array) -> None:
    for position, index in enumerate(indices):
        tokens[position] = server.find_cached(sim_in(sims, row), index)[0]


@kernel(numba.int64, numba.int64, numba.int64, numba.float64)
def advised_class(sims: Sim, row: int, rule: int, k: int, gamma: float) -> int:
    return paper_rules.advised_class(sim_in(sims, row).queue, rule, k, gamma)
