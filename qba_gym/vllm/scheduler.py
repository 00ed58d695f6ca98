"""vLLM's scheduler, with its waiting queue replaced."""

import inspect
import time
from collections.abc import Callable
from typing import Any

from qba_gym._checks import InputError, MissingExtraError
from qba_gym.vllm.plan import log, plan_from, refuse_conflicts, warn_of_limits

_REMEDY = "install vLLM 0.35, against which qba-gym is tested, or leave out --scheduler-cls"

try:
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.request_queue import RequestQueue
    from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler

    from qba_gym.vllm.follower import Follower
    from qba_gym.vllm.waiting import Waiting
except ImportError as error:
    raise MissingExtraError(f"qba_gym.vllm.Scheduler cannot import vLLM ({error}); {_REMEDY}") from error

# What is called or replaced only once requests come, with the arguments that it must begin with.
_RELIED_ON = {
    "schedule": (),
    "update_from_output": ("scheduler_output",),
    "_free_request": ("request",),
    "kv_cache_manager.allocate_slots": ("request", "num_new_tokens", "num_new_computed_tokens"),
    "kv_cache_manager.block_pool.get_cached_block": ("block_hash", "kv_cache_group_ids"),
    "kv_cache_manager.block_pool.get_new_blocks": ("num_blocks",),
    "kv_cache_manager.block_pool.reset_prefix_cache": (),
    "kv_cache_manager.block_pool.touch": ("blocks",),
    "kv_cache_manager.coordinator.find_longest_cache_hit": ("block_hashes", "max_cache_hit_length"),
}


class Scheduler(AsyncScheduler):
    """Admits waiting requests in the order of the policy in `--additional-config`, and changes nothing else.

    `clock` returns the time on the scale of vLLM's arrival times.
    """

    clock: Callable[[], float] = staticmethod(time.time)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        plan = plan_from(self.vllm_config.additional_config)
        refuse_conflicts(self, plan)
        if not self.scheduler_config.async_scheduling:
            _undo_async(self)
        try:
            _check_interface(self)
            self._follower = Follower(plan, self, self._read_clock)
            self._policy_queue = Waiting(self._follower, plan)
            warn_of_limits(self, plan, self._follower.cache.is_plain)
        except (AttributeError, TypeError) as error:
            raise InputError(f"this vLLM's scheduler has changed ({error}); {_REMEDY}") from error
        self.waiting: Any = _tallied(self._policy_queue, self)
        log.info("qba-gym: admitting with %s", plan.options.model_dump_json())

    def schedule(self, *arguments: Any, **keywords: Any) -> Any:
        self._policy_queue.choose_again()
        self._follower.before_step()
        output = super().schedule(*arguments, **keywords)
        self._follower.after_step(output)
        return output

    def update_from_output(self, scheduler_output: Any, *arguments: Any, **keywords: Any) -> Any:
        self._follower.step_ran(scheduler_output)
        return super().update_from_output(scheduler_output, *arguments, **keywords)

    def _free_request(self, request: Any, *arguments: Any, **keywords: Any) -> Any:
        self._follower.leave(request)
        return super()._free_request(request, *arguments, **keywords)

    def _handle_stopped_request(self, request: Any) -> bool:
        if request.resumable:  # each turn of a streaming session is a request of its own
            self._follower.leave(request)
        return bool(super()._handle_stopped_request(request))

    def shutdown(self) -> None:
        self._follower.close()
        super().shutdown()

    def _read_clock(self) -> float:
        """Read off the class, a plain function that replaced `clock` is not bound to the scheduler."""
        return (vars(self).get("clock") or type(self).clock)()


def _undo_async(scheduler: Any) -> None:
    """vLLM takes one class for both modes, and its async steps break speculative decoding in the other."""
    for name in vars(AsyncScheduler):
        if not name.startswith("__") and inspect.isfunction(plain := getattr(SyncScheduler, name, None)):
            setattr(scheduler, name, plain.__get__(scheduler))


def _tallied(queue: Waiting, scheduler: Any) -> Any:
    """Wrapped as vLLM's own queue is, if the server keeps statistics of waiting work."""
    tally = getattr(scheduler, "queued_workload_tally", None)
    return queue if tally is None else type(scheduler.waiting)(queue, tally)


def _check_interface(scheduler: Any) -> None:
    if not isinstance(scheduler.waiting, RequestQueue):
        raise TypeError("its waiting queue is no RequestQueue")
    for path, expected in _RELIED_ON.items():
        found: Any = super(Scheduler, scheduler) if "." not in path else scheduler
        for name in path.split("."):
            found = getattr(found, name)
        if tuple(inspect.signature(found).parameters)[: len(expected)] != expected:
            raise TypeError(f"{path} takes other arguments")
