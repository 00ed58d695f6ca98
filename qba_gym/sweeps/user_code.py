"""What a user's functions read from their modules: constants, helpers and classes.

An importable function pickles as its name, so a sweep's fingerprint misses a change to any of these.
"""

import argparse
import contextlib
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import joblib
import numpy as np
import pandas as pd

from qba_gym.baselines.base import Baseline
from qba_gym.policies.agent import Agent
from qba_gym.sweeps.fingerprint import fingerprint_of

_DATA = np.ndarray | np.generic | pd.DataFrame | pd.Series | pd.Index
_HOLDERS = Baseline | Agent | types.SimpleNamespace | argparse.Namespace
# How a method, a partial, a property or a decorator holds the function that does the work.
_WRAPPED = ("__func__", "func", "args", "keywords", "fget", "__wrapped__", "pyfunc")
# Python writes these into a class by itself, some of them only once it has been used.
_BOOKKEEPING = ("__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "__dataclass_fields__")


def code_fingerprint(roots: Iterable[Any]) -> str | None:
    """None if these objects lead to none of the user's code."""
    walk = _Walk()
    for root in roots:
        walk.describe(root)
    return fingerprint_of(walk.found) if walk.found else None


@functools.cache
def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None or f"{module}.".startswith("qba_gym."):
        return module == "__main__"
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not is_installed and not Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


class _Walk:
    """Libraries count by name alone, since their inner state differs from one process to the next."""

    def __init__(self) -> None:
        self.found: list[Any] = []
        self._seen: dict[Any, tuple[int, Any]] = {}  # it holds each object, so that no id is used twice

    def describe(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        """`names` are those that the code at hand mentions, and so all that it can read of a module."""
        match value:
            case None | bool() | int() | float() | str():
                return value
            case bytes() | complex() | range() | slice() | PurePath():
                return repr(value)
            case tuple():
                return [self.describe(item, names) for item in value]
            case set() | frozenset():
                return sorted(fingerprint_of(self.describe(item, names)) for item in value)
            case types.CodeType():
                return self.describe((value.co_code, value.co_consts, value.co_names))
        key = (id(value), names if isinstance(value, types.ModuleType) else None)
        if key in self._seen:
            return ["again", self._seen[key][0]]
        self._seen[key] = len(self._seen), value
        return self._describe_once(value, names)

    def _describe_once(self, value: Any, names: frozenset[str]) -> Any:
        match value:
            case list():
                return self.describe(tuple(value), names)
            case dict():
                return self.describe(tuple(value.items()), names)
            case types.ModuleType():
                return self._read(vars(value), names) if _is_users(value.__name__) else value.__name__
            case types.FunctionType() if _is_users(value.__globals__.get("__name__")):
                self.found.append(self._function(value))
                return value.__qualname__
            case type():
                if _is_users(value.__module__):
                    members = {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING}
                    self.found.append(self.describe((value.__bases__, members)))
                return value.__qualname__
            case types.MethodType():
                return self.describe((value.__func__, value.__self__))
        return [self.describe(type(value)), self._state(value)]

    def _function(self, function: types.FunctionType) -> Any:
        names, held = frozenset(_names_in(function.__code__)), []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that is not yet set
                held.append(cell.cell_contents)
        own = (function.__code__, function.__defaults__, function.__kwdefaults__, *held)
        return [self.describe(own, names), self._read(function.__globals__, names)]

    def _read(self, namespace: Mapping[str, Any], names: frozenset[str]) -> Any:
        return [[name, self.describe(namespace[name], names)] for name in sorted(names & set(namespace))]

    def _state(self, value: Any) -> Any:
        kind = type(value)
        if hasattr(kind, "state_dict") and hasattr(kind, "forward"):  # a torch network
            return fingerprint_of(value)
        if isinstance(value, _HOLDERS) or _is_users(kind.__module__):
            return self.describe(tuple(sorted(getattr(value, "__dict__", {}).items())))
        if isinstance(value, _DATA) or hasattr(kind, "fit"):
            with contextlib.suppress(Exception):  # a model that cannot be pickled
                return joblib.hash(value)
        if callable(value) or isinstance(value, property | classmethod | functools.cached_property):
            return self.describe(tuple(getattr(value, name, None) for name in ("__name__", *_WRAPPED)))
        return None
