"""Checking, playing and measuring a policy's episodes. Sweep workers import this, so it loads no pandas."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from qba_gym.baselines.base import Baseline, labels_of
from qba_gym.baselines.fleets import pair_of
from qba_gym.baselines.running import (
    AnySimulator,
    check_lengths,
    check_lone,
    check_scenario,
    needs_classes,
    reads_classes,
    run_baseline,
    warn_if_no_classes,
)
from qba_gym.engine.fleet.simulator import check_size
from qba_gym.evaluation.own_metrics import OwnMetrics, metrics_with
from qba_gym.policies.acting import play_agent
from qba_gym.policies.agent import Agent, Policy, labels_for, routes
from qba_gym.scenario import Scenario
from qba_gym.scenario.sections import ranks_requests
from qba_gym.supply.source import Source

Metrics = dict[str, float]
Result = TypeVar("Result")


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


def is_oracle(policy: Policy, source: Source) -> bool:
    """So is one that reads a trace's true classes, and a router if the replicas behind it are."""
    scheduler = _scheduler_under(policy, source.scenario)
    reads_truth = source.tells_true_classes and (scheduler is None or reads_classes(scheduler))
    return reads_truth or getattr(scheduler, "oracle", False) or getattr(policy, "oracle", False)


def _source_under(policy: Policy, source: Source) -> Source:
    """With the classes that the policy brings along."""
    if (scheduler := _scheduler_under(policy, source.scenario)) is not None:
        return source.labelled(**labels_of(scheduler))
    assert isinstance(policy, Agent)
    return source.labelled(**labels_for(policy, source.scenario))


def warn_if_nothing_to_route(routers: Iterable[Policy], scenario: Scenario) -> None:
    if scenario.fleet.replicas == 1 and sum(map(routes, routers)) > 1:
        warnings.warn("with one replica, every router gives the same; set fleet.replicas", stacklevel=4)


def _scheduler_under(policy: Policy, scenario: Scenario) -> Baseline | None:
    """None if an agent orders the queue."""
    scheduler = pair_of(policy if isinstance(policy, Baseline) else None, scenario)[1]
    if isinstance(policy, Agent) and not routes(policy):
        check_lone(f"an agent in {policy.env_id}", scenario)
        return None
    return scheduler


def measure(policy: Policy, source: Source, seeds: Sequence[int], own: OwnMetrics = ()) -> Iterator[Metrics]:
    """The metrics for each seed."""

    def run(distinct: Sequence[int]) -> Iterator[Metrics]:
        return (
            metrics_with(own, simulator, row) for simulator, row in run_episodes(policy, source, distinct)
        )

    return _skipping_repeats(run, source, seeds)


def run_episodes(policy: Policy, source: Source, seeds: Sequence[int]) -> Iterator[tuple[AnySimulator, int]]:
    """Play one episode per seed. Yields each finished simulation and its row, valid until the next."""
    source = _source_under(policy, source)
    if isinstance(policy, Agent):
        return play_agent(policy, source, seeds)
    return ((run_baseline(policy, source.scenario, source.draw(seed)), 0) for seed in seeds)


def measure_all(
    policies: Sequence[Policy], source: Source, seeds: Sequence[int], own: OwnMetrics = ()
) -> list[list[Metrics]]:
    """The metrics by policy and seed. Baselines share each workload, which is drawn once, when needed."""
    baselines = [(each, _source_under(each, source)) for each in policies if isinstance(each, Baseline)]
    # A share of long requests changes a draw only by whether there is one.
    kinds = {ranks_requests(each.scenario.predictor): each for _, each in baselines}

    def run(distinct: Sequence[int]) -> Iterator[list[Metrics]]:
        for seed in distinct:
            drawn = {ranks: each.draw(seed) for ranks, each in kinds.items()}
            runs = (
                run_baseline(baseline, each.scenario, drawn[ranks_requests(each.scenario.predictor)])
                for baseline, each in baselines
            )
            yield [metrics_with(own, simulator, 0) for simulator in runs]

    by_baseline = zip(*_skipping_repeats(run, source, seeds if baselines else ()), strict=True)
    return [
        list(next(by_baseline) if isinstance(policy, Baseline) else measure(policy, source, seeds, own))
        for policy in policies
    ]


def mean_metrics(policy: Policy, source: Source, seeds: Sequence[int], own: OwnMetrics = ()) -> Metrics:
    """Each metric's mean over the distinct episodes in which it is defined."""
    episodes = list(measure(policy, source, source.one_per_episode(seeds), own))
    names = dict.fromkeys(name for metrics in episodes for name in metrics)
    return {
        name: float(np.mean([metrics[name] for metrics in episodes if name in metrics])) for name in names
    }


def _skipping_repeats(
    run: Callable[[Sequence[int]], Iterator[Result]], source: Source, seeds: Sequence[int]
) -> Iterator[Result]:
    """What `run(seeds)` would yield. On a trace several seeds can give one episode, which is run once."""
    results = run(source.one_per_episode(seeds))
    known: dict[Hashable, Result] = {}
    for seed in seeds:
        if (key := source.episode_key(seed)) not in known:
            known[key] = next(results)
        yield known[key]
