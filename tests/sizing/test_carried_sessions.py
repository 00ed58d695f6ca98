"""How many sessions `recommend` says that a server carries."""

import json
import shlex

import pytest
from scenarios import SMALL_CACHE, agent_sessions

import qba_gym
from qba_gym._checks import InputError
from qba_gym.baselines import FCFS
from qba_gym.baselines.names import parse_baseline

TRACE = agent_sessions()


def advice_for(policies=None, trace=TRACE, engine=SMALL_CACHE, workload=(), **others):
    workload = {"trace": trace, **dict(workload)}
    return qba_gym.recommend(policies, workload=workload, engine=engine, progress=False, **others)


def held_out(option, sessions, **others):
    workload = {"trace": TRACE, "split": (0.4, 1), "concurrency": sessions}
    engine = SMALL_CACHE | {"aging_reference": "history", "aging_window": 5000}
    return qba_gym.simulate(parse_baseline(option.policy), workload=workload, engine=engine, **others).metrics


def words(advice):
    return " ".join(str(advice).split())


@pytest.fixture(scope="module")
def advice():
    return advice_for()


def test_each_count_is_the_last_at_which_held_out_sessions_take_at_most_twice_as_long(advice):
    assert advice.best.sessions > advice.current.sessions > 1
    for option in advice.options:
        alone, carried, more = (
            held_out(option, count)["turns_per_hour"] / count
            for count in (1, option.sessions, option.sessions + 1)
        )
        assert carried >= alone / 2 > more
        assert option.binding == "slowdown"


def test_the_worst_ttft_stands_beside_the_gain(advice):
    count = 2 * advice.current.sessions
    rows = advice.table.query("sessions == @count")
    for option, row in zip(advice.options, rows.to_dict("records"), strict=True):
        metrics = held_out(option, count)
        assert (row["turns_per_hour"], row["max_ttft"]) == (metrics["turns_per_hour"], metrics["max_ttft"])
    assert "the worst time to first token goes from" in words(advice)
    assert "Offloading KV to the CPU is not simulated" in words(advice)
    assert "too short" not in words(advice)


def test_the_flags_ask_for_classes_by_cache_and_no_guard():
    other = advice_for("least-work:cache_weight=1").options[-1]
    options = json.loads(shlex.split(other.flags)[-1])["qba_gym"]
    assert (options["long_by"], options["protect_cache"]) == ("cache", 10)
    assert not {"max_wait", "long_tokens", "long_share"} & {*options}


def test_an_slo_lowers_the_count(advice):
    objective = {"slo": {"latency": 1.0}}
    option = advice_for("fcfs", objective=objective, target=0.8).best
    assert (option.binding, 0 < option.sessions < advice.current.sessions) == ("slo", True)
    shares = [held_out(option, option.sessions + more, objective=objective) for more in (0, 1)]
    assert shares[0]["slo_attainment"] >= 0.8 > shares[1]["slo_attainment"]


def test_an_slo_that_nothing_meets():
    advice = advice_for("psf", objective={"slo": {"ttft": 1e-3}})
    assert [option.sessions for option in advice.options] == [0, 0]
    assert "carries none" in words(advice)
    assert "vllm serve" not in words(advice)


def test_shedding_sessions_does_not_count_as_carrying_them():
    assert advice_for("psf", workload={"timeout": 1.5}).options[-1].binding == "unfinished"


def test_a_server_that_finishes_no_turn_carries_none():
    assert "carries none" in words(advice_for("psf", workload={"timeout": 0.01}))


def test_a_short_trace_gives_a_lower_bound_or_is_refused():
    advice = advice_for("psf", TRACE[:300], fleet={"replicas": 3})
    assert (advice.best.policy, advice.best.sessions, advice.best.binding) == ("fcfs", 4, None)
    assert "at least 4 sessions" in words(advice)
    assert "too short to try over 4 in flight" in words(advice)
    with pytest.raises(InputError, match="at least 8 sessions"):
        advice_for(trace=TRACE[:100])


def test_long_pauses_are_pointed_out(advice):
    assert "max_think" in words(advice_for("fcfs", TRACE.assign(think=TRACE["think"] * 1000)[:300]))
    assert "max_think" not in words(advice)


def test_refusals():
    with pytest.raises(InputError, match="use recommend"):
        qba_gym.capacity(FCFS(), workload={"trace": TRACE, "concurrency": 4}, engine=SMALL_CACHE)
    with pytest.raises(InputError, match="session-cap"):
        advice_for("session-cap")
    with pytest.raises(InputError, match="classes by cache"):
        advice_for(engine=SMALL_CACHE | {"prefix_caching": False, "protect_cache": 100})


def test_the_command(cli, advice):
    TRACE.to_parquet("turns.parquet")
    engine = ",".join(f"{key}={value}" for key, value in SMALL_CACHE.items())
    command = "recommend", advice.best.policy, "--trace", "turns.parquet", "--engine", engine
    found = json.loads(cli(*command, "--json").stdout)
    assert found["options"][0]["sessions"] == advice.current.sessions
    assert f"vllm serve MODEL {found['flags']}" in cli(*command).stdout
