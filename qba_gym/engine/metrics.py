"""The figures of a finished episode."""

import warnings

import numpy as np

from qba_gym._checks import unknown
from qba_gym._compile import Array, array_type, kernel
from qba_gym._errors import InputError
from qba_gym._quantiles import quantiles
from qba_gym.engine.cost import compiled_tpot, final_cost, meets_slo
from qba_gym.engine.state import CONFIG, REQUEST
from qba_gym.scenario import Scenario
from qba_gym.scheduling.state import LONG

_TIMES = ("ttft", "tpot", "latency")
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
SLO_METRICS = ("slo_attainment", "goodput")
METRICS = (
    *("cost", "mean_wait", "p50_wait", "p99_wait", "max_wait", "short_p99_wait", "long_p99_wait"),
    *(f"{statistic}_{time}" for time in _TIMES for statistic in ("mean", *_PERCENTILES)),
    *("throughput", "utilization", "kv_peak", "kv_overflow_rate", "preemptions", "promotions", "batches"),
)
HIGHER_IS_BETTER = ("throughput", "utilization", *SLO_METRICS)


def check_metric(metric: str, scenario: Scenario) -> None:
    """For a metric that is about to be optimised."""
    objective = scenario.objective
    if metric not in METRICS + SLO_METRICS:
        raise InputError(unknown("metric", metric, METRICS + SLO_METRICS))
    if metric in SLO_METRICS and objective.slo is None:
        raise InputError(f"{metric} needs an SLO; set objective.slo, such as {{'ttft': 2.0}}")
    if objective.slo is not None and objective.measure != "slo" and metric not in SLO_METRICS:
        warnings.warn(
            f"the SLO is reported but not optimised, because the measure is {objective.measure!r}; "
            'set objective.measure to "slo" to optimise it',
            stacklevel=3,
        )


def measure(config: Array, episode: Array, requests: Array, scenario: Scenario) -> dict[str, float]:
    """The metrics that are defined for this episode."""
    requests, slo = requests[scenario.workload.warmup :], scenario.objective.slo
    count = len(requests)
    samples = np.empty((5, count))
    cost, tokens, span, longs, streamed, attained = _collect.call(config, requests, samples)
    wait, by_class, ttft, tpot, latency = samples
    short, long, tpot = by_class[: count - longs], by_class[count - longs :], tpot[:streamed]

    metrics = {"cost": cost / count, "mean_wait": float(wait.sum()) / count}
    metrics["p50_wait"], metrics["p99_wait"], metrics["max_wait"] = quantiles(wait, (0.5, 0.99, 1))
    for name, sample in (("short_p99_wait", short), ("long_p99_wait", long)):
        if len(sample):
            [metrics[name]] = quantiles(sample, [0.99])
    for time, sample in zip(_TIMES, (ttft, tpot, latency), strict=True):
        if len(sample):
            metrics[f"mean_{time}"] = float(sample.sum()) / len(sample)
            for name, value in zip(_PERCENTILES, quantiles(sample, _PERCENTILES.values()), strict=True):
                metrics[f"{name}_{time}"] = value

    batches = int(episode["batches"] - episode["warmup_batches"])
    if span > 0:
        metrics["throughput"] = tokens / span
    metrics["utilization"] = int(episode["charged_tokens"]) / (batches * scenario.engine.token_budget)
    metrics["kv_peak"] = round(int(episode["kv_peak"]) / scenario.engine.kv_packing)
    metrics["kv_overflow_rate"] = int(episode["overflows"]) / batches
    metrics["preemptions"] = int(episode["preemptions"])
    metrics["promotions"] = int(episode["promotions"])
    metrics["batches"] = batches
    if slo is not None:
        metrics["slo_attainment"] = attained / count
        if span > 0:
            metrics["goodput"] = attained / span
    return metrics


@kernel(array_type(CONFIG), array_type(REQUEST), array_type("f8", 2))
def _collect(config: Array, requests: Array, samples: Array) -> tuple[float, int, float, int, int, int]:
    waits, waits_by_class = samples[0], samples[1]
    ttfts, tpots, latencies = samples[2], samples[3], samples[4]
    cost = last_finish = 0.0
    tokens = longs = streamed = attained = 0
    for row in range(len(waits)):
        request = requests[row]
        is_long = request.true_class == LONG
        waits[row] = request.start - request.arrival
        waits_by_class[len(waits) - 1 - longs if is_long else row - longs] = waits[row]
        longs += is_long
        ttfts[row] = request.first_token - request.arrival
        latencies[row] = request.finish - request.arrival
        tpot = compiled_tpot(request.first_token, request.finish, request.response)
        tpots[streamed] = tpot
        streamed += request.response > 1
        attained += meets_slo(config[0], request)
        cost += final_cost(config[0], request)
        tokens += request.prompt + request.response
        last_finish = max(last_finish, request.finish)
    return cost, tokens, last_finish - requests[0].arrival, longs, streamed, attained
