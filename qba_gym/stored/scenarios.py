"""Old scenario files, and the presets and defaults of the releases up to 0.3."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qba_gym._files import as_path, read_toml

Data = dict[str, Any]

RELEASES = ("0.3", "0.2")  # 0.1 differs from 0.2 only in what it lacks
_RETIRED = Path(__file__).with_name("presets")
_PRESETS = Path(__file__).parent.with_name("presets")
_OLD_PREDICTOR = {
    **{"short_to_long": 0, "long_to_short": 0, "log_error": "none", "enabled": True, "learned": False},
    **{"long_by": "response", "long_share": "none"},
}
_ALWAYS_WRITTEN = {"short_to_long", "long_to_short", "log_error"}
_TIMES = (
    "base_time",
    "time_per_token",
    "knee_tokens",
    "time_per_kv_token",
    "lone_token_time",
    "request_overhead",
)


def from_version_1(data: Mapping[str, Any]) -> Data:
    """Of a scenario or a recipe. A preset that has gone becomes the table of its settings."""
    data = with_rivals(data)
    predictor = data.get("predictor")
    is_whole = isinstance(predictor, Mapping) and predictor.keys() >= _ALWAYS_WRITTEN
    if is_whole and data["predictor"].items() <= _OLD_PREDICTOR.items():  # `save` wrote it, and not its user
        del data["predictor"]
    if retired := _preset_in(_RETIRED, data.get("scenario")):
        data["scenario"] = retired
    if isinstance(data.get("mix"), list):
        data["mix"] = [
            from_version_1(each if isinstance(each, Mapping) else {"scenario": each}) for each in data["mix"]
        ]
    return data


def as_it_ran(data: Mapping[str, Any]) -> Data:
    """The scenario in an old agent or run. Settings that came later get the values that it ran under."""
    match data:  # such a load is now taken for a percentage, and a schedule gives the same pace
        case {"workload": {"load": int(high) | float(high) | [_, high] as load, **rest}} if high >= 10:
            share = [each / high for each in load] if isinstance(load, list) else 1.0
            data = {**data, "workload": {**rest, "load": share, "schedule": [[0, high]]}}
    return {"scenario": "paper", **with_rivals(data)}


def with_rivals(data: Mapping[str, Any]) -> Data:
    """Release 0.2 stored a fit's other timings as `alternatives`, a list for each coefficient."""
    match data:
        case {"engine": {"fit": {"alternatives": Mapping() as listed, **fit}, **engine}}:
            own = {name: engine[name] for name in _TIMES if name in engine}
            timing = {"timing": "knee", "time_per_kv_token": 0, "time_per_pair": 0, **own}
            if all(isinstance(values, list) for values in listed.values()):
                rows = zip(*listed.values(), strict=False)
                rivals = [timing | dict(zip(listed, row, strict=True)) for row in rows]
                return {
                    **data,
                    "engine": {**engine, "fit": {**fit, **({"rivals": rivals} if rivals else {})}},
                }
    return dict(data)


def layers_in(release: str, scenario: Any) -> list[tuple[Data, Path]]:
    """What a preset's name or a file meant then: settings to lay over "paper", each with its file."""
    if not isinstance(scenario, str | os.PathLike):
        return []
    for folder in (_RETIRED / release, _RETIRED, _PRESETS):
        if (preset := _preset_in(folder, scenario)) is not None:
            is_hard = scenario == "paper-hard"  # whose file is empty, now that it is the default
            return [({"engine": {"kv_overflow": "preempt"}} if is_hard else preset, folder / str(scenario))]
    data = read_toml(path := as_path(scenario))
    data.pop("format_version", None)
    base = data.pop("scenario", None)
    return [*layers_in(release, _beside(base, path)), (with_rivals(data), path)]


def _beside(name: Any, path: Path) -> Any:
    return path.parent / as_path(name) if isinstance(name, str) and Path(name).suffix else name


def _preset_in(folder: Path, name: Any) -> Data | None:
    files = {path.stem: path for path in folder.glob("*.toml")}
    return with_rivals(read_toml(files[name])) if isinstance(name, str) and name in files else None
