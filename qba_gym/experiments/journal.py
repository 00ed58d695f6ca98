"""An unfinished sweep on disk, and the fingerprint by which only that sweep resumes it."""

import argparse
import contextlib
import functools
import hashlib
import inspect
import json
import sys
import sysconfig
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import cloudpickle
import filelock
import joblib
import numpy as np
import pandas as pd

from qba_gym._checks import InputError, Settings
from qba_gym._files import check_version, write_file, writing
from qba_gym.baselines.base import Baseline
from qba_gym.envs.agent import Agent
from qba_gym.envs.sb3_models import Normalizer
from qba_gym.traffic.source import Source

FORMAT_VERSION = 2


def journal_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.unfinished")


def read_journal(path: Path) -> tuple[dict[str, Any], dict[int, Any], int]:
    """Its header, the results by task, and the bytes that hold them."""
    content = path.read_bytes()
    whole = content[: content.rfind(b"\n") + 1]  # a kill may have cut the last line short
    try:
        header, *entries = map(json.loads, whole.splitlines())
        check_version(header, FORMAT_VERSION, path)
        finished = {entry["task"]: entry["results"] for entry in entries}
        return header | {"settings": header["settings"]}, finished, len(whole)
    except (AttributeError, KeyError, TypeError, UnicodeError, json.JSONDecodeError):
        raise InputError(f"{path} is damaged; delete it to start this sweep again") from None


def other_settings(path: Path) -> InputError:
    return InputError(
        f"{path} holds an unfinished sweep with other policies, grid, seeds or scenario; "
        "repeat those to resume it, choose another output, or delete it"
    )


class Journal:
    def __init__(self, path: Path, fingerprint: str, code: str | None) -> None:
        self.path = path
        if not path.exists():
            begun = {"format_version": FORMAT_VERSION, "settings": fingerprint, "code": code}
            write_file(path, json.dumps(begun) + "\n")
        header, self.finished, length = read_journal(path)
        if header["settings"] != fingerprint:
            raise other_settings(path)
        if header.get("code", code) != code:
            raise InputError(
                f"{path} holds an unfinished sweep with other code: one of your functions, or something that "
                "it reads, has changed; undo that to resume it, choose another output, or delete it"
            )
        if code and "code" not in header:
            warnings.warn(
                f"{path} is from a release that did not record what your functions read; if any of that has "
                "changed, delete it and start again",
                stacklevel=2,
            )
        with path.open("rb+") as file:
            file.truncate(length)

    def add(self, task: int, results: Any) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps({"task": task, "results": results}) + "\n")


@contextlib.contextmanager
def open_journal(out: Path, fingerprint: str, code: Iterable[Any]) -> Iterator[Journal]:
    """The journal beside `out`. It is removed once the block ends without an error."""
    path = journal_of(out)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    try:
        with filelock.FileLock(lock, timeout=0):
            yield Journal(path, fingerprint, code_fingerprint(code))
            path.unlink()
    except filelock.Timeout:
        raise InputError(f"another process is writing {out}; wait for it, or choose another output") from None
    lock.unlink(missing_ok=True)


def fingerprint_of(value: Any, rewrite: Callable[[Any], Any] = lambda value: value) -> str:
    """A setting counts only when it is not at its default, so that adding one changes no fingerprint.

    `rewrite` comes before each step of taking the value apart, and serves an older journal.
    """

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
        case type() if value.__module__.startswith("qba_gym."):
            return value.__name__
    if isinstance(getattr(value, "weights", None), dict):
        weights = dict(sorted(value.weights.items()))
        return [value.settings, weights] if hasattr(value, "settings") else weights
    if hasattr(value, "state_dict"):
        return {name: tensor.cpu().numpy() for name, tensor in value.state_dict().items()}
    source = ""
    with contextlib.suppress(OSError, TypeError):  # an importable function pickles as its name alone
        source = inspect.getsource(value)
    return hashlib.sha256(source.encode() + cloudpickle.dumps(value)).hexdigest()


def _attributes_of(policy: Baseline | Agent) -> dict[str, Any]:
    """With whatever a user has added. Our own private ones never change how a policy acts."""
    if not type(policy).__module__.startswith("qba_gym."):
        return dict(sorted(vars(policy).items()))
    parameters = inspect.signature(type(policy)).parameters
    return {
        name: value
        for name, value in sorted(vars(policy).items())
        if name[0] != "_" and not (name in parameters and np.array_equal(value, parameters[name].default))
    }


_DATA = np.ndarray | np.generic | pd.DataFrame | pd.Series | pd.Index
_HOLDERS = Baseline | Agent | types.SimpleNamespace | argparse.Namespace
# How a method, a partial, a property or a decorator holds the function that does the work.
_WRAPPED = ("__func__", "func", "args", "keywords", "fget", "__wrapped__", "pyfunc")
# Python writes these into a class by itself, some of them only once it has been used.
_BOOKKEEPING = ("__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "__dataclass_fields__")


def code_fingerprint(roots: Iterable[Any]) -> str | None:
    """Of the constants, helpers and classes that a user's functions read, or None if there are none.

    A pickle would not do. It holds a cached helper by name alone, and its sets and classes differ from one
    process to the next.
    """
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
