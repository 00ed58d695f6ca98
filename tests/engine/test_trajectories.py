"""Trajectories recorded with the first two releases, which every later one must repeat."""

import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT
from scenarios import random_scenario, random_vllm_scenario

import qba_gym
from qba_gym.baselines import AA, QBA, Deadline, LeastWork, Priority
from qba_gym.baselines.names import BASELINES

AS_RECORDED = {"scenario": "paper", "observation": "bounded"}


def assert_repeats(release, case, played, observation_tolerances=None):
    with np.load(ROOT / f"tests/fixtures/{release}/trajectories.npz") as stored:
        recorded = {key.removeprefix(f"{case}/"): stored[key] for key in stored if key.startswith(f"{case}/")}
    assert set(recorded) == set(played)
    for key, values in recorded.items():
        tolerances = observation_tolerances if key == "observations" else (1e-10, 1e-12)
        np.testing.assert_allclose(np.array(played[key], float), values, *tolerances, err_msg=key)


def random_play(env_id, keywords):
    """Returns each step's values, and the episode's metrics."""
    env, stream = gym.make(env_id, **AS_RECORDED | keywords), np.random.RandomState(0)
    observation, _ = env.reset(options={"workload_seed": 42})
    steps, first, terminated, space = [], observation, False, env.action_space
    while not terminated:
        mask = env.action_masks() if env_id == "QBAAdmission-v0" else []
        action = stream.randint(space.nvec if space.shape else space.n)
        observation, reward, terminated, _, info = env.step(action)
        steps.append((observation, reward, info["elapsed"], mask, action))
    names = ("observations", "rewards", "elapsed", "masks", "actions")
    played = dict(zip(names, zip(*steps, strict=True), strict=True))
    return played | {"observations": (first, *played["observations"])}, info["metrics"]


BUSY = {"workload": {"requests": 300, "rate": 50}}
EXTRAS = {
    "workload": {"requests": 200, "rate": 60, "warmup": 20, "arrival_cv2": 2, "drift": 0.2},
    "predictor": {"log_error": 0.4, "short_to_long": 0.1},
    "engine": {"aging_reference": "queue", "jitter": 0.1, "time_per_kv_token": 1e-7, "kv_packing": 1.01},
    "objective": {"tail_power": 3, "slo": {"ttft": 1.0, "tpot": 0.001}},
}
FIRST_PLAYS = {
    "batches": ("QBAServing-v0", {"workload": {"requests": 60, "rate": 100}}),
    "choices": ("QBAServing-v0", {"step_on": "choice", **BUSY}),
    "choices-extras": ("QBAServing-v0", {"step_on": "choice", "hold": 2, **EXTRAS}),
    "picks": ("QBAAdmission-v0", BUSY),
    "picks-extras": ("QBAAdmission-v0", EXTRAS),
}


@pytest.mark.parametrize("kv_overflow", ["count", "preempt"])
@pytest.mark.parametrize("name", FIRST_PLAYS)
def test_a_play_of_the_first_release_repeats(name, kv_overflow):
    env_id, keywords = FIRST_PLAYS[name]
    engine = keywords.get("engine", {}) | {"kv_overflow": kv_overflow}
    steps, metrics = random_play(env_id, keywords | {"engine": engine})
    played = steps | {f"metrics.{metric}": value for metric, value in metrics.items()}
    assert_repeats("v1", f"{name}/{kv_overflow}", played, (1e-6, 1e-12))


SERVER = {"server": "vllm", "kv_capacity": 9000, "token_budget": 256, "time_per_kv_token": 1e-7}
SCENARIOS = {
    "paper": {
        "workload": {"requests": 150, "rate": 70, "timeout": 1.5, "warmup": 10},
        "engine": {"kv_overflow": "preempt", "aging_window": 20, "max_wait": 1.0, "max_model_len": 1500},
        "objective": {"measure": "latency", "slo": {"ttft": 0.5}},
    },
    "vllm": {
        "workload": {"requests": 150, "rate": 40, "shared_prefix": 48},
        "engine": SERVER | {"request_overhead": 0.002, "lone_token_time": 0.001},
        "objective": {"measure": "ttft", "slo": {"ttft": 0.5}},
    },
    "closed-loop": {
        "workload": {"requests": 150, "concurrency": 40, "timeout": 4},
        "engine": SERVER | {"async_scheduling": False, "long_prefill_tokens": 64, "watermark": 0.02},
        "objective": {"measure": "slo", "slo": {"ttft": 0.5, "tpot": 0.01}},
    },
}
WIDE = {"observation": "scale_free", "candidates": "wide", "step_on": "choice"}
SECOND_PLAYS = {
    "tune-k": ("QBATuneK-v0", {"observation": "scale_free"}),
    "full": ("QBAServing-v0", {"step_on": "choice", "reference": "aa"}),
    "picks": ("QBAAdmission-v0", {"reference": "qba"}),
    "wide": ("QBAAdmission-v0", WIDE | {"reference": "least-work:fit_weight=3"}),
}
RULES = {name: rule for name, rule in BASELINES.items() if name not in ("session-cap", "pinning")} | {
    "fitting": LeastWork(cache_weight=1, fit_weight=4),
    "urgent": Deadline(0.9, 2),
    "priority": Priority(lambda waiting, now: waiting.wait - waiting.predicted_tokens),
}
BOUND = {"bound-aa": AA(0.5), "bound-qba": QBA(2, 0.5)}
PREDICTOR = {"predictor": {"log_error": 0.5}}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", SECOND_PLAYS)
def test_a_play_of_the_second_release_repeats(name, scenario):
    env_id, options = SECOND_PLAYS[name]
    steps, metrics = random_play(env_id, options | SCENARIOS[scenario] | PREDICTOR)
    played = {
        "observations": steps["observations"][1::3],
        "rewards": steps["rewards"],
        "elapsed": steps["elapsed"],
        "metrics": [*metrics.values()],
    }
    if (name, scenario) == ("full", "vllm"):  # a step that outlasts its fork's horizon earned nothing then
        played["rewards"] = [*played["rewards"]]
        assert played["rewards"][3] > 0
        played["rewards"][3] = 0
    assert_repeats("v2", f"{name}/{scenario}", played, (1e-5, 1e-6))


def run_of(name, scenario):
    policy = RULES.get(name) or qba_gym.Agent(BOUND[name].bind(gym.make("QBAAdmission-v0", **AS_RECORDED)))
    run = qba_gym.simulate(policy, **{"scenario": "paper"} | scenario | PREDICTOR)
    return {"times": run.requests[["start", "finish"]].to_numpy(), "metrics": [*run.metrics.values()]}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", [*RULES, *BOUND])
def test_a_rules_run_repeats(name, scenario):
    assert_repeats("v2", f"{name}/{scenario}", run_of(name, SCENARIOS[scenario]))


@pytest.mark.parametrize("name", [*RULES, *BOUND])
def test_a_rules_runs_on_random_scenarios_repeat(name):
    cases = [
        make(seed, is_knee=True) for seed in range(6) for make in (random_scenario, random_vllm_scenario)
    ]
    times = [run_of(name, each | {"objective": {"slo": {"ttft": 0.3}}})["times"] for each in cases]
    assert_repeats("v2", f"{name}/random", {"times": np.concatenate(times)})
