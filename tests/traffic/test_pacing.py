"""A schedule and a drift, on each kind of traffic."""

import numpy as np
import pandas as pd
import pytest
from scenarios import random_sessions

import qba_gym
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve


def steady(count=1201):
    return pd.DataFrame({"arrival": np.arange(count, dtype=float), "prompt_tokens": 10, "response_tokens": 2})


def arrivals(seed=42, scenario=None, **workload):
    return qba_gym.simulate(FCFS(), seed, scenario=scenario, workload=workload).requests["arrival"].to_numpy()


@pytest.mark.parametrize(
    ("schedule", "counts"),
    [
        ([(0, 1), (100, 2.5), (200, 1)], [100, 250, 100]),
        ([(100, 3)], [100, 300, 300]),
        ([(0, 0.5), (100, 0), (200, 4)], [50, 0, 400]),
        ([], [100, 100, 100]),
    ],
)
def test_a_schedule_multiplies_the_pace_from_each_second_on(schedule, counts):
    times = arrivals(trace=steady(), schedule=schedule)
    assert np.histogram(times, np.arange(4) * 100 - 1e-6)[0].tolist() == counts
    assert len(times) == 1201


def test_it_multiplies_a_rate_and_a_load_and_leaves_the_requests_alone():
    for workload in ({"rate": 20}, {"load": 0.5}, {"trace": steady(300), "rate": 2}):
        plain, doubled = (
            qba_gym.simulate(FCFS(), workload=workload | {"requests": 300, "schedule": schedule}).requests
            for schedule in (None, [(0, 2)])
        )
        np.testing.assert_allclose(doubled["arrival"], plain["arrival"] / 2)
        assert doubled["prompt_tokens"].equals(plain["prompt_tokens"])


@pytest.mark.parametrize("pace", [{"schedule": [(0, 0.25)]}, {"drift": 0.9, "drift_period": 5}])
def test_sessions_start_at_the_new_pace_and_think_as_before(pace):
    trace = random_sessions(0)
    plain, paced = (qba_gym.simulate(FCFS(), workload={"trace": trace, **each}) for each in ({}, pace))
    starts = [run.sessions.set_index("session")["arrival"].sort_index() for run in (plain, paced)]
    assert not np.allclose(*starts)
    assert "drift" in pace or np.allclose(4 * starts[0], starts[1])
    assert paced.sessions["think_time"].sum() == pytest.approx(trace["think"].sum())


def test_a_trace_drifts_with_a_phase_for_each_seed():
    workload = {"trace": steady(), "drift": 0.5, "drift_period": 100}
    gaps = np.diff(arrivals(**workload))
    assert (gaps.min(), gaps.mean(), gaps.max()) == pytest.approx((0.5, 1, 1.5), abs=0.01)
    assert not np.allclose(gaps, np.diff(arrivals(43, **workload)))
    assert len(qba_gym.evaluate(FCFS(), workload=workload | {"trace": steady(20)})) == 100


def test_a_presets_schedule_stays_with_its_own_traffic_and_survives_a_file(tmp_path):
    own = resolve("sessions-shifting")
    own.save(tmp_path / "own.toml")
    assert resolve(tmp_path / "own.toml").workload.schedule == own.workload.schedule != None  # noqa: E711
    assert resolve(own, workload={"rate": 0.001}).workload.schedule == own.workload.schedule
    assert resolve(own, workload={"trace": steady()}).workload.schedule is None
    assert resolve(own, workload={"concurrency": 4}).workload.schedule is None


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"schedule": [1, 2]}, "pairs of a second"),
        ({"schedule": [(0, -1)]}, "pairs of a second"),
        ({"schedule": [(0, float("nan"))]}, "pairs of a second"),
        ({"schedule": [(0, 1, 2)]}, "pairs of a second"),
        ({"schedule": [(1, 0), (1, 300)]}, "earliest first"),
        ({"schedule": [(0, 1), (10, 0)]}, "must be above 0"),
        ({"schedule": [(0, 2)], "concurrency": 3}, "closed loop"),
    ],
)
def test_a_bad_schedule_is_refused(workload, message):
    with pytest.raises(ValueError, match=message):
        resolve(workload=workload)


def test_the_command_line_takes_a_schedule(cli, tmp_path):
    done = cli(
        "evaluate",
        "fcfs",
        "--requests",
        50,
        "--seeds",
        42,
        "--workload",
        "schedule=[[0,1],[0.5,3]]",
        "--csv",
        "a.csv",
    )
    assert done.returncode == 0, done.stderr
    run = qba_gym.simulate(FCFS(), workload={"requests": 50, "schedule": [(0, 1), (0.5, 3)]})
    assert pd.read_csv(tmp_path / "a.csv")["cost"].item() == pytest.approx(run.metrics["cost"])
