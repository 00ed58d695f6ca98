"""What one step saved against a reference rule, judged by forks that the rule plays out.

Before and after the step, a fork with the same last arrival runs under the rule until every request is
done. The difference of their costs is what the action changed, without the luck of later arrivals.
"""

from typing import NamedTuple

import numba
import numpy as np

from qba_gym._compile import Array, Record, inlined, kernel, rarely_called, record
from qba_gym.engine.advance import advance
from qba_gym.engine.cost import cost_in_fork
from qba_gym.engine.fork import fork
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.state import NEVER, NO_REQUEST, Sim, Stop, is_over, sim_in
from qba_gym.scheduling import queue
from qba_gym.scheduling.fitting import favours_fit
from qba_gym.scheduling.rules import AGING_RULES, QBA

# A fork lets at least this many more requests arrive. Its last one moves on in strides, so that one step's
# fork afterwards can serve as the next step's fork before.
_HORIZON, _STRIDE = 40, 40
_LONGEST_STEP = 800  # arrivals. A step outruns its horizon if no choice comes for long, as in a calm spell
_ROUNDING = 1e-11  # equal costs that were added up in another order differ by less than this share


class Scale(NamedTuple):
    """A saving is divided by √(the reference's cost + `floor`), so that overloads do not drown the rest."""

    floor: float
    factor: float  # for a spread of about 1/3 or less, which suits stock learners


COUNTED = Scale(20.0, 0.8)
PREEMPTED = Scale(20.0, 0.4)  # preemptions make the savings more erratic
BY_CACHE = Scale(1000.0, 0.05)  # waits there last minutes

# What the rule would yet cost for the unfinished requests among the first `length`, or NaN if not known.
FORECAST = record(cost="f8", length="i8")


class Arrays(NamedTuple):
    sims: Sim
    forks: Sim  # one, which serves each simulation in turn
    setting: Array
    forecasts: Array
    picks: bool
    scale: Scale


@kernel(numba.int64)
def fork_before(reference: Arrays, row: int) -> int:
    """Returns the number of requests that are present."""
    traffic, forecast = reference.sims.traffic[row], reference.forecasts[row]
    _look_ahead(forecast, traffic)
    _fork(reference, row, min(forecast.length + _LONGEST_STEP, traffic.length))
    return traffic.arrived - traffic.finished


@kernel(numba.int64)
def saving(reference: Arrays, row: int) -> float:
    """The reward for the step that followed `fork_before`."""
    sim, forecast = sim_in(reference.sims, row), reference.forecasts[row]
    copy = sim_in(reference.forks, 0)
    if is_over(copy.traffic) or sim.traffic.arrived > copy.traffic.length:
        return 0.0
    if sim.traffic.arrived > forecast.length:
        _look_ahead(forecast, sim.traffic)
    copy.traffic.length = forecast.length = min(forecast.length, copy.traffic.length)
    expect_next_arrival(copy)
    finished_before = copy.traffic.finished
    settled = _cost_since(sim, finished_before)
    if _picked_alike(sim, copy) if reference.picks else _ran_alike(reference.forks, sim, copy):
        # A fork for a pick forgets QBA's quota, so the next one does not carry on from this one.
        restarts = reference.picks and reference.setting[0].rule in AGING_RULES
        forecast.cost = np.nan if restarts else forecast.cost - settled
        return 0.0

    before = forecast.cost
    if np.isnan(before):
        _run(reference.forks, NEVER)
        before = _cost_since(copy, finished_before)
    _fork(reference, row, forecast.length)
    _run(reference.forks, NEVER)
    forecast.cost = _cost_since(copy, sim.traffic.finished)
    saved = before - settled - forecast.cost
    return (
        0.0
        if abs(saved) < _ROUNDING * (before + 1)
        else reference.scale.factor * saved / np.sqrt(before + reference.scale.floor)
    )


@inlined
def _look_ahead(forecast: Record, traffic: Record) -> None:
    length = min((traffic.arrived + _HORIZON + _STRIDE - 1) // _STRIDE * _STRIDE, traffic.length)
    if length != forecast.length:
        forecast.cost, forecast.length = np.nan, length


@rarely_called
def _fork(reference: Arrays, row: int, length: int) -> None:
    fork(reference.sims, row, reference.forks, 0, reference.setting[0], length)
    if reference.picks:  # nothing has paid QBA's debt, and the open batch has no threshold yet
        copy = sim_in(reference.forks, 0)
        copy.queue.state.quota, copy.queue.state.debt = 0, False
        queue.begin_batch(copy.queue, copy.replica.clock, True)


@rarely_called
def _run(forks: Sim, batch_limit: int) -> None:
    copy = sim_in(forks, 0)
    if not is_over(copy.traffic):
        advance(copy, Stop(batch_limit, NEVER, False, False))


@inlined
def _picked_alike(sim: Sim, copy: Sim) -> bool:
    """Whether the step started just the request that the rule would have."""
    first = copy.traffic.started
    started = sim.order[first].started if sim.traffic.started > first else NO_REQUEST
    return not favours_fit(copy.queue.state) and started == copy.queue.entries[queue.peek(copy.queue)].id


@inlined
def _ran_alike(forks: Sim, sim: Sim, copy: Sim) -> bool:
    """Run the fork as far as the step went. Returns whether both then stand at the same point."""
    first = copy.traffic.started
    _run(forks, sim.replica.batches)
    if copy.traffic.started != sim.traffic.started or copy.replica.clock != sim.replica.clock:
        return False
    for rank in range(first, sim.traffic.started):
        index = sim.order[rank].started
        if copy.order[rank].started != index or copy.requests[index].start != sim.requests[index].start:
            return False
    ours, theirs = sim.queue.state, copy.queue.state
    return theirs.setting.rule != QBA or (
        ours.debt == theirs.debt and (ours.debt or ours.quota == theirs.quota)
    )


@inlined
def _cost_since(sim: Sim, finished: int) -> float:
    """Of the requests that have finished after the first so many."""
    total = 0.0
    for rank in range(finished, sim.traffic.finished):
        total += cost_in_fork(sim.config, sim.requests[sim.order[rank].finished])
    return total
