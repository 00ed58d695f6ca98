"""Facts that only a critic may see: true work and classes, and a fixed rule's run on the same arrivals."""

import numba

from qba_gym._compile import Array, array_type, inlined, kernel
from qba_gym.engine import clients, server
from qba_gym.engine.advance import BATCHES_PER_CALL, OVER, PAUSED, advance
from qba_gym.engine.cost import accrue
from qba_gym.engine.state import Sim, Stop, sim_in, work_of
from qba_gym.scheduling.rules import LONG, SHORT

# The columns of a recording: these, then the facts.
CLOCK, COST, NEAR_COST, FAR_COST = range(4)
FIRST_FACT = 4
WORK_FACTS = slice(4, 8)
FACTS = 8
STARTS_PER_ROW = 3
HORIZONS = (15.0, 60.0, 200.0, 1000.0)  # in seconds


def rows_needed(requests: int) -> int:
    return requests // STARTS_PER_ROW + 2


@kernel(array_type("f8", 2), numba.int64)
def record(sims: Sim, recording: Array, rows: int) -> tuple[bool, int]:
    """Run for a while, adding a row every few starts. Returns whether it is over, and the row count."""
    sim = sim_in(sims, 0)
    traffic, replica = sim.traffic, sim.replica
    status, batch_limit = PAUSED, replica.batches + BATCHES_PER_CALL
    while status != OVER and replica.batches < batch_limit:
        status = advance(sim, Stop(batch_limit, rows * STARTS_PER_ROW, False, False))
        if status in (PAUSED, OVER):
            accrue(sim)
            recording[rows, CLOCK], recording[rows, COST] = replica.clock, traffic.cost
            for column, fact in enumerate(_facts(sim)):
                recording[rows, FIRST_FACT + column] = fact
            rows += 1
    return status == OVER, rows


@kernel(array_type("f8", 2), numba.int64, numba.float64)
def look_ahead(recording: Array, column: int, horizon: float) -> None:
    """Fill a column with the mean cost per request over about the next `horizon` requests."""
    weight = min(STARTS_PER_ROW / horizon, 1.0)
    recording[-1, column] = 0.0
    for row in range(len(recording) - 2, -1, -1):
        cost = (recording[row + 1, COST] - recording[row, COST]) / STARTS_PER_ROW
        recording[row, column] = weight * cost + (1 - weight) * recording[row + 1, column]


@kernel(array_type("f8", 3), array_type("i8"), array_type("i8"), array_type("f8", 2), array_type("f8", 2))
def compare_now(
    sims: Sim, recordings: Array, rows: Array, cursors: Array, facts: Array, recorded: Array
) -> None:
    """Each simulation's facts, and its recording interpolated at the same clock."""
    for env in range(len(rows)):
        sim, recording = sim_in(sims, env), recordings[env]
        for column, fact in enumerate(_facts(sim)):
            facts[env, column] = fact
        now = sim.replica.clock
        while cursors[env] + 2 < rows[env] and recording[cursors[env] + 1, CLOCK] <= now:
            cursors[env] += 1
        before, after = recording[cursors[env]], recording[cursors[env] + 1]
        share = 1.0 if now >= after[CLOCK] else (now - before[CLOCK]) / (after[CLOCK] - before[CLOCK])
        for column in range(len(before)):
            recorded[env, column] = before[column] + share * (after[column] - before[column])


@kernel(array_type("f8", 3))
def foresee(sims: Sim, facts: Array) -> None:
    """For each simulation and horizon, the turns that are due by then: their prompts, and what is not cached.

    A promotion harms sessions that are thinking, which no queue shows until they return.
    """
    for env in range(len(facts)):
        sim = sim_in(sims, env)
        index, capacity = sim.traffic.arrived, server.status(sim).kv_capacity
        for place in range(sim.clients.state.due * (index < sim.traffic.length)):
            due, request = (
                sim.clients.heap[place],
                sim.requests[index],
            )  # which is free until the next arrival
            clients.name_prompt(sim.clients, due.turn, request)
            uncached = request.prompt - server.find_cached(sim, index)[0]
            for column, horizon in enumerate(HORIZONS):
                if due.time - sim.replica.clock < horizon:
                    facts[env, column, 0] += request.prompt / capacity
                    facts[env, column, 1] += uncached / capacity


@inlined
def _facts(sim: Sim) -> tuple[float, ...]:
    traffic, running_work, highest = sim.traffic, 0.0, sim.config.tail_power - 2
    for position in range(sim.replica.unfinished):
        index, left = server.started_request(sim, position)
        request = sim.requests[index]
        running_work += work_of(request.prompt + request.response - left, left)
    short_work, long_work = max(traffic.waiting_work[SHORT], 0.0), max(traffic.waiting_work[LONG], 0.0)
    return (
        float(traffic.delayed[SHORT]),
        float(traffic.delayed[LONG]),
        traffic.delay_sums[highest, SHORT],  # with the count, this gives the cost per second
        traffic.delay_sums[highest, LONG],
        short_work,
        long_work,
        running_work,
        short_work + long_work + running_work,
    )
