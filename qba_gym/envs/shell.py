"""What single and vector envs share: the episodes inside them, and a spec that survives JSON."""

import dataclasses
import enum
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from qba_gym._checks import InputError, unknown
from qba_gym.baselines.base import Baseline, bound_in
from qba_gym.baselines.names import BARS, frozen_bar, has_name, text_of
from qba_gym.envs.binding import bind
from qba_gym.envs.episodes import Episodes
from qba_gym.envs.fleet_episodes import FleetEpisodes
from qba_gym.envs.kinds import Routing, Scheduling, is_bar, kind_of, with_observation
from qba_gym.envs.render import RENDER_MODES, render
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.scenario import Scenario, resolve
from qba_gym.traffic.source import Source

_DEFAULT_FLEET = "paper-fleet"
_LISTS = ("controls", "k_values", "gamma_values")


def open_episodes(
    env_id: str, count: int, keywords: Mapping[str, Any], step_limit: int | None = None
) -> Episodes:
    """Among the keywords, `scenario` may be a `Source` that is already open: a worker has no file."""
    kind = kind_of(env_id, keywords)
    scenario = {key: value for key, value in keywords.items() if key not in kind.options}
    if isinstance(kind, Routing) and not scenario.get("fleet"):
        scenario.setdefault("scenario", _DEFAULT_FLEET)
    given = scenario.get("scenario")
    source = given if isinstance(given, Source) else Source(resolve(**scenario))
    bar = {"reference": _bar_of(given, source)} if is_bar(keywords.get("reference")) else {}
    kind = kind_of(env_id, with_observation(kind.env_id, kind.options | bar, source.scenario))
    if isinstance(kind, Routing):
        if source.scenario.fleet.replicas == 1 and not isinstance(given, Source):
            warnings.warn(
                f"{env_id} has nothing to choose with one replica; set fleet.replicas", stacklevel=3
            )
        return FleetEpisodes(kind.on(source.scenario.fleet.replicas), source, count, step_limit)
    assert isinstance(kind, Scheduling)
    return ServerEpisodes(kind, source, count, step_limit)


def _bar_of(given: Any, source: Source) -> Baseline:
    """A task's, even with other keywords over it."""
    if bar := BARS.get(given if isinstance(given, str) else "") or frozen_bar(source.scenario):
        return bar
    raise InputError(
        "only a task of the benchmark has a known bar; tune one for this scenario, with "
        "reference=qba_gym.bar(...) and the same keywords"
    )


class Shell:
    """The base of every env of ours. Its `spec` holds plain data in place of paths, ranges and baselines."""

    metadata: dict[str, Any] = {"render_modes": list(RENDER_MODES), "render_fps": 30}  # noqa: RUF012
    _spec: EnvSpec | None = None

    def _open(self, env_id: str, count: int, keywords: Mapping[str, Any], step_limit: Any = None) -> None:
        options = dict(keywords)
        self.render_mode: str | None = options.pop("render_mode", None)
        if self.render_mode not in (None, *RENDER_MODES):
            raise InputError(unknown("render_mode", self.render_mode, RENDER_MODES))
        self._episodes = episodes = open_episodes(env_id, count, options, step_limit)
        episodes.kind.warn_of_unused_options()
        self.scenario: Scenario = episodes.source.scenario
        self.observation_names: tuple[str, ...] = episodes.kind.observation_names

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        self._spec = spec and plain_spec(spec)

    def _view(self, row: int) -> Any:
        self._episodes.require_loaded(row)
        return self._episodes.view(row)

    def _frame(self, row: int) -> Any:
        return self.render_mode and render(self._episodes, row, self.render_mode)


def episodes_of(layer: Any) -> Episodes | None:
    """Those of an env of ours, but not of a wrapper around one."""
    return layer._episodes if isinstance(layer, Shell) else None


bound_in.register(Shell, lambda shell, baseline, layers: bind(shell._episodes, baseline, layers))


def plain_spec(spec: EnvSpec) -> EnvSpec:
    return dataclasses.replace(spec, kwargs=plain(spec.kwargs))


def plain(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: plain(item, name) for name, item in value.items()}
    if key in _LISTS and isinstance(value, list | tuple | range | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, Source):
        return value.scenario
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, enum.Enum):
        return value.value
    if has_name(value):  # JSON would keep its settings and lose its class
        return text_of(value)
    return value
