"""Random actions on random scenarios, with every index of the compiled code checked against its bounds.

Usage: python benchmarks/stress.py paper|vllm [--steps N]
"""

import os
import resource

os.environ["NUMBA_BOUNDSCHECK"] = "1"

import gymnasium as gym
import numpy as np
from common import run
from scenarios import random_scenario, random_vllm_scenario

import qba_gym
from qba_gym.baselines import HRRN, QBA
from qba_gym.scenario import preset_names

ENVS, MOST_STEPS = 16, 4000
KINDS = [("QBAServing-v0", {}), ("QBAServing-v0", {"step_on": "choice", "hold": 2}), ("QBAAdmission-v0", {})]
KINDS += [
    (env_id, {"observation": "scale_free", "reference": "qba"})
    for env_id in ("QBATuneK-v0", "QBAAdmission-v0")
]


def scenario_for(server, seed):
    if server == "vllm":
        scenario = random_vllm_scenario(seed, most_requests=[10, 60, 600][seed % 7 % 3])
        scenario["workload"] |= {"concurrency": 9} if seed % 11 == 0 else {}
        return scenario
    if seed % 10:
        return random_scenario(seed, most_requests=[10, 60, 2000][seed // 10 % 3])
    presets = preset_names()
    return {
        "scenario": presets[seed // 10 % len(presets)],
        "workload": {"requests": 1 + seed % 700, "warmup": seed % 700 // 2},
    }


def is_settled(requests):
    return requests["outcome" if "outcome" in requests else "finish"].notna().all()


def play(server, seed):
    """Returns the steps and episodes played."""
    (env_id, options), scenario = KINDS[seed % 23 % len(KINDS)], scenario_for(server, seed)
    envs = gym.make_vec(env_id, ENVS, autoreset_mode="SameStep", **options, **scenario)
    envs.reset(seed=seed)
    space, steps, episodes = envs.single_action_space, 0, 0
    sizes, shape = space.nvec if space.shape else space.n, (MOST_STEPS, ENVS, *space.shape)
    for actions in np.random.default_rng(seed).integers(sizes, size=shape):
        observations, rewards, terminated, _, infos = envs.step(actions)
        assert observations in envs.observation_space, seed
        assert (np.isfinite(rewards) & (infos["elapsed"] >= 0)).all(), seed
        assert "reference" in options or server == "vllm" or (rewards <= 0).all(), seed
        steps, episodes = steps + ENVS, episodes + int(terminated.sum())
        if terminated.any():
            assert np.isfinite(list(infos["final_info"]["metrics"].values())).all(), seed
        if episodes >= 2 * ENVS:
            break
    assert len(envs.views) == ENVS
    for rule in (QBA(), HRRN()):
        assert is_settled(qba_gym.simulate(rule, seed, **scenario).requests), seed
    return steps, episodes


def stress(server, wanted):
    totals, scenarios = np.zeros(2, int), 0
    for part in range(1, 6):
        while totals[0] < wanted * part / 5:
            totals += play(server, scenarios)
            scenarios += 1
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{totals[0]:,} steps, {totals[1]:,} episodes, {scenarios:,} scenarios, peak {peak} MB")


def paper(steps: int = 10_000_000):
    """On the paper's server, and on the presets."""
    stress("paper", steps)


def vllm(steps: int = 10_000_000):
    """On vLLM's server."""
    stress("vllm", steps)


if __name__ == "__main__":
    run(__doc__, paper, vllm)
