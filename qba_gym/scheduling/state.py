"""A queue's memory: plain arrays, so that it pickles and copies at any point."""

from typing import NamedTuple

import numpy as np

from qba_gym._checks import MAX_TIERS
from qba_gym._compile import Array, Record, by_reference, inlined, record, spliced
from qba_gym.scheduling import sample
from qba_gym.scheduling.rules import AGING_RULES, LONG, SETTING, SHORT, Setting, ranks

# The handle of no request. Its entry may be written to freely, and is younger than any, which saves branches.
NOBODY = 0

# A request waits, then processes its prompt, then decodes. A preemption sends it back to its prompt.
WAITING, PREFILLING, DECODING = range(3)

RECENT_ARRIVALS, SLOW_ARRIVALS = 32, 512
RANKED_AMONG, WEIGHTS, SPREADS = 1000, 4096, 256

# Aging goes by the waits of all the requests that have started, by those of the last few, or by the time
# since arrival of everything queued.
PAST_WAITS, RECENT_WAITS, CURRENT_WAITS = range(3)


class Aging(NamedTuple):
    kind: int
    window: int = 0  # how many waits are recent


class Terms(NamedTuple):
    """What a scheduler is told of its server and its predictions, whatever its rule. Times are in s."""

    max_wait: float = np.inf
    ttft_limit: float = np.inf
    time_per_prompt_token: float = 0.0  # in a full batch
    long_share: float = np.nan  # of recent requests; NaN if requests bring their classes with them
    is_long_by_size: bool = False  # or else by the predicted response
    learns_lengths: bool = False
    has_tiers: bool = False  # or else priorities are ignored
    tier_quota: float = np.inf
    most_uncached: float = np.nan  # tokens in a short request's prompt, if the classes go by cache
    protect_cache: float = 0.0


TERMS = record(**{name: np.dtype(kind) for name, kind in Terms.__annotations__.items()})
# AA or QBA, kept up beside the rule in force so that it can advise whoever picks.
ADVISER = record(setting=record(rule="i8", k="i8", gamma="f8"), quota="i8", debt="?", promotes_above="f8")
MAX_ADVISERS = 100

# A tier's requests that have not started, by predicted class, and its tournament, whose width is 0 unless the
# rule ranks.
_LISTS = {
    **{"waiting": ("i4", 2), "oldest": ("u4", 2), "youngest": ("u4", 2)},
    **{"arrival_sum": ("f8", 2), "prompt_sum": ("i8", 2), "lane_width": "i4", "lane_used": ("i4", 2)},
}
TIER = record(priority="i8", **_LISTS)

STATE = record(
    setting=SETTING,
    terms=TERMS,
    now="f8",  # when the open batch began, or the latest arrival
    arrived="i8",
    arrived_long="i8",
    recent_since="f8",  # the arrival RECENT_ARRIVALS before the latest
    slow_since="f8",
    **_LISTS,
    tier="i4",  # the place of the one in turn, whose lists these are
    waiting_elsewhere="i4",
    passed_over="i8",  # the starts in a row from better tiers, while a worse one waited
    decoding_long="i8",
    decoding_prompt_sum="i8",
    # QBA.
    quota="i8",
    debt="?",
    advisers="u1",
    # Aging.
    aging="u1",
    threshold_known="?",
    threshold="f8",
    promotes_above="f8",  # the wait above which a long request goes first in the open batch
    sample=sample.TREE,
    next_wait="i4",  # its place in `recent_waits`
    # Handles: the first of a chain of released ones, and the highest that has been in use.
    free="u4",
    issued="u4",
    # Moving means over recent arrivals, in an observed queue.
    log_prompt="f8",
    class_log_prompt=("f8", 2),
    log_prediction="f8",
    long_lately="f8",
    # How long ago the last block was freed that one more token would take, and the oldest long request.
    ages_overwritten=("f8", 2),
    predictions="i8",
    ranked="i8",  # the arrivals that `recent_sizes` has seen
)

ENTRY = record(
    arrival="f8",
    id="i8",
    prompt="i4",
    older="u4",  # neighbours among the waiting requests of its class
    younger="u4",
    predicted_class="u1",
    stage="u1",
    has_output="?",
    tier="u1",  # its place, while it waits
    leaf="u4",
    cached_tokens="i4",  # as the server last reported: on arrival, or for a candidate
    rank_key="f8",
    predicted_tokens="f8",
    ttft_limit="f8",  # its tier's, or else that of the terms
    cues="u8",  # for the predictor
)

MATCH = record(expiry="f8", winner="u4")
WEIGHT = record(key="u4", mean="f4", variance="f4", uses="i4")
SPREAD = record(count="f4", deviation="f4")  # of the predictions for prompts of about one length
# What only some queues need. It is one record, since each array makes every call from Python slower.
EXTRAS = record(
    recent_sizes=("f4", RANKED_AMONG),
    weights=(WEIGHT, WEIGHTS),
    spreads=(SPREAD, SPREADS),
    shortest_response="i8",  # of the whole ones, or 0 before any
    tiers=(TIER, MAX_TIERS),
)


class Queue(NamedTuple):
    """One queue. Python holds the same fields with one more axis, for many queues: see `queue_in`."""

    state: Record
    entries: Array  # by handle
    matches: Array  # by tier and node
    nodes: Array
    recent_arrivals: Array  # a ring; empty unless the queue is observed
    recent_waits: Array  # a ring; empty unless the aging is by RECENT_WAITS
    advisers: Array
    extras: Array  # one, if its terms call for any


def allocate(
    rows: int,
    setting: Setting,
    aging: Aging,
    capacity: int,
    terms: Terms,
    *,
    observed: bool,
    zeroed: bool = False,
) -> Queue:
    """Queues for `capacity` requests at a time, which under PAST_WAITS is also the limit on all starts."""
    states = np.zeros(rows, STATE)
    states["setting"], states["terms"], states["aging"] = setting, terms, aging.kind
    is_ranked, nodes = (
        ranks(setting.rule),
        sample.nodes_needed(aging.window or capacity, aging.kind != PAST_WAITS),
    )
    if aging.kind == PAST_WAITS and not observed and setting.rule not in AGING_RULES:
        nodes = 0  # nothing would read them
    unset = np.zeros if observed or zeroed else np.empty
    # Few entries and nodes are in use. With the queues as the last axis, the rest are never paged in.
    return Queue(
        states,
        unset((capacity + 1, rows), ENTRY),
        np.zeros(
            (rows, MAX_TIERS if terms.has_tiers else 1, 4 << (capacity - 1).bit_length() if is_ranked else 0),
            MATCH,
        ),
        unset((nodes, rows), sample.NODE),
        np.zeros((rows, SLOW_ARRIVALS if observed else 0)),
        np.zeros((rows, aging.window)),
        np.zeros((MAX_ADVISERS if observed and is_ranked else 0, rows), ADVISER),
        np.zeros((rows, int(terms.has_tiers or terms.learns_lengths or terms.long_share >= 0)), EXTRAS),
    )


@spliced
def queue_in(queues: Queue, row: int) -> Queue:
    return by_reference(queue_row(queues, row))


@spliced
def queue_row(queues: Queue, row: int) -> Queue:
    states, entries, matches, nodes, arrivals, waits, advisers, extras = queues
    own = states[row], entries[:, row], matches[row], nodes[:, row], arrivals[row], waits[row]
    return Queue(*own, advisers[:, row], extras[row])


@inlined
def count_waiting(state: Record) -> int:
    return state.waiting[SHORT] + state.waiting[LONG]
