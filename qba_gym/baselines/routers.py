"""Routers, which choose each request's replica. Those of real programs have their names and defaults."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from qba_gym._checks import InputError, real_number, whole_number
from qba_gym.baselines.base import Baseline
from qba_gym.scheduling import ledger as rules
from qba_gym.scheduling.ledger import SCRAPE_INTERVAL, Routing

_MOST, _SHORTEST_INTERVAL = 1e6, 0.001


class Router(Baseline):
    """In a fleet, it takes the place of `fleet.router`."""

    def __post_init__(self) -> None:
        for name in vars(self).keys() & Routing._fields:
            real_number(name, getattr(self, name), _SHORTEST_INTERVAL if name == "interval" else 0, _MOST)


def routing_of(router: Router) -> Routing:
    return Routing(
        router._rule, **{key: value for key, value in vars(router).items() if key in Routing._fields}
    )


@dataclass(frozen=True)
class RoundRobin(Router):
    """Each replica in turn."""

    _rule = rules.ROUND_ROBIN


@dataclass(frozen=True)
class LeastLoaded(Router):
    """The replica with the fewest requests in flight, or the first of several."""

    _rule = rules.LEAST_LOADED


@dataclass(frozen=True)
class PowerOfTwo(Router):
    """Of two random replicas, the one with fewer requests in flight."""

    _rule = rules.POWER_OF_TWO


@dataclass(frozen=True)
class VllmBalancer(Router):
    """vLLM's own, for data parallelism with one API server: the fewest requests, by its count or the reports.

    Those that wait count up to four times once the KV cache is over half full. Replicas report every
    `interval` seconds.
    """

    interval: float = 0.1
    _rule = rules.VLLM_BALANCER


@dataclass(frozen=True)
class CacheAware(Router):
    """vllm-router's default: the replica that was sent the longest prefix of this prompt.

    It takes the least loaded one instead if that prefix is at most `cache_threshold` of the prompt, or if the
    most requests in flight exceed the fewest by `balance_abs_threshold`, and `balance_rel_threshold` times.
    """

    cache_threshold: float = 0.3
    balance_abs_threshold: int = 64
    balance_rel_threshold: float = 1.5
    _rule = rules.CACHE_AWARE

    def __post_init__(self) -> None:
        real_number("cache_threshold", self.cache_threshold, 0, 1)
        whole_number("balance_abs_threshold", self.balance_abs_threshold, 0, 10**9)
        real_number("balance_rel_threshold", self.balance_rel_threshold, 1, _MOST)


@dataclass(frozen=True)
class KvCost(Router):
    """Dynamo's KV router: the fewest tokens to prefill, times `prefill_load_scale`, plus prompt tokens held.

    Both count this request's. A cached token is `overlap_score_credit` fewer to prefill, and each request in
    flight adds `decode_active_request_weight` blocks of 16 tokens.
    """

    overlap_score_credit: float = 1.0
    prefill_load_scale: float = 1.0
    decode_active_request_weight: float = 0.0
    _rule = rules.KV_COST


@dataclass(frozen=True)
class Weighted(Router):
    """llm-d's default: the highest weighted sum of a short queue, a free KV cache and a matching prefix.

    Each is a score from 0 to 1. The first two are scraped every `interval` seconds.
    """

    queue_weight: float = 2.0
    kv_weight: float = 2.0
    prefix_weight: float = 3.0
    interval: float = SCRAPE_INTERVAL
    _rule = rules.WEIGHTED


@dataclass(frozen=True)
class LMetric(Router):
    """vllm-router's `kv_aware`: the lowest product of uncached tokens to prefill and requests in flight.

    Both count this request.
    """

    _rule = rules.LMETRIC


@dataclass(frozen=True)
class LeastDelay(Router):
    """The least expected delay: the request's own, plus `others_weight` times what it causes those in flight.

    Both are for prefill and, times `decode_weight`, for decoding beside the KV in use. `overfill_weight` is
    on the wait for a cache that would be over full. No real router has this rule.
    """

    decode_weight: float = 1.0
    others_weight: float = 1.0
    overfill_weight: float = 1.0
    _rule = rules.LEAST_DELAY


@dataclass(frozen=True)
class Score(Router):
    """At each arrival, `fn(replicas, request)` scores the replicas. The first of the highest gets it.

    `replicas` is a read-only record array with `in_flight`, `prefill_tokens`, `held_tokens` and
    `cached_tokens`, and with the `waiting`, `running` and `kv_share` that each reports every `interval`
    seconds. `request` has `id`, `arrival`, `prompt_tokens`, `predicted_tokens` and `priority`.
    """

    fn: Callable[[Any, Any], Any]
    _: KW_ONLY
    interval: float = SCRAPE_INTERVAL
    _rule = rules.CALLER

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise InputError(f"Score needs a function fn(replicas, request), not {self.fn!r:.80}")
        super().__post_init__()

    def __repr__(self) -> str:
        """Without the function's address, since this names the policy in tables."""
        interval = f", interval={self.interval!r}" * (self.interval != SCRAPE_INTERVAL)
        return f"Score({getattr(self.fn, '__name__', type(self.fn).__name__)}{interval})"


def choice_of(score: Score, replicas: np.recarray, request: np.record) -> int:
    try:
        scores = np.asarray(score.fn(replicas, request))
    except (AttributeError, TypeError, ValueError) as error:
        fields = (", ".join(each.dtype.names or ()) for each in (replicas, request))
        error.add_note(
            "Score calls fn(replicas, request). The first has the fields {}, and the second {}.".format(
                *fields
            )
        )
        raise
    if scores.shape != replicas.shape or scores.dtype.kind not in "biuf":
        raise InputError(
            f"Score's function must return one number per replica, shape {replicas.shape}, but it returned "
            f"{scores.dtype} values of shape {scores.shape}"
        )
    if np.isnan(scores).any():
        raise InputError(
            f"Score's function gave a NaN score for request {request['id']}. Look for 0 / 0, or for "
            "predicted_tokens, which a router has only from a trace, predictor.log_error or a function"
        )
    return int(scores.argmax())
