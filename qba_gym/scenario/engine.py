"""The engine's settings, and what is left of them when others are laid on top."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from qba_gym._checks import Count, NonNegative, Positive, Real, Settings, Share, Whole
from qba_gym._errors import InputError
from qba_gym._fit_record import COEFFICIENTS, Fit
from qba_gym.scenario.sections import OrNone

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


def inherited(section: Engine, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A change of server leaves the old one's own settings and defaults behind."""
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
