"""Tables and pictures of sessions."""

from pathlib import Path

import pandas as pd
import pytest
from scenarios import SMALL_CACHE, agent_sessions

import qba_gym
from qba_gym._checks import InputError
from qba_gym.baselines import FCFS, QBA
from qba_gym.experiments.grid import Plan

TRACE = agent_sessions(100)
POLICIES = {"FCFS": FCFS(), "QBA": QBA()}
GRID = {"workload.concurrency": [12, 2, 6]}


def swept(grid=GRID, **others):
    workload = {"trace": TRACE, "requests": 500}
    return qba_gym.sweep(POLICIES, grid, workload=workload, engine=SMALL_CACHE, jobs=1, **others)


def run_of(policy, timeout=7, **others):
    workload = {"trace": TRACE[:120], "concurrency": 12, "timeout": timeout}
    return qba_gym.simulate(policy, workload=workload, engine=SMALL_CACHE, **others)


@pytest.fixture
def options(cli):
    TRACE.to_csv("turns.csv", index=False)
    return (
        "--trace",
        "turns.csv",
        "--engine",
        ",".join(f"{key}={value}" for key, value in SMALL_CACHE.items()),
    )


def test_a_sweep_is_drawn_with_mean_throughput_and_the_worst_ttft_of_all_episodes():
    table = swept()
    assert table["window"].nunique() == 2
    axes = qba_gym.plot_comparison(table, "workload.concurrency").axes
    for axis, metric, how in zip(axes, ("turns_per_hour", "max_ttft"), ("mean", "max"), strict=True):
        expected = table.groupby(["policy", "workload.concurrency"])[metric].agg(how)
        assert axis.get_xlabel() == "Sessions in flight"
        assert [line.get_label() for line in axis.lines] == [*POLICIES]
        for line in axis.lines:
            assert list(line.get_xdata()) == [2, 6, 12]
            assert list(line.get_ydata()) == pytest.approx(list(expected[line.get_label()]))


def test_a_policys_settings_get_a_line_each():
    table = swept({"workload.concurrency": [2, 6], "policy.k": [1, 9]})
    [axis] = qba_gym.plot_comparison(table, "workload.concurrency", "cost", against="FCFS").axes
    assert [line.get_label() for line in axis.lines] == ["FCFS", "QBA, k=1", "QBA, k=9"]
    assert len(axis.collections) == 3
    with pytest.raises(InputError, match="give that as x"):
        qba_gym.plot_comparison(table)


def test_an_interrupted_sweep_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "table", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            swept(out=tmp_path / "sweep.csv")
    assert (tmp_path / "sweep.csv.unfinished").exists()
    pd.testing.assert_frame_equal(swept(out=tmp_path / "sweep.csv"), swept())


def test_too_few_sessions_for_those_in_flight():
    with pytest.warns(UserWarning, match="only 50 session.* over 12 in flight"):
        swept({"workload.concurrency": [13]})
    with pytest.warns(UserWarning, match="only 100 session.* over 25 in flight"):
        qba_gym.evaluate(FCFS(), workload={"trace": TRACE, "concurrency": 26}, engine=SMALL_CACHE)


def test_the_printed_table(cli, options):
    done = cli("evaluate", "fcfs", "qba", *options, "--workload", "concurrency=12", "--plot", "plane.png")
    assert "traffic: sessions, trace=" in done.stderr
    assert "predictor: classes by cache" in done.stderr
    assert "an hour" in done.stdout
    assert "worst" in done.stdout
    assert "lost" not in done.stdout
    assert "lost" in cli("evaluate", "fcfs", *options, "--workload", "concurrency=12,timeout=3").stdout


def test_the_command_draws_a_sweep(cli, options):
    command = "sweep", "fcfs", *options, "--jobs", 1, "--plot", "lines.svg"
    assert "one setting of the scenario" in cli(*command).stderr
    command += "--grid", "workload.concurrency=2,4"
    assert "Did you mean 'cost'" in cli(*command, "--plot-metrics", "cots").stderr
    assert cli(*command).returncode == 0
    assert "Sessions in flight" in Path("lines.svg").read_text()


def test_a_timeline_has_each_runs_own_turns_and_no_lost_ones():
    runs = [run_of(policy) for policy in POLICIES.values()]
    assert list(runs[0].requests["session"]) != list(runs[1].requests["session"])
    axes = runs[0].plot_timeline(runs[1]).axes
    for column, run in enumerate(runs):
        bars = sum(len(axis.collections[0].get_paths()) for axis in axes[column::2])
        assert bars == 120 - run.metrics["lost_turns"] < 120


def test_lost_turns_put_no_load_on_a_replica():
    run = run_of(FCFS(), 3, fleet={"replicas": 2})
    sent = run.requests.query("outcome != 'lost'")
    assert len(sent) < 120
    loads = run.plot_replicas(span=(0, 240)).axes[0].images[0].get_array()  # in bins of a second
    assert loads.sum() == pytest.approx((sent["finish"] - sent["arrival"]).fillna(3).sum())


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_names_stay_text(kind, tmp_path):
    getattr(TRACE[:30], f"to_{kind}")(path := tmp_path / f"turns.{kind}", index=False)
    run = qba_gym.simulate(FCFS(), workload={"trace": path, "concurrency": 1}, engine=SMALL_CACHE)
    run.sessions.to_parquet(tmp_path / "sessions.parquet")
    assert list(pd.read_parquet(tmp_path / "sessions.parquet")["session"]) == ["000", "001", "002"]
