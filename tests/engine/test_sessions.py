"""Turns that wait, and classes by cache. `tests_vllm` holds both to vLLM's real scheduler."""

import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scenarios import play, random_sessions
from test_forks import finish_fork

import qba_gym
from qba_gym.baselines import AA, FCFS, PSF, QBA, LeastWork, Pinning, SessionCap
from qba_gym.baselines.base import setting_of
from qba_gym.routers import CacheAware, KvCost, LeastLoaded, RoundRobin
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

TIMES = ["arrival", "start", "first_token", "finish"]
BLOCK = 16
VLLM = {"server": "vllm", "base_time": 0.01, "time_per_token": 2e-4, "kv_capacity": 4096, "token_budget": 256}
BY_CACHE = VLLM | {"protect_cache": 1.5}
PACES = [{}, {"concurrency": 7}]


def chains(*listed):
    """From (session, its start, think, prompt, response), where each prompt goes on with the last."""
    return pd.DataFrame(listed, columns=["session", "arrival", "think", "prompt_tokens", "response_tokens"])


def in_trace_order(run, trace):
    return trace[["session", "turn"]].merge(run.requests, on=["session", "turn"], validate="1:1")


@pytest.mark.parametrize("pace", PACES)
@pytest.mark.parametrize(
    "setup",
    [{"engine": BY_CACHE}, {"engine": BY_CACHE, "fleet": {"replicas": 3}}, {"scenario": "paper"}],
    ids=["vllm", "fleet", "paper"],
)
def test_a_turn_arrives_its_think_time_after_the_one_before_and_after_its_sub_agents(setup, pace):
    held_up = 0
    for seed in range(8):
        trace = random_sessions(seed)
        run = qba_gym.simulate(QBA(2), **setup, workload={"trace": trace, **pace})
        turns, rows = in_trace_order(run, trace), np.arange(len(trace))
        finish, later = turns["finish"].to_numpy(), trace["after"] > 0
        due = finish[rows - trace["after"]] + trace["think"].to_numpy()
        joined = due.copy()
        np.maximum.at(joined, (rows + trace["joins"])[trace["joins"] > 0], finish[trace["joins"] > 0])
        assert turns["arrival"][later].tolist() == joined[later].tolist()
        assert run.requests["arrival"].is_monotonic_increasing
        held_up += (joined > due).sum()

        starts, ends = run.sessions["arrival"].tolist(), sorted(run.sessions["finish"])
        assert starts == ([0.0] * 7 + ends[:-7] if pace else trace["arrival"][~later].tolist())
    assert held_up


def test_a_rate_counts_sessions_and_think_times_can_be_capped():
    trace = random_sessions(0)
    run = qba_gym.simulate(FCFS(), engine=VLLM, workload={"trace": trace, "rate": 0.5, "max_think": 0.1})
    assert run.sessions["arrival"].max() == pytest.approx(24 / 0.5)
    assert in_trace_order(run, trace)["think_time"].tolist() == trace["think"].clip(upper=0.1).tolist()
    with pytest.raises(ValueError, match="have no load"):
        qba_gym.simulate(FCFS(), engine=VLLM, workload={"trace": trace, "load": 0.5})


def test_a_prompt_finds_the_last_response_in_the_cache():
    trace = chains(("a", 0, 0, 100, 61), ("a", 0, 1, 200, 5), ("b", 5, 0, 100, 5))
    run = qba_gym.simulate(FCFS(), engine=VLLM, workload={"trace": trace})
    assert run.requests["cached_tokens"].tolist() == [0, 160, 0]
    run = qba_gym.simulate(FCFS(), engine=VLLM, workload={"trace": trace, "shared_prefix": 40})
    assert run.requests["cached_tokens"].tolist() == [0, 160, 32]


@pytest.mark.parametrize("policy", [FCFS(), QBA(2), LeastWork(cache_weight=1)], ids=repr)
@pytest.mark.parametrize("seed", range(5))
def test_a_runs_own_arrivals_give_the_same_times_as_an_ordinary_trace(seed, policy):
    trace, ids = random_sessions(seed, keeps_responses=False), []
    for row, turn in enumerate(trace.itertuples()):
        kept = ids[row - turn.shares_with][: turn.shared_tokens // BLOCK] if turn.shares_with else []
        ids.append(kept + [1000 * row + block for block in range(len(kept), turn.prompt_tokens // BLOCK)])
    ran = qba_gym.simulate(policy, engine=BY_CACHE, workload={"trace": trace}).requests
    log = ran[["session", "turn", "arrival"]].merge(trace.drop(columns="arrival").assign(hash_ids=ids))
    workload = {
        "trace": log[["arrival", "prompt_tokens", "response_tokens", "hash_ids"]],
        "hash_tokens": BLOCK,
    }
    replayed = qba_gym.simulate(policy, engine=BY_CACHE, predictor={"long_by": "cache"}, workload=workload)
    assert 0 < ran["cached_tokens"].sum() < trace["shared_tokens"].sum()
    pd.testing.assert_frame_equal(
        replayed.requests[[*TIMES, "cached_tokens"]], ran[[*TIMES, "cached_tokens"]]
    )


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_turn_that_times_out_ends_its_session_and_the_lost_turns_cost_as_much(replicas):
    trace = chains(("a", 0, 0, 32, 500), ("a", 0, 1, 600, 5), ("a", 0, 1, 700, 5), ("b", 0, 0, 32, 5))
    workload = {"trace": trace, "timeout": 1, "concurrency": 1, "long_tokens": 1000}
    run = qba_gym.simulate(FCFS(), engine=VLLM, workload=workload, fleet={"replicas": replicas})
    assert run.requests["outcome"].tolist() == ["timed_out", "lost", "lost", "finished"]
    assert [run.metrics[name] for name in ("timeouts", "lost_turns", "rejections")] == [1, 2, 0]
    assert run.metrics["cost"] == pytest.approx(3 * (2 + 0.5 * 2**2) / 4, abs=0.01)
    assert run.sessions["finished_turns"].tolist() == [0, 1]
    assert run.sessions["finish"].isna().tolist() == [True, False]


@pytest.mark.parametrize("replicas", [1, 2])
def test_shedding_sessions_gains_nothing(replicas):
    trace = chains(*((name, 0, turn and 1, 200 + 50 * turn, 40) for name in "abcdef" for turn in range(4)))
    objective = {"measure": "slo", "slo": {"ttft": 1e-3}, "tiers": {10: {"weight": 10}}}
    scenario = {"engine": VLLM, "objective": objective, "fleet": {"replicas": replicas}}
    served, shed = (
        {"trace": trace, "concurrency": 2, "priorities": {10: 1}, "timeout": timeout}
        for timeout in (100, 0.2)
    )
    late, lost = (qba_gym.simulate(FCFS(), workload=each, **scenario).metrics for each in (served, shed))
    assert (late["cost"], lost["cost"], lost["lost_turns"]) == (10, 10, 18)
    assert late["turns_per_hour"] > lost["turns_per_hour"] == 0
    env = gym.make(
        ["QBAServing-v0", "QBARouting-v0"][replicas - 1], reference=None, workload=shed, **scenario
    )
    assert play(env, lambda _: 0 * env.action_space.sample())[0] == -240

    # Only the first turns are short enough to finish.
    trace["response_tokens"] = [1, 40, 40, 40] * 6
    assert qba_gym.simulate(FCFS(), workload=shed, **scenario).metrics["turns_per_hour"] == 0


def test_throughput_leaves_out_the_warm_up_and_the_drain():
    trace = chains(*((name, 0, turn and 1, 100 + 20 * turn, 5) for name in range(40) for turn in range(5)))

    def rate(warmup, policy=FCFS(), concurrency=4):  # noqa: B008
        workload = {"trace": trace, "concurrency": concurrency, "warmup": warmup}
        return qba_gym.simulate(policy, engine=VLLM, workload=workload).metrics["turns_per_hour"]

    assert [rate(50), rate(180), rate(50, SessionCap(4), 40)] == pytest.approx([rate(0)] * 3, rel=0.15)


def test_a_runs_requests_are_an_ordinary_trace():
    ran = qba_gym.simulate(FCFS(), engine=VLLM, workload={"trace": random_sessions(0)}).requests
    assert qba_gym.load_trace(ran)["arrival"].tolist() == ran["arrival"].tolist()


def test_a_session_with_a_turn_that_is_too_long_is_named():
    trace = chains(("ok", 0, 0, 50, 5), ("big", 1, 0, 5000, 5), ("big", 1, 1, 50, 5))
    with pytest.warns(UserWarning, match="1 session.*'big'.*are lost"):
        run = qba_gym.simulate(FCFS(), engine=VLLM, workload={"trace": trace})
    assert run.requests["outcome"].tolist() == ["finished", "rejected", "lost"]


# "idle" frees 2,000 tokens at about 0.4 s, and "busy" runs throughout. "cold" fits only over idle's blocks.
CONTESTED = chains(("idle", 0, 0, 2000, 1), ("busy", 0, 0, 16, 600), ("cold", 1, 0, 2500, 1))


@pytest.mark.parametrize(
    ("policy", "engine", "waits"),
    [
        *((policy, {"protect_cache": 3}, True) for policy in (PSF(), QBA(), LeastWork())),
        (Pinning(3), {}, True),
        (FCFS(), {"protect_cache": 3}, False),
        (QBA(), {"protect_cache": 0}, False),
        (QBA(1), {"protect_cache": 3}, False),
        (AA(), {"protect_cache": 3}, False),
    ],
    ids=repr,
)
def test_a_long_request_waits_until_the_blocks_that_it_would_overwrite_are_old(policy, engine, waits):
    run = qba_gym.simulate(policy, engine=VLLM | engine, workload={"trace": CONTESTED})
    idle, _, cold = run.requests.itertuples()
    assert run.requests["predicted_long"].tolist() == [True, False, True]
    assert cold.start == pytest.approx(idle.finish + 3, abs=0.03) if waits else cold.start < 1.5


def test_classes_go_by_cache_only_for_sessions_on_a_server_that_caches():
    def long_by(trace, **engine):
        return Source(resolve(engine=VLLM | engine, workload={"trace": trace})).scenario.predictor.long_by

    assert long_by(CONTESTED) == "cache"
    assert long_by(CONTESTED, prefix_caching=False) == "size"
    assert long_by(CONTESTED.drop(columns=["session", "think"])) == "size"
    with pytest.raises(ValueError, match="needs prefix caching"):
        resolve(predictor={"long_by": "cache"})


@pytest.mark.parametrize("pace", PACES)
def test_a_cap_holds_sessions_back_and_their_wait_counts(pace):
    trace = random_sessions(1)
    run = qba_gym.simulate(SessionCap(2), engine=VLLM, workload={"trace": trace, **pace})
    first, ends = run.requests.query("turn == 0"), sorted(run.sessions["finish"])
    assert (first["start"].to_numpy()[2:] >= ends[:-2]).all()
    assert first["arrival"].tolist() == (
        [0.0] * 7 + ends[:-7] if pace else trace["arrival"].unique().tolist()
    )
    assert run.metrics["max_ttft"] == (first["first_token"] - first["arrival"]).max() > 3


@pytest.mark.parametrize(
    ("policy", "scenario", "remedy"),
    [
        (SessionCap(), {"fleet": {"replicas": 2}}, "one server"),
        (SessionCap(), {"workload": {"trace": CONTESTED, "timeout": 9}}, "remove workload.timeout"),
        (Pinning(), {"predictor": {"long_by": "size"}}, "classes by cache"),
        (QBA(long_share=0.5), {}, "no share"),
    ],
)
def test_a_rule_that_cannot_run_as_written_is_refused(policy, scenario, remedy):
    with pytest.raises(ValueError, match=remedy):
        qba_gym.simulate(policy, **{"engine": VLLM, "workload": {"trace": CONTESTED}} | scenario)


def test_no_pick_can_stand_for_a_rule_that_protects_the_cache():
    scenario = {"workload": {"trace": random_sessions(0)}, "engine": BY_CACHE}
    with pytest.raises(ValueError, match="no pick can express"):
        QBA().bind(gym.make("QBAAdmission-v0", **scenario))
    scenario["engine"] = VLLM | {"protect_cache": 0}
    env = gym.make("QBAAdmission-v0", **scenario)
    bound = QBA().bind(env)
    metrics = play(env, lambda observation: bound.predict(observation)[0])[1]
    assert metrics["cost"] == qba_gym.simulate(QBA(), **scenario).metrics["cost"]


@pytest.mark.parametrize("pace", [*PACES, {"timeout": 1.5}])
@pytest.mark.parametrize("env_id", ["QBAServing-v0", "QBATuneK-v0", "QBAAdmission-v0", "QBARouting-v0"])
def test_an_env_plays_sessions_as_simulate_does(env_id, pace):
    policy = {"QBAAdmission-v0": FCFS(), "QBARouting-v0": KvCost()}.get(env_id, QBA(2))
    fleet = {"replicas": 2, "scheduler": "qba"} if env_id == "QBARouting-v0" else {}
    for seed in range(3):
        scenario = {"engine": BY_CACHE, "workload": {"trace": random_sessions(seed), **pace}, "fleet": fleet}
        run = qba_gym.simulate(policy, **scenario)
        env = gym.make(env_id, reference=None, **scenario)
        bound = policy.bind(env)
        total, metrics, _ = play(env, lambda observation: bound.predict(observation)[0])  # noqa: B023
        assert metrics == run.metrics
        assert total == pytest.approx(-metrics["cost"] * len(run.requests))


@pytest.mark.parametrize("env_id", ["QBATuneK-v0", "QBAAdmission-v0", "QBARouting-v0"])
def test_a_vector_env_with_forks_takes_whole_sessions_of_any_length_and_pickles(env_id):
    routes = env_id == "QBARouting-v0"
    workload = {"trace": random_sessions(2, 60), "requests": 70, "concurrency": 8, "timeout": 2}
    options = {"reference": "least-loaded" if routes else "qba", "fleet": {"replicas": 1 + routes}}
    envs = gym.make_vec(env_id, 3, engine=BY_CACHE, workload=workload, **options)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    envs.step(envs.action_space.sample())
    copies, rewards, ended = pickle.loads(pickle.dumps(envs)), [], 0
    while ended < 6:
        actions = envs.action_space.sample()
        _, reward, terminated, _, _ = envs.step(actions)
        assert reward.tolist() == copies.step(actions)[1].tolist()
        rewards, ended = [*rewards, *reward], ended + terminated.sum()
    assert np.isfinite(rewards).all()
    assert any(rewards)


@pytest.mark.parametrize("pace", PACES)
def test_a_forks_turns_follow_its_own_finishes(pace):
    env = gym.make(
        "QBAServing-v0", controls=["k"], engine=BY_CACHE, workload={"trace": random_sessions(3), **pace}
    )
    env.reset(seed=0)
    simulator = env._episodes.simulator
    while simulator.sims.clients.state["parked"][0] == 0 or simulator.yet_to_arrive()[0] > 60:
        env.step(1)
    later = slice(simulator.sims.traffic["arrived"][0], simulator.length)
    alike, other = (finish_fork(simulator, setting_of(rule), simulator.length) for rule in (QBA(2), FCFS()))
    simulator.run(0)
    assert alike[TIMES][later].tolist() == simulator.requests(0)[TIMES][later].tolist()
    assert other["arrival"][later].tolist() != alike["arrival"][later].tolist()


def test_a_fleet_of_one_is_a_lone_server_and_routers_find_a_sessions_replica():
    scenario = {"engine": BY_CACHE, "workload": {"trace": random_sessions(4), "concurrency": 6}}
    lone = qba_gym.simulate(QBA(), **scenario).requests
    with pytest.warns(UserWarning, match="no effect with one replica"):
        routed = qba_gym.simulate(RoundRobin(), fleet={"scheduler": "qba"}, **scenario).requests
    pd.testing.assert_frame_equal(routed[TIMES], lone[TIMES])
    blind, *aware = (
        qba_gym.simulate(router, fleet={"replicas": 3}, **scenario).metrics["prefix_hit_rate"]
        for router in (LeastLoaded(), CacheAware(), KvCost())
    )
    assert min(aware) > blind


def test_windows_and_held_out_parts_take_whole_sessions():
    trace = random_sessions(5, 120)
    sizes = trace["session"].value_counts()
    source = Source(resolve(engine=VLLM, workload={"trace": trace, "requests": 40, "parts": (0.3, 0.2, 0.5)}))
    used = []
    for seeds in (range(2**31, 2**31 + 100), range(1000, 1100), range(42, 142)):
        episodes = [
            pd.Series(source.draw(seed).session).value_counts() for seed in source.one_per_episode(seeds)
        ]
        assert all(each.equals(sizes[each.index]) and 33 < each.sum() <= 40 for each in episodes)
        used.append([name for each in episodes for name in each.index])
    assert len(used[2]) == len({*used[2]}) > 40
    assert len({*used[0]}) + len(used[1]) + len(used[2]) == len({*used[0], *used[1], *used[2]})
    with pytest.raises(ValueError, match="has 7 turns, and an episode takes whole sessions"):
        Source(resolve(engine=VLLM, workload={"trace": trace, "requests": 6}))

    scenario = {"engine": VLLM, "workload": {"trace": trace}}
    tuned = qba_gym.tune(QBA, {"k": [1, 5]}, jobs=1, **scenario).best
    sessions_in = {"sessions": lambda turns: turns["session"].str[1:].astype(int).min()}
    assert 50 < qba_gym.evaluate({"tuned": tuned}, metrics=sessions_in, **scenario)["sessions"].item() < 70


@pytest.mark.filterwarnings("ignore:.*think time")
@pytest.mark.parametrize(
    ("server", "kv_capacity", "below", "past"),
    [("vllm-rtxpro6000x2-qwen3-32b", 400_000, 4, 12), ("vllm-gb10", 1_500_000, 21, 56)],
)
def test_default_qba_removes_the_cliff_on_real_sessions(shared, server, kv_capacity, below, past):
    def gain(in_flight):
        workload = {
            "trace": shared / "sessions/sessions.jsonl.gz",
            "concurrency": in_flight,
            "max_think": 600,
        }
        engine = {"kv_capacity": kv_capacity, "max_running": 128, "fit": None}
        table = qba_gym.evaluate(
            {"fcfs": FCFS(), "qba": QBA()}, scenario=server, engine=engine, workload=workload
        )
        return table["turns_per_hour"][1] / table["turns_per_hour"][0]

    assert gain(below) == pytest.approx(1, abs=0.02)
    assert gain(past) > 1.6
