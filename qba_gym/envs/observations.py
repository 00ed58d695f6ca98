"""The observations that an env can give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qba_gym.scheduling import candidates, forecast, observation, scale_free, tiers


class Observation(NamedTuple):
    queue_names: tuple[str, ...]
    context_names: tuple[str, ...]  # those and the open batch's, before the candidates
    feature_names: tuple[str, ...]  # of each candidate
    low: float
    high: float
    # A candidate's wait and prompt are logarithms, up to a shift, divided by these.
    wait_spread: float
    prompt_spread: float
    # From those features back to waits and prompts, up to a common factor.
    waits: Callable[[np.ndarray], np.ndarray]
    prompts: Callable[[np.ndarray], np.ndarray]


OBSERVATIONS = {
    "bounded": Observation(
        *(observation.NAMES, candidates.CONTEXT, candidates.FEATURES, 0.0, 1.0),
        *(candidates.LOG_MAX_WAIT, candidates.LOG_MAX_TOKENS, candidates.waits_from, candidates.prompts_from),
    ),
    "scale_free": Observation(
        *(scale_free.NAMES, scale_free.CONTEXT, scale_free.FEATURES, -scale_free.LIMIT, scale_free.LIMIT),
        *(scale_free.WAIT_SPREAD, scale_free.LENGTH_SPREAD, scale_free.waits_from, scale_free.prompts_from),
    ),
}
OBSERVATIONS["tiers"] = OBSERVATIONS["scale_free"]._replace(
    queue_names=(*tiers.NAMES, *scale_free.NAMES), context_names=(*tiers.NAMES, *scale_free.CONTEXT)
)
OBSERVATIONS["forecast"] = OBSERVATIONS["tiers"]._replace(
    context_names=(*tiers.NAMES, *forecast.NAMES, *scale_free.CONTEXT),
    feature_names=(*scale_free.FEATURES, *forecast.FEATURES),
)
