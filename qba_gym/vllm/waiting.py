"""vLLM's waiting queue, in the policy's order."""

import bisect
import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.core.sched.request_queue import RequestQueue

from qba_gym.baselines import FCFS
from qba_gym.vllm.follower import HOLD, Follower
from qba_gym.vllm.plan import Plan


class Waiting(RequestQueue):
    """It holds the requests itself, so once the policy has failed it goes on in vLLM's own order."""

    def __init__(self, follower: Follower, plan: Plan) -> None:
        self._follower, self._is_by_priority = follower, follower.is_by_priority
        self._is_fcfs = plan.policy == FCFS()
        self._started: deque[Any] = deque()  # and then preempted
        self._new: OrderedDict[Any, None] = OrderedDict()
        # vLLM's own order by priority goes by each request's stamp, and has no limit on tiers.
        self._is_vllms_order = (
            self._is_by_priority and self._is_fcfs and not (plan.options.tier_quota or plan.options.max_wait)
        )
        self._heap: list[Any] = []  # of the new in that order, and of some that have left
        self._numbers, self._count = WeakKeyDictionary[Any, int](), itertools.count()  # in order of arrival
        self._has_fallen_back = False
        self._next: Any = None  # what vLLM has been shown, which it then takes
        self._is_held = False  # that one is not to start, nor any other

    def choose_again(self) -> None:
        self._next = None

    def add_request(self, request: Any) -> None:
        self._new[request], self._next = None, None
        self._numbers[request] = next(self._count)
        self._push(request)
        self._follower.arrive(request)

    def peek_request(self) -> Any:
        if self._next is None:
            self._follower.open_batch()
            self._next = self._choose()
        return self._next

    def pop_request(self) -> Any:
        """If it has not been given blocks, vLLM only passes over it, and puts it back after this step."""
        request, self._next = self.peek_request(), None
        if request in self._new:
            del self._new[request]
            self._follower.set_aside(request)
        else:
            self._started.popleft()
        return request

    def prepend_request(self, request: Any) -> None:
        self._next = None
        if self._follower.bring_back(request):
            self._new[request] = None
            self._new.move_to_end(request, last=False)
            self._push(request)
            return
        self._follower.preempt(request)
        self._started.insert(bisect.bisect(self._started, request) if self._is_by_priority else 0, request)

    def _choose(self) -> Any:
        self._is_held = False
        if len(self) == 0:
            raise IndexError("peek from an empty queue")
        if self._started and (self._follower.resumes_first or not self._new):
            return self._started[0]
        if self._started and not self._is_fcfs and self._follower.goes_before_the_waiting(self._started[0]):
            return self._started[0]
        chosen = self._first_in_heap() if self._is_vllms_order else self._follower.choose()
        if self._falls_back_now():
            return self._choose()
        self._is_held = chosen is HOLD
        if self._is_held:
            return next(iter(self._new))  # any will do, since vLLM is shown an empty queue
        if chosen not in self._new:
            chosen = min(self._new) if self._is_by_priority else next(iter(self._new))
        return min(self._started[0], chosen) if self._started else chosen

    def _falls_back_now(self) -> bool:
        """Restores vLLM's order, once, if the policy has failed."""
        if self._has_fallen_back or not self._follower.has_failed:
            return False
        self._has_fallen_back, self._is_vllms_order = True, self._is_by_priority
        self._new = OrderedDict.fromkeys(sorted(self._new, key=self._numbers.__getitem__))
        self._heap = sorted(self._new) if self._is_by_priority else []
        return True

    def _push(self, request: Any) -> None:
        if len(self._heap) > 2 * len(self._new):
            self._heap = sorted(self._new)
        elif self._is_vllms_order:
            heapq.heappush(self._heap, request)

    def _first_in_heap(self) -> Any:
        while self._heap and self._heap[0] not in self._new:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        for request in list(requests):
            self.prepend_request(request)

    def remove_request(self, request: Any) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Any]) -> None:
        removed = set(requests)
        self._started, self._next = deque(each for each in self._started if each not in removed), None
        for request in removed:
            self._new.pop(request, None)

    def __bool__(self) -> bool:
        """vLLM stops admitting at an empty queue, so within a step one that is held seems empty."""
        if self._new and self._follower.may_hold:
            self.peek_request()
            return not self._is_held
        return bool(self._started or self._new)

    def __len__(self) -> int:
        return len(self._started) + len(self._new)

    def __iter__(self) -> Iterator[Any]:
        """In the order in which they would start now, worked out only as far as it is read."""
        self._falls_back_now()
        if self._follower.resumes_first:
            return itertools.chain(self._started, self._in_order())
        if self._is_vllms_order:
            return heapq.merge(self._started, sorted(self._new))
        return heapq.merge(self._started, self._in_order(), key=lambda request: request.priority)

    def _in_order(self) -> Iterator[Any]:
        shown: dict[Any, None] = {}
        while len(shown) < len(self._new):
            upcoming = self._follower.upcoming(4 * len(shown) + 4) or ()
            more = [each for each in upcoming if each not in shown]
            more = more or [each for each in self._new if each not in shown]  # the policy has failed
            shown |= dict.fromkeys(more)
            yield from more
