"""Checks of user input, the wording of their errors, and the types that tell those from bugs."""

import difflib
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field

MAX_TIERS = 16  # of priority, for which a queue has room


class InputError(ValueError):
    """The caller's input is wrong. The message names the cause and the remedy."""


class KeywordError(InputError, TypeError):
    """Libraries such as TorchRL try a keyword, and go on without it if they get Python's own error."""

    @classmethod
    def about(cls, name: str, message: str) -> "KeywordError":
        return cls(f"{message} (unexpected keyword argument {name!r})")


class MissingExtraError(ModuleNotFoundError):
    """An optional dependency is not installed. The message says how to install it."""


class CompileError(RuntimeError):
    """This Numba, as it is set up, cannot compile the engine. The message says what to change."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones."""
    known = list(known)
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(known)}"


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")
    return int(value)


def real_number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
    return float(value)


def check_k(k: Any) -> int:
    return whole_number("k", k, 1, 10**9)


def check_gamma(gamma: Any) -> float:
    return real_number("gamma", gamma, 0, 1)


def assignments(texts: Iterable[str] | None) -> dict[str, str]:
    """Each KEY=VALUE, where one text may hold several, separated by commas."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        for part in [text] if re.search(r"[{'\"]", text) else re.split(r",(?=\s*[A-Za-z_][\w.]*=)", text):
            key, equals, value = (piece.strip() for piece in part.partition("="))
            if not (key and equals and value):
                raise InputError(f"cannot read {part!r}; write KEY=VALUE")
            if key in pairs:
                raise InputError(f"{key} is given twice; keep one")
            pairs[key] = value
    return pairs


def _number(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | str):
        raise InputError("should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Count = Annotated[Whole, Field(ge=1, le=10**9)]
Positive = Annotated[Real, Field(gt=0, le=1e9)]
NonNegative = Annotated[Real, Field(ge=0, le=1e9)]
Share = Annotated[Real, Field(ge=0, le=1)]


class Settings(pydantic.BaseModel):
    """Frozen settings whose errors are plain `ValueError`s that name the key."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        section = type(self).__name__.lower()
        for key in values:
            if key not in type(self).model_fields:
                raise InputError(unknown(f"{section} setting", key, type(self).model_fields))
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise InputError(_explain(section, error.errors()[0], values)) from None
        object.__setattr__(self, "__pydantic_fields_set__", set(values))  # without what validators add


Section = TypeVar("Section", bound=Settings)


def spelled(settings: Settings) -> dict[str, Any]:
    """Those that somebody gave, as opposed to defaults."""
    return {key: value for key, value in settings if key in settings.model_fields_set}


def filled(kind: type[Section], given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Section:
    """With other defaults than the class's own, which still count as not `spelled`."""
    settings = kind(**{**defaults, **given})
    object.__setattr__(settings, "__pydantic_fields_set__", set(given))
    return settings


def _explain(section: str, problem: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not problem["loc"]:
        return f"{section}: {reason}"
    key = problem["loc"][0]
    if key not in values:
        return f"{section}.{key} is missing"
    if isinstance(values[key], Mapping):
        return f"{section}.{key}: {reason}"
    return f"{section}.{key} = {values[key]!r:.80}: {reason}"
