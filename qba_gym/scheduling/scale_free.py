"""What a real scheduler knows, by fixed formulas that suit any server: centred, with a spread near 1.

Times are counted in mean gaps between arrivals, lengths against recent ones, and amounts as shares.
"""

import numpy as np

from qba_gym._compile import Array, Record, inlined
from qba_gym.scheduling import predictor
from qba_gym.scheduling.aging import aging_threshold
from qba_gym.scheduling.candidates import COUNT
from qba_gym.scheduling.predictor import UNKNOWN_RESPONSE
from qba_gym.scheduling.rules import LONG, SHORT
from qba_gym.scheduling.state import NOBODY, RECENT_ARRIVALS, SLOW_ARRIVALS, Queue
from qba_gym.scheduling.status import Status, as_if_none_ends, would_fit
from qba_gym.scheduling.waiting import oldest_waiting

LIMIT = 5.0
_PER_CLASS = (
    "waiting",
    "head_wait",
    "mean_wait",
    "head_prompt",
    "mean_prompt",
    "head_predicted",
    "head_late",
)
NAMES = (
    *(f"{kind}_{name}" for kind in ("short", "long") for name in _PER_CLASS),
    *("long_next_prompt", "long_over_short_wait", "long_over_threshold", "aging_threshold", "quota", "debt"),
    *("kv_share", "running_share", "running_long_share", "running_prompt_share", "prefill_left", "evicted"),
    *("recent_rate", "long_share"),
)
CONTEXT = (*NAMES, "prefill_budget", "kv_room", "long_is_oldest", "backlog")
FEATURES = ("present", "predicted_long", "wait", "prompt", "predicted_tokens", "fits", "late", "cached")

# A candidate's wait and prompt are logarithms over these, so that rules such as wait / prompt are linear.
WAIT_SPREAD, LENGTH_SPREAD = 2.5, 1.0
_WAIT_FLOOR, WAIT_CENTRE = 0.01, 1.5
_BACKLOG_REQUESTS = 64  # the youngest of each class, so that a long queue takes no longer
_CLASS_COLUMNS, _BATCH_COLUMN, _FIRST_SLOT_COLUMN = len(_PER_CLASS), len(NAMES), len(CONTEXT)


@inlined
def observe(queue: Queue, status: Status, now: float, out: Array) -> None:
    """Write the values of NAMES, in its order."""
    state, entries = queue.state, queue.entries
    gap, threshold = mean_gap(state, now), aging_threshold(queue, now)
    short_wait = _observe_class(queue, SHORT, now, gap, out)
    long_wait = _observe_class(queue, LONG, now, gap, out[_CLASS_COLUMNS:])
    next_long = entries[entries[state.oldest[LONG]].younger]
    out[14] = _against_class(state, LONG, next_long.prompt) if state.waiting[LONG] > 1 else 0.0
    out[15] = np.log((long_wait + gap) / (short_wait + gap)) - 0.7
    out[16] = np.log((long_wait + gap) / (threshold + gap)) / 1.5
    out[17] = _time(threshold, gap)
    out[18] = (np.log1p(state.quota) - 1.2) * 1.5
    out[19] = 1.0 if state.debt else -1.0
    out[20] = (status.kv_used / status.kv_safe - 0.8) * 4
    out[21] = (status.running / status.running_limit - 0.6) * 4
    out[22] = (state.decoding_long / max(status.running, 1) - 0.25) * 4
    out[23] = (state.decoding_prompt_sum / max(status.kv_used + status.prefill_tokens, 1) - 0.4) * 4
    out[24] = np.log1p(status.prefill_left / status.token_budget) * 2
    out[25] = np.log1p(status.preempted) * 2
    out[26] = recent_rate(state, now, gap)
    out[27] = (state.arrived_long / max(state.arrived, 1) - 0.2) * 5
    clip(out[:_BATCH_COLUMN])


@inlined
def observe_candidates(queue: Queue, status: Status, now: float, candidates: Array, out: Array) -> None:
    state, gap = queue.state, mean_gap(queue.state, now)
    observe(queue, status, now, out)
    status = as_if_none_ends(status)
    budget_used = (status.decode_tokens + status.prefill_tokens) / status.token_budget
    out[_BATCH_COLUMN] = (0.5 - budget_used) * 3
    out[_BATCH_COLUMN + 1] = (0.7 - status.kv_planned / status.kv_safe) * 4
    out[_BATCH_COLUMN + 2] = 1 if state.waiting[LONG] and oldest_waiting(queue) == state.oldest[LONG] else -1
    out[_BATCH_COLUMN + 3] = _backlog(queue, status, now)
    width = (len(out) - _FIRST_SLOT_COLUMN) // COUNT  # which leaves room for any forecast's features
    for slot in range(COUNT):
        entry, first = queue.entries[candidates[slot]], _FIRST_SLOT_COLUMN + slot * width
        for column in range(first, first + width):
            out[column] = 0.0
        if candidates[slot] != NOBODY:
            wait = now - entry.arrival
            out[first], out[first + 1] = 1.0, entry.predicted_class
            out[first + 2] = (np.log(wait / gap + _WAIT_FLOOR) - WAIT_CENTRE) / WAIT_SPREAD
            out[first + 3] = (np.log(entry.prompt) - state.log_prompt) / LENGTH_SPREAD
            out[first + 4] = _prediction(state, entry, SHORT)
            out[first + 5] = 1.0 if would_fit(status, entry.prompt, status.first_tokens) else -1.0
            out[first + 6] = _lateness(state, entry, wait)
            out[first + 7] = 3 * entry.cached_tokens / entry.prompt
    clip(out)


@inlined
def _observe_class(queue: Queue, kind: int, now: float, gap: float, out: Array) -> float:
    """Returns the wait of its oldest request."""
    state = queue.state
    count, head = state.waiting[kind], queue.entries[state.oldest[kind]]
    wait = now - head.arrival if count else 0.0
    out[0] = (np.log1p(count) - 2.5) / 1.2
    out[1] = _time(wait, gap)
    out[2] = _time(max(now - state.arrival_sum[kind] / count, 0.0) if count else 0.0, gap)
    out[3] = out[4] = out[5] = out[6] = 0.0
    if count:
        out[3] = _against_class(state, kind, head.prompt)
        out[4] = _against_class(state, kind, state.prompt_sum[kind] / count) * 2
        out[5], out[6] = _prediction(state, head, kind), _lateness(state, head, wait)
    return wait


@inlined
def mean_gap(state: Record, now: float) -> float:
    return max(now - state.slow_since, 1e-6) / max(min(SLOW_ARRIVALS, state.arrived - 1), 1)


@inlined
def recent_rate(state: Record, now: float, gap: float) -> float:
    recent_gaps = min(RECENT_ARRIVALS, state.arrived - 1)
    return np.log((recent_gaps + 1) * gap / (now - state.recent_since + gap)) * 4


@inlined
def _time(seconds: float, gap: float) -> float:
    return (np.log1p(seconds / gap) - 3) / 1.5


@inlined
def _against_class(state: Record, kind: int, prompt: float) -> float:
    return (np.log(prompt) - state.class_log_prompt[kind]) * 1.5


@inlined
def _prediction(state: Record, entry: Record, kind: int) -> float:
    """Against recent ones, which the long class's exceed by about 1.2. Without a predictor, 0."""
    tokens = entry.predicted_tokens
    return 0.0 if np.isnan(tokens) else (np.log1p(tokens) - state.log_prediction - 1.2 * kind) / LENGTH_SPREAD


@inlined
def _lateness(state: Record, entry: Record, wait: float) -> float:
    """From −1 to 0 as its slack runs out, and 1 once its first token must be late. Without a limit, 0."""
    if entry.ttft_limit == np.inf:
        return 0.0
    soonest = wait + entry.prompt * state.terms.time_per_prompt_token
    return soonest / entry.ttft_limit - 1 if soonest < entry.ttft_limit else 1.0


@inlined
def _backlog(queue: Queue, status: Status, now: float) -> float:
    """The time for the prompts that are begun or can still be in time, against the limit. Without one, 0."""
    state, tokens = queue.state, status.prefill_left
    if state.terms.ttft_limit == np.inf:
        return 0.0
    for kind in (SHORT, LONG):
        entry = queue.entries[state.youngest[kind]]
        for _ in range(min(state.waiting[kind], _BACKLOG_REQUESTS)):
            tokens += entry.prompt * (_lateness(state, entry, now - entry.arrival) < 1)
            entry = queue.entries[entry.older]
    return 2 * np.log(tokens * state.terms.time_per_prompt_token / state.terms.ttft_limit + 0.3)


@inlined
def clip(values: Array) -> None:
    for column in range(len(values)):
        values[column] = min(max(values[column], -LIMIT), LIMIT)


def waits_from(features: np.ndarray) -> np.ndarray:
    """In mean gaps."""
    waits = np.exp(features * WAIT_SPREAD + WAIT_CENTRE) - _WAIT_FLOOR
    return np.where(waits > 1e-5 * _WAIT_FLOOR, waits, 0)  # less is float32's rounding


def prompts_from(features: np.ndarray) -> np.ndarray:
    """In typical prompts."""
    return np.exp(features * LENGTH_SPREAD)


# The room in the KV cache: what a pick would leave of it, and how much is likely to be freed soon.
#
# A response is taken to outlast x tokens with the chance 1 / (1 + (x / its prediction)^a). Half of all
# responses are then within 3^(1/a) times their predictions, so a learned predictor's errors give a.

_HORIZONS = (8, 20, 50, 120)  # in tokens of each running response
FORECAST_NAMES = (
    *(f"freed_within_{tokens}" for tokens in _HORIZONS),
    *("room", "fitting", "prompt_over_budget", "prompt_over_cache", "mean_gap"),
)
FORECAST_FEATURES = ("room_after", "room_soon", "fills", "against_best", "doubt")
_SHARPEST = 15.0
_FREED, _FORECAST_COLUMNS = len(_HORIZONS), len(FORECAST_NAMES)
_FIRST_FORECAST_SLOT = _FORECAST_COLUMNS + len(CONTEXT)
_FIRST_FEATURE, _WIDTH = len(FEATURES), len(FEATURES) + len(FORECAST_FEATURES)


@inlined
def add_running(queue: Queue, handle: int, generated: int, out: Array) -> None:
    """What a running request is likely to free within each horizon."""
    entry = queue.entries[handle]
    scale = 1 / (UNKNOWN_RESPONSE if np.isnan(entry.predicted_tokens) else max(entry.predicted_tokens, 1.0))
    power = min(np.log(3.0) / _error_of(queue, entry), _SHARPEST)
    so_far = 1 + (generated * scale) ** power
    for column, tokens in enumerate(_HORIZONS):
        out[column] += (entry.prompt + generated) * (
            1 - so_far / (1 + ((generated + tokens) * scale) ** power)
        )


@inlined
def observe_forecast(queue: Queue, status: Status, now: float, candidates: Array, out: Array) -> None:
    """Write the values of NAMES, and the scale-free observation with FEATURES after each candidate's own."""
    typical, gap = np.exp(queue.state.log_prompt), mean_gap(queue.state, now)
    observe_candidates(queue, status, now, candidates, out[_FORECAST_COLUMNS:])
    room = status.kv_safe - as_if_none_ends(status).kv_planned
    soon, best, fitting = room + out[1], -np.inf, 0
    for handle in candidates:
        if handle != NOBODY:
            best = max(best, _log_promise(queue.entries[handle], now, gap))
            fitting += queue.entries[handle].prompt < room
    for slot in range(COUNT):
        entry, first = queue.entries[candidates[slot]], _FIRST_FORECAST_SLOT + slot * _WIDTH + _FIRST_FEATURE
        if candidates[slot] != NOBODY:
            out[first] = np.arcsinh(3 * (room - entry.prompt) / typical) / 2
            out[first + 1] = np.arcsinh(3 * (soon - entry.prompt) / typical) / 2
            out[first + 2] = 3 * entry.prompt / room if entry.prompt < room else 0.0
            out[first + 3] = _log_promise(entry, now, gap) - best
            out[first + 4] = np.log(_error_of(queue, entry) / predictor.USUAL_ERROR)
    for column in range(_FREED):
        out[column] = np.log(out[column] / typical + 0.05)
    out[4] = np.log(max(room, 0.0) / typical + 0.05)
    out[5] = np.log1p(fitting) * 1.5 - 1
    out[6] = np.log(typical / status.token_budget)
    out[7] = np.log(typical / status.kv_safe) + 4
    out[8] = np.log(gap) / 1.5 + 1  # since a cost that grows with the square of a wait has a scale in seconds
    clip(out)


@inlined
def _error_of(queue: Queue, entry: Record) -> float:
    return (
        predictor.typical_error(queue, entry.prompt)
        if queue.state.terms.learns_lengths
        else predictor.USUAL_ERROR
    )


@inlined
def _log_promise(entry: Record, now: float, gap: float) -> float:
    """The wait over the size, much as LeastWork ranks."""
    response = entry.predicted_tokens if entry.predicted_tokens > 1 else 1.0
    size = np.log(response) / 3 + 0.8 * np.log(entry.prompt - entry.cached_tokens)
    return np.log(now - entry.arrival + 2 * gap) - size
