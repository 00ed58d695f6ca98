"""How a journal of version 1 identified its sweep. The tables say what that held, and must never change.

Our classes are known here by name, since every other package stands above this one.
"""

import functools
import inspect
import json
from pathlib import Path
from typing import Any

import numpy as np

from qba_gym._checks import Settings
from qba_gym._files import read_json

_ARGUMENTS = {
    "AA": ("gamma",),
    "QBA": ("gamma", "k"),
    "HRRN": ("exponent", "long_weight"),
    "Priority": ("fn", "oracle"),
    "Agent": ("env_id", "env_kwargs", "policy", "wrappers"),
}
_SETTINGS = {
    "Workload": (
        *("rate", "requests", "warmup", "max_tokens", "long_quantile", "long_tokens", "arrival_cv2"),
        *("drift", "drift_period", "trace", "split", "token_scale", "columns", "time_unit", "day_first"),
        *("decimal",),
    ),
    "Predictor": ("short_to_long", "long_to_short", "log_error", "function"),
    "Engine": (
        *("token_budget", "decode_block", "kv_capacity", "kv_safety", "kv_packing", "max_running"),
        *("kv_overflow", "aging_reference", "base_time", "time_per_token", "knee_tokens"),
        *("time_per_kv_token", "concurrency_slowdown", "jitter"),
    ),
    "Objective": ("short_tail_weight", "long_tail_weight", "tail_power", "slo"),
    "SLO": ("ttft", "tpot", "latency"),
    "Scenario": ("workload", "predictor", "engine", "objective"),
}
_DEFAULTS = {"kv_overflow": "count"}
_COLUMNS = ("arrival", "prompt_tokens", "response_tokens", "true_long", "predicted_long", "predicted_tokens")
_FITTED = (
    "base_time",
    "time_per_token",
    "knee_tokens",
    "time_per_kv_token",
    "request_overhead",
    "lone_token_time",
)
# It hashed these classes' source text, which any edit would change.
_WRAPPERS = {
    "FlatAction": "06cacaa4cc0305a580db4fa134df3493ab45d5fa5ecaf890f6815f183cafef5a",
    "BoxAction": "d37b5be24409e1064f902bb68c26607400b7011b4ce20abfc5ceacffbc731cb7",
}


def is_version_1(journal: Path) -> bool:
    try:
        with journal.open() as file:
            return bool(json.loads(file.readline()).get("format_version", 1) == 1)
    except (AttributeError, OSError, ValueError):  # its reader says what is wrong
        return False


@functools.cache
def replaced_agents() -> dict[str, Any]:
    """What identified each shipped agent that has since been retrained or withdrawn."""
    return read_json(Path(__file__).with_name("replaced-agents.json"))


def replaced_name(policy: Any) -> str | None:
    name = getattr(policy, "_shipped_as", None)
    return name if name in replaced_agents() else None


def as_it_was(value: Any) -> Any:
    """The parts by which it identified a value, or the value itself where nothing has changed."""
    names = _our_names(value if isinstance(value, type) else type(value))
    if isinstance(value, type):
        return _WRAPPERS.get(names[0], value) if names and names[0] == value.__name__ else value
    if "Source" in names:
        prefixes = [value.prefixes.names] if len(value.prefixes.names) else []
        return [value.scenario, columns_in_use(value), *prefixes]
    if isinstance(value, Settings):
        return _changed_settings(value)
    if "Agent" in names and (replaced := replaced_name(value)):
        return replaced_agents()[replaced]
    return [type(value).__name__, _attributes(value)] if {"Baseline", "Agent"} & {*names} else value


def with_alternatives(value: Any) -> Any:
    """As `as_it_was`, for a scenario that release 0.2 calibrated."""
    parts = as_it_was(value)
    if _our_names(type(value))[:1] != ["Fit"]:
        return parts
    others = parts.pop("rivals", ())
    listed = {name: [getattr(other, name) for other in others] for name in _FITTED}
    varied = {name: values for name, values in listed.items() if len(set(values)) > 1}
    return {"alternatives": varied, **parts} if varied else parts


def columns_in_use(source: Any) -> dict[str, Any] | None:
    """Only a later setting brought a later column into play."""
    if source.windows is None:
        return None
    uses_all = _uses_later_settings(source.scenario)
    return {
        name: column
        for name, column in source.windows.trace.columns.items()
        if (uses_all and (name != "priority" or source.priorities)) or name in _COLUMNS
    }


def _our_names(kind: type) -> list[str]:
    return [each.__name__ for each in kind.__mro__ if each.__module__.startswith("qba_gym.")]


def _changed_settings(settings: Settings) -> dict[str, Any]:
    changed = {}
    for key, value in sorted(settings):
        field = type(settings).model_fields[key]
        # Release 0.1 called no default factory, so it always listed a scenario's four sections.
        default = field.get_default(call_default_factory=True) if _is_later(settings, key) else field.default
        if key != "trace" and value != _DEFAULTS.get(key, default):
            changed[key] = value
    return changed


def _is_later(settings: Settings, key: str) -> bool:
    return key not in _SETTINGS.get(_our_names(type(settings))[0], ())


def _uses_later_settings(settings: Settings) -> bool:
    return any(
        _is_later(settings, key) or (isinstance(value, Settings) and _uses_later_settings(value))
        for key, value in _changed_settings(settings).items()
    )


def _attributes(policy: Any) -> dict[str, Any]:
    ours = next(kind for kind in type(policy).__mro__ if kind.__module__.startswith("qba_gym."))
    is_ours = type(policy) is ours
    attributes = {name: value for name, value in vars(policy).items() if not (is_ours and name[0] == "_")}
    for name, parameter in inspect.signature(ours).parameters.items():
        if name not in _ARGUMENTS.get(ours.__name__, ()) and _is_at_default(policy, parameter):
            attributes.pop(name, None)
    if options := attributes.get("env_kwargs"):
        attributes["env_kwargs"] = dict(
            item for item in options.items() if item != ("observation", "bounded")
        )
    return dict(sorted(attributes.items()))


def _is_at_default(policy: Any, parameter: inspect.Parameter) -> bool:
    field = getattr(policy, "__dataclass_fields__", {}).get(parameter.name)
    default = field.default_factory() if field and callable(field.default_factory) else parameter.default
    return np.array_equal(getattr(policy, parameter.name), default)
