"""How the share of requests that meet an SLO falls as the rate rises, under one policy on one server."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from qba_gym.baselines.names import has_name
from qba_gym.engine.clients import REJECTED, TIMED_OUT
from qba_gym.engine.metrics import OutsideFitWarning, tier_metric
from qba_gym.engine.requests import Requests, end_to_end, rows_of
from qba_gym.envs.agent import Policy
from qba_gym.experiments.playing import measure, run_episodes
from qba_gym.scenario import Scenario, resolve
from qba_gym.scenario.timing import alternatives_of
from qba_gym.traffic.saturation import saturation_as_routed
from qba_gym.traffic.source import Source

LONG_EPISODE = 5000  # requests
_LINKS, _MOST_REQUESTS = 10, 200_000


class Chains(Source):
    """Each of its `seeds` gives several of the source's episodes end to end, repeated if they are few."""

    def __init__(self, source: Source, linked: Sequence[int]) -> None:
        vars(self).update(vars(source), windows=None, _all_fit=True)
        if source.windows:
            linked = sorted(linked, key=source.windows.first_row)
        parts = [source.draw(seed) for seed in linked[: _MOST_REQUESTS // source.episode_length]]
        links = max(_LINKS, math.ceil(LONG_EPISODE / source.episode_length))
        self.seeds = range(max(len(parts) // links, 1))
        laps = math.ceil(links / len(parts))
        self.episode_length = laps * (len(parts) // len(self.seeds)) * source.episode_length
        self._whole = end_to_end(parts, len(self.seeds) * self.episode_length, laps)
        self.prefixes = self._whole.prefixes

    def draw(self, seed: int) -> Requests:
        chain = rows_of(self._whole, slice(seed * self.episode_length, (seed + 1) * self.episode_length))
        return chain._replace(arrival=chain.arrival - chain.arrival[0], seed=seed)


LOWEST, HIGHEST = 2.0**-12, 2.0**4  # the rates that are searched, as multiples of the saturation rate
_FIT_REQUESTS, _FIT_SAMPLES = 4000, 2  # enough for a ratio of two capacities on the same workloads


class Tails(NamedTuple):
    """Who pays at one rate. A first token that never came counts as the time-out."""

    binding: str | None  # the limit that most requests miss
    p99_ttft: float
    max_ttft: float
    timed_out: float  # a share of the requests
    missed_prompt: float  # the median prompt of those that miss, over that of all


class LoadCurve:
    """It gives no warnings but those of `tails`, since most of the rates that are tried are absurd."""

    def __init__(self, policy: Policy, scenario: Scenario, seeds: Sequence[int]) -> None:
        self.policy, self.scenario, self.seeds = policy, scenario, seeds
        with warnings.catch_warnings(action="ignore"):
            self._source = Source(resolve(scenario, workload={"rate": 1}))
        self.distinct_seeds = self._source.one_per_sample(seeds)
        self.attainments = functools.cache(self._attainments)

    def _attainments(self, rate: float) -> np.ndarray:
        """One for each independent sample, in the order of `distinct_seeds`."""
        shares = pd.Series(attainments_of(self.policy, self._at(rate), self.seeds))
        return shares.groupby(self._source.samples_of(self.seeds), sort=False).mean().to_numpy()

    def attainment(self, rate: float) -> float:
        return float(self.attainments(rate).mean())

    def lasting_attainment(self, rate: float) -> float:
        """Short episodes are joined, since each would otherwise begin on an idle server."""
        if self._source.episode_length >= LONG_EPISODE:
            return self.attainment(rate)
        chains = Chains(self._at(rate), self.distinct_seeds)
        return float(np.mean(attainments_of(self.policy, chains, chains.seeds)))

    @functools.cached_property
    def saturations(self) -> np.ndarray:
        """In the order of `distinct_seeds`."""
        return saturations_of(self.policy, self._source, self.distinct_seeds)

    @property
    def saturation(self) -> float:
        return 1 / float(np.mean(1 / self.saturations))

    def alternatives(self) -> list["LoadCurve"]:
        """On the first samples: this curve, and then one for each other timing that the fit allows."""
        others = alternatives_of(self.scenario.engine.fit)
        seeds = self.distinct_seeds[: max(_FIT_REQUESTS // self._source.episode_length, _FIT_SAMPLES)]
        sets = [{}, *others] if others else []
        return [LoadCurve(self.policy, resolve(self.scenario, engine=each), seeds) for each in sets]

    def tails(self, rate: float) -> Tails:
        """This warns if the calibration does not reach the rate."""
        source, parts = self._at(rate), []
        for simulator, row in run_episodes(self.policy, source, source.one_per_episode(self.seeds)):
            simulator.warn_if_outside_fit(row)
            parts.append(simulator.requests(row)[self.scenario.workload.warmup :].copy())
        return _tails_of(np.concatenate(parts), self.scenario)

    def _at(self, rate: float) -> Source:
        return self._source.at_rate(min(max(rate, 1e-6), 1e9))


def saturations_of(policy: Policy, source: Source, seeds: Sequence[int]) -> np.ndarray:
    """A fleet's depends on its router, by how evenly that spreads the load and what the caches then hold."""
    engine, replicas = source.scenario.engine, source.scenario.fleet.replicas
    if replicas == 1 or (len(source.prefixes.names) <= 1 and has_name(policy)):  # those even out the load
        return np.array([source.saturation(seed) for seed in seeds])
    busy = source.at_rate(source.mean_saturation(seeds))
    routes = (simulator.requests(row)["replica"] for simulator, row in run_episodes(policy, busy, seeds))
    return np.array(
        [
            saturation_as_routed(engine, busy.draw(seed), own, replicas)
            for seed, own in zip(seeds, routes, strict=True)
        ]
    )


def attainments_of(policy: Policy, source: Source, seeds: Sequence[int]) -> list[float]:
    """For each seed, the share of requests that meet the SLO, in the worst tier that counts."""
    with warnings.catch_warnings(action="ignore", category=OutsideFitWarning):
        episodes = list(measure(policy, source, seeds))
    if not (tiers := source.scenario.objective.tiers):
        return [metrics["slo_attainment"] for metrics in episodes]
    table = pd.DataFrame(episodes).filter(regex=r"^tier_.*_slo_attainment$")
    exempt = [tier_metric(priority, "slo_attainment") for priority, tier in tiers.items() if tier.weight == 0]
    counted = table.drop(columns=exempt, errors="ignore") if {*table} - {*exempt} else table
    worst = counted[counted.mean().idxmin()]  # or a small tier could be starved unseen
    return list(worst.fillna(worst.mean()))


def highest(
    attains: Callable[[float], bool], low: float, high: float, precision: float, guess: float
) -> float:
    """The highest rate that attains, or 0. It walks down to one, as an idle server may be the slower one."""
    steps = itertools.chain((1.06, 1.12, 1.25), [1.5] * 8, itertools.repeat(4.0))
    rate = min(max(guess, low), high)
    rises = attains(rate)
    while True:
        if rate == (high if rises else low):
            return high if rises else 0.0
        last, rate = rate, min(rate * next(steps), high) if rises else max(rate / next(steps), low)
        if attains(rate) != rises:
            break
    low, high = sorted((last, rate))
    while high / low > precision:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if attains(middle) else (low, middle)
    return low


def _tails_of(requests: np.ndarray, scenario: Scenario) -> Tails:
    outcome, arrival, first_token = requests["outcome"], requests["arrival"], requests["first_token"]
    ttft = np.fmin(first_token - arrival, scenario.workload.timeout or np.nan)
    times = {
        "ttft": ttft,
        "tpot": (requests["finish"] - first_token) / np.maximum(requests["response"] - 1, 1),
        "latency": requests["finish"] - arrival,
    }
    slos = [scenario.objective.slo]
    slos += [tier.slo or slos[0] for tier in (scenario.objective.tiers or {}).values()]
    limits = {name: np.array([getattr(slo, name, None) or np.inf for slo in slos]) for name in times}
    misses = {name: times[name] > limits[name][requests["tier"]] for name in times}
    misses |= {"timeout": outcome == TIMED_OUT, "max_model_len": outcome == REJECTED}
    missed, served = np.any([*misses.values()], axis=0), ttft[outcome != REJECTED]
    p99, longest = np.quantile(served, [0.99, 1]).tolist() if len(served) else (math.nan, math.nan)
    prompts = requests["prompt"]
    return Tails(
        max(misses, key=lambda name: misses[name].sum()) if missed.any() else None,
        p99,
        longest,
        float(misses["timeout"].mean()),
        float(np.median(prompts[missed]) / np.median(prompts)) if missed.any() else math.nan,
    )
