"""The plug-in's metrics, log and recording."""

import numpy as np
import pandas as pd
import pytest
from real_scheduler import RealServer
from scenarios import random_vllm_scenario, trace_of, with_priorities
from vllm.v1.metrics.prometheus import get_prometheus_registry

import qba_gym
from qba_gym.baselines import FCFS, QBA
from qba_gym.scenario import resolve

ENGINE = {"server": "vllm", "max_running": 2, "kv_capacity": 4096, "base_time": 0.01, "time_per_token": 1e-4}
QUEUE = resolve(
    engine=ENGINE, workload=trace_of(*((0.02 * n, 20 + 37 * n % 300, 3 + n % 9) for n in range(100)))
)


@pytest.fixture(autouse=True)
def _metrics_of_this_test_alone(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path_factory.mktemp("metrics")))


def sample(name, **labels):
    """Summed over the labels that are not given."""
    samples = (each for metric in get_prometheus_registry().collect() for each in metric.samples)
    return sum(
        each.value
        for each in samples
        if each.name == f"qba_gym_{name}" and labels.items() <= each.labels.items()
    )


def recorded(scenario, path, **options):
    real = RealServer(scenario, {"policy": "fcfs", "record": str(path), **options})
    real.run()
    real.scheduler.shutdown()
    return real


def test_the_metrics_count_what_the_simulator_does(logged):
    names = (
        "promotions_total",
        "reorderings_total",
        "guard_hits_total",
        "wait_seconds_count",
        "wait_seconds_sum",
        "prediction_log_error_count",
    )
    scenario = resolve(
        QUEUE, engine={"async_scheduling": False, "max_wait": 2.5}, predictor={"enabled": False}
    )
    run = qba_gym.simulate(QBA(1, 0.5), scenario=scenario)
    options = {"policy": "qba:k=1,gamma=0.5", "long_by": "size", "max_wait": 2.5, "fallback": "none"}
    real = RealServer(scenario, options, has_limits=False)
    while real.clock < 1:
        real.step()
    waiting = run.requests.query("arrival <= @real.clock <= start and predicted_long")
    assert sample("waiting_requests", **{"class": "long", "tier": "0"}) == len(waiting) > 0
    real.run()

    start, wait = run.requests["start"], run.requests["start"] - run.requests["arrival"]
    promotions, reorderings, *others = map(sample, names)
    assert promotions == run.metrics["promotions"] > 0
    assert reorderings >= (start < start.cummax()).sum() > 0
    assert others == pytest.approx([(wait >= 2.5).sum(), 100, wait.sum(), 0])
    assert (sample("policy", policy=options["policy"]), sample("fallen_back")) == (1, 0)
    real.clock += 60
    real.step()
    assert logged(f"0 waiting; 100 starts, {reorderings:.0f} reorderings") == 1


def test_the_metrics_give_the_source_and_error_of_predictions_and_a_fall_back():
    names = ("predictions_total", "prediction_log_error_sum")
    hints = [{"predicted_tokens": 2 * tokens} for tokens in QUEUE.workload.trace["response_tokens"]]
    (real := RealServer(QUEUE, {"policy": "psf"}, hints, has_limits=False)).run()
    assert [sample(name, source="hints") for name in names] == pytest.approx([100, 100 * np.log(2)])
    real.scheduler.shutdown()
    (real := RealServer(QUEUE, {"policy": "operator:truediv"})).run()
    assert (
        sample("fallen_back"),
        sample("policy", policy="operator:truediv"),
        sample("policy", policy="fcfs"),
    ) == (1, 0, 1)


@pytest.mark.filterwarnings("ignore:.*no hash_ids are in use")
@pytest.mark.parametrize("seed", range(12))
def test_replaying_a_recording_gives_its_own_times_and_cache_hits(seed, tmp_path):
    keywords = random_vllm_scenario(seed)
    scenario = resolve(
        resolve(**with_priorities(keywords, seed) if seed % 2 else keywords), workload={"timeout": None}
    )
    recorded(scenario, path := tmp_path / "trace.jsonl")
    rows = pd.read_json(path, lines=True, precise_float=True).sort_values("arrival", ignore_index=True)
    replay = qba_gym.simulate(FCFS(), engine=scenario.engine, workload={"trace": path}).requests
    columns = ["arrival", "first_token", "finish", *["cached_tokens"] * scenario.engine.prefix_caching]
    np.testing.assert_allclose(replay[columns], rows[columns], atol=1e-9)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_recording_calibrates_and_gives_advice_with_no_options(tmp_path):
    random, truth = (
        np.random.default_rng(0),
        {"timing": "roofline", "time_per_pair": 4e-9, "time_per_kv_token": 2e-7},
    )
    prompts = random.integers(600, 1000, 400)
    trace = pd.DataFrame(
        {
            "arrival": random.exponential(0.1, 400).cumsum(),
            "prompt_tokens": prompts,
            "response_tokens": random.integers(2, 12, 400),
        }
    )
    trace["hash_ids"] = [[1, 2 + row] for row in range(400)]
    limits = {"max_running": 8, "token_budget": 512, "kv_capacity": 16_384}
    recorded(
        resolve(engine=ENGINE | truth | limits, workload={"trace": trace, "hash_tokens": 512}),
        path := tmp_path / "trace.jsonl",
    )
    fit = qba_gym.calibrate(path)
    assert {name: getattr(fit.engine, name) for name in limits} == limits
    assert fit.engine.time_per_token == pytest.approx(1e-4, rel=0.1), "most of each prompt was cached"
    advice = qba_gym.recommend(
        "fcfs", scenario=fit.scenario, workload={"trace": path}, objective={"slo": {"ttft": 1}}
    )
    assert advice.best.capacity.rate > 10
    assert not advice.needs_hints


def test_each_server_has_its_own_file_and_salt_and_says_how_requests_ended(tmp_path):
    scenario = resolve(QUEUE, workload={"timeout": 1})
    paths = [
        recorded(scenario, tmp_path / "trace.jsonl").scheduler._follower.recording.file.path for _ in range(2)
    ]
    one, other = (pd.read_json(path, lines=True) for path in paths)
    assert [path.name for path in paths] == ["trace.jsonl", "trace-2.jsonl"]
    assert (len(one), {*one["outcome"]}) == (100, {"capped", "aborted"})
    assert {*one["hash_ids"].sum()}.isdisjoint(other["hash_ids"].sum())
    pd.testing.assert_frame_equal(one.drop(columns="hash_ids"), other.drop(columns="hash_ids"))
    with pytest.warns(UserWarning, match="were given up"):
        assert len(qba_gym.load_trace(paths[0])) == 100 > (one["response_tokens"] > 0).sum()


def test_requests_that_are_still_there_at_shutdown_are_recorded(tmp_path):
    real = RealServer(QUEUE, {"policy": "fcfs", "record": str(path := tmp_path / "trace.jsonl")})
    while real.future:
        real.step()
    assert len(real.scheduler.waiting) > 10
    real.scheduler.shutdown()
    with pytest.warns(UserWarning, match="were given up"):
        assert len(qba_gym.load_trace(path)) == 100


@pytest.mark.parametrize("hint", [{}, {"predicted_tokens": 7}, {"predicted_long": 1}])
@pytest.mark.parametrize("policy", ["fcfs", "qba"])
def test_a_recording_has_only_the_predictions_that_clients_gave(policy, hint, tmp_path):
    real = RealServer(
        QUEUE, {"policy": policy, "record": str(path := tmp_path / "trace.jsonl")}, [hint] * 100
    )
    real.run()
    real.scheduler.shutdown()
    given = qba_gym.load_trace(path).filter(like="predicted")
    assert {name: {*given[name]} for name in given} == {name: {value} for name, value in hint.items()}
