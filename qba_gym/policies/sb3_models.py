"""What can safely be read off an SB3 model, without importing SB3."""

import sys
from typing import Any

from gymnasium.envs.registration import load_env_creator

from qba_gym._errors import InputError
from qba_gym._layers import episodes_of, layers_of

_HARMLESS_WRAPPERS = (
    *(
        "Monitor",
        "RecordEpisodeStatistics",
        "RecordVideo",
        "NormalizeReward",
        "TransformReward",
        "ClipReward",
    ),
    *("VecMonitor", "VecCheckNan", "VecVideoRecorder"),
)


def is_model(policy: Any) -> bool:
    return _is_sb3(policy, "base_class", "BaseAlgorithm")


def is_policy_network(policy: Any) -> bool:
    return _is_sb3(policy, "policies", "BasePolicy")


def _is_sb3(value: Any, module: str, name: str) -> bool:
    """`isinstance` without importing torch: if SB3 is not loaded, nothing is an instance."""
    return isinstance(value, getattr(sys.modules.get(f"stable_baselines3.common.{module}"), name, ()))


def refuse_normalised(model: Any) -> None:
    if getattr(model.get_vec_normalize_env(), "norm_obs", False):
        raise InputError(
            "this model was trained on normalised observations; pass qba_gym.Agent(lambda obs: "
            "model.predict(venv.normalize_obs(obs), deterministic=True)[0], env_id=..., env_kwargs=...)"
        )


def env_of(model: Any) -> tuple[str, dict[str, Any], list[Any]]:
    """The id, keywords and wrappers of a model's attached env."""

    def refuse(reason: str) -> InputError:
        return InputError(
            f"{reason}, so say how it acts: qba_gym.Agent(model, env_id=..., env_kwargs=..., wrappers=...)"
        )

    if model.get_env() is None:
        raise refuse("this model has no env attached")
    for env in layers_of(model.get_env()):
        if not hasattr(env, "venv"):  # below the VecEnv wrappers, the spec lists the rest
            break
        if type(env).__name__ not in (*_HARMLESS_WRAPPERS, "VecNormalize"):
            raise refuse(f"this model was trained through {type(env).__name__}")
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
    return spec.id, spec.kwargs, wrappers
