import numpy as np
import pytest
from scenarios import trace_of

import qba_gym
from qba_gym.baselines import FCFS, QBA, ShortestPredicted
from qba_gym.scenario import Engine, Scenario, Workload, preset_names, resolve


def requests_of(seed=42, **scenario):
    return qba_gym.simulate(FCFS(), seed, **scenario).requests


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"workload": {"rat": 30}}, "workload setting 'rat'. Did you mean 'rate'"),
        ({"worklod": {}}, "Did you mean 'workload'"),
        ({"workload": 30}, "must be a dict"),
        ({"workload": {"rate": 0}}, "workload.rate = 0"),
        ({"workload": {"rate": np.nan}}, "workload.rate = nan"),
        ({"workload": {"rate": "fast"}}, "should be a number"),
        ({"workload": {"rate": (40, 26)}}, "range"),
        ({"workload": {"requests": True}}, "should be a number"),
        ({"workload": {"requests": 10**9}}, "30000000"),
        ({"workload": {"warmup": 5000}}, "leaves none"),
        ({"workload": {"token_scale": 0.5}}, "applies only to a trace"),
        ({"predictor": {"short_to_long": 1.5}}, "predictor.short_to_long"),
        ({"engine": {"token_budget": 4}}, "below decode_block"),
        ({"engine": {"base_time": 0}}, "engine.base_time"),
        ({"engine": {"kv_overflow": "evict"}}, "'count' or 'preempt'"),
        ({"engine": {"kv_capacity": 100}}, "can never fit"),
        ({"objective": {"slo": {"ttf": 1}}}, "Did you mean 'ttft'"),
        ({"scenario": "papr"}, "Did you mean 'paper'"),
        ({"scenario": "missing.toml"}, "cannot read missing.toml"),
        ({"seed": -1}, "workload seed"),
        ({"workload": trace_of(*[(0, 1, 10**9)] * 100), "scenario": "paper"}, "batches, over the limit"),
    ],
)
def test_a_bad_setting_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.simulate(QBA(), **keywords)


@pytest.mark.parametrize("settings", [{"k": 0}, {"k": 2.5}, {"gamma": 1.1}, {"gamma": np.nan}])
def test_a_bad_baseline_is_refused(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        QBA(**settings)


def test_the_largest_admissible_prompt():
    server = {"server": "paper"}
    assert requests_of(engine=server, workload=trace_of((0, 5726, 100)))["finish"][0] > 0
    with pytest.raises(ValueError, match=r"request 0 \(prompt 5,727.*can never fit"):
        requests_of(engine=server, workload=trace_of((0, 5727, 100)))


def test_keywords_and_objects_layer_over_a_preset():
    scenario = resolve(
        "bursty", workload=Workload(rate=np.float64(28)), engine={"kv_capacity": np.int64(9000)}
    )
    assert (scenario.workload.arrival_cv2, scenario.workload.rate, scenario.engine) == (
        2.9,
        28,
        Engine(kv_capacity=9000),
    )
    with pytest.raises(ValueError, match="frozen"):
        scenario.engine.kv_capacity = 1


@pytest.mark.parametrize("preset", preset_names())
@pytest.mark.filterwarnings("ignore::qba_gym.engine.metrics.OutsideFitWarning")
@pytest.mark.filterwarnings("ignore:this server's KV cache was not recorded")
def test_every_preset_runs_and_survives_a_file(preset, tmp_path, request):
    if resolve(preset).workload.trace:
        request.getfixturevalue("downloaded")
    requests = 300 if resolve(preset).workload.sessions else 50  # an episode takes whole sessions
    scenario = resolve(preset, workload={"requests": requests, "warmup": 0}, objective={"slo": {"ttft": 1}})
    scenario.save(tmp_path / "saved.toml")
    assert resolve(tmp_path / "saved.toml") == scenario
    assert requests_of(scenario=scenario)["finish"].notna().all()
    with pytest.raises(ValueError, match="already exists"):
        Scenario().save(tmp_path / "saved.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_scenario_file_finds_its_trace_beside_itself(tmp_path, encoding):
    (tmp_path / "log.csv").write_text("arrival,prompt_tokens,response_tokens\n0,5000,9\n")
    text = 'scenario = "paper"\r\n[workload]\r\ntrace = "log.csv"\r\nmax_tokens = "none"\r\n'
    (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
    assert requests_of(scenario=tmp_path / "mine.toml")["prompt_tokens"].tolist() == [5000]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[engine]\nbudget = 1", "engine setting 'budget'"),
        ("[engine", "not TOML"),
        ("format_version = 99", "upgrade"),
        ("", "is empty"),
        ('scenario = "mine.toml"', "unknown preset"),
    ],
)
def test_a_bad_scenario_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ValueError, match=f"mine.toml.*{message}"):
        resolve(tmp_path / "mine.toml")


def test_bursts_have_the_chosen_variability_and_the_same_rate_and_lengths():
    plain, bursty = (
        requests_of(scenario=name, workload={"requests": 100_000}) for name in ("paper", "bursty")
    )
    gaps = np.diff(bursty["arrival"])
    assert (1 / gaps.mean(), gaps.var() / gaps.mean() ** 2) == pytest.approx((32, 2.9), rel=0.04)
    assert bursty["response_tokens"].equals(plain["response_tokens"])


def test_drift_swings_the_rate_and_keeps_its_mean():
    arrival = requests_of(scenario="drifting", workload={"requests": 100_000, "drift_period": 600})[
        "arrival"
    ].to_numpy()
    rates = 2000 / np.diff(arrival[::2000])
    assert (rates.min(), rates.max()) == pytest.approx((32 / 1.3, 32 / 0.7), rel=0.07)
    assert len(arrival) / arrival[-1] == pytest.approx(32, rel=0.03)


def test_ranges_are_drawn_for_each_episode():
    episodes = [requests_of(seed, scenario="randomized", workload={"arrival_cv2": 1}) for seed in range(100)]
    rates = [len(table) / table["arrival"].iloc[-1] for table in episodes]
    errors = [table["predicted_long"][~table["true_long"]].mean() for table in episodes]
    assert 25 < min(rates) < 28 < 38 < max(rates) < 41.5
    assert 0 <= min(errors) < 0.1 < 0.3 < max(errors) < 0.42


def test_without_max_tokens_generated_lengths_stop_only_at_what_fits():
    requests = requests_of(scenario="paper", workload={"max_tokens": None, "requests": 20_000})
    assert requests["prompt_tokens"].max() == 5726
    assert requests["response_tokens"].max() > 4096


def test_numeric_predictions_decide_the_label():
    noisy = requests_of(predictor={"log_error": 0.5}, workload={"long_tokens": 900})
    assert np.log(noisy["predicted_tokens"] / noisy["response_tokens"]).std() == pytest.approx(0.5, rel=0.05)
    assert noisy["true_long"].equals(noisy["response_tokens"] > 900)
    assert noisy["predicted_long"].equals(noisy["predicted_tokens"] > 900)
    own = requests_of(predictor={"function": lambda prompt: 9 * prompt}, workload={"long_tokens": 900})
    assert own["predicted_long"].equals(own["prompt_tokens"] > 100)
    column = requests_of(
        workload={"trace": own.drop(columns=["true_long", "predicted_long"]), "long_tokens": 450},
        predictor={"long_by": "response"},
    )
    assert column["predicted_long"].equals(own["prompt_tokens"] > 50)


@pytest.mark.parametrize(
    ("predictor", "message"),
    [
        ({"function": lambda prompt: 5}, "one length per prompt"),
        ({"function": lambda prompt: prompt * np.nan}, "NaN"),
        ({"function": len, "log_error": 1}, "keep one"),
        ({}, "needs predicted lengths"),
    ],
)
def test_a_bad_predictor_is_named(predictor, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.simulate(ShortestPredicted(), predictor=predictor)


def test_slo_limits_layer():
    base = resolve(objective={"slo": {"ttft": 2, "latency": 9}})
    slo = resolve(base, objective={"slo": {"tpot": 1, "latency": None}}).objective.slo
    assert dict(slo) == {"ttft": 2, "tpot": 1, "latency": None, "wait": None}
