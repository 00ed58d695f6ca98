"""`plan`: the cheapest layout, simulated afresh."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym._checks import InputError
from qba_gym.scenario import resolve
from qba_gym.scenario.timing import alternatives_of
from qba_gym.traffic.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Qwen3 32B, but with heads that only one or two GPUs can share, so that there are few layouts.
MODEL = {
    **{"model_type": "qwen3", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25_600},
    **{"num_attention_heads": 66, "num_key_value_heads": 6, "head_dim": 128, "vocab_size": 151_936},
}
PRICES, SLO = {"h100": 3.0, "l40s": 1.1}, {"slo": {"ttft": 2, "tpot": 0.1}}


def traffic(count=1000):
    rng = np.random.default_rng(0)
    prompt = np.where(rng.random(count) < 0.07, 9000, 300)
    arrival, response = rng.exponential(1, count).cumsum(), rng.integers(2, 60, count)
    return pd.DataFrame({"arrival": arrival, "prompt_tokens": prompt, "response_tokens": response})


def planned(prices=PRICES, model=MODEL, **others):
    usual = {"workload": {"trace": traffic(), "rate": 100}, "objective": SLO, "policies": "shortest-prompt"}
    return qba_gym.plan(model, prices, jobs=1, **usual | others)


def attainment(plan, replicas, **others):
    run = qba_gym.simulate(plan.policy, scenario=plan.scenario, fleet={"replicas": replicas}, **others)
    return run.metrics["slo_attainment"]


@pytest.fixture(scope="module")
def plan():
    return planned(workload={"trace": traffic(6000), "rate": 100})


def test_the_table_has_the_layouts_that_meet_the_slo_cheapest_first(plan):
    table = plan.table
    assert list(table)[:6] == ["gpu", "gpus", "replicas", "policy", "price", "attainment"]
    assert table["price"].is_monotonic_increasing
    assert (table["attainment"] >= 0.9).all()
    np.testing.assert_allclose(table["price"], table["gpu"].map(PRICES) * table["gpus"] * table["replicas"])
    assert {*table.query("gpu == 'h100' and gpus == 2")["policy"]} == {"fcfs", "shortest-prompt"}
    millions = traffic(6000)[["prompt_tokens", "response_tokens"]].sum(axis=1).mean() * 100 * 3600 / 1e6
    np.testing.assert_allclose(table["price_per_million_tokens"], table["price"] / millions)
    assert {"1 × l40s", "4 × h100"} <= plan.left_out.keys()


def test_the_first_row_meets_its_slo_afresh_and_one_replica_fewer_does_not(plan):
    first = plan.table.iloc[0]
    assert (plan.scenario.fleet.replicas, plan.scenario.workload.rate) == (first["replicas"], 100)
    assert attainment(plan, first["replicas"]) == first["attainment"] >= 0.9
    assert attainment(plan, first["replicas"] - 1) < 0.9
    assert f"--max-num-batched-tokens {plan.scenario.engine.token_budget}" in plan.commands[0]
    assert all(command in str(plan) for command in plan.commands)


def test_a_trace_too_short_to_show_an_overload_still_gets_a_fleet_that_lasts():
    found = planned({"h100": 3}, objective={"slo": {"ttft": 20}})  # ten seconds of it, so no wait is as long
    fewer = found.table["replicas"][0] - 1
    assert attainment(found, fewer) >= 0.9
    assert 0.95 * Source(resolve(found.scenario, fleet={"replicas": fewer})).saturation(42) < 100
    assert "too near saturation to last" in " ".join(str(found).split())


def test_no_order_wins_by_hiding_an_overload(azure):
    """Deadline meets this SLO on a fleet that cannot keep up, by leaving long prompts until the end."""
    workload = {"trace": azure, "rate": 100, "split": (0, 0.5)}
    one_gpu = MODEL | {"num_attention_heads": 63, "num_key_value_heads": 7}
    policies, objective = ["deadline:share=0.85,urgency=2", "qba:k=2"], {"slo": {"ttft": 2}}
    found = planned({"h100": 3}, one_gpu, workload=workload, objective=objective, policies=policies)
    replicas = found.table["replicas"][0]
    assert attainment(found, replicas - 1) < 0.9 <= attainment(found, replicas)


def test_the_doubt_spans_the_timings_that_the_estimate_allows(plan):
    low, replicas, high = plan.table.loc[0, ["replicas_low", "replicas", "replicas_high"]]
    assert low < replicas < high < math.inf
    timings = alternatives_of(plan.scenario.engine.fit)
    assert min(attainment(plan, int(high), engine=timing) for timing in timings) >= 0.9
    assert max(attainment(plan, int(low), engine=timing) for timing in timings) >= 0.9


def test_the_plot_has_a_dot_for_each_row(plan):
    [axis] = plan.plot().axes
    prices = [price for dots in axis.collections for price, _ in dots.get_offsets()]
    assert sorted(prices) == pytest.approx(list(plan.table["price"]))


def test_where_one_replica_suffices_nothing_is_changed():
    found = planned({"h100": 3}, workload={"trace": traffic(), "rate": 0.05})
    assert found.table[["gpus", "replicas", "policy"]].to_numpy().tolist() == [[1, 1, "fcfs"], [2, 1, "fcfs"]]
    assert ["--scheduler-cls" in command for command in found.commands] == [False]


def test_an_slo_out_of_reach_gives_no_rows_and_says_why():
    found = planned({"h100": 3}, objective={"slo": {"tpot": 0.001}}, policies=[])
    assert (len(found.table), found.commands) == (0, ())
    with pytest.raises(InputError, match=r"No layout meets the SLO.*2 × h100: no fleet of up to"):
        _ = found.scenario


def test_a_kv_dtype_reaches_the_servers_and_their_commands():
    found = planned(kv_dtype="fp8", prices={"h100": 3.0}, policies="fcfs")
    assert found.scenario.engine.hardware.kv_dtype == "fp8"
    assert "--kv-cache-dtype fp8" in found.commands[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prices": {}}, "each named GPU's price"),
        ({"prices": {"h100": 0}}, "the price of h100 must be"),
        ({"prices": {"h100": 3, "h1000x": 1}}, "h1000x"),
        ({"objective": {}}, "needs an SLO"),
        ({"scenario": "vllm-gb10"}, "takes no scenario"),
        ({"engine": {"base_time": 0.01}}, "no timing"),
        ({"policies": "ppo-k"}, "only with built-in rules"),
        ({"workload": {}}, "give workload.rate"),
        ({"workload": {"rate": (1, 2)}}, "is a range"),
        ({"workload": {"trace": traffic().drop(columns="arrival")}}, "give a rate"),
        ({"workload": {"trace": traffic().assign(arrival=0)}}, "all arrive at once"),
        ({"workload": resolve("sessions").workload.model_dump(include={"trace"})}, "turns wait"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        planned(**settings)


def test_the_command_shows_its_progress_and_saves_the_first_row(cli, tmp_path):
    traffic(400).to_csv(tmp_path / "traffic.csv", index=False)
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    command = ["plan", "hrrn", "--model", "config.json", "--prices", "h100=3", "--slo", "ttft=2"]
    command += ["--trace", "traffic.csv", "--rate", 30, "--engine", "token_budget=2048"]
    done = cli(*command, "--out", "first.toml", "--plot", "plan.png")
    assert all(words in done.stderr for words in ("[2/2] ", "] 1 × h100: ", "] 2 × h100: "))
    assert [line for line in done.stdout.splitlines() if len(line) > 80 and " --" not in line] == []
    assert (tmp_path / "plan.png").exists()
    data = json.loads(cli(*command, "--json", "--jobs", 1).stdout)
    assert data["commands"][0] in done.stdout
    assert {row["token_budget"] for row in data["table"]} == {2048}
    assert resolve(tmp_path / "first.toml").fleet.replicas == data["table"][0]["replicas"]
