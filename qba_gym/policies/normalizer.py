"""The scaling of observations that a policy was trained under."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import InputError


class Moments(NamedTuple):
    mean: np.ndarray
    var: np.ndarray


class Normalizer:
    """`VecNormalize`'s arithmetic, without its env.

    `moments` has `mean` and `var`, or is a dict of such for dict observations. It is not copied, so that it
    keeps in step with a model that goes on learning.
    """

    def __init__(self, moments: Any, epsilon: float, clip: float) -> None:
        self.moments, self.epsilon, self.clip = moments, float(epsilon), float(clip)

    def __call__(self, observation: Any) -> Any:
        if not isinstance(self.moments, dict):
            return self._scale(observation, self.moments)
        return {
            **observation,
            **{key: self._scale(observation[key], moments) for key, moments in self.moments.items()},
        }

    def by_key(self) -> dict[str, Any]:
        """The moments of each part of the observation."""
        return self.moments if isinstance(self.moments, dict) else {"": self.moments}

    def _scale(self, values: Any, moments: Any) -> np.ndarray:
        shape = moments.mean.shape
        if shape not in (np.shape(values), np.shape(values)[1:]):
            raise InputError(
                f"the normalizer is for observations of shape {shape}, not {np.shape(values)}; give the "
                "VecNormalize, env_id and env_kwargs that the policy was trained with"
            )
        scaled = (values - moments.mean) / np.sqrt(moments.var + self.epsilon)
        return scaled.clip(-self.clip, self.clip).astype(np.float32)


def is_vec_normalize(value: Any) -> bool:
    """Not a subclass, which may scale in its own way."""
    return type(value).__name__ == "VecNormalize"


def as_normalizer(given: Any) -> Callable[[Any], Any] | None:
    """None if observations are to be left alone."""
    if given is None or given is False:
        return None
    if is_vec_normalize(given):
        return Normalizer(given.obs_rms, given.epsilon, given.clip_obs) if given.norm_obs else None
    if isinstance(given, type) or not callable(given):
        raise InputError(
            "normalizer must be SB3's own VecNormalize, as from VecNormalize.load(path, venv), a function of "
            f"the observation such as venv.normalize_obs, or False; not a {type(given).__name__}"
        )
    return given
