"""Starting and resuming a training run."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch

from qba_gym._checks import InputError
from qba_gym._files import PathLike, as_path, check_new
from qba_gym.agents import store
from qba_gym.agents.training import run_folder
from qba_gym.agents.training.imitation import Imitation
from qba_gym.agents.training.ppo import PpoLearner
from qba_gym.agents.training.recipe import TUNE_K_RECIPE, Recipe, observing, read_recipe
from qba_gym.envs.agent import Agent
from qba_gym.scenario import Scenario, as_plain_data, resolve
from qba_gym.scenario.resolving import as_released
from qba_gym.stored.agents import DEFAULT_RECIPE, observing_as_then
from qba_gym.stored.scenarios import RELEASES
from qba_gym.traffic.holdout import for_training
from qba_gym.traffic.source import Source

_LOCK = ".lock"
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
    if not resume:
        recipe, sources = _as_begun_today(recipe_path, changes, keywords)
        _check_unused(folder)
        store.warn_if_hidden(out)
    elif not (folder / run_folder.SETTINGS).is_file():
        raise InputError(f"{folder} holds no training run to resume; start one without resume")
    else:
        recipe, scenario = run_folder.read_settings(folder)
        sources = [*map(Source, _scenarios_of(recipe, scenario))]
        run_folder.check_same_traces(folder, sources)
        if recipe_path or changes or keywords:
            _check_same(folder, (recipe, sources), _meanings_of(folder, recipe_path, changes, keywords))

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
                    run_folder.write_settings(folder, recipe, sources)
                trainer.run()
        except filelock.Timeout:
            raise InputError(
                f"another process is training in {folder}; wait for it, or use another folder"
            ) from None
    return store.load(folder)


def _check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(path.name != _LOCK for path in folder.iterdir())):
        raise InputError(f"{folder} already exists; train into a new folder, or resume the run in it")
    check_new(folder / run_folder.SETTINGS)


def _as_begun_today(path: PathLike | None, changes: Mapping[str, Any], keywords: Mapping[str, Any]) -> _Begun:
    recipe, scenario = read_recipe(path or TUNE_K_RECIPE, changes, keywords)
    sources = [for_training(Source(each)) for each in _scenarios_of(recipe, scenario)]
    mix = [as_plain_data(source.scenario) for source in sources[1:]]
    return observing(recipe, scenario).model_copy(update={"mix": mix}), sources


def _meanings_of(
    folder: Path, path: PathLike | None, changes: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Iterator[_Begun]:
    """What these arguments could have begun, in the release that began the run."""
    if not run_folder.began_earlier(folder):
        yield _as_begun_today(path, changes, keywords)
        return
    for release, each in itertools.product(RELEASES, [path] if path else [TUNE_K_RECIPE, DEFAULT_RECIPE]):
        recipe, scenario = read_recipe(each, changes, keywords, functools.partial(as_released, release))
        recipe = recipe.model_copy(update={"env": observing_as_then(recipe.env_id, recipe.env)})
        yield recipe, [*map(Source, _scenarios_of(recipe, scenario))]


def _check_same(folder: Path, stored: _Begun, meanings: Iterator[_Begun]) -> None:
    def settings(recipe: Recipe, sources: list[Source]) -> list[Any]:
        return [recipe.model_copy(update={"mix": []}), *(as_plain_data(each.scenario) for each in sources)]

    with warnings.catch_warnings(action="ignore"):  # the run's own scenarios have given them
        if settings(*stored) not in itertools.starmap(settings, meanings):
            raise InputError(
                f"the run in {folder} was started with other settings; to resume it, give only its folder"
            )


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
