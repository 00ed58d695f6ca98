"""A fleet's router and scheduler, of which the policy under test is one and the scenario names the other."""

import functools

from qba_gym._checks import InputError, unknown
from qba_gym.baselines.base import Baseline, setting_of
from qba_gym.baselines.names import BASELINES, ROUTERS, parse_baseline
from qba_gym.baselines.routers import Router, Score, choice_of, routing_of
from qba_gym.engine.fleet.simulator import FleetSimulator
from qba_gym.engine.fleet.view import replicas_table, request_of
from qba_gym.routing.state import Routing
from qba_gym.scenario import Scenario
from qba_gym.workloads.prefixes import Prefixes


def pair_of(policy: Baseline | None, scenario: Scenario) -> tuple[Router, Baseline]:
    """The router and the scheduler. Without a policy, both are the scenario's."""
    router, scheduler = _named("router", scenario.fleet.router), _named("scheduler", scenario.fleet.scheduler)
    assert isinstance(router, Router)
    return (policy, scheduler) if isinstance(policy, Router) else (router, policy or scheduler)


@functools.lru_cache
def _named(role: str, text: str) -> Baseline:
    own, other = (ROUTERS, "scheduler") if role == "router" else (BASELINES, "router")
    name = text.partition(":")[0].strip().lower()
    if name not in own and name in {**ROUTERS, **BASELINES}:
        raise InputError(f"fleet.{role}: {name} is a {other}; set fleet.{other} to it instead")
    try:
        if name not in own:
            raise InputError(f"{unknown(role, name, own)}. An agent can only be the policy under test")
        return parse_baseline(text)
    except InputError as error:
        raise InputError(f"fleet.{role}: {error}") from None


def fleet_for(
    router: Router | Routing,
    scheduler: Baseline,
    scenario: Scenario,
    length: int,
    prefixes: Prefixes,
    count: int = 1,
) -> FleetSimulator:
    routing, setting = routing_of(router) if isinstance(router, Router) else router, setting_of(scheduler)
    return FleetSimulator(
        scenario, length, routing, setting, count, prefixes=prefixes, reveals_lengths=scheduler.oracle
    )


def advice_of(router: Router, simulator: FleetSimulator, row: int) -> int:
    """Its choice now, in a fleet that keeps this router's knowledge."""
    if isinstance(router, Score) and not simulator.is_over(row):
        return choice_of(router, replicas_table(simulator, row), request_of(simulator, row))
    return simulator.progress["advice"].item(row)
