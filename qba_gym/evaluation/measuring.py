"""Policies' metrics, seed by seed. Sweep workers import this, so it must not load pandas."""

from collections.abc import Iterator, Sequence

import numpy as np

from qba_gym.baselines.base import Baseline
from qba_gym.evaluation.repeats import one_seed_per_episode, skipping_repeats
from qba_gym.policies.agent import Policy
from qba_gym.policies.playing import run_baselines, run_episodes
from qba_gym.workloads.source import Source

Metrics = dict[str, float]


def measure(policy: Policy, source: Source, seeds: Sequence[int]) -> Iterator[Metrics]:
    """The metrics for each seed."""

    def run(distinct: Sequence[int]) -> Iterator[Metrics]:
        return (simulator.metrics(row) for simulator, row in run_episodes(policy, source, distinct))

    return skipping_repeats(run, source, seeds)


def measure_all(policies: Sequence[Policy], source: Source, seeds: Sequence[int]) -> list[list[Metrics]]:
    """The metrics by policy and seed. Baselines share each workload, which is drawn once, when needed."""
    baselines = [policy for policy in policies if isinstance(policy, Baseline)]

    def run(distinct: Sequence[int]) -> Iterator[list[Metrics]]:
        for seed in distinct:
            yield [simulator.metrics(row) for simulator, row in run_baselines(baselines, source, seed)]

    by_baseline = zip(*skipping_repeats(run, source, seeds), strict=True)
    return [
        list(next(by_baseline) if isinstance(policy, Baseline) else measure(policy, source, seeds))
        for policy in policies
    ]


def mean_metrics(policy: Policy, source: Source, seeds: Sequence[int]) -> Metrics:
    """Each metric's mean over the distinct episodes in which it is defined."""
    episodes = list(measure(policy, source, one_seed_per_episode(source, seeds)))
    names = dict.fromkeys(name for metrics in episodes for name in metrics)
    return {
        name: float(np.mean([metrics[name] for metrics in episodes if name in metrics])) for name in names
    }
