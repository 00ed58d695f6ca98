"""An env on a `Source` that is already open."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from qba_gym.envs.base import SchedulingEnv
from qba_gym.envs.episodes import Episodes
from qba_gym.workloads.source import Source


def env_from_source(env_id: str, options: Mapping[str, Any], source: Source) -> gym.Env[Any, Any]:
    """As `gym.make` with the source's scenario, but the trace is not opened again: a worker has no file."""
    episodes = Episodes(env_id, 1, options, source)
    # Unused options would bring a warning for every episode that is played.
    used = {name: value for name, value in options.items() if name not in episodes.kind.unused}
    env = gym.make(env_id, **used, workload={"requests": 1})
    shell = env.unwrapped
    assert isinstance(shell, SchedulingEnv)
    assert shell.spec is not None
    # Spaces and actions depend on the options alone, so the shell suits the new episodes.
    shell._episodes, shell.scenario = episodes, source.scenario
    shell.spec = dataclasses.replace(shell.spec, kwargs={**options, "scenario": source.scenario})
    return env
