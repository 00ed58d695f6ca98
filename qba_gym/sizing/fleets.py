"""The fewest replicas that traffic needs, with and without the plug-in."""

import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.names import has_name, text_of
from qba_gym.baselines.routers import (
    CacheAware,
    KvCost,
    LeastLoaded,
    LMetric,
    PowerOfTwo,
    RoundRobin,
    Router,
    VllmBalancer,
)
from qba_gym.baselines.running import pair_of
from qba_gym.engine.fleet.simulator import most_servers
from qba_gym.engine.requests import REPORTING_SEEDS, VALIDATION_SEEDS
from qba_gym.envs.agent import Policy
from qba_gym.scenario import Engine, Scenario, Workload, limits_of, resolve
from qba_gym.scenario.sections import MAX_REPLICAS
from qba_gym.scenario.timing import alternatives_of
from qba_gym.sizing.capacity import LASTING
from qba_gym.sizing.commands import commands_for
from qba_gym.sizing.load_curve import attainments_of, records_of, saturations_of, tails_of, times_and_misses
from qba_gym.sizing.setups import Setup, current_setup
from qba_gym.traffic.holdout import for_searching, unseen_by
from qba_gym.traffic.source import Source

# The simpler to run come first, since ties go to those.
_REAL_ROUTERS: tuple[Router, ...] = (
    *(RoundRobin(), LeastLoaded(), PowerOfTwo(), VllmBalancer(), CacheAware()),
    *(CacheAware(threshold, gap) for threshold in (0.3, 0.1) for gap in (16, 4)),
    *(LMetric(), KvCost()),
)
_SEED = REPORTING_SEEDS[0]
_LONGEST_SIZED = 50_000  # requests
_MARGIN = 0.002  # of attainment, by which a choice must beat a simpler one
GPUS_IN_A_MACHINE = 8


class _Choice(NamedTuple):
    setup: Setup
    router: Router


class Layout(NamedTuple):
    """A fleet that meets the SLO. Its `scenario` runs it."""

    setup: Setup
    router: Router
    replicas: int
    scenario: Scenario
    attainment: float
    max_ttft: float
    spread: tuple[float, float]  # of the count, over the timings that the fit allows; infinite if none does
    is_full: bool  # one fewer meets the SLO in this episode, but could not keep it up
    commands: tuple[str, ...]


class Sizing(NamedTuple):
    """A count or a layout is None if not even `most` replicas will do."""

    paced: Scenario
    target: float
    requests: int
    too_long: int  # for this server, so that they miss the SLO in any fleet
    tokens_per_hour: float  # in the prompts and responses of the others
    most: int
    current: int | None
    plain: Layout | None
    plug_in: Layout | None  # nor is there one where a lone server does without

    @property
    def best(self) -> Layout | None:
        """The plug-in must save a replica."""
        layouts = filter(None, (self.plain, self.plug_in))
        return min(layouts, key=lambda layout: layout.replicas, default=None)

    @property
    def saves(self) -> bool:
        return self.best is not None and self.best.replicas < (self.current or math.inf)


class Outlook(NamedTuple):
    """What to expect of the best layout."""

    limit: str  # of the SLO, in which it gains most over the present settings, or else is tightest
    seconds: float  # within which the target's share of requests stay
    seconds_now: float  # the same, with as many replicas as they are run now
    at_peak: float  # the attainment in the busiest window
    window: int  # its requests
    without_plug_in: float  # the attainment if only that is removed


class _Fleets:
    """Of any size, setup and router, on one episode."""

    def __init__(self, scenario: Scenario, target: float, seed: int = _SEED) -> None:
        self._scenario, self.target, self._seed = scenario, target, seed
        self._lone, self._is_hopeless = functools.cache(self._source_of), functools.cache(self._misses_alone)
        self.attainment, self._lasts = functools.cache(self._attainment), functools.cache(self._keeps_up)
        source = Source(scenario)
        self.requests, self.has_prefixes = source.draw(seed), len(source.prefixes.names) > 1
        self.rate = source.episode_length / (self.requests.arrival[-1] or math.inf)
        self.most = min(MAX_REPLICAS, most_servers(scenario))

    def _source_of(self, setup: Setup) -> Source:
        return Source(resolve(setup.scenario(self._scenario), fleet={"scheduler": setup.policy}))

    def source(self, choice: _Choice, replicas: int) -> Source:
        return self._lone(choice.setup).in_fleet(router=choice.router, replicas=replicas)

    def _attainment(self, choice: _Choice, replicas: int) -> float:
        return attainments_of(choice.setup.policy, self.source(choice, replicas), [self._seed])[0]

    def load(self, setup: Setup) -> float:
        """The lone servers that the traffic would saturate."""
        return self.rate / self._lone(setup.without_plug_in()).saturation(self._seed)

    def _keeps_up(self, choice: _Choice, replicas: int) -> bool:
        """Whether queues would stay bounded if the traffic went on."""
        is_light = self.load(choice.setup) <= LASTING * replicas
        if is_light or not self.has_prefixes:  # a router can do better only by what the caches hold
            return is_light
        saturation = saturations_of(choice.router, self.source(choice, replicas), [self._seed])[0]
        return bool(self.rate <= LASTING * saturation)

    def _misses_alone(self, setup: Setup) -> bool:
        """Whether requests miss even one at a time. That says nothing where a fleet would cache more."""
        if self.has_prefixes:
            return False
        idle = self._lone(setup).in_flight(1).on_engine(lone_token_time=0)
        return attainments_of(setup.policy, idle, [self._seed])[0] < self.target

    def will_do(self, choice: _Choice, replicas: int) -> bool:
        return self.attainment(choice, replicas) >= self.target and self._lasts(choice, replicas)

    def fewest(self, choice: _Choice, guess: int | None = None) -> int | None:
        """A count that will do, where one fewer will not. Steps from the guess double until they cross it."""
        count = min(guess or max(math.ceil(self.load(choice.setup) / LASTING), 1), self.most)
        too_few, enough, step = 0, self.most + 1, 1 + count // 16
        while enough - too_few > 1:
            will_do = self.will_do(choice, count)
            too_few, enough = (too_few, count) if will_do else (count, enough)
            if enough > self.most and step > 1 and self._is_hopeless(choice.setup):
                break
            middle = (too_few + enough) // 2
            count = max(count - step, middle) if will_do else min(count + step, middle)
            step *= 2
        return enough if enough <= self.most else None

    def best(self, holder: _Choice, entrants: Sequence[_Choice], smallest: int = 1) -> _Choice:
        """The one that does best in a fleet that is just too small for the holder."""
        count = self.fewest(holder)
        size = count - 1 if count else math.ceil(4 * self.load(holder.setup))
        size, leader = min(max(size, smallest), self.most), holder
        for other in entrants:
            is_better = self.attainment(other, size) > self.attainment(leader, size) + _MARGIN
            if is_better and (self.will_do(other, size) or not self.will_do(leader, size)):
                leader = other
        fewer = self.fewest(leader, size) if self.will_do(leader, size) else None
        is_far = leader != holder and fewer and fewer < 0.8 * size  # so that several may have tied
        return self.best(leader, entrants, smallest) if is_far else leader

    def is_full(self, choice: _Choice, replicas: int) -> bool:
        """Whether one fewer, which will not do, fails only in that it could not keep up for ever."""
        return replicas > 1 and self.attainment(choice, replicas - 1) >= self.target

    def without_shedding(
        self, choice: _Choice, replicas: int, orders: Sequence[Setup]
    ) -> tuple[_Choice, int]:
        """The best other order, if this one hides an overload by leaving requests until the episode is over.

        Real traffic has no such end, so the episode is poor evidence for a fleet that is so nearly full.
        """
        if not self.is_full(choice, replicas):
            return choice, replicas
        kind = type(choice.setup.policy)
        others = (choice._replace(setup=each.within(choice.setup)) for each in orders)
        fair = [
            each
            for each in others
            if type(each.setup.policy) is not kind and not self.is_full(each, replicas)
        ]
        other = max(fair, key=lambda each: self.attainment(each, replicas - 1), default=None)
        return (other, count) if other and (count := self.fewest(other, replicas)) else (choice, replicas)

    def simplest(self, choices: Sequence[_Choice], guess: int | None) -> tuple[_Choice, int] | None:
        """The first of those that need the fewest replicas, and that count."""
        found = None
        for choice in reversed(dict.fromkeys(choices)):  # the last is the likeliest
            if found is None or self.will_do(choice, found[1]):
                count = self.fewest(choice, found[1] if found else guess)
                found = (choice, count) if count else None
        return found


def at_own_pace(
    scenario: Scenario,
    split: tuple[float, float],
    policies: Iterable[Policy] = (),
    rate: float | None = None,
) -> Scenario:
    """This split as one episode, or its busiest stretch, without what a rule in the fleet learned from."""
    if scenario.workload.trace is None:
        return resolve(scenario, workload={"rate": rate})
    whole = resolve(scenario, workload={"rate": rate, "requests": None, "parts": None, "split": split})
    unseen = unseen_by(filter(has_name, policies), _row_by_row(whole)).scenario.workload.split
    return _busiest(resolve(whole, workload={"split": unseen}), _LONGEST_SIZED)


def rate_of(workload: Workload) -> float | None:
    """The one to size a fleet for, if it is not a trace's own."""
    if isinstance(workload.rate, tuple):
        raise InputError("a fleet is sized for one rate, and workload.rate is a range; give its highest")
    if workload.load:
        warnings.warn("workload.load has no effect on the size of a fleet; give workload.rate", stacklevel=3)
    return workload.rate


def _busiest(scenario: Scenario, requests: int) -> Scenario:
    """With its split narrowed to the shortest stretch of so many requests, which keeps its pace."""
    windows, rate = _row_by_row(scenario).windows, rate_of(scenario.workload)
    if windows is None or len(rows := windows.rows) <= requests:
        return scenario
    arrival = windows.trace.columns["arrival"]
    own = arrival[rows.start : rows.stop]
    start = int((own[requests:] - own[:-requests]).argmin())
    if rate and (span := own[start + requests - 1] - own[start]):
        rate *= float(requests / span * (own[-1] - own[0]) / len(own))
    elif rate:  # they all come at once
        rate = None
    split = (rows.start + start) / len(arrival), (rows.start + start + requests) / len(arrival)
    return resolve(scenario, workload={"split": split, "rate": rate})


def _row_by_row(scenario: Scenario) -> Source:
    """For a look at a trace that may be too long for one episode."""
    with warnings.catch_warnings(action="ignore"):  # they have been given
        return Source(resolve(scenario, workload={"requests": 1, "warmup": 0}))


def size_fleet(paced: Scenario, limits: Sequence[Setup], orders: Sequence[Setup], target: float) -> Sizing:
    """`paced` is one episode on a lone server as it is. It tries FCFS under `limits`, and then the `orders`.

    It chooses on the first part of the traffic, and counts on the whole.
    """
    with warnings.catch_warnings(action="ignore"):  # the caller has given them
        whole, own = _Fleets(paced, target), _as_things_are(paced)
        current = whole.fewest(own)
        routers = _routers_to_try(own.router, paced.engine, current, whole.has_prefixes)
        start = _Choice(own.setup.without_plug_in(), routers[0])
        plain, plug_in = [start], list[_Choice]()
        if current != 1 or own != start:
            orders = [order for order in orders if has_name(order.policy)]  # a fleet runs only built-in rules
            plain, plug_in = _finalists(
                _first_part(paced, whole.rate, target), start, limits, orders, routers
            )
        if own.setup != start.setup:
            plug_in.insert(0, start._replace(setup=own.setup))

        without = whole.simplest(plain, current)
        guess = without[1] if without else None
        with_it = None if guess == 1 else whole.simplest(plug_in, guess)
        with_it = with_it and whole.without_shedding(*with_it, orders)
        rivals = [_Fleets(resolve(paced, engine=each), target) for each in alternatives_of(paced.engine.fit)]
        layouts = [found and _layout_of(*found, whole, rivals) for found in (without, with_it)]

    tokens = whole.requests.prompt_tokens + whole.requests.response_tokens
    fits = tokens <= (limits_of(paced.engine).longest_request or math.inf)
    per_hour = 3600 * whole.rate * float(np.mean(tokens * fits))
    return Sizing(paced, target, len(tokens), int((~fits).sum()), per_hour, whole.most, current, *layouts)


def _as_things_are(scenario: Scenario) -> _Choice:
    router, scheduler = pair_of(None, scenario)
    return _Choice(current_setup(scenario.engine)._replace(name=text_of(scheduler), policy=scheduler), router)


def _routers_to_try(own: Router, engine: Engine, replicas: int | None, has_prefixes: bool) -> list[Router]:
    """The fleet's own comes first, if it is a real one."""
    gpus = (replicas or math.inf) * (engine.hardware.gpus if engine.hardware else 1)
    left_out = [CacheAware] * (not has_prefixes) + [VllmBalancer] * (gpus > GPUS_IN_A_MACHINE)
    routers = [router for router in _REAL_ROUTERS if type(router) not in left_out]
    if own in _REAL_ROUTERS or type(own) is CacheAware:
        routers.insert(0, own)
    if engine.expert_time > 0:  # data-parallel ranks share the experts, so they are not independent replicas
        routers = [router for router in routers if not isinstance(router, VllmBalancer)]
    return list(dict.fromkeys(routers))


def _first_part(paced: Scenario, rate: float, target: float) -> _Fleets:
    part = paced if paced.workload.trace is None else for_searching(paced)
    workload = {"warmup": 0, "rate": paced.workload.rate or rate}
    return _Fleets(resolve(part, workload=workload), target, VALIDATION_SEEDS[0])


def _finalists(
    part: _Fleets, start: _Choice, limits: Sequence[Setup], orders: Sequence[Setup], routers: Sequence[Router]
) -> tuple[list[_Choice], list[_Choice]]:
    """Without the plug-in and with it, each from the simplest on. It settles one thing at a time."""

    def limited(holder: _Choice) -> _Choice:
        choices = [holder._replace(setup=holder.setup.within(each)) for each in limits]
        threshold = start.setup.long_prefill_tokens
        best = part.best(holder, [each for each in choices if each.setup.long_prefill_tokens == threshold])
        budgets = best.setup.token_budget, start.setup.token_budget
        return part.best(best, [each for each in choices if each.setup.token_budget in budgets])

    def routed(holder: _Choice, among: Sequence[Router]) -> _Choice:
        return part.best(holder, [holder._replace(router=router) for router in among], smallest=2)

    # What the caches hold depends on the router, and otherwise the limits matter more.
    best = limited(routed(start, routers)) if part.has_prefixes else routed(limited(start), routers)
    plain = [start, best._replace(router=start.router), best._replace(setup=start.setup), best]
    if not orders:
        return plain, []
    # Dynamo pins an older vLLM than the plug-in is tested on, and passes no predictions on.
    routers = [router for router in routers if not isinstance(router, KvCost)]
    if best.router not in routers:
        best = routed(best._replace(router=routers[0]), routers)
    entrants = [best._replace(setup=order.within(best.setup)) for order in orders]
    best = limited(part.best(entrants[0], entrants))
    return plain, [best._replace(router=routers[0]), best]


def _layout_of(choice: _Choice, replicas: int, fleets: _Fleets, rivals: Sequence[_Fleets]) -> Layout:
    setup, source = choice.setup, fleets.source(choice, replicas)
    counts = [replicas] + [
        rival.fewest(choice, math.ceil(replicas * rival.load(setup) / fleets.load(setup))) or math.inf
        for rival in rivals
    ]
    scenario = source.scenario
    return Layout(
        setup=setup,
        router=choice.router,
        replicas=replicas,
        scenario=scenario,
        attainment=fleets.attainment(choice, replicas),
        max_ttft=tails_of(records_of(setup.policy, source, _SEED), scenario)["max_ttft"],
        spread=(min(counts), max(counts)),
        is_full=fleets.is_full(choice, replicas),
        commands=commands_for(choice.router, replicas, setup.flags(scenario), scenario.engine),
    )


def outlook_of(sizing: Sizing, window: int) -> Outlook | None:
    if not (best := sizing.best):
        return None
    choice, own = _Choice(best.setup, best.router), _as_things_are(sizing.paced)
    with warnings.catch_warnings(action="ignore"):  # they have been given
        fleets = _Fleets(sizing.paced, sizing.target)
        runs = (
            records_of(each.setup.policy, fleets.source(each, best.replicas), _SEED) for each in (choice, own)
        )
        (times, misses), (times_now, misses_now) = (times_and_misses(run, sizing.paced) for run in runs)
        busiest = _busiest(resolve(sizing.paced, workload={"warmup": 0}), window)
        at_peak = _Fleets(busiest, sizing.target).attainment(choice, best.replicas)
        bare = fleets.attainment(choice._replace(setup=best.setup.without_plug_in()), best.replicas)
    limit = max(times, key=lambda name: (misses_now[name].sum() - misses[name].sum(), misses[name].sum()))
    seconds, now = (float(np.nanquantile(each[limit], sizing.target)) for each in (times, times_now))
    return Outlook(limit, seconds, now, at_peak, min(window, sizing.requests), bare)
