"""What the plug-in refuses or warns of at start-up, among vLLM's other features."""

from typing import Any

from qba_gym._checks import InputError
from qba_gym.baselines import FCFS
from qba_gym.baselines.base import setting_of
from qba_gym.policies.agent import Agent
from qba_gym.scheduling.state import reads_fit
from qba_gym.vllm.plan import Plan, log


def refuse_conflicts(scheduler: Any, plan: Plan) -> None:
    if getattr(scheduler, "cache_aware_window", 0):
        raise InputError("--cache-aware-admission-window and --scheduler-cls both set the order; remove one")
    if getattr(scheduler.vllm_config, "diffusion_config", None) is not None:
        raise InputError("a diffusion model needs vLLM's own scheduler for it; leave out --scheduler-cls")
    if plan.options.tier_quota and not is_by_priority(scheduler):
        raise InputError("tier_quota needs priorities; add --scheduling-policy priority, or remove it")


def warn_of_limits(scheduler: Any, plan: Plan, has_plain_cache: bool) -> None:
    policy, options = plan
    if scheduler.lora_config and options.max_wait:
        log.warning(
            "qba-gym: max_wait does not hold for a request whose LoRA adapter has no free slot, since vLLM "
            "passes over it; raise --max-loras to the number of adapters in use"
        )
    if not has_plain_cache and (isinstance(policy, Agent) or reads_fit(setting_of(policy))):
        log.warning(
            "qba-gym: this model has several KV cache groups or a sliding window, so %s misjudges the KV in "
            "use and which requests fit; choose a rule that does not read those, such as qba or hrrn",
            options.policy,
        )
    limits = ("max_num_inflight_kv_loads", "max_async_kv_loads_per_step")
    has_own_queue = scheduler.connector and any(
        getattr(scheduler.scheduler_config, name, 0) for name in limits
    )
    if has_own_queue and (policy != FCFS() or options.record):
        log.warning(
            "qba-gym: with a limit on KV loads, requests that may load KV wait in a queue of vLLM's own, so "
            "they are neither ordered nor recorded; remove that limit to include them"
        )


def is_by_priority(scheduler: Any) -> bool:
    return bool(scheduler.scheduler_config.policy == "priority")
