"""How many replicas a trace needs, behind which router, and the commands that start them."""

import functools
import itertools
import json
import math
import shlex
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from qba_gym.baselines.names import has_name, settings_of, text_of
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
from qba_gym.engine.requests import REPORTING_SEEDS
from qba_gym.envs.agent import Policy
from qba_gym.scenario import Engine, Scenario, resolve
from qba_gym.scenario.sections import MAX_REPLICAS
from qba_gym.scenario.timing import alternatives_of
from qba_gym.sizing.capacity import LASTING
from qba_gym.sizing.load_curve import attainments_of, saturations_of
from qba_gym.sizing.setups import Setup
from qba_gym.traffic.holdout import for_searching, unseen_by
from qba_gym.traffic.source import Source

# The simpler to run come first, since ties go to those.
_REAL_ROUTERS: tuple[Router, ...] = (
    *(RoundRobin(), LeastLoaded(), PowerOfTwo(), VllmBalancer(), CacheAware()),
    *(CacheAware(threshold, gap) for threshold in (0.3, 0.1) for gap in (16, 4)),
    *(LMetric(), KvCost()),
)
_POLICIES = {
    RoundRobin: ["round_robin"],
    LeastLoaded: ["cache_aware", "--cache-threshold", "1"],  # which no match exceeds
    PowerOfTwo: ["power_of_two"],
    CacheAware: ["cache_aware"],
    LMetric: ["kv_aware"],
}
_EVENTS = shlex.join(["--kv-events-config", json.dumps({"enable_kv_cache_events": True, "publisher": "zmq"})])
_SEED = REPORTING_SEEDS[0]
_LONGEST_SIZED = 50_000  # requests


class Sizing(NamedTuple):
    """A count is None if not even `most` will do."""

    requests: int
    most: int
    current: int | None
    current_rules: str
    has_first_setup: bool  # a fleet cannot run an agent
    same_router: int | None  # with the first setup that it can run
    replicas: int | None
    router: str
    setup: Setup
    spread: tuple[int, int] | None  # of the count, over the timings that the engine's fit allows
    at_peak: float  # the attainment in the busiest window
    commands: tuple[str, ...]


class _Fleets:
    """Of any size and with any router, on one episode."""

    def __init__(self, scenario: Scenario) -> None:
        self.source = Source(scenario)
        self.most = min(MAX_REPLICAS, most_servers(scenario, self.source.episode_length))
        self.attainment = functools.cache(self._attainment)

    def _attainment(self, router: Router, replicas: int) -> float:
        return attainments_of(router, self.source.in_fleet(replicas=replicas), [_SEED])[0]

    def _lasts(self, router: Router, replicas: int) -> bool:
        """Whether queues would stay bounded if the traffic went on."""
        rate = self.source.episode_length / (self.source.draw(_SEED).arrival[-1] or math.inf)
        fleet = self.source.in_fleet(replicas=replicas)
        if rate <= LASTING * fleet.saturation(_SEED):  # which is quicker to find
            return True
        return bool(rate <= LASTING * saturations_of(router, fleet, [_SEED])[0])

    def fewest(self, router: Router, target: float, guess: int | None = None) -> int | None:
        """A count that will do, where one fewer will not. Steps from the guess double until they cross it."""
        too_few, enough, count, step = 0, self.most + 1, min(guess or 1, self.most), 1
        while enough - too_few > 1:
            will_do = self.attainment(router, count) >= target and self._lasts(router, count)
            too_few, enough = (too_few, count) if will_do else (count, enough)
            middle = (too_few + enough) // 2
            count = max(count - step, middle) if will_do else min(count + step, middle)
            step *= 2
        return enough if enough <= self.most else None


def at_own_pace(scenario: Scenario, split: tuple[float, float], policies: Iterable[Policy] = ()) -> Scenario:
    """This split as one episode, or its busiest stretch, without what a rule in the fleet learned from."""
    whole = resolve(scenario, workload={"rate": None, "requests": None, "parts": None, "split": split})
    unseen = unseen_by(filter(has_name, policies), _row_by_row(whole)).scenario.workload.split
    return _busiest(resolve(whole, workload={"split": unseen}), _LONGEST_SIZED)


def _busiest(scenario: Scenario, requests: int) -> Scenario:
    """With its split narrowed to the shortest stretch of so many requests."""
    windows = _row_by_row(scenario).windows
    assert windows is not None
    if len(rows := windows.rows) <= requests:
        return scenario
    arrival = windows.trace.columns["arrival"]
    own = arrival[rows.start : rows.stop]
    first = rows.start + int((own[requests:] - own[:-requests]).argmin())
    return resolve(scenario, workload={"split": (first / len(arrival), (first + requests) / len(arrival))})


def _row_by_row(scenario: Scenario) -> Source:
    """For a look at a trace that may be too long for one episode."""
    with warnings.catch_warnings(action="ignore"):  # they have been given
        return Source(resolve(scenario, workload={"requests": 1, "warmup": 0}))


def size_fleet(paced: Scenario, setups: Sequence[Setup], target: float, window: int) -> Sizing:
    """`paced` is one episode of the trace on a lone server as it is. The first setup is the best for one."""
    own = pair_of(None, paced)[0]
    is_real = own in _REAL_ROUTERS or type(own) is CacheAware
    routers = list(dict.fromkeys([own, *_REAL_ROUTERS] if is_real else _REAL_ROUTERS))
    scenarios = {
        setup: resolve(setup.scenario(paced), fleet={"scheduler": setup.policy})
        for setup in setups
        if has_name(setup.policy)  # a fleet's replicas run only built-in rules
    }
    with warnings.catch_warnings(action="ignore"):  # the search has given them
        current, setup, router = _Fleets(paced).fewest(own, target), next(iter(scenarios)), routers[0]
        fleets = _Fleets(scenarios[setup])
        replicas = same_router = fleets.fewest(router, target, current)
        if replicas != 1:
            other_setup, other_router = _best_on_first_part(scenarios, routers, target)
            fewer = _Fleets(scenarios[other_setup]).fewest(other_router, target, replicas)
            if fewer and fewer < (replicas or math.inf):
                setup, router, replicas = other_setup, other_router, fewer
        engine = scenarios[setup].engine
        at_peak = _Fleets(_busiest(scenarios[setup], window)).attainment(router, replicas or 1)
        others = [
            _Fleets(resolve(scenarios[setup], engine=timing)).fewest(router, target, replicas)
            or fleets.most + 1
            for timing in (alternatives_of(engine.fit) if replicas else ())
        ]
    return Sizing(
        requests=fleets.source.episode_length,
        most=fleets.most,
        current=current,
        current_rules=f"{paced.fleet.router} and {paced.fleet.scheduler}",
        has_first_setup=setups[0] in scenarios,
        same_router=same_router,
        replicas=replicas,
        router=text_of(router),
        setup=setup,
        spread=(min(*others, replicas), max(*others, replicas)) if others and replicas else None,
        at_peak=at_peak,
        commands=commands_for(router, replicas, setup.flags(paced), engine) if replicas else (),
    )


def _best_on_first_part(
    scenarios: Mapping[Setup, Scenario], routers: Sequence[Router], target: float
) -> tuple[Setup, Router]:
    """The pair that does best there, in a fleet that is just too small for the first of each."""
    fleets = {
        setup: _Fleets(resolve(for_searching(scenario), workload={"warmup": 0}))
        for setup, scenario in scenarios.items()
    }
    first = next(iter(fleets.values()))
    replicas = max((first.fewest(routers[0], target) or first.most) - 1, 2)
    pairs = itertools.product(fleets, routers)
    return max(pairs, key=lambda pair: fleets[pair[0]].attainment(pair[1], replicas))


def commands_for(router: Router, replicas: int, flags: str, engine: Engine) -> tuple[str, ...]:
    """The one for each replica, which has these `flags`, and then any for the router."""
    if replicas == 1:
        return (f"vllm serve MODEL {flags}",)
    if isinstance(router, VllmBalancer):  # several API servers would each count only their own requests
        return (f"vllm serve MODEL {flags} --data-parallel-size {replicas} --api-server-count 1",)
    publishes = isinstance(router, KvCost | LMetric) and engine.prefix_caching
    flags += f" {_EVENTS}" if publishes else ""
    if isinstance(router, KvCost):
        return f"python -m dynamo.vllm --model MODEL {flags}", "python -m dynamo.frontend --router-mode kv"

    hosts = [f"HOST{number}" for number in range(1, replicas + 1)]
    words = ["vllm-router", "--policy", *_POLICIES[type(router)]]
    for key, value in settings_of(router).items():
        words += [f"--{key.replace('_', '-')}", str(value)]
    if publishes:
        words += ["--kv-event-model", "MODEL", "--kv-event-block-size", str(engine.block_size)]
        words += [f"--kv-event-source=http://{host}:8000=tcp://{host}:5557" for host in hosts]
    words += ["--worker-urls", *(f"http://{host}:8000" for host in hosts)]
    return f"vllm serve MODEL {flags}", shlex.join(words)
