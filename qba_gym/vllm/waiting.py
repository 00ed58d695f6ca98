"""vLLM's waiting queue, in the policy's order."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue

from qba_gym.vllm.follower import Follower


class Waiting(RequestQueue):
    """It holds the requests itself, so without a choice from the policy it is vLLM's own FCFS queue."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._ahead: deque[Any] = deque()  # evicted, or put aside after their turn came
        self._new: OrderedDict[Any, None] = OrderedDict()
        self._chosen: Any = None

    def choose_again(self) -> None:
        self._chosen = None

    def add_request(self, request: Any) -> None:
        if self._follower.knows(request):  # it has had its turn, as a streaming session has
            self._ahead.append(request)
        else:
            self._new[request] = None
            self._follower.arrive(request)

    def peek_request(self) -> Any:
        if self._ahead:
            return self._ahead[0]
        if not self._new:
            raise IndexError("peek from an empty queue")
        if self._chosen not in self._new:
            chosen = self._follower.choose()
            self._chosen = chosen if chosen in self._new else next(iter(self._new))
        return self._chosen

    def pop_request(self) -> Any:
        if self._ahead:
            return self._ahead.popleft()
        request = self.peek_request()
        del self._new[request]
        self._follower.start(request)
        return request

    def prepend_request(self, request: Any) -> None:
        self._ahead.appendleft(request)
        self._follower.put_back(request)

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        for request in list(requests):
            self.prepend_request(request)

    def remove_request(self, request: Any) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Any]) -> None:
        removed = set(requests)
        self._ahead = deque(request for request in self._ahead if request not in removed)
        for request in removed:
            self._new.pop(request, None)

    def __bool__(self) -> bool:
        return bool(self._ahead or self._new)

    def __len__(self) -> int:
        return len(self._ahead) + len(self._new)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(self._ahead, self._new)
