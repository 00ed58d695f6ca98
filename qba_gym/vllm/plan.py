"""The plug-in's settings, the policy that they name, and the features of vLLM that it refuses or warns of."""

import logging
import math
import pkgutil
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from qba_gym._checks import Count, InputError, NonNegative, Positive, Settings, Share
from qba_gym.agents import store
from qba_gym.agents.serving import SECTION
from qba_gym.baselines import (
    FCFS,
    HRRN,
    QBA,
    Deadline,
    Pinning,
    Priority,
    SessionCap,
    ShortestPredicted,
    names,
)
from qba_gym.baselines.base import Baseline, setting_of
from qba_gym.baselines.priority import takes
from qba_gym.baselines.running import needs_classes
from qba_gym.envs.agent import Agent, Policy, routes
from qba_gym.scenario import OrNone, Predictor
from qba_gym.scenario.engine import PROTECT_CACHE
from qba_gym.scheduling.rules import reads_fit

log = logging.getLogger("vllm.qba_gym")  # under vLLM's own, so that the server's log shows it

AGING_WINDOW, MAX_WAIT, LONG_TOKENS = 5000, 60.0, 400.0
_EXAMPLE = """--additional-config '{"qba_gym": {"policy": "qba"}}'"""


class Options(Settings):
    """The section of `--additional-config`. Times are in seconds."""

    policy: str
    max_wait: OrNone[Positive] = None
    long_tokens: NonNegative = LONG_TOKENS
    long_by: Literal["response", "size", "cache"] = "size"
    protect_cache: NonNegative = PROTECT_CACHE
    long_share: OrNone[Share] = None
    fallback: Literal["max_tokens", "learned", "none"] = "learned"
    ttft: OrNone[Positive] = None
    tier_ttft: OrNone[dict[int, OrNone[Positive]]] = None  # by priority, in place of `ttft`
    time_per_prompt_token: OrNone[NonNegative] = None  # or else it is measured
    aging_reference: Literal["history", "queue"] = "history"
    aging_window: Annotated[Count, Field(le=1_000_000)] = AGING_WINDOW
    tier_quota: OrNone[Count] = None
    record: OrNone[str] = None
    record_megabytes: Positive = 1000.0

    @property
    def predictor(self) -> Predictor:
        """As a scenario says it."""
        return Predictor(learned=self.fallback == "learned", long_by=self.long_by, long_share=self.long_share)

    @property
    def has_ttft(self) -> bool:
        return bool(self.ttft) or any((self.tier_ttft or {}).values())

    def ttft_of(self, priority: int) -> float:
        return (self.tier_ttft or {}).get(priority, self.ttft) or math.inf

    @property
    def has_cutoff(self) -> bool:
        """Whether a length that a client names is held against `long_tokens`, and not ranked."""
        return self.long_by == "response" and self.long_share is None


class Plan(NamedTuple):
    policy: Policy
    options: Options  # with the defaults that suit the policy


def plan_from(additional_config: Any) -> Plan:
    given = additional_config.get(SECTION) if isinstance(additional_config, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(given.get("policy"), str):
        raise InputError(f"qba_gym.vllm.Scheduler needs a policy; add {_EXAMPLE}")
    policy = policy_named(given["policy"])
    saved = _saved_with(given["policy"]) if isinstance(policy, Agent) else {}
    by_cache = (
        given.get("long_by", "cache" if isinstance(policy, Pinning) else saved.get("long_by")) == "cache"
    )
    learns = isinstance(policy, ShortestPredicted) if by_cache else _reads_predictions(policy)
    usual = {
        "max_wait": default_max_wait(policy, by_cache),
        "fallback": "learned" if learns else "none",
        "long_by": "cache" if by_cache else "response" if "long_tokens" in given else "size",
    }
    if by_cache and saved.get("long_by") != "cache":  # the agent's own were for other classes
        saved = {name: value for name, value in saved.items() if name not in ("long_share", "max_wait")}
    options = Options(**{**usual, **saved, **given, **_share_of(policy, given)})
    if options.predictor.long_by != "cache" and (isinstance(policy, Pinning) or "protect_cache" in given):
        raise InputError(
            f'pinning and protect_cache need classes by cache; set "long_by": "cache" in "{SECTION}"'
        )
    if isinstance(policy, Deadline) and not options.has_ttft:
        raise InputError(f'deadline needs a limit on the time to first token; add "ttft": 5 to "{SECTION}"')
    if "long_tokens" in given and not options.has_cutoff:
        log.warning("qba-gym: long_tokens has no effect, since a share of recent requests is long; remove it")
    return Plan(policy, options)


def _reads_predictions(policy: Policy) -> bool:
    if not isinstance(policy, Baseline) or isinstance(policy, Priority | ShortestPredicted):
        return True
    setting = setting_of(policy)
    return needs_classes(policy) or setting.long_weight != 1 or setting.work_exponent != 0


def _share_of(policy: Policy, given: Mapping[str, Any]) -> dict[str, float]:
    if (share := getattr(policy, "long_share", None)) is None:
        return {}
    if given.get("long_share", share) != share:
        raise InputError(
            f'{given["policy"]} has its own long_share, and "{SECTION}" gives {given["long_share"]!r:.40}; '
            "remove one of the two"
        )
    return {"long_share": share}


def default_max_wait(policy: Policy, by_cache: bool = False) -> float | None:
    """None where a request that waits long enough goes first in any case, whatever other clients claim."""
    if by_cache:  # a guard would start long requests over the recent blocks that these classes protect
        return None
    is_mild = isinstance(policy, HRRN) and policy.exponent <= 1 <= policy.long_weight
    return None if is_mild or isinstance(policy, FCFS | QBA) else MAX_WAIT


def policy_named(text: str) -> Policy:
    """A baseline, a shipped agent, an agent's folder, or `module:function` for a Priority."""
    is_import = re.fullmatch(r"[\w.]+:[\w.]+", text) and not (
        names.names_a_baseline(text) or store.is_agent(text)
    )
    otherwise = "an agent's folder or module:function"
    policy = _imported(text) if is_import else store.policy_named(text, otherwise, is_for_vllm=True)
    if isinstance(policy, Baseline) and policy.oracle:
        raise InputError(f"{text} is an oracle, which needs lengths that no server knows; choose another")
    if isinstance(policy, SessionCap):
        raise InputError(f"{text} needs to know sessions, which vLLM does not; choose another, such as qba")
    if routes(policy):
        raise InputError(f"{text} is a router, and a server needs a scheduler; choose one such as hrrn")
    return policy


def _imported(text: str) -> Baseline:
    try:
        found = pkgutil.resolve_name(text)
    except (AttributeError, ImportError, SystemExit, ValueError) as error:
        raise InputError(f"cannot import {text} ({error}); put its folder on PYTHONPATH") from None
    if isinstance(found, type):
        raise InputError(f"{text} is a class; name a function of (waiting, now), or a baseline such as hrrn")
    policy = found if isinstance(found, Baseline) else Priority(found)
    if isinstance(policy, Priority) and not (takes(policy.fn, 2) or takes(policy.fn, 3)):
        raise InputError(f"{text} cannot be called as fn(waiting, now); give it those two arguments")
    return policy


def _saved_with(name: str) -> dict[str, Any]:
    scenario = store.trained_on(name)
    terms = store.served_with(name)
    terms.pop("time_per_prompt_token", None)  # of the server that it was trained on
    if scenario:
        terms["aging_reference"] = scenario.engine.aging_reference
    # No server knows the true classes, so an agent that was told them gets the usual ones, as on a trace.
    was_told = scenario and scenario.workload.trace is None and scenario.predictor == Predictor()
    if not was_told:
        terms.setdefault("long_by", "response")  # which terms leave unsaid
    if scenario and scenario.predictor.long_by == "size" and not scenario.predictor.enabled:
        terms["fallback"] = "none"  # its classes went by the prompt alone
    return terms


def refuse_conflicts(scheduler: Any, plan: Plan) -> None:
    if getattr(scheduler, "cache_aware_window", 0):
        raise InputError("--cache-aware-admission-window and --scheduler-cls both set the order; remove one")
    if getattr(scheduler.vllm_config, "diffusion_config", None) is not None:
        raise InputError("a diffusion model needs vLLM's own scheduler for it; leave out --scheduler-cls")
    if plan.options.long_by == "cache" and not scheduler.kv_cache_manager.enable_caching:
        raise InputError('classes by cache need prefix caching; turn that on, or set "long_by" to "size"')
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
