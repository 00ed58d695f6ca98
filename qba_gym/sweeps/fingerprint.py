"""What identifies a sweep, so that a journal is resumed only by the sweep that began it.

A setting counts only when it is not at its default, so that adding one changes no fingerprint.
"""

import contextlib
import hashlib
import inspect
import json
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from qba_gym._checks import Settings
from qba_gym.baselines.base import Baseline
from qba_gym.policies.actors import StockActor
from qba_gym.policies.agent import Agent
from qba_gym.policies.normalizer import Normalizer
from qba_gym.supply.source import Source

Rewrite = Callable[[Any], Any]


def fingerprint_of(value: Any, rewrite: Rewrite = lambda value: value) -> str:
    """`rewrite` comes before each step of taking the value apart, and serves an older journal."""

    def describe(value: Any) -> Any:
        match parts := _parts_of(rewrite(value)):
            case list() | tuple():
                return [*map(describe, parts)]
            case dict():
                return [[key, describe(item)] for key, item in parts.items()]
        return parts

    return hashlib.sha256(json.dumps(describe(value)).encode()).hexdigest()


def _parts_of(value: Any) -> Any:
    """JSON, or a container of further values, that differs if results would."""
    match value:
        case None | bool() | int() | float() | str() | list() | tuple() | dict():
            return value
        case np.ndarray():
            return hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
        case Source():
            return [value.scenario, value.windows and value.windows.trace.columns, value.prefixes.names]
        case Settings():  # without the trace's name, since its columns stand for it
            fields = type(value).model_fields
            return {
                key: item
                for key, item in sorted(value)
                if key != "trace" and item != fields[key].get_default(call_default_factory=True)
            }
        case Baseline() | Agent():
            return [type(value).__name__, _attributes_of(value)]
        case Normalizer():
            moments = {key: [part.mean, part.var] for key, part in value.by_key().items()}
            return [moments, value.epsilon, value.clip]
        case StockActor():
            return [value.settings, dict(sorted(value.weights.items()))]
        case type() if value.__module__.startswith("qba_gym."):
            return value.__name__
    if isinstance(getattr(value, "weights", None), dict):
        return dict(sorted(value.weights.items()))
    if hasattr(value, "state_dict"):
        return {name: tensor.cpu().numpy() for name, tensor in value.state_dict().items()}
    source = ""
    with contextlib.suppress(OSError, TypeError):  # an importable function pickles as its name alone
        source = inspect.getsource(value)
    return hashlib.sha256(source.encode() + cloudpickle.dumps(value)).hexdigest()


def _attributes_of(policy: Baseline | Agent) -> dict[str, Any]:
    """With whatever a user has added. Our own private ones never change how a policy acts."""
    is_ours, parameters = (
        type(policy).__module__.startswith("qba_gym."),
        inspect.signature(type(policy)).parameters,
    )
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    return {
        name: value
        for name, value in sorted(vars(policy).items())
        if not (is_ours and (name.startswith("_") or (name in defaults and value == defaults[name])))
    }
