"""The engine's settings, and what is left of them when others are laid on top."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from qba_gym._checks import Count, InputError, NonNegative, Positive, Real, Settings, Share, Whole, spelled
from qba_gym.scenario.sections import OrNone
from qba_gym.scenario.timing import COEFFICIENTS, Fit, Timing, step_time

MAX_KV_TOKENS, MAX_CACHED_BLOCKS = 10**12, 10_000_000
PROTECT_CACHE = 100.0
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


class _Scheduling(Settings):
    """What goes into a batch. It is a base of `Engine` so that these settings are listed first."""

    server: Literal["paper", "vllm"] = "paper"
    token_budget: Count = 128
    decode_block: Count = 8
    kv_capacity: Annotated[Whole, Field(ge=1, le=MAX_KV_TOKENS)] = 8192
    kv_safety: Annotated[Share, Field(gt=0)] = 0.7
    kv_packing: Annotated[Real, Field(ge=0.5, le=2)] = 1.0
    max_running: OrNone[Count] = None
    kv_overflow: Literal["count", "preempt"] = "preempt"
    aging_reference: Literal["history", "queue"] = "history"
    aging_window: OrNone[Count] = None
    max_wait: OrNone[Positive] = None
    max_model_len: OrNone[Count] = None
    protect_cache: NonNegative = PROTECT_CACHE

    block_size: OrNone[Annotated[Count, Field(le=4096)]] = None
    prefix_caching: OrNone[bool] = None
    async_scheduling: OrNone[bool] = None
    watermark: OrNone[Annotated[Share, Field(lt=1)]] = None
    long_prefill_tokens: OrNone[Annotated[Whole, Field(ge=0, le=10**9)]] = None
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    tier_quota: OrNone[Count] = None


class Hardware(Settings):
    """What a server runs, and on what. It changes no simulation, and goes into the commands that start it."""

    model: OrNone[str] = None  # as `vllm serve` takes it
    gpu: OrNone[str] = None
    gpus: Count = 1  # which share the model by tensor parallelism
    kv_dtype: Literal["auto", "fp8"] = "auto"
    context: OrNone[Count] = None  # the model's own limit, which is vLLM's default max_model_len


class Engine(Timing, _Scheduling):
    """The server: its batch budget, its KV cache and the time that a batch takes."""

    concurrency_slowdown: NonNegative = 0.0
    jitter: Annotated[NonNegative, Field(le=10)] = 0.0
    fit: OrNone[Fit] = None
    hardware: OrNone[Hardware] = None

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
        if self.scheduling_policy == "priority" and self.server != "vllm":
            raise InputError(
                'scheduling_policy is a setting of server = "vllm"; remove it, or change the server'
            )
        if self.tier_quota and self.scheduling_policy != "priority":
            raise InputError('tier_quota needs scheduling_policy = "priority"; set that, or remove it')
        if self.aging_window and self.aging_reference != "history":
            raise InputError(
                'aging_window applies only to aging_reference = "history"; remove one of the two'
            )
        if self.block_size is None:
            return self
        limits = limits_of(self)
        if limits.kv < 2:
            raise InputError(
                "kv_capacity must hold two blocks of block_size, since one is unusable; raise it"
            )
        if self.prefix_caching and self.kv_capacity // self.block_size > MAX_CACHED_BLOCKS:
            raise InputError(
                f"caching is limited to {MAX_CACHED_BLOCKS:,} blocks; give your server's kv_capacity, "
                "or set prefix_caching to false"
            )
        if limits.running > self.token_budget:
            raise InputError("vLLM refuses a max_running above token_budget; lower it")
        if self.max_model_len and self.max_model_len > limits.kv:
            raise InputError(
                f"max_model_len is above the {limits.kv:,} usable KV tokens, as vLLM forbids; lower it"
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


class Limits(NamedTuple):
    """What follows from an engine's settings. Amounts of KV are in tokens."""

    running: int
    kv: int
    kv_safe: float
    longest_request: int | None  # the prompt and response tokens above which a request is rejected
    time_per_prompt_token: float  # in a full batch


def limits_of(engine: Engine) -> Limits:
    size, budget = engine.block_size, engine.token_budget
    kv = (engine.kv_capacity // size - 1) * size if size else int(engine.kv_capacity * engine.kv_packing)
    longest = engine.max_model_len or (min(kv, 2**31 - 2**13) if engine.server == "vllm" else None)
    running = engine.max_running or budget // engine.decode_block
    return Limits(running, kv, engine.kv_safety * kv, longest, float(step_time(engine, budget)) / budget)


def inherited(engine: Engine, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What is left of its given settings under these. Another server keeps only the limits and the timing."""
    kept = spelled(engine) | ({"fit": _fit_under(engine, settings)} if engine.fit else {})
    if settings.get("server", engine.server) == engine.server:
        return kept
    defaults = dict(Engine(server=engine.server))
    own = (*_PAPER_ONLY, *_VLLM_ONLY, "scheduling_policy", "tier_quota")
    return {
        key: value
        for key, value in kept.items()
        if key in COEFFICIENTS or (key not in own and value != defaults[key])
    }


def needs_measured_server(settings: Mapping[str, Any], has_trace: bool) -> bool:
    """Whether these ask for a real server, and do not say how fast it is."""
    is_the_papers = any(settings.get(key, value) != value for key, value in _PAPER_ONLY.items())
    server = settings.get("server", "vllm" if has_trace and not is_the_papers else "paper")
    has_timing = settings.keys() & COEFFICIENTS or settings.get("timing") == "knee"
    return server == "vllm" and not has_timing


def _fit_under(engine: Engine, settings: Mapping[str, Any]) -> Fit | None:
    """A fit says nothing about a timing that a user has replaced, and doubts no size that was given."""
    fit, given = engine.fit, {"timing", *COEFFICIENTS} & {*settings}
    if fit is None or any(settings[key] != getattr(engine, key) for key in given):
        return None
    if "kv_capacity" not in settings:
        return fit
    rivals = tuple(other.model_copy(update={"kv_capacity": None}) for other in fit.rivals)
    return fit.model_copy(update={"kv_capacity_is_assumed": False, "rivals": rivals})
