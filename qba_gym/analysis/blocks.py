"""A sweep's unit of work. Workers import only this, and so start without pandas."""

from collections.abc import Sequence

from qba_gym.analysis.agent import Agent
from qba_gym.analysis.simulation import Policy, measure
from qba_gym.workloads.source import Source


def run_block(
    source: Source, policies: Sequence[Policy], seeds: Sequence[int]
) -> list[list[dict[str, float]]]:
    """The metrics by policy and seed. Baselines share each workload, which costs a third of a run to draw."""
    results = [
        list(measure(policy, source, seeds)) if isinstance(policy, Agent) else [] for policy in policies
    ]
    first_with_key: dict[object, int] = {}
    for position, seed in enumerate(seeds):
        first = first_with_key.setdefault(source.episode_key(seed), position)
        requests = source.draw(seed)
        for policy, metrics in zip(policies, results, strict=True):
            if not isinstance(policy, Agent):
                metrics.append(
                    metrics[first] if first < position else policy._run(source.scenario, requests).metrics(0)
                )
    return results
