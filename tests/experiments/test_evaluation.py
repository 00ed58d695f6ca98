import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scenarios import trace_of
from scipy import stats

import qba_gym
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA, OracleSJF, Priority

SMALL = {"workload": {"requests": 300, "rate": 50}}


@pytest.mark.parametrize("warmup", [0, 100])
def test_metrics_are_what_the_requests_say(warmup):
    slo = {"ttft": 1.0, "tpot": 0.00048, "latency": 1.2}
    run = qba_gym.simulate(
        QBA(), scenario="paper", workload={**SMALL["workload"], "warmup": warmup}, objective={"slo": slo}
    )
    table = run.requests[warmup:]
    wait, span = table["start"] - table["arrival"], table["finish"].max() - table["arrival"].min()
    times = {
        "ttft": table["first_token"] - table["arrival"],
        "tpot": (table["finish"] - table["first_token"]) / (table["response_tokens"] - 1),
        "latency": table["finish"] - table["arrival"],
    }
    attained = np.all([times[name] <= limit for name, limit in slo.items()], axis=0)
    expected = {
        "cost": (wait + np.where(table["true_long"], 1, 0.5) * wait**2).mean(),
        "mean_wait": wait.mean(),
        "p50_wait": wait.median(),
        "p99_wait": wait.quantile(0.99),
        "max_wait": wait.max(),
        "short_p99_wait": wait[~table["true_long"]].quantile(0.99),
        "long_p99_wait": wait[table["true_long"]].quantile(0.99),
        "throughput": (table["prompt_tokens"] + table["response_tokens"]).sum() / span,
        "slo_attainment": attained.mean(),
        "goodput": attained.sum() / span,
        **{f"mean_{name}": values.mean() for name, values in times.items()},
        **{
            f"p{level}_{name}": values.quantile(level / 100)
            for name, values in times.items()
            for level in (50, 90, 99)
        },
    }
    assert 0 < expected["slo_attainment"] < 1
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-12)


def test_a_warm_up_is_left_out_of_the_batch_counts_too():
    workload = trace_of((0, 3000, 800), (100, 10, 16))
    metrics = qba_gym.simulate(FCFS(), scenario="paper", workload=workload | {"warmup": 1}).metrics
    assert (metrics["batches"], metrics["kv_peak"]) == (2, 26)


def test_n_tokens_have_n_minus_one_gaps_and_one_token_has_none():
    metrics = qba_gym.simulate(
        FCFS(), scenario="paper", workload=trace_of((0, 5, 11), (9, 5, 1)), engine={"decode_block": 1}
    ).metrics
    assert (metrics["mean_tpot"], metrics["p50_tpot"]) == pytest.approx((0.003, 0.003))


def test_evaluate_mixes_baselines_and_agents_under_the_calls_scenario():
    keywords = {"controls": ["k"], "step_on": "choice", "workload": {"rate": 1}}
    table = qba_gym.evaluate(
        {"qba": QBA(k=2), "agent": qba_gym.Agent(lambda _: 1, env_kwargs=keywords)}, range(3), **SMALL
    )
    assert table.columns[:3].tolist() == ["policy", "seed", "cost"]
    assert table[["policy", "seed"]].to_numpy().tolist() == [
        [name, seed] for name in ("qba", "agent") for seed in range(3)
    ]
    np.testing.assert_array_equal(table.iloc[:3, 1:], table.iloc[3:, 1:])
    assert table["cost"][1] == qba_gym.simulate(QBA(k=2), 1, **SMALL).metrics["cost"]


def test_an_undefined_metric_is_nan_in_tables():
    table = qba_gym.evaluate(FCFS(), [1, 2], workload={"requests": 5, "long_quantile": 1})
    assert qba_gym.compare(table).set_index("metric").loc["long_p99_wait", ["mean", "samples"]].fillna(
        -1
    ).tolist() == [-1, 0]


def test_an_agent_gets_action_masks_if_it_asks():
    class Shortest:
        def predict(self, observation, action_masks):
            return np.flatnonzero(action_masks)[-1], None

    agent = qba_gym.Agent(Shortest(), "QBAAdmission-v0")
    keywords = {"workload": {**SMALL["workload"], "long_quantile": 1}}
    assert (
        qba_gym.simulate(agent, **keywords).metrics
        == qba_gym.simulate(qba_gym.baselines.ShortestPrompt(), **keywords).metrics
    )


@pytest.mark.parametrize(
    ("policies", "seeds", "message"),
    [
        ({"a": QBA}, [1], "call it"),
        ({"a": "qba"}, [1], "not a policy"),
        ({}, [1], "no policy"),
        (QBA(), [], "from 1 to"),
        (QBA(), range(10**12), "from 1 to"),
        (QBA(), [1, 1], "repeats"),
        (QBA(), 5, "list or a range"),
        (
            qba_gym.Agent(lambda _: [0, 0, 0], wrappers=[lambda env: gym.wrappers.TimeLimit(env, 5)]),
            [1],
            "ended the episode",
        ),
    ],
)
def test_evaluate_names_what_is_wrong(policies, seeds, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.evaluate(policies, seeds)


def test_compare_gives_students_paired_interval():
    table = qba_gym.evaluate({"psf": PSF(), "aa": AA()}, range(8), **SMALL)
    row = (
        qba_gym.compare(table.sample(frac=1, random_state=0), against="aa")
        .set_index(["policy", "metric"])
        .loc["psf", "cost"]
    )
    psf, aa = table["cost"].to_numpy().reshape(2, 8)
    assert (row["low"], row["high"]) == pytest.approx(stats.ttest_1samp(psf, 0).confidence_interval())
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(
        stats.ttest_rel(psf, aa).confidence_interval()
    )
    assert row["change"] == pytest.approx(psf.mean() / aa.mean() - 1)
    with pytest.raises(ValueError, match="different seeds"):
        qba_gym.compare(table[1:], against="aa")
    with pytest.raises(ValueError, match="Did you mean 'aa'"):
        qba_gym.compare(table, against="AA")
    with pytest.raises(ValueError, match="twice"):
        qba_gym.compare(pd.concat([table, table]))


def test_training_runs_that_disagree_widen_the_interval():
    rows = [
        ("agent", run, seed, cost + seed) for run, cost in enumerate([1.0, 2.0, 6.0]) for seed in range(50)
    ]
    rows += [("rule", 0, seed, 5.0 + seed) for seed in range(50)]
    row = qba_gym.compare(pd.DataFrame(rows, columns=["policy", "run", "seed", "cost"]), "rule").iloc[0]
    assert (row["runs"], row["samples"]) == (3, 50)
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(
        stats.ttest_1samp([-4, -3, 1], 0).confidence_interval()
    )
    assert qba_gym.evaluate({"a": [QBA(), QBA(2)], "b": AA()}, [1], **SMALL)["run"].tolist() == [0, 1, 0]


def test_an_oracle_is_marked_and_only_an_oracle_sees_the_truth():
    def shortest_job(waiting, now):
        return -waiting.response_tokens

    with pytest.raises(AttributeError, match="oracle=True"):
        qba_gym.simulate(Priority(shortest_job), **SMALL)
    table = qba_gym.evaluate(
        {"mine": Priority(shortest_job, oracle=True), "sjf": OracleSJF(), "qba": QBA()}, [1], **SMALL
    )
    assert table["cost"][0] == table["cost"][1]
    assert qba_gym.compare(table).query("metric == 'cost'")["oracle"].tolist() == [True, True, False]


def test_priority_can_be_hrrn():
    mine = Priority(lambda waiting, now: (now - waiting.arrival) / waiting["prompt_tokens"])
    assert qba_gym.simulate(mine).requests.equals(qba_gym.simulate(HRRN()).requests)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w, now: 1.0, "one number per"),
        (lambda w, now: None, "one number per"),
        (lambda w, now: w.wait[:, None], "shape"),
        (lambda w, now: w.predicted_tokens, "NaN score"),
    ],
)
def test_bad_scores_are_named(fn, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.simulate(Priority(fn), **SMALL)


@pytest.mark.parametrize(("metric", "choose"), [("cost", min), ("long_p99_wait", min), ("throughput", max)])
def test_tune_finds_the_best_setting_on_the_validation_seeds(metric, choose):
    tuned = qba_gym.tune(QBA(gamma=0.5), {"k": [1, 4, 14]}, metric=metric, jobs=1, **SMALL)
    means = {k: qba_gym.evaluate(QBA(k, 0.5), range(1000, 1100), **SMALL)[metric].mean() for k in (1, 4, 14)}
    assert tuned.best == QBA(choose(means, key=means.get), 0.5)
    assert tuned.score == pytest.approx(choose(means.values()))


def test_tune_names_what_is_wrong():
    for keywords, message in [
        ({"baseline": FCFS()}, "no settings"),
        ({"metric": "cots"}, "'cost'"),
        ({"grid": {"kk": [1]}}, "'k'"),
        ({"metric": "goodput"}, "needs an SLO"),
        ({"metric": "timeouts"}, "set workload.timeout"),
    ]:
        with pytest.raises(ValueError, match=message):
            qba_gym.tune(**keywords)
    with pytest.warns(UserWarning, match="flatters"):
        qba_gym.tune(AA, seeds=[42], **SMALL)
