"""Our vLLM server against vLLM's own scheduler, step for step. VLLM_CASES sets how many random cases."""

import os

import gymnasium as gym
import numpy as np
import pytest
from real_scheduler import RealServer
from scenarios import random_vllm_scenario, with_priorities

import qba_gym
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve


def snapshot(simulator):
    [limits], [state], [active], [extents], *_ = simulator.sims.server
    running, preempted = np.split(active[: state["running"] + state["preempted"]], [state["running"]])
    cached, index = [], extents["after"][0] if len(extents) else 0
    while index:
        cached += [
            limits["block_size"] * n for n in range(extents["end"][index], extents["first"][index], -1)
        ]
        index = extents["after"][index]
    free = [None] * (state["free_blocks"] - len(cached)) + cached
    return running[["request", "computed"]].tolist(), preempted["request"].tolist(), free


@pytest.mark.parametrize("seed", range(int(os.environ.get("VLLM_CASES", 120))))
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_every_step_matches(seed, policy):
    keywords = random_vllm_scenario(seed)
    scenario = resolve(**with_priorities(keywords, seed) if policy == "priority" else keywords)
    assert_every_step_matches(scenario, RealServer(scenario))


def assert_every_step_matches(scenario, real):
    env = gym.make("QBAServing-v0", controls=["k"], fixed={"rule": "FCFS"}, scenario=scenario)
    env.reset(seed=0)
    simulator, terminated = env._episodes.simulator, False
    while not terminated:
        terminated = env.step(0)[2]
        real.step()
        assert terminated == real.is_over
        assert simulator.clock(0) == pytest.approx(real.clock, abs=1e-9)
        assert snapshot(simulator) == real.snapshot()

    # `simulate` skips many steps at once.
    run = qba_gym.simulate(FCFS(), scenario=scenario)
    np.testing.assert_allclose(run.requests[["start", "first_token", "finish"]], real.run(), atol=1e-9)
    assert run.metrics["preemptions"] == real.preemptions
