"""What a log says of how its requests were sent: in sessions, or by a closed loop."""

import re

import numpy as np
import pandas as pd

from qba_gym.traffic.traces.formats import plain
from qba_gym.traffic.traces.tables import Table

_NO_WAIT = 0.01  # seconds that a client may take to send a request that nothing holds back
_UNPACED = ("synchronous", "concurrent", "throughput")  # GuideLLM's strategies without a schedule


def pacing(table: Table, columns: dict[str, np.ndarray], notes: list[str]) -> tuple[int | None, bool]:
    """The clients of a closed loop, and whether every request was due at the start."""
    format, settings = table.layout.format, table.settings
    limit, rate = settings.get(plain(format.clients)), settings.get(plain(format.rate))
    whole = re.fullmatch(r"(\d{1,9})(\.0*)?", str(limit))
    clients = int(whole[1]) if whole else 0
    at_once = rate in ("inf", np.inf)
    waited = "client_wait" in columns and columns["client_wait"].max() > _NO_WAIT
    is_limited = 0 < clients < len(columns["prompt_tokens"])
    if not (is_limited and (waited or at_once or rate in _UNPACED)):
        return None, at_once
    if "arrival" in columns and "ttft" in table.layout.positions:
        effect = (
            "its arrivals are when requests were due, before their queue_times"
            if waited
            else "the server's own speed set its arrivals"
        )
        notes.append(f"it is a closed loop, with at most {clients} in flight: {effect}")
    return clients, at_once


def join_turns(columns: dict[str, np.ndarray], notes: list[str]) -> np.ndarray:
    """Adds a session's earlier turns to each prompt, as AIPerf does. Returns each row's first turn."""
    sessions, rows = columns.pop("session"), np.arange(len(columns["prompt_tokens"]))
    groups = np.where(sessions == "", -1 - rows, pd.factorize(sessions)[0])
    tokens = columns["prompt_tokens"] + columns["response_tokens"]
    earlier = pd.Series(tokens).groupby(groups).cumsum().to_numpy() - tokens
    if earlier.any():
        columns["prompt_tokens"] += earlier
        notes.append(
            f"the prompts of {np.count_nonzero(earlier):,} later turns now include their session's "
            "earlier ones, as AIPerf sends them; if they already did, remove session_id"
        )
    return pd.Series(rows).groupby(groups).transform("first").to_numpy()
