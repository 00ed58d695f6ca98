"""The rate at which a server finishes requests when all of them are waiting."""

from collections.abc import Sequence

import numpy as np

from qba_gym.evaluation.repeats import one_seed_per_sample
from qba_gym.policies.agent import Policy
from qba_gym.policies.playing import run_episodes
from qba_gym.workloads.source import Source


def saturation_rate(policy: Policy, flooded: Source, seeds: Sequence[int]) -> float:
    """In requests a second. The requests of `flooded` must all arrive at once, or nearly."""
    finished = run_episodes(policy, flooded, one_seed_per_sample(flooded, seeds))
    spans = [simulator.clock(row) for simulator, row in finished]
    return flooded.episode_length / float(np.mean(spans))
