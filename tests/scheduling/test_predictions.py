"""The learned predictor, classes by rank, and how good predictions are said to be."""

import json
import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from scenarios import play
from scipy.stats import kendalltau

import qba_gym
from qba_gym.baselines import FCFS, PSF, QBA, ShortestPredicted
from qba_gym.scenario.sections import labelling_of
from qba_gym.scheduling.online import OnlineQueue
from qba_gym.scheduling.rules import Setting
from qba_gym.scheduling.state import RECENT_WAITS, Aging, Terms
from qba_gym.vllm.plan import plan_from
from qba_gym.vllm.predictions import Predictions, turns_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(calibration|extrapolated|clipped|repeat the same)")

LEARNED, BY_SIZE = {"learned": True}, {"enabled": False, "long_by": "size"}
BUSY = {"requests": 400, "rate": 45}


def served(prompts, responses, caps=None, turn_ends=(2,), hints=None, **options):
    """The plug-in's predictions, if each request finishes 20 arrivals later."""
    plan = plan_from({"qba_gym": {"policy": "qba", "long_by": "response", **options}})
    queue = OnlineQueue(Setting(0), Aging(RECENT_WAITS, 10), Terms(long_share=0.15, learns_lengths=True))
    predictions, made, handles = Predictions(plan, queue), [], []
    caps = caps or [None] * len(prompts)
    for index, ids in enumerate(prompts):
        made.append(new := predictions.predict(len(ids), hints, caps[index], ids, turn_ends))
        handles.append(queue.arrive(index, len(ids), new.is_long, new.tokens, 0, new.cues))
        queue.start(handles[-1])
        if (done := index - 20) >= 0:
            cap = caps[done] or np.inf
            queue.finish(handles[done], int(min(responses[done], cap)), bool(responses[done] >= cap))
    return np.array([each.tokens for each in made])


@pytest.fixture
def mixed(shared):
    table = pd.read_parquet(shared / "prompts/mixed.parquet")
    return [ids.tolist() for ids in table["token_ids"]], table["response_tokens"].to_numpy(), table["app"]


@pytest.mark.parametrize("turn_ends", [(2,), ()], ids=["chat", "no token ends a turn"])
def test_it_ranks_real_prompts_by_their_token_ids(mixed, turn_ends):
    prompts, responses, _ = mixed
    assert (
        kendalltau(served(prompts, responses, turn_ends=turn_ends)[1000:], responses[1000:]).statistic > 0.8
    )


def test_capped_responses_do_not_shorten_the_others_and_their_cap_bounds_them(mixed):
    prompts, responses, _ = mixed
    predicted = served(prompts, responses, [None, 128] * (len(prompts) // 2))
    assert abs(np.log(predicted / responses)[1000::2].mean()) < 0.05
    assert predicted[1::2].max() == 128


def after_bounds(lengths_by_prompt, prompt, bound, count, is_aborted=False):
    """The predictions for those prompts, before and after so many responses were cut short."""
    queue = OnlineQueue(Setting(0), Aging(RECENT_WAITS, 10), Terms(learns_lengths=True))

    def started(prompt):
        queue.start(handle := queue.arrive(0, prompt, False))
        return handle

    for each, length in lengths_by_prompt:
        queue.finish(started(each), length)
    before = [queue.predict(each, 0) for each, _ in lengths_by_prompt[:2]]
    for _ in range(count):
        queue.abort(started(prompt), bound) if is_aborted else queue.finish(started(prompt), bound, True)
    return before, [queue.predict(each, 0) for each, _ in lengths_by_prompt[:2]]


@pytest.mark.parametrize("is_aborted", [False, True])
@pytest.mark.parametrize("bound", [1, 2, 8, 10])
@pytest.mark.parametrize("prompts", [(50, 50, 50), (50, 900, 50), (50, 900, 7)])
def test_bounds_that_every_response_has_reached_move_nothing(prompts, bound, is_aborted):
    lengths = [(prompts[0], 10), (prompts[1], 40)] * 100
    before, after = after_bounds(lengths, prompts[2], bound, 100_000 if bound == 1 else 1000, is_aborted)
    assert before == after


@pytest.mark.parametrize("bound", [1, 2, 16, 64])
def test_bounds_far_below_the_prediction_move_nothing_though_a_response_was_shorter(bound):
    lengths = np.random.default_rng(0).lognormal(np.log(300), 0.5, 500).astype(int)
    before, after = after_bounds([(50, 1), *((50, each) for each in lengths)], 50, bound, 1000)
    assert before == after


def test_a_bound_that_says_something_raises_the_prediction_only_so_far():
    lengths = [(50, 10), (50, 40)] * 100
    few, many = (after_bounds(lengths, 50, 30, count)[1] for count in (5000, 20_000))
    assert 40 < few[0] == many[0] < 150


def test_it_follows_an_application_whose_lengths_change(mixed):
    prompts, responses, apps = mixed
    responses = np.where((apps == "math") & (apps.index >= 4000), 8 * responses, responses)
    errors = pd.Series(abs(np.log(served(prompts, responses) / responses)))[apps == "math"]
    assert errors.loc[4000:4020].mean() > 1.5
    assert errors.loc[4800:5000].mean() < errors.loc[3000:4000].mean() + 0.15


def test_a_flood_of_prompts_that_are_all_different_does_not_wipe_out_an_application():
    random = np.random.default_rng(0)
    prompts = [
        [7] * 60 if index % 50 == 0 else random.integers(3, 10**5, 60).tolist() for index in range(8000)
    ]
    predicted = served(prompts, [2000 if ids == [7] * 60 else 20 for ids in prompts])
    assert predicted[4000::50] == pytest.approx(2000, rel=0.2)


def test_a_hint_wins_over_it():
    assert set(served([[5] * 9] * 50, [10] * 50, hints={"predicted_tokens": 700})) == {700}


def test_the_cues_are_the_first_turn_and_the_sizes_of_the_last_two():
    system, opens_answer = [9] * 20 + [2], [1, 1]
    one, other = (
        turns_of(system + [token] * 30 + [2] + [4] * 70 + [2] + [5] * 10 + [2] + opens_answer, [2])
        for token in (3, 6)
    )
    assert one == other
    assert one[2:] == (11, 71)
    assert turns_of(system + [5] * 10 + [2] + opens_answer, [2]) == (*one[:3], 0)
    assert turns_of([*system[:15], 8, 2, 5, 2], [2])[0] != one[0]


def test_it_ranks_azures_conversations_in_a_simulation(shared):
    workload = {"trace": shared / "traces/azure2023_conv.csv", "requests": 4000, "warmup": 1000, "load": 0.9}
    run = qba_gym.simulate(
        FCFS(),
        scenario="vllm-rtx4090-llama31-8b",
        workload=workload,
        predictor=LEARNED | {"long_by": "response"},
    )
    later, quality = run.requests[1000:], run.prediction_quality
    assert (
        quality["kendall_tau"]
        == kendalltau(later["predicted_tokens"], later["response_tokens"]).statistic
        > 0.5
    )
    assert quality["long_to_short"] == 1 - later.query("true_long")["predicted_long"].mean()
    assert later["predicted_long"].mean() == pytest.approx(0.15, abs=0.03)


@pytest.mark.parametrize("engine", [{}, {"server": "vllm", "kv_capacity": 9000, "max_running": 16}])
def test_an_unfinished_requests_length_changes_no_prediction(engine):
    trace = qba_gym.simulate(FCFS(), workload=BUSY).requests[["arrival", "prompt_tokens", "response_tokens"]]

    def requests(trace):
        settings = {"workload": {"trace": trace}, "predictor": LEARNED | {"long_by": "size"}}
        return qba_gym.simulate(QBA(), scenario="paper", engine=engine, **settings).requests

    before = requests(trace)
    now = before["arrival"][200]
    unfinished = before["finish"] > now + 0.1
    after = requests(trace.assign(response_tokens=trace["response_tokens"] + 400 * unfinished))
    columns = ["predicted_tokens", "predicted_long"]
    assert unfinished[:200].sum() > 10
    pd.testing.assert_frame_equal(before[columns][:200], after[columns][:200])
    assert (before["predicted_tokens"][300:] < after["predicted_tokens"][300:]).mean() > 0.9


def test_responses_that_clients_gave_up_on_count_as_lower_bounds():
    responses = np.random.default_rng(0).lognormal(5, 0.55, 1500).astype(int)
    trace = pd.DataFrame(
        {"arrival": 10.0 * np.arange(1500), "prompt_tokens": 50, "response_tokens": responses}
    )
    engine = {"server": "vllm", "base_time": 0.01}
    run = qba_gym.simulate(
        FCFS(), engine=engine, workload={"trace": trace, "timeout": 1.5, "warmup": 500}, predictor=LEARNED
    )
    assert run.metrics["timeouts"] > 400
    assert abs(run.prediction_quality["log_bias"]) < 0.08


@pytest.mark.parametrize(
    ("predictor", "share"),
    [
        (BY_SIZE, 0.6),
        ({"long_by": "size", "log_error": 0.5, "long_share": 0.3}, 0.3),
        ({"log_error": 0.5, "long_share": 0.4}, 0.4),
    ],
)
def test_a_share_of_the_last_thousand_arrivals_is_long(predictor, share):
    requests = qba_gym.simulate(FCFS(), workload={"requests": 2500}, predictor=predictor).requests
    prompt, p = requests["prompt_tokens"], requests.get("predicted_tokens", 128)
    value = (200 * (prompt + p) + p * (prompt + p / 2) if "long_by" in predictor else p).astype("f4")
    recent = value.rolling(1000, min_periods=1)
    assert requests["predicted_long"].equals(recent.rank(method="min") - 1 >= (1 - share) * recent.count())


def test_errors_flip_classes_by_size_and_are_reported():
    flips = {"short_to_long": 0.1, "long_to_short": 0.3}
    run = qba_gym.simulate(FCFS(), predictor={"long_by": "size", "log_error": 0, **flips})
    assert run.prediction_quality == pytest.approx(
        {"kendall_tau": 1, "log_error": 0, "log_bias": 0, **flips}, abs=0.03
    )
    assert qba_gym.simulate(FCFS(), predictor={"log_error": 0.5}).prediction_quality[
        "log_error"
    ] == pytest.approx(0.5, abs=0.02)


def test_an_env_its_pickle_its_forks_and_a_vector_env_all_carry_the_model():
    scenario = {"workload": BUSY, "predictor": LEARNED | {"long_by": "size", "long_share": 0.3}}
    cost = qba_gym.simulate(QBA(), **scenario).metrics["cost"]
    env = gym.make("QBATuneK-v0", **scenario)
    rule = QBA().bind(env)
    for _ in range(2):  # an episode begins with nothing learned
        total, metrics, _ = play(env, lambda observation: rule.predict(observation)[0])
        assert (total, metrics["cost"]) == (0, cost), (
            "a fork that forgot the model would differ from the rule"
        )

    envs = gym.make_vec("QBATuneK-v0", 2, **scenario)
    action = np.repeat(rule.predict(env.reset()[0])[0], 2)
    envs.reset(options={"workload_seed": [43, 42]})
    terminated = [False, False]
    while not terminated[1]:
        envs = pickle.loads(pickle.dumps(envs))
        *_, terminated, _, infos = envs.step(action)
    assert infos["metrics"]["cost"][1] == cost


def test_a_policy_without_classes_says_so_and_is_given_some_by_size():
    with pytest.warns(UserWarning, match="QBA is the same as FCFS.*long_by"):
        blind = qba_gym.simulate(QBA(), workload=BUSY, predictor={"enabled": False})
    with pytest.warns(UserWarning, match="QBATuneK-v0 is the same as FCFS"):
        gym.make("QBATuneK-v0", predictor={"enabled": False})
    assert blind.requests["start"].is_monotonic_increasing
    for policy, predictor in ((QBA(), BY_SIZE), (ShortestPredicted(), LEARNED)):
        assert (
            qba_gym.simulate(policy, workload=BUSY, predictor=predictor).metrics["mean_wait"]
            < blind.metrics["mean_wait"]
        )


@pytest.mark.parametrize(
    ("cap", "warns"), [(lambda _: None, True), (lambda _: 512, True), (lambda index: index + 1, False)]
)
def test_a_server_whose_requests_all_look_alike_says_so_once(cap, warns, caplog):
    plan = plan_from({"qba_gym": {"policy": "qba", "long_by": "response", "fallback": "max_tokens"}})
    predictions = Predictions(plan, OnlineQueue(Setting(0), Aging(RECENT_WAITS, 10), Terms()))
    for index in range(300):
        predictions.predict(10, None, cap(index))
    assert caplog.text.count('remove "fallback"') == warns


def classes_in(options):
    options = plan_from({"qba_gym": options}).options
    return labelling_of(options.predictor)


@pytest.mark.parametrize(
    "policy", ["qba", "psf", "aa", "least-work", "hrrn:long_weight=2", "shortest-predicted"]
)
def test_the_plug_ins_rules_go_by_size_with_learned_lengths(policy):
    assert classes_in({"policy": policy}) == (0.6, True, True)
    assert classes_in({"policy": policy, "long_by": "response"}) == (0.15, False, True)


@pytest.mark.parametrize("policy", ["fcfs", "hrrn", "shortest-prompt", "deadline"])
def test_the_plug_in_learns_no_lengths_for_a_rule_that_reads_none(policy):
    assert not classes_in({"policy": policy, "ttft": 1}).learns_lengths


def test_in_the_plug_in_an_agent_that_was_trained_by_response_stays_so():
    assert classes_in({"policy": str(ROOT / "tests/fixtures/v3/chat-run")}) == (0.15, False, True)


def test_in_the_plug_in_an_agent_that_was_told_the_true_classes_goes_by_size():
    assert classes_in({"policy": str(ROOT / "tests/fixtures/v1/admission-agent")}) == (0.6, True, True)


def test_in_the_plug_in_a_hint_feeds_the_size_or_meets_a_given_cutoff():
    def are_long(options, hints):
        plan = plan_from({"qba_gym": {"policy": "qba", **options}})
        terms = Terms(np.inf, np.inf, 0.0, *labelling_of(plan.options.predictor))
        predictions = Predictions(plan, OnlineQueue(Setting(0), Aging(RECENT_WAITS, 10), terms))
        return [predictions.predict(100, hint, None).is_long for hint in hints]

    lengths = [{"predicted_tokens": tokens} for tokens in (20, 30, 10)]
    assert are_long({}, [*lengths, {"predicted_tokens": 1, "predicted_long": 1}]) == [
        False,
        True,
        False,
        True,
    ]
    assert are_long({"long_tokens": 15}, lengths) == [True, True, False]


def test_the_plug_in_takes_a_rules_own_share(monkeypatch):
    rule = QBA()
    object.__setattr__(rule, "long_share", 0.3)
    monkeypatch.setattr("qba_gym.vllm.plan.policy_named", lambda _: rule)
    assert (
        classes_in({"policy": "qba"}) == classes_in({"policy": "qba", "long_share": 0.3}) == (0.3, True, True)
    )
    with pytest.raises(ValueError, match=r"has its own long_share.*remove one"):
        classes_in({"policy": "qba", "long_share": 0.5})


@pytest.mark.parametrize(
    ("predictor", "message"),
    [
        ({"learned": True, "log_error": 0.5}, "log_error and learned both"),
        ({"learned": True, "enabled": False}, "there is no predictor"),
        ({"long_share": 0.3}, "ranks predicted lengths, and there are none"),
        ({"long_by": "prompt"}, "size"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(predictor, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.simulate(QBA(), predictor=predictor)


def test_tune_searches_the_share_unless_it_is_given():
    settings = {"seeds": range(1000, 1003), "jobs": 1, "progress": False}
    tuned = qba_gym.tune(
        QBA, {"k": [1, 9], "long_share": [0.01, 0.4, 1]}, workload=BUSY, predictor=BY_SIZE, **settings
    )
    assert tuned.best == QBA(k=tuned.settings["k"], long_share=0.4)
    assert tuned.scenario.predictor.long_share == 0.4
    assert qba_gym.evaluate(tuned.best, settings["seeds"], scenario=tuned.scenario)[
        "cost"
    ].mean() == pytest.approx(tuned.score)
    assert len(qba_gym.tune(PSF, workload=BUSY, predictor=BY_SIZE, **settings).table) == 6
    with pytest.raises(ValueError, match="no settings to tune"):
        qba_gym.tune(PSF, predictor=BY_SIZE | {"long_share": 0.5})


def test_the_trace_command_gives_the_quality_of_learned_and_logged_predictions(cli):
    first_ids = np.arange(600) % 3
    responses = np.array([10, 100, 1000])[first_ids] + np.arange(600) % 7
    log = pd.DataFrame(
        {"prompt_tokens": 700, "response_tokens": responses, "predicted_tokens": 2000 - responses}
    )
    log.assign(hash_ids=[[first, 10 + row] for row, first in enumerate(first_ids)]).to_json(
        "log.jsonl", lines=True, orient="records"
    )
    quality = json.loads(cli("trace", "log.jsonl", "--json").stdout)["predictions"]
    assert quality["learned"]["log_error"] < 0.2
    assert quality["logged"]["kendall_tau"] == -1
    assert "Kendall's τ -1.00" in cli("trace", "log.jsonl").stdout
