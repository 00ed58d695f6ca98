"""Starting a training run, and resuming one from the settings in its `run.json`."""

import contextlib
import functools
import itertools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch

from qba_gym._checks import InputError
from qba_gym._files import PathLike, as_path, check_new, check_version, names_in, read_json, write_file
from qba_gym.agents import store
from qba_gym.agents.training.imitation import Imitation
from qba_gym.agents.training.learner import validated
from qba_gym.agents.training.ppo import PpoLearner
from qba_gym.agents.training.recipe import BY_CACHE_RECIPE, TUNE_K_RECIPE, Recipe, file_of, read_recipe
from qba_gym.agents.training.report import print_report
from qba_gym.envs.agent import Agent
from qba_gym.envs.kinds import with_observation
from qba_gym.experiments.journal import fingerprint_of
from qba_gym.experiments.limits import meets, unmet
from qba_gym.scenario import Scenario, as_plain_data, resolve
from qba_gym.scenario.resolving import as_released
from qba_gym.stored import agents as stored
from qba_gym.stored.sweeps import columns_in_use
from qba_gym.traffic.holdout import for_training
from qba_gym.traffic.source import Source

_FORMAT_VERSION = 4
_SETTINGS, _LOCK = "run.json", ".lock"
_Begun = tuple[Recipe, list[Source]]


def train_run(
    recipe_path: PathLike | None,
    out: PathLike,
    resume: bool,
    changes: Mapping[str, Any],
    keywords: Mapping[str, Any],
    on_scenario: Callable[[Scenario], None] = lambda _: None,
) -> Agent:
    folder = as_path(out)
    changes = {name: value for name, value in changes.items() if value is not None}
    if resume and (recipe_path or changes or keywords) and _holds_no_work(folder):
        resume = False  # it was killed before it had written its settings, which are given again
    if resume:
        recipe, sources = _resumed(folder, recipe_path, changes, keywords)
    else:
        recipe, sources = _begun(recipe_path, changes, keywords)
        _check_unused(folder)
        store.warn_if_hidden(out)

    on_scenario(sources[0].scenario)
    for source in sources:
        source.check_every_seed()
    learner = Imitation if recipe.rollouts else PpoLearner
    with _one_thread():
        trainer = learner(recipe, sources, folder)  # checks all settings before any writing
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(folder / _LOCK, timeout=0):
                if not resume:
                    _check_unused(folder)  # again, now that no other process can start here
                    _write_settings(folder, recipe, sources)
                trainer.run()
        except filelock.Timeout:
            raise InputError(
                f"another process is training in {folder}; wait for it, or use another folder"
            ) from None
    if not meets(trainer.limits, reached := validated(store.description_of(folder))):
        raise InputError(f"{unmet(trainer.limits, reached, 'checkpoint')}. That one is the agent in {folder}")
    print_report(folder, recipe, sources[0], trainer.rules[0], trainer.limits)
    return store.load(folder)


def _holds_no_work(folder: Path) -> bool:
    return folder.is_dir() and names_in(folder) <= {_LOCK}


def _check_unused(folder: Path) -> None:
    if folder.exists() and not _holds_no_work(folder):
        raise InputError(f"{folder} already exists; train into a new folder, or resume the run in it")
    check_new(folder / _SETTINGS)


def _begun(path: PathLike | None, changes: Mapping[str, Any], keywords: Mapping[str, Any]) -> _Begun:
    recipe, scenario = read_recipe(path or TUNE_K_RECIPE, changes, keywords)
    sources = [for_training(Source(each)) for each in _scenarios_of(recipe, scenario)]
    scenario = sources[0].scenario  # which knows whether its trace has sessions
    if scenario.predictor.long_by == "cache" and file_of(path or TUNE_K_RECIPE) == TUNE_K_RECIPE:
        recipe, _ = read_recipe(BY_CACHE_RECIPE, changes, keywords)
    mix = [as_plain_data(source.scenario) for source in sources[1:]]
    options = with_observation(recipe.env_id, recipe.env, scenario)  # the same in all of its scenarios
    return recipe.model_copy(update={"env": options, "mix": mix}), sources


def _write_settings(folder: Path, recipe: Recipe, sources: list[Source]) -> None:
    settings = {
        "format_version": _FORMAT_VERSION,
        "recipe": recipe.model_dump(),
        "scenario": as_plain_data(sources[0].scenario),
        "trace_sha256": _trace_checksum(sources[0]),
        "mix_sha256": [_trace_checksum(source) for source in sources[1:]],
    }
    write_file(folder / _SETTINGS, json.dumps(settings, indent=2) + "\n")


def _resumed(
    folder: Path, path: PathLike | None, changes: Mapping[str, Any], keywords: Mapping[str, Any]
) -> _Begun:
    if not (file := folder / _SETTINGS).is_file():
        raise InputError(f"{folder} holds no training run to resume; start one without resume")
    settings = read_json(file)
    check_version(settings, _FORMAT_VERSION, file)
    is_old = settings.get("format_version") != _FORMAT_VERSION
    try:
        settings = stored.run_from_version_3(settings) if is_old else settings
        recipe, scenario = Recipe(**settings["recipe"]), resolve(**settings["scenario"])
        if is_old:
            checksums = stored.trace_checksums(settings, folder, scenario.workload.trace)
        else:
            checksums = [settings["trace_sha256"], *settings["mix_sha256"]]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}); restore it, or train into a new folder") from None
    sources = [*map(Source, _scenarios_of(recipe, scenario))]

    # Scores on other requests could not be compared with that of the best agent so far.
    for source, checksum in zip(sources, checksums, strict=False):
        if checksum != _trace_checksum(source, is_old):
            raise InputError(
                f"{source.scenario.workload.trace} has changed since the run in {folder} began; restore it, "
                "or train into a new folder"
            )
    if path or changes or keywords:
        with warnings.catch_warnings(action="ignore"):  # the run's own scenarios have given them
            meanings = (
                _begun_earlier(path, changes, keywords) if is_old else [_begun(path, changes, keywords)]
            )
            if _comparable(recipe, sources) not in itertools.starmap(_comparable, meanings):
                raise InputError(
                    f"the run in {folder} was started with other settings; to resume it, give only its folder"
                )
    return recipe, sources


def _begun_earlier(
    path: PathLike | None, changes: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Iterator[_Begun]:
    """What these arguments could have begun in an earlier release."""
    for release, each in stored.beginnings(path, TUNE_K_RECIPE):
        recipe, scenario = read_recipe(each, changes, keywords, functools.partial(as_released, release))
        recipe = recipe.model_copy(update={"env": stored.observing_as_then(recipe.env_id, recipe.env)})
        yield recipe, [*map(Source, _scenarios_of(recipe, scenario))]


def _comparable(recipe: Recipe, sources: list[Source]) -> list[Any]:
    return [recipe.model_copy(update={"mix": []}), *(as_plain_data(each.scenario) for each in sources)]


def _trace_checksum(source: Source, is_old: bool = False) -> str | None:
    if not source.windows:
        return None
    columns = columns_in_use(source) if is_old else source.windows.trace.columns
    return fingerprint_of([columns, source.prefixes.names] if len(source.prefixes.names) else columns)


def _scenarios_of(recipe: Recipe, scenario: Scenario) -> list[Scenario]:
    return [scenario, *(resolve(**data) for data in recipe.mix)]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Networks this small gain nothing from threads, and runs side by side would fight over them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
