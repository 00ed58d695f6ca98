"""How the share of requests that meet an SLO falls as their rate rises."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from qba_gym.baselines.names import has_name
from qba_gym.engine.clients import REJECTED, TIMED_OUT
from qba_gym.engine.cost import time_per_output_token
from qba_gym.engine.metrics import OutsideFitWarning, tier_metric
from qba_gym.engine.requests import Requests, end_to_end, rows_of
from qba_gym.envs.agent import Policy
from qba_gym.experiments.playing import Metrics, measure, run_episodes
from qba_gym.scenario import Objective, Scenario, resolve
from qba_gym.scenario.timing import alternatives_of
from qba_gym.traffic.saturation import saturation_as_routed
from qba_gym.traffic.source import Source

_LONG_EPISODE, _LINKS, _MOST_REQUESTS = 5000, 10, 200_000
_FIT_REQUESTS, _FIT_SAMPLES = 4000, 2  # enough for a ratio of two capacities on the same workloads
_SLOPE_STEPS = (1.1, 1.5, 4.0)  # the first over which attainment falls is used


def unpaced_source(scenario: Scenario) -> Source:
    """For a search, which sets the rate itself."""
    return _Untied(resolve(scenario, workload={"rate": 1}))


class _Untied(Source):
    """Spreads the arrivals that a coarse clock ties over its tick, or they would be a burst at every rate."""

    def draw(self, seed: int) -> Requests:
        requests = super().draw(seed)
        gaps = np.diff(requests.arrival)
        if gaps.all() or not gaps.any():
            return requests
        tick = np.quantile(gaps[gaps > 0], 0.1, method="lower")
        ticks = gaps[gaps > 0] / tick
        if np.mean(np.abs(ticks - ticks.round()) < 0.01) < 0.9:  # a fine clock, so they did come together
            return requests
        spread = np.sort(requests.arrival + tick * np.random.default_rng(0).random(len(gaps) + 1))
        return requests._replace(arrival=(spread - spread[0]) * requests.arrival[-1] / np.ptp(spread))


class LoadCurve:
    """How the share of requests that meet the SLO falls as the rate rises, under one policy on one server.

    It gives no warnings but those of `tails`, since most of the rates that are tried are absurd.
    """

    def __init__(self, policy: Policy, scenario: Scenario, seeds: Sequence[int]) -> None:
        self.policy, self.scenario, self.seeds = policy, scenario, seeds
        with warnings.catch_warnings(action="ignore"):
            self._source = unpaced_source(scenario)
        self.distinct_seeds = self._source.one_per_sample(seeds)
        self.attainments = functools.cache(self._attainments)

    def _attainments(self, rate: float) -> np.ndarray:
        """One for each independent sample, in the order of `distinct_seeds`."""
        shares = pd.Series(attainments_of(self.policy, self._at(rate), self.seeds))
        return shares.groupby(self._source.samples_of(self.seeds), sort=False).mean().to_numpy()

    def attainment(self, rate: float) -> float:
        return float(self.attainments(rate).mean())

    def luck(self, rate: float) -> np.ndarray:
        """Each sample's shift of the rate at which the curve crosses here: its attainment over the slope."""
        at = self.attainment
        falls = ((at(rate / step) - at(rate * step)) / (2 * math.log(step)) for step in _SLOPE_STEPS)
        return (self.attainments(rate) - at(rate)) / next((fall for fall in falls if fall > 0), math.nan)

    def lasting_attainment(self, rate: float) -> float:
        """Short episodes are joined, since each would otherwise begin on an idle server."""
        if self._source.episode_length >= _LONG_EPISODE:
            return self.attainment(rate)
        chains = _Chains(self._at(rate), self.distinct_seeds)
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

    def tails(self, rate: float) -> dict[str, Any]:
        """The fields of `Capacity` that say who pays. It warns if the calibration does not reach the rate."""
        source, parts = self._at(rate), []
        for simulator, row in run_episodes(self.policy, source, source.one_per_episode(self.seeds)):
            simulator.warn_if_outside_fit(row)
            parts.append(simulator.requests(row)[self.scenario.workload.warmup :].copy())
        return tails_of(np.concatenate(parts), self.scenario)

    def _at(self, rate: float) -> Source:
        return self._source.at_rate(min(max(rate, 1e-6), 1e9))


class _Chains(Source):
    """Each of its `seeds` gives several of the source's episodes end to end, repeated if they are few."""

    def __init__(self, source: Source, linked: Sequence[int]) -> None:
        vars(self).update(vars(source), windows=None, _all_fit=True)
        if source.windows:
            linked = sorted(linked, key=source.windows.first_row)
        parts = [source.draw(seed) for seed in linked[: _MOST_REQUESTS // source.episode_length]]
        links = max(_LINKS, math.ceil(_LONG_EPISODE / source.episode_length))
        self.seeds = range(max(len(parts) // links, 1))
        laps = math.ceil(links / len(parts))
        self.episode_length = laps * (len(parts) // len(self.seeds)) * source.episode_length
        self._whole = end_to_end(parts, len(self.seeds) * self.episode_length, laps)
        self.prefixes = self._whole.prefixes

    def draw(self, seed: int) -> Requests:
        chain = rows_of(self._whole, slice(seed * self.episode_length, (seed + 1) * self.episode_length))
        return chain._replace(arrival=chain.arrival - chain.arrival[0], seed=seed)


def saturations_of(policy: Policy, source: Source, seeds: Sequence[int]) -> np.ndarray:
    """A fleet's depends on its router, by how evenly that spreads the load and what the caches then hold."""
    engine, replicas = source.scenario.engine, source.scenario.fleet.replicas
    if replicas == 1 or (len(source.prefixes.names) <= 1 and has_name(policy)):  # those even out the load
        return np.array([source.saturation(seed) for seed in seeds])
    busy = source.at_rate(source.mean_saturation(seeds))
    routes = (simulator.requests(row)["replica"] for simulator, row in run_episodes(policy, busy, seeds))
    routed = zip(map(busy.draw, seeds), routes, strict=True)
    return np.array([saturation_as_routed(engine, requests, own, replicas) for requests, own in routed])


def attainments_of(policy: Policy, source: Source, seeds: Sequence[int]) -> list[float]:
    """For each seed, the share of requests that meet the SLO, in the worst tier that counts."""
    with warnings.catch_warnings(action="ignore", category=OutsideFitWarning):
        return counted_attainments(list(measure(policy, source, seeds)), source.scenario.objective)


def counted_attainments(episodes: Sequence[Metrics], objective: Objective) -> list[float]:
    if not (tiers := objective.tiers):
        return [metrics["slo_attainment"] for metrics in episodes]
    table = pd.DataFrame(episodes).filter(regex=r"^tier_.*_slo_attainment$")
    exempt = [tier_metric(priority, "slo_attainment") for priority, tier in tiers.items() if tier.weight == 0]
    counted = table.drop(columns=exempt, errors="ignore") if {*table} - {*exempt} else table
    worst = counted[counted.mean().idxmin()]  # or a small tier could be starved unseen
    return list(worst.fillna(worst.mean()))


def records_of(policy: Policy, source: Source, seed: int) -> np.ndarray:
    """Of one episode's requests, after the warm-up."""
    [(simulator, row)] = run_episodes(policy, source, [seed])
    return simulator.requests(row)[source.scenario.workload.warmup :]


def _times_of(requests: np.ndarray, scenario: Scenario) -> dict[str, np.ndarray]:
    """An admission or a first token that never came counts as the time-out."""
    arrival, first_token = requests["arrival"], requests["first_token"]
    wait, ttft = np.fmin([requests["start"], first_token] - arrival, scenario.workload.timeout or np.nan)
    return {
        "ttft": ttft,
        "tpot": time_per_output_token(first_token, requests["finish"], requests["response"]),
        "latency": requests["finish"] - arrival,
        "wait": wait,
    }


def times_and_misses(requests: np.ndarray, scenario: Scenario) -> tuple[dict[str, np.ndarray], ...]:
    """For each time that an SLO limits, that of each request, and whether it is over its limit."""
    slos, times, misses = [scenario.objective.slo], {}, {}
    slos += [tier.slo or slos[0] for tier in (scenario.objective.tiers or {}).values()]
    for name, seconds in _times_of(requests, scenario).items():
        limits = np.array([getattr(slo, name, None) or np.inf for slo in slos])
        if np.isfinite(limits).any():
            times[name], misses[name] = seconds, seconds > limits[requests["tier"]]
    return times, misses


def tails_of(requests: np.ndarray, scenario: Scenario) -> dict[str, Any]:
    outcome, misses = requests["outcome"], times_and_misses(requests, scenario)[1]
    misses |= {"timeout": outcome == TIMED_OUT, "max_model_len": outcome == REJECTED}
    missed, served = (
        np.any([*misses.values()], axis=0),
        _times_of(requests, scenario)["ttft"][outcome != REJECTED],
    )
    tails: dict[str, Any] = {"timed_out": float(misses["timeout"].mean())}
    if len(served):
        tails["p99_ttft"], tails["max_ttft"] = np.quantile(served, [0.99, 1]).tolist()
    if missed.any():
        tails["binding"] = max(misses, key=lambda name: misses[name].sum())
        tails["missed_prompt"] = float(np.median(requests["prompt"][missed]) / np.median(requests["prompt"]))
    return tails
