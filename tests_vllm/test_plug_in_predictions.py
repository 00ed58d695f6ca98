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
from qba_gym.vllm import predictions
from qba_gym.vllm.plan import policy_named

ENGINE = {"server": "vllm", "max_running": 2, "kv_capacity": 4096, "base_time": 0.01, "time_per_token": 0}


@pytest.mark.parametrize("policy", ["qba:k=2,gamma=0.5", "ppo-k-vllm", "least-work"])
@pytest.mark.parametrize("learns", [False, True])
def test_classes_by_size_give_the_times_of_simulate(policy, learns, monkeypatch):
    """Async scheduling gives a response that ends by itself one step too many, which is not simulated."""
    monkeypatch.setattr(predictions, "turns_of", lambda *_: (0, 0, 0, 0))  # a trace of lengths has no cues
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


def test_the_readmes_example_tells_two_applications_apart_by_their_real_lengths():
    [options] = re.findall(r"'(\{\"qba_gym.*)'", (Path(__file__).parents[1] / "README.md").read_text())
    (brief, wordy), (brief_before, _) = (
        mean_waits(json.loads(options)["qba_gym"]),
        mean_waits({"policy": "fcfs"}),
    )
    assert brief < min(wordy, brief_before) / 2
    assert mean_waits({"policy": "shortest-predicted", "fallback": "learned"})[0] < brief_before / 3
