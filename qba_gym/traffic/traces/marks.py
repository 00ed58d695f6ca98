"""The columns that mark a row as failed, or as no request to the server at all."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow.compute as pc

from qba_gym.traffic.traces.cells import EMPTY, FALSE, as_text, flags, matches
from qba_gym.traffic.traces.tables import Chunk

_NO_ERROR = (
    rf"{EMPTY}|{FALSE}|^(0|2\d\d)([.,]0+)?( ?ok)?$"
    r"|^(ok|\{\}|\[\]|success(ful)?|succeeded|completed?)$"
)
_FAILED_STATUS = r"^([45]\d\d([.,]0+)?( .*)?|fail(ed|ure)?|error(ed)?)$"


def _were_cached(column: Any) -> np.ndarray:
    is_hit, is_miss = matches(column, "^hit$"), matches(column, f"{EMPTY}|^miss$")
    return is_hit | flags(pc.if_else(is_hit | is_miss, "0", as_text(column)))


# Rows that never loaded the server that is being studied, by the column that marks them.
NOT_REQUESTS: dict[str, tuple[Callable[[Any], np.ndarray], str]] = {
    "phase": (lambda column: matches(column, "^warm.?up$"), "of a warm-up"),
    "served_from_cache": (_were_cached, "that a gateway's cache answered"),
}


def pop_failures(chunk: Chunk) -> np.ndarray:
    has_failed = np.zeros(len(chunk.places), bool)
    if "error" in chunk.columns and (errors := chunk.columns.pop("error")).null_count < len(errors):
        has_failed |= ~matches(errors, _NO_ERROR)
    if "status" in chunk.columns:
        has_failed |= matches(chunk.columns.pop("status"), _FAILED_STATUS)
    return has_failed
