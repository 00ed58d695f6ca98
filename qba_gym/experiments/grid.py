"""What a sweep is to run: a grid's points, the policies at each, and the tasks that they are cut into."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qba_gym._checks import InputError, unknown
from qba_gym.baselines.names import NAMED, settings_of, with_settings
from qba_gym.envs.agent import Policy, portable
from qba_gym.experiments.evaluation import Named, as_table, rows_of
from qba_gym.experiments.playing import OwnMetrics, check_runnable, warn_if_few_sessions
from qba_gym.scenario import SECTIONS, SLO, given_settings, resolve
from qba_gym.scenario.resolving import Resolver
from qba_gym.scenario.sections import policy_text
from qba_gym.traffic.source import Source

MAX_EPISODES = 10_000_000
_BLOCK_SEEDS, _BLOCK_REQUESTS = 25, 500_000
_POLICY = "policy."
_SLO = "objective.slo."
_GRID_KEYS = (
    "scenario",
    *(f"{section}.{key}" for section, model in SECTIONS.items() for key in model.model_fields),
    *(_SLO + key for key in SLO.model_fields),
    *dict.fromkeys(_POLICY + key for baseline in NAMED.values() for key in settings_of(baseline)),
)


class _Variant(NamedTuple):
    name: str
    run: int
    settings: dict[str, Any]
    policy: Policy


class Plan:
    def __init__(
        self,
        policies: Named,
        axes: Mapping[str, list[Any]],
        sources: Sequence[Source],
        seeds: Sequence[list[int]],
        own: OwnMetrics,
    ) -> None:
        """There is a source and a list of seeds for each of the grid's `scenario_points`."""
        self.variants = _variants(policies, {key: axes[key] for key in axes if key.startswith(_POLICY)})
        self.sources, self.own, self._axes, self._seeds = sources, own, axes, seeds
        self.runnable = [portable(variant.policy) for variant in self.variants]
        self.blocks = [
            (point, block) for point, source in enumerate(sources) for block in _blocks(source, seeds[point])
        ]
        self.code = [*self.runnable, sources[0].scenario.predictor.function, *dict(own).values()]

    def identity(self, seeds: Sequence[int] | None) -> list[Any]:
        """All that its results depend on."""
        return [[variant[:3] for variant in self.variants], self.runnable, self.sources, seeds, *self.own]

    def check(self) -> None:
        for point, settings in enumerate(scenario_points(self._axes)):
            with _naming(settings):
                check_runnable(self.runnable, self.sources[point], self._seeds[point])
            warn_if_few_sessions(self.sources[point], self._seeds[point])

    def table(self, results: Mapping[int, Any]) -> pd.DataFrame:
        """Of the blocks that have results."""
        rows, points = dict[tuple[int, int], list[dict[str, Any]]](), scenario_points(self._axes)
        for key in sorted(results):
            point, block = self.blocks[key]
            for position, (name, run, settings, policy) in enumerate(self.variants):
                own = rows_of(name, run, policy, self.sources[point], block, results[key][position])
                rows.setdefault((point, position), []).extend(row | points[point] | settings for row in own)
        return as_table([row for group in rows.values() for row in group], list(self._axes), self.own)


def check_grid(grid: Mapping[str, Iterable[Any]] | None, episodes_each: int) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping | None):
        raise InputError(f"grid must be a dict such as {{'workload.rate': [28, 32]}}, not {grid!r:.80}")
    for key in grid or {}:
        if str(key).startswith(("objective.tiers.", "workload.priorities.")):
            raise InputError(
                f"{key} cannot be a grid key; save a scenario for each value, and use the key scenario"
            )
        if key not in _GRID_KEYS:
            meant = [known for known in _GRID_KEYS if known.endswith(f".{key}")]
            raise InputError(
                f"write the grid key {key!r} as {meant[0]!r}"
                if meant
                else unknown("grid key", key, _GRID_KEYS)
            )
    return check_axes(grid or {}, episodes_each)


def check_axes(grid: Mapping[str, Any], episodes_each: int) -> dict[str, list[Any]]:
    """The grid as lists. Its size is checked first, so that a vast one is never listed."""
    room, sized = MAX_EPISODES // episodes_each, {}
    for key, values in grid.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"the grid's {key} must be a list of values, not {values!r:.80}")
        if isinstance(values, range):  # whose len() can overflow
            values = values[: room + 1]
        sized[key] = values if isinstance(values, Sized) else list(itertools.islice(values, room + 1))
        room //= max(len(sized[key]), 1)
    if not room:
        raise InputError(f"this would run over {MAX_EPISODES:,} episodes; use a smaller grid or fewer seeds")
    return {key: _cells(key, values) for key, values in sized.items()}


def _cells(key: str, values: Any) -> list[Any]:
    cells = [_cell(key, value) for value in values]
    if not 0 < len(set(cells)) == len(cells):
        raise InputError(f"the grid's {key} must list one or more values, each once")
    return cells


def _cell(key: str, value: Any) -> Any:
    value = policy_text(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return tuple(_cell(key, item) for item in value)
    if hasattr(value, "__fspath__"):
        return str(value)
    if not isinstance(value, int | float | str | None):
        raise InputError(
            f"the grid's {key} must hold numbers, names or paths, not {type(value).__name__} objects"
        )
    return value


def grid_points(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def scenario_points(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return grid_points({key: values for key, values in axes.items() if not key.startswith(_POLICY)})


@contextlib.contextmanager
def _naming(point: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if point:
            where = ", ".join(f"{key}={value!r:.80}" for key, value in point.items())
            error.args = (f"at the grid point {where}: {error}",)
        raise


def sources_at(
    axes: Mapping[str, list[Any]], keywords: Mapping[str, Any], read: Resolver = resolve
) -> list[Source]:
    """One for each of the grid's `scenario_points`."""
    sources, traces = [], dict[str, Any]()
    for point in scenario_points(axes):
        with _naming(point):
            source = Source(read(**_keywords_at(point, keywords)))
        # A file is read once, but a DataFrame could have changed, so each point has just copied it.
        if (windows := source.windows) and isinstance(source.scenario.workload.trace, pd.DataFrame):
            windows.trace = traces.setdefault(windows.digest, windows.trace)
        sources.append(source)
    return sources


def _variants(policies: Named, axes: Mapping[str, list[Any]]) -> list[_Variant]:
    variants = []
    for name, runs in policies.items():
        for run, policy in enumerate(runs):
            own = {
                key: values
                for key, values in axes.items()
                if key.removeprefix(_POLICY) in settings_of(policy)
            }
            for point in grid_points(own):
                settings = {key.removeprefix(_POLICY): value for key, value in point.items()}
                variants.append(
                    _Variant(name, run, point, with_settings(policy, settings) if point else policy)
                )
    for key in axes:
        if not any(key in variant.settings for variant in variants):
            raise InputError(f"none of these policies has the setting {key}; remove it from the grid")
    return variants


def _keywords_at(point: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The call's keywords with a grid point over them. They are merged first, as each may need the other."""
    merged = dict(keywords)
    for key, value in point.items():
        section, _, setting = key.partition(".")
        if key == "scenario":
            merged[key] = value
        elif not key.startswith(_SLO):
            merged[section] = {**given_settings(section, merged.get(section)), setting: value}
    if limits := {key.removeprefix(_SLO): value for key, value in point.items() if key.startswith(_SLO)}:
        objective = given_settings("objective", merged.get("objective"))
        given = objective.get("slo")
        merged["objective"] = {
            **objective,
            "slo": (dict(given) if isinstance(given, Mapping | SLO) else {}) | limits,
        }
    return merged


def _blocks(source: Source, seeds: list[int]) -> list[list[int]]:
    """The same for any number of workers, so that results and journals are too."""
    size = max(1, min(_BLOCK_SEEDS, _BLOCK_REQUESTS // source.episode_length))
    return [seeds[first : first + size] for first in range(0, len(seeds), size)]
