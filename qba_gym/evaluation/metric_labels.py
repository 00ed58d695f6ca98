"""What a figure calls each metric."""

from qba_gym.engine.metrics import HIGHER_IS_BETTER, split_tier_metric

_STATISTICS = {"mean": "Mean", "p50": "Median", "p90": "P90", "p99": "P99", "max": "Max"}
_TIMES = {
    "wait": "wait",
    "ttft": "time to first token",
    "tpot": "time per output token",
    "latency": "latency",
}

AXIS_LABELS = {
    "cost": "Mean cost of a request",
    **{
        f"{statistic}_{time}": f"{adjective} {noun} (s)"
        for statistic, adjective in _STATISTICS.items()
        for time, noun in _TIMES.items()
    },
    "short_p99_wait": "True-short P99 wait (s)",
    "long_p99_wait": "True-long P99 wait (s)",
    "throughput": "Throughput (tokens/s)",
    "utilization": "Token budget used (share)",
    "kv_peak": "Peak KV in use (tokens)",
    "kv_overflow_rate": "KV overflow (share of batches)",
    "preemptions": "Preemptions (per episode)",
    "promotions": "Promotions (per episode)",
    "batches": "Batches (per episode)",
    "prefix_hit_rate": "Prompt tokens found in the cache (share)",
    "imbalance": "Busiest replica's tokens above the mean (share)",
    "timeouts": "Time-outs (per episode)",
    "rejections": "Rejected requests (per episode)",
    "slo_attainment": "Requests that meet the SLO (share)",
    "goodput": "Goodput (requests/s)",
}
# A comparison has many episodes, so its labels say how their percentiles and peaks were combined.
_OVER_EPISODES = {
    **AXIS_LABELS,
    **{
        f"{percentile}_{time}": f"Mean {percentile.upper()} {noun} (s)"
        for percentile in ("p50", "p90", "p99")
        for time, noun in _TIMES.items()
    },
    "short_p99_wait": "Mean true-short P99 wait (s)",
    "long_p99_wait": "Mean true-long P99 wait (s)",
    "max_wait": "Longest wait in any episode (s)",
    "kv_peak": "Mean peak KV in use (tokens)",
}
_NEITHER_IS_BETTER = ("promotions", "batches")


def label_with_direction(metric: str) -> str:
    """For a comparison. A column of the user's own keeps its name, and claims no direction."""
    if (tier := split_tier_metric(metric)) and tier[1] in AXIS_LABELS:
        return f"Priority {tier[0]}\n{label_with_direction(tier[1])}"
    if metric not in _OVER_EPISODES or metric in _NEITHER_IS_BETTER:
        return _OVER_EPISODES.get(metric, metric)
    return f"{_OVER_EPISODES[metric]}; {'higher' if metric in HIGHER_IS_BETTER else 'lower'} is better"
