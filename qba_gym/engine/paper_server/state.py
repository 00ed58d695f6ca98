"""The memory of the paper's server."""

from typing import NamedTuple

import numpy as np

from qba_gym._compile import Array, Record, inlined, record
from qba_gym.engine import server
from qba_gym.engine.state import NEVER, Sim
from qba_gym.scenario import Engine, limits_of

LIMITS = record(
    token_budget="i8", decode_block="i8", running_limit="i8", kv_capacity="i8", kv_safe="f8", preempts="?"
)

STATE = record(
    kv="i8",
    running="i4",
    interrupted="i4",  # started and not running: the continuation and the evicted
    prefilled="i4",  # of the continuation's prompt
    prefill_left="i4",
    next_finish="i8",  # the next batch in which a request ends
    next_shortfall="i8",  # the tokens by which that batch falls short of full blocks
    # The batch being formed, or the last one.
    decoding="i4",
    decode_charged="i4",
    prefill_tokens="i4",
    pairs="f8",
    kv_committed="i8",
    kv_growth="i8",
)

ACTIVE = record(
    last_batch="i8",  # knowing when it will finish spares a running request any work per batch
    evicted_at="f8",
    request="u4",
    shortfall="i4",  # of its last block, against a full one
    generated="i4",  # while interrupted
    ended="u4",  # scratch: the list of requests that end in a batch
)


class PaperServer(NamedTuple):
    limits: Record
    state: Record
    active: Array  # the running requests, then the continuation, then the evicted


def allocate(engine: Engine, rows: int, requests: int) -> PaperServer:
    limits, derived = np.zeros(rows, LIMITS), limits_of(engine)
    limits[:] = (
        *(engine.token_budget, engine.decode_block, derived.running),
        *(derived.kv, derived.kv_safe, engine.kv_overflow == "preempt"),
    )
    states = np.zeros(rows, STATE)
    states["next_finish"] = NEVER
    # New requests start only when none is interrupted, and one batch starts at most one for each token.
    most_started = min(requests, derived.running + engine.token_budget)
    return PaperServer(limits, states, np.zeros((rows, most_started + 1), ACTIVE))


@server.open_server.register(PaperServer)
def _open(sim: Sim) -> None:
    pass


@server.find_cached.register(PaperServer)
def _no_prefix_cache(sim: Sim, index: int) -> tuple[int, int]:
    return 0, 0


@server.change_response.register(PaperServer)
def _has_planned_its_ends(sim: Sim, position: int, tokens: int) -> None:
    pass


@server.quiet_until.register(PaperServer)
def _never_quiet(sim: Sim) -> float:
    return sim.replica.clock


@server.copy_server.register(PaperServer)
def _copy(sims: Sim, row: int, copies: Sim, to: int) -> None:
    state = sims.server.state[row]
    copies.server.state[to] = state
    for position in range(state.running + state.interrupted):
        copies.server.active[to, position] = sims.server.active[row, position]


@inlined
def prefill_budget(paper: PaperServer) -> int:
    return paper.limits.token_budget - paper.state.decode_charged - paper.state.prefill_tokens
