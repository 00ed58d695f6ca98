"""What identifies a sweep, so that a journal is resumed only by the sweep that began it.

The tables say what version 1 held, and must never change. Whatever is added later counts only when it is
not at its default, so a version 1 journal keeps its fingerprint.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
from typing import Any

import cloudpickle
import numpy as np

from qba_gym._checks import Settings
from qba_gym.baselines import AA, HRRN, QBA, Priority
from qba_gym.baselines.base import Baseline
from qba_gym.envs.wrappers import BoxAction, FlatAction
from qba_gym.policies.actors import StockActor
from qba_gym.policies.agent import Agent, Policy
from qba_gym.policies.normalizer import Normalizer
from qba_gym.scenario import SLO, Engine, Objective, Predictor, Scenario, Workload
from qba_gym.scenario.combined import has_tiers
from qba_gym.supply.source import Source

_V1_ARGUMENTS: dict[type, tuple[str, ...]] = {
    AA: ("gamma",),
    QBA: ("gamma", "k"),
    HRRN: ("exponent", "long_weight"),
    Priority: ("fn", "oracle"),
    Agent: ("env_id", "env_kwargs", "policy", "wrappers"),
}
_V1_SETTINGS: dict[type, tuple[str, ...]] = {
    Workload: (
        *("rate", "requests", "warmup", "max_tokens", "long_quantile", "long_tokens", "arrival_cv2"),
        *("drift", "drift_period", "trace", "split", "token_scale", "columns", "time_unit", "day_first"),
        *("decimal",),
    ),
    Predictor: ("short_to_long", "long_to_short", "log_error", "function"),
    Engine: (
        *("token_budget", "decode_block", "kv_capacity", "kv_safety", "kv_packing", "max_running"),
        *("kv_overflow", "aging_reference", "base_time", "time_per_token", "knee_tokens"),
        *("time_per_kv_token", "concurrency_slowdown", "jitter"),
    ),
    Objective: ("short_tail_weight", "long_tail_weight", "tail_power", "slo"),
    SLO: ("ttft", "tpot", "latency"),
    Scenario: ("workload", "predictor", "engine", "objective"),
}
_V1_COLUMNS = (
    "arrival",
    "prompt_tokens",
    "response_tokens",
    "true_long",
    "predicted_long",
    "predicted_tokens",
)
# Version 1 hashed these classes' source text, which any edit would change.
_V1_WRAPPERS: dict[type, str] = {
    FlatAction: "06cacaa4cc0305a580db4fa134df3493ab45d5fa5ecaf890f6815f183cafef5a",
    BoxAction: "d37b5be24409e1064f902bb68c26607400b7011b4ce20abfc5ceacffbc731cb7",
}


def fingerprint_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(_describe(value)).encode()).hexdigest()


def trace_fingerprint(source: Source) -> str | None:
    if not source.windows:
        return None
    columns, prefixes = _columns_in_use(source), source.prefixes.names
    return fingerprint_of([columns, prefixes] if len(prefixes) else columns)


def _describe(value: Any) -> Any:
    """JSON that differs if results would."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [_describe(item) for item in value]
        case dict():
            return [[key, _describe(item)] for key, item in value.items()]
        case np.ndarray():
            return hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
        case Source():
            prefixes = [value.prefixes.names] if len(value.prefixes.names) else []
            return _describe([value.scenario, _columns_in_use(value), *prefixes])
        case Settings():
            return _describe(_changed_settings(value))
        case Baseline() | Agent():
            return _describe([type(value).__name__, _policy_attributes(value)])
        case Normalizer():
            moments = {key: [part.mean, part.var] for key, part in value.by_key().items()}
            return _describe([moments, value.epsilon, value.clip])
        case StockActor():
            return _describe([value.settings, dict(sorted(value.weights.items()))])
        case type() if value in _V1_WRAPPERS:
            return _V1_WRAPPERS[value]
    if isinstance(getattr(value, "weights", None), dict):
        return _describe(dict(sorted(value.weights.items())))
    if hasattr(value, "state_dict"):
        return _describe({name: tensor.cpu().numpy() for name, tensor in value.state_dict().items()})
    source = ""
    with contextlib.suppress(OSError, TypeError):  # an importable function pickles as its name alone
        source = inspect.getsource(value)
    return hashlib.sha256(source.encode() + cloudpickle.dumps(value)).hexdigest()


def _changed_settings(settings: Settings) -> dict[str, Any]:
    """Without the trace's name, since its columns stand for it."""
    changed = {}
    for key, value in sorted(settings):
        field = type(settings).model_fields[key]
        # Version 1 called no default factory, so it always listed a scenario's four sections.
        default = field.get_default(call_default_factory=True) if _is_later(settings, key) else field.default
        if key != "trace" and value != default:
            changed[key] = value
    return changed


def _is_later(settings: Settings, key: str) -> bool:
    return not any(key in _V1_SETTINGS.get(kind, ()) for kind in type(settings).__mro__)


def _uses_later_settings(settings: Settings) -> bool:
    return any(
        _is_later(settings, key) or (isinstance(value, Settings) and _uses_later_settings(value))
        for key, value in _changed_settings(settings).items()
    )


def _columns_in_use(source: Source) -> dict[str, np.ndarray] | None:
    """Version 1 results never change, so only a later setting can bring a later column into play."""
    if source.windows is None:
        return None
    uses_all = _uses_later_settings(source.scenario)
    return {
        name: column
        for name, column in source.windows.trace.columns.items()
        if (uses_all and (name != "priority" or has_tiers(source.scenario))) or name in _V1_COLUMNS
    }


def _policy_attributes(policy: Policy) -> dict[str, Any]:
    """The constructor's arguments, and whatever a user has added in a subclass or by assignment."""
    ours = next(kind for kind in type(policy).__mro__ if kind.__module__.startswith("qba_gym."))
    attributes = dict(vars(policy))
    if type(policy) is ours:  # our private attributes only ever follow from the arguments
        attributes = {name: value for name, value in attributes.items() if not name.startswith("_")}
    for name, default in _defaults_of(ours).items():
        if name not in _V1_ARGUMENTS.get(ours, ()):
            attributes[name] = getattr(policy, name)
            if _describe(attributes[name]) == _describe(default):
                del attributes[name]
    return dict(sorted(attributes.items()))


def _defaults_of(kind: type) -> dict[str, Any]:
    defaults = {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults
