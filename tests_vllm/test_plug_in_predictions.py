"""The plug-in with ordinary clients, which send neither hints nor `max_tokens`."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from real_scheduler import END, RealServer
from test_plug_in_equals_simulate import CASES, options_for, random_case

import qba_gym
from qba_gym.scenario import Predictor, resolve
from qba_gym.vllm.plan import AGING_WINDOW, policy_named

ENGINE = {"server": "vllm", "max_running": 2, "kv_capacity": 4096, "base_time": 0.01, "time_per_token": 0}


@pytest.mark.parametrize("policy", ["qba:k=2,gamma=0.5", "ppo-k-size", "least-work"])
@pytest.mark.parametrize("learns", [False, True])
def test_classes_by_size_give_the_times_of_simulate(policy, learns):
    """Async scheduling gives a response that ends by itself one step too many, which is not simulated."""
    reordered = 0
    for seed in range(CASES // 2):
        case, has_limits = random_case(seed, policy), not learns and seed % 2
        trace = case.workload.trace.drop(columns="hash_ids", errors="ignore")
        predictor = Predictor(learned=learns, enabled=learns, long_by="size")
        engine = {} if has_limits else {"async_scheduling": False}
        scenario = resolve(case, workload={"trace": trace, "hash_tokens": None}, engine=engine).model_copy(
            update={"predictor": predictor}
        )
        options = options_for(policy, scenario) | {
            "long_by": "size",
            "fallback": "learned" if learns else "none",
        }
        del options["long_tokens"]
        times = qba_gym.simulate(policy_named(policy), scenario=scenario).requests[
            ["start", "first_token", "finish"]
        ]
        real = RealServer(scenario, options, has_limits=has_limits)
        np.testing.assert_allclose(real.run(), times, atol=1e-9, err_msg=f"case {seed}")
        reordered += not times["start"].dropna().is_monotonic_increasing
    assert reordered


def with_the_defaults_of_a_trace(trace, **engine):
    return resolve(engine=ENGINE | {"aging_window": AGING_WINDOW} | engine, workload={"trace": trace})


def ordinary(count):
    """Bursts that one request at a time cannot keep up with."""
    random = np.random.default_rng(0)
    prompts = random.integers(5, 200, count)
    arrival = np.arange(count) // 25 * 1.5 + np.arange(count) % 25 * 0.0013
    responses = 1 + random.poisson(prompts / 30)
    return pd.DataFrame({"arrival": arrival, "prompt_tokens": prompts, "response_tokens": responses})


@pytest.mark.parametrize(
    ("policy", "count"), [("qba", AGING_WINDOW + 500), ("psf", 300), ("least-work", 300)]
)
def test_a_rule_alone_reorders_ordinary_requests_as_simulate_does(policy, count):
    scenario = with_the_defaults_of_a_trace(ordinary(count), async_scheduling=False)
    requests = qba_gym.simulate(policy_named(policy), scenario=scenario).requests
    times = RealServer(scenario, {"policy": policy}, has_limits=False).run()
    np.testing.assert_allclose(times, requests[["start", "first_token", "finish"]], atol=1e-9)
    assert (np.diff(times[:, 0]) < 0).mean() > 0.1


def test_an_agent_that_was_told_the_true_classes_gets_classes_by_size_as_on_a_trace():
    scenario = with_the_defaults_of_a_trace(ordinary(300), async_scheduling=False)
    requests = qba_gym.simulate(policy_named("ppo-k"), scenario=scenario).requests
    simulated = requests[["start", "first_token", "finish"]]
    by_default, by_response = (
        RealServer(scenario, {"policy": "ppo-k", **given}, has_limits=False).run()
        for given in ({}, {"long_by": "response"})
    )
    np.testing.assert_allclose(by_default, simulated, atol=1e-9)
    assert not np.allclose(by_response, simulated)


@pytest.mark.parametrize(
    "options", [{"policy": "qba"}, {"policy": "qba", "long_by": "response"}, {"policy": "ppo-k"}]
)
def test_classes_of_either_kind_reorder_ordinary_requests_under_async_scheduling(options):
    scenario = with_the_defaults_of_a_trace(ordinary(1500), async_scheduling=True)
    assert (np.diff(RealServer(scenario, options, has_limits=False).run()[:, 0]) < 0).mean() > 0.05


def mean_waits(options):
    """Of two applications whose prompts are equally long, once there has been time to learn."""
    random = np.random.default_rng(0)
    is_wordy = random.random(500) < 0.5
    prompts = [
        [1, 2, 3] * 6 + [4 + wordy, END, *random.integers(9, 999, 20).tolist(), END]
        for wordy in is_wordy.tolist()
    ]
    trace = pd.DataFrame({"arrival": np.arange(500) // 20 * 2.6, "prompt_tokens": 41, "token_ids": prompts})
    scenario = resolve(
        engine=ENGINE, workload={"trace": trace.assign(response_tokens=np.where(is_wordy, 40, 3))}
    )
    waits = RealServer(scenario, options, has_limits=False).run()[:, 0] - trace["arrival"]
    return waits[100:].groupby(is_wordy[100:]).mean().tolist()


def test_the_manuals_example_tells_two_applications_apart_by_their_real_lengths():
    page = (Path(__file__).parents[1] / "docs/plug-in.md").read_text()
    [options] = re.findall(r"'(\{\"qba_gym.*)'", page)
    (brief, wordy), (brief_before, _) = (
        mean_waits(json.loads(options)["qba_gym"]),
        mean_waits({"policy": "fcfs"}),
    )
    assert brief < min(wordy, brief_before) / 2
    assert mean_waits({"policy": "shortest-predicted", "fallback": "learned"})[0] < brief_before / 3
