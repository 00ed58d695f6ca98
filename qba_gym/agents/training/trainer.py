"""Starting and resuming a training run."""

import contextlib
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
from qba_gym.agents.training.recipe import TUNE_K_RECIPE, Recipe, read_recipe
from qba_gym.policies.agent import Agent
from qba_gym.scenario import Scenario, as_plain_data, resolve
from qba_gym.scenario.fit import COEFFICIENTS
from qba_gym.supply.source import Source

_LOCK = ".lock"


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
        recipe, scenario = read_recipe(recipe_path, changes, keywords)
        _check_unused(folder)
        store.warn_if_hidden(out)
    elif not (folder / run_folder.SETTINGS).is_file():
        raise InputError(f"{folder} holds no training run to resume; start one without resume")
    else:
        recipe, scenario = run_folder.read_settings(folder)
        if recipe_path or changes or keywords:
            paths = [recipe_path] if recipe_path else [None, TUNE_K_RECIPE]  # the function's or the command's
            _check_same(folder, (recipe, scenario), [read_recipe(path, changes, keywords) for path in paths])

    on_scenario(scenario)
    sources = [*map(Source, _scenarios_of(recipe, scenario))]
    if resume:
        run_folder.check_same_traces(folder, sources)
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


def _check_same(folder: Path, stored: tuple[Recipe, Scenario], meant: list[tuple[Recipe, Scenario]]) -> None:
    """Scenarios are compared as read, since each release writes more of their settings."""
    own, began = stored[0].model_copy(update={"mix": []}), _scenarios_of(*stored)
    for recipe, scenario in meant:
        wanted = _scenarios_of(recipe, scenario)
        retimed = [*map(_timed_as, wanted, began), *wanted[len(began) :]]
        if (own, [*map(as_plain_data, began)]) == (
            recipe.model_copy(update={"mix": []}),
            [*map(as_plain_data, retimed)],
        ):
            if any(each is not other for each, other in zip(retimed, wanted, strict=True)):
                warnings.warn(
                    f"the run in {folder} goes on with the batch times that it began with", stacklevel=4
                )
            return
    raise InputError(
        f"the run in {folder} was started with other settings; to resume it, give only its folder"
    )


def _scenarios_of(recipe: Recipe, scenario: Scenario) -> list[Scenario]:
    return [scenario, *(resolve(**data) for data in recipe.mix)]


def _timed_as(wanted: Scenario, began: Scenario) -> Scenario:
    """A run may have begun on a preset of version 0.2, whose times have been corrected since."""
    if (began.engine.timing, wanted.engine.timing) != ("knee", "roofline"):
        return wanted
    times = {key: getattr(began.engine, key) for key in ("timing", "fit", *COEFFICIENTS)}
    return wanted.model_copy(update={"engine": wanted.engine.model_copy(update=times)})


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Networks this small gain nothing from threads, and runs side by side would fight over them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
