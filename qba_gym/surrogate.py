"""The paper's M/G/n surrogate (sections II-B and III). It ranks the rules; it does not predict waits.

Equations 1–4 are `service_moments` and `effective_parallelism`, 6–7 are `predicted_rates`, 8 is `erlang_c`
and `allen_cunneen`, 9–10 are `priority_waits`, and 11–15 are the model's `promoted_share` and `mean_wait`,
which raises `UnstableLoad` at a load of 1 or more.

`fit` runs FCFS at 30 requests a second on seed 42, and chooses the n whose predicted wait is nearest. It
measures the share of requests that AA and QBA promote at five rates, and interpolates.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaincc, gammaln, xlogy

from qba_gym._checks import InputError, real_number, whole_number
from qba_gym.baselines import AA, FCFS, PSF, QBA
from qba_gym.experiments.evaluation import simulate
from qba_gym.scenario import limits_of, resolve
from qba_gym.scheduling.rules import DEFAULT_GAMMA, DEFAULT_K

__all__ = [
    "Moments",
    "Surrogate",
    "UnstableLoad",
    "allen_cunneen",
    "effective_parallelism",
    "erlang_c",
    "fit",
    "predicted_rates",
    "priority_waits",
    "service_moments",
]

_CLOSURE_RATES = (25, 27, 29, 31, 33)


class UnstableLoad(InputError):
    """The load is 1 or more, so the queue has no steady state."""


class Moments(NamedTuple):
    """E[S] and E[S²] of a service time."""

    mean: float
    square: float

    @classmethod
    def of(cls, sample: ArrayLike) -> "Moments":
        values = np.asarray(sample, float)
        return cls(float(values.mean()), float((values**2).mean())) if values.size else cls(0.0, 0.0)


def service_moments(
    prompt_tokens: ArrayLike,
    response_tokens: ArrayLike,
    overhead: float,
    prefill_time: float,
    decode_time: float,
    chunk: int = 1,
    block: int = 1,
) -> Moments:
    """Equations 1–4: S = overhead + prefill_time ⌈P / chunk⌉ + decode_time ⌈D / block⌉, over a sample."""
    prefills, decodes = np.ceil(np.divide(prompt_tokens, chunk)), np.ceil(np.divide(response_tokens, block))
    return Moments.of(overhead + prefill_time * prefills + decode_time * decodes)


def effective_parallelism(token_budget: int, decode_block: int, safe_concurrency: float = math.inf) -> int:
    """n = ⌊min(B / q, n_safe)⌋."""
    return math.floor(min(token_budget / decode_block, safe_concurrency))


def predicted_rates(
    rate: float, long_share: float, short_to_long: float = 0, long_to_short: float = 0
) -> tuple[float, float]:
    """Equations 6 and 7: the arrival rates of the predicted-short and predicted-long classes."""
    for name, share in {
        "long_share": long_share,
        "short_to_long": short_to_long,
        "long_to_short": long_to_short,
    }.items():
        real_number(name, share, 0, 1)
    long = rate * (short_to_long * (1 - long_share) + (1 - long_to_short) * long_share)
    return rate - long, long


def erlang_c(servers: int, offered_load: float) -> float:
    """The probability that an arrival waits in M/M/n, with `offered_load` = λ E[S]."""
    whole_number("servers", servers, 1, 10**9)
    load = real_number("offered_load", offered_load, 0, math.inf) / servers
    if load >= 1:
        raise UnstableLoad(f"the load is unstable (ρ = {load:.4f} on {servers} servers); lower the rate")
    # Erlang B is a Poisson pmf over its cdf.
    blocking = math.exp(xlogy(servers, offered_load) - offered_load - gammaln(servers + 1)) / gammaincc(
        servers + 1, offered_load
    )
    return float(blocking / (1 - load * (1 - blocking)))


def allen_cunneen(rate: float, service: Moments, servers: int, arrival_cv2: float = 1) -> float:
    """Equation 8: the mean wait under FCFS."""
    mean = real_number("the mean service time", service[0], 1e-12, 1e12)
    service_cv2 = service[1] / mean**2 - 1
    waits = erlang_c(servers, real_number("rate", rate, 0, 1e12) * mean)
    return (arrival_cv2 + service_cv2) / 2 * waits / (servers / mean - rate)


def priority_waits(rate: float, service: Moments, servers: int, priority_load: float) -> tuple[float, float]:
    """Equations 9 and 10: the mean waits of the first class, of load `priority_load`, and of the rest."""
    wait = allen_cunneen(rate, service, servers)
    load = rate * service[0] / servers
    first = (1 - load) * wait / (1 - real_number("priority_load", priority_load, 0, load + 1e-12))
    return first, first / (1 - load)


@dataclass(frozen=True)
class Surrogate:
    """From `fit`. For AA and QBA, `promotions` has each closure run's (rate, promoted, predicted long)."""

    short: Moments
    long: Moments
    long_share: float
    service: Moments
    servers: int
    simulated_wait: float
    promotions: Mapping[AA | QBA, tuple[tuple[float, int, int], ...]]

    def promoted_share(self, policy: AA | QBA, rate: float) -> float:
        """φ. The load is proportional to the rate, so this interpolates in either."""
        if policy not in self.promotions:
            raise InputError(f"this surrogate has no closure for {policy!r}; pass its k and gamma to fit")
        rates, promoted, longs = np.array(self.promotions[policy]).T
        share = float(np.interp(rate, rates, promoted / np.maximum(longs, 1)))
        if isinstance(policy, QBA) and self.long_share:
            return min(share, (1 - self.long_share) / (policy.k * self.long_share))
        return share

    def mean_wait(self, policy: FCFS | PSF | AA | QBA, rate: float) -> float:
        """Equations 8, 11 and 15, in seconds. Raises `UnstableLoad` past the surrogate's capacity."""
        if isinstance(policy, FCFS):
            return allen_cunneen(rate, self.service, self.servers)
        promoted = 0 if isinstance(policy, PSF) else self.promoted_share(policy, rate) * self.long_share
        work_first = (1 - self.long_share) * self.short.mean + promoted * self.long.mean
        first, rest = priority_waits(rate, self.service, self.servers, rate * work_first / self.servers)
        share_behind = self.long_share - promoted
        return (1 - share_behind) * first + share_behind * rest


def fit(
    rate: float = 30,
    closure_rates: tuple[float, ...] = _CLOSURE_RATES,
    *,
    k: int = DEFAULT_K,
    gamma: float = DEFAULT_GAMMA,
    seed: int = 42,
    **scenario: Any,
) -> Surrogate:
    """The paper's protocol: moments and n from one FCFS run at `rate`, and φ from runs at `closure_rates`."""
    base = resolve(**{"scenario": "paper", **scenario})
    run = simulate(FCFS(), seed, scenario=base, workload={"rate": rate})
    times, is_long = run.requests["finish"] - run.requests["start"], run.requests["predicted_long"]
    service, wait = Moments.of(times), run.metrics["mean_wait"]

    fewest, most = math.floor(rate * service.mean) + 1, limits_of(base.engine).running
    candidates = range(fewest, min(most, fewest + 10_000) + 1)
    if not candidates:
        raise UnstableLoad(f"a rate of {rate:g} is unstable even on {most} servers; lower it")
    servers = min(candidates, key=lambda count: abs(allen_cunneen(rate, service, count) - wait))

    def count_promotions(policy: AA | QBA, at: float) -> tuple[float, int, int]:
        closure = simulate(policy, seed, scenario=base, workload={"rate": at})
        return at, int(closure.metrics["promotions"]), int(closure.requests["predicted_long"].sum())

    policies: tuple[AA | QBA, ...] = (AA(gamma), QBA(k, gamma))
    promotions = {
        policy: tuple(count_promotions(policy, at) for at in sorted(closure_rates)) for policy in policies
    }
    short, long = Moments.of(times[~is_long]), Moments.of(times[is_long])
    return Surrogate(short, long, float(is_long.mean()), service, servers, wait, promotions)
