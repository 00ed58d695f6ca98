import functools
import os
import re
import signal
import subprocess
import sys

import pandas as pd
import pytest

import qba_gym
from qba_gym.baselines import AA, FCFS, QBA, Priority
from qba_gym.envs import FlatAction
from qba_gym.experiments.playing import measure_all
from qba_gym.experiments.workers import run_tasks
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

SMALL = {"workload": {"requests": 100}}
GRID = {"workload.rate": [40, 80], "policy.k": [1, 9]}
KILLED_AFTER_THREE_TASKS = """
import signal
from qba_gym.cli import main
from qba_gym.experiments.journal import Journal

def add(self, task, results, add=Journal.add):
    add(self, task, results)
    if task == 2:
        signal.raise_signal(signal.SIGKILL)

Journal.add = add
main()
"""


def dies_once(marker, parent=os.getpid()):  # noqa: B008
    """FCFS, except that the first worker to run it is killed."""

    def score(waiting, now):
        if os.getpid() != parent and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return waiting.wait

    return Priority(score)


def test_a_sweep_is_evaluate_at_each_point():
    table = qba_gym.sweep({"qba": QBA(gamma=0.5), "fcfs": FCFS()}, GRID, range(30), jobs=1, **SMALL)
    assert table.columns[:5].tolist() == ["policy", "workload.rate", "policy.k", "seed", "cost"]
    assert len(table) == 2 * 3 * 30
    point = table[(table["workload.rate"] == 80) & (table["policy.k"] == 9)].drop(columns=list(GRID))
    expected = qba_gym.evaluate({"qba": QBA(9, 0.5)}, range(30), workload={"requests": 100, "rate": 80})
    pd.testing.assert_frame_equal(point.reset_index(drop=True), expected)
    costs = qba_gym.compare(table, against="fcfs").query("metric == 'cost'")
    assert costs["difference"].iloc[4] == pytest.approx(costs["mean"].iloc[4] - costs["mean"].iloc[5])


def test_scenarios_and_slo_limits_are_axes_too():
    grid = {"scenario": ["paper", "bursty"], "objective.slo.ttft": [0.001, 100]}
    table = qba_gym.sweep(QBA(), grid, [1], jobs=1, **SMALL)
    assert table["slo_attainment"].tolist() == [0, 1, 0, 1]
    assert table["cost"][0] == table["cost"][1] != table["cost"][2]


@pytest.mark.release
def test_serial_joblib_and_dask_agree_even_if_a_worker_dies(tmp_path):
    from distributed import LocalCluster

    trace = tmp_path / "trace.csv"
    qba_gym.simulate(QBA()).requests.iloc[:, :3].to_csv(trace, index=False)

    def run(marker, **workers):
        policies = {"qba": QBA(), "ppo": qba_gym.agents.load("ppo-k"), "mine": dies_once(tmp_path / marker)}
        return qba_gym.sweep(policies, GRID, range(50), workload={"trace": trace, "requests": 100}, **workers)

    serial = run("serial", jobs=1)
    pd.testing.assert_frame_equal(run("joblib", jobs=2), serial, check_exact=True)
    loopback = {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(
        n_workers=2, threads_per_worker=1, local_directory=tmp_path / "scratch", **loopback
    ) as cluster:
        pd.testing.assert_frame_equal(
            run("dask", cluster=cluster.scheduler_address), serial, check_exact=True
        )
    assert (tmp_path / "joblib").exists()
    assert (tmp_path / "dask").exists()


@pytest.mark.filterwarnings("error")
def test_a_worker_plays_a_wrapped_agent_without_the_trace_or_its_warnings(tmp_path):
    trace = tmp_path / "trace.csv"
    qba_gym.simulate(QBA(), **SMALL).requests.iloc[:, :3].to_csv(trace, index=False)
    with pytest.warns(UserWarning, match="clipped"):
        source = Source(resolve(workload={"trace": trace, "requests": 50, "max_tokens": 100}))
    narrowed, seen = source.narrowed_to([1, 2]), []
    trace.unlink()

    def noting(env):
        seen.extend([env.unwrapped.scenario, env.spec.kwargs["scenario"]])
        return env

    agent = qba_gym.Agent(lambda _: 0, wrappers=[noting, FlatAction])
    played, expected = measure_all([agent, FCFS()], narrowed, [1, 2])
    assert played == expected
    assert seen == [narrowed.scenario] * 4


@pytest.mark.release
def test_a_killed_sweep_keeps_its_work_and_resumes_only_under_the_same_settings(tmp_path):
    out, journal = tmp_path / "table.parquet", tmp_path / "table.parquet.unfinished"
    command = [
        "sweep",
        "qba",
        "--grid",
        "workload.rate=20:40",
        "--seeds",
        "0-49",
        "--jobs",
        "1",
        "--out",
        out,
    ]
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_THREE_TASKS, *command])
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    # A marked result shows that finished work is read back, and half a line that a kill can cut one.
    journal.write_text(
        re.sub(r'"preemptions": \d+', '"preemptions": 777', journal.read_text(), count=1)
        + '{"task": 40, "res'
    )

    arguments = ({"QBA": QBA()}, {"workload.rate": range(20, 41)}, range(50))
    for other in [({"QBA": QBA(4)}, *arguments[1:]), (*arguments[:2], range(51))]:
        with pytest.raises(ValueError, match="unfinished sweep with other"):
            qba_gym.sweep(*other, out=out)
    with pytest.raises(ValueError, match="unfinished sweep with other"):
        qba_gym.sweep(*arguments, out=out, engine={"jitter": 0.1})
    resumed, fresh = qba_gym.sweep(*arguments, out=out, jobs=1), qba_gym.sweep(*arguments, jobs=1)
    fresh.loc[0, "preemptions"] = 777
    pd.testing.assert_frame_equal(resumed, fresh, check_exact=True)
    pd.testing.assert_frame_equal(pd.read_parquet(out), fresh, check_exact=True)
    assert [path.name for path in tmp_path.iterdir()] == [out.name]
    with pytest.raises(ValueError, match="already exists"):
        qba_gym.sweep(*arguments, out=out)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"grid": {"rate": [1]}}, "as 'workload.rate'"),
        ({"grid": {"workload.rat": [1]}}, "Did you mean 'workload.rate'"),
        ({"grid": {"workload.rate": 30}}, "list of values"),
        ({"grid": {"workload.rate": [30, 30]}}, "each once"),
        ({"grid": {"workload.rate": [30, -1]}}, "workload.rate = -1"),
        ({"grid": {"policy.k": [1]}}, "none of these policies"),
        ({"grid": {"workload.rate": range(1, 10**6)}}, "smaller grid"),
        ({"out": "table.xlsx"}, ".csv or .parquet"),
        ({"jobs": 0}, "jobs must be"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_runs(keywords, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.sweep(AA(), **keywords)


def test_a_name_stays_text_in_a_spreadsheet(tmp_path):
    qba_gym.sweep({"=1+1": QBA()}, seeds=[1], out=tmp_path / "table.csv", **SMALL)
    assert (tmp_path / "table.csv").read_text().splitlines()[1].startswith("'=1+1,1,")


@pytest.mark.filterwarnings("ignore:its times are extrapolated")
def test_a_workers_warnings_reach_the_caller(capfd):
    far_from_the_fit = {"scenario": "vllm-rtx4090-llama31-8b", "engine": {"token_budget": 256}, **SMALL}
    with pytest.warns(UserWarning, match="outside the engine's calibration"):
        qba_gym.sweep({"fcfs": FCFS()}, {"workload.rate": [1, 2]}, [1], jobs=2, **far_from_the_fit)
    assert "calibration" not in capfd.readouterr().err


@pytest.mark.release
def test_a_cluster_whose_workers_die_gives_a_message():
    import dask
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "silence_logs": 100}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, **local, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        pytest.raises(OSError, match=r"the cluster lost its workers.* resumes"),
    ):
        list(run_tasks({0: functools.partial(os._exit, 1)}, None, cluster.scheduler_address))
