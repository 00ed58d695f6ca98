"""The five sections as one scenario, and as plain data."""

import os
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import Field

from qba_gym._checks import InputError, Settings
from qba_gym._files import PathLike, as_path, check_new, write_file
from qba_gym.scenario.engine import Engine
from qba_gym.scenario.sections import OF_ITS_TRAFFIC, Fleet, Objective, Predictor, Workload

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
