"""Policies over a grid of settings and seeds, in parallel."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qba_gym._checks import InputError, unknown
from qba_gym._files import PathLike
from qba_gym._progress import progress_bar
from qba_gym.baselines.names import NAMED, settings_of, with_settings
from qba_gym.evaluation.own_metrics import named_metrics
from qba_gym.evaluation.playing import check_runnable, measure_all
from qba_gym.evaluation.simulation import (
    as_table,
    check_seeds,
    identify,
    name_policies,
)
from qba_gym.evaluation.tables import check_table_path, write_table
from qba_gym.policies.agent import Policy, portable
from qba_gym.scenario import SECTIONS, SLO, Scenario, given_settings, resolve
from qba_gym.scenario.sections import policy_text
from qba_gym.supply.source import Source
from qba_gym.sweeps.journal import open_journal
from qba_gym.sweeps.workers import run_tasks
from qba_gym.workloads.requests import REPORTING_SEEDS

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


def sweep(
    policies: Any,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] = REPORTING_SEEDS,
    *,
    metrics: Any = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    **scenario: Any,
) -> pd.DataFrame:
    """`evaluate` at every point of a grid such as `{"workload.rate": [28, 32], "policy.k": [2, 5]}`.

    The table gains a column for each key. A `policy.` key applies to the baselines that have that setting.
    The work runs on `jobs` local processes (default: all cores), or on the Dask scheduler at `cluster`.
    With `out` (.csv or .parquet) the table is saved, and an interrupted sweep resumes when called again.
    """
    path = None if out is None else check_table_path(out, overwrite)
    seeds, named, own = check_seeds(seeds), name_policies(policies), named_metrics(metrics)
    axes = check_grid(grid, len(seeds) * len(named))
    variants = _variants(named, {key: values for key, values in axes.items() if key.startswith(_POLICY)})
    points = scenario_points(axes)
    sources = sources_at(points, scenario, [variant.policy for variant in variants], seeds)
    for source in sources:
        source.warn_of_repeats(seeds)
    blocks = [(point, block) for point, source in enumerate(sources) for block in _blocks(source, seeds)]
    runnable = [portable(variant.policy) for variant in variants]

    with contextlib.ExitStack() as stack:
        labels = [variant[:3] for variant in variants]
        code = [*runnable, sources[0].scenario.predictor.function, *dict(own).values()]
        journal = path and stack.enter_context(
            open_journal(path, [labels, runnable, sources, seeds, *own], code)
        )
        results = dict(journal.finished) if journal else {}
        tasks = {
            key: functools.partial(measure_all, runnable, sources[point].narrowed_to(block), block, own)
            for key, (point, block) in enumerate(blocks)
            if key not in results
        }
        with progress_bar("simulating", len(blocks), progress) as bar:
            bar.show(len(results))
            for key, result in run_tasks(tasks, jobs, cluster):
                results[key] = result
                if journal:
                    journal.add(key, result)
                bar.advance()

        rows: dict[tuple[int, int], list[dict[str, Any]]] = {}
        for key, (point, block) in enumerate(blocks):
            for position, (name, run, settings, policy) in enumerate(variants):
                rows.setdefault((point, position), []).extend(
                    {
                        **identify(name, run, policy, seed, sources[point]),
                        **points[point],
                        **settings,
                        **measured,
                    }
                    for seed, measured in zip(block, results[key][position], strict=True)
                )
        table = as_table([row for group in rows.values() for row in group], list(axes), own)
        if path:
            write_table(table, path)
    return table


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


def sources_at(
    points: Sequence[Mapping[str, Any]],
    keywords: Mapping[str, Any],
    policies: Sequence[Policy],
    seeds: Sequence[int],
) -> list[Source]:
    """Each point's source, checked against the policies and seeds."""
    sources, traces = [], dict[str, Any]()
    for point in points:
        try:
            source = Source(scenario_at(point, keywords))
            check_runnable(policies, source, seeds)
        except InputError as error:
            if point:
                where = ", ".join(f"{key}={value!r:.80}" for key, value in point.items())
                error.args = (f"at the grid point {where}: {error}",)
            raise
        # A file is read once, but a DataFrame could have changed, so each point has just copied it.
        if (windows := source.windows) and isinstance(source.scenario.workload.trace, pd.DataFrame):
            windows.trace = traces.setdefault(windows.digest, windows.trace)
        sources.append(source)
    return sources


def _variants(policies: Mapping[str, Sequence[Policy]], axes: Mapping[str, list[Any]]) -> list[_Variant]:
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


def scenario_at(point: Mapping[str, Any], keywords: Mapping[str, Any]) -> Scenario:
    """The call's keywords with a grid point over them. They are merged first, as each may need the other."""
    merged = dict(keywords)
    for key, value in point.items():
        section, _, setting = key.partition(".")
        if key == "scenario":
            merged[key] = value
        elif not key.startswith(_SLO):
            merged[section] = {**given_settings(section, merged.get(section)), setting: value}
    limits = {key.removeprefix(_SLO): value for key, value in point.items() if key.startswith(_SLO)}
    if limits:
        objective = given_settings("objective", merged.get("objective"))
        given = objective.get("slo")
        merged["objective"] = {
            **objective,
            "slo": (dict(given) if isinstance(given, Mapping | SLO) else {}) | limits,
        }
    return resolve(**merged)


def _blocks(source: Source, seeds: list[int]) -> list[list[int]]:
    """The same for any number of workers, so that results and journals are too."""
    size = max(1, min(_BLOCK_SEEDS, _BLOCK_REQUESTS // source.episode_length))
    return [seeds[first : first + size] for first in range(0, len(seeds), size)]
