"""With no options, a comparison shows the longest wait of all episodes, and calls a mean of P99s a mean."""

import pandas as pd
import pytest

import qba_gym
from qba_gym._display import figure
from qba_gym.baselines import FCFS, HRRN, QBA

SMALL = ["--requests", "300", "--seeds", "42-45"]


@pytest.fixture(scope="module")
def episodes():
    return qba_gym.evaluate({"fcfs": FCFS(), "qba": QBA()}, range(42, 46), workload={"requests": 300})


def assert_shows_the_worst(line, waits):
    assert figure(waits.max()) in line.split()
    assert figure(waits.mean()) != figure(waits.max()), "the episodes must tell the two apart"


def lines_of(policy, text):
    return [line for line in text.splitlines() if line.lower().split()[:1] == [policy]]


def test_compare_has_the_worst_episode_of_any_run_beside_the_mean():
    table = pd.DataFrame({"policy": "a", "run": [0, 0, 1, 1], "seed": [1, 2, 1, 2], "window": 0})
    values = [2, 9, None, 1]
    lower_is_better, higher_is_better = ["max_wait", "mine"], ["goodput", "tier_0_slo_attainment"]
    table = table.assign(**dict.fromkeys(lower_is_better + higher_is_better, pd.Series(values, dtype=float)))
    with pytest.warns(UserWarning, match="repeat the same trace window"):
        summary = qba_gym.compare(table).set_index("metric")
    assert summary["worst"].to_dict() == dict.fromkeys(lower_is_better, 9) | dict.fromkeys(
        higher_is_better, 1
    )
    assert set(summary["mean"]) == {4}


@pytest.mark.parametrize("command", ["evaluate", "sweep"])
def test_the_commands_print_the_worst_wait(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "200")
    saving = ["--csv"] if command == "evaluate" else ["--grid", "workload.rate=32", "--jobs", "1", "--out"]
    printed = cli(command, "fcfs", *SMALL, *saving, "rows.csv").stdout
    rows, [line] = pd.read_csv("rows.csv"), lines_of("fcfs", printed)
    assert_shows_the_worst(line, rows["max_wait"])
    assert figure(rows["p99_wait"].mean()) in line.split()
    headings = printed.partition("─")[0]
    assert "longest" in headings
    assert headings.count("mean") == 1 + headings.count("P99") == 5  # the other is the mean wait


def test_each_tier_has_its_own_worst_wait(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    tiers = ["--engine", "server=vllm,kv_capacity=20000,scheduling_policy=priority,base_time=0.01"]
    tiers += ["--workload", "rate=30,priorities.0=0.7,priorities.10=0.3"]
    printed = cli("evaluate", "fcfs", *SMALL, *tiers, "--csv", "rows.csv").stdout
    rows = pd.read_csv("rows.csv")
    for priority, line in zip((0, 10), lines_of("fcfs", printed)[1:], strict=True):
        assert_shows_the_worst(line, rows[f"tier_{priority}_max_wait"])


def test_scores_have_the_worst_wait(tmp_path):
    scores = qba_gym.score({"hrrn": HRRN()}, "paper-hard", out=tmp_path / "scores.md").set_index("policy")
    rows = qba_gym.evaluate({"hrrn": HRRN()}, scenario="paper-hard")
    assert scores["max_wait"]["hrrn"] == rows["max_wait"].max()
    assert scores["p99_ttft"]["hrrn"] == pytest.approx(rows["p99_ttft"].mean())
    text = (tmp_path / "scores.md").read_text()
    assert "| mean P99 TTFT | longest wait |" in text
    assert f"| {figure(rows['p99_ttft'].mean())} | {figure(rows['max_wait'].max())} |" in text


def test_the_plot_has_the_worst_wait_with_no_interval(episodes):
    [axis] = qba_gym.plot_comparison(episodes, "max_wait").axes
    fcfs, qba = (episodes[episodes["policy"] == name] for name in ("fcfs", "qba"))
    [point] = [line.get_xydata()[0] for line in axis.lines if line.get_label() == "qba"]
    assert point == pytest.approx([qba["max_wait"].max(), qba["long_p99_wait"].mean()])
    bars = [collection.get_segments()[0][:, 0].tolist() for collection in axis.collections]
    assert bars == [[rows["max_wait"].max()] * 2 for rows in (fcfs, qba)], "only upright ones"
    assert axis.lines[-2].get_xdata()[0] == fcfs["max_wait"].max(), "the reference's dotted line"
    assert axis.get_xlabel().startswith("Longest wait in any episode")
    assert axis.get_ylabel().startswith("Mean true-long P99 wait")


def test_the_plot_treats_a_tiers_metrics_alike(episodes):
    tiered = episodes.rename(columns={"max_wait": "tier_10_max_wait", "p99_ttft": "tier_10_p99_ttft"})
    [axis] = qba_gym.plot_comparison(tiered, "tier_10_max_wait", "tier_10_p99_ttft").axes
    assert axis.lines[0].get_xdata()[0] == episodes.query("policy == 'fcfs'")["max_wait"].max()
    assert axis.get_ylabel().startswith("Priority 10\nMean P99 time to first token")
