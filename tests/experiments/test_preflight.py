"""What would stop a run, or spoil it without a word, is found before the work."""

import itertools
import json
import os
import subprocess
import sys
import tracemalloc
import warnings

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym.baselines import FCFS, QBA, ShortestPredicted
from qba_gym.engine.simulator import Simulator
from qba_gym.experiments import grid

SMALL = {"workload": {"requests": 50}}


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(Simulator, "load", lambda *_: pytest.fail("an episode began"))


def log(rows):
    return pd.DataFrame({"arrival": np.arange(rows) * 0.1, "prompt_tokens": 10, "response_tokens": 9})


@pytest.fixture
def one_too_large(tmp_path):
    trace = log(2000)
    trace.loc[1234, "prompt_tokens"] = 7000
    trace.to_csv(tmp_path / "log.csv", index=False)
    return {"trace": tmp_path / "log.csv", "requests": 100, "max_tokens": None}


@pytest.mark.parametrize(
    "run",
    [
        lambda workload, _: qba_gym.evaluate(QBA(), range(20), scenario="paper", workload=workload),
        lambda workload, _: qba_gym.sweep(
            QBA(), None, range(20), jobs=1, scenario="paper", workload=workload
        ),
        lambda workload, _: qba_gym.capacity(
            QBA(), scenario="paper", workload=workload, objective={"slo": {"ttft": 1}}
        ),
        lambda workload, _: gym.make("QBAServing-v0", scenario="paper", workload=workload).reset(seed=0),
        lambda workload, out: qba_gym.agents.train(out=out, scenario="paper", workload=workload),
    ],
    ids=["evaluate", "sweep", "capacity", "env", "train"],
)
def test_a_request_that_cannot_fit_is_named_by_its_row(one_too_large, tmp_path, no_work, run):
    with pytest.raises(ValueError, match=r"log\.csv.* request 1234 \(prompt 7,000.*never fit"):
        run(one_too_large, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_request_that_no_episode_takes_does_no_harm(one_too_large):
    qba_gym.evaluate(QBA(), [0], scenario="paper", workload=one_too_large)
    gym.make("QBAServing-v0", scenario="paper", workload=one_too_large | {"split": (0, 0.6)}).reset(seed=0)


def test_a_last_grid_point_that_cannot_run_is_named_and_leaves_nothing(tmp_path, no_work):
    with pytest.raises(ValueError, match=r"grid point engine\.kv_capacity=100: seed 42: .*never fit"):
        qba_gym.sweep(QBA(), {"engine.kv_capacity": [9000, 100]}, out=tmp_path / "t.csv", jobs=1, **SMALL)
    assert not list(tmp_path.iterdir())


def test_training_refuses_a_generator_that_would_overfill_the_cache_in_the_end(tmp_path, no_work):
    with pytest.raises(ValueError, match=r"longest generated request .*never fit"):
        qba_gym.agents.train(out=tmp_path / "run", engine={"kv_capacity": 5000})


def test_a_rule_that_lacks_predictions_is_refused_before_any_other_runs(cli, no_work):
    with pytest.raises(ValueError, match="needs predicted lengths"):
        qba_gym.evaluate([FCFS(), ShortestPredicted()])
    with pytest.raises(ValueError, match="log_error=None: ShortestPredicted needs"):
        qba_gym.sweep([FCFS(), ShortestPredicted()], {"predictor.log_error": [0.5, None]}, jobs=1)
    for command in ("evaluate", "timeline", "sweep", "capacity --slo ttft=1"):
        assert "needs predicted lengths" in cli(*command.split(), "qba:tuned", "shortest-predicted").stderr


@pytest.mark.parametrize("values", [range(1, 10**12), range(1, 10**30), itertools.count(1)])
def test_a_vast_grid_is_never_listed(monkeypatch, values):
    monkeypatch.setattr(grid, "_cell", None)
    with pytest.raises(ValueError, match="smaller grid"):
        qba_gym.sweep(QBA(), {"policy.k": values})
    with pytest.raises(ValueError, match="smaller grid"):
        qba_gym.tune(QBA(), {"k": values})


def test_a_vast_range_on_the_command_line_is_called_that(cli):
    assert "smaller grid" in cli("sweep", "--grid", f"policy.k=1:{10**12}").stderr


def test_a_sweep_holds_one_copy_of_a_dataframe():
    workload, peaks = {"trace": log(50_000), "requests": 20}, []
    for points in (1, 1, 20):  # the first pays for imports
        tracemalloc.start()
        qba_gym.sweep(FCFS(), {"workload.rate": range(1, points + 1)}, [1], jobs=1, workload=workload)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 4 * workload["trace"].memory_usage().sum()


def test_a_sweep_runs_under_joblibs_multiprocessing_backend():
    arguments = (QBA(), {"workload.rate": [40, 80]}, [1])
    with joblib.parallel_config(backend="multiprocessing"):
        table = qba_gym.sweep(*arguments, jobs=2, **SMALL)
    pd.testing.assert_frame_equal(table, qba_gym.sweep(*arguments, jobs=1, **SMALL))


def test_the_command_explains_a_disabled_jit_in_one_line():
    command = [sys.executable, "-m", "qba_gym", "evaluate", "--seeds", "1"]
    done = subprocess.run(
        command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    assert done.stderr.endswith("unset NUMBA_DISABLE_JIT\n")


@pytest.mark.parametrize("function", [lambda p: p > 150, lambda p: (p > 150) * 1, lambda p: p / (p + 150)])
def test_a_predictor_of_labels_or_probabilities_is_refused(function):
    with pytest.raises(ValueError, match="must return response lengths"):
        qba_gym.simulate(QBA(), predictor={"function": function}, **SMALL)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({"workload": {"concurrency": 9, "drift": 0.5}}, "drift has no effect in a closed loop"),
        ({"workload": {"drift_period": 5}}, "drift_period has no effect without"),
        ({"workload": {"long_tokens": 9, "long_quantile": 0.5}}, "long_quantile has no effect"),
        ({"objective": {"measure": "slo", "slo": {"ttft": 1}, "tail_power": 3}}, "tail_power has no effect"),
        ({"workload": {"trace": log(9).assign(predicted_tokens=0.5)}}, "all from 0 to 1"),
        ({"predictor": {"function": np.log}}, "not classes or logarithms"),
    ],
)
def test_a_setting_that_does_not_do_what_it_seems_to_is_pointed_out(scenario, message):
    with pytest.warns(UserWarning, match=message):
        qba_gym.simulate(QBA(), **scenario)


def test_settings_that_apply_bring_no_warning():
    with warnings.catch_warnings(action="error"):
        qba_gym.simulate(QBA(), scenario="drifting", workload={"requests": 50, "drift_period": 5})


def test_capacity_holds_the_limits_of_both_options(cli):
    quick = ["capacity", "qba", "--requests", "50", "--seeds", "1", "--json"]
    done = cli(*quick, "--objective", "slo.tpot=0.00001", "--slo", "ttft=0.5", "--rate", "9")
    assert json.loads(done.stdout)[0]["rate"] is None
    assert "workload.rate has no effect" in done.stderr
    assert "ttft is given twice" in cli(*quick, "--objective", "slo.ttft=1", "--slo", "ttft=2").stderr


@pytest.mark.parametrize("name", ["p99.9_wait", "wait.p999", 7])
def test_compare_takes_any_numeric_column_as_a_metric(name):
    table = qba_gym.evaluate({"a": QBA(), "b": FCFS()}, range(3), **SMALL)
    table[name] = table["max_wait"]
    summary = qba_gym.compare(table, against="a").set_index(["metric", "policy"])
    pd.testing.assert_frame_equal(summary.loc[name], summary.loc["max_wait"])


def test_compare_still_groups_by_a_users_own_dotted_setting():
    table = qba_gym.evaluate({"a": QBA(), "b": FCFS()}, range(3), **SMALL)
    both = pd.concat([table.assign(**{"my.gpus": gpus, "p99.9_wait": table["max_wait"]}) for gpus in (1, 2)])
    summary = qba_gym.compare(both, against="a").query("metric == 'p99.9_wait'")
    assert summary["my.gpus"].tolist() == [1, 1, 2, 2]
