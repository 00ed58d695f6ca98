"""A scenario: the workload, predictor, engine and objective that every entry point shares."""

import functools
import numbers
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import tomli_w
from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, field_validator, model_validator

from qba_gym._checks import Count, NonNegative, Positive, Real, Settings, Share, Whole, unknown
from qba_gym._errors import InputError
from qba_gym._files import PathLike, as_path, check_new, check_version, read_toml, write_file
from qba_gym._fit_record import COEFFICIENTS, Fit

__all__ = ["SLO", "Engine", "Objective", "Predictor", "Scenario", "Workload"]

FORMAT_VERSION = 1
MAX_REQUESTS = 30_000_000
PRESETS = Path(__file__).with_name("presets")

_TRACE_KEYS = "split", "parts", "token_scale", "columns", "time_unit", "day_first", "decimal", "hash_tokens"
_GENERATOR_KEYS = ["arrival_cv2", "drift"]

MAX_KV_TOKENS, MAX_CACHED_BLOCKS = 10**12, 10_000_000
# The paper's own settings, at the values that hold on vLLM, and vLLM's own, at its defaults on a GPU.
_PAPER_ONLY = {"decode_block": 1, "kv_safety": 1.0, "kv_packing": 1.0, "kv_overflow": "preempt"}
_VLLM_ONLY = {
    "block_size": 16,
    "prefix_caching": True,
    "async_scheduling": True,
    "watermark": 0.0,
    "long_prefill_tokens": 0,
}
_VLLM_DEFAULTS: dict[str, Any] = {"token_budget": 2048, "max_running": 256, **_PAPER_ONLY, **_VLLM_ONLY}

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


class Workload(Settings):
    """Which requests arrive, and when. A range (low, high) is drawn anew for each episode."""

    rate: OrNone[Annotated[Range, _number_or_range(Annotated[Positive, Field(ge=1e-6)])]] = None
    requests: OrNone[Annotated[Count, Field(le=MAX_REQUESTS)]] = None
    warmup: Annotated[Whole, Field(ge=0)] = 0
    max_tokens: OrNone[Count] = 4096
    long_quantile: Share = 0.85
    long_tokens: OrNone[NonNegative] = None

    arrival_cv2: Annotated[Range, _number_or_range(Annotated[Real, Field(ge=0.01, le=100)])] = 1.0
    drift: Annotated[Range, _number_or_range(Annotated[Share, Field(lt=1)])] = 0.0
    drift_period: Annotated[Positive, Field(ge=1e-3)] = 60.0

    trace: OrNone[Any] = None
    split: tuple[Share, Share] = (0.0, 1.0)
    parts: OrNone[tuple[Positive, Positive, Positive]] = None
    token_scale: Annotated[Positive, Field(le=1e4)] = 1.0
    columns: OrNone[dict[str, str]] = None
    time_unit: OrNone[Literal["s", "ms", "us", "ns"]] = None
    day_first: OrNone[bool] = None
    decimal: OrNone[Literal[".", ","]] = None
    hash_tokens: OrNone[Count] = None

    shared_prefix: Annotated[Whole, Field(ge=0, le=10**9)] = 0
    timeout: OrNone[Positive] = None
    concurrency: OrNone[Count] = None

    @field_validator("trace")
    @classmethod
    def _path_or_table(cls, trace: Any) -> Any:
        if isinstance(trace, str | os.PathLike):
            return os.fspath(trace)
        if trace is not None and not hasattr(trace, "columns"):
            raise InputError("should be a file's path, a public trace's name or a pandas DataFrame")
        return trace

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.split[0] >= self.split[1]:
            raise InputError(f"split = {self.split} is empty; give (start, end) with start below end")
        if self.parts and abs(sum(self.parts) - 1) > 1e-6:
            raise InputError(
                "parts are the shares for training, validation and testing, and must add up to 1, "
                "as in (0.4, 0.2, 0.4)"
            )
        if self.concurrency and self.rate is not None:
            raise InputError("a closed loop of concurrency clients sets its own rate; remove one of the two")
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

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.log_error is not None and self.function is not None:
            raise InputError("log_error and function both set predicted_tokens; keep one of them")
        if not self.enabled and (self.short_to_long or self.long_to_short or self.log_error or self.function):
            raise InputError("enabled = false means that there is no predictor; remove its other settings")
        return self


class Engine(Settings):
    """The server: its batch budget, its KV cache and the time that a batch takes."""

    server: Literal["paper", "vllm"] = "paper"
    token_budget: Count = 128
    decode_block: Count = 8
    kv_capacity: Annotated[Whole, Field(ge=1, le=MAX_KV_TOKENS)] = 8192
    kv_safety: Annotated[Share, Field(gt=0)] = 0.7
    kv_packing: Annotated[Real, Field(ge=0.5, le=2)] = 1.0
    max_running: OrNone[Count] = None
    kv_overflow: Literal["count", "preempt"] = "count"
    aging_reference: Literal["history", "queue"] = "history"
    aging_window: OrNone[Count] = None
    max_wait: OrNone[Positive] = None
    max_model_len: OrNone[Count] = None

    block_size: OrNone[Annotated[Count, Field(le=4096)]] = None
    prefix_caching: OrNone[bool] = None
    async_scheduling: OrNone[bool] = None
    watermark: OrNone[Annotated[Share, Field(lt=1)]] = None
    long_prefill_tokens: OrNone[Annotated[Whole, Field(ge=0, le=10**9)]] = None

    base_time: Positive = 0.003
    time_per_token: NonNegative = 2e-5
    knee_tokens: NonNegative = 64.0
    time_per_kv_token: NonNegative = 0.0
    concurrency_slowdown: NonNegative = 0.0
    jitter: Annotated[NonNegative, Field(le=10)] = 0.0
    lone_token_time: NonNegative = 0.0
    request_overhead: NonNegative = 0.0
    fit: OrNone[Fit] = None

    @model_validator(mode="before")
    @classmethod
    def _vllm_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("server") != "vllm":
            return values
        unset = {key: value for key, value in _VLLM_DEFAULTS.items() if values.get(key) in (None, "none")}
        if "max_running" in unset and isinstance(values.get("token_budget"), int):
            unset["max_running"] = max(min(unset["max_running"], values["token_budget"]), 1)
        return values | unset

    @model_validator(mode="after")
    def _suits_its_server(self) -> Self:
        others, other = (
            (_PAPER_ONLY, "paper") if self.server == "vllm" else (dict.fromkeys(_VLLM_ONLY), "vllm")
        )
        for key, value in others.items():
            if getattr(self, key) != value:
                raise InputError(f'{key} is a setting of server = "{other}"; remove it, or change the server')
        if self.aging_window and self.aging_reference != "history":
            raise InputError(
                'aging_window applies only to aging_reference = "history"; remove one of the two'
            )
        if self.block_size is None:
            return self
        if self._kv_limit < 2:
            raise InputError(
                "kv_capacity must hold two blocks of block_size, since one is unusable; raise it"
            )
        if self.prefix_caching and self.kv_capacity // self.block_size > MAX_CACHED_BLOCKS:
            raise InputError(
                f"caching is limited to {MAX_CACHED_BLOCKS:,} blocks; give your server's kv_capacity, "
                "or set prefix_caching to false"
            )
        if self._running_limit > self.token_budget:
            raise InputError("vLLM refuses a max_running above token_budget; lower it")
        if self.max_model_len and self.max_model_len > self._kv_limit:
            raise InputError(
                f"max_model_len is above the {self._kv_limit:,} usable KV tokens, as vLLM forbids; lower it"
            )
        return self

    @model_validator(mode="after")
    def _can_decode(self) -> Self:
        if self.token_budget < self.decode_block:
            raise InputError(
                f"token_budget ({self.token_budget}) is below decode_block ({self.decode_block}), so no "
                "request could run; raise token_budget or lower decode_block"
            )
        return self

    @property
    def _running_limit(self) -> int:
        return self.max_running or self.token_budget // self.decode_block

    @property
    def _kv_limit(self) -> int:
        if self.block_size:
            return (self.kv_capacity // self.block_size - 1) * self.block_size
        return int(self.kv_capacity * self.kv_packing)

    @property
    def _longest_request(self) -> int | None:
        """The prompt and response tokens above which a request is rejected."""
        return self.max_model_len or (min(self._kv_limit, 2**31 - 2**13) if self.server == "vllm" else None)

    @property
    def _time_per_prompt_token(self) -> float:
        """In a full batch."""
        past_knee = max(self.token_budget - self.knee_tokens, 0)
        return (self.base_time + self.time_per_token * past_knee) / self.token_budget

    @property
    def _kv_safe(self) -> float:
        return self.kv_safety * self._kv_limit


class SLO(Settings):
    """Limits in seconds. A request attains the SLO if it meets all that are set."""

    ttft: OrNone[Positive] = None
    tpot: OrNone[Positive] = None
    latency: OrNone[Positive] = None

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.ttft is None and self.tpot is None and self.latency is None:
            raise InputError("set at least one of ttft, tpot and latency, in seconds")
        return self


class Objective(Settings):
    """What a request costs: w + α w^tail_power, with α the tail weight of its true class.

    w is the request's `measure` in seconds. Under the measure "slo" it costs 1 if it misses, and otherwise 0.
    """

    short_tail_weight: NonNegative = 0.5
    long_tail_weight: NonNegative = 1.0
    tail_power: Annotated[Whole, Field(ge=2, le=4)] = 2
    slo: OrNone[SLO] = None
    measure: Literal["wait", "ttft", "latency", "slo"] = "wait"

    @model_validator(mode="after")
    def _has_limits(self) -> Self:
        if self.measure == "slo" and self.slo is None:
            raise InputError('measure = "slo" needs limits; set objective.slo, such as {"ttft": 2.0}')
        return self


SECTIONS: dict[str, type[Settings]] = {
    "workload": Workload,
    "predictor": Predictor,
    "engine": Engine,
    "objective": Objective,
}
KEYWORDS = ("scenario", *SECTIONS)


class Scenario(Settings):
    """All four sections, resolved. Accepted wherever `scenario=` is."""

    workload: Workload = Field(default_factory=Workload)
    predictor: Predictor = Field(default_factory=Predictor)
    engine: Engine = Field(default_factory=Engine)
    objective: Objective = Field(default_factory=Objective)

    @property
    def _has_real_clients(self) -> bool:
        return bool(self.engine._longest_request or self.workload.timeout or self.workload.concurrency)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a TOML file that `scenario=` reads back."""
        path = check_new(path, overwrite)
        write_file(path, tomli_w.dumps({"format_version": FORMAT_VERSION, **as_plain_data(self)}))


def resolve(scenario: PathLike | Scenario = "paper", **sections: Any) -> Scenario:
    """The scenario that the shared keywords describe."""
    base = scenario if isinstance(scenario, Scenario) else _load(scenario)
    changed = {}
    for name, given in sections.items():
        if name not in SECTIONS:
            owners = [section for section, model in SECTIONS.items() if name in model.model_fields]
            if owners:
                raise InputError(f"{name} belongs inside {owners[0]}: write {owners[0]}={{{name!r}: ...}}")
            raise InputError(unknown("keyword", name, KEYWORDS))
        if settings := given_settings(name, given):
            if isinstance(settings.get("slo"), Mapping):  # its limits layer like any other settings
                settings = {**settings, "slo": {**dict(base.objective.slo or {}), **settings["slo"]}}
            changed[name] = SECTIONS[name](**{**_inherited(getattr(base, name), settings), **settings})
    return base.model_copy(update=changed) if changed else base


def _inherited(section: Settings, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A change of server leaves the old one's own settings and defaults behind."""
    if not isinstance(section, Engine):
        return dict(section)
    kept = dict(section, fit=_fit_under(section, settings))
    if section.fit and section.server == "vllm" and "server" not in settings:
        return kept | _giving_way(section, settings)
    if settings.get("server", section.server) == section.server:
        return kept
    defaults = dict(Engine(server=section.server))
    own = (*_PAPER_ONLY, *_VLLM_ONLY)
    return {key: value for key, value in kept.items() if key not in own and value != defaults[key]}


def _giving_way(fitted: Engine, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A calibrated engine takes any setting of the paper's server, which version 0.1 calibrated."""
    if own := [key for key, value in _PAPER_ONLY.items() if settings.get(key, value) != value]:
        warnings.warn(
            f"{own[0]} is a setting of the paper's server, so the calibrated timing is run on that one",
            stacklevel=4,
        )
        return {"server": "paper", **dict.fromkeys(_VLLM_ONLY)}
    budget = settings.get("token_budget")
    is_below = isinstance(budget, numbers.Integral) and 0 < int(budget) < fitted._running_limit
    return {"max_running": budget} if is_below else {}


def _fit_under(engine: Engine, settings: Mapping[str, Any]) -> Fit | None:
    """A fit says nothing about coefficients that a user has replaced, and assumes no size that was given."""
    if engine.fit is None or any(
        settings[key] != getattr(engine, key) for key in {*COEFFICIENTS} & {*settings}
    ):
        return None
    return engine.fit.model_copy(
        update={"kv_capacity_is_assumed": False} if "kv_capacity" in settings else {}
    )


def given_settings(section: str, given: Any) -> Mapping[str, Any]:
    """What a dict or a settings object sets explicitly."""
    if isinstance(given, SECTIONS[section]):
        return {key: getattr(given, key) for key in given.model_fields_set}
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise InputError(f"{section} must be a dict of settings or a {section.title()}, not {given!r:.80}")
    return given or {}


def _names_files(trace: Any, folder: Path) -> bool:
    """Whether a trace is a file, a folder, a glob or one run of a file, rather than a public trace's name."""
    return isinstance(trace, str) and ((folder / as_path(trace)).exists() or bool(set(trace) & set("*?[#")))


def from_file_data(data: Mapping[str, Any], path: Path) -> Scenario:
    """The scenario in a parsed file, whose relative paths start at that file's folder."""

    def beside(name: Any, is_path: bool = False) -> Any:
        # A bare word that is no file here names a preset or a public trace.
        is_file = isinstance(name, str) and (Path(name).suffix or (path.parent / name).is_file())
        return os.fspath(path.parent.absolute() / as_path(name)) if is_file or is_path else name

    data = dict(data)
    if isinstance(data.get("workload"), dict) and "trace" in data["workload"]:
        trace = data["workload"]["trace"]
        data["workload"] = {**data["workload"], "trace": beside(trace, _names_files(trace, path.parent))}
    try:
        return resolve(beside(data.pop("scenario", "paper")), **data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_plain_data(scenario: Scenario) -> dict[str, Any]:
    """Every setting as data that TOML and JSON can hold, and that `resolve` reads back."""
    trace = scenario.workload.trace
    if not isinstance(trace, str | None) or scenario.predictor.function is not None:
        raise InputError(
            "a scenario with a DataFrame trace or a predictor function cannot be saved; write the trace "
            "to a file (with a predicted_tokens column, if any) and give its path"
        )

    def plain(value: Any) -> Any:
        if isinstance(value, Settings):
            return {key: plain(item) for key, item in value if key != "function"}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return "none" if value is None else list(value) if isinstance(value, tuple) else value

    data = plain(scenario)
    if trace is not None and _names_files(trace, Path()):
        data["workload"]["trace"] = os.fspath(as_path(trace).absolute())
    return data


def preset_names() -> list[str]:
    return ["paper", *sorted(path.stem for path in PRESETS.glob("*.toml"))]


def _load(scenario: PathLike) -> Scenario:
    if not isinstance(scenario, str | os.PathLike):
        raise InputError(f"scenario must be a preset's name or a TOML file's path, not {scenario!r:.80}")
    if isinstance(scenario, str) and (preset := _preset(scenario)):
        return preset
    path = as_path(scenario)
    if not path.suffix and not path.is_file():
        raise InputError(f"{unknown('scenario', os.fspath(scenario), preset_names())}, or give a TOML file")
    return _read(path)


@functools.cache
def _preset(name: str) -> Scenario | None:
    if name == "paper":
        return Scenario()
    return _read(PRESETS / f"{name}.toml") if name in preset_names() else None


def _read(path: Path) -> Scenario:
    data = read_toml(path)
    check_version(data, FORMAT_VERSION, path)
    data.pop("format_version", None)
    if data.get("scenario", "paper") not in preset_names():
        raise InputError(f"{path}: {unknown('preset', data['scenario'], preset_names())}")
    return from_file_data(data, path)
