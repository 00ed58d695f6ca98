"""A scenario: the workload, predictor, engine and objective that every entry point shares."""

from qba_gym.scenario.combined import KEYWORDS as KEYWORDS
from qba_gym.scenario.combined import SECTIONS as SECTIONS
from qba_gym.scenario.combined import Scenario
from qba_gym.scenario.combined import as_plain_data as as_plain_data
from qba_gym.scenario.engine import MAX_CACHED_BLOCKS as MAX_CACHED_BLOCKS
from qba_gym.scenario.engine import MAX_KV_TOKENS as MAX_KV_TOKENS
from qba_gym.scenario.engine import Engine
from qba_gym.scenario.engine import limits_of as limits_of
from qba_gym.scenario.resolving import from_file_data as from_file_data
from qba_gym.scenario.resolving import given_settings as given_settings
from qba_gym.scenario.resolving import preset_names as preset_names
from qba_gym.scenario.resolving import resolve as resolve
from qba_gym.scenario.sections import MAX_REQUESTS as MAX_REQUESTS
from qba_gym.scenario.sections import SLO, Objective, Predictor, Workload
from qba_gym.scenario.sections import OrNone as OrNone

# The other names are for the rest of the package.
__all__ = ["SLO", "Engine", "Objective", "Predictor", "Scenario", "Workload"]
