"""A sweep's unit of work. Workers import only this, and so start without pandas."""

from collections.abc import Sequence

from qba_gym.baselines.base import Baseline
from qba_gym.evaluation.simulation import measure
from qba_gym.policies.agent import Agent, Policy
from qba_gym.workloads.source import Source


def run_block(
    source: Source, policies: Sequence[Policy], seeds: Sequence[int]
) -> list[list[dict[str, float]]]:
    """The metrics by policy and seed. Baselines share each workload, which is drawn once, when needed."""
    results = [
        list(measure(policy, source, seeds)) if isinstance(policy, Agent) else [] for policy in policies
    ]
    pairs = zip(policies, results, strict=True)
    baselines = [(policy, collected) for policy, collected in pairs if isinstance(policy, Baseline)]
    known: dict[object, list[dict[str, float]]] = {}
    for seed in seeds if baselines else ():
        if (key := source.episode_key(seed)) not in known:
            requests = source.draw(seed)
            known[key] = [rule._run(source.scenario, requests).metrics(0) for rule, _ in baselines]
        for (_, collected), metrics in zip(baselines, known[key], strict=True):
            collected.append(metrics)
    return results
