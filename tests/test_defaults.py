"""What a user gets who passes no option."""

import json
import pickle
import tomllib

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from scenarios import LLAMA_8B

import qba_gym
from qba_gym.baselines import FCFS, HRRN, QBA, Priority
from qba_gym.baselines.names import BARS
from qba_gym.scenario import Engine, Predictor, Workload, preset_names, resolve

V3 = ROOT / "tests/fixtures/v3"
MEASURED = "vllm-rtxpro6000x2-qwen3-32b"
PUBLIC = ["azure2023-conv", "azure2023-code", "mooncake-conversation"]


@pytest.fixture
def log():
    """A busy minute, in which each request can be told by its prompt."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "arrival": np.cumsum(rng.exponential(0.15, 400)),
            "prompt_tokens": rng.permutation(400) * 5 + 20,
            "response_tokens": rng.integers(1, 60, 400),
        }
    )


def prompts_seen_by(judge, *arguments, **keywords):
    seen = []
    judge(*arguments, **keywords, metrics={"spy": lambda rows: seen.append({*rows.prompt_tokens}) or 0})
    return seen


def test_the_kv_limit_is_hard_unless_the_paper_is_named():
    hard, paper = (qba_gym.simulate(QBA(), **keywords).metrics for keywords in ({}, {"scenario": "paper"}))
    assert (hard["kv_peak"] <= 8192, hard["preemptions"] > 0) == (True, True)
    assert (paper["kv_peak"] > 8192, paper["preemptions"]) == (True, 0)
    assert resolve() == resolve("paper-hard") == gym.make("QBAServing-v0").unwrapped.scenario
    assert [name for name in preset_names() if resolve(name).engine.kv_overflow == "count"] == ["paper"]


def test_the_surrogate_is_fitted_to_the_papers_simulator():
    model = qba_gym.surrogate.fit(closure_rates=(30,))
    assert (
        model.simulated_wait
        == qba_gym.simulate(FCFS(), scenario="paper", workload={"rate": 30}).metrics["mean_wait"]
    )


def test_a_trace_is_never_clipped(downloaded):
    trace = qba_gym.load_trace("mooncake-conversation")
    run = qba_gym.simulate(FCFS(), workload={"trace": "mooncake-conversation"})
    assert run.requests["prompt_tokens"].tolist() == trace["prompt_tokens"].tolist()
    assert set(run.requests["outcome"]) == {"finished"}


def test_the_paper_clips_and_times_a_trace_as_its_authors_did(log):
    with pytest.warns(UserWarning, match="clipped"):
        run = qba_gym.simulate(QBA(), scenario="paper", workload={"trace": log.assign(prompt_tokens=5000)})
    assert set(run.requests["prompt_tokens"]) == {4096}
    assert run.requests["predicted_long"].equals(run.requests["true_long"])
    assert resolve("paper", workload={"trace": log}).engine == resolve("paper").engine


@pytest.mark.parametrize(
    "keywords",
    [{"workload": {"trace": "a.csv"}}, {"engine": {"server": "vllm"}}, {"engine": Engine(server="vllm")}],
)
def test_a_real_server_with_no_timing_is_a_measured_one(keywords):
    assert resolve(**keywords).engine == resolve(MEASURED).engine.model_copy(update={"fit": None})


def test_the_measured_server_is_named(cli, log, tmp_path):
    log.to_csv(tmp_path / "log.csv")
    assert f"server: {MEASURED}\n" in cli("evaluate", "--trace", "log.csv").stderr
    assert MEASURED in cli("trace", "log.csv").stdout
    assert MEASURED in repr(qba_gym.simulate(FCFS(), workload={"trace": log}))
    assert qba_gym.evaluate(FCFS(), workload={"trace": log}).attrs["server"] == MEASURED


def test_limits_go_over_the_measured_server_but_a_timing_replaces_it():
    def engine(**settings):
        return resolve(workload={"trace": "a.csv"}, engine=settings).engine

    assert (engine(token_budget=64).max_running, engine(token_budget=64).timing) == (64, "roofline")
    assert engine(base_time=0.01) == Engine(base_time=0.01)
    assert engine(server="vllm", base_time=0.01) == Engine(server="vllm", base_time=0.01)
    assert engine(server="paper") == Engine()
    assert engine(kv_safety=0.5) == Engine(kv_safety=0.5)


@pytest.mark.filterwarnings("ignore:this server", "ignore::qba_gym.engine.metrics.OutsideFitWarning")
@pytest.mark.parametrize("server", [MEASURED, V3 / "estimated.toml"], ids=["preset", "file of 0.3"])
@pytest.mark.parametrize("trace", PUBLIC)
def test_qba_beats_fcfs_on_a_public_trace(downloaded, server, trace):
    table = qba_gym.evaluate(
        {"fcfs": FCFS(), "qba": QBA()}, scenario=server, workload={"trace": trace, "load": 0.9}
    )
    fcfs, qba = table["mean_ttft"]
    assert qba < 0.85 * fcfs
    assert "oracle" not in table


def test_a_traces_classes_come_from_what_a_server_could_know(log):
    first, second = (
        qba_gym.simulate(QBA(), workload={"trace": trace}).requests
        for trace in (log, log.assign(response_tokens=[*log["response_tokens"][:-1], 5000]))
    )
    assert first["predicted_tokens"].notna().all()
    assert first["predicted_long"].equals(second["predicted_long"])
    assert first.groupby("predicted_long")["prompt_tokens"].mean().diff().iloc[1] > 500


def test_a_traces_own_predictions_are_used(log):
    labelled = log.assign(predicted_long=log.index % 3 == 0)
    run = qba_gym.simulate(QBA(), workload={"trace": labelled})
    assert run.requests["predicted_long"].equals(labelled["predicted_long"])
    run = qba_gym.simulate(QBA(), workload={"trace": log.assign(predicted_tokens=7.0)})
    assert set(run.requests["predicted_tokens"]) == {7}


@pytest.mark.parametrize("keywords", [{"scenario": "paper"}, {"predictor": {"long_by": "response"}}])
def test_true_classes_on_a_trace_are_an_oracle(log, keywords):
    policies = {"fcfs": FCFS(), "hrrn": HRRN(), "qba": QBA(), "weighted": HRRN(long_weight=2)}
    policies |= {"own": Priority(lambda waiting, now: waiting.wait), "ppo": qba_gym.agents.load("ppo-k")}
    table = qba_gym.evaluate(policies, workload={"trace": log}, **keywords)
    assert table["oracle"].tolist() == [False, False, True, True, True, True]


def test_tuning_and_judging_share_no_request(log, tmp_path):
    tuned_on = []
    spy = {"spy": lambda rows: tuned_on.extend(rows.prompt_tokens) or 0}
    best = qba_gym.tune(QBA, {"k": [2, 9]}, metric=spy, jobs=1, workload={"trace": log}).best
    assert set(tuned_on) == set(log["prompt_tokens"][:200])

    log.to_csv(tmp_path / "renamed.csv")
    policies, workload = [FCFS(), pickle.loads(pickle.dumps(best))], {"trace": tmp_path / "renamed.csv"}
    rest = set(log["prompt_tokens"][200:])
    assert prompts_seen_by(qba_gym.evaluate, policies, workload=workload) == [rest] * 2
    assert prompts_seen_by(qba_gym.sweep, policies, jobs=1, workload=workload) == [rest] * 2
    assert prompts_seen_by(qba_gym.evaluate, [FCFS()], workload=workload) == [set(log["prompt_tokens"])]
    assert len(prompts_seen_by(qba_gym.evaluate, best, workload={"trace": log[:300]})[0]) == 300
    with pytest.raises(ValueError, match="none is left to judge it on"):
        qba_gym.evaluate(best, workload={"trace": log, "split": (0.1, 0.4)})


def test_a_window_longer_than_a_half_is_shortened(log):
    workload = {"trace": log, "requests": 300, "warmup": 30}
    best = qba_gym.tune(QBA, {"k": [2]}, jobs=1, workload=workload).best
    assert prompts_seen_by(qba_gym.evaluate, best, workload=workload) == [set(log["prompt_tokens"][220:])]


def test_the_command_holds_out_what_it_tunes_on(cli, log, tmp_path):
    log.to_csv(tmp_path / "log.csv")
    assert (
        "held out: all run on split=(0.5, 1)"
        in cli("evaluate", "fcfs", "aa:tuned", "--trace", "log.csv").stderr
    )
    found = json.loads(cli("tune", "--grid", "k=2,3", "--trace", "log.csv", "--json").stdout)
    assert found["held_out_split"] == [0.5, 1]


def test_a_trained_agent_remembers_its_requests(log, tmp_path):
    log.to_csv(path := tmp_path / "log.csv")
    (tmp_path / "quick.toml").write_text(
        "validations = 1\nppo = { envs = 2, rollout_steps = 8, batch_size = 16 }"
    )
    qba_gym.agents.train(tmp_path / "quick.toml", out=tmp_path / "run", steps=16, workload={"trace": path})
    agent, rest = qba_gym.agents.load(tmp_path / "run"), set(log["prompt_tokens"][200:])
    assert (
        prompts_seen_by(qba_gym.evaluate, [agent, FCFS()], workload={"trace": path}, scenario="paper-hard")
        == [rest] * 2
    )
    own = prompts_seen_by(qba_gym.evaluate, agent)
    assert own
    assert all(prompts <= rest for prompts in own)
    qba_gym.agents.train(
        tmp_path / "quick.toml", out=tmp_path / "run", steps=16, workload={"trace": path}, resume=True
    )


def test_no_episode_is_repeated(cli, log, tmp_path):
    assert len(qba_gym.evaluate(QBA(), workload={"trace": log})) == 1
    assert len(qba_gym.evaluate(QBA(), workload={"trace": log, "requests": 100})) == 4
    assert len(qba_gym.sweep(QBA(), {"workload.rate": [1, 2]}, jobs=1, workload={"trace": log})) == 2
    assert qba_gym.evaluate(QBA(), workload={"requests": 5})["seed"].tolist() == [*range(42, 142)]
    log.to_csv(tmp_path / "log.csv")
    assert "warning" not in cli("evaluate", "qba", "--trace", "log.csv", "--csv", "rows.csv").stderr
    assert len(pd.read_csv(tmp_path / "rows.csv")) == 1


def test_the_observation_is_bounded_only_for_rules_on_the_papers_server():
    def names(env_id, **keywords):
        return gym.make(env_id, **keywords).unwrapped.observation_names

    vllm = {"engine": {"server": "vllm"}}
    assert gym.make("QBAServing-v0").observation_space == gym.spaces.Box(0, 1, (24,))
    assert names("QBAServing-v0", **vllm) == names("QBATuneK-v0")
    assert names("QBAAdmission-v0") == names("QBAAdmission-v0", observation="scale_free")
    assert gym.make_vec("QBAServing-v0", 2, **vllm).observation_names == names("QBATuneK-v0")


def test_a_model_keeps_its_observation_and_its_scenario(tmp_path):
    from stable_baselines3 import PPO

    workload = {"requests": 30}
    model = PPO("MlpPolicy", gym.make("QBAServing-v0", scenario="bursty", workload=workload))
    model.save(tmp_path / "model.zip")
    same = [
        model,
        qba_gym.agents.save(model, tmp_path / "saved"),
        qba_gym.Agent(PPO.load(tmp_path / "model.zip")),
    ]
    on_vllm = {
        qba_gym.simulate(each, scenario="paper-hard", engine={"server": "vllm"}, workload=workload).metrics[
            "cost"
        ]
        for each in same
    }
    assert len(on_vllm) == 1
    for each in same[:2]:
        assert (
            qba_gym.simulate(each).metrics
            == qba_gym.simulate(each, scenario="bursty", workload=workload).metrics
        )


def test_an_agent_is_judged_on_its_own_scenario(cli):
    agent, own = qba_gym.agents.load(V3 / "picking-run"), V3 / "picking.toml"
    policies = {"agent": agent, "qba": QBA()}
    pd.testing.assert_frame_equal(
        qba_gym.evaluate(policies, [42]), qba_gym.evaluate(policies, [42], scenario=own)
    )
    assert agent.make_env().unwrapped.scenario == resolve(own)
    assert agent.make_env(workload={"requests": 9}).unwrapped.scenario == resolve(
        own, workload={"requests": 9}
    )
    done = cli("evaluate", V3 / "picking-run", "--seeds", "42")
    assert "server: vLLM's" in done.stderr
    assert "warning" not in done.stderr


def test_agents_of_different_scenarios_need_one_named():
    policies = {"picker": qba_gym.agents.load(V3 / "picking-run"), "k": qba_gym.agents.load("ppo-k")}
    with pytest.raises(ValueError, match="trained on different scenarios"):
        qba_gym.evaluate(policies)
    assert len(qba_gym.evaluate(policies, [42], scenario=V3 / "picking.toml")) == 2


@pytest.mark.parametrize("name", ["ppo-k", V3 / "k-agent"], ids=["today's", "of 0.3"])
def test_an_agent_of_the_papers_server_meets_a_trace_on_a_real_one(log, name):
    scenario = qba_gym.agents.load(name).make_env(workload={"trace": log}).unwrapped.scenario
    usual = resolve(workload={"trace": log})
    assert (scenario.engine, scenario.predictor, scenario.workload.max_tokens) == (
        usual.engine,
        usual.predictor,
        None,
    )


def test_an_agent_that_learned_k_by_size_keeps_those_classes():
    run = qba_gym.simulate(qba_gym.agents.load("ppo-k-size"), scenario="bursty", workload={"requests": 500})
    assert run.requests["predicted_long"].mean() == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize("preset", ["chat-v2", "paper-fleet"])
def test_a_preset_does_not_pace_or_cut_another_trace(log, preset):
    requests = qba_gym.simulate(FCFS(), scenario=preset, workload={"trace": log}).requests
    np.testing.assert_allclose(requests["arrival"], log["arrival"] - log["arrival"][0])


def test_a_preset_paces_its_own_trace_and_a_file_keeps_what_it_spells_out(tmp_path):
    assert resolve("chat-v2", workload={"trace": "azure2023-conv"}) == resolve("chat-v2")
    (tmp_path / "mine.toml").write_text('scenario = "chat-v2"\nworkload.requests = 90')
    workload = resolve(tmp_path / "mine.toml", workload={"trace": "mine.csv"}).workload
    assert (workload.requests, workload.load, workload.load_every, workload.parts) == (90, None, None, None)


def test_the_best_policy_carries_all_that_was_tuned(downloaded):
    seeds = range(1000, 1004)
    tuned = qba_gym.tune(
        QBA, {"k": [2, 8], "long_share": [0.15, 0.3]}, seeds=seeds, jobs=1, scenario="chat-v2"
    )
    assert tuned.best == QBA(**tuned.settings)
    costs = (
        qba_gym.evaluate({"best": tuned.best, "plain": QBA(tuned.best.k)}, seeds, scenario="chat-v2")
        .groupby("policy")["cost"]
        .mean()
    )
    assert costs["best"] == pytest.approx(tuned.score)
    assert costs["plain"] != pytest.approx(tuned.score)


def test_a_rules_share_holds_in_a_fleet_and_is_never_ignored_by_an_env(log):
    rule, keywords = QBA(long_share=0.2), {"workload": {"trace": log}}
    run = qba_gym.simulate(qba_gym.routers.RoundRobin(), fleet={"replicas": 2, "scheduler": rule}, **keywords)
    assert run.requests["predicted_long"].mean() == pytest.approx(0.2, abs=0.05)
    with pytest.raises(ValueError, match="its own long_share"):
        rule.bind(gym.make("QBAServing-v0", **keywords))
    with pytest.raises(ValueError, match="its own long_share"):
        gym.make("QBATuneK-v0", reference=rule, **keywords)


def test_tuning_shows_the_longest_wait_of_all_episodes():
    keywords = {"seeds": range(1000, 1005), "workload": {"requests": 300}}
    [shown] = qba_gym.tune(QBA, {"k": [5]}, jobs=1, **keywords).table["max_wait"]
    assert shown == qba_gym.evaluate(QBA(), **keywords)["max_wait"].max()


def test_the_warm_up_is_marked():
    run = qba_gym.simulate(QBA(), workload={"requests": 300, "warmup": 100})
    measured = run.requests.query("not warmup")
    assert len(measured) == 200
    assert (measured["first_token"] - measured["arrival"]).mean() == pytest.approx(run.metrics["mean_ttft"])


@pytest.mark.filterwarnings("ignore:seeds outside")
def test_score_takes_the_current_tasks(downloaded):
    assert {*qba_gym.score(seeds=[42])["task"]} == {*BARS, "all"}
    assert {"chat-v2", "fleet-v2"} < {*BARS}


@pytest.mark.parametrize(
    "name", ["chat", "code", "long-context", "rtx4090-llama31-8b", "rtxpro6000x2-qwen3-32b"]
)
def test_a_withdrawn_preset_resolves_only_in_an_old_file(name, tmp_path):
    with pytest.raises(ValueError, match="unknown scenario"):
        resolve(name)
    (tmp_path / "old.toml").write_text(f'scenario = "{name}"')
    assert resolve(tmp_path / "old.toml").engine.time_per_kv_token > 0
    (tmp_path / "new.toml").write_text(f'format_version = 2\nscenario = "{name}"')
    with pytest.raises(ValueError, match="unknown preset"):
        resolve(tmp_path / "new.toml")


@pytest.mark.parametrize("name", ["ppo-vllm", "ppo-k-vllm", "ppo-robust", "rollout-vllm"])
def test_a_withdrawn_agent_says_so(name, cli):
    with pytest.raises(ValueError, match=f"{name} is no longer shipped"):
        qba_gym.agents.load(name)
    assert f"{name} is no longer shipped" in cli("evaluate", name).stderr


def test_an_estimate_writes_only_what_it_found(tmp_path):
    qba_gym.estimate("h100", LLAMA_8B).save(tmp_path / "server.toml")
    written = tomllib.loads((tmp_path / "server.toml").read_text())
    assert set(written) == {"format_version", "engine"}
    assert not {"aging_reference", "kv_safety", "jitter"} & set(written["engine"])


@pytest.mark.parametrize(
    ("section", "long_by"), [(Predictor(long_by="response"), "response"), (Predictor(), "size")]
)
def test_a_saved_scenario_keeps_only_the_choices_that_were_made(tmp_path, section, long_by):
    resolve(predictor=section).save(tmp_path / "saved.toml")
    assert resolve(tmp_path / "saved.toml", workload=Workload(trace="a.csv")).predictor.long_by == long_by
