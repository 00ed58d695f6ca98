"""Env steps: the kernels that take an action, advance the engine and observe."""

from typing import Any, NamedTuple

import numba
import numpy as np

from qba_gym._compile import Array, array_type, by_value, generic, inlined, kernel, repoint
from qba_gym.engine import server
from qba_gym.engine.advance import BATCHES_PER_CALL, OVER, PAUSED, UNFINISHED, advance
from qba_gym.engine.clients import PENDING
from qba_gym.engine.cost import accrue
from qba_gym.engine.state import NEVER, NO_REQUEST, Sim, Stop, is_over, sim_in, sim_row
from qba_gym.scheduling import candidates, observing
from qba_gym.scheduling.caching import goes_by_cache
from qba_gym.scheduling.queue import switch_paper_rule
from qba_gym.scheduling.rules import LONG, SETTING
from qba_gym.scheduling.state import NOBODY

# What a call does: take the action, carry on with an UNFINISHED step, only observe, or run to where the first
# step begins, which is charged for any cost until then.
ACT, CARRY_ON, LOOK, RUN_IN = range(4)


class Settings(NamedTuple):
    """Actions that set the rule."""

    by_action: Array
    hold: int  # the starts for which an action holds, or 0 for one batch


class Picks(NamedTuple):
    """Actions that pick a request."""

    candidates: Array  # handles, by env and slot
    are_wide: bool
    hold: bool  # whether a pick that does not fit stands until another request arrives


class Envs(NamedTuple):
    """The kernels take it `Pinned`."""

    sims: Sim
    actions: Settings | Picks


@kernel(numba.int64, numba.int64, numba.int64, array_type("f4"))
def step_one(
    pinned: Any, row: int, command: int, action: int, observation: Array
) -> tuple[int, float, float]:
    """Returns the status, the reward and the simulated time taken."""
    envs = by_value(pinned)
    sim = sim_in(envs.sims, row)
    if command == ACT:
        _begin_step(envs.actions, sim, row, action)
    result = (PAUSED, 0.0, 0.0) if command == LOOK else _run_step(envs.actions, sim, command != RUN_IN)
    _observe(envs.actions, sim, row, observation)
    return result


@kernel(array_type("i8", 2), array_type("i8"), array_type("f4", 2), *[array_type("f8")] * 2, array_type("i1"))
def step_all(
    pinned: Any,
    actions: Array,
    choices: Array,
    observations: Array,
    rewards: Array,
    elapsed: Array,
    statuses: Array,
) -> tuple[bool, int]:
    """Returns whether the actions are valid (if not, no env moves), and how many envs did not just pause."""
    for row in range(len(actions)):
        for part in range(len(choices)):
            if not 0 <= actions[row, part] < choices[part]:
                return False, 0
    envs = by_value(pinned)
    unusual, sim = 0, sim_in(envs.sims, 0)
    for row in range(len(actions)):
        repoint(sim, sim_row(envs.sims, row))
        action = 0
        for part in range(len(choices)):
            action = action * choices[part] + actions[row, part]
        _begin_step(envs.actions, sim, row, action)
        statuses[row], rewards[row], elapsed[row] = _run_step(envs.actions, sim, True)
        _observe(envs.actions, sim, row, observations[row])
        unusual += statuses[row] != PAUSED
    return True, unusual


@kernel(numba.int64, array_type("f4", 2), numba.int64)
def observe_scale_free(pinned: Any, first_row: int, observations: Array, kind: int) -> None:
    """A kernel of its own, so that the engine is not compiled again for each observation."""
    envs = by_value(pinned)
    for offset in range(len(observations)):
        row = first_row + offset
        _observe_scale_free(envs.actions, sim_in(envs.sims, row), row, kind, observations[offset])


@kernel(numba.int64, array_type(SETTING))
def best_slot(pinned: Any, row: int, settings: Array) -> int:
    """The candidate that a ranked rule likes best. The second setting is scratch."""
    envs = by_value(pinned)
    sim = sim_in(envs.sims, row)
    return candidates.best_slot(sim.queue, server.status(sim), envs.actions.candidates[row], settings)


@inlined
def _begin_step(actions: Any, sim: Sim, row: int, action: int) -> None:
    traffic, replica = sim.traffic, sim.replica
    if not is_over(traffic):
        traffic.step_clock = replica.clock
        traffic.step_started, traffic.step_finished = traffic.started, traffic.finished
        _take_action(actions, sim, row, action)


@inlined
def _run_step(actions: Any, sim: Sim, pays: bool) -> tuple[int, float, float]:
    traffic, status, reward, elapsed = sim.traffic, OVER, 0.0, 0.0
    if not is_over(traffic):
        pick, arrived = _standing_pick(actions, sim), sim.queue.state.arrived
        while True:
            status = advance(sim, _end_of_step(actions, sim))
            if not (status == PAUSED and _still_stands(sim, pick, arrived)):
                break
            sim.replica.pick = pick
        if status != UNFINISHED:
            accrue(sim)
        elapsed = sim.replica.clock - traffic.step_clock if status != UNFINISHED and pays else 0.0
    if status != UNFINISHED and pays:  # even for an episode that was over before its first step
        reward, traffic.cost = -traffic.cost, 0.0
    return status, reward, elapsed


@inlined
def _still_stands(sim: Sim, pick: int, arrived: int) -> bool:
    if pick == NO_REQUEST or sim.queue.state.arrived > arrived:
        return False
    return np.isnan(sim.requests[pick].start) and sim.requests[pick].outcome == PENDING


@generic()
def _take_action(actions: Any, sim: Sim, row: int, action: int) -> None:
    """Put the action into effect, without advancing."""


@generic()
def _end_of_step(actions: Any, sim: Sim) -> Stop:
    """Where the step that is under way stops."""


@generic()
def _standing_pick(actions: Any, sim: Sim) -> int:
    """The request that this step goes on trying to admit, or NO_REQUEST."""


@generic()
def _observe(actions: Any, sim: Sim, row: int, out: Array) -> None:
    """Get ready for the next action, and write the bounded observation unless `out` is empty."""


@generic()
def _observe_scale_free(actions: Any, sim: Sim, row: int, kind: int, out: Array) -> None:
    """Write the scale-free observation, after `_observe`."""


@_take_action.register(Settings)
def _set_rule(actions: Settings, sim: Sim, row: int, action: int) -> None:
    switch_paper_rule(sim.queue.state, actions.by_action[action])


@_end_of_step.register(Settings)
def _end_of_hold(actions: Settings, sim: Sim) -> Stop:
    holds = actions.hold > 0 and sim.traffic.arrived > 0
    batches = BATCHES_PER_CALL if holds else 1
    return Stop(sim.replica.batches + batches, sim.traffic.step_started + actions.hold * holds, holds, False)


@_standing_pick.register(Settings)
def _no_pick(actions: Settings, sim: Sim) -> int:
    return NO_REQUEST


@_observe.register(Settings)
def _observe_queue(actions: Settings, sim: Sim, row: int, out: Array) -> None:
    if len(out):
        observing.observe_bounded(sim.queue, server.status(sim), sim.replica.clock, out)


@_observe_scale_free.register(Settings)
def _observe_queue_scale_free(actions: Settings, sim: Sim, row: int, kind: int, out: Array) -> None:
    state = sim.queue.state
    if kind == observing.CACHE and state.waiting[LONG] and goes_by_cache(state):
        head = sim.queue.entries[state.oldest[LONG]]
        head.cached_tokens = server.find_cached(sim, head.id)[0]
        for place, tokens in enumerate((1, int(head.prompt - head.cached_tokens))):
            state.ages_overwritten[place] = server.age_overwritten(sim, tokens)
    observing.observe_queue(sim.queue, server.status(sim), sim.replica.clock, kind, out)


@_take_action.register(Picks)
def _pick(actions: Picks, sim: Sim, row: int, action: int) -> None:
    sim.replica.pick = sim.queue.entries[candidates.chosen(sim.queue, actions.candidates[row], action)].id


@_end_of_step.register(Picks)
def _next_pick(actions: Picks, sim: Sim) -> Stop:
    return Stop(sim.replica.batches + BATCHES_PER_CALL, NEVER, False, True)


@_standing_pick.register(Picks)
def _pick_if_held(actions: Picks, sim: Sim) -> int:
    pick = sim.replica.pick
    stands = actions.hold and pick != NO_REQUEST and candidates.may_stand(sim.queue, server.status(sim))
    return pick if stands else NO_REQUEST


@_observe.register(Picks)
def _observe_candidates(actions: Picks, sim: Sim, row: int, out: Array) -> None:
    offered = actions.candidates[row]
    candidates.offer(sim.queue, offered)
    if len(out):
        observing.observe_bounded_candidates(sim.queue, server.status(sim), sim.replica.clock, offered, out)


@_observe_scale_free.register(Picks)
def _observe_candidates_scale_free(actions: Picks, sim: Sim, row: int, kind: int, out: Array) -> None:
    offered = actions.candidates[row]
    if actions.are_wide:
        candidates.widen(sim.queue, sim.replica.clock, offered)
    for handle in offered:
        if handle != NOBODY and len(sim.prefixes):
            entry = sim.queue.entries[handle]
            entry.cached_tokens = server.find_cached(sim, entry.id)[0]
    status = server.status(sim)
    if kind == observing.FORECAST:
        for column in range(len(out)):
            out[column] = 0.0
        for position in range(sim.replica.unfinished - status.preempted):
            index, left = server.started_request(sim, position)
            observing.note_running(
                sim.queue, sim.requests[index].handle, sim.requests[index].response - left, out
            )
    observing.observe_candidates(sim.queue, status, sim.replica.clock, kind, offered, out)
