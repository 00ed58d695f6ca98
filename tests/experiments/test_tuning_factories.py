"""Tuning a user's own scheduler."""

import pytest

import qba_gym
from qba_gym.baselines import Priority

SMALL = {"workload": {"requests": 60, "rate": 100}, "seeds": [1000, 1001]}


def ratio(a, column="prompt_tokens"):
    return Priority(lambda waiting, now: (waiting.wait + 0.01) / (1.0 + waiting[column]) ** a)


def test_tune_searches_a_factorys_arguments():
    grid = {"a": [-1, 0, 0.25, 0.5, 1, 2], "column": ["prompt_tokens", "predicted_long"]}
    tuned = qba_gym.tune(ratio, grid, jobs=1, progress=False, **SMALL)
    assert list(tuned.table)[:2] == ["a", "column"]
    assert len(tuned.table) == 12
    for row in tuned.table.itertuples():
        assert row.cost == pytest.approx(qba_gym.evaluate(ratio(row.a, row.column), **SMALL)["cost"].mean())
    assert tuned.settings == tuned.table.loc[0, ["a", "column"]].to_dict()
    assert tuned.score == tuned.table["cost"].min()
    assert tuned.score == pytest.approx(qba_gym.evaluate(tuned.best, **SMALL)["cost"].mean())


@pytest.mark.parametrize(
    ("factory", "grid", "message"),
    [
        (ratio, None, "needs a grid"),
        (ratio, {"b": [1]}, "function's arguments"),
        (ratio, {"a": 1}, "list of values"),
        (ratio, {"a": [1, 1]}, "each once"),
        (ratio, {"a": range(5000), "column": range(5000)}, "smaller grid"),
        (lambda a: lambda waiting, now: a, {"a": [1]}, "must return a baseline"),
        (lambda cost: ratio(cost), {"cost": [1]}, "rename"),
        (ratio(1), {"a": [1]}, "lambda a: Priority"),
    ],
)
def test_a_wrong_factory_or_grid_is_refused(factory, grid, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.tune(factory, grid, **SMALL)
