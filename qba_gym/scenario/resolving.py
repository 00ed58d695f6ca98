"""From keywords, presets and files to a scenario."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qba_gym._checks import InputError, Settings, unknown
from qba_gym._files import PathLike, as_path, check_version, read_toml
from qba_gym.scenario.combined import FORMAT_VERSION, KEYWORDS, SECTIONS, Scenario, names_files
from qba_gym.scenario.engine import inherited

PRESETS = Path(__file__).parent.with_name("presets")
_PACES = ("rate", "load")


def resolve(scenario: PathLike | Scenario = "paper", **sections: Any) -> Scenario:
    """The scenario that the shared keywords describe."""
    base = scenario if isinstance(scenario, Scenario) else _load(scenario)
    changed = {}
    for name, given in sections.items():
        if name not in SECTIONS:
            owners = [section for section, model in SECTIONS.items() if name in model.model_fields]
            if owners:
                raise InputError(f"{name} belongs inside {owners[0]}: write {owners[0]}={{{name!r}: ...}}")
            raise InputError(unknown("keyword", name, KEYWORDS))
        if settings := given_settings(name, given):
            if isinstance(settings.get("slo"), Mapping):  # its limits layer like any other settings
                settings = {**settings, "slo": {**dict(base.objective.slo or {}), **settings["slo"]}}
            if name == "objective" and isinstance(settings.get("tiers"), Mapping):
                settings = {**settings, "tiers": _layered(base.objective.tiers or {}, settings["tiers"])}
            below = inherited(base.engine, settings) if name == "engine" else dict(getattr(base, name))
            if name == "workload" and any(_is_set(settings.get(key)) for key in _PACES):
                below |= dict.fromkeys(_PACES)  # either takes the other's place
            changed[name] = SECTIONS[name](**{**below, **settings})
    return base.model_copy(update=changed) if changed else base


def _layered(below: Any, above: Any) -> Any:
    """Tiers, a tier or its SLO, with only what is given replaced. In a file, a priority is text."""
    if not isinstance(above, Mapping) or not isinstance(below, Mapping | Settings):
        return above
    merged = {str(key): value for key, value in dict(below).items()}
    return merged | {str(key): _layered(merged.get(str(key)), value) for key, value in above.items()}


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and value == "none")


def given_settings(section: str, given: Any) -> Mapping[str, Any]:
    """What a dict or a settings object sets explicitly."""
    if isinstance(given, SECTIONS[section]):
        return {key: getattr(given, key) for key in given.model_fields_set}
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise InputError(f"{section} must be a dict of settings or a {section.title()}, not {given!r:.80}")
    return given or {}


def from_file_data(data: Mapping[str, Any], path: Path) -> Scenario:
    """The scenario in a parsed file, whose relative paths start at that file's folder."""

    def beside(name: Any, is_path: bool = False) -> Any:
        # A bare word that is no file here names a preset or a public trace.
        is_file = isinstance(name, str) and (Path(name).suffix or (path.parent / name).is_file())
        return os.fspath(path.parent.absolute() / as_path(name)) if is_file or is_path else name

    data = dict(data)
    if isinstance(data.get("workload"), dict) and "trace" in data["workload"]:
        trace = data["workload"]["trace"]
        data["workload"] = {**data["workload"], "trace": beside(trace, names_files(trace, path.parent))}
    try:
        return resolve(beside(data.pop("scenario", "paper")), **data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def preset_names() -> list[str]:
    return ["paper", *sorted(path.stem for path in PRESETS.glob("*.toml"))]


def _load(scenario: PathLike) -> Scenario:
    if not isinstance(scenario, str | os.PathLike):
        raise InputError(f"scenario must be a preset's name or a TOML file's path, not {scenario!r:.80}")
    if isinstance(scenario, str) and (preset := _preset(scenario)):
        return preset
    path = as_path(scenario)
    if not path.suffix and not path.is_file():
        raise InputError(f"{unknown('scenario', os.fspath(scenario), preset_names())}, or give a TOML file")
    return _read(path)


@functools.cache
def _preset(name: str) -> Scenario | None:
    if name == "paper":
        return Scenario()
    return _read(PRESETS / f"{name}.toml") if name in preset_names() else None


def _read(path: Path) -> Scenario:
    data = read_toml(path)
    check_version(data, FORMAT_VERSION, path)
    data.pop("format_version", None)
    if data.get("scenario", "paper") not in preset_names():
        raise InputError(f"{path}: {unknown('preset', data['scenario'], preset_names())}")
    return from_file_data(data, path)
