"""The search for the best way to run a server, and the test of its result on other traffic."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import InputError, spelled
from qba_gym._display import progress_bar
from qba_gym.baselines.names import has_name
from qba_gym.baselines.running import needs_classes
from qba_gym.engine.requests import REPORTING_SEEDS, VALIDATION_SEEDS
from qba_gym.envs.agent import Policy
from qba_gym.experiments.playing import check_runnable
from qba_gym.scenario import Engine, Scenario, given_settings, resolve
from qba_gym.scenario.engine import needs_measured_server
from qba_gym.scenario.resolving import MEASURED_SERVER
from qba_gym.sizing.advice import Load, Option, Recommendation
from qba_gym.sizing.capacity import (
    LOWEST,
    ROUGH,
    Search,
    check_target,
    has_sessions,
    with_slo,
)
from qba_gym.sizing.fleets import Sizing, at_own_pace, outlook_of, rate_of, size_fleet
from qba_gym.sizing.load_curve import LoadCurve
from qba_gym.sizing.sessions import SessionAdvice, recommend_for_sessions
from qba_gym.sizing.setups import (
    Setup,
    as_served,
    current_setup,
    default_policies,
    is_measured,
    limits_to_try,
    named_policies,
    orders_to_try,
)
from qba_gym.traffic.holdout import for_recommending
from qba_gym.traffic.source import Source
from qba_gym.vllm.plan import AGING_WINDOW

_FINE = 1.005  # the precision of a rate in the report
_WORTHWHILE = 1.03  # a smaller gain is within the simulator's own error
_SEARCH_REQUESTS, _REPORT_REQUESTS, _FEWEST_SAMPLES = 8000, 24_000, 4


class Part(NamedTuple):
    scenario: Scenario
    seeds: Sequence[int]

    def search(self, setup: Setup, target: float, precision: float) -> Search:
        return Search(LoadCurve(setup.policy, setup.scenario(self.scenario), self.seeds), target, precision)


def recommend(
    policies: Any = None, target: float = 0.9, *, progress: bool = True, **scenario: Any
) -> Recommendation | SessionAdvice:
    """The order and the limits on a batch under which a vLLM server carries most at `objective.slo`.

    It searches on one part of the traffic, and reports on another. `policies` are those to try beside FCFS,
    named as the plug-in names them. By default they are the main rules that suit the scenario. A
    `token_budget` or `long_prefill_tokens` that is given in the dict `engine` is left as it is. It also finds
    how many `replicas` the traffic needs at `workload.rate` or a trace's own pace, and behind which router.
    It leaves out the requests that a given agent or tuned rule learned from.

    On sessions it needs no SLO, and finds how many in flight the server carries with and without the plug-in.

    For capacities it stretches windows of up to 2,000 requests, from the validation and test parts of
    `workload.parts` if those are given. It assumes that the plug-in learns lengths, and gives an agent the
    plug-in's classes, unless the trace has predictions or `predictor` is given. A calibration with a knee is
    tried only near its own budgets. It prints every limit, since vLLM's defaults depend on the GPU. vLLM
    refuses a budget of 256 with some vision models, and with LoRA and speculative decoding together.

    Replicas are counted on the trace's logged times, or past 50,000 requests on its busiest stretch, and
    requests that are too long for any fleet are misses. A fleet must stay under 95% of saturation, so an
    order that hides an overload by leaving requests until the trace ends gives way to one that does not. On a
    calibrated server it tries only limits that were measured or clearly gain. vLLM's data parallelism is
    tried only for a dense model on up to eight GPUs, and Dynamo's router only without the plug-in, since
    Dynamo 1.6 installs vLLM 0.31.

    On sessions it tries QBA with k of 5, 2 and 14 on one server, whatever `fleet` says, and advises the
    plug-in only if that carries over 3% more in both parts. The counts have no interval, and are "at least"
    so many if the trace is too short to reach a limit. An option's `binding` is the limit that one more
    session breaks: "slowdown", "slo", "unfinished", or None.
    """
    target, given = check_target(target), resolve(**scenario)
    if has_sessions(given):
        if {"rate", "load", "concurrency"} & {*given_settings("workload", scenario.get("workload"))}:
            warnings.warn("the pace has no effect, since recommend sets the sessions in flight", stacklevel=2)
        return recommend_for_sessions(named_policies(policies, ["qba"]), _on_vllm(given), target, progress)
    given, rate = with_slo(given), rate_of(given.workload)
    named = named_policies(policies, default_policies(given))
    searched, reported = parts_of(given, named.values())
    with warnings.catch_warnings(action="ignore"):
        for part in (searched, reported):
            check_runnable(named.values(), source := Source(part.scenario), part.seeds)

    engine, orders = searched.scenario.engine, orders_to_try(named, source)
    # An `Engine` describes the whole server, and so does not say what its user chose.
    pinned = {*scenario["engine"]} if isinstance(scenario.get("engine"), Mapping) else set()
    plain, capped = limits_to_try(engine, pinned)
    setups = dict.fromkeys(
        [current_setup(engine), *_finalists(plain, capped, orders, searched, target, progress)]
    )
    searches = {setup: reported.search(setup, target, _FINE) for setup in setups}
    load, sizing = _load_of(reported, given.workload.split, rate), None
    if rate or load.peak:
        paced = at_own_pace(reported.scenario, given.workload.split, named.values(), rate)
        # The best for one server come first, and bring their classes.
        orders = [setup for setup in setups if setup.name != "fcfs"] + orders_to_try(named, source, False)
        with progress_bar("sizing the fleet", 1, progress):
            sizing = size_fleet(paced, _sure_limits([*plain, *capped], searches, engine), orders, target)
    return _report(searches, reported, load, sizing)


def parts_of(given: Scenario, policies: Iterable[Policy] = ()) -> tuple[Part, Part]:
    """To search on and to report on, as a real server would meet them. These policies have seen neither."""
    searched, reported = for_recommending(as_served(_on_vllm(given), policies))
    with warnings.catch_warnings(action="ignore"):  # they have just been given
        cutoff = {"long_tokens": round(Source(searched).typical_cutoff())}
        return (
            _part(resolve(searched, workload=cutoff), VALIDATION_SEEDS, _SEARCH_REQUESTS),
            _part(resolve(reported, workload=cutoff), REPORTING_SEEDS, _REPORT_REQUESTS),
        )


def _on_vllm(scenario: Scenario) -> Scenario:
    moved = resolve(scenario, engine={"server": "vllm", "aging_reference": "history"})
    remedy = "for advice on your own server, give the scenario that `qba-gym calibrate --out` writes"
    if needs_measured_server(spelled(moved.engine), scenario.workload.trace is not None):
        warnings.warn(f"no timing was given, so this advice is for {MEASURED_SERVER}; {remedy}", stacklevel=4)
    elif scenario.engine.server != "vllm":
        warnings.warn(
            f"this scenario is on the paper's server, so its timing is run on vLLM's instead; {remedy}",
            stacklevel=4,
        )
    return moved


def _part(scenario: Scenario, seeds: Sequence[int], requests: int) -> Part:
    source = Source(scenario)
    if source.episode_length > AGING_WINDOW and not scenario.engine.aging_window:  # as in the plug-in
        scenario = resolve(scenario, engine={"aging_window": AGING_WINDOW})
    count = max(requests // source.episode_length, _FEWEST_SAMPLES)
    return Part(scenario, source.one_per_sample(seeds)[:count])


def _finalists(
    plain: list[Setup], capped: list[Setup], orders: list[Setup], part: Part, target: float, progress: bool
) -> list[Setup]:
    """FCFS at its best limits, the best order at measured ones if that differs, and the best order."""
    by_class = [order for order in orders if needs_classes(order.policy)]
    others = [order for order in orders if not needs_classes(order.policy)]
    steps = len(plain + capped) * (1 + bool(orders)) + len(plain) * (len(others) + bool(by_class))
    with progress_bar("searching", steps + len(by_class), progress) as bar:
        contest = _Contest(part, target, bar.advance)
        # So that few of the others need a search.
        plain = sorted(plain, key=lambda setup: -contest.search(setup).rate)
        fcfs = contest.best(capped, holder=contest.best(plain))
        if by_class:  # they are many, so only the best on FCFS's limits is tried on others
            others.append(contest.best([order.within(fcfs) for order in by_class]))
        if not others:
            return [fcfs]
        entrants = [order.within(limits) for order in others for limits in dict.fromkeys([fcfs, *plain])]
        leader = contest.best(entrants)
        best = contest.best([leader.within(limits) for limits in capped], holder=leader)
        measured = [setup for setup in entrants if is_measured(setup, part.scenario.engine)]
        if is_measured(best, part.scenario.engine) or not measured:
            return [fcfs, best]
        return [fcfs, contest.best(measured), best]


class _Contest:
    def __init__(self, part: Part, target: float, on_each: Callable[[], None]) -> None:
        self.search = functools.cache(lambda setup: part.search(setup, target, ROUGH))
        self._on_each = on_each

    def best(self, entrants: Sequence[Setup], holder: Setup | None = None) -> Setup:
        """Near ties go to the earlier one. If none attains the target, it is the one that comes closest."""
        best, rate = holder, _WORTHWHILE * self.search(holder).rate if holder else 0.0
        for setup in entrants:
            if self.search(setup).beats(rate):
                best, rate = setup, self.search(setup).rate
            self._on_each()
        return best or max(entrants, key=self._attainment_when_idle)

    def _attainment_when_idle(self, setup: Setup) -> float:
        curve = self.search(setup).curve
        return curve.attainment(curve.saturation * LOWEST)


def _sure_limits(limits: Sequence[Setup], searches: Mapping[Setup, Search], engine: Engine) -> list[Setup]:
    """Those that a calibration measured, or that clearly gain. An estimate holds for all of them alike."""
    if engine.fit and engine.fit.is_estimate:
        return list(limits)
    current = searches[current_setup(engine)]
    gaining = [
        setup.without_plug_in() for setup, each in searches.items() if _is_clearly_better(each, current)
    ]
    return [setup for setup in limits if is_measured(setup, engine) or setup in gaining]


def _report(
    searches: Mapping[Setup, Search], part: Part, load: Load, sizing: Sizing | None
) -> Recommendation:
    """Each setup must be clearly better than the simpler one that has been chosen so far."""
    setups = list(searches)
    current = best = fastest = setups[0]
    fcfs = max((searches[setup] for setup in setups if setup.name == "fcfs"), key=lambda each: each.rate)
    options = {
        setup: Option(
            policy=setup.name,
            token_budget=setup.token_budget,
            flags=setup.flags(part.scenario),
            capacity=search.result(searches[current]),
            long_prefill_tokens=setup.long_prefill_tokens,
            over_fcfs=search.gain_over(fcfs),
        )
        for setup, search in searches.items()
    }
    for setup in setups[1:]:
        fastest = setup if _is_clearly_better(searches[setup], searches[fastest]) else fastest
        if _may_save(setup, sizing) and _is_clearly_better(searches[setup], searches[best]):
            best = setup

    engine, predictor = part.scenario.engine, part.scenario.predictor
    top = max(setups, key=lambda setup: searches[setup].rate)
    top = top if searches[top].rate > _WORTHWHILE * searches[fastest].rate else fastest
    needs_measuring = not is_measured(top, engine) or bool(engine.fit and engine.fit.is_estimate)
    return Recommendation(
        best=options[best],
        current=options[current],
        options=tuple(options.values()),
        needs_hints=predictor.enabled and not predictor.learned,
        to_measure=options[top] if needs_measuring else None,
        _load=load,
        _learns=predictor.learned,
        _engine=engine,
        _fastest=options[fastest],
        _sizing=sizing,
        _outlook=outlook_of(sizing, load.window) if sizing else None,
        _unsized=next((setup.name for setup in setups if not has_name(setup.policy)), None),
    )


def _may_save(setup: Setup, sizing: Sizing | None) -> bool:
    """A change is worth making only if its kind saves a replica, as far as a fleet could show that."""
    if sizing is None or sizing.best is None:
        return True
    if not has_name(setup.policy):
        return sizing.best.replicas > 1
    return sizing.saves and (setup.name == "fcfs" or sizing.best is sizing.plug_in)


def _is_clearly_better(other: Search, holder: Search) -> bool:
    """Beyond the luck of the traffic, and under every timing that the engine's fit allows."""
    if other.rate <= _WORTHWHILE * holder.rate:
        return False
    if holder.rate:
        return other.gain_over(holder).low > 0
    return bool(np.isfinite(other.doubt.by_alternative).all())


def _load_of(part: Part, split: tuple[float, float], rate: float | None) -> Load:
    with warnings.catch_warnings(action="ignore"):  # they have been given
        sample = Source(part.scenario).draw(part.seeds[0])
        lengths = round(sample.prompt_tokens.mean()), round(sample.response_tokens.mean())
        load = Load(part.scenario.workload.trace is None, len(sample.arrival), None, lengths)
        try:
            windows = Source(resolve(part.scenario, workload={"rate": None, "split": split})).windows
        except InputError:  # a log of lengths alone
            return load
    if windows is None:
        return load
    arrival, window = windows.trace.columns["arrival"], load.window
    shortest = float((arrival[window - 1 :] - arrival[: len(arrival) - window + 1]).min())
    own = arrival[windows.rows.start : windows.rows.stop]
    speedup = rate * float(own[-1] - own[0]) / len(own) if rate else 1
    return load._replace(peak=speedup * window / shortest if shortest else None)
