"""Saying which scenario a command runs, and how it differs from the one that an agent was trained on.

Both are read off the scenario's fields, so a new setting needs nothing here.
"""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qba_gym._checks import Settings
from qba_gym._files import as_path
from qba_gym.scenario import Engine, Scenario, preset_names, resolve
from qba_gym.scenario.fit import COEFFICIENTS
from qba_gym.tasks.bars import BARS
from qba_gym.workloads.synthetic import DEFAULT_RATE, DEFAULT_REQUESTS

# These choose which requests are scored, and scoring on others than training saw is right.
_SAMPLING = ("workload.requests", "workload.split", "workload.parts", "workload.warmup")
_PAPER = resolve()


def say_scenario(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> None:
    """A command that sweeps gives every scenario, or names the settings that it varies in `varied`."""
    print(describe(scenarios, varied), file=sys.stderr)


def describe(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> str:
    values = _values_of(scenarios)
    shown = {key: _text(found[0]) if len(found) == 1 else "varied" for key, found in values.items()}
    shown |= dict.fromkeys(varied, "varied")

    def changes(section: str, of: Scenario = _PAPER, always: Sequence[str] = ()) -> list[str]:
        base = {key: _text(value) for key, value in _settings_of(of).items()}
        return [
            f"{key.partition('.')[2]}={text}"
            for key, text in shown.items()
            if key.startswith(f"{section}.") and (text != base.get(key, "none") or key in always)
        ]

    servers = {name: changes("engine", base) for name, base in _servers_like(scenarios[0].engine).items()}
    server = min(servers, key=lambda name: len(servers[name]))
    always = ("workload.rate", "workload.requests")
    if values["workload.trace"] == [None]:
        traffic = ["generated", *(each for each in changes("workload", always=always) if each != "rate=none")]
        labels = "the true classes"
    else:
        given = changes("workload", always=always)
        traffic = sorted(
            (change for change in given if change not in ("rate=none", "requests=none")),
            key=lambda change: not change.startswith("trace="),
        )
        labels = "the trace's predictions, or else the true classes"
    parts = {
        "server": [server, *servers[server]],
        "traffic": traffic,
        "predictor": changes("predictor") or [labels],
        "objective": changes("objective"),
        "fleet": changes("fleet"),
    }
    return "\n".join(f"{name}: {', '.join(words)}" for name, words in parts.items() if words)


def _servers_like(engine: Engine) -> dict[str, Scenario]:
    """A preset lends its name only if its timing is the same, and a task only if its whole engine is."""

    def is_like(name: str) -> bool:
        own = resolve(name).engine
        same_timing = all(getattr(own, key) == getattr(engine, key) for key in COEFFICIENTS)
        return own == engine if name in BARS else same_timing

    presets = {name: resolve(name) for name in preset_names() if is_like(name)}
    return {"the paper's": _PAPER, "vLLM's": resolve(engine={"server": "vllm"}), **presets}


def warn_if_other(
    label: str, trained: Scenario, scenarios: Sequence[Scenario], varied: Iterable[str] = ()
) -> None:
    known, differences = _settings_of(trained), []
    only_reported = () if trained.objective.measure == "slo" else ("objective.slo",)
    ignored = (*_SAMPLING, "fleet.router", *only_reported, *varied)
    for key, values in _values_of(scenarios).items():
        others = [value for value in values if not _is_within(value, known.get(key))]
        if others and not key.startswith(ignored):
            here = _text(others[0]) + (" and others" if len(others) > 1 else "")
            differences.append(f"{key} was {_text(known.get(key))}, and is {here}")
    if differences:
        warnings.warn(f"{label} was trained on another scenario: {'; '.join(differences)}", stacklevel=2)


def _values_of(scenarios: Sequence[Scenario]) -> dict[str, list[Any]]:
    """Each setting's distinct values."""
    rows = [_settings_of(scenario) for scenario in scenarios]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: list({repr(row.get(key)): row.get(key) for row in rows}.values()) for key in keys}


def _settings_of(scenario: Scenario) -> dict[str, Any]:
    settings = {key: value for key, value in _flat(scenario).items() if not key.startswith("engine.fit")}
    trace = scenario.workload.trace
    if trace is None:
        settings["workload.rate"] = scenario.workload.rate or (
            None if scenario.workload.load else DEFAULT_RATE
        )
        settings["workload.requests"] = scenario.workload.requests or DEFAULT_REQUESTS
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


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    text = "none" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)
    return text.encode(errors="backslashreplace").decode()
