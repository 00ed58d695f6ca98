"""The paper's generated workload, draw for draw as `numpy.random.RandomState(seed)` gives it."""

# ruff: noqa: NPY002

import numba
import numpy as np

from qba_gym._compile import Array, kernel
from qba_gym.engine.requests import draw_setting, side_stream
from qba_gym.scenario import Workload

DEFAULT_RATE = 32.0
DEFAULT_REQUESTS = 5000
MIN_PROMPT = 5

_LOG1P = np.log1p(np.arange(512.0))
_REALS, _COUNTS = numba.float64[::1], numba.int64[::1]


def generate(
    workload: Workload, seed: int, flips: int, max_prompt: int, max_response: int, rate: float | None = None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Arrivals and lengths, and `flips` uniform draws, which decide the requests' prediction errors."""
    count, rate = workload.requests or DEFAULT_REQUESTS, rate or DEFAULT_RATE
    gaps, noise, uniforms = np.empty(count), np.empty(count), np.empty(flips)
    prompt, response = np.empty((2, count), np.int64)
    _draw.call(seed, 1 / rate, max_prompt, max_response, gaps, prompt, noise, response, uniforms)
    if (cv2 := draw_setting(workload.arrival_cv2, seed, "arrival_cv2")) != 1:
        gaps = side_stream(seed, "gaps").gamma(1 / cv2, cv2 / rate, count)
    return {"arrival": np.cumsum(gaps), "prompt_tokens": prompt, "response_tokens": response}, uniforms


@kernel(numba.uint32, numba.float64, numba.int64, numba.int64, _REALS, _COUNTS, _REALS, _COUNTS, _REALS)
def _draw(
    seed: int,
    mean_gap: float,
    max_prompt: int,
    max_response: int,
    gaps: Array,
    prompts: Array,
    noise: Array,
    responses: Array,
    uniforms: Array,
) -> None:
    """Compiled `np.random` is a stream of Numba's own, with the algorithms of NumPy's legacy one."""
    np.random.seed(seed)
    for index in range(len(gaps)):
        gaps[index] = np.random.exponential(mean_gap)
        length = np.random.normal(100, 30) if np.random.random() < 0.7 else (np.random.pareto(1.4) + 1) * 40
        prompts[index] = int(min(max(length, MIN_PROMPT), max_prompt))
        noise[index] = np.random.normal(0, 0.3)
    for index, prompt in enumerate(prompts):  # apart from the draws, so that the logarithms overlap
        log_prompt = _LOG1P[prompt] if prompt < len(_LOG1P) else np.log1p(prompt)
        responses[index] = int(min(max(np.exp(3 + 0.75 * log_prompt + noise[index]), 1), max_response))
    for index in range(len(uniforms)):
        uniforms[index] = np.random.random()
