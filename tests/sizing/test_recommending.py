"""`recommend`, and what `capacity` says beside a rate."""

import json
import math
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scenarios import PICKER

import qba_gym
from qba_gym.agents.store import SHIPPED
from qba_gym.baselines import FCFS, HRRN, QBA, Deadline, Priority, ShortestPrompt, names
from qba_gym.envs.agent import note_training
from qba_gym.scenario import resolve
from qba_gym.scenario.sections import labelling_of
from qba_gym.scenario.timing import COEFFICIENTS
from qba_gym.sizing.capacity import searches
from qba_gym.sizing.commands import commands_for
from qba_gym.sizing.fleets import at_own_pace
from qba_gym.sizing.load_curve import LoadCurve, saturations_of
from qba_gym.sizing.recommending import parts_of
from qba_gym.sizing.setups import Setup, labels_to_try, policies_to_try
from qba_gym.traffic.holdout import for_tuning, remembering, seen_in
from qba_gym.traffic.source import Source
from qba_gym.vllm.plan import plan_from

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ENGINE = {"server": "vllm", "kv_capacity": 100_000, "base_time": 0.02, "time_per_token": 1e-4}
SLO = {"slo": {"ttft": 2, "tpot": 0.1}}


def traffic(count=2400, burst=20, prompts=(200, 8000)):
    """Bursts of prompts, of which one in seven is long."""
    rng = np.random.default_rng(0)
    gaps = rng.exponential(1, count) * np.where(np.arange(count) % burst, 0.05, burst)
    prompt = np.where(rng.random(count) < 1 / 7, *prompts[::-1])
    return pd.DataFrame(
        {"arrival": gaps.cumsum(), "prompt_tokens": prompt, "response_tokens": rng.integers(2, 30, count)}
    )


def keywords(trace=None, objective=SLO, **workload):
    trace = traffic() if trace is None else trace
    return {
        "engine": ENGINE,
        "objective": objective,
        "workload": {"trace": trace, "max_tokens": None, **workload},
    }


def options_in(flags):
    words = shlex.split(flags)
    return json.loads(words[words.index("--additional-config") + 1])


@pytest.fixture(scope="module")
def advice():
    return qba_gym.recommend(**keywords())


def test_the_recommended_rate_holds_under_its_flags_on_the_later_traffic(advice):
    best, (policy, options) = advice.best, plan_from(options_in(advice.flags))
    assert 0.5 < best.capacity.gain_low < best.capacity.gain < best.capacity.gain_high
    assert best.capacity.gain == pytest.approx(best.capacity.rate / advice.current.capacity.rate - 1)
    assert f"--max-num-batched-tokens {best.token_budget} --scheduler-cls qba_gym.vllm.Scheduler" in str(
        advice
    )

    settings = keywords(split=(0.4, 1), requests=180, rate=best.capacity.rate)
    settings["engine"] = ENGINE | {"token_budget": best.token_budget, "max_wait": options.max_wait}
    runs = [qba_gym.simulate(policy, seed, predictor=options.predictor, **settings) for seed in range(42, 50)]
    assert (
        0.9
        <= np.mean([run.metrics["slo_attainment"] for run in runs])
        == pytest.approx(best.capacity.attainment)
    )
    ttft = np.concatenate([run.requests["first_token"] - run.requests["arrival"] for run in runs])
    assert (best.capacity.p99_ttft, best.capacity.max_ttft) == pytest.approx(np.quantile(ttft, [0.99, 1]))
    assert best.capacity.missed_prompt == 40


@pytest.mark.parametrize("workload", [{}, {"parts": (0.2, 0.3, 0.5)}, {"split": (0.5, 1)}, {"requests": 300}])
def test_the_search_and_the_report_share_no_request(workload):
    trace = traffic().assign(prompt_tokens=np.arange(1, 2401))
    searched, reported = (
        {prompt for seed in seeds for prompt in Source(scenario).draw(seed).prompt_tokens}
        for scenario, seeds in parts_of(resolve(**keywords(trace, **workload)))
    )
    assert 2400 * workload.get("split", [0])[0] < min(searched) < max(searched) < min(reported)


@pytest.mark.parametrize("kind", ["rule", "agent"])
def test_nothing_is_reported_on_what_a_policy_learned_from(kind, tmp_path, monkeypatch):
    settings = keywords(traffic(800).assign(prompt_tokens=np.arange(1, 801)))
    settings["engine"] = ENGINE | {"token_budget": 2048, "long_prefill_tokens": 0}
    seen = seen_in(for_tuning(Source(resolve(**settings))))  # the first half
    given = policy = remembering(HRRN(), seen)
    if kind == "agent":
        given = shutil.copytree(SHIPPED / "ppo-k", tmp_path / "agent")
        stored = json.loads((given / "agent.json").read_text()) | {"seen": [each._asdict() for each in seen]}
        (given / "agent.json").write_text(json.dumps(stored))
        policy = qba_gym.agents.load(given)

    judged, tails = set(), LoadCurve.tails

    def spy(curve, rate):
        judged.update(*(Source(curve.scenario).draw(seed).prompt_tokens for seed in curve.seeds))
        return tails(curve, rate)

    monkeypatch.setattr(LoadCurve, "tails", spy)
    advice = qba_gym.recommend(given, progress=False, **settings)
    assert min(judged) == 561, "the last 60% of the second half"
    assert f"of its {400 if kind == 'rule' else 800} requests" in " ".join(str(advice).split())
    [search] = searches([policy], 0.9, None, {"scenario": "paper-hard", **settings})
    assert search.curve.scenario.workload.split == (0.5, 1)


def test_a_rate_that_cannot_last_is_never_recommended():
    """In an episode this short, every rate attains so loose a limit."""
    settings = keywords(objective={"slo": {"ttft": 1000}}, requests=200)
    assert qba_gym.capacity(FCFS(), **settings).rate == math.inf
    for option in qba_gym.recommend("hrrn", **settings).options:
        assert option.capacity.rate < option.capacity.saturation
        assert option.capacity.binding == "throughput"


@pytest.mark.release
def test_without_a_clear_gain_it_says_keep_fcfs():
    advice = qba_gym.recommend(**keywords(traffic(prompts=(1000, 1000)), {"slo": {"latency": 4}}))
    assert (advice.best.policy, "--scheduler-cls" in advice.flags) == ("fcfs", False)
    assert str(advice).startswith("Keep FCFS")


def test_an_slo_out_of_reach_gives_the_best_attainment_and_the_limit():
    settings = keywords(traffic(burst=1), {"slo": {"ttft": 0.5, "tpot": 1}}, requests=400)
    short = (settings["workload"]["trace"]["prompt_tokens"] == 200).mean()
    found = qba_gym.capacity(FCFS(), **settings)
    assert (found.rate, found.binding, found.attainment) == (None, "ttft", pytest.approx(short, abs=0.005))
    assert f"The best within reach is {found.attainment:.1%}" in str(found)
    advice = qba_gym.recommend("hrrn", **settings)
    assert advice.best is advice.current
    assert "nothing that was tried will do" in str(advice)
    assert "vllm serve" not in str(advice)


@pytest.mark.parametrize(
    ("gap", "verdict"), [(1, "1.01 a second, so it is"), (1e-3, "1,006 a second, so one")]
)
def test_the_advice_compares_its_rate_with_the_traces_busiest_stretch(gap, verdict):
    gaps = np.where(np.arange(2400) // 400 == 1, gap, 10)  # in the part that is only searched
    trace = traffic(prompts=(200, 200)).assign(arrival=gaps.cumsum())
    words = " ".join(str(qba_gym.recommend("fcfs", **keywords(trace))).split())
    assert f"over 180 requests in a row. The trace's busiest such stretch has {verdict}" in words


@pytest.mark.release
def test_the_advice_claims_no_peak_for_traffic_without_real_times():
    lengths = keywords(traffic(prompts=(200, 200)).drop(columns="arrival"))
    assert str(qba_gym.recommend("fcfs", **lengths)).endswith("180 requests in a row.")
    generated = qba_gym.recommend("fcfs", engine=ENGINE, objective=SLO, workload={"requests": 2000})
    assert "generated requests" in str(generated)


@pytest.mark.release
def test_lengths_are_learned_unless_a_predictor_is_given(advice):
    assert options_in(advice.flags)["qba_gym"]["fallback"] == "learned"
    assert not advice.needs_hints
    assert "Clients need send no predictions" in str(advice)
    noisy = qba_gym.recommend("qba:k=3", predictor={"log_error": 0.5}, **keywords())
    assert noisy.needs_hints
    assert options_in(noisy.options[-1].flags)["qba_gym"]["fallback"] == "none"
    by_response = {"log_error": 0.5, "long_by": "response"}
    told = qba_gym.recommend("shortest-predicted", predictor=by_response, **keywords(traffic(600)))
    assert options_in(told.options[-1].flags)["qba_gym"]["long_tokens"] == 25


@pytest.mark.parametrize(
    ("name", "settings", "long_by", "long_share", "fallback"),
    [
        ("qba", {}, "size", 0.6, "learned"),
        ("qba:long_share=0.25", {}, "size", 0.25, "learned"),
        ("qba", {"predictor": {"enabled": False}}, "size", 0.6, "none"),
        ("qba", {"predictor": {"log_error": 0.5}}, "size", 0.6, "none"),
        ("qba", {"predictor": {"long_by": "response"}}, "response", math.nan, "none"),
        ("qba", keywords(traffic(600).assign(predicted_long=True)), "response", math.nan, "none"),
        ("ppo-k", {}, "size", 0.6, "learned"),
        (
            "ppo-k-size",
            {"predictor": {"log_error": 0.5, "long_by": "response"}},
            "response",
            math.nan,
            "none",
        ),
    ],
)
def test_the_flags_give_the_plug_in_the_simulated_classes(name, settings, long_by, long_share, fallback):
    scenario = parts_of(resolve(**keywords(traffic(600)) | settings))[1].scenario
    setup = Setup(*next(policies_to_try(name)), 2048, 0)
    served = plan_from(options_in(setup.flags(scenario))).options
    expected = pytest.approx((long_share, long_by == "size", fallback == "learned"), nan_ok=True)
    assert tuple(labelling_of(served.predictor)) == expected
    assert tuple(labelling_of(setup.scenario(scenario).predictor)) == expected
    assert served.fallback == fallback


def test_the_flags_keep_the_classes_that_an_agent_brings_to_generated_traffic():
    agent = note_training(qba_gym.agents.load("ppo-k"), resolve(predictor={"long_by": "size"}), False, None)
    flags = Setup("ppo-k", agent, 2048, 0).flags(parts_of(resolve(engine=ENGINE))[1].scenario)
    served = plan_from(options_in(flags)).options
    assert (served.long_by, served.long_share, served.fallback) == ("size", 0.6, "none")


@pytest.mark.parametrize(
    ("predictor", "kinds"),
    [
        ({}, {"size"}),
        ({"log_error": 0.5}, {"size", "response"}),
        ({"log_error": 0.5, "long_by": "size"}, {"size"}),
    ],
)
def test_a_users_own_predictions_are_tried_by_response_too(predictor, kinds):
    source = Source(parts_of(resolve(predictor=predictor, **keywords()))[0].scenario)
    assert {dict(labels)["long_by"] for labels in labels_to_try(source)} == kinds


@pytest.mark.parametrize("workload", [{}, {"trace": traffic()}], ids=["generated", "trace"])
def test_with_no_timing_it_advises_on_the_measured_server_and_says_so(workload):
    with pytest.warns(UserWarning, match="this advice is for vllm-rtxpro6000x2-qwen3-32b"):
        parts = parts_of(resolve(workload=workload))
    measured = resolve("vllm-rtxpro6000x2-qwen3-32b").engine
    for key in ("server", "kv_capacity", *COEFFICIENTS):
        assert {getattr(part.scenario.engine, key) for part in parts} == {getattr(measured, key)}
    with pytest.warns(UserWarning, match="its timing is run on vLLM's"):
        parts_of(resolve("paper", workload=workload))


@pytest.mark.parametrize("rule", [QBA(k=1_000_000), HRRN(exponent=1.23456789), HRRN(exponent=2.0)])
def test_a_rules_text_reads_back_as_that_rule(rule):
    assert names.parse_baseline(names.text_of(rule)) == rule


@pytest.mark.release
def test_a_folders_name_stays_text_in_the_flags(tmp_path):
    folder = shutil.copytree(PICKER, tmp_path / "it's $(mine)")
    option = qba_gym.recommend(folder, **keywords(traffic(600))).options[-1]
    assert options_in(option.flags)["qba_gym"]["policy"] == str(folder)


def test_it_warns_where_the_calibration_does_not_reach():
    with pytest.warns(UserWarning, match="well outside the engine's calibration"):
        advice = qba_gym.recommend(
            "hrrn", scenario="vllm-rtx4090-llama31-8b", **keywords(traffic(600)) | {"engine": {}}
        )
    assert advice.best.capacity.interval_covers == ("traffic", "calibration")


@pytest.mark.parametrize(
    ("policies", "settings", "message"),
    [
        (None, {"objective": {}}, "needs an SLO"),
        (None, keywords(traffic(200)), "takes 334 requests, and the trace has 200; give a longer log"),
        (None, keywords(requests=2000), "lower workload.requests"),
        ("oracle-sjf", {}, "is an oracle"),
        ("shortest-predicted", {"predictor": {"enabled": False}}, "needs predicted lengths"),
        (Priority(len), {}, "module:function"),
    ],
)
def test_bad_input_is_refused(policies, settings, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.recommend(policies, **keywords() | settings)


@pytest.mark.parametrize(
    ("limits", "timeout", "binding"),
    [
        ({"ttft": 2, "tpot": 9}, None, "ttft"),
        ({"ttft": 99, "tpot": 0.1}, None, "tpot"),
        ({"ttft": 99, "wait": 1}, None, "wait"),
        ({"ttft": 99}, 4, "timeout"),
    ],
)
def test_capacity_names_the_limit_that_binds(limits, timeout, binding):
    found = qba_gym.capacity(FCFS(), **keywords(objective={"slo": limits}, requests=400, timeout=timeout))
    assert found.binding == binding
    assert found.timed_out == pytest.approx(0.09 * bool(timeout), abs=0.01)


@pytest.mark.release
def test_a_paired_gain_has_the_interval_that_leaving_out_each_workload_gives():
    settings = {"engine": ENGINE, "objective": {"slo": {"ttft": 0.5}}, "workload": {"requests": 300}}
    seeds = list(range(42, 54))
    found = qba_gym.capacity(ShortestPrompt(), 0.9, seeds, against=FCFS(), **settings)
    pairs = (searches([ShortestPrompt(), FCFS()], 0.9, {*seeds} - {seed}, settings) for seed in seeds)
    jackknife = 2.2 * np.std([math.log(one.rate / other.rate) for one, other in pairs]) * math.sqrt(11)
    assert math.log((1 + found.gain_high) / (1 + found.gain)) == pytest.approx(jackknife, rel=0.35)
    same = qba_gym.capacity(HRRN(exponent=0), 0.9, seeds, against=FCFS(), **settings)
    assert (same.gain_low, same.gain, same.gain_high) == (0, 0, 0)


def test_urgency_lets_a_longer_prompt_go_first_only_when_it_is_about_to_be_late():
    rows = pd.DataFrame(
        {"arrival": [0, 0.01, 0.5], "prompt_tokens": [1, 15, 10], "response_tokens": [40, 2, 2]}
    )
    settings = {"engine": ENGINE | {"max_running": 1}, "workload": {"trace": rows}}
    for urgency, limit, is_first in ((1, 1, False), (2, 1, True), (1.4, 1, False), (2, 2, False)):
        run = qba_gym.simulate(Deadline(urgency=urgency), objective={"slo": {"ttft": limit}}, **settings)
        assert run.requests["start"].is_monotonic_increasing == is_first


def test_the_commands_fit_80_columns(cli, tmp_path):
    traffic().to_csv(tmp_path / "traffic.csv", index=False)
    resolve(engine=ENGINE, workload={"max_tokens": None, "timeout": 30}).save(tmp_path / "server.toml")
    common = ["--scenario", "server.toml", "--trace", "traffic.csv", "--requests", 300]
    printed = {
        command: cli(command, *arguments, *common, "--objective", "slo.ttft=2,slo.tpot=0.1").stdout
        for command, arguments in {
            "recommend": ["deadline"],
            "capacity": ["fcfs", "deadline:share=0.9,urgency=2"],
            "evaluate": ["fcfs", "least-work:exponent=1", "--rate", 3],
        }.items()
    }
    lines = [line for text in printed.values() for line in text.splitlines()]
    assert [line for line in lines if len(line) > 80 and not line.startswith("vllm")] == []
    assert all(word in printed["evaluate"] for word in ("mean TTFT", "per token", "meet SLO", "emptions"))
    assert "full" not in printed["evaluate"]
    assert all(
        "binding" in printed[command] and "% [" in printed[command] for command in ("capacity", "recommend")
    )

    data = json.loads(cli("recommend", "deadline", *common, "--slo", "ttft=2,tpot=0.1", "--json").stdout)
    assert data["flags"] in printed["recommend"]
    assert [option["is_best"] for option in data["options"]][-1]


def test_a_relative_interval_stops_at_minus_100_percent():
    table = pd.DataFrame({"policy": ["a", "a", "b", "b"], "seed": [1, 2] * 2, "cost": [1.0, 100, 0.5, 0.5]})
    row = qba_gym.compare(table, "a").iloc[-1]
    assert (row["change_low"], row["change"]) == (-1, pytest.approx(0.5 / 50.5 - 1))
    assert row["difference_low"] < -50.5


def test_a_class_is_no_priority_function():
    with pytest.raises(ValueError, match="is a class"):
        plan_from({"qba_gym": {"policy": "qba_gym.baselines:HRRN"}})


@pytest.mark.release
def test_the_4090_is_promised_only_what_its_card_can_do(shared):
    """Its measured step times give 1.63 requests a second."""
    settings = {"trace": shared / "traces/azure2023_code.csv"}, {"slo": {"ttft": 5, "tpot": 0.1}}
    advice = qba_gym.recommend(
        "deadline:urgency=2", scenario="vllm-rtx4090-llama31-8b", workload=settings[0], objective=settings[1]
    )
    found = advice.best.capacity
    assert found.rate == pytest.approx(1.63, rel=0.25)
    assert found.low < 1.63 < found.high
    assert "--max-num-seqs 256" in advice.flags
    assert advice.benchmark in str(advice)
    words = " ".join(str(advice).split())
    assert words.index("FCFS at its best token budget") < words.index("the current settings")


def test_an_unmeasured_budget_is_not_advised_if_it_loses_under_one_good_fit():
    fixed = {"timing": "roofline", "time_per_token": 1e-4, "time_per_kv_token": 0, "time_per_pair": 0}
    settings = keywords(traffic(1200), {"slo": {"ttft": 4, "tpot": 0.1}})

    def advice_if(*base_times):
        fit = {"token_budget": 8192, "rivals": [fixed | {"base_time": time} for time in base_times]}
        server = resolve(engine=ENGINE | fixed | {"token_budget": 8192, "fit": fit})
        return qba_gym.recommend("fcfs", scenario=server, **settings | {"engine": {}})

    assert advice_if(0.015, 0.025).best.token_budget < 8192
    unsure = advice_if(0.015, 0.085)
    assert unsure.best is unsure.current
    assert f"budget{unsure.to_measure.token_budget}.json" in unsure.benchmark


def test_qba_is_tried_by_size_at_several_shares_and_needs_no_hints():
    by_size = qba_gym.recommend("qba:k=20", **keywords(traffic(1200)))
    options = options_in(by_size.options[-1].flags)["qba_gym"]
    assert (options["long_by"], options["fallback"], by_size.needs_hints) == ("size", "learned", False)
    assert by_size.options[-1].over_fcfs.gain > 0.1
    learned = qba_gym.recommend(
        "qba:k=20", predictor={"learned": True, "long_share": 0.2}, **keywords(traffic(600))
    )
    options = options_in(learned.options[-1].flags)["qba_gym"]
    assert (options["long_share"], options["fallback"], learned.needs_hints) == (0.2, "learned", False)


def conversations(count=1500):
    """Sixty long documents, each asked about again and again, at a pace that one server cannot keep."""
    rng = np.random.default_rng(0)
    trace = pd.DataFrame(
        {"arrival": rng.exponential(0.07, count).cumsum(), "prompt_tokens": 8100, "response_tokens": 9}
    )
    return trace.assign(hash_ids=[[each, 100 + at] for at, each in enumerate(rng.integers(60, size=count))])


def test_it_finds_the_fewest_replicas_as_things_are_and_behind_the_best_router():
    scenario = keywords(conversations(), hash_tokens=8000) | {
        "engine": ENGINE | {"token_budget": 2048, "long_prefill_tokens": 0}
    }
    advice = qba_gym.recommend([], progress=False, **scenario)

    def attains(router, replicas):
        run = qba_gym.simulate(names.parse_baseline(router), **scenario, fleet={"replicas": replicas})
        return run.metrics["slo_attainment"] >= 0.9

    assert attains("round-robin", advice.current_replicas)
    assert not attains("round-robin", advice.current_replicas - 1)
    assert attains(advice.router, advice.replicas)
    fewer = Source(resolve(**scenario, fleet={"replicas": advice.replicas - 1}))
    assert 0.95 * saturations_of(names.parse_baseline(advice.router), fewer, [42]) < 1 / 0.072  # the pace
    assert not attains(advice.router, advice.replicas - 2)
    assert advice.replicas < 0.7 * advice.current_replicas
    assert advice.commands[0].startswith(f"vllm serve MODEL {advice.flags}")
    assert advice.commands[1].endswith(f"http://HOST{advice.replicas}:8000")
    assert advice.commands[1] in str(advice)
    assert f"needs {advice.current_replicas} replicas as things are" in " ".join(str(advice).split())


@pytest.mark.release
def test_the_count_of_replicas_says_that_it_leaves_an_agent_out():
    advice = qba_gym.recommend(PICKER, progress=False, **keywords())
    words = " ".join(str(advice).split())
    assert advice.best.policy == PICKER
    assert "so this leaves out" in words
    assert "the advice for one server" not in words
    assert "was not sure" not in words


def test_without_a_traces_times_there_is_no_count_of_replicas():
    untimed = keywords(traffic(1200).drop(columns="arrival")) | {"engine": ENGINE | {"token_budget": 2048}}
    advice = qba_gym.recommend([], progress=False, **untimed)
    assert (advice.replicas, advice.current_replicas, advice.router, advice.commands) == (
        None,
        None,
        None,
        (),
    )


def test_a_very_long_trace_is_sized_by_its_busiest_stretch(monkeypatch):
    monkeypatch.setattr("qba_gym.sizing.fleets._LONGEST_SIZED", 300)
    gaps = np.where((np.arange(2400) > 1000) & (np.arange(2400) <= 1300), 0.1, 1)
    given = resolve(**keywords(traffic().assign(arrival=gaps.cumsum())))
    assert Source(at_own_pace(given, (0, 1))).draw(42).arrival[-1] == pytest.approx(29.9)


@pytest.mark.parametrize(
    ("router", "words"),
    [
        ("vllm-balancer", "vllm serve MODEL -x --data-parallel-size 2 --api-server-count 1"),
        ("cache-aware:balance_abs_threshold=4", "--balance-abs-threshold 4 --balance-rel-threshold 1.5"),
        ("lmetric", "--kv-event-source=http://HOST2:8000=tcp://HOST2:5557"),
        ("kv-cost", "python -m dynamo.frontend --discovery-backend file --router-mode kv"),
    ],
)
def test_each_router_has_its_real_command(router, words):
    commands = commands_for(names.parse_baseline(router), 2, "-x", resolve(engine=ENGINE).engine)
    assert words in commands[-1]
    assert ("enable_kv_cache_events" in commands[0]) == (router in ("lmetric", "kv-cost"))


def test_a_path_is_a_folder_and_a_name_that_hides_one_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ppo-k", "deadline"):
        shutil.copytree(SHIPPED / "ppo-k-gamma", name)
        [(text, agent)] = policies_to_try(Path(name))
        assert (text, agent.env_kwargs["controls"]) == (str(tmp_path / name), ["k", "gamma"])
        with pytest.warns(UserWarning, match=f"{name} means the built-in one; write ./{name}"):
            next(policies_to_try(name))
