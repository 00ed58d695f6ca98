"""`subject_to` chooses among the settings that meet its limits."""

import json
import math

import pytest

import qba_gym
from qba_gym.baselines import QBA
from qba_gym.experiments.limits import check_limits, closest, excess
from qba_gym.scenario import resolve

SMALL = {"workload": {"requests": 400, "rate": 60}}
KS, SEEDS = [1, 2, 4, 1000], range(1000, 1004)
COMMAND = ["tune", "--grid", "k=1,2,4,1000", "--seeds", "1000-1003", "--requests", 400, "--rate", 60]


def tuned(metric="mean_wait", **keywords):
    return qba_gym.tune(QBA, {"k": KS}, metric=metric, seeds=SEEDS, jobs=1, **SMALL, **keywords)


@pytest.fixture(scope="module")
def episodes():
    table = qba_gym.evaluate({str(k): QBA(k=k) for k in KS}, SEEDS, **SMALL)
    return table.groupby(table["policy"].astype(int))


def test_excess_is_a_share_of_a_ceiling_or_a_floor():
    limits = {"max_wait": 20, "slo_attainment": 0.8, "tier_1_slo_attainment": 0.5, "timeouts": 0}
    metrics = {"max_wait": 30, "slo_attainment": 0.6, "tier_1_slo_attainment": 1, "timeouts": 0}
    assert [*excess(limits, metrics).values()] == pytest.approx([0.5, 0.25, -1, 0])
    assert excess({"timeouts": 0}, {"timeouts": 2}) == {"timeouts": 2}
    assert [*excess({"goodput": 1, "cost": 1}, {"cost": math.nan}).values()] == [math.inf] * 2


def test_the_closest_is_the_first_that_meets_the_limits_or_breaks_them_least():
    rows = [{"cost": 9}, {"cost": 4}, {"cost": 2}]
    assert [closest(limits, rows) for limits in ({}, {"cost": 5}, {"cost": 1})] == [0, 1, 2]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("max_wait=30", "must be a dict"),
        ({"max_wiat": 30}, "Did you mean 'max_wait'"),
        ({3: 30}, "unknown metric"),
        ({"goodput": 1}, "needs an SLO"),
        *(({"cost": limit}, "finite number") for limit in (math.inf, math.nan, "3", True, None, 10**400)),
        ({"cost": -1}, "never negative"),
        ({"kv_overflow_rate": 5}, "from 0 to 1"),
    ],
)
def test_a_bad_limit_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        check_limits(given, resolve())


@pytest.mark.filterwarnings("error")
def test_a_limit_beside_an_slo_gives_no_warning():
    scenario = resolve(objective={"slo": {"ttft": 2}})
    assert check_limits({"max_wait": 30, "mine": -1}, scenario, ["mine"]) == {"max_wait": 30, "mine": -1}
    assert check_limits(None, scenario) == {}


def test_the_longest_wait_is_limited_in_the_worst_episode(episodes):
    worst, waits, free = episodes["max_wait"].max(), episodes["mean_wait"].mean(), tuned()
    assert "meets_limits" not in free.table
    limit = (episodes["max_wait"].mean() + worst)[free.best.k] / 2
    limited, allowed = tuned(subject_to={"max_wait": limit}), worst.index[worst <= limit]
    assert limited.best.k == waits[allowed].idxmin() != free.best.k
    assert limited.score == pytest.approx(waits[allowed].min())
    assert limited.table["k"][: len(allowed)].tolist() == waits[allowed].sort_values().index.tolist()
    assert limited.table["meets_limits"].tolist() == [place < len(allowed) for place in range(len(KS))]


def test_other_metrics_are_limited_on_their_means(episodes):
    means = episodes["long_p99_wait"].mean()
    assert tuned(subject_to={"long_p99_wait": means.min() * 1.0001}).best.k == means.idxmin()


def test_it_says_how_close_the_closest_came(episodes):
    least = episodes["max_wait"].max().min()
    with pytest.raises(
        ValueError, match=f"no setting has max_wait at most 0.1 .* max_wait {least:.6g}. Loosen"
    ):
        tuned(subject_to={"max_wait": 0.1})


def test_the_command_shows_which_settings_meet_the_limits(cli, episodes):
    worst = episodes["max_wait"].max()
    limit = ["--jobs", 1, "--subject-to", f"max_wait={worst.min() * 1.0001}"]
    result = json.loads(cli(*COMMAND, *limit, "--json").stdout)
    assert (result["best"]["k"], [*result["subject_to"]]) == (worst.idxmin(), ["max_wait"])
    printed = cli(*COMMAND, *limit).stdout
    assert (printed.count(" yes "), printed.count(" no ")) == (1, 3)
    assert "the 1 of 4 settings with max_wait at most" in printed
    for text, message in [("max_wait=0", "no setting has"), ("max_wait<=3", "as in max_wait=30")]:
        refused = cli(*COMMAND, "--jobs", 1, "--subject-to", text)
        assert refused.returncode != 0
        assert message in refused.stderr
