"""The search for the best way to run a server, and the test of its result on other traffic."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qba_gym._display import progress_bar
from qba_gym.baselines import FCFS
from qba_gym.baselines.running import needs_classes
from qba_gym.experiments.playing import check_runnable
from qba_gym.scenario import Engine, Scenario, resolve
from qba_gym.scenario.timing import has_measured
from qba_gym.sizing.advice import Option, Recommendation
from qba_gym.sizing.capacity import Search, check_target, warn_if_rate_given, with_slo
from qba_gym.sizing.fleets import size_fleet
from qba_gym.sizing.load_curve import LOWEST, LoadCurve
from qba_gym.sizing.parts import Part, at_own_pace, load_of, parts_of
from qba_gym.sizing.setups import BUDGETS, Setup, chunk_of, default_policies, labels_to_try, policies_to_try
from qba_gym.traffic.source import Source

_ROUGH, _FINE = 1.02, 1.005  # the precision of a rate in the search, and in the report
_WORTHWHILE = 1.03  # a smaller gain is within the simulator's own error
_SMALLEST_THRESHOLD = 128


def recommend(
    policies: Any = None, target: float = 0.9, *, progress: bool = True, **scenario: Any
) -> Recommendation:
    """The order and the limits on a batch under which a vLLM server carries most at `objective.slo`.

    It searches on one part of the traffic, and reports on another. `policies` are those to try beside FCFS,
    named as the plug-in names them. By default they are the main rules that suit the scenario. A
    `token_budget` or `long_prefill_tokens` that is given in the dict `engine` is left as it is. For a trace
    with times, it also finds how many `replicas` that needs at its own pace, and behind which router.
    """
    target, given = check_target(target), with_slo(resolve(**scenario))
    warn_if_rate_given(scenario, "recommend")
    searched, reported = parts_of(given)
    is_list = isinstance(policies, Iterable) and not isinstance(policies, str | os.PathLike)
    listed = default_policies(searched.scenario) if policies is None else policies if is_list else [policies]
    named = {name: policy for each in listed for name, policy in policies_to_try(each) if policy != FCFS()}
    with warnings.catch_warnings(action="ignore"):
        for part in (searched, reported):
            check_runnable(named.values(), source := Source(part.scenario), part.seeds)
    rivals: list[dict[str, Any]] = [
        {"name": name, "policy": policy} for name, policy in named.items() if not needs_classes(policy)
    ]
    by_class: list[dict[str, Any]] = [
        {"name": name, "policy": policy, "labels": labels}
        for name, policy in named.items()
        if needs_classes(policy)
        for labels in labels_to_try(source)
    ]

    engine = searched.scenario.engine
    # An `Engine` describes the whole server, and so does not say what its user chose.
    pinned = {*scenario["engine"]} if isinstance(scenario.get("engine"), Mapping) else set()
    current = Setup("fcfs", FCFS(), engine.token_budget, engine.long_prefill_tokens or 0)
    budgets = dict.fromkeys([current.token_budget, *(() if "token_budget" in pinned else BUDGETS)])
    plain = [current._replace(token_budget=budget) for budget in budgets]
    caps = [] if current.long_prefill_tokens or "long_prefill_tokens" in pinned else _with_thresholds(plain)
    steps = (
        (len(plain) + len(caps)) * (1 + bool(named))
        + len(plain) * (len(rivals) + bool(by_class))
        + len(by_class)
    )
    with progress_bar("searching", steps, progress) as bar:
        contest = _Contest(searched, target, bar.advance)
        plain.sort(key=lambda setup: -contest.search(setup).rate)  # so that few of the others need a search
        finalists = [contest.best(caps, holder=contest.best(plain))]
        if by_class:  # they are many, so only the best on FCFS's limits is tried on others
            first = contest.best([finalists[0]._replace(**rival) for rival in by_class])
            rivals.append({"name": first.name, "policy": first.policy, "labels": first.labels})
        if rivals:
            limits = dict.fromkeys([*finalists, *plain])
            entrants = [setup._replace(**rival) for rival in rivals for setup in limits]
            leader = contest.best(entrants)
            best = contest.best(
                [cap._replace(name=leader.name, policy=leader.policy, labels=leader.labels) for cap in caps],
                leader,
            )
            if _is_unmeasured(best, engine) and (
                known := [each for each in entrants if not _is_unmeasured(each, engine)]
            ):
                finalists.append(contest.best(known))
            finalists.append(best)
    return _report(list(dict.fromkeys([current, *finalists])), given, reported, target)


def _with_thresholds(plain: Sequence[Setup]) -> list[Setup]:
    listed = (
        setup._replace(long_prefill_tokens=setup.token_budget // part) for setup in plain for part in (2, 8)
    )
    return [setup for setup in listed if setup.long_prefill_tokens >= _SMALLEST_THRESHOLD]


def _is_unmeasured(setup: Setup, engine: Engine) -> bool:
    fit = engine.fit
    return fit is not None and not (
        has_measured(fit, setup.token_budget) and has_measured(fit, chunk_of(setup))
    )


def _search(setup: Setup, part: Part, target: float, precision: float) -> Search:
    return Search(LoadCurve(setup.policy, setup.scenario(part.scenario), part.seeds), target, precision)


class _Contest:
    def __init__(self, part: Part, target: float, on_each: Callable[[], None]) -> None:
        self.search = functools.cache(lambda setup: _search(setup, part, target, _ROUGH))
        self._on_each = on_each

    def best(self, entrants: Sequence[Setup], holder: Setup | None = None) -> Setup:
        """Near ties go to the earlier one. If none attains the target, it is the one that comes closest."""
        best, rate = holder, _WORTHWHILE * self.search(holder).rate if holder else 0.0
        for setup in entrants:
            if self.search(setup).beats(rate):
                best, rate = setup, self.search(setup).rate
            self._on_each()
        curves = {setup: self.search(setup).curve for setup in entrants}
        return best or max(
            curves, key=lambda setup: curves[setup].attainment(curves[setup].saturation * LOWEST)
        )


def _report(setups: Sequence[Setup], given: Scenario, part: Part, target: float) -> Recommendation:
    """Each setup must be clearly better than the simpler one that has been chosen so far."""
    searches = {setup: _search(setup, part, target, _FINE) for setup in setups}
    current = best = setups[0]
    fcfs = max(
        (searches[setup] for setup in setups if setup.name == current.name), key=lambda each: each.rate
    )
    options = {
        setup: Option(
            *(setup.name, setup.token_budget, setup.flags(part.scenario), search.result(searches[current])),
            *(setup.long_prefill_tokens, search.gain_over(fcfs)),
        )
        for setup, search in searches.items()
    }
    for setup in setups[1:]:
        best = setup if _is_clearly_better(searches[setup], searches[best]) else best
    top, engine = max(setups, key=lambda setup: searches[setup].rate), part.scenario.engine
    top = top if searches[top].rate > _WORTHWHILE * searches[best].rate else best
    needs_measuring = _is_unmeasured(top, engine) or bool(engine.fit and engine.fit.is_estimate)
    load, sure = (
        load_of(part),
        [best, *(each for each in setups if not _is_unmeasured(each, engine)), current],
    )
    can_size = load.peak and searches[best].rate
    return Recommendation(
        *(
            options[best],
            options[current],
            tuple(options.values()),
            part.scenario.predictor.enabled and not part.scenario.predictor.learned,
            load,
        ),
        _sizing=size_fleet(at_own_pace(given, part), sure, target, load.window) if can_size else None,
        _learns=part.scenario.predictor.learned,
        to_measure=options[top] if needs_measuring else None,
    )


def _is_clearly_better(rival: Search, holder: Search) -> bool:
    """Beyond the luck of the traffic, and under every timing that the engine's fit allows."""
    if rival.rate <= _WORTHWHILE * holder.rate:
        return False
    return (
        rival.gain_over(holder).low > 0
        if holder.rate
        else bool(np.isfinite(rival.doubt.by_alternative).all())
    )
