"""Routers, which choose each request's replica. Those of real programs have their names and defaults."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.base import Baseline, knob
from qba_gym.scheduling import ledger as rules
from qba_gym.scheduling.ledger import SCRAPE_INTERVAL, Routing

_MOST, _SHORTEST_INTERVAL = 1e6, 0.001
_WEIGHTS = (0, 0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.5, 1, 2, 3, 4, 8, 16, 32, 64)
_THRESHOLDS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1)
_COUNTS, _RATIOS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64), (1, 1.1, 1.25, 1.5, 2, 2.5, 4)
_BLOCKS = (0, 4, 16, 64, 256, 1024)


class Router(Baseline):
    """In a fleet, it takes the place of `fleet.router`."""


def routing_of(router: Router) -> Routing:
    return Routing(
        router._rule, **{key: value for key, value in vars(router).items() if key in Routing._fields}
    )


@dataclass(frozen=True)
class RoundRobin(Router, name="round-robin", rule=rules.ROUND_ROBIN):
    """Each replica in turn."""


@dataclass(frozen=True)
class LeastLoaded(Router, name="least-loaded", rule=rules.LEAST_LOADED):
    """The replica with the fewest requests in flight, or the first of several."""


@dataclass(frozen=True)
class PowerOfTwo(Router, name="power-of-two", rule=rules.POWER_OF_TWO):
    """Of two random replicas, the one with fewer requests in flight."""


@dataclass(frozen=True)
class VllmBalancer(Router, name="vllm-balancer", rule=rules.VLLM_BALANCER):
    """vLLM's own, for data parallelism with one API server: the fewest requests, by its count or the reports.

    Those that wait count up to four times once the KV cache is over half full. Replicas report every
    `interval` seconds.
    """

    interval: float = knob(0.1, _SHORTEST_INTERVAL, _MOST)


@dataclass(frozen=True)
class CacheAware(Router, name="cache-aware", rule=rules.CACHE_AWARE):
    """vllm-router's default: the replica that was sent the longest prefix of this prompt.

    It takes the least loaded one instead if that prefix is at most `cache_threshold` of the prompt, or if the
    most requests in flight exceed the fewest by `balance_abs_threshold`, and `balance_rel_threshold` times.
    """

    cache_threshold: float = knob(0.3, 0, 1, grid=(0.05, 0.15, 0.3, 0.5, 0.8), fine=_THRESHOLDS)
    balance_abs_threshold: int = knob(64, 0, 10**9, grid=(1, 2, 4, 8, 16, 64), fine=_COUNTS)
    balance_rel_threshold: float = knob(1.5, 1, _MOST, grid=(1.1, 1.5, 2.5), fine=_RATIOS)


@dataclass(frozen=True)
class KvCost(Router, name="kv-cost", rule=rules.KV_COST):
    """Dynamo's KV router: the fewest tokens to prefill, times `prefill_load_scale`, plus prompt tokens held.

    Both count this request's. A cached token is `overlap_score_credit` fewer to prefill, and each request in
    flight adds `decode_active_request_weight` blocks of 16 tokens.
    """

    overlap_score_credit: float = knob(1.0, 0, _MOST, grid=(1.0, 2.0, 4.0), fine=(0.5, 1, 1.5, 2, 3, 4, 8))
    prefill_load_scale: float = knob(1.0, 0, _MOST, grid=(0.25, 1.0, 4.0, 16.0, 64.0), fine=_WEIGHTS)
    decode_active_request_weight: float = knob(0.0, 0, _MOST, grid=(0.0, 16.0, 256.0), fine=_BLOCKS)


@dataclass(frozen=True)
class Weighted(Router, name="weighted", rule=rules.WEIGHTED):
    """llm-d's default: the highest weighted sum of a short queue, a free KV cache and a matching prefix.

    Each is a score from 0 to 1. The first two are scraped every `interval` seconds.
    """

    queue_weight: float = knob(2.0, 0, _MOST, grid=(0.5, 2.0, 8.0), fine=_WEIGHTS)
    kv_weight: float = knob(2.0, 0, _MOST, grid=(0.5, 2.0, 8.0, 32.0), fine=_WEIGHTS)
    prefix_weight: float = knob(3.0, 0, _MOST, grid=(1.0, 3.0, 10.0), fine=_WEIGHTS)
    interval: float = knob(SCRAPE_INTERVAL, _SHORTEST_INTERVAL, _MOST)


@dataclass(frozen=True)
class LMetric(Router, name="lmetric", rule=rules.LMETRIC):
    """vllm-router's `kv_aware`: the lowest product of uncached tokens to prefill and requests in flight.

    Both count this request.
    """


@dataclass(frozen=True)
class LeastDelay(Router, name="least-delay", rule=rules.LEAST_DELAY):
    """The least expected delay: the request's own, plus `others_weight` times what it causes those in flight.

    Both are for prefill and, times `decode_weight`, for decoding beside the KV in use. `overfill_weight` is
    on the wait for a cache that would be over full. No real router has this rule.
    """

    decode_weight: float = knob(1.0, 0, _MOST, grid=(0.0, 0.1, 0.3, 1.0), fine=_WEIGHTS)
    others_weight: float = knob(1.0, 0, _MOST, grid=(0.0, 0.03, 0.1, 0.3, 1.0), fine=_WEIGHTS)
    overfill_weight: float = knob(1.0, 0, _MOST, grid=(0.0, 1.0, 4.0), fine=_WEIGHTS)


@dataclass(frozen=True)
class Score(Router, rule=rules.CALLER):
    """At each arrival, `fn(replicas, request)` scores the replicas. The first of the highest gets it.

    `replicas` is a read-only record array with `in_flight`, `prefill_tokens`, `held_tokens` and
    `cached_tokens`, and with the `waiting`, `running` and `kv_share` that each reports every `interval`
    seconds. `request` has `id`, `arrival`, `prompt_tokens`, `predicted_tokens` and `priority`.
    """

    fn: Callable[[Any, Any], Any]
    _: KW_ONLY
    interval: float = knob(SCRAPE_INTERVAL, _SHORTEST_INTERVAL, _MOST)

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
