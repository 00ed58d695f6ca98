"""One description of each kind of env: its options, spaces, names, and what its kernels need."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from qba_gym._checks import unknown, whole_number
from qba_gym._errors import InputError
from qba_gym.envs import steps
from qba_gym.envs.controls import Controls
from qba_gym.scenario import KEYWORDS, SECTIONS
from qba_gym.scheduling import candidates, observation
from qba_gym.scheduling.state import NOBODY, SETTING, SHORTEST_PROMPT, Setting

SERVING, ADMISSION = "QBAServing-v0", "QBAAdmission-v0"
_GRID_OPTIONS = ("controls", "fixed", "k_values", "gamma_values")


class Kind(abc.ABC):
    """An env id with its options, whatever the scenario."""

    option_names: ClassVar[tuple[str, ...]] = ()
    picks: ClassVar[bool]
    """Whether an action picks one of the candidates that end the observation."""

    observation_names: tuple[str, ...]
    context_length: int
    """The entries that describe the queue and the server, before any candidates."""
    action_names: tuple[str, ...]
    action_sizes: tuple[int, ...]
    initial: Setting
    starts_per_step = 1
    """Roughly, in a busy server."""

    def __init__(self, env_id: str, options: Mapping[str, Any]) -> None:
        self.env_id, self.options = env_id, dict(options)

    def observation_space(self) -> spaces.Box:
        return spaces.Box(0.0, 1.0, (len(self.observation_names),), np.float32)

    def action_space(self) -> spaces.Space[Any]:
        sizes = self.action_sizes
        return spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(list(sizes))

    @abc.abstractmethod
    def actions(self, count: int) -> steps.Settings | steps.Picks:
        """What the kernels need to carry out the actions of `count` envs."""


class Serving(Kind):
    option_names = (*_GRID_OPTIONS, "step_on", "hold")
    picks = False

    def __init__(self, env_id: str, options: Mapping[str, Any]) -> None:
        super().__init__(env_id, options)
        self.controls = Controls(**{key: value for key, value in options.items() if key in _GRID_OPTIONS})
        step_on = options.get("step_on", "batch")
        if step_on not in ("batch", "choice"):
            raise InputError(unknown("step_on", step_on, ["batch", "choice"]))
        hold = whole_number("hold", options.get("hold", 4), 1, 10**9)
        self._hold = hold if step_on == "choice" else 0
        self.starts_per_step = max(self._hold, 1)
        self.observation_names, self.context_length = observation.NAMES, len(observation.NAMES)
        self.action_names, self.action_sizes = self.controls.names, self.controls.sizes
        self.initial = self.controls.initial

    def actions(self, count: int) -> steps.Settings:
        return steps.Settings(np.array(self.controls.settings(), SETTING), self._hold)


class Admission(Kind):
    picks = True
    observation_names, context_length = candidates.NAMES, len(candidates.CONTEXT)
    action_names, action_sizes = ("candidate",), (candidates.COUNT,)
    initial = Setting(SHORTEST_PROMPT)  # the ranking from which candidates are read

    def actions(self, count: int) -> steps.Picks:
        return steps.Picks(np.full((count, candidates.COUNT), NOBODY, np.uint32))


_KINDS: dict[str, type[Kind]] = {SERVING: Serving, ADMISSION: Admission}


def check_env_id(env_id: Any) -> str:
    plain = str(env_id).removeprefix("qba_gym:")
    if plain not in _KINDS:
        raise InputError(unknown("env id", env_id, _KINDS))
    return plain


def kind_of(env_id: Any, keywords: Mapping[str, Any]) -> Kind:
    """From the keywords of `gym.make`, of which those of the scenario are left to `resolve`."""
    env_id = check_env_id(env_id)
    names = _KINDS[env_id].option_names
    for key in keywords:
        if key not in (*names, *KEYWORDS) and not any(
            key in model.model_fields for model in SECTIONS.values()
        ):
            raise InputError(unknown(f"{env_id} keyword", key, (*names, *KEYWORDS)))
    return _KINDS[env_id](env_id, {key: value for key, value in keywords.items() if key in names})
