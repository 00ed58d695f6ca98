"""From keywords, presets and files to a scenario, and back to plain data.

A section remembers which of its settings were given. The others are worked out again after each layer, since
the right default depends on whether the traffic is a trace.
"""

import functools
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import Field

from qba_gym._checks import InputError, Settings, filled, spelled, unknown
from qba_gym._files import PathLike, as_path, check_new, check_version, read_toml, write_file
from qba_gym.scenario.engine import Engine, inherited, needs_measured_server
from qba_gym.scenario.sections import OF_ITS_TRAFFIC, Fleet, Objective, Predictor, Workload
from qba_gym.stored.scenarios import from_version_1, layers_in

FORMAT_VERSION = 2

SECTIONS: dict[str, type[Settings]] = {
    "workload": Workload,
    "predictor": Predictor,
    "engine": Engine,
    "objective": Objective,
    "fleet": Fleet,
}
KEYWORDS = ("scenario", *SECTIONS)


class Scenario(Settings):
    """All five sections, resolved. Accepted wherever `scenario=` is."""

    workload: Workload = Field(default_factory=Workload)
    predictor: Predictor = Field(default_factory=Predictor)
    engine: Engine = Field(default_factory=Engine)
    objective: Objective = Field(default_factory=Objective)
    fleet: Fleet = Field(default_factory=Fleet)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a TOML file that `scenario=` reads back. It leaves out what was left to the defaults."""
        path, data = check_new(path, overwrite), dict[str, Any](format_version=FORMAT_VERSION)
        paced = {key for key in OF_ITS_TRAFFIC if getattr(self.workload, key) != getattr(Workload(), key)}
        for name, settings in as_plain_data(self).items():
            given = getattr(self, name).model_fields_set | (paced if name == "workload" else set())
            if section := {key: value for key, value in settings.items() if key in given}:
                data[name] = section
        write_file(path, tomli_w.dumps(data))


def has_tiers(scenario: Scenario) -> bool:
    """Whether it makes anything of priorities, which a trace may have in any case."""
    is_by_priority = scenario.engine.scheduling_policy == "priority"
    return is_by_priority or bool(scenario.workload.priorities or scenario.objective.tiers)


def names_files(trace: Any, folder: Path) -> bool:
    """Whether a trace is a file, a folder, a glob or one run of a file, rather than a public trace's name."""
    return isinstance(trace, str) and ((folder / as_path(trace)).exists() or bool(set(trace) & set("*?[#")))


def as_plain_data(scenario: Scenario) -> dict[str, Any]:
    """Every setting as data that TOML and JSON can hold, and that `resolve` reads back."""
    trace = scenario.workload.trace
    if not isinstance(trace, str | None) or scenario.predictor.function is not None:
        raise InputError(
            "a scenario with a DataFrame trace or a predictor function cannot be saved; write the trace "
            "to a file (with a predicted_tokens column, if any) and give its path"
        )

    def plain(value: Any) -> Any:
        if isinstance(value, Settings):
            return {key: plain(item) for key, item in value if key != "function"}
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        return "none" if value is None else [*map(plain, value)] if isinstance(value, tuple) else value

    data = plain(scenario)
    if trace is not None and names_files(trace, Path()):
        data["workload"]["trace"] = os.fspath(as_path(trace).absolute())
    return data


PRESETS = Path(__file__).parent.with_name("presets")
DEFAULT_PRESET = "paper-hard"
MEASURED_SERVER = "vllm-rtxpro6000x2-qwen3-32b"  # its cache holds the longest request of each public trace
Resolver = Callable[..., Scenario]
_PACES = ("rate", "load")


def resolve(scenario: PathLike | Scenario | None = None, **sections: Any) -> Scenario:
    """The scenario that the shared keywords describe."""
    base = Scenario() if scenario is None else scenario if isinstance(scenario, Scenario) else _load(scenario)
    for name in sections.keys() - SECTIONS:
        if owners := [section for section, model in SECTIONS.items() if name in model.model_fields]:
            raise InputError(f"{name} belongs inside {owners[0]}: write {owners[0]}={{{name!r}: ...}}")
        raise InputError(unknown("keyword", name, KEYWORDS))
    given = {name: given_settings(name, sections.get(name)) for name in SECTIONS}
    workload = _workload(base.workload, given["workload"])
    has_trace = workload.trace is not None
    engine = _engine({**inherited(base.engine, given["engine"]), **given["engine"]}, has_trace)
    usual = "cache" if workload.sessions and engine.prefix_caching else "size" if has_trace else None
    predictor = _predictor({**spelled(base.predictor), **given["predictor"]}, usual)
    if predictor.long_by == "cache" and not engine.prefix_caching:
        raise InputError(
            'long_by = "cache" needs prefix caching; set engine.server to "vllm" and leave prefix_caching '
            'on, or set predictor.long_by to "size"'
        )
    return Scenario(
        workload=workload,
        predictor=predictor,
        engine=engine,
        objective=Objective(**_objective(base.objective, given["objective"])),
        fleet=Fleet(**{**spelled(base.fleet), **given["fleet"]}),
    )


def _workload(below: Workload, given: Mapping[str, Any]) -> Workload:
    trace = given.get("trace", below.trace)
    is_same = trace is below.trace or (isinstance(trace, str) and trace == str(below.trace))
    defaults = {key: getattr(below, key) for key in OF_ITS_TRAFFIC if is_same}
    defaults |= {"max_tokens": None} if _is_set(trace) else {}
    replaced = _PACES * any(_is_set(given.get(key)) for key in _PACES)
    if _is_set(given.get("concurrency")):
        replaced = (*_PACES, "schedule")
    kept = dict(spelled(below))
    if replaced and not _is_set(given.get("load")):  # these went with the load, and nobody need be warned
        defaults |= {key: kept.pop(key) for key in ("load_at", "load_every") if key in kept}
    return filled(Workload, {**kept, **dict.fromkeys(replaced), **given}, defaults)


def _predictor(given: Mapping[str, Any], usual: str | None) -> Predictor:
    """On a trace, the `usual` classes are ones that a real server can work out."""
    if not usual:
        return Predictor(**given)
    has_source = _is_set(given.get("log_error")) or given.get("function") is not None
    learns = given.get("long_by", usual) == "size" and given.get("enabled", True) and not has_source
    return filled(Predictor, given, {"long_by": usual, "learned": bool(learns)})


def suiting_trace(scenario: Scenario, columns: Collection[str]) -> Scenario:
    """With the defaults for a trace that has these columns. Its own predictions replace the learned ones."""
    if (has_sessions := "think" in columns) != scenario.workload.sessions:
        given = {key: value for key, value in spelled(scenario.workload).items() if key != "sessions"}
        workload = filled(Workload, given, dict(scenario.workload) | {"sessions": has_sessions})
        scenario = resolve(scenario.model_copy(update={"workload": workload}))
    predictor = scenario.predictor
    if "learned" in predictor.model_fields_set or not predictor.learned:
        return scenario
    if "predicted_long" in columns and not {"long_by", "long_share"} & predictor.model_fields_set:
        return resolve(scenario, predictor={"long_by": "response", "learned": False})
    return resolve(scenario, predictor={"learned": False}) if "predicted_tokens" in columns else scenario


def _engine(given: Mapping[str, Any], has_trace: bool) -> Engine:
    if not needs_measured_server(given, has_trace):
        return Engine(**given)
    # Its fit would only warn that a server which nobody chose was measured on other traffic.
    measured = spelled(_load(MEASURED_SERVER).engine) | {"fit": None}
    if isinstance(budget := given.get("token_budget"), numbers.Integral):
        measured["max_running"] = max(min(int(measured["max_running"] or 1), int(budget)), 1)
    return filled(Engine, given, measured)


def _objective(below: Objective, given: Mapping[str, Any]) -> dict[str, Any]:
    return {**spelled(below), **{key: _layered(getattr(below, key, None), given[key]) for key in given}}


def _layered(below: Any, above: Any) -> Any:
    """An SLO, tiers or a tier, with only what is given replaced. In a file, a priority is text."""
    if not isinstance(above, Mapping) or not isinstance(below, Mapping | Settings):
        return above
    merged = {str(key): value for key, value in dict(below).items()}
    return merged | {str(key): _layered(merged.get(str(key)), value) for key, value in above.items()}


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and value == "none")


def given_settings(section: str, given: Any) -> Mapping[str, Any]:
    """What a dict or a settings object sets explicitly."""
    if isinstance(given, SECTIONS[section]):
        return spelled(given)
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise InputError(f"{section} must be a dict of settings or a {section.title()}, not {given!r:.80}")
    return given or {}


def from_file_data(data: Mapping[str, Any], path: Path, read: Resolver = resolve) -> Scenario:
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
        base = beside(data.pop("scenario", None))
        return read(as_preset(read(**base)) if isinstance(base, Mapping) else base, **data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_preset(scenario: Scenario) -> Scenario:
    """The same, but with a pace and windows that other traffic does not inherit."""
    workload = scenario.workload
    given = {key: value for key, value in spelled(workload).items() if key not in OF_ITS_TRAFFIC}
    return scenario.model_copy(update={"workload": filled(Workload, given, dict(workload))})


def as_own(scenario: Scenario) -> Scenario:
    """An agent's, whose file spells out every setting. Those at their defaults follow later layers again."""
    usual, given = resolve(workload={"trace": scenario.workload.trace}), dict[str, Any]()
    for name, section in scenario:
        given[name] = {
            key: value
            for key, value in section
            if key == "trace" or value != getattr(getattr(usual, name), key)
        }
    given["engine"] = dict(scenario.engine) if given["engine"] else {}
    if scenario.predictor != resolve(**given).predictor:  # one default can depend on another setting
        given["predictor"] = dict(scenario.predictor)
    return as_preset(resolve(**given))


def as_released(release: str, scenario: Any = None, **sections: Any) -> Scenario:
    """What `resolve` gave in an earlier release, for the stored work that began there."""
    base = scenario if isinstance(scenario, Scenario) else _load("paper")
    for data, path in layers_in(release, scenario):
        base = from_file_data({**data, "scenario": base}, path)
    return resolve(base, **sections)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_settings(path: Path) -> dict[str, Any]:
    """Of a scenario or a recipe, in today's format."""
    data = read_toml(path)
    check_version(data, FORMAT_VERSION, path)
    return from_version_1(data) if data.pop("format_version", 1) == 1 else data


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
    return as_preset(_read(PRESETS / f"{name}.toml")) if name in preset_names() else None


def _read(path: Path) -> Scenario:
    data = read_settings(path)
    base = data.get("scenario", DEFAULT_PRESET)
    if not isinstance(base, Mapping) and base not in preset_names():
        raise InputError(f"{path}: {unknown('preset', base, preset_names())}")
    return from_file_data(data, path)
