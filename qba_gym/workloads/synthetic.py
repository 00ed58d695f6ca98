"""The paper's generated workload, draw for draw as `numpy.random.RandomState(seed)` gives it."""

from typing import Any

import numba
import numpy as np

from qba_gym._compile import inlined, kernel
from qba_gym.scenario import Workload
from qba_gym.workloads import twister
from qba_gym.workloads.requests import draw_setting, side_stream

DEFAULT_RATE = 32.0
DEFAULT_REQUESTS = 5000
MIN_PROMPT = 5

_NORMAL_SHARE = 0.7
_LOG1P = np.log1p(np.arange(512.0))
_REALS, _COUNTS = numba.float64[::1], numba.int64[::1]


def generate(
    workload: Workload, seed: int, max_prompt: int, max_response: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Arrivals and lengths, and the uniform draw that decides each request's prediction error."""
    count = workload.requests or DEFAULT_REQUESTS
    rate = draw_setting(workload.rate or DEFAULT_RATE, seed, "rate")
    gaps, pareto_draws, normals = np.empty(count), np.empty(count), np.empty(2 * count + 2)
    supply = int(5.6 * count) + 64  # a request takes 5.5 draws on average
    while (
        used := _deal.call(uniforms := twister.uniforms(seed, supply), gaps, pareto_draws, normals)
    ) + count > supply:
        supply *= 2

    prompt, response = np.empty(count, np.int64), np.empty(count, np.int64)
    _transform.call(1 / rate, max_prompt, max_response, gaps, pareto_draws, normals, prompt, response)
    arrival = np.cumsum(_shape_gaps(gaps, workload, rate, seed))
    return {"arrival": arrival, "prompt_tokens": prompt, "response_tokens": response}, uniforms[
        used : used + count
    ]


def _shape_gaps(gaps: np.ndarray, workload: Workload, rate: float, seed: int) -> np.ndarray:
    cv2 = draw_setting(workload.arrival_cv2, seed, "arrival_cv2")
    if cv2 != 1:
        gaps = side_stream(seed, "gaps").gamma(1 / cv2, cv2 / rate, len(gaps))
    drift = draw_setting(workload.drift, seed, "drift")
    if drift:
        phase = np.cumsum(gaps) / workload.drift_period + side_stream(seed, "phase").uniform()
        gaps = gaps * (1 + drift * np.sin(2 * np.pi * phase))
    return gaps


@kernel(_REALS, _REALS, _REALS, _REALS)
def _deal(uniforms: Any, gap_draws: Any, pareto_draws: Any, normals: Any) -> int:
    """Hand each request its draws, in the paper's order. Returns how many that used: all if they ran out.

    A normal prompt has NaN for its Pareto draw. Normals come in pairs, by NumPy's legacy polar method.
    """
    used = needed = made = 0
    for index in range(len(gap_draws)):
        if used + 3 > len(uniforms):
            return len(uniforms)
        is_normal = uniforms[used + 1] < _NORMAL_SHARE
        gap_draws[index], pareto_draws[index] = uniforms[used], np.nan if is_normal else uniforms[used + 2]
        used, needed = used + 3 - is_normal, needed + 1 + is_normal
        while made < needed:
            if used + 2 > len(uniforms):
                return len(uniforms)
            x, y = 2 * uniforms[used] - 1, 2 * uniforms[used + 1] - 1
            normals[made], normals[made + 1] = y, x
            used, made = used + 2, made + 2 * (0 < x * x + y * y < 1)
    for first in range(0, made, 2):
        _scale_pair(normals, first)
    return used


@inlined
def _scale_pair(normals: Any, first: int) -> None:
    y, x = normals[first], normals[first + 1]
    square = x * x + y * y
    factor = np.sqrt(-2 * np.log(square) / square)
    normals[first], normals[first + 1] = factor * y, factor * x


@kernel(numba.float64, numba.int64, numba.int64, _REALS, _REALS, _REALS, _COUNTS, _COUNTS)
def _transform(
    mean_gap: float,
    max_prompt: int,
    max_response: int,
    gaps: Any,
    pareto_draws: Any,
    normals: Any,
    prompts: Any,
    responses: Any,
) -> None:
    """Turn draws into gaps and lengths. Short loops let the processor overlap the logarithms."""
    for index in range(len(gaps)):
        gaps[index] = mean_gap * -np.log(1 - gaps[index])
    taken, response_normals = 0, pareto_draws
    for index in range(len(gaps)):
        if np.isnan(pareto_draws[index]):
            length = 100 + 30 * normals[taken]
            taken += 1
        else:
            pareto = np.exp(-np.log(1 - pareto_draws[index]) / 1.4) - 1
            length = (pareto + 1) * 40
        prompts[index], response_normals[index] = (
            int(min(max(length, MIN_PROMPT), max_prompt)),
            normals[taken],
        )
        taken += 1
    for index, prompt in enumerate(prompts):
        log_prompt = _LOG1P[prompt] if prompt < len(_LOG1P) else np.log1p(prompt)
        responses[index] = int(
            min(max(np.exp(3 + 0.75 * log_prompt + 0.3 * response_normals[index]), 1), max_response)
        )
