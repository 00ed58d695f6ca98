"""A queue that Python drives one event at a time, with no simulator, and what an agent sees of it."""

import functools
from collections.abc import Callable

import numba
import numpy as np

from qba_gym._compile import Array, Kernel, array_type, kernel
from qba_gym.scheduling import caching, candidates, observing, predictor, queue
from qba_gym.scheduling.fitting import best_with_fit
from qba_gym.scheduling.rules import SETTING, Setting
from qba_gym.scheduling.state import NOBODY, Aging, Queue, Terms, allocate, count_waiting, queue_in
from qba_gym.scheduling.status import Status
from qba_gym.scheduling.waiting import oldest_waiting

_FIRST_CAPACITY = 64
_KINDS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
STATUS_TYPE = numba.types.NamedTuple([_KINDS[kind] for kind in Status.__annotations__.values()], Status)


class OnlineQueue:
    """The methods are those of `queue.py`, `predictor.py`, `caching.py` and `fitting.py`.

    Memory follows the requests that are present, so the aging cannot be by PAST_WAITS.
    """

    def __init__(self, setting: Setting, aging: Aging, terms: Terms) -> None:
        self._allocate = functools.partial(allocate, 1, setting, aging, terms=terms, observed=True)
        self.arrays = self._allocate(capacity=_FIRST_CAPACITY)
        self.arrays_type = numba.typeof(self.arrays)
        events = (each for each in globals().values() if isinstance(each, Kernel) and each not in _OF_AGENTS)
        self._kernels = {event: event.taking(self.arrays_type) for event in events}
        self._present, self.priorities = 0, np.zeros(len(self.entries), np.int64)  # by handle
        self._look_ups = np.zeros(2 * caching.LOOKED_UP, caching.LOOK_UP)
        self._looked_up = self._look_ups["handle"]
        self._kernels[_open](self.arrays)

    @property
    def state(self) -> np.void:
        return self.arrays.state[0]

    @property
    def entries(self) -> np.ndarray:
        """By handle."""
        return self.arrays.entries[:, 0]

    def cues_of(self, opening: int, start: int, question: int, answer: int) -> int:
        return self._kernels[_cues_of](self.arrays, opening, start, question, answer)

    def predict(self, prompt: int, cues: int) -> float:
        assert self.arrays.extras.size, "kernels do not check bounds"
        return self._kernels[_predict](self.arrays, prompt, cues)

    def classify(self, prompt: int, predicted_tokens: float) -> bool:
        assert self.arrays.extras.size, "kernels do not check bounds"
        return self._kernels[_classify](self.arrays, prompt, predicted_tokens)

    def arrive(
        self,
        arrival: float,
        prompt: int,
        is_long: bool,
        predicted_tokens: float = np.nan,
        cached: int = 0,
        cues: int = 0,
        priority: int = 0,
        ttft_limit: float = np.inf,
    ) -> int:
        self._present += 1
        if 2 * self._present > len(self.arrays.entries):  # spare leaves keep the tournament's redraws rare
            self._grow()
        handle: int = self._kernels[_arrive](
            self.arrays, arrival, prompt, is_long, predicted_tokens, cached, cues, priority, ttft_limit
        )
        self.priorities[handle] = priority
        return handle

    def set_speed(self, time_per_prompt_token: float) -> None:
        """This ranks the waiting requests anew, so none may be set aside."""
        self._kernels[_set_speed](self.arrays, time_per_prompt_token)

    def begin_batch(self, now: float) -> None:
        self._kernels[_begin_batch](self.arrays, now)

    def peek(self) -> int | None:
        handle = self._kernels[_peek](self.arrays)
        return None if handle == NOBODY else handle

    def best_with_fit(self, status: Status, leader: int) -> int:
        return self._kernels[_best_with_fit](self.arrays, status, leader)

    def list_oldest(self) -> list[int]:
        return self._looked_up[: self._kernels[_list_oldest](self.arrays, self._look_ups)].tolist()

    def note_cached(self, tokens_by_handle: list[tuple[int, int]]) -> bool:
        return self._kernels[_note_cached](self.arrays, np.array(tokens_by_handle, caching.LOOK_UP))

    def spare_recent(self, leader: int, spare_tokens: int) -> int | None:
        handle = self._kernels[_spare_recent](self.arrays, leader, spare_tokens)
        return None if handle == NOBODY else handle

    def has_choice(self) -> bool:
        return self._kernels[_has_choice](self.arrays)

    def overdue(self) -> int | None:
        """The request that `max_wait` puts first, if any."""
        handle = self._kernels[_overdue](self.arrays)
        return None if handle == NOBODY else handle

    def start(self, handle: int) -> bool:
        return self._kernels[_start](self.arrays, handle)

    def set_aside(self, handle: int) -> None:
        self._kernels[_set_aside](self.arrays, handle)

    def bring_back(self, handle: int) -> None:
        self._kernels[_bring_back](self.arrays, handle)

    def priority_in_turn(self) -> int:
        return int(self.arrays.extras["tiers"]["priority"][0, 0, self.state["tier"]])

    def prompt_done(self, handle: int) -> None:
        self._kernels[_prompt_done](self.arrays, handle)

    def preempt(self, handle: int) -> None:
        self._kernels[_preempt](self.arrays, handle)

    def finish(self, handle: int, response_tokens: int, is_capped: bool = False) -> None:
        self._present -= 1
        self._kernels[_finish](self.arrays, handle, response_tokens, is_capped)

    def abort(self, handle: int, response_tokens: int = 0) -> None:
        self._present -= 1
        self._kernels[_abort](self.arrays, handle, response_tokens)

    def _grow(self) -> None:
        larger = self._allocate(capacity=2 * (len(self.arrays.entries) - 1))
        for old, new in zip(self.arrays, larger, strict=True):
            new[tuple(map(slice, old.shape))] = old
        self.arrays, self.priorities = larger, np.resize(self.priorities, len(larger.entries))


@kernel()
def _open(queues: Queue) -> None:
    queue.open_queue(queue_in(queues, 0))


@kernel(numba.int64, numba.int64, numba.int64, numba.int64)
def _cues_of(_: Queue, opening: int, start: int, question: int, answer: int) -> np.uint64:
    return predictor.cues_of(np.uint64(opening), np.uint64(start), question, answer)


@kernel(numba.int64, numba.uint64)
def _predict(queues: Queue, prompt: int, cues: np.uint64) -> float:
    return predictor.predict(queue_in(queues, 0), prompt, cues)


@kernel(numba.int64, numba.float64)
def _classify(queues: Queue, prompt: int, predicted: float) -> bool:
    return predictor.classify(queue_in(queues, 0), prompt, predicted)


@kernel(
    numba.float64,
    numba.int64,
    numba.boolean,
    numba.float64,
    numba.int64,
    numba.uint64,
    numba.int64,
    numba.float64,
)
def _arrive(
    queues: Queue,
    arrival: float,
    prompt: int,
    is_long: bool,
    predicted: float,
    cached: int,
    cues: np.uint64,
    priority: int,
    ttft_limit: float,
) -> int:
    number = queues.state[0].arrived
    return queue.arrive(
        queue_in(queues, 0), number, arrival, prompt, is_long, predicted, cached, cues, priority, ttft_limit
    )


@kernel(numba.float64)
def _set_speed(queues: Queue, time_per_prompt_token: float) -> None:
    own = queue_in(queues, 0)
    own.state.terms.time_per_prompt_token = time_per_prompt_token
    queue.change_rule(own, own.state.setting)


@kernel(numba.float64)
def _begin_batch(queues: Queue, now: float) -> None:
    queue.begin_batch(queue_in(queues, 0), now, True)


@kernel()
def _peek(queues: Queue) -> int:
    return queue.peek(queue_in(queues, 0)) if count_waiting(queues.state[0]) else NOBODY


@kernel(STATUS_TYPE, numba.int64)
def _best_with_fit(queues: Queue, status: Status, leader: int) -> int:
    return best_with_fit(queue_in(queues, 0), status, leader)


@kernel(array_type(caching.LOOK_UP))
def _list_oldest(queues: Queue, look_ups: Array) -> int:
    return caching.list_oldest(queue_in(queues, 0), look_ups) if caching.looks_up(queues.state[0]) else 0


@kernel(array_type(caching.LOOK_UP))
def _note_cached(queues: Queue, look_ups: Array) -> bool:
    return caching.note_cached(queue_in(queues, 0), look_ups)


@kernel(numba.int64, numba.int64)
def _spare_recent(queues: Queue, leader: int, spare_tokens: int) -> int:
    return caching.spare_recent(queue_in(queues, 0), leader, spare_tokens)


@kernel()
def _has_choice(queues: Queue) -> bool:
    return caching.has_choice(queues.state[0])


@kernel()
def _overdue(queues: Queue) -> int:
    own = queue_in(queues, 0)
    oldest = oldest_waiting(own)
    return oldest if queue.is_overdue(own.state, own.entries[oldest]) else NOBODY


@kernel(numba.int64)
def _start(queues: Queue, handle: int) -> bool:
    return queue.start(queue_in(queues, 0), handle)


@kernel(numba.int64)
def _set_aside(queues: Queue, handle: int) -> None:
    queue.set_aside(queue_in(queues, 0), handle)


@kernel(numba.int64)
def _bring_back(queues: Queue, handle: int) -> None:
    queue.bring_back(queue_in(queues, 0), handle)


@kernel(numba.int64)
def _prompt_done(queues: Queue, handle: int) -> None:
    queue.prompt_done(queue_in(queues, 0), handle)


@kernel(numba.int64)
def _preempt(queues: Queue, handle: int) -> None:
    queue.preempt(queue_in(queues, 0), handle)


@kernel(numba.int64, numba.int64, numba.boolean)
def _finish(queues: Queue, handle: int, response_tokens: int, is_capped: bool) -> None:
    queue.finish(queue_in(queues, 0), handle, response_tokens, is_capped)


@kernel(numba.int64, numba.int64)
def _abort(queues: Queue, handle: int, response_tokens: int) -> None:
    queue.abort(queue_in(queues, 0), handle, response_tokens)


# Gives the handle of each running request, with the tokens that it has generated.
Running = Callable[[], list[tuple[int, int]]]


class RuleSetter:
    """For an agent that sets the rule. `settings` has the setting of each action."""

    def __init__(self, online: OnlineQueue, settings: np.ndarray, kind: int, length: int) -> None:
        self._online, self._settings, self._kind, self._length = online, settings, kind, length
        self._switch, self._observe = (each.taking(online.arrays_type) for each in (_switch, _observe))

    def observe(self, status: Status, now: float) -> np.ndarray:
        self._observe(self._online.arrays, status, now, self._kind, out := np.zeros(self._length, np.float32))
        return out

    def act(self, action: int) -> None:
        self._switch(self._online.arrays, self._settings, action)


class Picker:
    """For an agent that picks requests, in a queue whose rule is SHORTEST_PROMPT."""

    def __init__(self, online: OnlineQueue, are_wide: bool, kind: int, length: int, running: Running) -> None:
        self._online, self._are_wide, self._kind, self._length = online, are_wide, kind, length
        self._running: Running = running if kind == observing.FORECAST else list
        self._offered = np.full(candidates.COUNT, NOBODY, np.uint32)
        self._offer, self._observe, self._chosen, self._may_stand = (
            each.taking(online.arrays_type) for each in (_offer, _observe_offer, _chosen, _may_stand)
        )

    def observe(self, status: Status, now: float, cached_tokens: Callable[[int], int] | None) -> np.ndarray:
        """`cached_tokens` asks the server about a handle."""
        online, out = self._online, np.zeros(self._length, np.float32)
        self._offer(online.arrays, now, self._are_wide, self._offered)
        if cached_tokens:
            handles = self._offered[self._offered != NOBODY]
            online.entries["cached_tokens"][handles] = [cached_tokens(each) for each in handles.tolist()]
        running = np.array(self._running(), np.int64).reshape(-1, 2)
        self._observe(online.arrays, status, now, self._kind, self._offered, running, out)
        return out

    def chosen(self, slot: int) -> int:
        return self._chosen(self._online.arrays, self._offered, slot)

    def may_stand(self, status: Status) -> bool:
        return self._may_stand(self._online.arrays, status)


@kernel(array_type(SETTING), numba.int64)
def _switch(queues: Queue, settings: Array, action: int) -> None:
    queue.switch_paper_rule(queues.state[0], settings[action])


@kernel(STATUS_TYPE, numba.float64, numba.int64, array_type("f4"))
def _observe(queues: Queue, status: Status, now: float, kind: int, out: Array) -> None:
    if kind == observing.BOUNDED:
        observing.observe_bounded(queue_in(queues, 0), status, now, out)
    else:
        observing.observe_queue(queue_in(queues, 0), status, now, kind, out)


@kernel(numba.float64, numba.boolean, array_type("u4"))
def _offer(queues: Queue, now: float, are_wide: bool, offered: Array) -> None:
    own = queue_in(queues, 0)
    candidates.offer(own, offered)
    if are_wide:
        candidates.widen(own, now, offered)


@kernel(STATUS_TYPE, numba.float64, numba.int64, array_type("u4"), array_type("i8", 2), array_type("f4"))
def _observe_offer(
    queues: Queue, status: Status, now: float, kind: int, offered: Array, running: Array, out: Array
) -> None:
    own = queue_in(queues, 0)
    for position in range(len(running)):
        observing.note_running(own, running[position, 0], running[position, 1], out)
    if kind == observing.BOUNDED:
        observing.observe_bounded_candidates(own, status, now, offered, out)
    else:
        observing.observe_candidates(own, status, now, kind, offered, out)


@kernel(array_type("u4"), numba.int64)
def _chosen(queues: Queue, offered: Array, slot: int) -> int:
    return candidates.chosen(queue_in(queues, 0), offered, slot)


@kernel(STATUS_TYPE)
def _may_stand(queues: Queue, status: Status) -> bool:
    return candidates.may_stand(queue_in(queues, 0), status)


_OF_AGENTS = _switch, _observe, _offer, _observe_offer, _chosen, _may_stand  # which a rule need not compile
