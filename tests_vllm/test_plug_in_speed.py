"""`deadline` and agents measure the time that a prompt token takes."""

import numpy as np
import pytest
from real_scheduler import RealServer
from scenarios import PICKER, trace_of

import qba_gym
from qba_gym.baselines import Deadline
from qba_gym.scenario import limits_of, resolve

ENGINE = {"server": "vllm", "token_budget": 512, "max_running": 64, "kv_capacity": 65_536, "knee_tokens": 0}
ENGINE |= {"base_time": 0.01, "time_per_token": 2e-4, "prefix_caching": False}
DEADLINE = {"policy": "deadline", "ttft": 1}


def scenario_of(rows, **engine):
    return resolve(engine=ENGINE | engine, workload=trace_of(*rows), objective={"slo": {"ttft": 1}})


def speed_in(real):
    assert not real.scheduler._follower.has_failed
    return real.scheduler._follower._queue.state["terms"]["time_per_prompt_token"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("prompt", [30, 2000])
@pytest.mark.parametrize("policy", ["deadline", PICKER])
def test_idle_time_and_decoding_do_not_count(policy, prompt, is_async):
    scenario = scenario_of([(100 * n, prompt, 80) for n in range(6)], async_scheduling=is_async)
    real = RealServer(scenario, DEADLINE | {"policy": policy})
    real.run()
    assert speed_in(real) == pytest.approx(limits_of(scenario.engine).time_per_prompt_token, rel=0.05)


@pytest.mark.parametrize("jump", [-3600, -0.05, 3600])
def test_a_clock_that_jumps_never_shows_in_it(jump):
    scenario = scenario_of([(0, 4000, 2)] * 3)
    real, speeds = RealServer(scenario, DEADLINE), set()
    real.scheduler.clock = lambda: real.clock + jump * (real.clock > 0.15)
    while not real.is_over:
        real.step()
        speeds.add(speed_in(real))
    assert sorted(speeds) == pytest.approx([0, limits_of(scenario.engine).time_per_prompt_token])


def test_it_follows_a_server_that_slows_down():
    real = RealServer(scenario := scenario_of([(0, 5000, 2)] * 20), DEADLINE)
    real.scheduler.clock = lambda: real.clock + 2 * max(real.clock - 10, 0)
    real.run()
    assert speed_in(real) == pytest.approx(3 * limits_of(scenario.engine).time_per_prompt_token, rel=0.03)


@pytest.mark.parametrize("is_async", [False, True])
def test_deadline_alone_equals_simulate_and_a_given_speed_wins(is_async):
    random = np.random.default_rng(0)
    arrivals, prompts = 5 + random.exponential(0.28, 150).cumsum(), random.integers(100, 3000, 150)
    rows = [(0, 2048, 2), *zip(arrivals, prompts, [3] * 150, strict=True)]
    scenario = scenario_of(rows, async_scheduling=is_async, max_wait=60)
    expected = qba_gym.simulate(Deadline(), scenario=scenario).requests[["start", "first_token", "finish"]]
    measuring, told = (RealServer(scenario, DEADLINE | each) for each in ({}, {"time_per_prompt_token": 0}))
    np.testing.assert_allclose(measuring.run(), expected, atol=1e-9)
    arrival = scenario.workload.trace["arrival"]
    assert (told.run()[:, 1] - arrival <= 1).sum() < (measuring.times[:, 1] - arrival <= 1).sum()
    assert speed_in(told) == 0


def test_requests_that_wait_are_ranked_again_once_the_speed_is_known():
    """By then the shorter of the last two can no longer be in time."""
    rows = [(0, 3584, 1), (0.001, 1500, 1), (0.2, 1600, 1)]
    starts = RealServer(scenario_of(rows, async_scheduling=False), DEADLINE).run()[:, 0]
    assert starts[2] < starts[1]
