"""Env steps: the kernels that take an action, advance the engine and observe."""

import numba

from qba_gym._compile import inlined, kernel
from qba_gym.engine.advance import BATCHES_PER_CALL, OVER, PAUSED, UNFINISHED, advance
from qba_gym.engine.candidates import observe_candidates
from qba_gym.engine.cost import accrue
from qba_gym.engine.observe import observe
from qba_gym.engine.queues import oldest_waiting
from qba_gym.engine.rules import set_rule
from qba_gym.engine.state import (
    NEVER,
    NOBODY,
    SETTING,
    SLOTS,
    Array,
    Record,
    Sim,
    array_type,
    is_over,
    sim_in,
)

# In place of an action: carry on with an UNFINISHED step, or only observe.
CARRY_ON, OBSERVE = -1, -2
INVALID = -1

# The simulations, then the settings that actions stand for, the hold (0 for one batch) and the candidates.
_ENVS = numba.types.Tuple([SLOTS, array_type(SETTING), numba.int64, array_type("i8", 2)])
Envs = tuple[tuple[Array, ...], Array, int, Array]


@kernel(_ENVS, numba.int64, numba.int64, array_type("f4"))
def step_one(envs: Envs, slot: int, action: int, observation: Array) -> tuple[int, float, float]:
    """Returns the status, the reward and the simulated time taken."""
    return _step(envs, slot, action, observation)


@kernel(
    _ENVS,
    array_type("i8", 2),
    array_type("i8"),
    array_type("f4", 2),
    *[array_type("f8")] * 2,
    array_type("i1"),
)
def step_all(
    envs: Envs,
    actions: Array,
    sizes: Array,
    observations: Array,
    rewards: Array,
    elapsed: Array,
    statuses: Array,
) -> int:
    """Step every env that is not over. Returns how many did not simply pause, or INVALID, untouched."""
    for slot in range(len(actions)):
        for part in range(len(sizes)):
            if not 0 <= actions[slot, part] < sizes[part]:
                return INVALID
    unusual = 0
    for slot in range(len(actions)):
        action = 0
        for part in range(len(sizes)):
            action = action * sizes[part] + actions[slot, part]
        statuses[slot], rewards[slot], elapsed[slot] = _step(envs, slot, action, observations[slot])
        unusual += statuses[slot] != PAUSED
    return unusual


@inlined
def _step(envs: Envs, slot: int, action: int, observation: Array) -> tuple[int, float, float]:
    slots, settings, hold, candidates = envs
    sim = sim_in(slots, slot)
    state = sim.state
    picks = candidates.shape[1] > 0
    status, reward, elapsed = OVER if is_over(state) else PAUSED, 0.0, 0.0
    if action != OBSERVE and status != OVER:
        pick = NOBODY
        if action != CARRY_ON:
            _mark_step(state)
            if picks:
                pick = (
                    oldest_waiting(state) if candidates[slot, action] == NOBODY else candidates[slot, action]
                )
            else:
                set_rule(state, settings[action].rule, settings[action].k, settings[action].gamma)
        status = _advance_step(sim, pick, picks, hold)
        if status == UNFINISHED:
            return status, reward, elapsed
        accrue(state)
        reward, elapsed, state.cost = -state.cost, state.clock - state.step_clock, 0.0
    if picks:
        observe_candidates(sim, candidates[slot], observation)
    else:
        observe(sim, observation)
    return status, reward, elapsed


@inlined
def _mark_step(state: Record) -> None:
    state.step_clock, state.step_started, state.step_finished = state.clock, state.started, state.finished


@inlined
def _advance_step(sim: Sim, pick: int, picks: bool, hold: int) -> int:
    state = sim.state
    batches = BATCHES_PER_CALL if picks or hold else 1
    return advance(
        sim, pick, state.batches + batches, NEVER if picks else state.step_started + hold, hold > 0
    )
