"""The benchmark's tasks, the parts of a trace, and the table of scores."""

import json
import math
import shutil
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import qba_gym
from qba_gym.baselines import (
    FCFS,
    HRRN,
    PSF,
    QBA,
    Deadline,
    LeastWork,
    OracleSJF,
    Pinning,
    Priority,
    SessionCap,
)
from qba_gym.baselines.names import BARS, EDITIONS
from qba_gym.experiments import scoring, tuning
from qba_gym.experiments.journal import fingerprint_of
from qba_gym.experiments.playing import mean_metrics
from qba_gym.scenario import resolve
from qba_gym.stored.sweeps import as_it_was
from qba_gym.traffic.source import Source

pytestmark = pytest.mark.filterwarnings("ignore:.*seeds repeat the same")

NUMBERED = pd.DataFrame({"arrival": range(103), "prompt_tokens": range(1, 104), "response_tokens": 2})
VLLM = {"server": "vllm", "kv_capacity": 100_000, "max_running": 1}


def rows_read(seeds, **workload):
    source = Source(resolve(workload={"trace": NUMBERED, "requests": 10, **workload}))
    return {int(prompt) - 1 for seed in seeds for prompt in source.draw(seed).prompt_tokens}


def test_the_seeds_range_picks_the_part():
    parts = {"parts": (0.5, 0.2, 0.3)}
    assert rows_read(range(2**31, 2**31 + 100), **parts) == set(range(52))
    assert rows_read(range(1000, 1100), **parts) == set(range(52, 72))
    assert rows_read(range(42, 142), **parts) == set(range(72, 102))
    assert rows_read([0, 41, 142, 5000], **parts) <= set(range(52, 72))
    assert rows_read(range(42, 142), split=(0, 0.5), **parts) == set(range(36, 46))


def test_each_window_of_a_part_is_one_sample():
    workload = {"trace": NUMBERED, "requests": 10, "parts": (0.5, 0.2, 0.3)}
    table = pd.concat(
        qba_gym.evaluate(FCFS(), seeds, workload=workload) for seeds in (range(42, 142), range(1000, 1010))
    )
    assert qba_gym.compare(table)["samples"].max() == 5


def test_asking_for_a_whole_part_brings_no_warning_of_repeats():
    workload = {"trace": NUMBERED, "requests": 10, "parts": (0.5, 0.2, 0.3)}
    with warnings.catch_warnings(action="error"):
        qba_gym.evaluate(FCFS(), workload=workload)
        qba_gym.tune(HRRN, {"exponent": [1, 2]}, jobs=1, workload=workload)
    with pytest.warns(UserWarning, match="10 seeds repeat the same 2 window"):
        qba_gym.evaluate(FCFS(), range(1000, 1010), workload=workload)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"trace": NUMBERED, "parts": (60, 20, 20)}, "add up to 1"),
        ({"trace": NUMBERED, "parts": (0.5, 0.5, 0)}, "parts"),
        ({"trace": NUMBERED, "parts": (0.8, 0.1, 0.1), "requests": 20}, "10 requests in the smallest"),
        ({"parts": (0.6, 0.2, 0.2)}, "only to a trace"),
    ],
)
def test_parts_that_cannot_work_are_refused(workload, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.simulate(FCFS(), workload=workload)


def test_the_tasks_never_change():
    """As the third release identified them."""
    assert {task: fingerprint_of(resolve(task), as_it_was)[:12] for task in EDITIONS["v2"]} == {
        "paper-hard": "e54469c28eca",
        "chat-v2": "012690c11812",
        "code-v2": "2eba624d4f36",
        "long-context-v2": "22058ac7c471",
        "tiers-v2": "54fe3cf3a35f",
        "fleet-v2": "3749cf9ecd52",
    }


@pytest.mark.parametrize(
    ("task", "costs"),
    [
        ("paper-hard", [21.31730102986762, 15.726477053386464, 5.127797525081528, 5.332421716537756]),
        ("chat-v2", [7.825336500307233, 5.8757324442017, 4.776588807044621, 4.586265456434185]),
        ("code-v2", [0.5666666666666667, 0.3277777777777778, 0.20555555555555555, 0.075]),
        ("long-context-v2", [6.89470547281319, 4.701597646041913, 2.623859990149461, 2.6274099465827594]),
        ("tiers-v2", [3.611816824214871, 2.9698837659901263, 2.3103873991800623, 2.1985026190774515]),
        ("fleet-v2", [18.28734549450987, 18.079829970656032, 17.702791600635667, 15.001725563182378]),
    ],
)
def test_the_rules_cost_what_they_did_in_the_third_release(task, costs, downloaded):
    rules = FCFS(), QBA(), HRRN(), BARS[task]
    assert [qba_gym.simulate(rule, 42, scenario=task).metrics["cost"] for rule in rules] == pytest.approx(
        costs
    )


@pytest.mark.parametrize("task", [task for task in BARS if task != "fleet-v2"])  # whose bar is a router
def test_the_bar_is_well_below_fcfs(task, downloaded):
    table = qba_gym.evaluate({"fcfs": FCFS(), "bar": BARS[task]}, range(1000, 1007), scenario=task)
    cost = table.groupby("policy")["cost"].mean()
    assert cost["bar"] < 0.8 * cost["fcfs"]


@pytest.fixture(scope="module")
def sessions():
    return Source(resolve("sessions"))


def test_the_task_of_sessions_never_changes(sessions):
    assert tuning.bar_of(sessions) == BARS["sessions"]
    costs = [mean_metrics(rule, sessions, [42])["cost"] for rule in (FCFS(), QBA(5))]
    assert costs == pytest.approx([38.09173558305436, 22.341754283323894])


@pytest.mark.release
def test_on_sessions_both_a_low_and_an_unbounded_k_lose(sessions):
    low, middle, unbounded = (
        mean_metrics(rule, sessions, range(1000, 1100))["cost"] for rule in (QBA(1), QBA(5), PSF())
    )
    assert min(low, unbounded) > 1.08 * middle


@pytest.mark.release
def test_the_commands_take_the_task_of_sessions(cli):
    windows = pd.DataFrame(json.loads(cli("task", "sessions", "--json").stdout))
    assert windows["part"].value_counts().to_dict() == {"test": 15, "validation": 6}
    assert windows["rate"].tolist() == pytest.approx([0.0044] * 21)
    assert "sessions a second" in " ".join(cli("task", "sessions").stdout.split())
    assert "Pinning" in cli("score", "pinning", "--task", "sessions", "--seeds", "42-43").stdout


def test_searches_suit_the_classes_and_skip_the_rules_that_a_scenario_refuses(sessions):
    grid = tuning.default_grid(QBA(), sessions.scenario.predictor)
    assert {20, 50, 100} < {*grid["k"]}
    assert "long_share" not in grid
    assert max(tuning.default_grid(QBA(), resolve("chat-v2").predictor)["k"]) == 14

    def tried(source):
        return {*map(type, tuning._rules_for(source))} & {Pinning, SessionCap}

    assert tried(sessions) == {Pinning, SessionCap}
    assert tried(sessions.labelled(long_by="size")) == {SessionCap}
    assert tried(Source(resolve("paper-hard"))) == set()


def test_least_work_can_leave_out_what_is_cached():
    trace = pd.DataFrame(
        {
            "arrival": [0, 0.01, 0.01],
            "prompt_tokens": [320, 128, 384],
            "response_tokens": 50,
            "hash_ids": [[1, 2, 3, 4, 5], [6, 7], [1, 2, 3, 4, 5, 8]],
        }
    )
    scenario = {"engine": VLLM, "workload": {"trace": trace, "hash_tokens": 64}}
    for cache_weight, order in ((0, [0, 1, 2]), (1, [0, 2, 1])):
        rule = LeastWork(work_exponent=0, exponent=1, cache_weight=cache_weight)
        assert qba_gym.simulate(rule, **scenario).requests["start"].argsort().tolist() == order


@pytest.mark.parametrize("slo", [None, {"ttft": 0.4}])
def test_wide_candidates_add_the_most_promising_requests_to_the_staircases(slo):
    keywords = {"observation": "scale_free", "predictor": {"log_error": 0.5}, "objective": {"slo": slo}}
    keywords |= {"engine": VLLM | {"max_running": 4}, "workload": {"requests": 100, "rate": 30}}
    plain, wide = (
        gym.make("QBAAdmission-v0", candidates=kind, **keywords).unwrapped for kind in ("staircase", "wide")
    )
    for env in (plain, wide):
        env.reset(seed=0)
    is_over, left_out = False, 0
    while not is_over:
        entries = wide._episodes.simulator.sims.queue.entries[:, 0]
        stairs, offered = (
            {int(entries["id"][handle]) for handle in env._episodes.actions.candidates[0] if handle}
            for env in (plain, wide)
        )
        expected, waiting = set(stairs), wide.view.waiting
        for own in (waiting[waiting.predicted_long], waiting[~waiting.predicted_long]):
            size = np.maximum(own.predicted_tokens, 1) ** 0.5 * own.prompt_tokens**0.75
            promise = (own.wait + 0.1 * own.wait.max(initial=0) + 1e-9) / size
            if slo:
                per_token = wide._episodes.simulator.sims.queue.state["terms"]["time_per_prompt_token"][0]
                is_late = own.wait + own.prompt_tokens * per_token > slo["ttft"]
                promise = np.where(is_late, -1e6, 0) - own.prompt_tokens
            others = [id for id in own.id[np.argsort(-promise)] if id not in stairs]
            room = 8 - len(stairs & set(own.id))
            is_tied = (
                0 < room < len(others) and len({*promise[np.isin(own.id, others[room - 1 : room + 1])]}) == 1
            )
            expected |= (offered & set(own.id)) if is_tied else set(others[:room])
            left_out += len(others[room:])
        assert offered == expected
        plain.step(0)
        is_over = wide.step(0)[2]
    assert left_out > 100


def test_a_pick_that_does_not_fit_can_stand_until_the_next_arrival():
    def play(step_on):
        scenario = {"scenario": "paper-hard", "workload": {"requests": 300, "rate": 45}}
        env = gym.make("QBAAdmission-v0", step_on=step_on, **scenario).unwrapped
        policy, (observation, _), steps, info = FCFS().bind(env), env.reset(seed=0), [], {}
        while "metrics" not in info:
            before = len(env.view.waiting)
            seen = zip(env.observation_names, observation, strict=True)
            none_fits = not any(value > 0 for name, value in seen if name.endswith("_fits"))
            observation, *_, info = env.step(policy.predict(observation)[0])
            steps.append(len(env.view.started) > 0 or len(env.view.waiting) > before or none_fits)
        return info["metrics"], steps

    (asked_again, every_batch), (standing, on_changes) = play("pick"), play("choice")
    assert standing == pytest.approx(asked_again)
    assert all(on_changes)
    assert not all(every_batch)


def test_the_backlog_counts_the_prompts_that_can_still_be_in_time():
    trace = pd.DataFrame({"arrival": 0, "prompt_tokens": [100, 300, 5000], "response_tokens": 2})
    engine = VLLM | {"token_budget": 100, "base_time": 0.1, "time_per_token": 0}  # 1 ms a prompt token
    scenario = {
        "engine": engine,
        "workload": {"trace": trace, "max_tokens": None},
        "objective": {"slo": {"ttft": 2}},
    }
    env = gym.make("QBAAdmission-v0", observation="scale_free", predictor={"enabled": False}, **scenario)
    seen = dict(zip(env.unwrapped.observation_names, env.reset(seed=0)[0], strict=True))
    assert (seen["backlog"], seen["slot0_late"]) == pytest.approx((2 * math.log(0.4 / 2 + 0.3), 0.1 / 2 - 1))


def test_wide_candidates_need_the_scale_free_observation():
    with pytest.raises(ValueError, match="scale_free"):
        gym.make("QBAAdmission-v0", observation="bounded", candidates="wide")


def test_scores_are_the_paired_comparison_with_each_tasks_bar(downloaded):
    seeds = range(42, 46)
    policies = {
        "own": {"chat-v2": HRRN(), "code-v2": Deadline(0.5)},
        "deadline": Deadline(),
        "sjf": OracleSJF(),
    }
    with pytest.warns(UserWarning, match="deadline is left out of chat-v2: Deadline needs"):
        scores = qba_gym.score(policies, ["chat-v2", "code-v2"], seeds=seeds).set_index(["task", "policy"])

    table = qba_gym.evaluate({"bar": BARS["chat-v2"], "own": HRRN()}, seeds, scenario="chat-v2")
    summary = qba_gym.compare(table, "bar").set_index(["policy", "metric"])
    row, cost = scores.loc["chat-v2", "own"], summary.loc["own", "cost"]
    assert (row["cost"], row["change"], row["samples"]) == (cost["mean"], cost["change"], 4)
    assert row["high"] == cost["difference_high"] / summary["mean"]["bar", "cost"]
    assert row["p99_ttft"] == summary["mean"]["own", "p99_ttft"]

    untuned = qba_gym.evaluate(
        FCFS(), seeds, scenario="chat-v2", engine={"token_budget": 2048, "watermark": 0}
    )
    assert scores["cost"]["chat-v2", "FCFS on vLLM's defaults"] == pytest.approx(untuned["cost"].mean())
    ratios = [1 + scores["change"][task, "own"] for task in ("chat-v2", "code-v2")]
    assert scores["change"]["all", "own"] == pytest.approx(math.sqrt(math.prod(ratios)) - 1)
    assert scores["low"]["all", "own"] < scores["change"]["all", "own"] < scores["high"]["all", "own"]
    assert ("all", "deadline") not in scores.index
    assert ("all", "sjf (oracle)") in scores.index


@pytest.mark.filterwarnings("ignore:seeds outside")
def test_a_scenario_of_ones_own_gets_a_tuned_bar_but_never_from_its_test_part(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "VALIDATION_SEEDS", range(1000, 1002))
    monkeypatch.setattr(tuning, "_GRID_SEEDS", 1)
    resolve(workload={"requests": 100, "rate": 80}).save(tmp_path / "own.toml")
    scores = qba_gym.score(None, tmp_path / "own.toml", seeds=range(1000, 1002)).set_index("policy")
    defaults = qba_gym.evaluate([HRRN(), LeastWork()], range(1000, 1002), scenario=tmp_path / "own.toml")
    assert scores["cost"]["bar"] < defaults.groupby("policy")["cost"].mean().min()

    read, draw = [], Source.draw
    monkeypatch.setattr(Source, "draw", lambda *given: read.append(draw(*given)) or read[-1])
    NUMBERED.to_csv(tmp_path / "log.csv", index=False)
    resolve(workload={"trace": tmp_path / "log.csv", "requests": 10}).save(tmp_path / "uncut.toml")
    tuned_on = set()

    def bar_of(*given):
        read.clear()
        found = tuning.bar_of(*given)
        tuned_on.update(prompt for each in read for prompt in each.prompt_tokens)
        read.clear()
        return found

    monkeypatch.setattr(scoring, "bar_of", bar_of)
    qba_gym.score(None, tmp_path / "uncut.toml")
    assert max(tuned_on) < min(prompt for each in read for prompt in each.prompt_tokens)


def test_a_name_stays_text_in_every_format(tmp_path):
    name = r"=a|b_ \input{x} 5% [c](d)"
    table = qba_gym.score({name: HRRN()}, "paper-hard", seeds=[42, 43], out=tmp_path / "scores.md")
    for suffix in ("csv", "tex"):
        scoring.write(table, tmp_path / f"scores.{suffix}")
    assert r"| =a\|b\_ \\input{x} 5% [c]\(d) |" in (tmp_path / "scores.md").read_text()
    assert (
        r"& =a\textbar{}b\_ \textbackslash{}input\{x\} 5\% {[}c](d) &"
        in (tmp_path / "scores.tex").read_text()
    )
    assert pd.read_csv(tmp_path / "scores.csv")["policy"].tolist() == ["FCFS", "bar", f"'{name}"]


def test_the_command_finds_each_tasks_own_runs_and_keeps_what_exists(cli, tmp_path):
    for seed in range(3):
        shutil.copytree(ROOT / "qba_gym/agents/shipped/ppo-k", tmp_path / f"runs/paper-hard/mine/{seed}")
    arguments = ("score", "runs/{task}/mine", "--task", "paper-hard", "--seeds", "42-43", "--out", "s.csv")
    assert "time-outs" in cli(*arguments).stdout
    assert pd.read_csv("s.csv").set_index("policy")["runs"].to_dict() == {"FCFS": 1, "bar": 1, "mine": 3}
    assert "exists" in cli(*arguments).stderr
    assert ".md, .csv or .tex" in cli("score", "--out", "s.txt").stderr


def test_a_tasks_bar_is_a_policy_in_python_and_on_the_command_line(cli):
    assert qba_gym.bar("paper-hard") == BARS["paper-hard"]
    done = cli("evaluate", "bar", "--scenario", "paper-hard", "--seeds", "42", "--csv", "bar.csv")
    assert "bar: LeastWork(" in done.stderr
    expected = qba_gym.simulate(BARS["paper-hard"], scenario="paper-hard").metrics["cost"]
    assert pd.read_csv("bar.csv")["cost"].tolist() == pytest.approx([expected])


def test_scores_on_other_seeds_say_that_they_are_not_the_benchmarks(tmp_path):
    with pytest.warns(UserWarning, match="seeds outside 42–141"):
        qba_gym.score(tasks="paper-hard", seeds=[0, 42], out=tmp_path / "scores.tex")
    assert "not the benchmark's figures" in (tmp_path / "scores.tex").read_text()


def test_a_rule_that_fails_is_told_the_task_and_the_fields():
    with pytest.raises(ValueError, match=r"on paper-hard: .* NaN"):
        qba_gym.score(Priority(lambda waiting, _: waiting.predicted_tokens), "paper-hard", seeds=[42])
    with pytest.raises(AttributeError, match=r"has the fields id, .*prompt_tokens"):
        qba_gym.score(Priority(lambda waiting, _: waiting.cached_tokens), "paper-hard", seeds=[42])
