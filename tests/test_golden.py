"""Trajectories recorded with the first release, which every later one must repeat."""

import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT

import qba_gym

GOLDEN = ROOT / "tests/fixtures/v1/trajectories.npz"
AGENTS = ("ppo-k", "ppo-k-gamma", "ppo-full", "ppo-robust", "ppo-admit", "ppo-admit-fair")
BUSY = {"workload": {"requests": 300, "rate": 50}}
EXTRAS = {
    "workload": {"requests": 200, "rate": 60, "warmup": 20, "arrival_cv2": 2, "drift": 0.2},
    "predictor": {"log_error": 0.4, "short_to_long": 0.1},
    "engine": {"aging_reference": "queue", "jitter": 0.1, "time_per_kv_token": 1e-7, "kv_packing": 1.01},
    "objective": {"tail_power": 3, "slo": {"ttft": 1.0, "tpot": 0.001}},
}
RANDOM_PLAYS = {
    "batches": ("QBAServing-v0", {"workload": {"requests": 60, "rate": 100}}),
    "choices": ("QBAServing-v0", {"step_on": "choice", **BUSY}),
    "choices-extras": ("QBAServing-v0", {"step_on": "choice", "hold": 2, **EXTRAS}),
    "picks": ("QBAAdmission-v0", BUSY),
    "picks-extras": ("QBAAdmission-v0", EXTRAS),
}
CASES = [(name, mode) for name in (*RANDOM_PLAYS, *AGENTS) for mode in ("count", "preempt")]


def trajectory(name, kv_overflow):
    agent = qba_gym.agents.load(name) if name in AGENTS else None
    env_id, keywords = (agent.env_id, agent.env_kwargs | BUSY) if agent else RANDOM_PLAYS[name]
    env = gym.make(env_id, **keywords | {"engine": keywords.get("engine", {}) | {"kv_overflow": kv_overflow}})
    stream, space = np.random.RandomState(0), env.action_space
    observation, _ = env.reset(options={"workload_seed": 42})
    steps = {"observations": [observation], "rewards": [], "elapsed": [], "masks": [], "actions": []}
    terminated = False
    while not terminated:
        steps["masks"].append(env.action_masks() if env_id == "QBAAdmission-v0" else [])
        action = agent.predict(observation)[0] if agent else stream.randint(space.nvec if space.shape else 16)
        observation, reward, terminated, _, info = env.step(action)
        for key, value in zip(
            ("observations", "rewards", "elapsed", "actions"),
            (observation, reward, info["elapsed"], action),
            strict=True,
        ):
            steps[key].append(value)
    return steps | {f"metrics.{metric}": value for metric, value in info["metrics"].items()}


@pytest.mark.parametrize(("name", "kv_overflow"), CASES)
def test_a_released_trajectory_repeats(name, kv_overflow):
    played, prefix = trajectory(name, kv_overflow), f"{name}/{kv_overflow}/"
    with np.load(GOLDEN) as stored:
        recorded = {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
    assert set(recorded) == set(played)
    for key, values in recorded.items():
        tolerance = 1e-6 if key == "observations" else 1e-10
        np.testing.assert_allclose(np.array(played[key], float), values, tolerance, 1e-12, err_msg=key)
