"""The plug-in's settings, and the policy that they name."""

import logging
import pkgutil
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from qba_gym._checks import Count, InputError, NonNegative, Positive, Settings, Share
from qba_gym.agents import store
from qba_gym.baselines import FCFS, HRRN, QBA, Deadline, Priority, names
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.priority import takes
from qba_gym.policies.agent import Agent, Policy, routes
from qba_gym.scenario import OrNone, Predictor
from qba_gym.scenario.sections import ranks_requests

log = logging.getLogger("vllm.qba_gym")  # under vLLM's own, so that the server's log shows it

SECTION = "qba_gym"
AGING_WINDOW, MAX_WAIT, LONG_TOKENS = 5000, 60.0, 400.0
_EXAMPLE = """--additional-config '{"qba_gym": {"policy": "qba", "long_by": "size"}}'"""


class Options(Settings):
    """The section of `--additional-config`. Times are in seconds."""

    policy: str
    max_wait: OrNone[Positive] = None
    long_tokens: NonNegative = LONG_TOKENS
    long_by: Literal["response", "size"] = "response"
    long_share: OrNone[Share] = None
    fallback: Literal["max_tokens", "learned", "none"] = "max_tokens"
    ttft: OrNone[Positive] = None
    time_per_prompt_token: NonNegative = 0.0
    aging_window: Annotated[Count, Field(le=1_000_000)] = AGING_WINDOW
    tier_quota: OrNone[Count] = None
    record: OrNone[str] = None
    record_megabytes: Positive = 1000.0

    @property
    def predictor(self) -> Predictor:
        """As a scenario says it."""
        return Predictor(learned=self.fallback == "learned", long_by=self.long_by, long_share=self.long_share)


class Plan(NamedTuple):
    policy: Policy
    options: Options  # with the defaults that suit the policy


def plan_from(additional_config: Any) -> Plan:
    given = additional_config.get(SECTION) if isinstance(additional_config, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(given.get("policy"), str):
        raise InputError(f"qba_gym.vllm.Scheduler needs a policy; add {_EXAMPLE}")
    policy = policy_named(given["policy"])
    saved = _saved_with(given["policy"]) if isinstance(policy, Agent) else {}
    options = Options(**{"max_wait": default_max_wait(policy), **saved, **given})
    if isinstance(policy, Deadline) and options.ttft is None:
        raise InputError(f'deadline needs a limit on the time to first token; add "ttft": 5 to "{SECTION}"')
    if "long_tokens" in given and ranks_requests(options.predictor):
        log.warning("qba-gym: long_tokens has no effect, since a share of recent requests is long; remove it")
    return Plan(policy, options)


def default_max_wait(policy: Policy) -> float | None:
    """None where a request that waits long enough goes first in any case, whatever other clients claim."""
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
    if scenario and scenario.engine.aging_reference != "history":
        log.warning("qba-gym: %s was trained with aging by the queue, but here it goes by recent waits", name)
    return store.served_with(name)
