"""The ways to run a server that are tried, and the flags for each."""

import os
import shlex
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from qba_gym._checks import InputError
from qba_gym._files import as_path
from qba_gym.agents import store
from qba_gym.agents.serving import SECTION, limit_flags, model_word, order_flags
from qba_gym.baselines import FCFS, Deadline, names
from qba_gym.baselines.base import Baseline, labels_of
from qba_gym.baselines.running import needs_classes
from qba_gym.envs.agent import Agent, Policy, labels_for
from qba_gym.scenario import Engine, Predictor, Scenario, limits_of, resolve
from qba_gym.scenario.sections import has_ttft_limit, labelling_of, ranks_requests, tier_ttft
from qba_gym.scenario.timing import has_measured
from qba_gym.traffic.holdout import unseen_by
from qba_gym.traffic.source import Source
from qba_gym.vllm.plan import AGING_WINDOW, default_max_wait, plan_from, policy_named

_BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16384)
_SMALLEST_THRESHOLD = 128
_SHARES = (0.6, 0.3, 0.15)
# The settings that are tried for a rule that is named without any.
_SETTINGS = {
    "deadline": [
        f"{each}cache_weight=1" for each in ("urgency=2,", "share=0.85,urgency=2,", "", "share=0.7,")
    ],
    "hrrn": ["", "exponent=2"],
    "least-work": ["", "exponent=0.75,long_weight=1,cache_weight=1,fit_weight=2"],
    "qba": ["", "k=2", "k=14"],
    "aa": ["", "gamma=0.95"],
}


class Setup(NamedTuple):
    name: str  # as the plug-in reads it
    policy: Policy
    token_budget: int
    long_prefill_tokens: int
    labels: tuple[tuple[str, Any], ...] = ()  # settings of the predictor

    def within(self, limits: "Setup") -> "Setup":
        """The same order, under the other's limits on a batch."""
        return self._replace(token_budget=limits.token_budget, long_prefill_tokens=limits.long_prefill_tokens)

    def without_plug_in(self) -> "Setup":
        return Setup("fcfs", FCFS(), self.token_budget, self.long_prefill_tokens)

    def scenario(self, base: Scenario) -> Scenario:
        own = labels_for(self.policy, base) if isinstance(self.policy, Agent) else labels_of(self.policy)
        predictor = dict(self.labels) | own
        is_by_cache = predictor.get("long_by", base.predictor.long_by) == "cache"
        engine = {
            "token_budget": self.token_budget,
            "long_prefill_tokens": self.long_prefill_tokens,
            "max_running": min(limits_of(base.engine).running, self.token_budget),
            "max_wait": base.engine.max_wait or default_max_wait(self.policy, is_by_cache),
        }
        return resolve(base, engine=engine, predictor=predictor)

    def flags(self, base: Scenario) -> str:
        scenario = self.scenario(base)
        needs_plug_in = self.policy != FCFS() or scenario.engine.tier_quota
        options = self._options(scenario) if needs_plug_in else None
        return shlex.join([*limit_flags(scenario.engine), *order_flags(scenario.engine, options)])

    def _options(self, scenario: Scenario) -> dict[str, Any]:
        """All that the plug-in needs to act as in the simulation."""
        engine, predictor, slo = scenario.engine, scenario.predictor, scenario.objective.slo
        options: dict[str, Any] = {"policy": self.name}
        if engine.max_wait:
            options["max_wait"] = engine.max_wait
        if engine.tier_quota:
            options["tier_quota"] = engine.tier_quota
        options |= {"long_by": predictor.long_by, "fallback": "learned" if predictor.learned else "none"}
        if predictor.long_by == "cache":
            options["protect_cache"] = engine.protect_cache
        elif ranks_requests(predictor):
            options["long_share"] = labelling_of(predictor).long_share
        elif predictor.enabled:
            options["long_tokens"] = scenario.workload.long_tokens
        if isinstance(self.policy, Agent):
            options.setdefault("long_share", None)
        if isinstance(self.policy, Deadline | Agent):  # None overrides an agent's own
            options["ttft"] = slo and slo.ttft
            if (own := tier_ttft(scenario.objective)) or isinstance(self.policy, Agent):
                options["tier_ttft"] = own or None
            options["time_per_prompt_token"] = float(f"{limits_of(engine).time_per_prompt_token:.4g}")
        if engine.aging_window or isinstance(self.policy, Agent):
            options["aging_window"] = engine.aging_window or AGING_WINDOW
        return options


def serve_command(engine: Engine, flags: str) -> str:
    return f"vllm serve {shlex.quote(model_word(engine))} {flags}"


def current_setup(engine: Engine) -> Setup:
    return Setup("fcfs", FCFS(), engine.token_budget, engine.long_prefill_tokens or 0)


def as_served(scenario: Scenario, policies: Iterable[Policy] = ()) -> Source:
    """On one server that knows only what a real one could, at any rate. These policies have not seen it."""
    source = unseen_by(policies, Source(resolve(scenario, workload={"rate": 1}, fleet={"replicas": 1})))
    return source if _has_predictor(source) else source.labelled(enabled=False)


def _has_predictor(source: Source) -> bool:
    """On generated traffic a simulated scheduler is told the true classes, which no real one is."""
    predictor = source.scenario.predictor
    is_logged = source.windows and "predicted_long" in source.windows.names
    has_labels = predictor.long_by == "response" and (is_logged or predictor != Predictor())
    return source.has_lengths or (predictor.enabled and bool(has_labels))


def limits_to_try(engine: Engine, pinned: Collection[str]) -> tuple[list[Setup], list[Setup]]:
    """FCFS at each token budget, and then with long-prefill thresholds."""
    current = current_setup(engine)
    budgets = dict.fromkeys([current.token_budget, *(() if "token_budget" in pinned else _BUDGETS)])
    plain = [current._replace(token_budget=budget) for budget in budgets]
    parts = () if current.long_prefill_tokens or "long_prefill_tokens" in pinned else (2, 8)
    capped = [
        each._replace(long_prefill_tokens=each.token_budget // part) for each in plain for part in parts
    ]
    capped = [setup for setup in capped if setup.long_prefill_tokens >= _SMALLEST_THRESHOLD]
    if engine.is_roofline or not engine.fit:
        return plain, capped
    # Below its knee tokens cost nothing, so a small batch can look several times faster than a GPU is.
    warnings.warn(
        'this calibration has the timing "knee", which holds only near the token budgets that were measured, '
        "so no others are tried; calibrate again to search them all",
        stacklevel=3,
    )
    measured = [setup for setup in plain if setup == current or is_measured(setup, engine)]
    return measured, [setup for setup in capped if is_measured(setup, engine)]


def is_measured(setup: Setup, engine: Engine) -> bool:
    fit = engine.fit
    return fit is None or (has_measured(fit, setup.token_budget) and has_measured(fit, chunk_of(setup)))


def chunk_of(limits: Any) -> int:
    """The most of one prompt that a batch takes, under a setup or an option."""
    return min(limits.long_prefill_tokens or limits.token_budget, limits.token_budget)


def default_policies(scenario: Scenario) -> list[str]:
    """The likeliest winners come first, so that few of the others need a search."""
    by_length = ["shortest-prompt", "hrrn", "least-work"]
    return ["deadline"] * has_ttft_limit(scenario.objective) + by_length + ["qba", "psf"]


def named_policies(policies: Any, usual: list[str]) -> dict[str, Policy]:
    """Those to try beside FCFS."""
    is_list = isinstance(policies, Iterable) and not isinstance(policies, str | os.PathLike)
    listed = usual if policies is None else policies if is_list else [policies]
    return {name: policy for each in listed for name, policy in policies_to_try(each) if policy != FCFS()}


def orders_to_try(named: Mapping[str, Policy], source: Source, with_all_labels: bool = True) -> list[Setup]:
    """Under the server's present limits."""
    current, orders = current_setup(source.scenario.engine), []
    for name, policy in named.items():
        tried = labels_to_try(source) if needs_classes(policy) and with_all_labels else [()]
        for labels in [_saved_labels(name, source.scenario)] if isinstance(policy, Agent) else tried:
            orders.append(current._replace(name=name, policy=policy, labels=labels))
    return orders


def _saved_labels(agent: str, scenario: Scenario) -> tuple[tuple[str, Any], ...]:
    """The classes that the plug-in gives an agent, unless its user has chosen others."""
    served = plan_from({SECTION: {"policy": agent}}).options
    is_chosen = {"long_by", "long_share"} & scenario.predictor.model_fields_set
    is_possible = served.long_by == "size" or (served.long_by == "cache" and scenario.engine.prefix_caching)
    if is_chosen or not is_possible:
        return ()
    return ("long_by", served.long_by), ("long_share", served.long_share)


def labels_to_try(source: Source) -> list[tuple[tuple[str, Any], ...]]:
    """For a rule that goes by classes: the scenario's own, and others wherever its user has left a choice."""
    predictor = source.scenario.predictor
    if predictor.long_share is not None or predictor.long_by == "cache":
        return [()]
    is_by_size = predictor.long_by == "size" and (
        predictor.learned or "long_by" in predictor.model_fields_set
    )
    kinds = ["size", "response"] if source.has_lengths and not is_by_size else ["size"]
    own = [()] if predictor.enabled and not ranks_requests(predictor) else []
    return [*own, *((("long_by", kind), ("long_share", share)) for kind in kinds for share in _SHARES)]


def policies_to_try(given: Any) -> Iterator[tuple[str, Policy]]:
    """Each with the name that the plug-in reads."""
    if isinstance(given, Baseline) and type(given) in map(type, names.BASELINES.values()):
        policy_named(text := names.text_of(given))  # refuses what no server can run
        yield text, given  # itself, since a tuned rule knows the requests that it learned from
        return
    if isinstance(given, os.PathLike):
        texts = [os.fspath(as_path(given).absolute())]
    elif isinstance(given, str):
        texts = [f"{given}:{settings}".rstrip(":") for settings in _SETTINGS.get(given.lower(), [""])]
    else:
        raise InputError(
            f"a server cannot be told to run {given!r:.80}; give a baseline, an agent's name or folder, or "
            "module:function for a Priority"
        )
    for text in texts:
        policy = policy_named(text)
        is_folder = isinstance(policy, Agent) and text not in store.shipped_names()
        yield os.fspath(as_path(text).absolute()) if is_folder else text, policy
