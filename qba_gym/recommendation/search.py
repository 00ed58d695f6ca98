"""The search for the best way to run a server, and the test of its result on other traffic."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qba_gym._progress import progress_bar
from qba_gym.baselines import FCFS
from qba_gym.evaluation.capacity import LastingSearch, check_target, warn_if_rate_given, with_slo
from qba_gym.evaluation.load_curve import LOWEST, LoadCurve
from qba_gym.evaluation.playing import check_runnable
from qba_gym.recommendation.advice import Option, Recommendation
from qba_gym.recommendation.setups import BUDGETS, Setup, default_policies, policies_to_try
from qba_gym.recommendation.traffic import Part, load_of, parts_of
from qba_gym.scenario import resolve
from qba_gym.workloads.source import Source

_ROUGH, _FINE = 1.02, 1.005  # the precision of a rate in the search, and in the report
_WORTHWHILE = 1.03  # a smaller gain is within the simulator's own error


def recommend(
    policies: Any = None, target: float = 0.9, *, progress: bool = True, **scenario: Any
) -> Recommendation:
    """The order of admission and the token budget under which a vLLM server carries most at `objective.slo`.

    It searches on one part of the traffic, and reports on another. `policies` are those to try beside FCFS,
    named as the plug-in names them. By default they are the main rules that suit the scenario.
    """
    target, given = check_target(target), with_slo(resolve(**scenario))
    warn_if_rate_given(scenario, "recommend")
    searched, reported = parts_of(given)
    is_list = isinstance(policies, Iterable) and not isinstance(policies, str | os.PathLike)
    listed = default_policies(searched.scenario) if policies is None else policies if is_list else [policies]
    rivals = {name: policy for each in listed for name, policy in policies_to_try(each) if policy != FCFS()}
    with warnings.catch_warnings(action="ignore"):
        for part in (searched, reported):
            check_runnable(rivals.values(), Source(part.scenario), part.seeds)

    current = Setup("fcfs", FCFS(), searched.scenario.engine.token_budget)
    plain = [current._replace(token_budget=each) for each in dict.fromkeys([current.token_budget, *BUDGETS])]
    with progress_bar("searching", len(plain) * (1 + len(rivals)), progress) as bar:
        rough = {setup: _search(setup, searched, target, _ROUGH) for setup in plain}
        plain.sort(key=lambda setup: -rough[setup].rate)
        others = [Setup(*rival, setup.token_budget) for rival in rivals.items() for setup in plain]
        finalists = [
            _best(
                [(setup, rough.get(setup) or _search(setup, searched, target, _ROUGH)) for setup in setups],
                bar.advance,
            )
            for setups in (plain, others)
            if setups
        ]
    return _report(list(dict.fromkeys([current, *finalists])), reported, target)


def _search(setup: Setup, part: Part, target: float, precision: float) -> LastingSearch:
    return LastingSearch(
        LoadCurve(setup.policy, setup.scenario(part.scenario), part.seeds), target, precision
    )


def _best(entrants: Sequence[tuple[Setup, LastingSearch]], on_each: Callable[[], None]) -> Setup:
    """Near ties go to the earlier one. If none attains the target, it is the one that comes closest."""
    best, rate = None, 0.0
    for setup, search in entrants:
        if search.beats(rate):
            best, rate = setup, search.rate
        on_each()
    return (
        best or max(entrants, key=lambda each: each[1].curve.attainment(each[1].curve.saturation * LOWEST))[0]
    )


def _report(setups: Sequence[Setup], part: Part, target: float) -> Recommendation:
    """Each setup must be clearly better than the simpler one that has been chosen so far."""
    searches = [_search(setup, part, target, _FINE) for setup in setups]
    options = tuple(
        Option(setup.name, setup.token_budget, setup.flags(part.scenario), search.result(searches[0]))
        for setup, search in zip(setups, searches, strict=True)
    )
    best = 0
    for index in range(1, len(searches)):
        best = index if _is_clearly_better(searches[index], searches[best]) else best
    return Recommendation(options[best], options[0], options, part.scenario.predictor.enabled, load_of(part))


def _is_clearly_better(rival: LastingSearch, holder: LastingSearch) -> bool:
    if holder.rate == 0 or rival.rate <= _WORTHWHILE * holder.rate:
        return rival.rate > _WORTHWHILE * holder.rate
    return rival.doubt.against(holder.doubt).around(rival.rate / holder.rate)[0] > 1
