"""The figures of a finished episode."""

import numba
import numpy as np

from qba_gym._compile import kernel
from qba_gym._quantiles import quantiles
from qba_gym.engine.cost import cost_of
from qba_gym.engine.state import LONG, SLOTS, Array, Sim, array_type, sim_in
from qba_gym.scenario import Scenario

_TIMES = ("ttft", "tpot", "latency")
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_TIME_LEVELS, _WAIT_LEVELS = np.array(list(_PERCENTILES.values())), np.array([0.5, 0.99, 1.0])
SLO_METRICS = ("slo_attainment", "goodput")
METRICS = (
    *("cost", "mean_wait", "p50_wait", "p99_wait", "max_wait", "short_p99_wait", "long_p99_wait"),
    *(f"{statistic}_{time}" for time in _TIMES for statistic in ("mean", *_PERCENTILES)),
    *("throughput", "utilization", "kv_peak", "kv_overflow_rate", "preemptions", "promotions", "batches"),
)
HIGHER_IS_BETTER = ("throughput", "utilization", *SLO_METRICS)


def measure(slots: tuple[Array, ...], slot: int, scenario: Scenario) -> dict[str, float]:
    """The metrics that are defined for this episode."""
    state, slo = Sim(*slots).state[slot], scenario.objective.slo
    count = int(state["size"] - state["warmup"])
    samples = np.empty((5, count))
    limits = [getattr(slo, time, None) or np.inf for time in _TIMES]
    cost, tokens, span, longs, streamed, attained = _collect.call(slots, slot, samples, *limits)
    wait, by_class, ttft, tpot, latency = samples
    short, long, tpot = by_class[: count - longs], by_class[count - longs :], tpot[:streamed]

    metrics = {"cost": cost / count, "mean_wait": float(wait.sum()) / count}
    metrics["p50_wait"], metrics["p99_wait"], metrics["max_wait"] = quantiles(wait, _WAIT_LEVELS)
    for name, sample in (("short_p99_wait", short), ("long_p99_wait", long)):
        if len(sample):
            [metrics[name]] = quantiles(sample, _TIME_LEVELS[-1:])
    for time, sample in zip(_TIMES, (ttft, tpot, latency), strict=True):
        if len(sample):
            metrics[f"mean_{time}"] = float(sample.sum()) / len(sample)
            for name, value in zip(_PERCENTILES, quantiles(sample, _TIME_LEVELS), strict=True):
                metrics[f"{name}_{time}"] = value

    batches = int(state["batches"] - state["warmup_batches"])
    if span > 0:
        metrics["throughput"] = tokens / span
    metrics["utilization"] = int(state["charged_tokens"]) / (batches * int(state["token_budget"]))
    metrics["kv_peak"] = round(int(state["kv_peak"]) / scenario.engine.kv_packing)
    metrics["kv_overflow_rate"] = int(state["overflows"]) / batches
    metrics["preemptions"] = int(state["preemptions"])
    metrics["promotions"] = int(state["promotions"])
    metrics["batches"] = batches
    if slo is not None:
        metrics["slo_attainment"] = attained / count
        if span > 0:
            metrics["goodput"] = attained / span
    return metrics


@kernel(SLOTS, numba.int64, array_type("f8", 2), numba.float64, numba.float64, numba.float64)
def _collect(
    slots: tuple[Array, ...], slot: int, samples: Array, max_ttft: float, max_tpot: float, max_latency: float
) -> tuple[float, int, float, int, int, int]:
    sim = sim_in(slots, slot)
    state = sim.state
    waits, waits_by_class, ttfts, tpots, latencies = (
        samples[0],
        samples[1],
        samples[2],
        samples[3],
        samples[4],
    )
    cost = last_finish = 0.0
    tokens = longs = streamed = attained = 0
    for row in range(len(waits)):
        request = sim.requests[state.warmup + row]
        is_long = request.true_class == LONG
        waits[row] = request.start - request.arrival
        waits_by_class[len(waits) - 1 - longs if is_long else row - longs] = waits[row]
        longs += is_long
        ttfts[row] = request.first_token - request.arrival
        latencies[row] = request.finish - request.arrival
        # N tokens have N − 1 gaps. A single token has none, and meets any limit on them.
        tpot = (request.finish - request.first_token) / max(request.response - 1, 1)
        tpots[streamed] = tpot
        streamed += request.response > 1
        attained += ttfts[row] <= max_ttft and tpot <= max_tpot and latencies[row] <= max_latency
        cost += cost_of(state, request.true_class, request.stalled)
        tokens += request.prompt + request.response
        last_finish = max(last_finish, request.finish)
    return cost, tokens, last_finish - sim.requests[state.warmup].arrival, longs, streamed, attained
