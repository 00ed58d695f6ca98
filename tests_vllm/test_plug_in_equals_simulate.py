"""vLLM's own scheduler with the plug-in, against `simulate`, request for request."""

import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from real_scheduler import RealServer
from scenarios import PICKER, random_vllm_scenario, trace_of, with_priorities

import qba_gym
from qba_gym.agents.store import SHIPPED
from qba_gym.scenario import limits_of, resolve
from qba_gym.scenario.sections import tier_ttft
from qba_gym.vllm.plan import policy_named

CASES = max(int(os.environ.get("VLLM_CASES", 120)) // 5, 12)  # fewer would miss some kind of event
POLICIES = [
    *("fcfs", "psf", "qba:k=2,gamma=0.5", "aa:gamma=0.5", "hrrn", "deadline:share=0.9,urgency=2"),
    *(
        "least-work:cache_weight=1,fit_weight=4",
        "shortest-prompt",
        "shortest-predicted",
        f"{__name__}:least_to_compute",
    ),
    *("ppo-k-size", "ppo-k", "ppo-full", "ppo-admit", PICKER),
    *("least-work:fill_weight=1.5", f"{__name__}:fitting_first"),
]


def least_to_compute(waiting, now):
    cached = waiting.cached_tokens if "cached_tokens" in waiting.dtype.names else 0
    return waiting.wait + waiting.priority - waiting.predicted_tokens - 0.1 * (waiting.prompt_tokens - cached)


def fitting_first(waiting, now, server):
    return (
        waiting.wait + (waiting.prompt_tokens < server.kv_room) + waiting.prompt_tokens % (server.running + 1)
    )


def random_case(seed, policy):
    rng, keywords = np.random.default_rng([seed, 1]), random_vllm_scenario(seed, most_requests=120)
    if seed % 3 == 2:
        keywords = with_priorities(keywords, seed)
        keywords["engine"]["tier_quota"] = [None, 1, 3][seed // 3 % 3]
    workload, engine = keywords["workload"], keywords["engine"]
    if engine["prefix_caching"] and rng.random() < 0.4:  # only a preempted request can then find blocks
        workload |= {"trace": workload["trace"].drop(columns="hash_ids"), "hash_tokens": None}
    if __name__ in policy:  # a Priority sees the cache as it is now for only this many
        workload["trace"] = workload["trace"][:64]
    workload["long_tokens"] = float(workload["trace"]["response_tokens"].quantile(0.7))
    engine |= {"max_wait": rng.choice([None, 0.4, 3.0]), "aging_window": rng.choice([8, 5000]).item()}
    has_limit = policy.startswith("deadline") or rng.random() < 0.3
    predictors = [{"log_error": 0.5}, {"long_to_short": 0.2}, {"enabled": False}]
    needs_lengths = policy == "shortest-predicted" or __name__ in policy
    tiers = {0: {"slo": {"ttft": 0.1}}, -3: {"slo": {"tpot": 1}}} if seed % 6 == 2 else None
    return resolve(
        **keywords,
        predictor=predictors[0 if needs_lengths else rng.choice(3, p=[0.5, 0.4, 0.1])],
        objective={"slo": {"ttft": rng.choice([0.3, 2.0]).item()}, "tiers": tiers} if has_limit else {},
    )


def options_for(policy, scenario):
    engine, slo = scenario.engine, scenario.objective.slo
    return {
        "policy": policy,
        "fallback": "none",
        "long_by": "response",
        "long_share": None,
        "long_tokens": scenario.workload.long_tokens,
        "max_wait": engine.max_wait,
        "aging_window": engine.aging_window,
        "tier_quota": engine.tier_quota,
        "ttft": slo and slo.ttft,
        "tier_ttft": tier_ttft(scenario.objective),
        "time_per_prompt_token": limits_of(engine).time_per_prompt_token,
    }


def hints_of(requests, predictor):
    if predictor.log_error:
        return [{"predicted_tokens": tokens} for tokens in requests["predicted_tokens"]]
    return [{"predicted_long": int(label)} for label in requests["predicted_long"] if predictor.enabled]


@pytest.mark.filterwarnings("ignore:.* is the same as FCFS")
@pytest.mark.parametrize("policy", POLICIES)
def test_every_request_matches(policy):
    seen = Counter()
    for seed in range(CASES):
        scenario = random_case(seed, policy)
        run = qba_gym.simulate(policy_named(policy), scenario=scenario)
        real = RealServer(scenario, options_for(policy, scenario), hints_of(run.requests, scenario.predictor))
        times = run.requests[["start", "first_token", "finish"]]
        np.testing.assert_allclose(real.run(), times, atol=1e-9, err_msg=f"case {seed}")
        assert real.preemptions == run.metrics["preemptions"]
        assert not real.scheduler._follower.has_failed

        seen.update(name for name in ("preemptions", "timeouts", "prefix_hit_rate") if run.metrics.get(name))
        seen["async"] += scenario.engine.async_scheduling
        if scenario.engine.scheduling_policy == "fcfs":
            seen["reordered"] += not times["start"].dropna().is_monotonic_increasing
    assert all(seen[name] for name in ("preemptions", "timeouts", "prefix_hit_rate", "async"))
    assert (seen["reordered"] == 0) == (policy == "fcfs")


ENGINE = {"server": "vllm", "base_time": 0.0171, "time_per_token": 1.03e-4, "kv_capacity": 8192}
servers = []


def oldest(waiting, now, server):
    servers.append(server)
    return waiting.wait


def test_a_priority_sees_the_same_server_while_last_tokens_are_on_their_way():
    rows = [(0.0043 * n, 3 + n % 11, 1 + n % 5) for n in range(60)]
    engine = ENGINE | {"token_budget": 32, "max_running": 32, "async_scheduling": True}
    scenario, policy = resolve(engine=engine, workload=trace_of(*rows)), f"{__name__}:oldest"
    servers.clear()
    qba_gym.simulate(policy_named(policy), scenario=scenario)
    simulated, servers[:] = [*servers], []
    RealServer(scenario, {"policy": policy}).run()
    assert servers == simulated
    assert min(server.budget_left for server in servers) == 1


def test_an_agent_that_was_trained_with_aging_by_the_queue_keeps_it(tmp_path):
    folder = shutil.copytree(SHIPPED / "ppo-k", tmp_path / "agent")
    description = json.loads((folder / "agent.json").read_text())
    description["scenario"].setdefault("engine", {})["aging_reference"] = "queue"
    (folder / "agent.json").write_text(json.dumps(description))
    workload = trace_of(*((0.0113 * n, 20, 2 + n % 7) for n in range(300)))
    workload["trace"]["predicted_long"] = labels = np.arange(300) % 3 == 0
    agent, engine = policy_named(str(folder)), ENGINE | {"max_running": 2}
    by_queue, by_history = (
        qba_gym.simulate(agent, engine=engine | {"aging_reference": each}, workload=workload).requests[
            "start"
        ]
        for each in ("queue", "history")
    )
    hints = [{"predicted_long": int(label)} for label in labels]
    real = RealServer(resolve(engine=engine, workload=workload), {"policy": str(folder)}, hints)
    np.testing.assert_allclose(real.run()[:, 0], by_queue, atol=1e-9)
    assert not np.allclose(by_queue, by_history)
