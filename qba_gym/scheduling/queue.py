"""The online queue: everything that a server tells its scheduler, and asks of it.

    arrive → (begin_batch → peek →) start → prompt_done → (preempt → prompt_done →) finish

A request is known by the handle that `arrive` returns, until `finish` releases it for a later one, or `abort`
does at any stage. Before it arrives, `predictor.py` can give it a length and a class.
"""

import numpy as np

from qba_gym._compile import Record, inlined
from qba_gym.scheduling import aging, paper_rules, predictor, sample, tiers, tournament, waiting
from qba_gym.scheduling.rules import AA, FCFS, LONG, PSF, QBA, is_ranked
from qba_gym.scheduling.state import (
    DECODING,
    NOBODY,
    PREFILLING,
    RECENT_ARRIVALS,
    SLOW_ARRIVALS,
    WAITING,
    Queue,
)

_LAST_ID = 2**63 - 1


@inlined
def open_queue(queue: Queue) -> None:
    """Make an empty queue of a state that holds only its setting, and extras that are all 0."""
    state = queue.state
    state.promotes_above, queue.entries[NOBODY].id = np.inf, _LAST_ID
    if len(queue.nodes):
        sample.clear(state.sample, queue.nodes)
    change_rule(queue, state.setting)


@inlined
def change_rule(queue: Queue, setting: Record) -> None:
    """To any rule, which ranks the waiting requests anew if it is one that ranks."""
    state = queue.state
    switch_paper_rule(state, setting)
    state.setting, state.lane_width = setting, 0
    for place in range(len(queue.matches) * state.terms.has_tiers):
        queue.extras[0].tiers[place].lane_width = 0  # it is drawn when its turn comes
    if is_ranked(setting.rule):
        tournament.redraw(queue)


@inlined
def switch_paper_rule(state: Record, setting: Record) -> None:
    """From one of the paper's rules to another, between batches."""
    state.threshold_known &= setting.gamma == state.setting.gamma
    state.setting.rule, state.setting.k, state.setting.gamma = setting.rule, setting.k, setting.gamma


@inlined
def arrive(
    queue: Queue,
    id: int,
    arrival: float,
    prompt: int,
    is_long: bool,
    predicted_tokens: float,
    cached: int,
    cues: np.uint64,
    priority: int,
    ttft_limit: float,
) -> int:
    """Returns the request's handle. Ids rise, arrivals never fall, and the queue must have room."""
    state = queue.state
    handle = state.free
    if handle == NOBODY:
        state.issued += 1
        handle = state.issued
    else:
        state.free = queue.entries[handle].younger
    entry = queue.entries[handle]
    entry.id, entry.arrival, entry.prompt, entry.predicted_tokens = id, arrival, prompt, predicted_tokens
    entry.predicted_class, entry.cached_tokens, entry.cues = is_long, cached, cues
    entry.stage, entry.has_output, entry.ttft_limit = WAITING, False, ttft_limit

    state.now = max(state.now, arrival)
    _count_arrival(queue, entry)
    aging.note_queued(queue, arrival, True)
    if queue.state.terms.has_tiers:
        entry.tier = tiers.place_for(queue, priority)
        tiers.focus(queue, entry.tier)
    waiting.link(queue, handle)
    if state.lane_width:
        tournament.enter(queue, handle)
    if queue.state.terms.has_tiers:
        tiers.give_turn(queue)
    return handle


@inlined
def begin_batch(queue: Queue, now: float, may_admit: bool) -> None:
    """Call this for every batch, after its preemptions. One call can stand for several that admit nothing."""
    state = queue.state
    state.now = max(state.now, now)
    paper_rules.incur_debt(state)
    state.promotes_above = np.inf
    if may_admit and (state.waiting[LONG] or state.waiting_elsewhere) and paper_rules.promotes(state):
        state.promotes_above = aging.aging_threshold(queue, state.now)
    if state.advisers:
        paper_rules.begin_batch(queue)


@inlined
def peek(queue: Queue) -> int:
    """The request that the rule would start next, of one or more that wait. This commits nothing."""
    rule = queue.state.setting.rule
    if queue.state.terms.max_wait < np.inf:
        oldest = waiting.oldest_waiting(queue)
        if is_overdue(queue.state, queue.entries[oldest]):
            return oldest
    if rule == FCFS:
        return paper_rules.fcfs(queue)
    if rule == PSF:
        return paper_rules.psf(queue)
    if rule == AA or rule == QBA:  # noqa: SIM109 (a tuple compiles to a loop)
        return paper_rules.aged_first(queue)
    return tournament.best_ranked(queue)


@inlined
def is_overdue(state: Record, entry: Record) -> bool:
    """The guard against starvation: such requests go first under any rule, oldest first."""
    return state.now - entry.arrival >= state.terms.max_wait


@inlined
def start(queue: Queue, handle: int) -> bool:
    """The open batch takes a waiting request's first chunk. Returns whether that is a promotion."""
    state, entry = queue.state, queue.entries[handle]
    if queue.state.terms.has_tiers:
        tiers.note_start(queue, entry.tier)
    set_aside(queue, handle)
    entry.stage = PREFILLING
    aging.note_start(queue, state.now - entry.arrival)
    if state.advisers:
        paper_rules.note_start(queue, entry)
    is_promotion = paper_rules.is_promoted(state, entry, state.now)
    if is_promotion:
        paper_rules.pay_debt(state)
    return is_promotion


@inlined
def prompt_done(queue: Queue, handle: int) -> None:
    """The open batch takes a started request's last chunk."""
    entry = queue.entries[handle]
    paper_rules.count_towards_quota(queue.state, entry)
    if queue.state.advisers:
        paper_rules.note_prompt_done(queue, entry)
    entry.stage, entry.has_output = DECODING, True
    _count_decoding(queue.state, entry, 1)
    aging.note_queued(queue, entry.arrival, False)


@inlined
def preempt(queue: Queue, handle: int) -> None:
    """A started request has lost its KV. It is for the server to resume, before any waiting one."""
    entry = queue.entries[handle]
    if entry.stage == DECODING:
        entry.stage = PREFILLING
        _count_decoding(queue.state, entry, -1)
        aging.note_queued(queue, entry.arrival, True)


@inlined
def finish(queue: Queue, handle: int, response_tokens: int, is_capped: bool) -> None:
    """A started request has had its response, whose length only now becomes known."""
    _release(queue, handle, response_tokens, not is_capped)


@inlined
def abort(queue: Queue, handle: int, response_tokens: int) -> None:
    """A request has been given up, at any stage, with so much of its response."""
    if queue.entries[handle].stage == WAITING:
        set_aside(queue, handle)
    _release(queue, handle, response_tokens, False)


@inlined
def set_aside(queue: Queue, handle: int) -> None:
    """Take a request out of those that wait. If it is to come back, that must be before any arrival."""
    if queue.state.terms.has_tiers:
        tiers.focus(queue, queue.entries[handle].tier)
    waiting.unlink(queue, handle)
    if queue.state.lane_width:
        tournament.withdraw(queue, handle)
    if queue.state.terms.has_tiers:
        tiers.give_turn(queue)


@inlined
def bring_back(queue: Queue, handle: int) -> None:
    if queue.state.terms.has_tiers:
        tiers.focus(queue, queue.entries[handle].tier)
    waiting.relink(queue, handle)
    if queue.state.lane_width:
        tournament.reenter(queue, handle)
    if queue.state.terms.has_tiers:
        tiers.give_turn(queue)


@inlined
def _release(queue: Queue, handle: int, tokens: int, is_whole: bool) -> None:
    state, entry = queue.state, queue.entries[handle]
    if state.terms.learns_lengths and tokens > 0:
        predictor.learn(queue, entry.prompt, entry.cues, tokens, is_whole)
    if entry.stage == DECODING:
        _count_decoding(state, entry, -1)
    else:
        aging.note_queued(queue, entry.arrival, False)
    entry.younger, state.free = state.free, handle


@inlined
def _count_arrival(queue: Queue, entry: Record) -> None:
    if len(queue.recent_arrivals):
        _note_arrival(queue, entry)
    queue.state.arrived += 1
    queue.state.arrived_long += entry.predicted_class


@inlined
def _count_decoding(state: Record, entry: Record, change: int) -> None:
    state.decoding_long += change * entry.predicted_class
    state.decoding_prompt_sum += change * entry.prompt


_MEMORY = 128  # arrivals


@inlined
def _note_arrival(queue: Queue, entry: Record) -> None:
    """Call this before the arrival is counted."""
    state, ring, kind = queue.state, queue.recent_arrivals, entry.predicted_class
    if state.arrived == 0:
        ring[0] = entry.arrival
    state.recent_since = ring[max(state.arrived - RECENT_ARRIVALS, 0) % SLOW_ARRIVALS]
    state.slow_since = ring[max(state.arrived - SLOW_ARRIVALS, 0) % SLOW_ARRIVALS]
    ring[state.arrived % SLOW_ARRIVALS] = entry.arrival

    log_prompt = np.log(entry.prompt)
    in_class = state.arrived_long if kind == LONG else state.arrived - state.arrived_long
    state.log_prompt = _moved(state.log_prompt, log_prompt, state.arrived)
    state.class_log_prompt[kind] = _moved(state.class_log_prompt[kind], log_prompt, in_class)
    state.long_lately = _moved(state.long_lately, kind, state.arrived)
    if not np.isnan(entry.predicted_tokens):
        state.log_prediction = _moved(
            state.log_prediction, np.log1p(entry.predicted_tokens), state.predictions
        )
        state.predictions += 1


@inlined
def _moved(mean: float, value: float, earlier: int) -> float:
    """The plain mean of the first values, which then forgets the old ones."""
    return mean + (value - mean) / min(earlier + 1, _MEMORY)
