"""Whatever the configuration, the clients or the policy do, the plug-in never takes a server down."""

import gc
import json
import math
import re
import shlex
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from real_scheduler import RealServer, base_config, scheduler_for
from scenarios import PICKER, trace_of
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import RequestStatus

import qba_gym
import qba_gym.vllm
from qba_gym.baselines import FCFS
from qba_gym.scenario import Engine, resolve
from qba_gym.traffic.source import Source
from qba_gym.vllm.plan import policy_named

ENGINE = {"server": "vllm", "max_running": 1, "kv_capacity": 1024, "base_time": 0.01, "time_per_token": 0}
# One request is served at a time, and each of these takes about a tenth of a second.
QUEUE = resolve(engine=ENGINE, workload=trace_of(*((0.001 * n, 40 - n, 14 - n) for n in range(8))))
IN_ORDER, SHORTEST_FIRST = list(range(8)), [0, *range(7, 0, -1)]
BY_MAX_TOKENS = {"policy": "shortest-predicted", "fallback": "max_tokens"}
calls = []


def fails_the_third_time(waiting, now):
    calls.append(now)
    return -waiting.prompt_tokens if len(calls) < 3 else 1 / 0


def returns_text(waiting, now):
    return "next"


def exits(waiting, now):
    sys.exit()


def shortest_answer(waiting, now):
    return -waiting.predicted_tokens


def rounded_answer(waiting, now):
    return [-round(tokens) for tokens in waiting.predicted_tokens.tolist()]


def looked_up_answer(waiting, now):
    return -np.arange(200)[[int(tokens) if tokens == tokens else 999 for tokens in waiting.predicted_tokens]]


def order_of(real):
    return np.argsort(real.run()[:, 0], kind="stable").tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a policy; add --additional-config"),
        ({"policy": 5}, "needs a policy"),
        ({"policy": "hrnn"}, "Did you mean 'hrrn'"),
        ({"policy": ""}, "unknown policy"),
        ({"policy": "qba:k=0"}, "k must be a whole number"),
        ({"policy": "oracle-sjf"}, "is an oracle"),
        ({"policy": "deadline"}, 'add "ttft"'),
        ({"policy": "nowhere:score"}, "put its folder on PYTHONPATH"),
        ({"policy": "math:sqrt"}, "cannot be called as fn(waiting, now)"),
        ({"policy": "qba", "tier_quota": 4}, "add --scheduling-policy priority"),
        ({"policy": "fcfs", "record": "trace.csv"}, "must end in .jsonl"),
        ({"policy": "fcfs", "record": "no/such/folder.jsonl"}, "choose a folder that can be written"),
        ({"policy": "math:pi"}, "needs a function"),
        ({"policy": "qba", "maxwait": 5}, "Did you mean 'max_wait'"),
        ({"policy": "qba", "max_wait": -1}, "greater than 0"),
        ({"policy": "qba", "fallback": "guess"}, "'max_tokens', 'learned' or 'none'"),
        ({"policy": "qba", "long_share": 60}, "less than or equal to 1"),
    ],
)
def test_bad_options_fail_at_start_up(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        scheduler_for(Engine(**ENGINE), options)


def test_another_order_of_vllms_own_is_refused():
    with pytest.raises(ValueError, match="both set the order; remove one"):
        scheduler_for(Engine(**ENGINE), {"policy": "qba"}, cache_aware_admission_window=8)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr(StockScheduler, "_free_request"),
        lambda patch: patch.setattr(KVCacheManager, "allocate_slots", lambda self, plan: None),
    ],
)
def test_a_changed_interface_fails_at_start_up(change, monkeypatch):
    change(monkeypatch)
    with pytest.raises(ValueError, match=r"scheduler has changed .* install vLLM"):
        scheduler_for(Engine(**ENGINE), {"policy": "qba"})


def test_hints_come_first_then_max_tokens_and_the_log_says_which(logged):
    hints = [{"predicted_tokens": n} for n in range(8)]
    assert order_of(RealServer(QUEUE, {"policy": "shortest-predicted"}, hints)) == IN_ORDER
    assert order_of(RealServer(QUEUE, BY_MAX_TOKENS)) == SHORTEST_FIRST
    assert order_of(RealServer(QUEUE, {"policy": "shortest-predicted", "fallback": "none"})) == IN_ORDER
    assert [logged(text) for text in ("its vllm_xargs", "its max_tokens", "without a prediction")] == [1] * 3


def test_a_max_tokens_that_vllm_filled_in_is_no_prediction(logged):
    real = RealServer(QUEUE, BY_MAX_TOKENS)
    real.scheduler.max_model_len = 40 - 1 + 14 - 1  # all that request 1 could have asked for
    real.run()
    assert logged("without a prediction") == 1


@pytest.mark.parametrize("name", ["predicted_tokens", "predicted_long"])
@pytest.mark.parametrize(
    "junk", [math.nan, math.inf, -1, pytest.param(10**400, id="huge"), "7", "%s\n", [1], {"a": 1}]
)
def test_junk_hints_are_ignored_and_counted(name, junk, logged):
    real = RealServer(QUEUE, BY_MAX_TOKENS, [{name: junk}] * 8)
    assert order_of(real) == SHORTEST_FIRST
    assert (real.scheduler._follower.predictions.ignored, logged("ignored so far")) == (8, 1)


@pytest.mark.parametrize("policy", ["psf", "shortest-predicted", "least-work", PICKER, "ppo-k-size", "qba"])
def test_clients_that_lie_cannot_starve_an_honest_one(policy):
    """The liars send more than the server can take, for twice as long as the default guard allows."""
    rows = [(0.5 * n, 2, 8) for n in range(240)]
    rows.insert(5, (2.1, 900, 8))
    hints = [{"predicted_tokens": 1e6 * (prompt > 2)} for _, prompt, _ in rows]
    scenario = resolve(engine=ENGINE | {"base_time": 0.1}, workload=trace_of(*rows))
    assert RealServer(scenario, {"policy": policy}, hints).run()[5, 0] < 2.1 + 60 + 2
    if policy == "psf":
        assert RealServer(scenario, {"policy": policy, "max_wait": None}, hints).run()[5, 0] > 120


def test_a_policy_that_raises_leaves_fcfs_and_says_so_once(logged):
    calls.clear()
    assert order_of(RealServer(QUEUE, {"policy": f"{__name__}:fails_the_third_time"})) == [0, 7, *range(1, 7)]
    assert (len(calls), logged("goes on as FCFS")) == (3, 1)


def test_a_function_that_exits_leaves_fcfs_and_the_log_goes_on_saying_so(logged):
    real = RealServer(QUEUE, {"policy": f"{__name__}:exits"})
    real.scheduler.clock = lambda: 200 * real.clock
    assert order_of(real) == IN_ORDER
    assert (logged("goes on as FCFS"), logged("still FCFS")) == (1, 2)


@pytest.mark.parametrize("function", ["shortest_answer", "rounded_answer", "looked_up_answer"])
def test_a_first_request_without_a_prediction_does_not_turn_a_function_off(function):
    hints = [None, *({"predicted_tokens": 100 - n} for n in range(7))]
    assert (
        order_of(RealServer(QUEUE, {"policy": f"{__name__}:{function}", "fallback": "none"}, hints))
        == SHORTEST_FIRST
    )


def test_the_default_guard_holds_for_a_steep_hrrn():
    rows = [(max(0.0, 0.8 * (n - 3)), 2, 8) for n in range(120)]
    rows.insert(5, (0.9, 900, 8))
    scenario = resolve(engine=ENGINE | {"base_time": 0.1}, workload=trace_of(*rows))
    assert RealServer(scenario, {"policy": "hrrn:exponent=2"}).run()[5, 0] < 63


def test_a_max_tokens_from_the_models_defaults_is_no_prediction(logged, monkeypatch):
    monkeypatch.setattr(
        type(base_config().model_config), "get_diff_sampling_param", lambda _: {"max_tokens": 13}
    )
    RealServer(QUEUE, BY_MAX_TOKENS).run()
    assert logged("without a prediction") == 1


def test_after_a_failure_preemptions_and_aborts_are_as_in_vllm():
    rows = [(0.01 * n, 30 + n, 60) for n in range(20)]
    engine = ENGINE | {"max_running": 8, "kv_capacity": 256}
    scenario = resolve(engine=engine, workload=trace_of(*rows) | {"timeout": 2})
    real, run = (
        RealServer(scenario, {"policy": f"{__name__}:returns_text"}),
        qba_gym.simulate(FCFS(), scenario=scenario),
    )
    np.testing.assert_allclose(real.run(), run.requests[["start", "first_token", "finish"]], atol=1e-9)
    assert min(run.metrics["preemptions"], run.metrics["timeouts"]) > 0


@pytest.mark.parametrize("step", [-3600, -0.05])
def test_waits_go_on_growing_when_the_clock_steps_back(step):
    real = RealServer(QUEUE, {"policy": "shortest-prompt", "max_wait": 0.27})
    real.scheduler.clock = lambda: real.clock + step * (real.clock > 0.05)
    assert order_of(real) == order_of(RealServer(QUEUE, {"policy": "shortest-prompt", "max_wait": 0.27}))
    assert order_of(real) not in (IN_ORDER, SHORTEST_FIRST)


def test_the_clock_can_be_replaced_on_the_class(monkeypatch):
    real = RealServer(QUEUE, {"policy": "shortest-prompt", "max_wait": 1})
    del real.scheduler.clock
    monkeypatch.setattr(qba_gym.vllm.Scheduler, "clock", lambda: 100 * real.clock)
    assert order_of(real) == IN_ORDER


def test_a_request_that_vllm_puts_aside_holds_up_nobody(monkeypatch):
    real = RealServer(QUEUE, {"policy": "shortest-prompt"})
    is_ready = real.scheduler._handle_blocked_waiting_request
    real.scheduler._handle_blocked_waiting_request = lambda request: (
        is_ready(request) and (request.request_id != "7" or real.clock > 0.3)
    )
    assert order_of(real) == [0, 6, 5, 7, 4, 3, 2, 1]


@pytest.mark.parametrize("policy", ["hrrn", PICKER, "ppo-k-size"])
def test_requests_in_vllms_other_queues_are_served(policy):
    real = RealServer(QUEUE, {"policy": policy})
    scheduler, enqueue = real.scheduler, real.scheduler._enqueue_waiting_request
    scheduler._enqueue_waiting_request = lambda request: (
        scheduler.kv_holding_waiting.add_request if request.request_id in "25" else enqueue
    )(request)
    assert order_of(real)[:3] == [0, 2, 5]
    assert not np.isnan(real.times).any()
    assert not scheduler._follower.has_failed


def test_vllms_tally_of_queued_work_still_counts(monkeypatch):
    built = StockScheduler.__init__

    def with_statistics(self, vllm_config, **keywords):
        monkeypatch.setattr(vllm_config.observability_config, "enable_logging_iteration_details", True)
        built(self, vllm_config, collect_stats=True, **keywords)

    monkeypatch.setattr(StockScheduler, "__init__", with_statistics)
    real = RealServer(QUEUE, {"policy": "shortest-prompt"})
    assert type(real.scheduler.waiting).__name__ == "TalliedRequestQueue"
    assert order_of(real) == SHORTEST_FIRST


def test_no_request_is_kept_after_it_has_left():
    real = RealServer(QUEUE, {"policy": PICKER})
    for _ in range(20):
        real.step()
    requests = weakref.WeakSet(real.scheduler.requests.values())
    assert len(requests) > 4
    real.scheduler.finish_requests(["2", "3"], RequestStatus.FINISHED_ABORTED)
    real.run()
    real.flight.clear()
    real.step()
    gc.collect()
    assert len(requests) == 0


@pytest.mark.parametrize("policy", ["hrrn", PICKER, "ppo-k-size"])
def test_nothing_is_compiled_once_requests_come(policy, monkeypatch):
    monkeypatch.setattr(RealServer, "deliver", lambda self: None)
    real = RealServer(QUEUE, {"policy": policy})
    monkeypatch.undo()
    monkeypatch.setattr("qba_gym._compile.Kernel.taking", None)
    real.deliver()
    real.run()
    assert not real.scheduler._follower.has_failed


def test_the_cutoff_is_the_agents_own_unless_given(logged):
    for options in ({"policy": "qba"}, {"policy": "ppo-k"}, {"policy": "ppo-k", "long_tokens": 77}):
        scheduler_for(Engine(**ENGINE), options)
    cutoff = Source(resolve()).typical_cutoff()
    assert [logged(f'"long_tokens":{float(tokens)}') for tokens in (400, cutoff, 77)] == [1, 1, 1]
    assert (logged('"long_tokens":77.0,"long_by":"response"'), logged("has no effect")) == (1, 0)


def test_the_manuals_commands_start_servers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # one of them records
    root = Path(__file__).parents[1]
    pages = "".join(
        (root / page).read_text() for page in ("README.md", "docs/plug-in.md", "docs/real-servers.md")
    )
    by_cache, qba, fcfs = (
        RealServer(QUEUE, json.loads(options)["qba_gym"])
        for options in re.findall(r"'(\{\"qba_gym.*)'", pages)
    )
    assert np.isfinite([by_cache.run(), qba.run()]).all()
    assert order_of(fcfs) == IN_ORDER


@pytest.mark.parametrize("policy", ["deadline", "qba"])
def test_recommended_flags_do_what_was_simulated(policy):
    settings = {
        "engine": ENGINE | {"max_running": 4, "kv_capacity": 16384},
        "objective": {"slo": {"ttft": 2}},
    }
    settings |= {"predictor": {"log_error": 0.5}}
    option = qba_gym.recommend(policy, workload={"requests": 2000}, **settings).options[-1]
    flags = dict(zip(*[iter(shlex.split(option.flags))] * 2, strict=True))
    options = json.loads(flags["--additional-config"])["qba_gym"]

    settings["engine"] |= {
        "token_budget": int(flags["--max-num-batched-tokens"]),
        "max_wait": options.get("max_wait"),
    }
    settings["predictor"] |= {key: options[key] for key in ("long_by", "long_share") if key in options}
    workload = {"requests": 150, "rate": 2 * option.capacity.rate, "long_tokens": options.get("long_tokens")}
    requests = qba_gym.simulate(policy_named(option.policy), workload=workload, **settings).requests
    rows = requests[["arrival", "prompt_tokens", "response_tokens"]].itertuples(index=False)
    hints = [{"predicted_tokens": tokens} for tokens in requests["predicted_tokens"]]
    real = RealServer(resolve(workload=trace_of(*rows), **settings), options, hints)
    np.testing.assert_allclose(real.run(), requests[["start", "first_token", "finish"]], atol=1e-9)
    assert not requests["start"].is_monotonic_increasing
