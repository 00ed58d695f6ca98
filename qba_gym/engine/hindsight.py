"""Facts that only a critic may see: true work and classes, and a fixed rule's run on the same arrivals."""

import numba

from qba_gym._compile import inlined, kernel
from qba_gym.engine.advance import BATCHES_PER_CALL, OVER, PAUSED, advance
from qba_gym.engine.cost import accrue
from qba_gym.engine.running import tokens_left
from qba_gym.engine.state import LONG, NOBODY, SHORT, SLOTS, Array, Sim, array_type, sim_in, work_of

# The columns of a recording: these, then the facts.
CLOCK, COST, NEAR_COST, FAR_COST = range(4)
FIRST_FACT = 4
WORK_FACTS = slice(4, 8)
FACTS = 8
STARTS_PER_ROW = 3


def rows_needed(requests: int) -> int:
    return requests // STARTS_PER_ROW + 2


@kernel(SLOTS, array_type("f8", 2), numba.int64)
def record(slots: tuple[Array, ...], recording: Array, rows: int) -> tuple[bool, int]:
    """Run for a while, adding a row every few starts. Returns whether it is over, and the row count."""
    sim = sim_in(slots, 0)
    state = sim.state
    status, batch_limit = PAUSED, state.batches + BATCHES_PER_CALL
    while status != OVER and state.batches < batch_limit:
        if rows > 0:
            status = advance(sim, NOBODY, batch_limit, rows * STARTS_PER_ROW, False)
        if status in (PAUSED, OVER):
            accrue(state)
            recording[rows, CLOCK], recording[rows, COST] = state.clock, state.cost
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


@kernel(
    SLOTS, array_type("f8", 3), array_type("i8"), array_type("i8"), array_type("f8", 2), array_type("f8", 2)
)
def compare_now(
    slots: tuple[Array, ...], recordings: Array, rows: Array, cursors: Array, facts: Array, recorded: Array
) -> None:
    """Each slot's facts, and its recording interpolated at the same clock."""
    for slot in range(len(rows)):
        sim, recording = sim_in(slots, slot), recordings[slot]
        for column, fact in enumerate(_facts(sim)):
            facts[slot, column] = fact
        now = sim.state.clock
        while cursors[slot] + 2 < rows[slot] and recording[cursors[slot] + 1, CLOCK] <= now:
            cursors[slot] += 1
        before, after = recording[cursors[slot]], recording[cursors[slot] + 1]
        share = 1.0 if now >= after[CLOCK] else (now - before[CLOCK]) / (after[CLOCK] - before[CLOCK])
        for column in range(len(before)):
            recorded[slot, column] = before[column] + share * (after[column] - before[column])


@inlined
def _facts(sim: Sim) -> tuple[float, ...]:
    state = sim.state
    running_work = 0.0
    for position in range(state.started - state.finished):
        entry = sim.active[position]
        request = sim.requests[entry.request]
        left = tokens_left(state, entry) if position < state.running else request.response - entry.generated
        running_work += work_of(request.prompt + request.response - left, left)
    short_work, long_work = max(state.waiting_work[SHORT], 0.0), max(state.waiting_work[LONG], 0.0)
    return (
        float(state.stalled[SHORT]),
        float(state.stalled[LONG]),
        state.stalled_sums[state.tail_power - 2, SHORT],  # with the count, this gives the cost per second
        state.stalled_sums[state.tail_power - 2, LONG],
        short_work,
        long_work,
        running_work,
        short_work + long_work + running_work,
    )
