"""An episode's table of requests, and the metrics that users make of it."""

import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.running import AnySimulator
from qba_gym.engine.fleet.simulator import FleetSimulator
from qba_gym.engine.metrics import ALL_METRICS, untiered
from qba_gym.engine.state import FINISHED, OUTCOMES
from qba_gym.scenario import Scenario, limits_of
from qba_gym.scenario.combined import has_tiers

if TYPE_CHECKING:
    import pandas as pd

OwnMetrics = tuple[tuple[str, Callable[[Any], Any]], ...]
_OTHER_COLUMNS = ("policy", "run", "oracle", "seed", "window", "scenario")


def named_metrics(given: Any) -> OwnMetrics:
    """From a dict, or from one function or a list of them, which then name themselves."""
    if given is None:
        return ()
    functions = given if isinstance(given, list | tuple) else [given]
    named = [*given.items()] if isinstance(given, Mapping) else [(_name_of(each), each) for each in functions]
    for name, function in named:
        if not (isinstance(name, str) and callable(function)):
            raise InputError(
                "a metric of your own is a function of the requests' table, as in metrics={'slowest': "
                f"lambda requests: (requests.finish - requests.arrival).max()}}, not {function!r:.80}"
            )
        is_taken = untiered(name) in (*ALL_METRICS, *_OTHER_COLUMNS) or "." in name
        if is_taken or [each for each, _ in named].count(name) > 1:
            raise InputError(
                f"a metric cannot be called {name!r}, which is or looks like another column; rename it"
            )
    return tuple(named)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and name not in ALL_METRICS else "own_metric"


def metrics_with(own: OwnMetrics, simulator: AnySimulator, row: int) -> dict[str, float]:
    metrics, scenario = simulator.metrics(row), simulator.scenario
    for name, function in own:  # each gets a table that it may change
        table = requests_table(simulator.requests(row), scenario, isinstance(simulator, FleetSimulator))
        value = function(table[scenario.workload.warmup :].copy())
        if not isinstance(value, numbers.Real | np.bool_):
            raise InputError(
                f"the metric {name} must return one number for an episode, not {type(value).__name__}; end "
                "it with .mean() or the like"
            )
        metrics[name] = float(value)
    return metrics


def requests_table(records: np.ndarray, scenario: Scenario, is_routed: bool) -> "pd.DataFrame":
    import pandas as pd

    columns = {
        "arrival": records["arrival"],
        "prompt_tokens": records["prompt"].astype(np.int64),
        "response_tokens": records["response"].astype(np.int64),
        "true_long": records["true_class"].astype(bool),
        "predicted_long": records["predicted_class"].astype(bool),
        **{name: records[name] for name in ("start", "first_token", "finish")},
    }
    columns["warmup"] = np.arange(len(records)) < scenario.workload.warmup
    if not np.isnan(records["predicted_tokens"]).all():
        columns["predicted_tokens"] = records["predicted_tokens"]
    engine, workload = scenario.engine, scenario.workload
    if has_tiers(scenario) or records["priority"].any():
        columns["priority"] = records["priority"].astype(np.int64)
    if engine.kv_overflow == "preempt":
        evicted = records["delay"] - (records["start"] - records["arrival"])
        columns["time_evicted"] = np.where(records["outcome"] == FINISHED, evicted, np.nan)
    if engine.prefix_caching:
        columns["cached_tokens"] = records["cached_tokens"].astype(np.int64)
    if limits_of(engine).longest_request or workload.timeout or workload.concurrency:
        columns["outcome"] = pd.Series(records["outcome"]).map(OUTCOMES)
    if is_routed:
        columns["replica"] = records["replica"].astype(np.int64)
    return pd.DataFrame(columns)
