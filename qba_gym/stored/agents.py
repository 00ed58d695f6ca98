"""Saved agents and training runs of versions 1 to 3."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from qba_gym.stored.scenarios import RELEASES, Data, as_it_ran

_DEFAULT_RECIPE = Path(__file__).with_name("default-recipe.toml")
_ONCE_BOUNDED = ("QBAServing-v0", "QBAAdmission-v0")


def observing_as_then(env_id: Any, options: Any) -> Any:
    """An env's options, in which the bounded observation went without saying."""
    if env_id not in _ONCE_BOUNDED or not isinstance(options, Mapping):
        return options
    return {**options, "observation": options.get("observation", "bounded")}


def agent_from_version_3(description: Mapping[str, Any], terms_from: Callable[[Data], Data]) -> Data:
    """`terms_from` works out the terms from a description's scenario, for one that did not record them."""
    upgraded = dict(description)
    if "env_kwargs" in description:
        upgraded["env_kwargs"] = observing_as_then(description.get("env_id"), description["env_kwargs"])
    if isinstance(description.get("scenario"), Mapping):
        upgraded["scenario"] = as_it_ran(description["scenario"])
    elif description.get("env_id") == "QBATuneK-v0" and isinstance(upgraded.get("env_kwargs"), Mapping):
        upgraded["env_kwargs"] = {
            "observation": "scale_free",
            **upgraded["env_kwargs"],
        }  # no scenario says so
    return upgraded if "terms" in upgraded else {**upgraded, "terms": terms_from(upgraded)}


def run_from_version_3(settings: Mapping[str, Any]) -> Data:
    recipe = dict(settings["recipe"])
    recipe["env"] = observing_as_then(recipe["env_id"], recipe["env"])
    recipe["mix"] = [as_it_ran(each) for each in recipe.get("mix", [])]
    return {**settings, "recipe": recipe, "scenario": as_it_ran(settings["scenario"])}


def trace_checksums(settings: Mapping[str, Any], folder: Path, trace: Any) -> list[str | None]:
    """Those that a run recorded. The first runs recorded none, and later ones none for a mix."""
    if "trace_sha256" in settings:
        return [settings["trace_sha256"], *settings.get("mix_sha256", [])]
    if trace is not None:
        warnings.warn(
            f"the run in {folder} has no checksum of {trace}; if that has changed, train into a new folder",
            stacklevel=2,
        )
    return []


def checkpoint_has_checksum(header: Mapping[str, Any]) -> bool:
    return header.get("format_version", 1) > 1


def beginnings(recipe: Any, default: Path) -> Iterator[tuple[Any, Any]]:
    """Each release and recipe that a run may have begun with. `train` and the command differed in default."""
    return itertools.product(RELEASES, [recipe] if recipe else [default, _DEFAULT_RECIPE])
