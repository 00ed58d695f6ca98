"""Saved agents and training runs of versions 1 to 3."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qba_gym.stored.scenarios import Data, as_it_ran

DEFAULT_RECIPE = Path(__file__).with_name("default-recipe.toml")
_ONCE_BOUNDED = ("QBAServing-v0", "QBAAdmission-v0")


def observing_as_then(env_id: Any, options: Any) -> Any:
    """An env's options, in which the bounded observation went without saying."""
    if env_id not in _ONCE_BOUNDED or not isinstance(options, Mapping):
        return options
    return {**options, "observation": options.get("observation", "bounded")}


def agent_from_version_3(description: Mapping[str, Any]) -> Data:
    upgraded = dict(description)
    if "env_kwargs" in description:
        upgraded["env_kwargs"] = observing_as_then(description.get("env_id"), description["env_kwargs"])
    if isinstance(description.get("scenario"), Mapping):
        upgraded["scenario"] = as_it_ran(description["scenario"])
    return upgraded


def run_from_version_3(settings: Mapping[str, Any]) -> Data:
    recipe = dict(settings["recipe"])
    recipe["env"] = observing_as_then(recipe["env_id"], recipe["env"])
    recipe["mix"] = [as_it_ran(each) for each in recipe.get("mix", [])]
    return {**settings, "recipe": recipe, "scenario": as_it_ran(settings["scenario"])}
