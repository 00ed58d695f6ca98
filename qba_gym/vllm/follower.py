"""Keeps an online queue in step with vLLM's scheduler, and asks the policy who goes next.

A `request` is vLLM's. Those that vLLM keeps in its other queues have no handle, and count only in the status.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from qba_gym.baselines import FCFS, Deadline
from qba_gym.envs.agent import Agent
from qba_gym.scheduling.caching import most_uncached
from qba_gym.scheduling.status import Status, seemingly_decoding
from qba_gym.traffic.traces.formats import RECORDING_VERSION
from qba_gym.vllm.by_cache import ByCache
from qba_gym.vllm.cache import Allocations, Cache
from qba_gym.vllm.choosers import chooser_for
from qba_gym.vllm.clocks import Speedometer, SteadyClock
from qba_gym.vllm.monitor import Monitor
from qba_gym.vllm.plan import Plan, is_by_priority, log
from qba_gym.vllm.predictions import Passage, Predictions
from qba_gym.vllm.recording import Recording

Method = TypeVar("Method", bound=Callable[..., Any])

_OUTCOMES = {
    "FINISHED_STOPPED": "finished",
    "FINISHED_LENGTH_CAPPED": "capped",
    "FINISHED_ABORTED": "aborted",
}
HOLD = object()
_LARGEST_PRIORITY = 2**61  # so that the difference of two fits in 64 bits
_seemingly_decoding = seemingly_decoding.py_func  # type: ignore[attr-defined]


def _event(method: Method) -> Method:
    """After any error, every event does nothing and returns None, which leaves vLLM's own order."""

    @functools.wraps(method)
    def guarded(self: "Follower", *arguments: Any) -> Any:
        if self.has_failed:
            return None
        try:
            return method(self, *arguments)
        except Exception:
            self.fail()
            return None

    return cast(Method, guarded)


class Follower:
    def __init__(self, plan: Plan, scheduler: Any, read_clock: Callable[[], float]) -> None:
        self._scheduler, self.cache, self._options = scheduler, Cache(scheduler), plan.options
        self._running_limit = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        self.caches, self.has_failed = self.cache.shares_prefixes, False
        self.is_by_priority = is_by_priority(scheduler)
        # A preempted request goes before new ones of any priority, unless priorities are strict.
        self.resumes_first = not self.is_by_priority or bool(self._options.tier_quota)

        self._read_clock, self._clock = read_clock, SteadyClock(read_clock)
        goes_by_cache, kv_tokens = (
            self._options.long_by == "cache",
            self.cache.usable_blocks * self.cache.block_size,
        )
        self.most_uncached = most_uncached(kv_tokens) if goes_by_cache else math.nan
        self._chooser = chooser_for(plan, self)
        self._queue = self._chooser.queue
        self.predictions = Predictions(plan, self._queue)
        reads_speed = self._options.has_ttft and isinstance(plan.policy, Deadline | Agent)
        measures = reads_speed and self._options.time_per_prompt_token is None
        self._speedometer = Speedometer(scheduler.max_num_scheduled_tokens) if measures else None
        model = scheduler.vllm_config.model_config
        ends = getattr(model.hf_config, "eos_token_id", None)
        self._turn_ends = ends if isinstance(ends, list) else [ends]
        self._servers_limit = model.get_diff_sampling_param().get("max_tokens")

        self._passages: dict[Any, Passage] = {}
        self._waiting: dict[int, Any] = {}  # by handle, oldest first
        seconds = getattr(plan.policy, "pin_seconds", self._options.protect_cache)
        self._by_cache = (
            ByCache(self._queue, self.cache, self._waiting, seconds, self._clock.now)
            if goes_by_cache
            else None
        )
        self._aside: set[int] = set()  # those of them that vLLM has passed over in this step
        self._prefill_left: dict[Any, int] = {}
        self._decoding: set[Any] = set()
        self._preempted: set[Any] = set()
        self._awaiting_tokens: set[Any] = set()  # their first, if that is recorded
        self._misfit: Any = None  # the last request that did not fit, until room is made or shared
        self._started = 0

        # The batch that is being formed, or the last one.
        self._now: float | None = None
        self._kv_at_opening = 0
        self._is_stepping = False
        self._allocations = Allocations(
            scheduler.kv_cache_manager, self._decoding, self._prefills, self._refused
        )
        self._chunks: dict[Any, int] = {}
        self._prompts_done: list[Any] = []  # which the queue hears of once no preemption can undo that
        self.status()  # fails now if vLLM has changed

        parallel = scheduler.parallel_config  # in which each engine of a dense model has the rank 0
        engine = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
        self._monitor = Monitor(plan.options.policy, engine)
        self.recording = self._recording_for(plan)

    def _recording_for(self, plan: Plan) -> Recording | None:
        scheduler, (policy, options) = self._scheduler, plan
        if options.record is None:
            return None
        server = {
            "format_version": RECORDING_VERSION,
            "token_budget": scheduler.max_num_scheduled_tokens,
            "max_running": self._running_limit,
            "kv_capacity": (self.cache.usable_blocks + 1) * self.cache.block_size,
            "block_size": self.cache.hash_block_size,
            "async_scheduling": int(bool(scheduler.scheduler_config.async_scheduling)),
            "long_prefill_tokens": scheduler.scheduler_config.long_prefill_token_threshold or 0,
            "is_fcfs": int(policy == FCFS() and not self.is_by_priority),
        }
        return Recording(options.record, options.record_megabytes, server, self._monitor.recording)

    def fail(self) -> None:
        self.has_failed, self.resumes_first = True, not self.is_by_priority
        log.exception("qba-gym: the policy failed, so the server goes on as FCFS until it is restarted")
        self._monitor.failed()
        if self.recording:
            self.recording.stop("the policy failed")
        for requests in (
            self._passages,
            self._waiting,
            self._prefill_left,
            self._decoding,
            self._awaiting_tokens,
        ):
            requests.clear()

    def close(self) -> None:
        if self.recording:
            self.recording.close(self._passages, self._read_clock())
        self._monitor.close()

    @_event
    def arrive(self, request: Any) -> None:
        prompt, sampling = max(request.num_prompt_tokens, 1), request.sampling_params
        ids = request.prompt_token_ids  # a prompt of embeddings has none
        # vLLM fills in a missing max_tokens from the model's defaults, or with the rest of the context.
        has_limit = (
            prompt + request.max_tokens < self._scheduler.max_model_len
            and request.max_tokens != self._servers_limit
        )
        prediction = self.predictions.predict(
            prompt,
            sampling and sampling.extra_args,
            request.max_tokens if has_limit else None,
            () if ids is None else ids,
            [getattr(sampling, "eos_token_id", None), *self._turn_ends],
        )
        reads_cache = self._by_cache or (self._chooser.reads_cache and self.caches)
        cached = self.cache.cached_tokens(request) if reads_cache else 0
        if self._by_cache:
            prediction = prediction._replace(is_long=prompt - cached > self.most_uncached)
        arrival, priority = self._clock.arrival(request.arrival_time), _priority_of(request)
        tier = priority, self._options.ttft_of(priority)
        handle = self._queue.arrive(
            arrival, prompt, prediction.is_long, prediction.tokens, cached, prediction.cues, *tier
        )
        passage = self._passages[request] = Passage(handle, prediction, priority, arrival)
        self._waiting[handle] = request
        self._monitor.arrived(passage)

    def before_step(self) -> None:
        """In most steps requests only decode, which a policy that reads no status need not hear of."""
        self._monitor.tick(self._clock.now(), self.has_failed)
        if self.recording:
            self.recording.tick()
        if self._awaiting_tokens:
            self._note_first_tokens()
        self._is_stepping = True
        if self._prefill_left or self._chooser.reads_status:
            self.open_batch()

    def after_step(self, step: Any) -> None:
        """`step` is what vLLM has scheduled."""
        self._is_stepping = False
        if self._speedometer:
            self._time(self._speedometer, step)
        if self._now is not None:
            self._now = None
            self._allocations.watch(False)
            self._tell_prompts_done()

    @_event
    def _time(self, speedometer: Speedometer, step: Any) -> None:
        prompt_tokens = 0 if self._now is None else sum(self._chunks.values())
        speedometer.scheduled(id(step), self._clock.now(), step.total_num_scheduled_tokens, prompt_tokens)

    @_event
    def step_ran(self, step: Any) -> None:
        if self._speedometer and (seconds := self._speedometer.completed(id(step), self._clock.now())):
            self._queue.set_speed(seconds)
            self._monitor.measured(seconds)

    @_event
    def open_batch(self) -> None:
        """Call this before vLLM can start or resume a request."""
        if self._now is not None or not self._is_stepping:
            return
        now = self._clock.now()
        self._chooser.before_batch(now, self._started)
        self._now, self._kv_at_opening = now, self.cache.used_tokens()
        self._allocations.decodes.clear()
        self._allocations.watch(True)
        self._chunks.clear()
        self._queue.begin_batch(now)

    @_event
    def choose(self) -> Any:
        """A request, or HOLD if none is to start in this step."""
        if self._now is None:
            return None
        self._tell_prompts_done()
        by_cache = self._by_cache if self._by_cache and self.has_free_block() else None
        if by_cache and not self._aside:  # a ranking that is drawn again would lose those
            for moved in by_cache.look_up():
                is_long = bool(self._queue.entries["predicted_class"][moved])
                self._monitor.change_class(self._passages[self._waiting[moved]], is_long)
        if (handle := self._chooser.choose(self._now)) is None:
            return None
        if by_cache and self._scheduler.running:
            handle = by_cache.spare_recent(handle, self._now)
        return HOLD if handle is None else self._waiting[handle]

    @property
    def may_hold(self) -> bool:
        return self._is_stepping and self._by_cache is not None

    @_event
    def upcoming(self, count: int) -> list[Any]:
        """The first so many, as the policy ranks them now."""
        now, listed = self._now or self._clock.now(), list[Any]()
        while len(listed) < count and (handle := self._chooser.choose(now)) is not None:
            listed.append(self._waiting[handle])
            self.set_aside(listed[-1])
        for request in reversed(listed):
            self.bring_back(request)
        return listed

    @_event
    def goes_before_the_waiting(self, preempted: Any) -> bool:
        return _priority_of(preempted) <= self._queue.priority_in_turn()

    @_event
    def set_aside(self, request: Any) -> None:
        if (passage := self._passages.get(request)) and passage.start is None:
            self._aside.add(passage.handle)
            self._queue.set_aside(passage.handle)
            self._chooser.pass_over(passage.handle)

    @_event
    def bring_back(self, request: Any) -> bool:
        """Returns whether it had been set aside."""
        passage = self._passages.get(request)
        if not (passage and passage.handle in self._aside):
            return False
        self._aside.remove(passage.handle)
        self._queue.bring_back(passage.handle)
        self._chooser.bring_back(passage.handle)
        return True

    @_event
    def _prefills(self, request: Any, tokens: int, hits: int) -> None:
        """The open batch computes `tokens` of a prompt, after `hits` that it has just found cached."""
        if (passage := self._passages.get(request)) and passage.start is None:
            self._start(request, passage, hits)
        self._preempted.discard(request)
        self._chunks[request], self._misfit = tokens, None
        self._prefill_left[request] = request.num_tokens - request.num_computed_tokens - hits - tokens
        if self._prefill_left[request] <= 0 < tokens:  # with none, it only loads KV from elsewhere
            del self._prefill_left[request]
            self._decoding.add(request)
            self._prompts_done += [request] * bool(passage)

    @_event
    def _refused(self, request: Any) -> None:
        self._misfit = request

    @_event
    def preempt(self, request: Any) -> None:
        """Under priorities, the victim may have its place in the open batch already."""
        if not self._stop_running(request):
            return
        self._preempted.add(request)
        if self._now is not None:
            self._chunks.pop(request, None)
            for listed in (self._allocations.decodes, self._prompts_done):
                listed[:] = [each for each in listed if each is not request]
        if passage := self._passages.get(request):
            self._queue.preempt(passage.handle)

    @_event
    def _note_first_tokens(self) -> None:
        for request in [each for each in self._awaiting_tokens if each.num_output_tokens]:
            self._awaiting_tokens.remove(request)
            self._passages[request].first_token = self._read_clock()

    @_event
    def leave(self, request: Any) -> None:
        """It has finished or been aborted, at any stage."""
        self._stop_running(request)
        self._preempted.discard(request)
        self._awaiting_tokens.discard(request)
        if (passage := self._passages.pop(request, None)) is None:
            return
        outcome, tokens = _outcome_of(request), request.num_output_tokens
        if passage.start is None:
            self._stop_waiting(passage)
            self._monitor.gave_up(passage)
        if passage.start is not None and outcome in ("finished", "capped"):
            self._queue.finish(passage.handle, tokens, outcome == "capped")
        else:
            self._queue.abort(passage.handle, tokens)
        if outcome == "finished":
            self._monitor.answered(passage, tokens)
        else:
            self.predictions.cut_short(passage.prediction)
        if self.recording:
            self.recording.add(request, passage, outcome, self._read_clock(), len(self._passages))

    def _start(self, request: Any, passage: Passage, hits: int) -> None:
        """A request has started once it has blocks."""
        wait = max(self._queue.state["now"] - passage.queued, 0.0)
        self._monitor.started(
            passage,
            wait,
            reorderings=next(iter(self._waiting)) != passage.handle,
            promotions=self._queue.start(passage.handle),
            guard_hits=wait >= (self._options.max_wait or math.inf),
        )
        self._stop_waiting(passage)
        passage.start, passage.cached_tokens = self._read_clock(), hits
        self._started += 1
        if self.recording:
            self._awaiting_tokens.add(request)

    @_event
    def _tell_prompts_done(self) -> None:
        for request in self._prompts_done:
            self._queue.prompt_done(self._passages[request].handle)
        self._prompts_done.clear()

    def _stop_waiting(self, passage: Passage) -> None:
        del self._waiting[passage.handle]
        self._chooser.forget(passage.handle)
        if self._by_cache:
            self._by_cache.forget(passage.handle)

    def _stop_running(self, request: Any) -> bool:
        if request not in self._decoding and request not in self._prefill_left:
            return False
        self._decoding.discard(request)
        self._prefill_left.pop(request, None)
        self._misfit = None
        return True

    def status(self) -> Status:
        cache, kv_used = self.cache, self.cache.used_tokens()
        budget = self._scheduler.max_num_scheduled_tokens
        decodes, prefill = len(self._allocations.decodes), sum(self._chunks.values())
        left_out = max(len(self._decoding) - len(self._decoding.intersection(self._chunks)) - decodes, 0)
        return Status(
            kv_used=kv_used if self._now is None else self._kv_at_opening,
            kv_capacity=cache.usable_blocks * cache.block_size,
            kv_safe=float(max(cache.usable_blocks - cache.watermark_blocks, 1) * cache.block_size),
            kv_planned=kv_used,
            token_budget=budget,
            decode_tokens=decodes,
            prefill_tokens=prefill,
            decoding=_seemingly_decoding(decodes, left_out, budget - decodes - prefill),
            running=len(self._scheduler.running),
            running_limit=self._running_limit,
            preempted=len(self._preempted),
            prefill_left=sum(self._prefill_left.values()),
            first_tokens=1,
            reserves_prompts=True,
        )

    def admission_possible(self) -> bool:
        is_blocked = self.resumes_first and self._misfit in self._preempted
        return len(self._scheduler.running) < self._running_limit and not is_blocked and self.has_free_block()

    def has_free_block(self) -> bool:
        return self.cache.free_blocks() > self.cache.watermark_blocks * bool(self._scheduler.running)

    def cached_tokens(self, handle: int) -> int:
        return self.cache.cached_tokens(self._waiting[handle])

    def look_up_harm(self, now: float) -> None:
        if self._by_cache:
            self._by_cache.look_up_harm(now)

    def waiting_handles(self) -> Iterable[int]:
        return itertools.filterfalse(self._aside.__contains__, self._waiting)

    def running(self) -> list[tuple[int, int]]:
        known = ((self._passages.get(request), request) for request in self._scheduler.running)
        return [(passage.handle, request.num_output_tokens) for passage, request in known if passage]


def _priority_of(request: Any) -> int:
    return max(-_LARGEST_PRIORITY, min(int(request.priority), _LARGEST_PRIORITY))


def _outcome_of(request: Any) -> str:
    """Stop strings are found in another process, which then aborts the request."""
    outcome = _OUTCOMES.get(request.status.name, "failed")
    may_have_stopped = request.num_output_tokens and getattr(request.sampling_params, "stop", None)
    return "finished" if outcome == "aborted" and may_have_stopped else outcome
