"""One description of each kind of env: its options, spaces, names, and what its kernels need."""

import abc
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces

from qba_gym._checks import InputError, KeywordError, check_gamma, check_k, unknown, whole_number
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import BAR, parse_baseline
from qba_gym.baselines.priority import Priority
from qba_gym.baselines.routers import Router, Score
from qba_gym.baselines.rules import GAMMA_VALUES, K_BY_CACHE, K_VALUES
from qba_gym.engine import steps
from qba_gym.scenario import KEYWORDS, SECTIONS, Scenario
from qba_gym.scheduling import candidates
from qba_gym.scheduling import routing_rules as routing
from qba_gym.scheduling.observing import CACHE, FORECAST, OBSERVATIONS
from qba_gym.scheduling.rules import (
    DEFAULT_GAMMA,
    DEFAULT_K,
    PAPER_RULE_CODES,
    SETTING,
    SHORTEST_PROMPT,
    Setting,
)
from qba_gym.scheduling.state import NOBODY

CONTROLS = ("rule", "k", "gamma")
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


SERVING, ADMISSION, TUNE_K = "QBAServing-v0", "QBAAdmission-v0", "QBATuneK-v0"
ROUTING = "QBARouting-v0"
_GRID_OPTIONS = ("controls", "fixed", "k_values", "gamma_values")


class Kind:
    """An env id with its options, whatever the scenario."""

    option_names: ClassVar[tuple[str, ...]] = ("observation", "reference")
    defaults: Mapping[str, Any] = {}
    has_candidates: ClassVar[bool] = False
    """Whether the observation ends in slots, of which an action picks a filled one."""

    observation_names: tuple[str, ...]
    context_length: int
    """The entries before any candidates."""
    feature_names: tuple[str, ...] = ()
    """Those of each candidate, of which the first says whether there is one."""
    bounds: tuple[float, float]
    action_names: tuple[str, ...]
    action_sizes: tuple[int, ...]

    def __init__(self, env_id: str, options: Mapping[str, Any]) -> None:
        self.env_id, self.options = env_id, dict(options)
        self.unused: dict[str, str] = {}
        """Options that were given and have no effect, each with the remedy."""
        given = self.option("reference", None)
        self.reference = None if is_bar(given) else _reference_from(given, env_id)

    def on(self, replicas: int) -> Self:
        """The kind with the spaces that it has for so many."""
        return self

    @property
    def action_values(self) -> dict[str, Sequence[Any]]:
        """What the indices of each part of an action stand for."""
        return dict(zip(self.action_names, map(range, self.action_sizes), strict=True))

    def option(self, name: str, default: Any) -> Any:
        return self.options.get(name, self.defaults.get(name, default))

    def one_of(self, name: str, *values: str) -> str:
        """The first value is the default."""
        if not isinstance(value := self.option(name, values[0]), str) or value not in values:
            raise InputError(unknown(name, value, values))
        return value

    def warn_of_unused_options(self) -> None:
        if self.unused:
            notes = (f"{name} has no effect {remedy}" for name, remedy in self.unused.items())
            warnings.warn(f"{self.env_id}: {'; '.join(notes)}", stacklevel=3)

    def observation_space(self) -> spaces.Box:
        return spaces.Box(*self.bounds, (len(self.observation_names),), np.float32)

    def action_space(self) -> spaces.Space[Any]:
        sizes = self.action_sizes
        return spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(list(sizes))


class Scheduling(Kind, abc.ABC):
    """The agent orders one server's queue."""

    initial: Setting
    starts_per_step = 1
    """Roughly, in a busy server."""

    def __init__(self, env_id: str, options: Mapping[str, Any]) -> None:
        super().__init__(env_id, options)
        name = self.one_of("observation", *OBSERVATIONS)
        self.observation, self.is_scale_free = OBSERVATIONS[name], name != "bounded"
        self.bounds = self.observation.low, self.observation.high

    @abc.abstractmethod
    def actions(self, count: int) -> steps.Settings | steps.Picks:
        """What the kernels need to carry out the actions of `count` envs."""


class Serving(Scheduling):
    option_names = (*_GRID_OPTIONS, "step_on", "hold", *Kind.option_names)

    def __init__(self, env_id: str, options: Mapping[str, Any]) -> None:
        super().__init__(env_id, options)
        if self.observation.kind == CACHE:  # the grid goes with it, so that a model's spaces tell both
            self.defaults = {**self.defaults, "k_values": K_BY_CACHE}
        self.controls = Controls(
            **{key: value for key, value in {**self.defaults, **options}.items() if key in _GRID_OPTIONS}
        )
        step_on = self.one_of("step_on", "batch", "choice")
        hold = whole_number("hold", self.option("hold", 4), 1, 10**9)
        self._hold = hold if step_on == "choice" else 0
        if "hold" in options and step_on == "batch":
            self.unused["hold"] = "with step_on='batch', so leave it out or set step_on='choice'"
        for name in ("k", "gamma"):
            if f"{name}_values" in options and name not in self.controls.names:
                self.unused[f"{name}_values"] = (
                    f"while {name} is fixed, so leave it out or add {name!r} to controls"
                )
        if self.observation.kind == FORECAST:
            raise InputError(
                f"observation='forecast' describes candidates, so it needs {ADMISSION}; use 'scale_free'"
            )
        self.starts_per_step = max(self._hold, 1)
        self.observation_names = self.observation.queue_names
        self.context_length = len(self.observation_names)
        self.action_names, self.action_sizes = self.controls.names, self.controls.sizes
        self.initial = self.controls.initial

    @property
    def action_values(self) -> dict[str, Sequence[Any]]:
        return {name: self.controls.values[name] for name in self.action_names}

    def actions(self, count: int) -> steps.Settings:
        return steps.Settings(np.array(self.controls.settings(), SETTING), self._hold)


class TuneK(Serving):
    defaults: Mapping[str, Any] = {
        "controls": ["k"],
        "step_on": "choice",
        "observation": "scale_free",
        "reference": "qba",
    }


class Admission(Scheduling):
    option_names = ("candidates", "step_on", *Kind.option_names)
    defaults: Mapping[str, Any] = {"observation": "scale_free"}
    has_candidates = True
    action_names, action_sizes = ("candidate",), (candidates.COUNT,)
    initial = Setting(SHORTEST_PROMPT)  # the ranking from which candidates are read

    def __init__(self, env_id: str, options: Mapping[str, Any]) -> None:
        super().__init__(env_id, options)
        self._are_wide = self.one_of("candidates", "staircase", "wide") == "wide"
        self._hold = self.one_of("step_on", "pick", "choice") == "choice"
        if self._are_wide and not self.is_scale_free:
            raise InputError("candidates='wide' needs observation='scale_free', which shows how they differ")
        if self.observation.kind == CACHE:
            raise InputError(
                f"observation='cache' describes no candidates, so it needs {TUNE_K}; use 'scale_free'"
            )
        context, features = self.observation.context_names, self.observation.feature_names
        slots = (f"slot{slot}_{feature}" for slot in range(candidates.COUNT) for feature in features)
        self.observation_names, self.context_length = (*context, *slots), len(context)
        self.feature_names = features

    def actions(self, count: int) -> steps.Picks:
        return steps.Picks(np.full((count, candidates.COUNT), NOBODY, np.uint32), self._are_wide, self._hold)


class Routing(Kind):
    """The agent picks each request's replica, so the spaces follow the fleet's size."""

    defaults: Mapping[str, Any] = {"reference": "least-delay"}
    has_candidates = True
    action_names, feature_names = ("replica",), routing.FEATURES
    context_length, bounds = len(routing.CONTEXT), (-routing.LIMIT, routing.LIMIT)

    def __init__(self, env_id: str, options: Mapping[str, Any], replicas: int = 1) -> None:
        super().__init__(env_id, options)
        self.one_of("observation", "scale_free")
        slots = (f"replica{index}_{feature}" for index in range(replicas) for feature in routing.FEATURES)
        self.observation_names, self.action_sizes = (*routing.CONTEXT, *slots), (replicas,)

    def on(self, replicas: int) -> Self:
        return type(self)(self.env_id, self.options, replicas)


_KINDS: dict[str, type[Kind]] = {SERVING: Serving, ADMISSION: Admission, TUNE_K: TuneK, ROUTING: Routing}
_USUAL_OBSERVATIONS = {
    SERVING: ("bounded", "scale_free", "cache"),
    TUNE_K: ("scale_free", "cache"),
    ADMISSION: ("bounded", "scale_free"),
}


def with_observation(env_id: str, options: Mapping[str, Any], scenario: Scenario) -> dict[str, Any]:
    """The options, naming the observation that they give in this scenario, which a policy must then keep.

    The bounded one suits only the paper's server, and shows a picker too much.
    """
    if env_id not in _USUAL_OBSERVATIONS:
        return dict(options)
    usual = "bounded" if env_id == SERVING and scenario.engine.server == "paper" else "scale_free"
    if env_id != ADMISSION and scenario.predictor.long_by == "cache":
        usual = "cache"
    return {**options, "observation": options.get("observation", usual)}


def observation_in(env_id: str, space: Any) -> dict[str, str]:
    """The option that gives this space, if a default one does."""
    options = ({"observation": name} for name in _USUAL_OBSERVATIONS.get(env_id, ()))
    return next((each for each in options if kind_of(env_id, each).observation_space() == space), {})


def is_bar(reference: Any) -> bool:
    """Which only a scenario can make a rule of."""
    return isinstance(reference, str) and reference == BAR


def _reference_from(given: Any, env_id: str) -> Baseline | None:
    reference = parse_baseline(given) if isinstance(given, str) else given
    if isinstance(reference, Priority | Score):
        name = type(reference).__name__
        raise InputError(f"a reference runs twice a step, so it must be a compiled baseline, not a {name}")
    if isinstance(reference, Baseline) and isinstance(reference, Router) != (env_id == ROUTING):
        wanted = "a router, such as 'lmetric'" if env_id == ROUTING else "a scheduler, such as 'qba'"
        raise InputError(f"the reference of {env_id} must be {wanted}, not {reference!r}")
    if not isinstance(reference, Baseline | None):
        raise InputError(
            f"reference must be a baseline such as QBA() or 'qba:k=3', or None, not {given!r:.80}"
        )
    return reference


def check_env_id(env_id: Any) -> str:
    plain = str(env_id).removeprefix("qba_gym:")
    if plain not in _KINDS:
        raise InputError(unknown("env id", env_id, _KINDS))
    return plain


def is_keyword(env_id: str, name: str) -> bool:
    """Whether this names an option of the env, or a section or setting of the scenario."""
    return name in (*_KINDS[env_id].option_names, *KEYWORDS) or any(
        name in model.model_fields for model in SECTIONS.values()
    )


def kind_of(env_id: Any, keywords: Mapping[str, Any]) -> Kind:
    """From the keywords of `gym.make`, of which those of the scenario are left to `resolve`."""
    env_id = check_env_id(env_id)
    names = _KINDS[env_id].option_names
    for key in keywords:
        if not is_keyword(env_id, key):
            raise KeywordError.about(key, unknown(f"{env_id} keyword", key, (*names, *KEYWORDS)))
    return _KINDS[env_id](env_id, {key: value for key, value in keywords.items() if key in names})
