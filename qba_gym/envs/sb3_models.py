"""What can safely be read off an SB3 model and its normaliser, without importing SB3."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from qba_gym._checks import InputError
from qba_gym._layers import layers_of
from qba_gym.envs.kinds import with_observation
from qba_gym.envs.shell import episodes_of
from qba_gym.scenario import Scenario

_RECORDERS = ("Monitor", "RecordEpisodeStatistics", "RecordVideo", "VecMonitor", "VecVideoRecorder")
_HARMLESS_WRAPPERS = (*_RECORDERS, "NormalizeReward", "TransformReward", "ClipReward", "VecCheckNan")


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
        scaled = {key: self._scale(observation[key], moments) for key, moments in self.moments.items()}
        return {**observation, **scaled}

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


def is_model(policy: Any) -> bool:
    return is_instance(policy, "stable_baselines3.common.base_class.BaseAlgorithm")


def is_instance(value: Any, path: str) -> bool:
    """`isinstance` without importing torch: if a library is not loaded, nothing is an instance."""
    module, _, name = path.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def normalizer_of(
    model: Any, given: Any, wrappers: Sequence[Any] = (), *, warns_in_doubt: bool = False
) -> Callable[[Any], Any] | None:
    """The given normaliser, or else the attached one. A model that has lost its own is refused."""
    attached = model.get_vec_normalize_env()
    if given is None and not all(map(_leaves_observations, wrappers)):
        if attached.norm_obs if attached is not None else _shows_normalising(model):
            warnings.warn(
                "this model was trained under VecNormalize, which is not applied over your wrappers; give "
                "normalizer=, or normalizer=False if they normalise",
                stacklevel=3,
            )
        return None
    if given is None and attached is None and _shows_normalising(model):
        lost = (
            "this model was trained under VecNormalize, whose statistics SB3 does not save with it. Pass "
            "normalizer=VecNormalize.load(path, qba_gym.agents.make_vec_env(env_id, **env_kwargs)), with the "
            "file that venv.save(path) wrote, to qba_gym.Agent or agents.save; or normalizer=False if it had "
            "norm_obs=False"
        )
        if model._last_obs is not None or not warns_in_doubt:
            raise InputError(lost)
        warnings.warn(lost, stacklevel=3)  # loading with env= erases the sign of whether it had norm_obs
    normalizer = as_normalizer(attached if given is None else given)
    moments = normalizer.by_key().values() if isinstance(normalizer, Normalizer) else ()
    if model.num_timesteps and any(getattr(part, "count", 1) < 1 for part in moments):
        raise InputError(
            "this VecNormalize has seen no observations, so the model was not trained under it; load the "
            "one that it was, with VecNormalize.load(path, venv)"
        )
    return normalizer


def _leaves_observations(wrapper: Any) -> bool:
    return isinstance(wrapper, type) and issubclass(wrapper, gym.ActionWrapper | gym.RewardWrapper)


def _shows_normalising(model: Any) -> bool:
    """From the last observations, raw and as the model saw them, which SB3 saves with it."""
    space, seen = model.observation_space, model._last_obs
    if model._last_original_obs is None:
        return False
    if isinstance(space, gym.spaces.Box) and seen is not None:
        if np.any((seen < space.low) | (seen > space.high)):
            return True
        if np.all(space.low >= 0):  # centring leaves some entry negative, so only rewards were scaled
            return False
    # Off-policy learners keep a raw observation with or without VecNormalize.
    return not is_instance(model, "stable_baselines3.common.off_policy_algorithm.OffPolicyAlgorithm")


def venv_of(model: Any, normalizer: Any = None) -> Any:
    """The model's attached env, or else the one under its normaliser."""
    if model.get_env() is None and is_vec_normalize(normalizer):
        return normalizer.venv
    return model.get_env()


def env_of(
    venv: Any, remedy: str = "say how it acts: qba_gym.Agent(model, env_id=..., env_kwargs=..., wrappers=...)"
) -> tuple[str, dict[str, Any], list[Any]]:
    """The id, keywords and wrappers of a model's env."""

    def refuse(reason: str) -> InputError:
        return InputError(f"{reason}, so {remedy}")

    if venv is None:
        raise refuse("this model has no env attached")
    for env in layers_of(venv):
        if not hasattr(env, "venv"):  # below the VecEnv wrappers, the spec lists the rest
            break
        if type(env).__name__ not in (*_HARMLESS_WRAPPERS, "VecNormalize"):
            raise refuse(f"this model was trained through {type(env).__name__}")
        if is_vec_normalize(env) and getattr(env.venv, "norm_obs", False):
            raise refuse("this model was trained through one VecNormalize inside another")
    if episodes := episodes_of(env):
        return episodes.kind.env_id, episodes.kind.options, []
    spec = None if getattr(env, "closed", False) else env.get_attr("spec", 0)[0]
    if spec is None or not str(spec.entry_point).startswith("qba_gym."):
        raise refuse("this model's env is closed, or was not made by gym.make with a qba-gym id")
    wrappers: list[Any] = []
    for wrapper in spec.additional_wrappers:
        if wrapper.entry_point.startswith("qba_gym."):
            wrappers.append(load_env_creator(wrapper.entry_point))
        elif wrapper.name not in _HARMLESS_WRAPPERS:
            raise refuse(f"this model was trained through {wrapper.name}")
    return spec.id, with_observation(spec.id, spec.kwargs, scenario_of(env)), wrappers


def scenario_of(venv: Any) -> Scenario:
    return venv.get_attr("scenario", 0)[0]
