"""vLLM's server: recorded runs of the real scheduler, and what must hold in tiny pools under any actions."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from scenarios import play, random_vllm_scenario, trace_of

import qba_gym
from qba_gym.baselines import AA, FCFS, HRRN, QBA, Deadline, LeastWork, Priority, ShortestPrompt
from qba_gym.scenario import Engine, resolve

TIMES = ["start", "first_token", "finish"]
VLLM = {"server": "vllm", "base_time": 0.003}  # with the paper's timing and cache


@pytest.mark.parametrize("line", range(34))
def test_a_recorded_run_of_the_real_scheduler_repeats(shared, line):
    case = json.loads((shared / "vllm-scheduler/cases.jsonl").read_text().splitlines()[line])
    workload = {"trace": pd.DataFrame(case["requests"]), "max_tokens": None}
    if case["engine"]["prefix_caching"] and "hash_ids" in case["requests"]:
        workload["hash_tokens"] = case["hash_tokens"]
    run = qba_gym.simulate(FCFS(), engine=case["engine"], workload=workload)
    np.testing.assert_allclose(run.requests[TIMES], pd.DataFrame(case["expected"])[TIMES], rtol=0, atol=1e-6)
    assert run.metrics["preemptions"] == case["preemptions"]


def assert_blocks_are_conserved(simulator):
    [limits], [state], [active], [extents], *_ = simulator.sims.server
    held = active["held"][: state["running"]]
    assert (held == -(-active["computed"][: state["running"]] // limits["block_size"])).all()
    running, extents = active[: state["running"]], extents[1 : state["extents_used"] + 1]
    lengths, unpublished = extents["end"] - extents["first"], (held - running["published"]).sum()
    assert unpublished + lengths[extents["users"] > 0].sum() + state["free_blocks"] == limits["usable_blocks"]
    assert (lengths * extents["users"]).sum() == running["published"].sum()
    assert lengths[extents["users"] == 0].sum() == state["cached_free"] <= state["free_blocks"]
    is_recent = (extents["users"] == 0) & (extents["freed_at"] >= state["recent_since"])
    assert lengths[is_recent].sum() == state["recent_free"]


@pytest.mark.parametrize("env_id", ["QBAServing-v0", "QBAAdmission-v0"])
def test_random_actions_conserve_blocks_and_end_every_request_once(env_id):
    outcomes = set()
    for seed in range(40):
        scenario = random_vllm_scenario(seed, most_requests=20)
        measure = ["wait", "ttft", "latency", "slo"][seed % 4]
        scenario["objective"] = {"measure": measure, "slo": {"ttft": 0.2, "latency": 1.0}}
        trace = scenario["workload"]["trace"]
        if seed % 3 == 0:
            scenario["engine"]["max_model_len"] = int(
                (trace.prompt_tokens + trace.response_tokens).quantile(0.8)
            )
        scenario["workload"]["concurrency"] = 5 if seed % 5 == 0 else None
        env = gym.make(env_id, observation=["bounded", "scale_free"][seed // 4 % 2], **scenario)
        env.action_space.seed(seed)

        def act(observation, env=env):
            assert observation in env.observation_space
            assert_blocks_are_conserved(env._episodes.simulator)
            return env.action_space.sample()

        env.reset(options={"workload_seed": 42})
        rejected_at_once = env.view.finished.id.tolist()
        total, metrics, requests = play(env, act)
        assert sorted([*rejected_at_once, *requests["id"]]) == list(range(len(trace)))
        assert requests["finish"].notna().sum() + metrics["rejections"] + metrics.get("timeouts", 0) == len(
            trace
        )
        assert total == pytest.approx(-metrics["cost"] * len(trace), rel=1e-8)
        assert env.view.kv_tokens == 0
        outcomes |= {name for name in ("rejections", "timeouts", "preemptions") if metrics.get(name)}
    assert len(outcomes) == 3


def test_all_drivers_agree():
    twins = [
        (HRRN(), Priority(lambda waiting, now: waiting.wait / waiting.prompt_tokens)),
        (FCFS(), Priority(lambda waiting, now: 0 * waiting.wait)),
        (QBA(2), qba_gym.Agent(QBA(2).bind(gym.make("QBAServing-v0")))),
        (AA(), qba_gym.Agent(AA().bind(gym.make("QBAServing-v0", step_on="choice")))),
        (QBA(1), qba_gym.Agent(QBA(1).bind(gym.make("QBAAdmission-v0")))),
    ]
    for seed in range(40):
        scenario = random_vllm_scenario(seed)
        scenario["workload"]["long_quantile"] = 0.6
        for rule, twin in twins:
            direct, driven = (qba_gym.simulate(policy, **scenario) for policy in (rule, twin))
            assert direct.requests.equals(driven.requests), (seed, rule)
            assert direct.metrics | {"promotions": 0} == driven.metrics | {"promotions": 0}  # a pick is none


def test_vector_envs_references_and_saved_agents_run_on_it():
    scenario = {
        "engine": VLLM | {"kv_capacity": 6000},
        "workload": {"requests": 200, "rate": 8, "shared_prefix": 48},
    }
    scenario["workload"]["timeout"] = 9
    env = gym.make("QBATuneK-v0", **scenario)
    rewards = []
    for action in (4, 0):
        total, metrics, _ = play(env, lambda _, action=action: action)
        assert metrics == qba_gym.simulate(QBA(action + 1), **scenario).metrics
        rewards.append(total)
    assert rewards[0] == 0 != rewards[1]
    assert metrics["prefix_hit_rate"] > 0.3
    agent = qba_gym.agents.load(ROOT / "tests/fixtures/v3/k-agent")
    alone = play(agent.make_env(**scenario), lambda observation: agent.predict(observation)[0])[1]
    assert qba_gym.evaluate(agent, [42, 43], **scenario)["cost"][0] == alone["cost"]
    env = gym.make("QBAServing-v0", render_mode="ansi", **scenario)
    env.reset(seed=0)
    assert "0 of 5,984 tokens" in env.render()


def test_with_ample_kv_and_no_async_it_is_the_papers_server_with_one_token_a_batch():
    limits = {"token_budget": 256, "max_running": 12, "kv_capacity": 10**6}
    engines = (
        limits | {"decode_block": 1, "kv_safety": 1, "kv_overflow": "preempt"},
        limits | VLLM | {"async_scheduling": False},
    )
    scenario = {"workload": {"requests": 300, "rate": 6}, "objective": {"slo": {"ttft": 2}}}
    for rule in (QBA(), AA(), LeastWork(), Deadline(), ShortestPrompt()):
        paper, vllm = (qba_gym.simulate(rule, engine=engine, **scenario).requests for engine in engines)
        assert paper[TIMES].equals(vllm[TIMES])


@pytest.mark.parametrize(
    "server", [VLLM, {"server": "paper", "kv_safety": 1, "decode_block": 1, "kv_overflow": "preempt"}]
)
def test_a_request_that_fits_goes_first_only_if_its_weight_makes_up_its_score(server):
    """Request 1 cannot fit beside request 0. By the time that one ends, it has waited twice as long as 2."""
    engine = server | {"kv_capacity": 320, "token_budget": 512, "base_time": 0.01, "time_per_token": 0}
    workload = trace_of((0, 150, 100), (0.1, 200, 2), (0.55, 10, 2))

    def starts(fit_weight, **guard):
        rule = LeastWork(0, 0, 1, head_start=0, fit_weight=fit_weight)
        return qba_gym.simulate(rule, engine=engine | guard, workload=workload).requests["start"]

    assert starts(1).is_monotonic_increasing
    assert starts(1.8).is_monotonic_increasing
    assert starts(4)[2] == pytest.approx(0.7, abs=0.025)  # 4 (t − 0.55) = t − 0.1
    assert starts(4, max_wait=0.3).is_monotonic_increasing


def hit_rate(trace, engine=None, **workload):
    engine = VLLM | {"kv_capacity": 10**5} | (engine or {})
    return qba_gym.simulate(FCFS(), engine=engine, workload={"trace": trace, **workload}).metrics[
        "prefix_hit_rate"
    ]


def test_prefixes_stay_right_through_windows_and_scaling():
    ids = [[1, 2, 3], [4, 5, 6], [7, 8, 9], [7, 8, 10], [11, 8, 9], [7, 8, 9]]
    trace = pd.DataFrame({"arrival": range(6), "prompt_tokens": 192, "response_tokens": 2, "hash_ids": ids})
    # An id matches only after the same ones, and the last block is always computed.
    assert hit_rate(trace, hash_tokens=64) == (128 + 176) / (6 * 192)
    assert hit_rate(trace, hash_tokens=64, split=(0.5, 1)) == 128 / (3 * 192)
    assert hit_rate(trace, hash_tokens=64, token_scale=0.5) == (64 + 80) / (6 * 96)
    assert hit_rate(trace.drop(columns="hash_ids"), shared_prefix=40) == 5 * 32 / (6 * 192)
    assert hit_rate(trace, hash_tokens=64, shared_prefix=40) == (128 + 176) / (6 * 192)
    with pytest.raises(ValueError, match="hash_tokens"):
        hit_rate(trace)


def test_mooncakes_hits_match_a_count_of_its_ids(shared):
    path = shared / "traces/mooncake_conversation.jsonl"
    seen, hits, tokens = set(), 0, 0
    for row in map(json.loads, path.read_text().splitlines()[:300]):
        repeated = 512 * sum(id in seen for id in row["hash_ids"])
        hits, tokens = hits + min(repeated, row["input_length"] - 1) // 16 * 16, tokens + row["input_length"]
        seen.update(row["hash_ids"])
    workload = {"max_tokens": None, "split": (0, 300 / 12031)}
    assert hit_rate(path, {"kv_capacity": 10**7}, **workload) == pytest.approx(hits / tokens, rel=1e-3)
    with pytest.warns(UserWarning, match="hash_ids are used only"):
        gym.make("QBAServing-v0", engine={"server": "paper"}, workload={"trace": path})


def test_a_priority_sees_how_much_of_a_prompt_is_cached():
    seen = []

    def note(waiting, now):
        seen.extend(waiting.cached_tokens.tolist())
        return waiting.wait

    qba_gym.simulate(Priority(note), engine=VLLM, workload={"requests": 3, "rate": 0.01, "shared_prefix": 40})
    assert seen == [0, 32, 32]


def test_it_has_vllms_defaults_and_keeps_what_a_preset_measured(tmp_path):
    engine = resolve(engine=VLLM).engine
    assert (engine.token_budget, engine.max_running, engine.block_size) == (2048, 256, 16)
    assert engine.prefix_caching is engine.async_scheduling is True
    scenario = resolve("vllm-rtx4090-llama31-8b", engine={"token_budget": 128, "max_running": 64})
    assert (scenario.engine.kv_capacity, scenario.engine.token_budget) == (41408, 128)
    scenario.save(tmp_path / "server.toml")
    assert resolve(tmp_path / "server.toml") == scenario
    assert resolve(resolve(engine=VLLM), engine={"server": "paper"}).engine == Engine()


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (VLLM | {"kv_safety": 0.9}, 'kv_safety is a setting of server = "paper"'),
        (VLLM | {"decode_block": 8}, "decode_block is a setting"),
        ({"watermark": 0.1}, 'watermark is a setting of server = "vllm"'),
        ({"prefix_caching": False}, "prefix_caching is a setting"),
        (VLLM | {"kv_capacity": 20}, "two blocks"),
        (VLLM | {"kv_capacity": 10**12}, "limited to 10,000,000 blocks"),
        (VLLM | {"max_running": 4000}, "above token_budget"),
        (VLLM | {"max_model_len": 9000}, "usable KV tokens"),
        (VLLM | {"max_model_len": 3}, "all would be rejected"),
    ],
)
def test_bad_settings_are_refused_by_name(engine, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.simulate(FCFS(), engine=engine)
