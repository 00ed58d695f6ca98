"""A scenario: the workload, predictor, engine and objective that every entry point shares."""

# ruff: noqa: F401 (the names outside __all__ are for the rest of the package)

from qba_gym.scenario.combined import KEYWORDS, SECTIONS, Scenario, as_plain_data
from qba_gym.scenario.engine import MAX_CACHED_BLOCKS, MAX_KV_TOKENS, Engine, limits_of, step_time
from qba_gym.scenario.resolving import from_file_data, given_settings, preset_names, resolve
from qba_gym.scenario.sections import MAX_REQUESTS, SLO, Objective, OrNone, Predictor, Workload

__all__ = ["SLO", "Engine", "Objective", "Predictor", "Scenario", "Workload"]
