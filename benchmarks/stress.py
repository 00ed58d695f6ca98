"""Random actions over random scenarios, with bounds checking. Usage: python benchmarks/stress.py [STEPS]"""

import os
import resource
import sys
from pathlib import Path

os.environ["NUMBA_BOUNDSCHECK"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import gymnasium as gym
import numpy as np
from scenarios import random_scenario

import qba_gym
from qba_gym.baselines import HRRN, QBA
from qba_gym.scenario import preset_names

ENVS, STEPS_PER_SCENARIO = 16, 400
KINDS = [("QBAServing-v0", {}), ("QBAServing-v0", {"step_on": "choice", "hold": 2}), ("QBAAdmission-v0", {})]


def scenario_for(seed):
    if seed % 10:
        return random_scenario(seed, most_requests=[10, 60, 2000][seed // 10 % 3])
    presets = preset_names()
    return {
        "scenario": presets[seed // 10 % len(presets)],
        "workload": {"requests": 1 + seed % 700, "warmup": seed % 700 // 2},
    }


def main(steps):
    scenarios, episodes = steps // (ENVS * STEPS_PER_SCENARIO) + 1, 0
    for seed in range(scenarios):
        (env_id, options), scenario = KINDS[seed % 3], scenario_for(seed)
        envs = gym.make_vec(env_id, ENVS, autoreset_mode="SameStep", **options, **scenario)
        envs.reset(seed=seed)
        space = envs.action_space
        for actions in np.random.default_rng(seed).integers(
            space.nvec, size=(STEPS_PER_SCENARIO, *space.shape)
        ):
            observations, rewards, terminated, _, infos = envs.step(actions)
            assert ((observations >= 0) & (observations <= 1)).all(), seed
            assert (np.isfinite(rewards) & (rewards <= 0) & (infos["elapsed"] >= 0)).all(), seed
            if terminated.any():
                episodes += terminated.sum()
                assert np.isfinite(list(infos["final_info"]["metrics"].values())).all(), seed
        assert len(envs.views) == ENVS
        for rule in (QBA(), HRRN()):
            assert qba_gym.simulate(rule, seed, **scenario).requests["finish"].notna().all(), seed
        if seed % max(scenarios // 5, 1) == 0 or seed == scenarios - 1:
            done, peak = (
                (seed + 1) * ENVS * STEPS_PER_SCENARIO,
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            )
            print(
                f"{done:>12,} steps  {seed + 1:>5} scenarios  {episodes:>7,} episodes  peak "
                f"memory {peak // 1024} MB",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000)
