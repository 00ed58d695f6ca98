"""How long a batch takes, and how far off a calibrated or estimated timing may be."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from qba_gym._checks import Count, InputError, NonNegative, Positive, Settings, Whole
from qba_gym.scenario.sections import OrNone

Timing = Literal["knee", "roofline"]
COEFFICIENTS = (
    *("base_time", "time_per_token", "knee_tokens", "time_per_kv_token", "time_per_pair"),
    *("lone_token_time", "request_overhead"),
)
_NEAR = 1.5  # times a measured budget


class Rival(Settings):
    """Another timing that the evidence allows."""

    timing: Timing
    base_time: Positive
    time_per_token: NonNegative
    knee_tokens: NonNegative = 64.0
    time_per_kv_token: NonNegative
    time_per_pair: NonNegative
    lone_token_time: NonNegative = 0.0
    request_overhead: NonNegative = 0.0
    kv_capacity: OrNone[Whole] = None  # where that is in doubt too


class Fit(Settings):
    """The first five settings are what the fitted requests covered, as (least, most), the most, or a list.

    `rivals` are the extremes among the timings that explain the evidence about as well.
    """

    batch_size: OrNone[tuple[Positive, Positive]] = None
    prompt_tokens: OrNone[tuple[Count, Count]] = None
    kv_tokens: OrNone[NonNegative] = None
    token_budget: Count
    smaller_budgets: tuple[Count, ...] = ()  # if the logs had several
    is_estimate: bool = False
    kv_capacity_is_assumed: bool = False
    is_poor: bool = False
    undetermined: tuple[str, ...] = ()
    rivals: tuple[Rival, ...] = Field(default=(), repr=False)

    @model_validator(mode="after")
    def _names_coefficients(self) -> Self:
        if not {*self.undetermined} <= {*COEFFICIENTS}:
            raise InputError(f"it may name only {', '.join(COEFFICIENTS)}; calibrate again, or remove it")
        return self


def alternatives_of(fit: Fit | None) -> list[dict[str, Any]]:
    """The other timings that the fit allows, each as settings of the engine."""
    return [rival.model_dump(exclude_none=True) for rival in (fit.rivals if fit else ())]


def has_measured(fit: Fit, batch_tokens: int) -> bool:
    """Whether its logs had token budgets near this, or on both sides of it."""
    return min((*fit.smaller_budgets, fit.token_budget)) / _NEAR <= batch_tokens <= fit.token_budget * _NEAR
