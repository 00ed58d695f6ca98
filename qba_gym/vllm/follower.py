"""Keeps an online queue in step with vLLM's scheduler, and asks the policy who goes next.

A `request` is vLLM's. Those that vLLM keeps in its other queues have no handle, and count only in the status.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from qba_gym.scheduling.status import Status
from qba_gym.vllm.choosers import chooser_for
from qba_gym.vllm.clock import SteadyClock
from qba_gym.vllm.plan import Plan, log
from qba_gym.vllm.predictions import Predictions

Method = TypeVar("Method", bound=Callable[..., Any])

_STOPPED, _CAPPED = "FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"  # of vLLM's statuses


def _event(method: Method) -> Method:
    """After any error, every event does nothing and returns None, which leaves vLLM's own order."""

    @functools.wraps(method)
    def guarded(self: "Follower", *arguments: Any) -> Any:
        if self.has_failed:
            return None
        try:
            return method(self, *arguments)
        except Exception:
            self.has_failed = True
            log.exception("qba-gym: the policy failed, so the server goes on as FCFS until it is restarted")
            return None

    return cast(Method, guarded)


class Follower:
    def __init__(self, plan: Plan, scheduler: Any, read_clock: Callable[[], float]) -> None:
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._block_size = scheduler.block_size
        self._usable_blocks = self._cache.block_pool.num_gpu_blocks - 1
        self._watermark = getattr(self._cache, "watermark_blocks", 0)  # older versions have neither
        self._running_limit = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        self.caches, self.has_failed = bool(self._cache.enable_caching), False

        self._clock, self._chooser = SteadyClock(read_clock), chooser_for(plan, self)
        self._queue = self._chooser.queue
        self.predictions = Predictions(plan, self._queue)
        ends = getattr(scheduler.vllm_config.model_config.hf_config, "eos_token_id", None)
        self._turn_ends = ends if isinstance(ends, list) else [ends]

        self._handles: dict[Any, int] = {}
        self._waiting: dict[int, Any] = {}  # oldest first
        self._prefill_left: dict[Any, int] = {}
        self.decoding: set[Any] = set()
        self._evicted: set[Any] = set()
        self._misfit: Any = None  # the last request that did not fit, until room is made or shared
        self._started = 0

        self._now: float | None = None  # while a batch is being formed
        self._kv_at_opening = self.decodes = self._prefill_tokens = 0
        self.status()  # fails now if vLLM has changed

    def knows(self, request: Any) -> bool:
        return not self.has_failed and request in self._handles

    @_event
    def arrive(self, request: Any) -> None:
        prompt, sampling = max(request.num_prompt_tokens, 1), request.sampling_params
        ids = request.prompt_token_ids  # a prompt of embeddings has none
        # vLLM fills in a missing max_tokens with all that is left of the context.
        has_limit = prompt + request.max_tokens < self._scheduler.max_model_len
        is_long, length, cues = self.predictions.predict(
            *(prompt, sampling and sampling.extra_args, request.max_tokens if has_limit else None),
            *(() if ids is None else ids, [getattr(sampling, "eos_token_id", None), *self._turn_ends]),
        )
        cached = self._look_up(request) if self._chooser.reads_cache and self.caches else 0
        arrival = self._clock.arrival(request.arrival_time)
        handle = self._queue.arrive(arrival, prompt, is_long, length, cached, cues)
        self._handles[request], self._waiting[handle] = handle, request

    @_event
    def open_batch(self) -> None:
        now = self._clock.now()
        self._chooser.before_batch(now, self._started)
        self._now, self._kv_at_opening = now, self._kv_used()
        self.decodes = self._prefill_tokens = 0
        self._queue.begin_batch(now)

    def close_batch(self) -> None:
        self._now = None

    @_event
    def choose(self) -> Any:
        handle = None if self._now is None else self._chooser.choose(self._now)
        return None if handle is None else self._waiting[handle]

    @_event
    def start(self, request: Any) -> None:
        """Its turn has come. It keeps that turn if vLLM puts it aside for a while."""
        if (handle := self._stop_waiting(request)) is not None:
            self._queue.start(handle)
            self._started += 1

    @_event
    def prefills(self, request: Any, tokens: int, hits: int) -> None:
        """The open batch computes `tokens` of a prompt, after `hits` that it has just found cached."""
        self.start(request)
        if tokens == 0:  # it only loads KV from elsewhere
            return
        self._evicted.discard(request)
        self._prefill_tokens, self._misfit = self._prefill_tokens + tokens, None
        self._prefill_left[request] = request.num_tokens - request.num_computed_tokens - hits - tokens
        if self._prefill_left[request] <= 0:
            del self._prefill_left[request]
            self.decoding.add(request)
            if request in self._handles:
                self._queue.prompt_done(self._handles[request])

    @_event
    def refused(self, request: Any) -> None:
        self._misfit = request

    @_event
    def put_back(self, request: Any) -> None:
        """An eviction, if it was running."""
        if self._stop_running(request):
            self._evicted.add(request)
            if request in self._handles:
                self._queue.evict(self._handles[request])

    @_event
    def leave(self, request: Any) -> None:
        """It has finished or been aborted, at any stage."""
        self._stop_running(request)
        self._evicted.discard(request)
        has_started = self._stop_waiting(request) is None
        if (handle := self._handles.pop(request, None)) is None:
            return
        if has_started and request.status.name in (_STOPPED, _CAPPED):
            self._queue.finish(handle, request.num_output_tokens, request.status.name == _CAPPED)
        else:
            self._queue.abort(handle, request.num_output_tokens)

    def _stop_waiting(self, request: Any) -> int | None:
        handle = self._handles.get(request)
        if handle is None or self._waiting.pop(handle, None) is None:
            return None
        self._chooser.forget(handle)
        return handle

    def _stop_running(self, request: Any) -> bool:
        if request not in self.decoding and request not in self._prefill_left:
            return False
        self.decoding.discard(request)
        self._prefill_left.pop(request, None)
        self._misfit = None
        return True

    def status(self) -> Status:
        kv_used, size = self._kv_used(), self._block_size
        return Status(
            kv_used=kv_used if self._now is None else self._kv_at_opening,
            kv_capacity=self._usable_blocks * size,
            kv_safe=float(max(self._usable_blocks - self._watermark, 1) * size),
            kv_planned=kv_used,
            token_budget=self._scheduler.max_num_scheduled_tokens,
            decode_tokens=self.decodes,
            prefill_tokens=self._prefill_tokens,
            decoding=self.decodes,
            running=len(self._scheduler.running),
            running_limit=self._running_limit,
            evicted=len(self._evicted),
            prefill_left=sum(self._prefill_left.values()),
            first_tokens=1,
            reserves_prompts=True,
        )

    def admission_possible(self) -> bool:
        is_under_limit = len(self._scheduler.running) < self._running_limit
        return is_under_limit and self._misfit not in self._evicted and self.has_free_block()

    def has_free_block(self) -> bool:
        return self._cache.block_pool.get_num_free_blocks() > self._watermark * bool(self._scheduler.running)

    def cached_tokens(self, handle: int) -> int:
        return self._look_up(self._waiting[handle])

    def waiting_handles(self) -> Iterable[int]:
        return self._waiting

    def _look_up(self, request: Any) -> int:
        """Unlike the manager's own look-up, this leaves no trace in the server's statistics."""
        return self._cache.coordinator.find_longest_cache_hit(request.block_hashes, request.num_tokens - 1)[1]

    def _kv_used(self) -> int:
        return (self._usable_blocks - self._cache.block_pool.get_num_free_blocks()) * self._block_size
