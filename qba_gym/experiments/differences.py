"""A scenario in words: how it differs from a preset, or from the one that an agent was trained on.

They are read off the scenario's fields, so a new setting needs nothing here.
"""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qba_gym._checks import Settings
from qba_gym._files import as_path
from qba_gym.baselines.names import BARS
from qba_gym.scenario import MAX_REQUESTS, Engine, Scenario, Workload, preset_names, resolve
from qba_gym.scenario.timing import COEFFICIENTS
from qba_gym.traffic.generator import DEFAULT_RATE, DEFAULT_REQUESTS

# Against these, a workload's pace and length always show.
_GENERATED = Scenario(workload=Workload(load=1e-4, requests=MAX_REQUESTS))
_TRACE = Scenario(workload=Workload(trace="", max_tokens=None))
# These choose which requests are scored, and scoring on others than training saw is right.
_SAMPLING = ("workload.requests", "workload.split", "workload.parts", "workload.warmup")


def describe(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> str:
    varied, is_generated = list(varied), all(each.workload.trace is None for each in scenarios)
    traffic = _changes_from(_GENERATED if is_generated else _TRACE, scenarios, "workload", varied)
    traffic = sorted((each for each in traffic if each != "load=none"), key=lambda each: "trace=" not in each)
    labels = "the true classes" if is_generated else "the trace's predictions, or else the true classes"
    predictor, objective, fleet = (
        _changes_from(resolve(), scenarios, section, varied)
        for section in ("predictor", "objective", "fleet")
    )
    traffic = ["sessions"] * ("sessions=True" in traffic) + [*filter("sessions=True".__ne__, traffic)]
    predictor = ["classes by cache" if each == "long_by=cache" else each for each in predictor]
    parts = {
        "server": [server_of(scenarios, varied)],
        "traffic": ["generated"] * is_generated + traffic,
        "predictor": predictor or [labels],
        "objective": objective,
        "fleet": fleet,
    }
    return "\n".join(f"{name}: {', '.join(words)}" for name, words in parts.items() if words)


def server_of(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> str:
    """The nearest server with a name, and how these differ from it."""
    likes = _servers_like(scenarios[0].engine)
    changes = {name: _changes_from(base, scenarios, "engine", varied) for name, base in likes.items()}
    nearest = min(changes, key=lambda name: len(changes[name]))
    return ", ".join([nearest, *changes[nearest]])


def _servers_like(engine: Engine) -> dict[str, Scenario]:
    """A preset lends its name only if its timing is the same, and a task only if its whole engine is."""

    def is_like(name: str) -> bool:
        own = resolve(name).engine
        same_timing = all(getattr(own, key) == getattr(engine, key) for key in COEFFICIENTS)
        return own == engine if name in BARS else same_timing

    names = sorted(preset_names(), key=lambda name: name.endswith("-shifting"))  # those borrow their servers
    presets = {name: resolve(name) for name in names if name != "paper" and is_like(name)}
    return {"the paper's": resolve(), "vLLM's": Scenario(engine=Engine(server="vllm")), **presets}


def _changes_from(
    base: Scenario, scenarios: Sequence[Scenario], section: str, varied: Iterable[str] = ()
) -> list[str]:
    """Each setting of a section that differs from the base's, as key=value."""
    shown = {
        key: text_of(found[0]) if len(found) == 1 else "varied"
        for key, found in _values_of(scenarios).items()
    }
    usual = {key: text_of(value) for key, value in _flat_settings(base).items()}
    return [
        f"{key.partition('.')[2]}={text}"
        for key, text in (shown | dict.fromkeys(varied, "varied")).items()
        if key.startswith(f"{section}.") and text != usual.get(key, "none")
    ]


def warn_if_other(
    label: str, trained: Scenario, scenarios: Sequence[Scenario], varied: Iterable[str] = ()
) -> None:
    known, differences = _flat_settings(trained), []
    only_reported = () if trained.objective.measure == "slo" else ("objective.slo",)
    ignored = (*_SAMPLING, "fleet.router", *only_reported, *varied)
    for key, values in _values_of(scenarios).items():
        others = [value for value in values if not _is_within(value, known.get(key))]
        if others and not key.startswith(ignored):
            here = text_of(others[0]) + (" and others" if len(others) > 1 else "")
            differences.append(f"{key} was {text_of(known.get(key))}, and is {here}")
    if differences:
        warnings.warn(f"{label} was trained on another scenario: {'; '.join(differences)}", stacklevel=2)


def differences_between(one: Scenario, other: Scenario) -> list[str]:
    return [
        f"{key} is {' and '.join(map(text_of, values))}"
        for key, values in _values_of([one, other]).items()
        if len({*map(text_of, values)}) > 1
    ]


def _values_of(scenarios: Sequence[Scenario]) -> dict[str, list[Any]]:
    """Each setting's distinct values."""
    rows = [_flat_settings(scenario) for scenario in scenarios]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: list({repr(row.get(key)): row.get(key) for row in rows}.values()) for key in keys}


def _flat_settings(scenario: Scenario) -> dict[str, Any]:
    settings = {key: value for key, value in _flat(scenario).items() if not key.startswith("engine.fit")}
    trace = scenario.workload.trace
    if trace is None:
        settings["workload.rate"] = scenario.workload.rate or (
            None if scenario.workload.load else DEFAULT_RATE
        )
        settings["workload.requests"] = scenario.workload.requests or DEFAULT_REQUESTS
    elif not isinstance(trace, str):
        settings["workload.trace"] = f"a table of {len(trace):,} rows"
    elif os.path.lexists(as_path(trace)):  # one file has many spellings
        settings["workload.trace"] = os.path.realpath(as_path(trace))
    return settings


def _flat(settings: Settings | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in dict(settings).items():
        is_nested = isinstance(value, Settings | Mapping)
        flat |= _flat(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def _is_within(value: Any, trained: Any) -> bool:
    """A range was drawn from in training, so it covers any number or range inside it."""
    ends = value if isinstance(value, tuple) else (value,)
    if isinstance(trained, tuple) and all(isinstance(end, int | float) for end in (*ends, *trained)):
        return all(min(trained) <= end <= max(trained) for end in ends)
    return bool(value == trained)


def text_of(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(text_of, value))})"
    text = "none" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)
    return text.encode(errors="backslashreplace").decode()
