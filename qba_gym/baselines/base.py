"""What all baselines share. A baseline is plain data: its class names a rule, and its fields set it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from qba_gym._checks import InputError, real_number, whole_number
from qba_gym._layers import layers_of
from qba_gym.scheduling.rules import Setting

KINDS: dict[str, type["Baseline"]] = {}  # by name


def knob(
    default: Any, low: float, high: float, *, grid: Sequence[float] = (), fine: Sequence[float] = ()
) -> Any:
    """A setting with its limits, the values that `tune` tries, and the finer ones of the search for a bar."""
    return dataclasses.field(default=default, metadata={"limits": (low, high), "grid": grid, "fine": fine})


def knobs_of(baseline: Any) -> dict[str, Mapping[str, Any]]:
    fields = dataclasses.fields(baseline) if dataclasses.is_dataclass(baseline) else ()
    return {field.name: field.metadata | {"default": field.default} for field in fields if field.metadata}


class Baseline:
    """A scheduler or a router that `simulate` and `evaluate` run directly on the engine.

    One of ours is declared with its `rule`, a code of `scheduling/`, and with its `name` as text.
    """

    oracle = False
    _rule: ClassVar[int]
    _shown_if_used: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, name: str = "", rule: int | None = None) -> None:
        if rule is not None:
            cls._rule = rule
        if name:
            KINDS[name] = cls

    def __post_init__(self) -> None:
        for name, about in knobs_of(self).items():
            (whole_number if type(about["default"]) is int else real_number)(
                name, getattr(self, name), *about["limits"]
            )

    def __repr__(self) -> str:
        """This names it in tables."""
        shown = (
            f"{key}={value!r}"
            for key, value in sorted(vars(self).items(), key=lambda item: item[0] == "long_share")
            if key[0] != "_" and value is not None and (value or key not in self._shown_if_used)
        )
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def bind(self, env: Any) -> Any:
        """An object with SB3's `predict` that plays this baseline in `env`, a single or vector env."""
        layers = list(layers_of(env)) or [env]
        return bound_in(layers[-1], self, layers)


@dataclasses.dataclass(frozen=True, repr=False)
class ByClass(Baseline):
    """A rule that tells long requests from short. With a `long_share`, it draws that line for itself."""

    long_share: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.long_share is not None:
            real_number("long_share", self.long_share, 0, 1)


def labels_of(baseline: Any) -> dict[str, Any]:
    """The settings of the predictor that a rule brings along."""
    share = baseline.long_share if isinstance(baseline, ByClass) else None
    return {} if share is None else {"long_share": share}


@functools.singledispatch
def bound_in(innermost: Any, baseline: Baseline, layers: list[Any]) -> Any:
    """Our envs register how, since only they know what their actions mean."""
    raise InputError(
        f"bind needs a qba-gym env in this process, not {innermost!r:.80}; make one with gym.make"
    )


def setting_of(baseline: Baseline) -> Setting:
    """The baseline as a queue takes it."""
    return Setting(
        baseline._rule, **{key: value for key, value in vars(baseline).items() if key in Setting._fields}
    )
