"""How long a batch takes, and how far off a calibrated or estimated timing may be.

The engine compiles `time_for_tokens` and `time_for_attention`, and gives them a record with the fields of
`Timing`. So they may hold only arithmetic that Numba knows.
"""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from qba_gym._checks import Count, InputError, NonNegative, Positive, Settings, Share, Whole
from qba_gym.scenario.sections import OrNone

Form = Literal["knee", "roofline"]
_NEAR = 1.5  # times a measured budget


class Timing(Settings):
    """The form of a batch's time, and its coefficients."""

    timing: Form = "knee"
    base_time: Positive = 0.003
    expert_time: NonNegative = 0.0  # to read every expert's weights
    expert_share: Annotated[Share, Field(gt=0)] = 0.0625  # of the experts, to which a token is routed
    time_per_token: NonNegative = 2e-5
    knee_tokens: NonNegative = 64.0
    time_per_kv_token: NonNegative = 0.0
    time_per_pair: NonNegative = 0.0
    lone_token_time: NonNegative = 0.0
    request_overhead: NonNegative = 0.0

    @property
    def is_roofline(self) -> bool:
        return self.timing == "roofline"


COEFFICIENTS = tuple(name for name in Timing.model_fields if name != "timing")


def step_time(timing: Timing, tokens: float, kv: float = 0, pairs: float = 0) -> float:
    """Of one batch, before the engine's `concurrency_slowdown` and `jitter`."""
    return time_for_tokens(timing, tokens) + time_for_attention(timing, kv, pairs)


def time_for_tokens(timing: Timing, tokens: float) -> float:
    """The part that follows from the batch's size, which the engine works out once for many batches."""
    reading = timing.base_time
    if timing.expert_time > 0:  # a batch reads the experts to which any of its tokens is routed
        reading += timing.expert_time * (1 - (1 - timing.expert_share) ** float(tokens))
    if timing.is_roofline:
        # Reading the weights and computing overlap, though not perfectly.
        computing = timing.time_per_token * tokens
        time = (reading * np.sqrt(reading) + computing * np.sqrt(computing)) ** (2 / 3)
    else:
        time = reading + timing.time_per_token * max(0.0, tokens - timing.knee_tokens)
    return time + timing.lone_token_time * (tokens == 1)  # some GPUs have slower kernels for it


def time_for_attention(timing: Timing, kv: float, pairs: float) -> float:
    """The batch attends to `kv` tokens, and its prompts have so many `pairs` of tokens."""
    return timing.time_per_kv_token * kv + timing.time_per_pair * pairs


class Rival(Timing):
    """One of `Fit.rivals`: another timing that the evidence allows."""

    # It must state these, since the paper's defaults say nothing of a measured server.
    timing: Form
    base_time: Positive
    time_per_token: NonNegative
    time_per_kv_token: NonNegative
    time_per_pair: NonNegative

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
    return [other.model_dump(exclude_none=True) for other in (fit.rivals if fit else ())]


def has_measured(fit: Fit, batch_tokens: int) -> bool:
    """Whether its logs had token budgets near this, or on both sides of it."""
    return min((*fit.smaller_budgets, fit.token_budget)) / _NEAR <= batch_tokens <= fit.token_budget * _NEAR
