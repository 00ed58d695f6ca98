"""The comparison plot shows what `compare` found, and `compare`'s result prints whole."""

import io
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import qba_gym
from qba_gym.engine.metrics import METRICS, SLO_METRICS
from qba_gym.experiments.plots import AXIS_LABELS

LUCK, NOISE = np.array([1.0, 30, 8, 70]), np.array([0.01, -0.01, 0.02, -0.02])


def table_of(**offsets):
    """Workloads differ greatly, and each policy is almost exactly its offset above the luck."""
    columns = lambda offset: dict.fromkeys(METRICS + SLO_METRICS, LUCK + offset * (1 + NOISE))  # noqa: E731
    parts = [pd.DataFrame({"policy": name, "seed": range(4), **columns(by)}) for name, by in offsets.items()]
    return pd.concat(parts, ignore_index=True)


def points(figure):
    return {
        line.get_label(): line.get_xydata() for line in figure.axes[0].lines if line.get_marker() != "None"
    }


def test_bars_are_the_paired_intervals():
    table = table_of(mine=2, base=0).assign(goodput=lambda rows: 3 * rows["cost"])
    figure = qba_gym.plot_comparison(table, "cost", "goodput", against="base", confidence=0.9)
    mean, paired = LUCK.mean(), np.array(stats.ttest_1samp(2 * (1 + NOISE), 0).confidence_interval(0.9))
    np.testing.assert_allclose(points(figure)["mine"], [[mean + 2, 3 * (mean + 2)]])
    across, upright, *own = (bars.get_segments()[0] for bars in figure.axes[0].collections)
    np.testing.assert_allclose(across[:, 0], mean + paired)
    np.testing.assert_allclose(upright[:, 1], 3 * (mean + paired))
    np.testing.assert_allclose(own, np.broadcast_to([mean, 3 * mean], (2, 2, 2)))
    assert figure.get_suptitle() == "Change from base, with paired 90% intervals over 4 workloads"

    figure.draw_without_rendering()
    axis = figure.axes[0]
    np.testing.assert_allclose(axis.child_axes[0].get_xlim(), 100 * (np.array(axis.get_xlim()) / mean - 1))
    assert axis.get_xlabel().endswith("lower is better")
    assert axis.get_ylabel() == "Goodput (requests/s); higher is better"


def test_every_metric_has_its_own_label():
    assert len({AXIS_LABELS[metric] for metric in METRICS + SLO_METRICS}) == len(METRICS + SLO_METRICS)


def test_odd_tables_still_draw():
    table = table_of(**{r"_$\frac$": 0, "sjf": 1}).query("seed == 0")
    table = table.assign(oracle=[False, True], cost=[0, np.nan], **{"$own_$": 1.0})
    figure = qba_gym.plot_comparison(table, "cost", "$own_$")
    assert pickle.loads(pickle.dumps(figure))._repr_png_().startswith(b"\x89PNG")
    assert list(points(figure)) == ["\u200a_\\$\\frac\\$", "sjf (oracle) (undefined)"]
    assert figure.axes[0].get_ylabel() == r"\$own_\$"
    assert "interval" not in figure.get_suptitle()


def test_a_swept_policy_has_a_labelled_point_for_each_setting():
    swept = [table_of(qba=k).assign(**{"policy.k": k}) for k in (2, 5)]
    figure = qba_gym.plot_comparison(pd.concat([table_of(fcfs=0), *swept]))
    np.testing.assert_allclose(points(figure)["qba"][:, 0] - LUCK.mean(), [2, 5])
    assert [text.get_text() for text in figure.axes[0].texts] == ["k=2", "k=5"]


def labels(figure):
    return [text.get_text() for text in figure.axes[0].texts]


@pytest.mark.parametrize(
    "names",
    [
        [repr(qba_gym.baselines.QBA(k=k)) for k in (10, 2, 5)],
        ["QBA(k=10)", "QBA(k=2)", "QBA"],
        ["qba:k=10", "qba:k=2", "qba:k=5"],
    ],
)
def test_one_rules_settings_are_one_line_in_their_order(names):
    others = {"agent": 0, "qba": 1, "QBA(k=3) tuned": 3, "QBA(k=7, gamma=0.9)": 4, "QBA(mine)": 6}
    figure = qba_gym.plot_comparison(table_of(**dict(zip(names, (10, 2, 5), strict=True)), **others))
    assert [text.get_text() for text in figure.legends[0].texts] == ["QBA", *others]
    np.testing.assert_allclose(points(figure)["QBA"][:, 0] - LUCK.mean(), [2, 5, 10])
    assert [line.get_linestyle() for line in figure.axes[0].lines[:2]] == ["-", "None"]
    assert labels(figure) == ["k=2", "k=5", "k=10"]


def test_a_sweep_is_compared_with_what_was_not_swept_or_else_its_first_setting():
    swept = pd.concat(table_of(qba=k).assign(**{"policy.k": k}) for k in (2, 5))
    assert "from agent," in qba_gym.plot_comparison(pd.concat([swept, table_of(agent=0)])).get_suptitle()
    assert "from qba (k=2)," in qba_gym.plot_comparison(swept).get_suptitle()
    assert "from qba (k=5)," in qba_gym.plot_comparison(swept, against="qba (k=5)").get_suptitle()
    with pytest.raises(ValueError, match=r"compare against one, from 'qba \(k=2\)'"):
        qba_gym.plot_comparison(swept, against="qba")


def test_a_grid_of_two_settings_has_a_line_along_the_longer():
    grid = itertools.product((0.8, 0.9), (1, 2, 3))
    table = pd.concat(table_of(QBA=k * g).assign(**{"policy.gamma": g, "policy.k": k}) for g, k in grid)
    drawn = points(qba_gym.plot_comparison(table))
    assert {name: len(each) for name, each in drawn.items()} == {"QBA": 3, "QBA (gamma=0.9)": 3}


def test_labels_of_crowded_settings_do_not_overlap():
    offsets = {1: 0, 2: 0.2, 3: 0.4, 4: 0.6, 30: 10, 100: 10, 1000: 10}
    figure = qba_gym.plot_comparison(table_of(**{f"QBA(k={k})": by for k, by in offsets.items()}))
    assert labels(figure) == ["k=1", "k=2", "k=3", "k=4", "k=30 to 1000"]
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


def test_the_sweep_command_plots_a_frontier(cli, tmp_path):
    quick = ["qba", "fcfs", "--grid", "policy.k=1,9", "--requests", 200, "--seeds", "1-2", "--jobs", 1]
    assert "two metrics" in cli("sweep", *quick, "--plot", "p.svg", "--plot-metrics", "cost").stderr
    assert cli("sweep", *quick, "--plot", "p.svg", "--plot-metrics", "cost,max_wait").returncode == 0
    assert "Change from FCFS" in (tmp_path / "p.svg").read_text()


def test_what_cannot_be_plotted_is_refused():
    table = table_of(a=0, b=1)
    rates = pd.concat(table.assign(**{"workload.rate": rate}) for rate in (28, 32))
    for arguments, message in [
        ((table, "cots"), "Did you mean 'cost'"),
        ((table.drop(columns="goodput"), "goodput"), "needs an SLO"),
        ((qba_gym.compare(table),), "needs a table from qba_gym.evaluate"),
        ((rates,), "several values of workload.rate"),
    ]:
        with pytest.raises(ValueError, match=message):
            qba_gym.plot_comparison(*arguments)


def test_the_command_plots_the_chosen_metrics(cli, tmp_path):
    quick = ["--requests", "200", "--seeds", "1-4"]
    cli("evaluate", "psf", "qba", *quick, "--plot", "p.svg", "--plot-metrics", "p99_ttft,throughput")
    picture = (tmp_path / "p.svg").read_text()
    for text in (
        "Change from QBA",
        "Mean P99 time to first token (s); lower",
        "Throughput (tokens/s); higher",
    ):
        assert text in picture


def test_a_summary_prints_whole_and_stays_a_data_frame():
    name = "a long name " * 8 + "ends"
    summary = qba_gym.compare(table_of(a=0, b=1, **{name: 2}), "a")
    with pd.option_context("display.max_rows", 4, "display.max_columns", 4):
        for shown in (
            summary,
            summary.query("metric != 'cost'").round(2),
            pickle.loads(pickle.dumps(summary)),
        ):
            assert len(str(shown).splitlines()) == len(shown) + 1
            for text in (str(shown), shown._repr_html_()):
                assert "..." not in text
                assert all(word in text for word in (name, *shown.columns))
        assert "..." in str(pd.DataFrame(summary))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(summary)), summary)
    pd.testing.assert_frame_equal(summary, pd.read_parquet(io.BytesIO(summary.to_parquet())))
    assert summary.to_csv() == pd.DataFrame(summary).to_csv()
