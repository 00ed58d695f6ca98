"""Every observation entry against a statement of it that reads only the oracle."""

import itertools
import math
from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Oracle, Picker
from scenarios import random_scenario, scenarios, trace_of

import qba_gym
from qba_gym.baselines import QBA, Priority
from qba_gym.scenario import Engine

RULES, K_VALUES, GAMMA_VALUES = ("FCFS", "PSF", "AA", "QBA"), (1, 2, 5), (0.0, 0.3, 0.8, 1.0)


def waiting_in(oracle, is_long):
    return sorted(
        (r for r in oracle.queue if r.start is None and r.predicted_long == is_long), key=lambda r: r.id
    )


def queue_entries(oracle, gamma, kv):
    now, capacity = oracle.clock, oracle.engine.kv_capacity
    arrived = oracle.requests[: len(oracle.requests) - len(oracle.future)]
    longs, threshold = waiting_in(oracle, True), oracle.threshold(gamma)

    def rate(gaps):
        recent = arrived[-gaps - 1 :]
        return (len(recent) - 1) / max(now - recent[0].arrival, 1e-6)

    scaled = {}
    for name, is_long, seconds, tokens in (("short", False, 2, 100), ("long", True, 4, 200)):
        queue = waiting_in(oracle, is_long)
        waits, prompts = [now - r.arrival for r in queue] or [0], [r.prompt for r in queue] or [0]
        scaled[f"{name}_waiting"] = len(queue), 20
        scaled[f"{name}_head_wait"], scaled[f"{name}_mean_wait"] = (
            (waits[0], seconds),
            (fmean(waits), seconds),
        )
        scaled[f"{name}_head_prompt"] = prompts[0], tokens
        scaled[f"{name}_mean_prompt"] = fmean(prompts), tokens
    scaled |= {
        "long_next_prompt": (longs[1].prompt if len(longs) > 1 else 0, 200),
        "kv_share": (kv / capacity, 0.7),
        "running_share": (len(oracle.running) / oracle.limit, 0.7),
        "running_long": (sum(r.predicted_long for r in oracle.running), 2),
        "running_prompt_share": (sum(r.prompt for r in oracle.running) / capacity, 0.15),
        "prefill_left": (sum(r.prompt + r.generated - r.prefilled for r in oracle.queue if r.prefilled), 100),
        "evicted": (sum(r.evicted_at is not None for r in oracle.queue), 2),
        "quota": (oracle.counter, 5),
        "debt": (oracle.debt, 1),
        "aging_threshold": (threshold, 4),
        "long_head_aged": (bool(longs) and now - longs[0].arrival > threshold, 1),
        "recent_rate": (rate(32), 32),
        "slow_rate": (rate(512), 32),
        "long_share": (fmean(r.predicted_long for r in arrived), 0.2),
    }
    return {name: value / (value + scale) for name, (value, scale) in scaled.items()}


def staircase(queue):
    bounds = itertools.accumulate((r.prompt for r in queue), min, initial=math.inf)
    stairs = [r for r, bound in zip(queue, bounds, strict=False) if r.prompt < bound]
    if len(stairs) <= 8:
        return stairs + [None] * (8 - len(stairs))
    thinned, shortest = stairs[:1], stairs[-1].prompt
    while (longest := thinned[-1].prompt) > shortest:
        bound = min(longest, longest * (shortest / longest) ** (1 / (8 - len(thinned))) + 0.5)
        thinned.append(next(r for r in stairs if r.prompt < bound))
    return thinned + [None] * (8 - len(thinned))


def candidate_entries(oracle, request):
    if request is None:
        return dict.fromkeys(("present", "predicted_long", "wait", "prompt", "predicted_tokens", "fits"), 0)
    whole = oracle.preempts or request.prompt <= oracle.budget
    needed = request.prompt + oracle.engine.decode_block if whole else oracle.budget
    return {
        "present": 1,
        "predicted_long": request.predicted_long,
        "wait": math.log1p((oracle.clock - request.arrival) / 0.01) / math.log1p(1e5),
        "prompt": math.log1p(request.prompt) / math.log1p(2**20),
        "predicted_tokens": math.log1p(request.predicted_tokens) / math.log1p(2**20),
        "fits": oracle.planned + needed <= oracle.safe,
    }


def assert_observed(env, observation, expected):
    assert list(expected) == list(env.observation_names)
    np.testing.assert_allclose(observation, np.array(list(expected.values()), float), rtol=1e-5, atol=1e-7)


def oracle_for(scenario):
    return Oracle(scenario["workload"]["trace"], Engine(**scenario["engine"]))


def check_serving(scenario, seed):
    env = gym.make("QBAServing-v0", k_values=K_VALUES, gamma_values=GAMMA_VALUES, **scenario)
    oracle, gamma = oracle_for(scenario), 0.8
    env.action_space.seed(seed)
    observation, _ = env.reset(options={"workload_seed": 42})
    while True:
        assert_observed(env, observation, queue_entries(oracle, gamma, oracle.kv))
        if oracle.done:
            return
        rule, k, level = action = env.action_space.sample()
        gamma = GAMMA_VALUES[level]
        oracle.batch(RULES[rule], K_VALUES[k], gamma)
        observation = env.step(action)[0]


def check_admission(scenario, seed):
    env, oracle = gym.make("QBAAdmission-v0", observation="bounded", **scenario), oracle_for(scenario)
    env.action_space.seed(seed)
    observation, _ = env.reset(options={"workload_seed": 42})
    terminated = False

    def choose():
        nonlocal observation, terminated
        offered = staircase(waiting_in(oracle, False)) + staircase(waiting_in(oracle, True))
        oldest = min(filter(None, offered), key=lambda r: r.id)
        expected = queue_entries(oracle, 0.8, oracle.kv_at_opening) | {
            "prefill_budget": oracle.budget / oracle.engine.token_budget,
            "kv_room": max(1 - oracle.planned / oracle.safe, 0),
            "long_is_oldest": oldest.predicted_long,
        }
        for slot, request in enumerate(offered):
            expected |= {f"slot{slot}_{name}": x for name, x in candidate_entries(oracle, request).items()}
        assert_observed(env, observation, expected)
        assert env.action_masks().tolist() == [request is not None for request in offered]
        action = env.action_space.sample()
        observation, _, terminated, _, _ = env.step(action)
        return offered[action] or oldest

    oracle.run(Picker(choose))
    assert terminated


@settings(max_examples=40)
@given(scenarios(most_requests=40), st.integers(0, 99))
def test_every_entry_of_the_serving_observation(scenario, seed):
    check_serving(scenario, seed)


@settings(max_examples=60)
@given(scenarios(), st.integers(0, 99))
def test_every_entry_of_the_admission_observation(scenario, seed):
    check_admission(scenario, seed)


@pytest.mark.parametrize("check", [check_serving, check_admission])
def test_long_staircases_and_more_arrivals_than_the_slow_rate_counts(check):
    scenario = random_scenario(0)
    rows = np.arange(600)
    trace = scenario["workload"]["trace"].sample(600, replace=True, random_state=0, ignore_index=True)
    scenario["workload"]["trace"] = trace.assign(
        arrival=rows // 40 * 0.2,
        prompt_tokens=60 - rows % 40,
        response_tokens=3,
        predicted_long=rows % 3 == 0,
    )
    check(scenario | {"engine": {"kv_overflow": "count"}}, 0)


def scale_free_observations(env_id, steps, **scenario):
    env = gym.make(env_id, observation="scale_free", scenario="paper", **scenario)
    env.action_space.seed(0)
    observations = [env.reset(options={"workload_seed": 42})[0]]
    observations += [env.step(env.action_space.sample())[0] for _ in range(steps)]
    return np.array(observations), env


def test_the_scale_free_observation_hides_that_a_response_is_about_to_end():
    """The batch that ends a response has more room, which the bounded observation shows."""
    seen = []
    for response in (10, 500):
        workload = trace_of((0, 20, response), (0.001, 20, 9), (0.001, 30, 9)) | {"long_tokens": 1000}
        observations, env = scale_free_observations("QBAAdmission-v0", 2, workload=workload)
        assert len(env.view.finished) == 0
        seen.append(observations)
    np.testing.assert_array_equal(*seen)


def one_response_of(tokens):
    """Others arrive in every batch, and the first response's last token needs a new block now and then."""
    others = ((0.002 + 0.004 * row, 3 + row % 5, 40) for row in range(60))
    engine = {"server": "vllm", "base_time": 0.01, "time_per_token": 1e-4, "time_per_kv_token": 1e-6}
    engine |= {"token_budget": 256, "max_running": 64, "kv_capacity": 8192, "block_size": 4}
    return {
        "engine": engine | {"async_scheduling": True},
        "workload": trace_of((0, 20, tokens), *others),
        "predictor": {"learned": True, "long_by": "size"},
    }


def first_finish(tokens):
    return qba_gym.simulate(Priority(lambda waiting, _: waiting.wait), **one_response_of(tokens)).requests[
        "finish"
    ][0]


@pytest.mark.parametrize("tokens", [3, 4, 5, 6])
@pytest.mark.parametrize("observation", ["scale_free", "tiers", "forecast"])
def test_async_scheduling_does_not_show_a_responses_end_early(observation, tokens):
    def seen(response, until):
        env = gym.make("QBAAdmission-v0", observation=observation, **one_response_of(response))
        latest, observations = env.reset(options={"workload_seed": 42})[0], []
        while env.view.time < until:
            observations.append(latest)
            latest = env.step(0)[0]
        return observations

    end = first_finish(tokens) - 1e-3
    np.testing.assert_array_equal(seen(tokens, end), seen(500, end))
    assert not np.array_equal(seen(tokens, end + 2e-3), seen(500, end + 2e-3))


@pytest.mark.parametrize("tokens", [3, 4, 5, 6])
def test_async_scheduling_does_not_show_a_priority_a_responses_end_early(tokens):
    def seen(response):
        servers = []

        def oldest(waiting, now, server):
            servers.append((now, server))
            return waiting.wait

        qba_gym.simulate(Priority(oldest), **one_response_of(response))
        return [(now, server) for now, server in servers if now < end]

    end = first_finish(tokens)
    assert seen(tokens) == seen(500) != []


@pytest.mark.parametrize("env_id", ["QBAServing-v0", "QBAAdmission-v0"])
def test_the_scale_free_observation_is_the_same_on_a_server_with_other_units(env_id):
    trace = qba_gym.simulate(QBA(), workload={"requests": 300, "rate": 60}).requests.iloc[:, :5]
    larger = trace.assign(arrival=trace.arrival * 64, prompt_tokens=trace.prompt_tokens * 4)
    larger["response_tokens"] *= 4
    engine = {"token_budget": 512, "decode_block": 32, "kv_capacity": 4 * 8192, "knee_tokens": 256}
    engine |= {"base_time": 0.003 * 64, "time_per_token": 2e-5 * 16}
    small, _ = scale_free_observations(env_id, 170, workload={"trace": trace})
    large, _ = scale_free_observations(
        env_id, 170, workload={"trace": larger, "max_tokens": None}, engine=engine
    )
    assert small.std(axis=0).max() > 0.5
    np.testing.assert_allclose(small[1:], large[1:], atol=2e-3)


def test_the_scale_free_observation_is_centred_with_a_spread_near_one_on_the_papers_scenario():
    envs = gym.make_vec("QBATuneK-v0", 32, scenario="paper", reference=None)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    observations = np.concatenate([envs.step(envs.action_space.sample())[0] for _ in range(800)])
    varying = observations[:, observations.std(axis=0) > 0.1]
    assert varying.shape[1] >= 22
    assert np.abs(varying.mean(axis=0)).max() < 1.25
    assert 0.5 < np.median(varying.std(axis=0)) < varying.std(axis=0).max() < 2
