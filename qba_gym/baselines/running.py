"""Running a baseline on one server or in a fleet, and refusing what lacks something that it needs."""

import functools
import warnings
from collections.abc import Callable

from qba_gym._checks import InputError, unknown
from qba_gym.baselines.base import Baseline, labels_of, setting_of
from qba_gym.baselines.names import BASELINES, ROUTERS, parse_baseline
from qba_gym.baselines.priority import Priority, scorer_of, scores_of
from qba_gym.baselines.routers import Router, Score, choice_of, routing_of
from qba_gym.baselines.rules import AA, PSF, QBA, Deadline, Pinning, SessionCap, ShortestPredicted
from qba_gym.engine.fleet.simulator import FleetSimulator
from qba_gym.engine.fleet.view import replicas_table, request_of
from qba_gym.engine.requests import Prefixes, Requests
from qba_gym.engine.simulator import Simulator
from qba_gym.engine.view import waiting_table
from qba_gym.scenario import Scenario
from qba_gym.scenario.sections import has_classes, has_ttft_limit, labelling_of
from qba_gym.scheduling.ledger import Routing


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


AnySimulator = Simulator | FleetSimulator


def run_baseline(baseline: Baseline, scenario: Scenario, requests: Requests) -> AnySimulator:
    if isinstance(baseline, Router) or scenario.fleet.replicas > 1:
        return _run_fleet(baseline, scenario, requests)
    simulator = loaded(baseline, scenario, requests)
    simulator.run(0, _picker(baseline, simulator) if isinstance(baseline, Priority) else None)
    return simulator


def _run_fleet(baseline: Baseline, scenario: Scenario, requests: Requests) -> FleetSimulator:
    router, scheduler = pair_of(baseline, scenario)
    check_scenario(scheduler, scenario)
    check_requests(scheduler, scenario, requests)
    fleet = fleet_for(router, scheduler, scenario, len(requests.arrival), requests.prefixes)
    fleet.load(0, requests)
    fleet.run(0, (lambda: advice_of(router, fleet, 0)) if isinstance(router, Score) else None)
    return fleet


def loaded(
    baseline: Baseline, scenario: Scenario, requests: Requests, *, observed: bool = False
) -> Simulator:
    check_requests(baseline, scenario, requests)
    simulator = simulator_for(baseline, scenario, len(requests.arrival), requests.prefixes, observed=observed)
    simulator.load(0, requests)
    return simulator


def simulator_for(
    baseline: Baseline, scenario: Scenario, length: int, prefixes: Prefixes, *, observed: bool = False
) -> Simulator:
    check_scenario(baseline, scenario)
    setting = setting_of(baseline)
    return Simulator(
        scenario, length, setting, prefixes=prefixes, observed=observed, reveals_lengths=baseline.oracle
    )


def forks_of(simulator: Simulator, baseline: Baseline) -> Simulator:
    """Room for one fork of its simulations, which this rule plays on."""
    if isinstance(baseline, SessionCap):
        raise InputError("SessionCap cannot take over from an agent; choose another reference, such as qba")
    forks = simulator_for(baseline, simulator.scenario, simulator.length, simulator.prefixes)
    forks.share_turns(simulator)
    return forks


def check_scenario(baseline: Baseline, scenario: Scenario) -> None:
    if isinstance(baseline, Deadline) and not has_ttft_limit(scenario.objective):
        raise InputError("Deadline needs a limit on the time to first token; set objective.slo.ttft")
    if isinstance(baseline, Priority):
        check_lone("Priority", scenario)
    if isinstance(baseline, Pinning) and scenario.predictor.long_by != "cache":
        raise InputError('Pinning needs classes by cache; set predictor.long_by to "cache"')
    if isinstance(baseline, SessionCap) and not (scenario.workload.sessions and scenario.fleet.replicas == 1):
        raise InputError(
            "SessionCap needs sessions on one server; give such a trace, and leave out the fleet"
        )
    if isinstance(baseline, SessionCap) and scenario.workload.timeout:
        raise InputError(
            "SessionCap cannot model clients that give up at its gateway; remove workload.timeout"
        )


def check_lone(subject: str, scenario: Scenario) -> None:
    if scenario.fleet.replicas > 1:
        raise InputError(
            f"{subject} schedules one server, and a fleet's replicas run only built-in rules; set "
            "fleet.replicas to 1, or choose a rule such as hrrn. To route, use Score(fn) or QBARouting-v0"
        )


def check_requests(baseline: Baseline, scenario: Scenario, requests: Requests) -> None:
    check_lengths(baseline, requests.predicted_tokens is not None or scenario.predictor.learned)


def check_lengths(baseline: Baseline, has_lengths: bool) -> None:
    if isinstance(baseline, ShortestPredicted) and not has_lengths:
        raise InputError(
            "ShortestPredicted needs predicted lengths: set predictor.learned, predictor.log_error or "
            "predictor.function, or give the trace a predicted_tokens column"
        )


def needs_classes(policy: object) -> bool:
    return isinstance(policy, PSF | AA | QBA)


def reads_classes(baseline: Baseline) -> bool:
    return (
        needs_classes(baseline) or isinstance(baseline, Priority) or getattr(baseline, "long_weight", 1) != 1
    )


def check_labels(baseline: Baseline, scenario: Scenario) -> None:
    """For a rule that acts inside an env, whose classes it cannot change."""
    share = labels_of(baseline).get("long_share")
    if share is not None and share != labelling_of(scenario.predictor).long_share:
        raise InputError(
            f"{baseline!r} has its own long_share, and an env has only one; make the env with "
            f"predictor={{'long_share': {share}}}"
        )


def warn_if_no_classes(subject: str, scenario: Scenario) -> None:
    if not has_classes(scenario.predictor):
        warnings.warn(
            f"{subject} is the same as FCFS here, since without a predictor no request is long; set "
            'predictor.long_by to "size", which needs none',
            stacklevel=4,
        )


def _picker(priority: Priority, simulator: Simulator) -> Callable[[], int]:
    scorer = scorer_of(priority, lambda: simulator.status(0))

    def pick() -> int:
        waiting = waiting_table(simulator, 0, with_truth=priority.oracle, in_turn=True)
        ids = waiting["id"].copy()  # the engine trusts the pick, so `fn` must not be able to alter it
        return ids[scores_of(scorer, waiting, simulator.clock(0)).argmax()]

    return pick
