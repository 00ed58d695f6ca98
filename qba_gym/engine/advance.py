"""The engine's one loop. It delivers events to the server, and stops where its caller asks."""

from qba_gym._compile import inlined
from qba_gym.engine import lifecycle, server
from qba_gym.engine.clients import deliver_event, next_interruption
from qba_gym.engine.state import NO_REQUEST, Sim, Stop, is_over
from qba_gym.scheduling import queue
from qba_gym.scheduling.fitting import best_with_fit, favours_fit
from qba_gym.scheduling.queue import is_overdue
from qba_gym.scheduling.state import LONG, SHORT, count_waiting

# Why the loop returned. After UNFINISHED, calling again carries on; Python hears Ctrl-C in between.
PAUSED, OVER, UNFINISHED = range(3)
BATCHES_PER_CALL = 1_000_000


@inlined
def advance(sim: Sim, stop: Stop) -> int:
    traffic, replica = sim.traffic, sim.replica
    while True:
        # An episode begins with its first arrival.
        if traffic.arrived > 0 and not run_batches(sim, stop, next_interruption(sim)):
            return PAUSED
        while deliver_event(sim):
            pass
        if is_over(traffic):
            return OVER
        if traffic.started >= stop.started and (not stop.at_choice or _at_choice(sim)):
            return PAUSED
        if replica.batches >= stop.batches:
            return UNFINISHED


@inlined
def run_batches(sim: Sim, stop: Stop, until: float) -> bool:
    """One, or several in which nothing is decided. Returns False if it stopped inside one, for a pick."""
    replica = sim.replica
    if not replica.forming and server.coast(sim, stop, until):
        lifecycle.begin_batch(sim, False)
        return True
    may_admit, replica.forming = replica.forming or server.open_batch(sim), True
    if may_admit and _fill_batch(sim, stop.for_picks):
        return False
    server.run_batch(sim)
    replica.forming = False
    return True


@inlined
def _fill_batch(sim: Sim, for_picks: bool) -> bool:
    """Admit until the budget ends or a request does not fit. Returns whether it stopped for a pick."""
    while server.has_room(sim):
        index = server.next_interrupted(sim)
        if index == NO_REQUEST:
            if count_waiting(sim.queue.state) == 0:
                break
            index, sim.replica.pick = sim.replica.pick, NO_REQUEST
        if index == NO_REQUEST:
            handle = queue.peek(sim.queue)
            if favours_fit(sim.queue.state):
                handle = best_with_fit(sim.queue, server.status(sim), handle)
            entry = sim.queue.entries[handle]
            if for_picks and not is_overdue(sim.queue.state, entry):
                return server.might_admit(sim, entry.prompt)  # the queue then ranks by prompt
            index = entry.id
        if not server.admit(sim, index):
            break
    return False


@inlined
def _at_choice(sim: Sim) -> bool:
    waiting = sim.queue.state.waiting
    return waiting[SHORT] > 0 and waiting[LONG] > 0 and server.admission_possible(sim)
