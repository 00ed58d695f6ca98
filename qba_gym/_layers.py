"""Walking down a stack of Gymnasium and SB3 wrappers."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from qba_gym._checks import InputError


def layers_of(env: Any) -> Iterator[Any]:
    """`env` and everything that it wraps, outermost first.

    A vector of single envs leads to its first env, or to a local copy if that one is in a subprocess.
    """
    while env is not None:
        yield env
        env = _inside(env)


def _inside(layer: Any) -> Any:
    own = getattr(layer, "__dict__", {})
    inner = own.get("env") or own.get("venv") or next(iter(own.get("envs", ())), None)
    if inner is None and "remotes" in own:  # SB3's SubprocVecEnv
        return gym.make(_own_wrappers_only(layer.get_attr("spec", 0)[0]))
    return inner


def _own_wrappers_only(spec: Any) -> Any:
    if spec is None:
        raise InputError("the env in the subprocess has no spec; make it with gym.make")
    kept = tuple(wrapper for wrapper in spec.additional_wrappers if wrapper.kwargs is not None)
    return dataclasses.replace(spec, additional_wrappers=kept)
