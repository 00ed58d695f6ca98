"""What an agent sees of an online queue, and does to it."""

from collections.abc import Callable

import numba
import numpy as np

from qba_gym._compile import Array, array_type, kernel
from qba_gym.scheduling import candidates, forecast, observation, queue, scale_free, tiers, wide
from qba_gym.scheduling.online import STATUS_TYPE, OnlineQueue
from qba_gym.scheduling.state import NOBODY, SETTING, Queue, queue_in
from qba_gym.scheduling.status import Status

# Gives the handle of each running request, with the tokens that it has generated.
Running = Callable[[], list[tuple[int, int]]]


class Blank:
    """New observations of this length, in which only the first `tier_columns` are filled in."""

    def __init__(self, online: OnlineQueue, length: int, tier_columns: int) -> None:
        self._online, self._length, self._tier_columns = online, length, tier_columns
        self._observe = _observe_tiers.taking(online.arrays_type) if tier_columns else None

    def at(self, now: float) -> tuple[np.ndarray, np.ndarray]:
        """The whole, and the part that is still to be written."""
        out = np.zeros(self._length, np.float32)
        if self._observe:
            self._observe(self._online.arrays, now, out)
        return out, out[self._tier_columns :]


class RuleSetter:
    """For an agent that sets the rule. `settings` has the setting of each action."""

    def __init__(self, online: OnlineQueue, settings: np.ndarray, is_scale_free: bool, blank: Blank) -> None:
        self._online, self._settings, self._blank = online, settings, blank
        self._switch = _switch.taking(online.arrays_type)
        self._observe = (_observe_scale_free if is_scale_free else _observe).taking(online.arrays_type)

    def observe(self, status: Status, now: float) -> np.ndarray:
        out, rest = self._blank.at(now)
        self._observe(self._online.arrays, status, now, rest)
        return out

    def act(self, action: int) -> None:
        self._switch(self._online.arrays, self._settings, action)


class Picker:
    """For an agent that picks requests, in a queue whose rule is SHORTEST_PROMPT."""

    def __init__(
        self,
        online: OnlineQueue,
        are_wide: bool,
        is_scale_free: bool,
        blank: Blank,
        running: Running | None = None,
    ) -> None:
        """With `running`, the observation has a forecast."""
        self._online, self._are_wide, self._blank, self._running = online, are_wide, blank, running
        self._forecast = running and _observe_forecast.taking(online.arrays_type)
        self._offered = np.full(candidates.COUNT, NOBODY, np.uint32)
        observe = _observe_offer_scale_free if is_scale_free else _observe_offer
        self._offer, self._observe, self._chosen, self._may_stand = (
            each.taking(online.arrays_type) for each in (_offer, observe, _chosen, _may_stand)
        )

    def observe(self, status: Status, now: float, cached_tokens: Callable[[int], int] | None) -> np.ndarray:
        """`cached_tokens` asks the server about a handle."""
        online, (out, rest) = self._online, self._blank.at(now)
        self._offer(online.arrays, now, self._are_wide, self._offered)
        if cached_tokens:
            handles = self._offered[self._offered != NOBODY]
            online.entries["cached_tokens"][handles] = [cached_tokens(each) for each in handles.tolist()]
        if self._running and self._forecast:
            running = np.array(self._running(), np.int64).reshape(-1, 2)
            self._forecast(online.arrays, status, now, self._offered, running, rest)
        else:
            self._observe(online.arrays, status, now, self._offered, rest)
        return out

    def chosen(self, slot: int) -> int:
        return self._chosen(self._online.arrays, self._offered, slot)

    def may_stand(self, status: Status) -> bool:
        return self._may_stand(self._online.arrays, status)


@kernel(numba.float64, array_type("f4"))
def _observe_tiers(queues: Queue, now: float, out: Array) -> None:
    tiers.observe(queue_in(queues, 0), now, out)


@kernel(array_type(SETTING), numba.int64)
def _switch(queues: Queue, settings: Array, action: int) -> None:
    queue.switch_paper_rule(queues.state[0], settings[action])


@kernel(STATUS_TYPE, numba.float64, array_type("f4"))
def _observe(queues: Queue, status: Status, now: float, out: Array) -> None:
    observation.observe(queue_in(queues, 0), status, now, out)


@kernel(STATUS_TYPE, numba.float64, array_type("f4"))
def _observe_scale_free(queues: Queue, status: Status, now: float, out: Array) -> None:
    scale_free.observe(queue_in(queues, 0), status, now, out)


@kernel(numba.float64, numba.boolean, array_type("u4"))
def _offer(queues: Queue, now: float, are_wide: bool, offered: Array) -> None:
    own = queue_in(queues, 0)
    candidates.offer(own, offered)
    if are_wide:
        wide.widen(own, now, offered)


@kernel(STATUS_TYPE, numba.float64, array_type("u4"), array_type("f4"))
def _observe_offer(queues: Queue, status: Status, now: float, offered: Array, out: Array) -> None:
    candidates.observe_candidates(queue_in(queues, 0), status, now, offered, out)


@kernel(STATUS_TYPE, numba.float64, array_type("u4"), array_type("f4"))
def _observe_offer_scale_free(queues: Queue, status: Status, now: float, offered: Array, out: Array) -> None:
    scale_free.observe_candidates(queue_in(queues, 0), status, now, offered, out)


@kernel(STATUS_TYPE, numba.float64, array_type("u4"), array_type("i8", 2), array_type("f4"))
def _observe_forecast(
    queues: Queue, status: Status, now: float, offered: Array, running: Array, out: Array
) -> None:
    own = queue_in(queues, 0)
    for position in range(len(running)):
        forecast.add_running(own, running[position, 0], running[position, 1], out)
    forecast.observe(own, status, now, offered, out)


@kernel(array_type("u4"), numba.int64)
def _chosen(queues: Queue, offered: Array, slot: int) -> int:
    return candidates.chosen(queue_in(queues, 0), offered, slot)


@kernel(STATUS_TYPE)
def _may_stand(queues: Queue, status: Status) -> bool:
    return candidates.may_stand(queue_in(queues, 0), status)
