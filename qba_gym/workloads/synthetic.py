"""The paper's generated workload, draw for draw as `numpy.random.RandomState(seed)` gives it."""

import threading
from typing import Any

import numba
import numpy as np

from qba_gym._compile import inlined, kernel
from qba_gym.scenario import Workload
from qba_gym.workloads.requests import draw_setting, side_stream

DEFAULT_RATE = 32.0
DEFAULT_REQUESTS = 5000
MIN_PROMPT = 5

_LOG1P = np.log1p(np.arange(512.0))
_streams = threading.local()  # building a RandomState takes far longer than reseeding one


def generate(
    workload: Workload, seed: int, max_prompt: int, max_response: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Arrivals and lengths, and the uniform draw that decides each request's prediction error."""
    count = workload.requests or DEFAULT_REQUESTS
    rate = draw_setting(workload.rate or DEFAULT_RATE, seed, "rate")
    if not hasattr(_streams, "state"):
        _streams.state = np.random.RandomState()
    stream = _streams.state
    stream.seed(seed)

    gaps, prompt, response = np.empty(count), np.empty(count, np.int64), np.empty(count, np.int64)
    uniforms = stream.random_sample(int(5.6 * count) + 64)  # a request takes 5.5 on average
    while True:
        used = _draw.call(uniforms, 1 / rate, max_prompt, max_response, gaps, prompt, response)
        if used + count <= len(uniforms):
            break
        uniforms = np.concatenate([uniforms, stream.random_sample(count + 64)])

    arrival = np.cumsum(_shape_gaps(gaps, workload, rate, seed))
    columns = {"arrival": arrival, "prompt_tokens": prompt, "response_tokens": response}
    return columns, uniforms[used : used + count]


def _shape_gaps(gaps: np.ndarray, workload: Workload, rate: float, seed: int) -> np.ndarray:
    cv2 = draw_setting(workload.arrival_cv2, seed, "arrival_cv2")
    if cv2 != 1:
        gaps = side_stream(seed, "gaps").gamma(1 / cv2, cv2 / rate, len(gaps))
    drift = draw_setting(workload.drift, seed, "drift")
    if drift:
        phase = np.cumsum(gaps) / workload.drift_period + side_stream(seed, "phase").uniform()
        gaps = gaps * (1 + drift * np.sin(2 * np.pi * phase))
    return gaps


@inlined
def _normal(uniforms: Any, used: int, spare: float) -> tuple[float, int, float]:
    """NumPy's legacy polar method, which makes two values and keeps the second as `spare`."""
    if not np.isnan(spare):
        return spare, used, np.nan
    while used + 2 <= len(uniforms):
        x, y = 2 * uniforms[used] - 1, 2 * uniforms[used + 1] - 1
        used += 2
        square = x * x + y * y
        if 0 < square < 1:
            factor = np.sqrt(-2 * np.log(square) / square)
            return factor * y, used, factor * x
    return 0.0, len(uniforms), np.nan


@kernel(
    numba.float64[::1], numba.float64, numba.int64, numba.int64, numba.float64[::1], *[numba.int64[::1]] * 2
)
def _draw(
    uniforms: Any,
    mean_gap: float,
    max_prompt: int,
    max_response: int,
    gaps: Any,
    prompts: Any,
    responses: Any,
) -> int:
    """Returns how many uniforms it used: all of them if they ran out."""
    used, spare = 0, np.nan
    for index in range(len(gaps)):
        if used + 3 > len(uniforms):
            return len(uniforms)
        gaps[index] = mean_gap * -np.log(1 - uniforms[used])
        if uniforms[used + 1] < 0.7:
            normal, used, spare = _normal(uniforms, used + 2, spare)
            length = 100 + 30 * normal
        else:
            pareto = np.exp(-np.log(1 - uniforms[used + 2]) / 1.4) - 1
            used += 3
            length = (pareto + 1) * 40
        prompt = int(min(max(length, MIN_PROMPT), max_prompt))
        normal, used, spare = _normal(uniforms, used, spare)
        log_prompt = _LOG1P[prompt] if prompt < len(_LOG1P) else np.log1p(prompt)
        prompts[index] = prompt
        responses[index] = int(min(max(np.exp(3 + 0.75 * log_prompt + 0.3 * normal), 1), max_response))
    return used
