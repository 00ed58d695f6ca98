"""The envs under classes by cache, and what a step's info says."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scenarios import random_sessions

import qba_gym
from qba_gym.baselines import QBA

TUNE_K = "QBATuneK-v0"
SMALL = {
    "server": "vllm",
    "base_time": 0.01,
    "time_per_token": 2e-4,
    "kv_capacity": 4096,
    "token_budget": 256,
}


def busy(seed, count=24):
    workload = {"trace": random_sessions(seed, count), "concurrency": 7}
    return {"engine": SMALL | {"protect_cache": 1.5}, "workload": workload}


def steps_of(env, act, seed=42):
    observation, terminated = env.reset(options={"workload_seed": seed})[0], False
    while not terminated:
        observation, reward, terminated, _, info = env.step(act(observation))
        yield observation, reward, info


@pytest.mark.parametrize("env_id", [TUNE_K, "QBAServing-v0"])
def test_the_observation_and_the_grid_suit_the_scenario(env_id):
    def largest_k(**keywords):
        env = gym.make(env_id, controls=["k"], **keywords)
        env.reset(seed=0)
        return env.step(env.action_space.n - 1)[4]["k"], "age_overwritten" in env.unwrapped.observation_names

    assert largest_k(**busy(0)) == (1000, True)
    assert largest_k(**busy(0) | {"engine": SMALL}, predictor={"long_by": "size"}) == (14, False)
    assert largest_k(**busy(0), k_values=[1, 7]) == (7, True)


def test_an_agent_keeps_its_observation_and_its_grid_in_another_scenario():
    class Largest:
        def __init__(self, env):
            self.observation_space, self.action_space = env.observation_space, env.action_space

        def __call__(self, _):
            return self.action_space.n - 1

    plain = {"workload": {"requests": 200, "rate": 60}}
    for trained, played, k in ((plain, busy(0), 14), (busy(0), plain, 1000)):
        agent = qba_gym.Agent(Largest(gym.make(TUNE_K, **trained)), TUNE_K)
        assert set(qba_gym.simulate(agent, **played).decisions["k"]) == {k}


def test_it_shows_how_old_the_context_is_that_a_promotion_would_overwrite():
    """Two contexts are freed at about 1 s and 11 s, and a third session needs both of their blocks."""
    rows = [("a", 0, 0, 1500, 1), ("b", 10, 0, 1500, 1), ("runs", 15, 0, 16, 900), ("long", 16, 0, 2800, 1)]
    rows += [("short", 20, 0, 16, 1)]
    trace = pd.DataFrame(rows, columns=["session", "arrival", "think", "prompt_tokens", "response_tokens"])
    keywords = {"engine": SMALL, "workload": {"trace": trace}}
    env = gym.make(TUNE_K, hold=1, **keywords)
    env.reset(seed=0)
    seen = dict(zip(env.unwrapped.observation_names, env.step(8)[0].tolist(), strict=True))
    freed = qba_gym.simulate(QBA(1000), **keywords).requests["finish"]
    now = env.unwrapped.view.time
    assert now == pytest.approx(20, abs=0.05)
    assert 5 * np.expm1(seen["long_head_wait"] + 2.5) == pytest.approx(now - 16, rel=1e-5)
    assert 5 * np.expm1(seen["age_overwritten"] / 2 + 2.2) == pytest.approx(now - freed[1], rel=1e-5)
    assert 5 * np.expm1(seen["oldest_block_age"] / 2 + 2.5) == pytest.approx(100, rel=1e-5), "some are unused"
    assert (seen["long_head_fits"], seen["debt"]) == (1, -1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("action", "k"), [(0, 1), (3, 5), (8, 1000)])
def test_a_constant_action_is_that_qba_and_only_the_reference_earns_nothing(seed, action, k):
    _, rewards, infos = zip(*steps_of(gym.make(TUNE_K, **busy(seed, 60)), lambda _: action), strict=True)
    assert infos[-1]["metrics"] == pytest.approx(qba_gym.simulate(QBA(k), **busy(seed, 60)).metrics)
    assert any(rewards) == (k != 5)


def test_the_agent_is_asked_before_a_debt_even_if_no_long_request_waits():
    trace = pd.DataFrame({"arrival": np.arange(9.0), "prompt_tokens": 16, "response_tokens": 2})
    keywords = {"engine": SMALL, "workload": {"trace": trace}, "k_values": [4], "hold": 1, "reference": None}
    for long_by, times in (("cache", [3, 8]), ("response", [8])):
        env = gym.make(TUNE_K, **keywords, predictor={"long_by": long_by})
        assert [round(env.unwrapped.view.time) for _ in steps_of(env, lambda _: 0)] == times


def test_the_reference_reward_ranks_fixed_quotas_as_their_costs_do():
    env = gym.make(TUNE_K, scenario="sessions-shifting", reference="qba:k=3")
    for action in (0, 8):
        episodes = [[*steps_of(env, lambda _, action=action: action, seed)] for seed in range(1000, 1004)]
        cost = np.mean([episode[-1][2]["metrics"]["cost"] for episode in episodes])
        assert (
            cost
            > 1.1 * qba_gym.evaluate(QBA(3), range(1000, 1004), scenario="sessions-shifting")["cost"].mean()
        )
        assert all(sum(reward for _, reward, _ in episode) < 0 for episode in episodes)


@pytest.mark.parametrize("reference", [None, "qba"])
def test_info_has_the_chosen_values_and_the_cost_whatever_the_reward(reference):
    env = gym.make("QBAServing-v0", reference=reference, workload={"requests": 100, "rate": 80})
    infos = [info for _, _, info in steps_of(env, lambda _: [3, 6, 0])]
    assert {(info["rule"], info["k"], info["gamma"]) for info in infos} == {("QBA", 8, 0.5)}
    assert sum(info["cost"] for info in infos) == pytest.approx(100 * infos[-1]["metrics"]["cost"])


def test_a_routers_info_has_the_replica_and_the_cost():
    infos = [
        info for _, _, info in steps_of(gym.make("QBARouting-v0", workload={"requests": 80}), lambda _: 2)
    ]
    assert {info["replica"] for info in infos} == {2}
    assert sum(info["cost"] for info in infos) == pytest.approx(80 * infos[-1]["metrics"]["cost"])


def test_a_picker_cannot_have_this_observation():
    with pytest.raises(ValueError, match="describes no candidates"):
        gym.make("QBAAdmission-v0", observation="cache")
