"""The figures of a finished episode, and whether the engine's calibration covers it."""

import re
import warnings
from typing import NamedTuple

import numpy as np

from qba_gym._checks import InputError, unknown
from qba_gym._compile import Array, array_type, inlined, kernel
from qba_gym.engine.clients import FINISHED, LOST, OPENS, REJECTED
from qba_gym.engine.cost import compiled_tpot, final_cost, meets_slo, rejection_cost
from qba_gym.engine.requests import Requests, quantiles
from qba_gym.engine.state import CONFIG, REQUEST
from qba_gym.scenario import Engine, Scenario, limits_of
from qba_gym.scenario.resolving import has_tiers
from qba_gym.scenario.sections import has_slo
from qba_gym.scheduling.rules import LONG

_FEWEST_MEASURED = 0.25  # of the turns after the warm-up, for a throughput that leaves out the drain
_TIMES = ("ttft", "tpot", "latency")
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
SLO_METRICS = ("slo_attainment", "goodput")
SESSION_METRICS = ("turns_per_hour", "max_ttft", "lost_turns")
METRICS = (
    *("cost", "mean_wait", "p50_wait", "p99_wait", "max_wait", "short_p99_wait", "long_p99_wait"),
    *(f"{statistic}_{time}" for time in _TIMES for statistic in ("mean", *_PERCENTILES)),
    *("throughput", "utilization", "kv_peak", "kv_overflow_rate", "preemptions", "promotions", "batches"),
)
# Those that only some scenarios have.
OPTIONAL_METRICS = ("prefix_hit_rate", "timeouts", "rejections", *SLO_METRICS, "imbalance", *SESSION_METRICS)
ALL_METRICS = METRICS + OPTIONAL_METRICS
# A table has these for each tier, as in tier_10_mean_ttft.
TIER_METRICS = ("cost", "mean_ttft", "p99_ttft", "max_wait", "slo_attainment")
HIGHER_IS_BETTER = ("prefix_hit_rate", "throughput", "utilization", *SLO_METRICS, "turns_per_hour")


def metrics_of(scenario: Scenario) -> tuple[str, ...]:
    applies = {
        "prefix_hit_rate": scenario.engine.prefix_caching,
        "timeouts": scenario.workload.timeout,
        "imbalance": scenario.fleet.replicas > 1,
        "rejections": limits_of(scenario.engine).longest_request,
        **dict.fromkeys(SLO_METRICS, has_slo(scenario.objective)),
        **dict.fromkeys(SESSION_METRICS, scenario.workload.sessions),
    }
    return METRICS + tuple(name for name in OPTIONAL_METRICS if applies[name])


def missing_metric(metric: str) -> InputError:
    needs = {
        "prefix_hit_rate": 'prefix caching; set engine.server to "vllm", and leave prefix_caching on',
        "imbalance": "several replicas; set fleet.replicas",
        "timeouts": "clients that give up; set workload.timeout",
        "rejections": "a limit on a request's length; set engine.max_model_len",
        **dict.fromkeys(SESSION_METRICS, "sessions; give a trace whose turns wait"),
    }.get(metric, "an SLO; set objective.slo, such as {'ttft': 2.0}, or --objective slo.ttft=2")
    return InputError(f"{metric} needs {needs}")


def check_metric(metric: str, scenario: Scenario) -> None:
    """For a metric that is about to be optimised."""
    objective, metric = scenario.objective, untiered(metric) if has_tiers(scenario) else metric
    if metric not in ALL_METRICS:
        raise InputError(unknown("metric", metric, ALL_METRICS))
    if metric not in metrics_of(scenario):
        raise missing_metric(metric)
    if objective.slo is not None and objective.measure != "slo" and metric not in SLO_METRICS:
        warnings.warn(
            f"the SLO is reported but not optimised, because the measure is {objective.measure!r}; "
            'set objective.measure to "slo" to optimise it',
            stacklevel=3,
        )


def measure(
    config: Array, replica: Array, requests: Array, scenario: Scenario, sessions: Requests | None
) -> dict[str, float]:
    """The metrics that are defined for this episode."""
    everyone, requests = requests, requests[scenario.workload.warmup :]
    metrics = _of_requests(config, requests)
    if metrics["rejections"] == len(requests):  # each costs as much as the costliest of the warm-up
        metrics["cost"] = _collect.call(config, everyone, np.empty((5, len(everyone)))).rejection
    batches = int(replica["batches"] - replica["warmup_batches"])
    metrics["utilization"] = int(replica["charged_tokens"]) / (max(batches, 1) * scenario.engine.token_budget)
    metrics["kv_peak"] = round(int(replica["kv_peak"]) / scenario.engine.kv_packing)
    metrics["kv_overflow_rate"] = int(replica["overflows"]) / max(batches, 1)
    metrics["preemptions"] = int(replica["preemptions"])
    metrics["promotions"] = int(replica["promotions"])
    metrics["batches"] = batches
    if sessions:
        metrics["lost_turns"] = int((requests["role"] == LOST).sum())
        metrics["rejections"] -= metrics["lost_turns"]
        metrics["turns_per_hour"] = _turns_per_hour(everyone, scenario.workload.warmup, sessions)
    if scenario.fleet.replicas > 1:
        sent = (requests["prompt"] + requests["response"].astype(float)) * (requests["role"] != LOST)
        tokens = np.bincount(requests["replica"], sent)
        metrics["imbalance"] = float(tokens.max() / max(tokens.sum(), 1)) * scenario.fleet.replicas - 1
    metrics = {name: metrics[name] for name in metrics_of(scenario) if name in metrics}
    for priority, own in by_tier(config, requests, scenario).items() if has_tiers(scenario) else ():
        metrics |= {tier_metric(priority, name): own[name] for name in TIER_METRICS if name in own}
    return metrics


def _turns_per_hour(requests: Array, warmup: int, sessions: Requests) -> float:
    """Of sessions that were not cut short, until the last one starts, since fewer are then in flight."""
    session = np.cumsum(sessions.turn == 0)[requests["turn"]]
    finishes = requests["finish"][~np.isin(session, session[requests["outcome"] != FINISHED])]
    released = np.maximum.accumulate(requests["arrival"])  # a cap releases a session later than it arrives
    last_start = np.flatnonzero(requests["role"] == OPENS)[-1]
    begin, end = released[warmup], released[last_start]
    if last_start - warmup < _FEWEST_MEASURED * (len(requests) - warmup) or end <= begin:
        end = finishes.max(initial=begin)
    done = np.count_nonzero((finishes > begin) & (finishes <= end))
    return 3600 * done / float(end - begin) if done else 0.0


def tier_metric(priority: int, name: str) -> str:
    return f"tier_{priority}_{name}"


def split_tier_metric(column: str) -> tuple[int, str] | None:
    found = re.fullmatch(r"tier_(-?\d+)_(.+)", column)
    return (int(found[1]), found[2]) if found else None


def untiered(column: str) -> str:
    """The metric of which this is a tier's, or else itself."""
    found = split_tier_metric(str(column))
    return found[1] if found and found[1] in TIER_METRICS else column


def by_tier(config: Array, requests: Array, scenario: Scenario) -> dict[int, dict[str, float]]:
    """For each priority, the number of its `requests` and the metrics that follow from those alone."""
    tiers = {}
    for priority in np.unique(requests["priority"]).tolist():
        own = requests[requests["priority"] == priority]
        metrics = _of_requests(config, own)
        tiers[priority] = {"requests": len(own)} | {
            name: metrics[name] for name in metrics_of(scenario) if name in metrics
        }
    return tiers


def _of_requests(config: Array, requests: Array) -> dict[str, float]:
    count = len(requests)
    samples = np.empty((5, count))
    totals = _collect.call(config, requests, samples)
    wait, by_class, ttft, tpot, latency = samples
    short, long = by_class[: totals.taken - totals.longs], by_class[count - totals.longs :]
    wait, ttft, tpot, latency = (
        wait[: totals.taken],
        ttft[: totals.taken],
        tpot[: totals.streamed],
        latency[: totals.taken],
    )

    metrics = {"cost": totals.cost / count}
    if len(wait):
        metrics["mean_wait"] = float(wait.sum()) / len(wait)
        metrics["p50_wait"], metrics["p99_wait"], metrics["max_wait"] = quantiles(wait, (0.5, 0.99, 1))
    for name, sample in (("short_p99_wait", short), ("long_p99_wait", long)):
        if len(sample):
            [metrics[name]] = quantiles(sample, [0.99])
    for time, sample in zip(_TIMES, (ttft, tpot, latency), strict=True):
        if len(sample):
            metrics[f"mean_{time}"] = float(sample.sum()) / len(sample)
            for name, value in zip(_PERCENTILES, quantiles(sample, _PERCENTILES.values()), strict=True):
                metrics[f"{name}_{time}"] = value

    if len(ttft):
        metrics["max_ttft"] = float(ttft.max())
    if totals.span > 0:
        metrics |= {"throughput": totals.tokens / totals.span, "goodput": totals.attained / totals.span}
    return metrics | {
        "prefix_hit_rate": totals.cached_tokens / max(totals.prompt_tokens, 1),
        "timeouts": totals.timeouts,
        "rejections": count - totals.taken,
        "slo_attainment": totals.attained / count,
    }


class _Totals(NamedTuple):
    cost: float
    rejection: float  # what one costs
    span: float
    tokens: int  # of finished requests
    prompt_tokens: int
    cached_tokens: int
    # Requests.
    taken: int  # not rejected
    longs: int
    streamed: int
    attained: int
    timeouts: int


@kernel(array_type(CONFIG), array_type(REQUEST), array_type("f8", 2))
def _collect(configs: Array, requests: Array, samples: Array) -> _Totals:
    """A time that a request did not reach before it timed out counts as the time-out, and not as missing."""
    config, waits, waits_by_class = configs[0], samples[0], samples[1]
    ttfts, tpots, latencies = samples[2], samples[3], samples[4]
    cost = highest_cost = last_finish = 0.0
    tokens = prompt_tokens = cached_tokens = taken = longs = streamed = attained = timeouts = 0
    for request in requests:
        prompt_tokens += request.prompt * (request.role != LOST)
        if request.outcome == REJECTED:
            cost += final_cost(config, request)
            continue
        is_long, has_finished = request.true_class == LONG, request.outcome == FINISHED
        waits[taken] = _at_most(request.start - request.arrival, config.timeout)
        waits_by_class[len(waits) - 1 - longs if is_long else taken - longs] = waits[taken]
        ttfts[taken] = _at_most(request.first_token - request.arrival, config.timeout)
        latencies[taken] = _at_most(request.finish - request.arrival, config.timeout)
        tpots[streamed] = compiled_tpot(request.first_token, request.finish, request.response)
        taken, longs, streamed = (
            taken + 1,
            longs + is_long,
            streamed + (has_finished and request.response > 1),
        )
        attained += meets_slo(config, request)
        timeouts += not has_finished
        own_cost = final_cost(config, request)
        cost, highest_cost = cost + own_cost, max(highest_cost, own_cost)
        tokens += (request.prompt + request.response) * has_finished
        cached_tokens += request.cached_tokens
        last_finish = max(last_finish, request.finish if has_finished else request.arrival + config.timeout)
    rejection = rejection_cost(config, highest_cost)
    cost += (len(waits) - taken) * rejection
    span = last_finish - requests[0].arrival
    return _Totals(
        cost,
        rejection,
        span,
        tokens,
        prompt_tokens,
        cached_tokens,
        taken,
        longs,
        streamed,
        attained,
        timeouts,
    )


@inlined
def _at_most(seconds: float, timeout: float) -> float:
    return seconds if seconds < timeout else timeout


_WELL_OUTSIDE = 2.0  # times the covered range's end
_RARE = 0.05  # of the prompts, which may lie outside unremarked


class OutsideFitWarning(UserWarning):
    pass


def warn_if_outside(engine: Engine, replica: np.void, requests: np.ndarray) -> None:
    """The messages hold no figure of the episode, so that Python shows each only once."""
    fit = engine.fit
    if fit is None or not (fit.batch_size and fit.prompt_tokens and fit.kv_tokens and replica["batches"]):
        return
    served = requests[~np.isnan(requests["finish"])]
    batch_size = max(served["response"].sum(dtype=np.int64) / replica["batches"], 1)
    prompts, (fewest, most), (shortest, longest) = requests["prompt"], fit.batch_size, fit.prompt_tokens
    smallest = min((*fit.smaller_budgets, fit.token_budget))
    budgets = " to ".join(f"{budget:,}" for budget in sorted({smallest, fit.token_budget}))
    outside = {
        f"batches of {fewest:g} to {most:g} requests": not (
            fewest / _WELL_OUTSIDE <= batch_size <= most * _WELL_OUTSIDE
        ),
        f"prompts of {shortest:,} to {longest:,} tokens": (
            (prompts > longest * _WELL_OUTSIDE).mean() > _RARE or prompts.mean() < shortest / _WELL_OUTSIDE
        ),
        f"up to {fit.kv_tokens:,.0f} tokens of KV in use": replica["kv_peak"] > fit.kv_tokens * _WELL_OUTSIDE,
        f"a token_budget of {budgets}": not (
            smallest / _WELL_OUTSIDE <= engine.token_budget <= fit.token_budget * _WELL_OUTSIDE
        ),
    }
    messages = [
        f"this run is well outside the engine's calibration, which covered {covered}"
        for covered, is_outside in outside.items()
        if is_outside
    ]
    doubt = f" that could not determine {', '.join(fit.undetermined)}" if fit.undetermined else ""
    remedy = f"its times are extrapolated from a fit{doubt}; calibrate on a log that is more like this run"
    for message in [*messages, remedy] if messages else ():
        warnings.warn(message, OutsideFitWarning, stacklevel=1)
