"""Rules that rank the whole queue. Ties go to the older request.

Each gives a request a key when it arrives. HRRN serves the highest wait / key, and the others the lowest key.
"""

import numpy as np

from qba_gym._compile import Record, inlined
from qba_gym.scheduling.state import HRRN, LONG, SHORTEST_PREDICTED

_EARLY = 1e-9  # so that rounding cannot hide the moment at which two scores cross


@inlined
def rank_key(setting: Record, entry: Record) -> float:
    if setting.rule == HRRN:
        return entry.prompt**setting.exponent / (setting.long_weight if entry.predicted_class == LONG else 1)
    if setting.rule == SHORTEST_PREDICTED:
        return entry.predicted_tokens
    return entry.prompt


@inlined
def has_overtaken(state: Record, younger: Record, older: Record) -> bool:
    if state.setting.rule == HRRN:
        now = state.now
        return (now - younger.arrival) / younger.rank_key > (now - older.arrival) / older.rank_key
    return younger.rank_key < older.rank_key


@inlined
def overtakes_at(state: Record, younger: Record, older: Record) -> float:
    """A time at or before the one at which a request that is behind goes ahead; infinity if it never does."""
    if state.setting.rule != HRRN or younger.rank_key >= older.rank_key:
        return np.inf
    catch_up = (younger.arrival - older.arrival) * younger.rank_key / (older.rank_key - younger.rank_key)
    return max((younger.arrival + catch_up) * (1 - _EARLY), state.now)
