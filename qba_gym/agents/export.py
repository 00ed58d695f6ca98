"""Turning a stock SB3 model into a saved agent."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from qba_gym._checks import InputError
from qba_gym._files import PathLike, as_path, check_new, names_in, scratch_in, writing
from qba_gym._layers import layers_of
from qba_gym.agents import store
from qba_gym.agents.actors import ACTIVATIONS, StockActor
from qba_gym.envs import sb3_models
from qba_gym.envs.agent import Agent, scenario_among
from qba_gym.envs.kinds import (
    SERVING,
    Admission,
    Kind,
    check_env_id,
    kind_of,
    observation_in,
    with_observation,
)
from qba_gym.envs.sb3_models import Normalizer
from qba_gym.envs.shell import plain
from qba_gym.scenario import Scenario, as_plain_data, resolve
from qba_gym.traffic.source import Source

_POLICIES = ("ActorCriticPolicy", "MaskableActorCriticPolicy", "DQNPolicy")
_OTHERWISE = "keep it with model.save, and evaluate it with qba_gym.Agent(model, ...)"


def save(
    model: Any,
    folder: PathLike,
    *,
    env_id: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    normalizer: Any = None,
) -> Agent:
    """Export the `MlpPolicy` of PPO, MaskablePPO or DQN to a new folder, and return what `load` finds there.

    The env's id and options, and any `VecNormalize`, are read from the model's attached env. The keywords
    give them for a model that has none, as in `Agent`.
    """
    is_maskable = _check_algorithm(model)
    layers, activation = _network_of(model.policy)
    folder = _check_folder(folder)
    venv = sb3_models.venv_of(model, normalizer)
    _refuse_wrappers(venv)
    kind, scenario = _env_of(venv, env_id, env_kwargs, model.observation_space)
    kind = kind.on(int(getattr(model.action_space, "n", 1)))
    _check_spaces(model, kind)

    weights, scaling = _scaling_of(_normalizer_of(model, normalizer), kind)
    for index, layer in enumerate(layers):
        weights[f"weight{index}"] = np.ascontiguousarray(layer.weight.detach().cpu().numpy().T)
        weights[f"bias{index}"] = layer.bias.detach().cpu().numpy()
    if not all(np.isfinite(weight).all() for weight in weights.values()):
        raise InputError("some of this model's weights or statistics are not finite; train it again")
    masked = is_maskable and isinstance(kind, Admission)
    actor = StockActor(weights, kind, activation=activation, masked=masked, normalizer=scaling)
    description = {
        "env_id": kind.env_id,
        # The reference changes only the reward, which a saved agent has no use for.
        "env_kwargs": plain({key: value for key, value in kind.options.items() if key != "reference"}),
        "actor_layers": [int(layer.out_features) for layer in layers[:-1]],
        "algorithm": type(model).__name__,
        **(_described(scenario) if scenario else {}),
        "seed": plain(model.seed),
        "steps": int(model.num_timesteps),
    }
    with _filling(folder) as scratch:
        store.save(scratch, actor, description)
        return store.load(scratch)


def _check_algorithm(model: Any) -> bool:
    """Whether it is MaskablePPO."""
    is_maskable = sb3_models.is_instance(model, "sb3_contrib.MaskablePPO")
    if not (is_maskable or _is_dqn(model) or sb3_models.is_instance(model, "stable_baselines3.PPO")):
        remedy = (
            _OTHERWISE if sb3_models.is_model(model) else "call save(model, folder) with the model itself"
        )
        raise InputError(
            f"save exports PPO, MaskablePPO and DQN models, not {type(model).__name__}; {remedy}"
        )
    return is_maskable


def _is_dqn(model: Any) -> bool:
    return sb3_models.is_instance(model, "stable_baselines3.DQN")


def _normalizer_of(model: Any, given: Any) -> Any:
    if given is None and _is_dqn(model) and model.get_env() is None:
        raise InputError(
            "a reloaded DQN does not show whether it was trained under VecNormalize; pass "
            "normalizer=VecNormalize.load(path, venv) if it was, and normalizer=False if not"
        )
    return sb3_models.normalizer_of(model, given)


def _network_of(policy: Any) -> tuple[list[Any], str]:
    """The actor's or Q-network's linear layers, and their activation. Subclasses may compute anything."""
    from stable_baselines3.common.torch_layers import FlattenExtractor
    from torch import nn

    def refuse(part: str, found: Any, allowed: str) -> InputError:
        return InputError(
            f"save cannot export the {part} {type(found).__name__}, only {allowed}; {_OTHERWISE}"
        )

    is_stock = type(policy).__module__.startswith(("stable_baselines3.", "sb3_contrib."))
    if not is_stock or type(policy).__name__ not in _POLICIES:
        raise refuse("policy", policy, "MlpPolicy")
    if type(policy).__name__ == "DQNPolicy":
        extractor, modules = policy.q_net.features_extractor, [*policy.q_net.q_net]
    else:
        extractor = policy.pi_features_extractor
        modules = [*policy.mlp_extractor.policy_net, policy.action_net]
    if type(extractor) is not FlattenExtractor:
        raise refuse("feature extractor", extractor, "the default FlattenExtractor")
    layers, between = modules[::2], modules[1::2]
    for layer in layers:
        if type(layer) is not nn.Linear or layer.bias is None:
            raise refuse("layer", layer, "Linear layers with a bias")
    for module in between:
        if type(module) not in (nn.Tanh, nn.ReLU) or type(module) is not type(between[0]):
            raise refuse("activation", module, f"one of {' and '.join(ACTIVATIONS)} throughout")
    return layers, type(between[0]).__name__.lower() if between else "tanh"


def _refuse_wrappers(venv: Any) -> None:
    """Those that are sure to matter, even if the caller names the env."""
    for layer in layers_of(venv):
        if isinstance(layer, gym.ObservationWrapper | gym.ActionWrapper):
            raise InputError(f"save cannot export the wrapper {type(layer).__name__}; {_OTHERWISE}")
        if "remotes" in vars(layer):  # the subprocesses may have ended
            break


def _env_of(venv: Any, env_id: str | None, keywords: Any, space: Any) -> tuple[Kind, Scenario | None]:
    """The kind of env, and its scenario if that is known."""
    if not isinstance(keywords, Mapping | None):
        raise InputError(f"env_kwargs must be a dict of gym.make's keywords, not {keywords!r:.80}")
    scenario: Scenario | None
    if keywords is None and (venv is not None or env_id is None):
        found, keywords, wrappers = sb3_models.env_of(
            venv,
            "name the env: save(model, folder, env_id=..., env_kwargs=...). That is right only if no wrapper "
            f"changed its observations, actions or masks; otherwise {_OTHERWISE}",
        )
        if wrappers:
            raise InputError(f"save cannot export the wrapper {wrappers[0].__name__}; {_OTHERWISE}")
        if env_id is not None and check_env_id(env_id) != check_env_id(found):
            raise InputError(
                f"this model's env is {found}, not {env_id}; leave env_id out, or add env_kwargs"
            )
        env_id, scenario = found, sb3_models.scenario_of(venv)
    else:
        scenario = scenario_among(keywords or {})
    options = {key: value for key, value in (keywords or {}).items() if key != "render_mode"}
    env_id = check_env_id(env_id or SERVING)
    options = with_observation(env_id, observation_in(env_id, space) | options, scenario or resolve())
    return kind_of(env_id, options), scenario


def _described(scenario: Scenario) -> dict[str, Any]:
    entries: dict[str, Any] = {"terms": store.terms_of(scenario)}
    with contextlib.suppress(InputError):  # a DataFrame trace or a predictor function
        entries["scenario"] = as_plain_data(scenario)
    with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):  # its trace may be gone
        entries["long_tokens"] = Source(scenario).typical_cutoff()
    return entries


def _check_spaces(model: Any, kind: Kind) -> None:
    spaces = {"observation_space": kind.observation_space(), "action_space": kind.action_space()}
    for name, space in spaces.items():
        if getattr(model, name) != space:
            raise InputError(
                f"the model's {name} is {getattr(model, name)}, but that of {kind.env_id} is {space}; give "
                "the env_id and env_kwargs that it was trained with. Wrappers cannot be exported"
            )


def _scaling_of(normalizer: Any, kind: Kind) -> tuple[dict[str, np.ndarray], dict[str, float] | None]:
    """A normaliser's weights and settings."""
    if normalizer is None:
        return {}, None
    if not isinstance(normalizer, Normalizer):
        raise InputError("save cannot export a function as the normalizer; give the VecNormalize itself")
    normalizer(np.zeros(len(kind.observation_names)))  # refuses another env's statistics
    weights = {"input_mean": normalizer.moments.mean, "input_var": normalizer.moments.var}
    clip = min(normalizer.clip, sys.float_info.max)  # JSON has no infinity
    return weights, {"epsilon": normalizer.epsilon, "clip": clip}


def _check_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"folder must be a path, not {folder!r:.80}")
    path = as_path(folder)
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to nothing; give a new or empty folder")
    if path.exists() and (not path.is_dir() or names_in(path)):
        raise InputError(f"{path} already exists, and save never overwrites; give a new or empty folder")
    if isinstance(folder, str) and folder in store.shipped_names():
        raise InputError(f"load({folder!r}) means the shipped agent; choose another name")
    check_new(path / store.DESCRIPTION)
    store.warn_if_hidden(folder)
    return path


@contextlib.contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files become those of `folder` only once they are whole."""
    exists = folder.exists()  # then it may be a mount or the working folder, which must not be replaced
    with writing(folder), scratch_in(folder if exists else folder.parent) as scratch:
        scratch.mkdir()
        yield scratch
        if exists:
            for file in sorted(scratch.iterdir(), key=lambda file: file.name == store.DESCRIPTION):
                file.rename(folder / file.name)
        else:
            scratch.rename(folder)
