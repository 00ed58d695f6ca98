"""A timeline's bars and marks are the run's own times."""

import numpy as np
import pytest

import qba_gym
from qba_gym.baselines import PSF, QBA
from qba_gym.experiments.timeline import MAX_ROWS

SMALL = {"requests": 100, "rate": 200}
EVERYTHING = (0, 1e6)


def bars(axis, label):
    """The row, beginning and end of each."""
    paths = [path for bars in axis.collections if bars.get_label() == label for path in bars.get_paths()]
    corners = np.array([path.vertices[:4] for path in paths]).reshape(-1, 4, 2)
    return corners[:, :, 1].mean(axis=1).round().astype(int), corners[:, 0, 0], corners[:, 1, 0]


def marks(axis, label):
    return [point for line in axis.lines if line.get_label() == label for point in line.get_xydata()]


def test_bars_and_marks_are_the_runs_own():
    run = qba_gym.simulate(QBA(), workload=SMALL, engine={"kv_overflow": "preempt"})
    figure = run.plot_timeline()
    for axis, (_, requests) in zip(figure.axes, run.requests.groupby("true_long"), strict=True):
        times = requests[["arrival", "start", "first_token", "finish"]].to_numpy().T
        for step, phase in enumerate(["waiting", "prefill", "decode"]):
            np.testing.assert_array_equal(bars(axis, phase)[1:], times[step : step + 2])
        rows, begins, ends = bars(axis, "preempted")
        evicted = np.bincount(rows, ends - begins, len(requests))
        np.testing.assert_allclose(evicted, requests["time_evicted"], atol=1e-9)
        assert all(time == times[1, int(row)] for time, row in marks(axis, "promotion"))
        assert axis.get_xlim()[0] <= times.min() < times.max() < axis.get_xlim()[1]
        assert "preemptions" not in axis.get_xlabel()
    for label, metric in (("promotion", "promotions"), ("preemption", "preemptions")):
        assert sum(len(marks(axis, label)) for axis in figure.axes) == run.metrics[metric] > 0
        assert label in [text.get_text() for text in figure.legends[0].texts]


def test_a_large_episode_keeps_its_longest_wait_in_few_bars():
    qba, psf = qba_gym.simulate(QBA()), qba_gym.simulate(PSF())
    starved = psf.requests.loc[(psf.requests["start"] - psf.requests["arrival"]).idxmax()]
    figure = qba.plot_timeline(psf)
    [(start, end)] = {axis.get_xlim() for axis in figure.axes}
    assert start < starved["arrival"] < starved["finish"] < end < start + 2 * psf.metrics["max_wait"]
    assert [axis.texts[0].get_text() for axis in figure.axes[:2]] == [repr(QBA()), repr(PSF())]

    figure = qba.plot_timeline(psf, span=EVERYTHING)
    for run, column in ((qba, figure.axes[::2]), (psf, figure.axes[1::2])):
        waits = [np.subtract(*bars(axis, "waiting")[:0:-1]) for axis in column]
        assert max(map(len, waits)) <= MAX_ROWS
        assert max(map(max, waits)) == run.metrics["max_wait"]
    assert "the most delayed of every" in figure.axes[0].get_ylabel()
    assert len(marks(figure.axes[0], "brief")) == len(bars(figure.axes[0], "decode")[0])


def test_a_span_shows_the_requests_that_are_in_the_system():
    run = qba_gym.simulate(QBA())
    figure = run.plot_timeline(span=(20, 21))
    drawn = np.concatenate([bars(axis, "waiting")[1] for axis in figure.axes])
    assert sorted(drawn) == run.requests.query("arrival <= 21 and finish >= 20")["arrival"].tolist()
    assert figure.axes[0].get_xlim() == (20, 21)


def test_it_says_when_evictions_are_missing():
    run = qba_gym.simulate(
        QBA(), workload=SMALL, engine={"kv_overflow": "preempt", "kv_capacity": 4700, "kv_safety": 1}
    )
    assert run.metrics["preemptions"] > 100
    assert "100 of the run's preemptions are shown" in run.plot_timeline().axes[-1].get_xlabel()


def test_one_request_with_an_odd_name_draws():
    figure = qba_gym.simulate(QBA(), workload={"requests": 1}).plot_timeline(names=[r"$\frac$ " * 50])
    figure.draw_without_rendering()
    [axis] = figure.axes
    assert len(bars(axis, "decode")[0]) == 1


def test_bad_input_is_refused():
    run = qba_gym.simulate(QBA(), workload=SMALL)
    for span in (5, (2, 1), (0, np.nan), (0, np.inf), "12", (1, 2, 3), (None, 1)):
        with pytest.raises(ValueError, match="a later end"):
            run.plot_timeline(span=span)
    for others, options, message in [
        ([], {"span": (1e4, 1e5)}, "choose another span between"),
        ([(1, 2)], {}, "give runs"),
        ([run], {"names": "ab"}, "a name for each run"),
        ([qba_gym.simulate(QBA(), seed=1, workload=SMALL)], {}, "different requests"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.plot_timeline(*others, **options)


def test_the_command_saves_and_keeps_an_existing_file(cli, tmp_path):
    command = ["timeline", "psf", "qba:k=3", "--requests", "50", "--seed", "7", "--out", "t.svg"]
    (tmp_path / "t.svg").write_text("mine")
    assert "already exists" in cli(*command).stderr
    assert (tmp_path / "t.svg").read_text() == "mine"
    assert cli(*command, "--overwrite", "--span", "0,9").returncode == 0
    longest = qba_gym.simulate(QBA(k=3), 7, workload={"requests": 50}).metrics["max_wait"]
    for text in ("PSF", "QBA(k=3)", f"max wait here: {longest:.3g} s"):
        assert text in (tmp_path / "t.svg").read_text()
