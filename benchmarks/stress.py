"""Random actions and scenarios, with bounds checking. Usage: python benchmarks/stress.py [STEPS [SERVER]]"""

import os
import resource
import sys
import warnings
from pathlib import Path

os.environ["NUMBA_BOUNDSCHECK"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import gymnasium as gym
import numpy as np
from scenarios import random_scenario, random_vllm_scenario

import qba_gym
from qba_gym.baselines import HRRN, QBA
from qba_gym.scenario import preset_names

SERVER = sys.argv[2] if len(sys.argv) > 2 else "paper"
ENVS, MOST_STEPS = 16, 4000
KINDS = [("QBAServing-v0", {}), ("QBAServing-v0", {"step_on": "choice", "hold": 2}), ("QBAAdmission-v0", {})]
KINDS += [
    (env_id, {"observation": "scale_free", "reference": "qba"})
    for env_id in ("QBATuneK-v0", "QBAAdmission-v0")
]


def scenario_for(seed):
    if SERVER == "vllm":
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


def stress(seed):
    """Returns the steps and episodes played."""
    (env_id, options), scenario = KINDS[seed % 23 % len(KINDS)], scenario_for(seed)
    envs = gym.make_vec(env_id, ENVS, autoreset_mode="SameStep", **options, **scenario)
    envs.reset(seed=seed)
    space, steps, episodes = envs.single_action_space, 0, 0
    sizes, shape = space.nvec if space.shape else space.n, (MOST_STEPS, ENVS, *space.shape)
    for actions in np.random.default_rng(seed).integers(sizes, size=shape):
        observations, rewards, terminated, _, infos = envs.step(actions)
        assert observations in envs.observation_space, seed
        assert (np.isfinite(rewards) & (infos["elapsed"] >= 0)).all(), seed
        assert "reference" in options or SERVER == "vllm" or (rewards <= 0).all(), seed
        steps, episodes = steps + ENVS, episodes + int(terminated.sum())
        if terminated.any():
            assert np.isfinite(list(infos["final_info"]["metrics"].values())).all(), seed
        if episodes >= 2 * ENVS:
            break
    assert len(envs.views) == ENVS
    for rule in (QBA(), HRRN()):
        assert is_settled(qba_gym.simulate(rule, seed, **scenario).requests), seed
    return steps, episodes


def main(wanted):
    totals, scenarios = np.zeros(2, int), 0
    for part in range(1, 6):
        while totals[0] < wanted * part / 5:
            totals += stress(scenarios)
            scenarios += 1
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(
            f"{totals[0]:,} steps, {totals[1]:,} episodes, {scenarios:,} scenarios, peak {peak} MB",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # random scenarios are far from what presets were fitted on
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000)
