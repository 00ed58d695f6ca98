"""What a figure calls each metric."""

from qba_gym.engine.metrics import HIGHER_IS_BETTER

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
_NEITHER_IS_BETTER = ("promotions", "batches")


def label_with_direction(metric: str) -> str:
    """A column of the user's own keeps its name, and claims no direction."""
    if metric not in AXIS_LABELS or metric in _NEITHER_IS_BETTER:
        return AXIS_LABELS.get(metric, metric)
    return f"{AXIS_LABELS[metric]}; {'higher' if metric in HIGHER_IS_BETTER else 'lower'} is better"
