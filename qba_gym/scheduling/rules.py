"""The rules' codes and settings, and those that rank the whole queue. `paper_rules.py` has the first four.

A ranked rule gives a request a key when it arrives. The lowest key goes first, unless the rule has its own
`contest`. Ties go to the older request.
"""

from typing import NamedTuple

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called, record

SHORT, LONG = 0, 1

FCFS, PSF, AA, QBA, HRRN, SHORTEST_PROMPT, SHORTEST_PREDICTED, LEAST_WORK, DEADLINE = range(9)
PAPER_RULE_CODES = {"FCFS": FCFS, "PSF": PSF, "AA": AA, "QBA": QBA}
PAPER_RULE_NAMES = {code: name for name, code in PAPER_RULE_CODES.items()}
AGING_RULES = (AA, QBA)
DEFAULT_K, DEFAULT_GAMMA = 5, 0.8

_EARLY = 1e-9  # so that rounding cannot hide the moment at which two scores cross
URGENT_SLACK = 0.3  # of the limit on the time to first token


class Setting(NamedTuple):
    """A rule and its numbers. Each rule reads only its own."""

    rule: int
    k: int = DEFAULT_K
    gamma: float = DEFAULT_GAMMA
    exponent: float = 1.0
    long_weight: float = 1.0
    work_exponent: float = 0.0
    head_start: float = 0.0
    share: float = 1.0
    cache_weight: float = 0.0
    fit_weight: float = 1.0
    urgency: float = 1.0
    fill_weight: float = 0.0
    pin_seconds: float = 0.0
    max_sessions: float = np.inf  # which the clients keep to, since a queue knows no sessions


def reads_fit(setting: Record) -> bool:
    return setting.fit_weight != 1 or setting.fill_weight != 0


SETTING = record(rule="i8", k="i8", **dict.fromkeys(Setting._fields[2:], "f8"))


def ranks(rule: int) -> bool:
    return rule > QBA


is_ranked = inlined(ranks)


@rarely_called
def rank_key(state: Record, entry: Record) -> float:
    rule = state.setting.rule
    if rule == HRRN:
        return _hrrn_key(state.setting, entry, entry.prompt)
    if rule == LEAST_WORK:
        return _least_work_key(state.setting, entry)
    if rule == DEADLINE:
        return _latest_start(state, entry)
    return entry.predicted_tokens if rule == SHORTEST_PREDICTED else entry.prompt


@inlined
def contest(state: Record, older: Record, younger: Record) -> tuple[bool, float]:
    """Whether the younger request is ahead, and a time at or before which that could change."""
    rule = state.setting.rule
    if rule == HRRN or rule == LEAST_WORK:  # noqa: SIM109 (a tuple compiles to a loop)
        return _highest_wait_over_key(state, older, younger)
    if rule == DEADLINE:
        return _shortest_in_time(state, older, younger)
    return younger.rank_key < older.rank_key, np.inf


@inlined
def _hrrn_key(setting: Record, entry: Record, prompt: float) -> float:
    return prompt**setting.exponent / (setting.long_weight if entry.predicted_class == LONG else 1)


@inlined
def _least_work_key(setting: Record, entry: Record) -> float:
    """Work is KV held × tokens decoded. Without a prediction, every response counts as one token."""
    response = entry.predicted_tokens if entry.predicted_tokens > 1 else 1.0
    work = response * (entry.prompt + response / 2)
    return work**setting.work_exponent * _hrrn_key(setting, entry, _to_compute(setting, entry))


@inlined
def _to_compute(setting: Record, entry: Record) -> float:
    return entry.prompt - setting.cache_weight * entry.cached_tokens


@inlined
def _highest_wait_over_key(state: Record, older: Record, younger: Record) -> tuple[bool, float]:
    """HRRN, and LeastWork, whose waits begin with a head start."""
    now, head_start = state.now, state.setting.head_start
    if (now - younger.arrival + head_start) / younger.rank_key > (
        now - older.arrival + head_start
    ) / older.rank_key:
        return True, np.inf
    if younger.rank_key >= older.rank_key:
        return False, np.inf
    catch_up = (younger.arrival - older.arrival) * younger.rank_key / (older.rank_key - younger.rank_key)
    return False, max((younger.arrival + catch_up) * (1 - _EARLY) - head_start, now)


@inlined
def _latest_start(state: Record, entry: Record) -> float:
    allowed = state.setting.share * entry.ttft_limit
    return entry.arrival + allowed - _to_compute(state.setting, entry) * state.terms.time_per_prompt_token


@inlined
def _shortest_in_time(state: Record, older: Record, younger: Record) -> tuple[bool, float]:
    """Deadline: the shortest prompt that can still have its first token in time, and then the late ones."""
    older_size, older_until = _size_in_time(state, older)
    younger_size, younger_until = _size_in_time(state, younger)
    return younger_size < older_size, min(older_until, younger_until)


@inlined
def _size_in_time(state: Record, entry: Record) -> tuple[float, float]:
    """What its prompt counts as, and until when."""
    urgent_after = entry.rank_key - URGENT_SLACK * entry.ttft_limit if entry.ttft_limit < np.inf else np.inf
    if state.now <= urgent_after:
        return _to_compute(state.setting, entry), urgent_after
    if state.now <= entry.rank_key:
        return _to_compute(state.setting, entry) / state.setting.urgency, entry.rank_key
    return np.inf, np.inf
