"""Classes by cache: a waiting request is long if much of its prompt is not in the prefix cache.

That changes while it waits, so before each choice the server looks up those that `list_oldest` names, and
tells `note_cached`, until no class changes. It then lets `spare_recent` correct the rule's choice.
"""

from qba_gym._compile import Array, Record, inlined, rarely_called, record
from qba_gym.scheduling import tournament, waiting
from qba_gym.scheduling.paper_rules import is_promoted
from qba_gym.scheduling.queue import is_overdue
from qba_gym.scheduling.rules import AA, FCFS, HRRN, LEAST_WORK, LONG, PSF, QBA, SHORT, is_ranked
from qba_gym.scheduling.state import NOBODY, Queue

LOOKED_UP = 16  # the oldest of each class, so that a choice takes the same time in a queue of any length
LOOK_UP = record(handle="u4", cached_tokens="i4")
_WITH_CLASSES = sum(1 << rule for rule in (PSF, AA, QBA, HRRN, LEAST_WORK))


def most_uncached(kv_tokens: int) -> int:
    """In a short request's prompt, on a server with so many usable KV tokens."""
    return min(16_384, kv_tokens // 16)


@inlined
def goes_by_cache(state: Record) -> bool:
    return state.terms.most_uncached >= 0


@inlined
def is_long(state: Record, prompt: int, cached: int) -> bool:
    return prompt - cached > state.terms.most_uncached


@inlined
def looks_up(state: Record) -> bool:
    return goes_by_cache(state) and state.setting.rule != FCFS


@inlined
def has_choice(state: Record) -> bool:
    """Whether QBA's setting bears on the next start, as it does if both classes wait.

    Under classes by cache one promotion can do much harm, so it also does if that start would incur a debt.
    """
    fills_quota = goes_by_cache(state) and not state.debt and state.quota + 1 >= state.setting.k
    return state.waiting[SHORT] > 0 and (state.waiting[LONG] > 0 or fills_quota)


@rarely_called
def list_oldest(queue: Queue, look_ups: Array) -> int:
    """Fills in handles, and returns how many."""
    count = 0
    for kind in (SHORT, LONG):
        handle = queue.state.oldest[kind]
        for _ in range(min(queue.state.waiting[kind], LOOKED_UP)):
            look_ups[count].handle, handle = handle, queue.entries[handle].younger
            count += 1
    return count


@rarely_called
def note_cached(queue: Queue, look_ups: Array) -> bool:
    """Returns whether any class changed. Under a rule that ranks, no request may be set aside."""
    state, has_moved, has_changed = queue.state, False, False
    for found in look_ups:
        entry = queue.entries[found.handle]
        has_changed |= entry.cached_tokens != found.cached_tokens
        entry.cached_tokens = found.cached_tokens
        if is_long(state, entry.prompt, entry.cached_tokens) != entry.predicted_class:
            waiting.unlink(queue, found.handle)
            entry.predicted_class, has_moved = LONG - entry.predicted_class, True
            waiting.relink(queue, found.handle)
    if state.lane_width and (has_moved or (has_changed and state.setting.cache_weight > 0)):
        tournament.redraw(queue)
    return has_moved


@inlined
def protected_seconds(state: Record) -> float:
    """For how long a freed block counts as recent under this rule. It is 0 if the rule has no classes."""
    if not (goes_by_cache(state) and _WITH_CLASSES >> state.setting.rule & 1):
        return 0.0
    return state.setting.pin_seconds if state.setting.pin_seconds > 0 else state.terms.protect_cache


@inlined
def must_spare(state: Record, entry: Record) -> bool:
    """Whether, while anything runs, this request may start only if it overwrites no recent block."""
    is_forced = is_overdue(state, entry) or is_promoted(state, entry, state.now)
    return entry.predicted_class == LONG and protected_seconds(state) > 0 and not is_forced


@rarely_called
def spare_recent(queue: Queue, leader: int, spare_tokens: int) -> int:
    """The request to start in place of the rule's `leader` while anything runs, or NOBODY.

    `spare_tokens` counts the free blocks, less the recent ones that still cache something.
    """
    state, entries = queue.state, queue.entries
    if not must_spare(state, entries[leader]):
        return leader
    ranks, handle = is_ranked(state.setting.rule), state.oldest[LONG]
    best = tournament.best_in_class(queue, SHORT) if ranks else NOBODY
    for _ in range(min(state.waiting[LONG], 1 if state.setting.pin_seconds > 0 else LOOKED_UP)):
        entry = entries[handle]
        if entry.prompt - entry.cached_tokens <= spare_tokens:
            if handle == leader or not ranks:
                return handle
            if best == NOBODY or tournament.is_ahead(state, entry, entries[best]):
                best = handle
        handle = entry.younger
    return best
