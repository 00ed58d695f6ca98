"""A scenario: the workload, predictor, engine, objective and fleet that every entry point shares."""

# ruff: noqa: F401 (the names outside __all__ are for the rest of the package)

from qba_gym.scenario.engine import MAX_CACHED_BLOCKS, MAX_KV_TOKENS, Engine, limits_of
from qba_gym.scenario.resolving import (
    KEYWORDS,
    SECTIONS,
    Scenario,
    as_plain_data,
    from_file_data,
    given_settings,
    preset_names,
    resolve,
)
from qba_gym.scenario.sections import MAX_REQUESTS, SLO, Fleet, Objective, OrNone, Predictor, Workload
from qba_gym.scenario.timing import step_time

__all__ = ["SLO", "Engine", "Fleet", "Objective", "Predictor", "Scenario", "Workload"]
