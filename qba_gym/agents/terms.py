"""The settings that give an agent's observations their meaning, by the plug-in's names for them."""

from collections.abc import Sequence
from typing import Any

from qba_gym.scenario import Scenario, limits_of


def terms_of(scenario: Scenario) -> dict[str, Any]:
    engine, slo = scenario.engine, scenario.objective.slo
    terms: dict[str, Any] = {"max_wait": engine.max_wait, "aging_window": engine.aging_window}
    if slo and slo.ttft:
        terms |= {"ttft": slo.ttft, "time_per_prompt_token": limits_of(engine).time_per_prompt_token}
    return {name: value for name, value in terms.items() if value is not None}


def shared_terms(scenarios: Sequence[Scenario]) -> dict[str, Any]:
    """Those on which all of an agent's training scenarios agree."""
    first, *others = map(terms_of, scenarios)
    return {name: value for name, value in first.items() if all(each.get(name) == value for each in others)}
