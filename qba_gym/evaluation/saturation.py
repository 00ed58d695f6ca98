"""The rate at which a server finishes requests when all of them are waiting."""

from collections.abc import Sequence

import numpy as np

from qba_gym.evaluation.playing import run_episodes
from qba_gym.policies.agent import Policy
from qba_gym.scenario import Scenario, resolve
from qba_gym.workloads.source import Source

_FLOOD_RATE = 1e6


def flooded_source(scenario: Scenario) -> Source:
    """The scenario's requests all at once, from clients that never give up."""
    return Source(resolve(scenario, workload={"rate": _FLOOD_RATE, "timeout": None}))


def flood_spans(policy: Policy, flooded: Source, seeds: Sequence[int]) -> np.ndarray:
    """The seconds that each independent sample takes."""
    finished = run_episodes(policy, flooded, flooded.one_per_sample(seeds))
    return np.array([simulator.clock(row) for simulator, row in finished])


def saturation_rate(policy: Policy, flooded: Source, seeds: Sequence[int]) -> float:
    """In requests a second. The requests of `flooded` must all arrive at once, or nearly."""
    return flooded.episode_length / float(flood_spans(policy, flooded, seeds).mean())
