"""The settings of the workload, the predictor, the objective and the fleet."""

import functools
import itertools
import math
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from qba_gym._checks import MAX_TIERS, Count, InputError, NonNegative, Positive, Real, Settings, Share, Whole

MAX_REQUESTS, MAX_REPLICAS = 30_000_000, 256

_TRACE_KEYS = (
    *("split", "parts", "token_scale", "columns", "time_unit", "day_first", "decimal", "hash_tokens"),
    *("sessions", "max_think"),
)
# These suit one source of traffic, so a preset's hold only for its own.
OF_ITS_TRAFFIC = ("rate", "load", "load_at", "load_every", "schedule", "requests", "warmup", *_TRACE_KEYS)
_GENERATOR_KEYS = ["arrival_cv2"]

Range = float | tuple[float, float]
Value = TypeVar("Value")
# TOML has no null, so a file says "none".
OrNone = Annotated[Value | None, BeforeValidator(lambda v: None if isinstance(v, str) and v == "none" else v)]


def _number_or_range(bounds: Any) -> PlainValidator:
    number = TypeAdapter(bounds).validate_python

    def validate(value: Any) -> Range:
        if not isinstance(value, list | tuple):
            return number(value)
        if len(value) != 2 or number(value[0]) > number(value[1]):
            raise InputError("should be a number, or a range (low, high)")
        return number(value[0]), number(value[1])

    return PlainValidator(validate)


def _no_percent(load: float) -> float:
    if load >= 10:
        raise InputError(
            f"is a share of what the server can sustain, and must be below 10; {load:g}% is {load / 100:g}, "
            "and workload.rate is in requests a second"
        )
    return load


MAX_PRIORITY = 2**31 - 1
Priority = Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]  # as a key in a file, it is text


class Workload(Settings):
    """Which requests arrive, and when. A range (low, high) is drawn anew for each episode."""

    rate: OrNone[Annotated[Range, _number_or_range(Annotated[Positive, Field(ge=1e-6)])]] = None
    load: OrNone[
        Annotated[Range, _number_or_range(Annotated[Real, Field(ge=1e-4), AfterValidator(_no_percent)])]
    ] = None
    load_at: OrNone[dict[Literal["token_budget", "max_running", "watermark"], int | float]] = None
    load_every: OrNone[Annotated[Count, Field(ge=50)]] = None
    requests: OrNone[Annotated[Count, Field(le=MAX_REQUESTS)]] = None
    warmup: Annotated[Whole, Field(ge=0)] = 0
    max_tokens: OrNone[Count] = 4096
    long_quantile: Share = 0.85
    long_tokens: OrNone[NonNegative] = None

    schedule: OrNone[tuple[tuple[NonNegative, Annotated[NonNegative, Field(le=1e6)]], ...]] = None
    drift: Annotated[Range, _number_or_range(Annotated[Share, Field(lt=1)])] = 0.0
    drift_period: Annotated[Positive, Field(ge=1e-3)] = 60.0

    arrival_cv2: Annotated[Range, _number_or_range(Annotated[Real, Field(ge=0.01, le=100)])] = 1.0

    trace: OrNone[Any] = None
    split: tuple[Share, Share] = (0.0, 1.0)
    parts: OrNone[tuple[Positive, Positive, Positive]] = None
    token_scale: Annotated[Positive, Field(le=1e4)] = 1.0
    columns: OrNone[dict[str, str]] = None
    time_unit: OrNone[Literal["s", "ms", "us", "ns"]] = None
    day_first: OrNone[bool] = None
    decimal: OrNone[Literal[".", ","]] = None
    hash_tokens: OrNone[Count] = None
    sessions: bool = False  # whether its turns wait, which is filled in once the trace has been read
    max_think: OrNone[NonNegative] = None

    shared_prefix: Annotated[Whole, Field(ge=0, le=10**9)] = 0
    timeout: OrNone[Positive] = None
    concurrency: OrNone[Count] = None
    priorities: OrNone[Annotated[dict[Priority, Share], Field(max_length=MAX_TIERS)]] = None

    @field_validator("trace")
    @classmethod
    def _path_or_table(cls, trace: Any) -> Any:
        if isinstance(trace, str | os.PathLike):
            return os.fspath(trace)
        if trace is not None and not hasattr(trace, "columns"):
            raise InputError("should be a file's path, a public trace's name or a pandas DataFrame")
        return trace

    @field_validator("schedule", mode="wrap")
    @classmethod
    def _pairs_in_order(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            schedule = validate(given) or None
        except ValidationError:
            raise InputError(
                "should be pairs of a second and the multiple of the pace from then on, from 0 to a million, "
                "as in [[0, 1], [300, 2.5], [600, 1]]"
            ) from None
        if any(first[0] >= second[0] for first, second in itertools.pairwise(schedule or ())):
            raise InputError("its seconds should rise; give each pair as [second, multiple], earliest first")
        if schedule and schedule[-1][1] < 1e-6:
            raise InputError("its last multiple holds for all the remaining requests, so it must be above 0")
        return schedule

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.split[0] >= self.split[1]:
            raise InputError(f"split = {self.split} is empty; give (start, end) with start below end")
        if self.parts and abs(sum(self.parts) - 1) > 1e-6:
            raise InputError(
                "parts are the shares for training, validation and testing, and must add up to 1, "
                "as in (0.4, 0.2, 0.4)"
            )
        if self.priorities is not None and abs(sum(self.priorities.values()) - 1) > 1e-6:
            raise InputError(
                "priorities gives each one's share, and these must add up to 1, as in {0: 0.7, 10: 0.3}"
            )
        if self.rate is not None and self.load is not None:
            raise InputError("load and rate both set how fast requests arrive; remove one of the two")
        for pace in ("rate", "load", "schedule") if self.concurrency else ():
            if getattr(self, pace):
                raise InputError(
                    f'a closed loop of concurrency clients sets its own rate; set {pace} to "none"'
                )
        unused, needs = (
            (_TRACE_KEYS, "a trace") if self.trace is None else (_GENERATOR_KEYS, "the generated workload")
        )
        for key in unused:
            if getattr(self, key) != Workload.model_fields[key].default:
                raise InputError(
                    f"{key} applies only to {needs}; remove it (a preset may have set it), or "
                    "change workload.trace"
                )
        return self


class Predictor(Settings):
    """What the scheduler is told about response lengths."""

    short_to_long: Annotated[Range, _number_or_range(Share)] = 0.0
    long_to_short: Annotated[Range, _number_or_range(Share)] = 0.0
    log_error: OrNone[Annotated[NonNegative, Field(le=10)]] = None
    function: Callable[..., Any] | None = None
    enabled: bool = True
    learned: bool = False
    long_by: Literal["response", "size", "cache"] = "response"
    long_share: OrNone[Share] = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = {
            "log_error": self.log_error is not None,
            "function": self.function is not None,
            "learned": self.learned,
        }
        if len(given := [name for name, is_set in sources.items() if is_set]) > 1:
            raise InputError(f"{given[0]} and {given[1]} both set predicted_tokens; keep one of them")
        has_lengths = self.log_error or self.function or self.learned
        shapes_classes = self.short_to_long or self.long_to_short or self.long_share is not None
        if shapes_classes and self.long_by == "cache":
            raise InputError(
                'classes by cache have no share and no errors; remove those, or set long_by to "size"'
            )
        if not self.enabled and (has_lengths or (shapes_classes and self.long_by != "size")):
            raise InputError("enabled = false means that there is no predictor; remove its other settings")
        return self


class Labelling(NamedTuple):
    """What a scheduler works out for itself. Its `long_share` is NaN unless the long are a share."""

    long_share: float
    is_long_by_size: bool
    learns_lengths: bool


def labelling_of(predictor: Predictor) -> Labelling:
    by_size, share = predictor.long_by == "size", predictor.long_share
    usual = 0.6 if by_size else 0.15 if predictor.learned and predictor.long_by == "response" else math.nan
    return Labelling(usual if share is None else share, by_size, predictor.learned)


def ranks_requests(predictor: Predictor) -> bool:
    """Whether the long requests are a share of the recent ones."""
    return not math.isnan(labelling_of(predictor).long_share)


def has_classes(predictor: Predictor) -> bool:
    return predictor.enabled or predictor.long_by != "response"


class SLO(Settings):
    """Limits in seconds. A request attains the SLO if it meets all that are set.

    The `wait` ends at a request's first admission, as in the metrics, and leaves out time spent preempted.
    """

    ttft: OrNone[Positive] = None
    tpot: OrNone[Positive] = None
    latency: OrNone[Positive] = None
    wait: OrNone[Positive] = None

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not any(dict(self).values()):
            raise InputError("set at least one of ttft, tpot, latency and wait, in seconds")
        return self


class Tier(Settings):
    """For the requests of one priority: an SLO in place of the objective's, and a factor on their cost."""

    slo: OrNone[SLO] = None
    weight: NonNegative = 1.0


class Objective(Settings):
    """What a request costs: w + α w^tail_power, with α the tail weight of its true class.

    w is the request's `measure` in seconds. Under the measure "slo" it costs 1 if it misses, and otherwise 0.
    """

    short_tail_weight: NonNegative = 0.5
    long_tail_weight: NonNegative = 1.0
    tail_power: Annotated[Whole, Field(ge=2, le=4)] = 2
    slo: OrNone[SLO] = None
    measure: Literal["wait", "ttft", "latency", "slo"] = "wait"
    tiers: OrNone[Annotated[dict[Priority, Tier], Field(max_length=MAX_TIERS)]] = None

    @model_validator(mode="after")
    def _has_limits(self) -> Self:
        if self.measure == "slo" and not has_slo(self):
            raise InputError('measure = "slo" needs limits; set objective.slo, such as {"ttft": 2.0}')
        return self


def has_slo(objective: Objective) -> bool:
    return bool(objective.slo) or any(tier.slo for tier in (objective.tiers or {}).values())


def has_ttft_limit(objective: Objective) -> bool:
    return bool(objective.slo and objective.slo.ttft) or any(tier_ttft(objective).values())


def tier_ttft(objective: Objective) -> dict[str, float | None]:
    """For each priority that has its own SLO, the limit on the time to first token. JSON's keys are text."""
    return {str(priority): tier.slo.ttft for priority, tier in (objective.tiers or {}).items() if tier.slo}


@functools.singledispatch
def policy_text(policy: Any) -> Any:
    """Baselines register how they are written, since a scenario holds only plain data."""
    return policy


class Fleet(Settings):
    """Like servers behind a router. The policy under test takes the place of the router or the scheduler.

    Both are named as on the command line, such as "cache-aware:cache_threshold=0.5" and "hrrn".
    """

    replicas: Annotated[Count, Field(le=MAX_REPLICAS)] = 1
    router: str = "round-robin"
    scheduler: str = "fcfs"

    @field_validator("router", "scheduler", mode="before")
    @classmethod
    def _named(cls, policy: Any) -> str:
        if not isinstance(text := policy_text(policy), str):
            raise InputError(
                "should name a built-in rule; an agent or a function must be the policy under test"
            )
        return text
