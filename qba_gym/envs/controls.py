"""What the actions of QBAServing mean."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qba_gym._checks import InputError, check_gamma, check_k, unknown
from qba_gym.scheduling.state import DEFAULT_GAMMA, DEFAULT_K, PAPER_RULE_CODES, Setting

CONTROLS = ("rule", "k", "gamma")
K_VALUES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14)
GAMMA_VALUES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)
MAX_ACTIONS = 100_000


def _check_rule(rule: Any) -> str:
    if not isinstance(rule, str) or rule.upper() not in PAPER_RULE_CODES:
        raise InputError(unknown("rule", rule, PAPER_RULE_CODES))
    return rule.upper()


_CHECKS: dict[str, Any] = {"rule": _check_rule, "k": check_k, "gamma": check_gamma}


class Controls:
    """The grid of settings that an action chooses from: always in the order rule, k, γ."""

    def __init__(
        self,
        controls: Sequence[str] = CONTROLS,
        fixed: Mapping[str, Any] | None = None,
        k_values: Sequence[int] = K_VALUES,
        gamma_values: Sequence[float] = GAMMA_VALUES,
    ) -> None:
        controls = [controls] if isinstance(controls, str) else _listed("controls", controls)
        fixed = {} if fixed is None else fixed
        if not isinstance(fixed, Mapping):
            raise InputError(f"fixed must be a dict such as {{'gamma': 0.9}}, not {fixed!r}")
        for name in (*controls, *fixed):
            if name not in CONTROLS:
                raise InputError(unknown("control", name, CONTROLS))
            if name in controls and name in fixed:
                raise InputError(
                    f"{name} is both fixed and in controls, which are {controls}; "
                    "give controls without it, or do not fix it"
                )
        self.names = tuple(name for name in CONTROLS if name in controls)
        grids = {
            "rule": list(PAPER_RULE_CODES),
            "k": _listed("k_values", k_values),
            "gamma": _listed("gamma_values", gamma_values),
        }
        held: dict[str, Any] = {"rule": "QBA", "k": DEFAULT_K, "gamma": DEFAULT_GAMMA, **fixed}
        self.sizes = tuple(len(grids[name]) for name in self.names)
        if math.prod(self.sizes) > MAX_ACTIONS:
            raise InputError(f"k_values and gamma_values make over {MAX_ACTIONS:,} actions; use fewer values")
        self.values = {
            name: tuple(map(_CHECKS[name], grids[name] if name in controls else [held[name]]))
            for name in CONTROLS
        }
        self.initial = Setting(PAPER_RULE_CODES[_check_rule(held["rule"])], held["k"], held["gamma"])

    def settings(self) -> list[Setting]:
        """The setting of every action, in row-major order."""
        return [
            Setting(PAPER_RULE_CODES[rule], k, gamma)
            for rule, k, gamma in itertools.product(*self.values.values())
        ]

    def action_for(self, wanted: Mapping[str, Any]) -> list[int]:
        """The action that sets these values. Controls that are left out do not matter."""
        wanted = {name: value for name, value in wanted.items() if name in CONTROLS}
        for name, value in wanted.items():
            if value not in self.values[name]:
                offered = ", ".join(map(str, self.values[name]))
                remedy = f"add it to {name}_values" if name in self.names else "change controls or fixed"
                raise InputError(f"this env's actions cannot set {name} = {value}, only {offered}; {remedy}")
        values = {"k": self.initial.k, "gamma": self.initial.gamma, **wanted}
        return [
            self.values[name].index(values[name]) if values[name] in self.values[name] else 0
            for name in self.names
        ]


def _listed(name: str, values: Any) -> list[Any]:
    is_list = isinstance(values, list | tuple | range) or (isinstance(values, np.ndarray) and values.ndim > 0)
    if not is_list or len(values[:1]) == 0:
        raise InputError(f"{name} must be a list of one or more values, not {values!r:.80}")
    if len(values[: MAX_ACTIONS + 1]) > MAX_ACTIONS:  # a range may be too long even for `len`
        raise InputError(f"{name} would make over {MAX_ACTIONS:,} actions; use fewer values")
    return list(values)
