"""What each measure charges, and the reward against a reference rule."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import play, random_scenario, scenarios

import qba_gym
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA, OracleSJF, ShortestPrompt

SERVING, ADMISSION, TUNE_K = "QBAServing-v0", "QBAAdmission-v0", "QBATuneK-v0"
BUSY = {"workload": {"requests": 500, "rate": 45}}
SLO = {"ttft": 0.05, "tpot": 0.004, "latency": 0.3}


def costs_of(requests, measure, power):
    ttft, latency = requests.first_token - requests.arrival, requests.finish - requests.arrival
    if measure == "slo":
        tpot = (requests.finish - requests.first_token) / np.maximum(requests.response_tokens - 1, 1)
        return (ttft > SLO["ttft"]) | (tpot > SLO["tpot"]) | (latency > SLO["latency"])
    seconds = {"ttft": ttft, "latency": latency}[measure]
    return seconds + np.where(requests.true_long, 1, 0.5) * seconds**power


@pytest.mark.filterwarnings("ignore:objective.tail_power has no effect")
@settings(max_examples=150)
@given(scenarios(), st.sampled_from(["ttft", "latency", "slo"]), st.sampled_from([SERVING, ADMISSION]))
def test_the_return_is_minus_the_cost_under_each_measure(scenario, measure, env_id):
    scenario["objective"] |= {"measure": measure, "slo": SLO}
    env = gym.make(env_id, **scenario)
    env.action_space.seed(0)
    total, metrics, requests = play(env, lambda _: env.action_space.sample())
    costs = costs_of(requests, measure, scenario["objective"]["tail_power"])
    assert metrics["cost"] == pytest.approx(costs.mean())
    assert total == pytest.approx(-costs.sum(), rel=1e-8, abs=1e-12)


def rewards_of(env, act):
    observation, terminated, rewards = env.reset(options={"workload_seed": 42})[0], False, []
    while not terminated:
        observation, reward, terminated, _, info = env.step(act(observation))
        rewards.append(reward)
    return np.array(rewards), info["metrics"]


@pytest.mark.parametrize("kv_overflow", ["count", "preempt"])
@pytest.mark.parametrize(
    ("env_id", "rule"),
    [(TUNE_K, QBA()), (SERVING, QBA(2, 0.9)), (SERVING, AA()), (ADMISSION, HRRN()), (ADMISSION, PSF())],
    ids=repr,
)
def test_the_references_own_actions_earn_exactly_nothing(env_id, rule, kv_overflow):
    keywords = {"engine": {"kv_overflow": kv_overflow}, "workload": {"requests": 400}}
    env = gym.make(env_id, reference=rule, **keywords)
    bound = rule.bind(env)
    rewards, metrics = rewards_of(env, lambda observation: bound.predict(observation)[0])
    assert not rewards.any()
    assert metrics["cost"] == qba_gym.simulate(rule, **keywords).metrics["cost"]


@pytest.mark.parametrize("seed", range(24))
def test_unscaled_rewards_add_up_to_the_saving_over_the_reference(seed):
    """In an episode shorter than a fork's horizon, the divisor follows from the rewards and finishes."""
    env_id, rule = [
        *((SERVING, rule) for rule in (QBA(2), FCFS(), HRRN())),
        *((ADMISSION, rule) for rule in (ShortestPrompt(), PSF(), OracleSJF())),
    ][seed % 6]
    scenario = random_scenario(seed, most_requests=40)
    scenario["objective"] |= {"measure": "latency"}
    scenario["engine"]["aging_reference"] = "history"
    env = gym.make(env_id, reference=rule, **scenario)
    env.action_space.seed(seed)
    env.reset(options={"workload_seed": 42})
    to_come = qba_gym.simulate(rule, **scenario).metrics["cost"] * len(scenario["workload"]["trace"])
    terminated, scale = False, 0.4 if scenario["engine"]["kv_overflow"] == "preempt" else 0.8
    while not terminated:
        _, reward, terminated, _, _ = env.step(env.action_space.sample())
        settled = costs_of(env.view.finished, "latency", scenario["objective"]["tail_power"]).sum()
        to_come -= reward / scale * np.sqrt(to_come + 20) + settled
    assert to_come == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("env_id", [SERVING, ADMISSION])
def test_a_reference_changes_only_the_reward_and_all_drivers_agree(env_id):
    keywords = {"observation": "scale_free", "workload": {"requests": 150, "rate": 80}}
    keywords |= {"step_on": "choice"} if env_id == SERVING else {}
    plain = gym.make_vec(env_id, 3, autoreset_mode="SameStep", **keywords)
    native = gym.make_vec(env_id, 3, autoreset_mode="SameStep", reference="qba", **keywords)
    singles = gym.vector.SyncVectorEnv(
        [lambda: gym.make(env_id, reference="qba", **keywords)] * 3, autoreset_mode="SameStep"
    )
    sb3 = qba_gym.agents.make_vec_env(env_id, 3, seed=5, reference=QBA(), **keywords)
    first = sb3.reset()
    for envs in (plain, native, singles):
        np.testing.assert_array_equal(envs.reset(seed=5)[0], first)
    native.action_space.seed(0)
    rewards = []
    for _ in range(200):
        actions = native.action_space.sample()
        expected = singles.step(actions)
        np.testing.assert_equal(native.step(actions)[:4], expected[:4])
        np.testing.assert_equal(sb3.step(actions)[:3], expected[:3])
        np.testing.assert_array_equal(plain.step(actions)[0], expected[0])
        rewards.append(expected[1])
    assert np.min(rewards) < 0 < np.max(rewards)
    with pytest.raises(ValueError, match="invalid action"):
        native.step(actions + 99)


def test_tuning_k_is_serving_with_other_defaults():
    spelled_out = {"controls": ["k"], "step_on": "choice", "observation": "scale_free", "reference": "qba"}
    envs = gym.make(TUNE_K, **BUSY), gym.make(SERVING, **spelled_out, **BUSY)
    assert envs[0].observation_space == envs[1].observation_space
    np.testing.assert_equal(*(rewards_of(env, lambda seen: int(seen[0] > 0)) for env in envs))
    rewards, metrics = rewards_of(gym.make(TUNE_K, reference=None, **BUSY), lambda _: 0)
    assert rewards.sum() == pytest.approx(-500 * metrics["cost"])
