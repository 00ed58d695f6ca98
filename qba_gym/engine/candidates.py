"""The few waiting requests that are worth choosing between, and how an agent sees them.

Each predicted class offers a staircase: its oldest request, then the next oldest with a strictly
shorter prompt, and so on. Any other request is both younger and no shorter than one of these.
"""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine import observe as queue_observation
from qba_gym.engine.batch import fits, prefill_budget
from qba_gym.engine.observe import observe
from qba_gym.engine.ranking import next_smaller, smallest_in_class
from qba_gym.engine.state import LONG, NOBODY, SHORT, Array, Sim

PER_CLASS = 8
COUNT = 2 * PER_CLASS
CONTEXT = (*queue_observation.SCALES, "prefill_budget", "kv_room", "long_is_oldest")
FEATURES = ("present", "predicted_long", "wait", "prompt", "predicted_tokens", "fits")
NAMES = (*CONTEXT, *(f"slot{slot}_{feature}" for slot in range(COUNT) for feature in FEATURES))

_QUEUE_SIZE, _CONTEXT_SIZE, _FEATURE_COUNT = queue_observation.SIZE, len(CONTEXT), len(FEATURES)
# On log scales, rules such as wait / prompt are linear.
_WAIT_UNIT, LOG_MAX_WAIT, LOG_MAX_TOKENS = 0.01, np.log1p(1e5), np.log1p(2.0**20)


@inlined
def observe_candidates(sim: Sim, candidates: Array, out: Array) -> None:
    """Fill `candidates` with request indices (NOBODY in empty slots), and `out` with the observation."""
    state = sim.state
    observe(sim, out)
    out[_QUEUE_SIZE] = prefill_budget(state) / state.token_budget
    out[_QUEUE_SIZE + 1] = max(state.kv_safe - state.kv_committed, 0.0) / state.kv_safe
    out[_QUEUE_SIZE + 2] = state.head[LONG] < state.head[SHORT]
    for queue in (SHORT, LONG):
        _climb(sim, queue, candidates[queue * PER_CLASS :])
    for slot in range(COUNT):
        first = _CONTEXT_SIZE + slot * _FEATURE_COUNT
        for column, value in enumerate(_features(sim, candidates[slot])):
            out[first + column] = value


@inlined
def _climb(sim: Sim, queue: int, stairs: Array) -> None:
    for step in range(PER_CLASS):
        stairs[step] = NOBODY
    if sim.state.waiting[queue] == 0:
        return
    stairs[0] = sim.state.head[queue]
    smallest = sim.requests[smallest_in_class(sim, queue)].size
    # A staircase that does not fit is taken again in strides, evenly spaced in log length, to its end.
    for thinned in (False, True):
        for step in range(1, PER_CLASS):
            previous = stairs[step - 1]
            stairs[step] = NOBODY
            if previous != NOBODY and sim.requests[previous].size > smallest:
                bound = sim.requests[previous].size
                if thinned:
                    bound = min(bound, bound * (smallest / bound) ** (1 / (PER_CLASS - step)) + 0.5)
                stairs[step] = next_smaller(sim, previous, bound)
        last = stairs[PER_CLASS - 1]
        if last == NOBODY or sim.requests[last].size == smallest:
            return


@inlined
def _features(sim: Sim, index: int) -> tuple[float, ...]:
    """The values of FEATURES, in its order."""
    if index == NOBODY:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    state, request = sim.state, sim.requests[index]
    return (
        1.0,
        float(request.predicted_class),
        min(np.log1p((state.clock - request.arrival) / _WAIT_UNIT) / LOG_MAX_WAIT, 1.0),
        _log_tokens(request.prompt),
        0.0 if np.isnan(request.predicted_tokens) else _log_tokens(request.predicted_tokens),
        # A whole block of first tokens is assumed: the true number would reveal a short response.
        1.0 if fits(state, request.prompt, state.decode_block, True) else 0.0,
    )


@inlined
def _log_tokens(tokens: float) -> float:
    return min(np.log(1.0 + tokens) / LOG_MAX_TOKENS, 1.0)
