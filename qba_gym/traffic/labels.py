"""True classes, and what the predictor makes of them."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.engine.requests import Requests, draw_setting, quantiles, side_stream
from qba_gym.scenario import Predictor, Scenario, Workload
from qba_gym.scenario.sections import ranks_requests

_MANY = 100  # among fewer requests, a fair predictor may fall short of all by chance


def are_labels(predicted: np.ndarray, response: np.ndarray) -> bool:
    """Whether predictions that should be lengths are labels or probabilities."""
    return bool(predicted.max() <= 1 < response.max())


def long_cutoff(workload: Workload, response: np.ndarray) -> float:
    """The response length above which a request is long."""
    if workload.long_tokens is not None:
        return workload.long_tokens
    return quantiles(response.astype(np.int32), [workload.long_quantile])[0]


def label(scenario: Scenario, seed: int, columns: dict[str, np.ndarray], uniforms: np.ndarray) -> Requests:
    """Complete a workload. Labels and predictions that it brings along are kept."""
    workload, predictor = scenario.workload, scenario.predictor
    prompt, response = columns["prompt_tokens"], columns["response_tokens"]
    cutoff = long_cutoff(workload, response)
    true_long = columns.get("true_long", response > cutoff)
    truth = seed, columns["arrival"], prompt, response, true_long

    tokens = _predict_tokens(predictor, seed, prompt, response)
    if tokens is None and predictor.enabled and not predictor.learned:
        tokens = columns.get("predicted_tokens")
        looks_long = columns.get("predicted_long", true_long if tokens is None else tokens > cutoff)
    else:
        looks_long = np.zeros_like(true_long) if tokens is None else tokens > cutoff

    flips = None
    if predictor.long_to_short or predictor.short_to_long:
        if_long = uniforms >= 1 - draw_setting(predictor.long_to_short, seed, "long_to_short")
        if_short = uniforms >= 1 - draw_setting(predictor.short_to_long, seed, "short_to_long")
        flips, looks_long = if_short + 2 * if_long, np.where(looks_long, ~if_long, if_short)
    if ranks_requests(predictor):  # the scheduler does, as they arrive
        return Requests(*truth, np.zeros_like(true_long), tokens, flips=flips)
    return Requests(*truth, looks_long, tokens)


def _predict_tokens(predictor: Predictor, seed: int, prompt: np.ndarray, response: np.ndarray) -> Any:
    if predictor.function is not None:
        return _call(predictor.function, prompt, response)
    if predictor.log_error is not None:
        return response * side_stream(seed, "log_error").lognormal(0, predictor.log_error, len(response))
    return None


def _call(function: Callable[..., Any], prompt: np.ndarray, response: np.ndarray) -> np.ndarray:
    result = function(prompt.copy())
    try:
        tokens = np.array(result, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"predictor.function must return numbers, not {result!r:.80}") from None
    if tokens.shape != prompt.shape:
        raise InputError(
            f"predictor.function must return one length per prompt, shape {prompt.shape}, not {tokens.shape}"
        )
    if not (np.isfinite(tokens) & (tokens >= 0)).all():
        raise InputError("predictor.function returned a negative, infinite or NaN length; clip its result")
    if are_labels(tokens, response):
        raise InputError(
            "predictor.function must return response lengths in tokens, but it gave only values from 0 to 1, "
            "like labels or probabilities; turn them into lengths, as in np.where(is_long, 1000, 100)"
        )
    if len(tokens) >= _MANY and tokens.max() < response.min():
        warnings.warn(
            "predictor.function predicts less than the shortest response for every request; it must return "
            "lengths in tokens, not classes or logarithms",
            stacklevel=2,
        )
    return tokens
