import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym.baselines import FCFS, QBA
from qba_gym.traffic.traces import shared as shared_traces


def numbered(rows):
    """A trace whose prompt lengths tell its rows apart."""
    return pd.DataFrame(
        {
            "arrival": np.arange(rows) * 0.1 + 50,
            "prompt_tokens": np.arange(rows) % 4000 + 1,
            "response_tokens": 9,
        }
    )


def rows_of(seed, **workload):
    return (
        qba_gym.simulate(FCFS(), seed, workload={"trace": numbered(100), **workload}).requests[
            "prompt_tokens"
        ]
        - 1
    ).tolist()


def test_a_trace_is_replayed_whole_from_zero_at_its_own_pace():
    requests = qba_gym.simulate(FCFS(), workload={"trace": numbered(100)}).requests
    np.testing.assert_allclose(requests.iloc[:, :3], numbered(100) - [50, 0, 0], atol=1e-12)
    again = qba_gym.simulate(FCFS(), workload={"trace": requests}).requests
    assert again.equals(requests)


def test_consecutive_seeds_tile_the_split_without_overlap():
    windows = [rows_of(seed, requests=10, split=(0.4, 1)) for seed in range(42, 48)]
    assert sorted(windows) == [list(range(first, first + 10)) for first in range(40, 100, 10)]


def test_training_windows_vary_and_stay_in_their_split():
    windows = [rows_of(2**31 + seed, requests=10, split=(0, 0.4)) for seed in range(62)]
    assert {window[0] for window in windows} == set(range(31))


def test_a_window_larger_than_the_split_is_refused():
    with pytest.raises(ValueError, match=r"has 30 requests in split.*lower workload\.requests"):
        rows_of(1, requests=31, split=(0.7, 1))


def test_drops_and_clips_share_one_warning(tmp_path):
    numbered(100).assign(response_tokens=[0] + [9] * 99).to_csv(tmp_path / "log.csv")
    with pytest.warns(UserWarning, match="dropped 1 of 100.*10 of 99 requests clipped") as caught:
        run = qba_gym.simulate(FCFS(), workload={"trace": tmp_path / "log.csv", "max_tokens": 90})
    assert (len(caught), run.requests["prompt_tokens"].max()) == (1, 90)


@pytest.mark.parametrize("predictor", [{}, {"short_to_long": 0.5}])
def test_repeated_windows_are_not_independent_samples(predictor):
    keywords = {"workload": {"trace": numbered(100), "requests": 30, "rate": 3000}, "predictor": predictor}
    with pytest.warns(UserWarning, match="12 seeds repeat the same 3 window"):
        table = qba_gym.evaluate(QBA(), range(12), **keywords)
    with pytest.warns(UserWarning, match="counts as one sample"):
        cost = qba_gym.compare(table).iloc[0]
    assert cost["samples"] == 3
    assert cost["high"] - cost["mean"] == pytest.approx(
        4.302653 * table.groupby("window")["cost"].mean().sem()
    )
    assert table["cost"][11] == qba_gym.simulate(QBA(), 11, **keywords).metrics["cost"]


def test_an_edited_file_is_read_again(tmp_path):
    for rows in (5, 6):
        numbered(rows).to_csv(tmp_path / "log.csv")
        assert len(rows_of(1, trace=tmp_path / "log.csv")) == rows


def test_envs_and_workers_share_one_copy_of_a_large_trace(tmp_path, monkeypatch):
    numbered(600_000).to_csv(tmp_path / "large.csv")
    envs = [
        gym.make(
            "QBAServing-v0", scenario="paper", workload={"trace": tmp_path / "large.csv", "requests": 100}
        )
        for _ in range(2)
    ]
    first, second = (env._episodes.source.windows.trace.columns["arrival"] for env in envs)
    assert np.shares_memory(first, second)
    assert not first.flags.owndata

    sent = pickle.dumps(envs[0])
    assert len(sent) < 100_000
    shared_traces._open_file.cache_clear()  # as in a new process, which must map the trace and not parse it
    monkeypatch.setattr(shared_traces, "read_trace", None)
    np.testing.assert_equal(pickle.loads(sent).reset(seed=1), envs[1].reset(seed=1))
