"""What a calibrated engine remembers of its fit."""

from typing import Self

from pydantic import Field, model_validator

from qba_gym._checks import Count, InputError, NonNegative, Positive, Settings

COEFFICIENTS = (
    "base_time",
    "time_per_token",
    "knee_tokens",
    "time_per_kv_token",
    "lone_token_time",
    "request_overhead",
)


class Fit(Settings):
    """The first four settings are what the fitted requests covered, as (least, most) or as the most.

    `alternatives` holds other values of the coefficients, side by side. Each set of them lies at one end of
    an independent direction of the fit's 95% uncertainty.
    """

    batch_size: tuple[Positive, Positive]
    prompt_tokens: tuple[Count, Count]
    kv_tokens: NonNegative
    token_budget: Count
    kv_capacity_is_assumed: bool = False
    is_poor: bool = False
    undetermined: tuple[str, ...] = ()
    alternatives: dict[str, tuple[NonNegative, ...]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_coefficients(self) -> Self:
        if not {*self.undetermined, *self.alternatives} <= {*COEFFICIENTS}:
            raise InputError(f"it may name only {', '.join(COEFFICIENTS)}; calibrate again, or remove it")
        if len({len(values) for values in self.alternatives.values()}) > 1:
            raise InputError("its alternatives differ in number; calibrate again, or remove it")
        if min(self.alternatives.get("base_time", ()), default=1) == 0:
            raise InputError("an alternative base_time is 0; calibrate again, or remove it")
        return self

    def __hash__(self) -> int:  # an engine is hashable, and a dict is not
        return hash((self.batch_size, self.prompt_tokens, self.kv_tokens))


def alternatives_of(fit: Fit | None) -> list[dict[str, float]]:
    """Each as a set of coefficients."""
    listed = fit.alternatives if fit else {}
    return [dict(zip(listed, values, strict=True)) for values in zip(*listed.values(), strict=True)]
