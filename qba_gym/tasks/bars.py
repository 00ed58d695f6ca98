"""The bar of a scenario: the fixed rule that does best on its validation seeds."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qba_gym._files import PathLike
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA, Deadline, LeastWork, ShortestPredicted, ShortestPrompt
from qba_gym.baselines.bars import frozen_bar
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import ROUTERS, settings_of, with_settings
from qba_gym.baselines.routers import LeastDelay
from qba_gym.evaluation.own_metrics import OwnMetrics
from qba_gym.evaluation.playing import mean_metrics
from qba_gym.scenario import Predictor, Scenario, resolve
from qba_gym.scenario.sections import has_classes
from qba_gym.supply.holdout import for_tuning, remembering, seen_in
from qba_gym.supply.source import Source
from qba_gym.sweeps.tuning import default_grid, tune_on
from qba_gym.workloads.requests import VALIDATION_SEEDS

_WEIGHTS = [0, 0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.5, 1, 2, 3, 4, 8, 16, 32, 64]
_FINE_VALUES: dict[str, list[float]] = {
    "k": [*range(1, 15), 20, 30, 100, 1000],
    "gamma": [0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1],
    "exponent": [*np.arange(0, 2, 0.125).tolist(), 2, 2.5, 3],
    "work_exponent": np.arange(0, 1.1, 0.125).tolist(),
    "long_weight": [0.25, 0.4, 0.6, 0.8, 1, 1.25, 1.6, 2, 3],
    "head_start": [0, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16],
    "cache_weight": [0, 0.5, 0.9, 1],
    "fit_weight": [1, 1.5, 2, 3, 4, 6, 10, 30],
    "fill_weight": [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4],
    "share": np.arange(0.5, 1.11, 0.05).round(2).tolist(),
    "urgency": [1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10],
    "cache_threshold": [0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1],
    "balance_abs_threshold": [0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64],
    "balance_rel_threshold": [1, 1.1, 1.25, 1.5, 2, 2.5, 4],
    "overlap_score_credit": [0.5, 1, 1.5, 2, 3, 4, 8],
    "decode_active_request_weight": [0, 4, 16, 64, 256, 1024],
    **dict.fromkeys(("prefill_load_scale", "queue_weight", "kv_weight", "prefix_weight"), _WEIGHTS),
    **dict.fromkeys(("decode_weight", "others_weight", "overfill_weight"), _WEIGHTS),
}
_GRID_SEEDS, _QUICK_SEEDS = VALIDATION_SEEDS[:28], VALIDATION_SEEDS[:14]
_QUICK_REACH = 2


def bar(scenario: PathLike | Scenario | None = None, **sections: Any) -> Baseline:
    """The best fixed rule. A task's is known, and another scenario's takes a few minutes to tune."""
    source = for_tuning(Source(resolve(scenario, **sections)))
    return remembering(bar_of(source), seen_in(source))


def bar_of(source: Source, own: OwnMetrics = ()) -> Baseline:
    """For the cost, or for a metric of the user's own."""
    known = None if own else frozen_bar(source.scenario)
    return known or min(tuned_rules(source, own), key=lambda tuned: tuned[1])[0]


def quick_bar_of(source: Source) -> Baseline:
    """For a learner to start from. It tries only the rules that are some task's bar, near their defaults."""
    rules = (rule for rule in _rules_for(source) if isinstance(rule, LeastWork | Deadline | LeastDelay))
    refined = (_refined(rule, source, _QUICK_SEEDS, _QUICK_REACH) for rule in rules)
    return frozen_bar(source.scenario) or min(refined, key=lambda tuned: tuned[1])[0]


def tuned_rules(source: Source, own: OwnMetrics = ()) -> Iterator[tuple[Baseline, float]]:
    """Each rule with its cost, tuned on its default grid and then on a finer one."""
    for rule in _rules_for(source):
        start = rule
        if grid := default_grid(rule, Predictor()):  # without long_share, which is the scenario's to set
            with warnings.catch_warnings(action="ignore"):  # seeds may share windows, and differ in noise
                start = tune_on(source, rule, grid, dict(own) or "cost", _GRID_SEEDS, 1, progress=False).best
        yield _refined(start, source, VALIDATION_SEEDS, max(map(len, _FINE_VALUES.values())), own)


def _rules_for(source: Source) -> list[Baseline]:
    """All that the scenario can run, but for oracles and copies of FCFS. For a fleet, the routers."""
    if source.scenario.fleet.replicas > 1:
        return list(ROUTERS.values())
    slo = source.scenario.objective.slo
    return [
        *(FCFS(), ShortestPrompt(), HRRN(), LeastWork()),
        *([PSF(), AA(), QBA()] if has_classes(source.scenario.predictor) else []),
        *([ShortestPredicted()] if source.has_lengths else []),
        *([Deadline()] if slo and slo.ttft else []),
    ]


def _refined(
    rule: Baseline, source: Source, seeds: Sequence[int], reach: int, own: OwnMetrics = ()
) -> tuple[Baseline, float]:
    """Move one setting at a time, by up to `reach` values, for as long as that lowers the cost."""
    best, before = rule, None

    @functools.cache
    def cost(candidate: Baseline) -> float:
        return mean_metrics(candidate, source, seeds, own)[own[0][0] if own else "cost"]

    while best != before:
        before = best
        for key, value in settings_of(best).items():
            below = [other for other in _FINE_VALUES.get(key, ()) if other < value][-reach:]
            above = [other for other in _FINE_VALUES.get(key, ()) if other > value][:reach]
            best = min([best, *(with_settings(best, {key: other}) for other in below + above)], key=cost)
    return best, cost(best)
