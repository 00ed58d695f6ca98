"""Checking, playing and measuring a policy's episodes. Sweep workers import this, so it loads no pandas."""

import numbers
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.base import Baseline, labels_of
from qba_gym.baselines.running import (
    AnySimulator,
    check_lengths,
    check_lone,
    check_scenario,
    needs_classes,
    pair_of,
    reads_classes,
    run_baseline,
    warn_if_no_classes,
)
from qba_gym.engine.clients import FINISHED, LOST, OUTCOMES
from qba_gym.engine.fleet.simulator import FleetSimulator, check_size
from qba_gym.engine.metrics import ALL_METRICS, untiered
from qba_gym.engine.requests import Requests, count_starts
from qba_gym.envs.acting import Decisions, play_agent
from qba_gym.envs.agent import Agent, Policy, labels_for, routes
from qba_gym.scenario import Fleet, Scenario, limits_of
from qba_gym.scenario.resolving import has_tiers
from qba_gym.scenario.sections import ranks_requests
from qba_gym.traffic.source import Source

if TYPE_CHECKING:
    import pandas as pd

Metrics = dict[str, float]
OwnMetrics = tuple[tuple[str, Callable[[Any], Any]], ...]
_OTHER_COLUMNS = ("policy", "run", "oracle", "seed", "window", "scenario")
TURNOVER = 4  # the sessions that an episode needs for each one in flight
_COUNTED_EPISODES = 10


def check_runnable(policies: Iterable[Policy], source: Source, seeds: Sequence[int]) -> None:
    """Refuse, before the first episode, whatever would stop a run part of the way through."""
    source.check(source.one_per_episode(seeds))
    labelled = [(policy, _source_under(policy, source)) for policy in policies]
    if source.scenario.fleet.replicas > 1:
        check_size(source.scenario, source.episode_length)
    baselines = [each for policy, _ in labelled if (each := _scheduler_under(policy, source.scenario))]
    for baseline in baselines:
        check_scenario(baseline, source.scenario)
        check_lengths(baseline, source.has_lengths)
    for name in dict.fromkeys(type(each).__name__ for each in baselines if needs_classes(each)):
        warn_if_no_classes(name, source.scenario)


def sessions_in(source: Source, seeds: Sequence[int]) -> int:
    """The fewest in any of the first episodes."""
    return min(count_starts(source.draw(seed)) for seed in seeds[:_COUNTED_EPISODES])


def warn_if_few_sessions(source: Source, seeds: Sequence[int]) -> None:
    workload = source.scenario.workload
    if workload.sessions and workload.concurrency:
        count = sessions_in(source, seeds)
        if workload.concurrency > (most := max(count // TURNOVER, 1)):
            warnings.warn(
                f"an episode has only {count:,} session(s), so with over {most:,} in flight it is mostly "
                "filling and draining, and its figures are not those of a lasting load; give more sessions "
                "(a longer trace, or a higher workload.requests), or lower workload.concurrency",
                stacklevel=4,
            )


def is_oracle(policy: Policy, source: Source) -> bool:
    """So is one that reads a trace's true classes, and a router if the replicas behind it are."""
    scheduler = _scheduler_under(policy, source.scenario)
    reads_truth = source.tells_true_classes and (scheduler is None or reads_classes(scheduler))
    return reads_truth or getattr(scheduler, "oracle", False) or getattr(policy, "oracle", False)


def warn_if_nothing_to_route(policies: Iterable[Policy], scenario: Scenario) -> None:
    has_router = any(map(routes, policies)) or scenario.fleet.router != Fleet().router
    if scenario.fleet.replicas == 1 and has_router:
        warnings.warn("a router has no effect with one replica; set fleet.replicas", stacklevel=4)


def _scheduler_under(policy: Policy, scenario: Scenario) -> Baseline | None:
    """None if an agent orders the queue."""
    scheduler = pair_of(policy if isinstance(policy, Baseline) else None, scenario)[1]
    if isinstance(policy, Agent) and not routes(policy):
        check_lone(f"an agent in {policy.env_id}", scenario)
        return None
    return scheduler


def _source_under(policy: Policy, source: Source) -> Source:
    """With the classes that the policy brings along."""
    if (scheduler := _scheduler_under(policy, source.scenario)) is not None:
        return source.labelled(**labels_of(scheduler))
    assert isinstance(policy, Agent)
    return source.labelled(**labels_for(policy, source.scenario))


def run_episodes(
    policy: Policy, source: Source, seeds: Sequence[int], decisions: Decisions | None = None
) -> Iterator[tuple[AnySimulator, int]]:
    """Play one episode per seed. Yields each finished simulation and its row, valid until the next."""
    source = _source_under(policy, source)
    if isinstance(policy, Agent):
        return play_agent(policy, source, seeds, decisions)
    return ((run_baseline(policy, source.scenario, source.draw(seed)), 0) for seed in seeds)


def measure(policy: Policy, source: Source, seeds: Sequence[int], own: OwnMetrics = ()) -> Iterator[Metrics]:
    """The metrics for each seed. On a trace several seeds can give one episode, which is run once."""
    episodes, known = run_episodes(policy, source, source.one_per_episode(seeds)), dict[Hashable, Metrics]()
    for key in map(source.episode_key, seeds):
        if key not in known:
            known[key] = _metrics_of(*next(episodes), own)
        yield known[key]


def mean_metrics(
    policy: Policy, source: Source, seeds: Sequence[int], own: OwnMetrics = (), at_worst: Collection[str] = ()
) -> Metrics:
    """Each metric's mean over the distinct episodes in which it is defined, or else its highest value."""
    episodes = list(measure(policy, source, source.one_per_episode(seeds), own))
    names = dict.fromkeys(name for metrics in episodes for name in metrics)
    columns = {name: [metrics[name] for metrics in episodes if name in metrics] for name in names}
    return {name: float(max(each) if name in at_worst else np.mean(each)) for name, each in columns.items()}


def measure_all(
    policies: Sequence[Policy], source: Source, seeds: Sequence[int], own: OwnMetrics = ()
) -> list[list[Metrics]]:
    """The metrics by policy and seed. Baselines share each workload, which is drawn once, when needed."""
    baselines = [(each, _source_under(each, source)) for each in policies if isinstance(each, Baseline)]
    # A share of long requests changes a draw only by whether there is one.
    kinds = {ranks_requests(each.scenario.predictor): each for _, each in baselines}
    known: dict[Hashable, list[Metrics]] = {}
    for seed in source.one_per_episode(seeds):
        drawn = {ranks: each.draw(seed) for ranks, each in kinds.items()}
        runs = (
            run_baseline(baseline, each.scenario, drawn[ranks_requests(each.scenario.predictor)])
            for baseline, each in baselines
        )
        known[source.episode_key(seed)] = [_metrics_of(simulator, 0, own) for simulator in runs]
    by_baseline = zip(*(known[source.episode_key(seed)] for seed in seeds), strict=True)
    return [
        list(next(by_baseline) if isinstance(policy, Baseline) else measure(policy, source, seeds, own))
        for policy in policies
    ]


def _metrics_of(simulator: AnySimulator, row: int, own: OwnMetrics) -> Metrics:
    metrics, scenario = simulator.metrics(row), simulator.scenario
    is_routed = isinstance(simulator, FleetSimulator)
    for name, function in own:  # each gets a table that it may change
        table = requests_table(simulator.requests(row), scenario, is_routed, simulator.sessions[row])
        value = function(table[scenario.workload.warmup :].copy())
        if not isinstance(value, numbers.Real | np.bool_):
            raise InputError(
                f"the metric {name} must return one number for an episode, not {type(value).__name__}; end "
                "it with .mean() or the like"
            )
        metrics[name] = float(value)
    return metrics


def requests_table(
    records: np.ndarray, scenario: Scenario, is_routed: bool, sessions: Requests | None
) -> "pd.DataFrame":
    import pandas as pd

    columns = {
        "arrival": records["arrival"],
        "prompt_tokens": records["prompt"].astype(np.int64),
        "response_tokens": records["response"].astype(np.int64),
        "true_long": records["true_class"].astype(bool),
        "predicted_long": records["predicted_class"].astype(bool),
        **{name: records[name] for name in ("start", "first_token", "finish")},
    }
    columns["warmup"] = np.arange(len(records)) < scenario.workload.warmup
    if not np.isnan(records["predicted_tokens"]).all():
        columns["predicted_tokens"] = records["predicted_tokens"]
    engine, workload = scenario.engine, scenario.workload
    if has_tiers(scenario) or records["priority"].any():
        columns["priority"] = records["priority"].astype(np.int64)
    if engine.kv_overflow == "preempt":
        preempted = records["delay"] - (records["start"] - records["arrival"])
        columns["time_evicted"] = np.where(records["outcome"] == FINISHED, preempted, np.nan)
    if engine.prefix_caching:
        columns["cached_tokens"] = records["cached_tokens"].astype(np.int64)
    if limits_of(engine).longest_request or workload.timeout or workload.concurrency or sessions:
        columns["outcome"] = pd.Series(records["outcome"]).map(OUTCOMES).mask(records["role"] == LOST, "lost")
    if sessions:
        # With a column named think, this table would read back as sessions, and not as requests.
        named = {"session": "session", "turn": "turn", "think_time": "think"}
        columns |= {name: getattr(sessions, field)[records["turn"]] for name, field in named.items()}
    if is_routed:
        columns["replica"] = records["replica"].astype(np.int64)
    return pd.DataFrame(columns)


def named_metrics(given: Any) -> OwnMetrics:
    """From a dict, or from one function or a list of them, which then name themselves."""
    if given is None:
        return ()
    functions = given if isinstance(given, list | tuple) else [given]
    named = [*given.items()] if isinstance(given, Mapping) else [(_name_of(each), each) for each in functions]
    for name, function in named:
        if not (isinstance(name, str) and callable(function)):
            raise InputError(
                "a metric of your own is a function of the requests' table, as in metrics={'slowest': "
                f"lambda requests: (requests.finish - requests.arrival).max()}}, not {function!r:.80}"
            )
        is_taken = untiered(name) in (*ALL_METRICS, *_OTHER_COLUMNS) or "." in name
        if is_taken or [each for each, _ in named].count(name) > 1:
            raise InputError(
                f"a metric cannot be called {name!r}, which is or looks like another column; rename it"
            )
    return tuple(named)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and name not in ALL_METRICS else "own_metric"
