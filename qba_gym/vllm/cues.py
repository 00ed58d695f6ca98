"""What a prompt's token ids say of its application and its last turns, in time that ignores its length."""

from collections import OrderedDict
from collections.abc import Sequence

# How many tokens are read: for the start, for the first turn if it ends or else, and for the last turns.
_START, _LONGEST_OPENING, _OPENING, _TAIL = 12, 2048, 48, 4096
_AFTER_LAST_TURN = 32  # a chat's template only opens the answer there
_REMEMBERED = 16_384  # hashes


class Familiar:
    """A beginning that no earlier prompt had says nothing of an application, and so is no cue."""

    def __init__(self) -> None:
        self._seen = OrderedDict[int, None]()

    def cue(self, beginning: int) -> int:
        if beginning in self._seen:
            self._seen.move_to_end(beginning)
            return beginning
        self._seen[beginning] = None
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return 0


def turns_of(ids: Sequence[int], turn_ends: Sequence[int]) -> tuple[int, int, int, int]:
    """The arguments of the predictor's `cues_of`."""
    head, backwards = tuple(ids[:_LONGEST_OPENING]), tuple(ids[: -_TAIL - 1 : -1])
    end = next((token for token in backwards[:_AFTER_LAST_TURN] if token in turn_ends), None)
    if end is None or backwards[:2] == (end, end):  # which is padding, and no turn
        return hash(head[:_OPENING]), hash(head[:_START]), 0, 0
    last = backwards.index(end)
    question = _find(backwards, end, last + 1)
    answer = _find(backwards, end, question + 1)
    first = _find(head, end, 0)
    opening = head[: first if first < len(head) else _OPENING]
    # A turn that reaches back to the prompt's start is the system prompt, and no answer.
    return hash(opening), hash(head[:_START]), question - last, (answer - question) * (answer < len(ids))


def _find(ids: tuple[int, ...], token: int, start: int) -> int:
    try:
        return ids.index(token, start)
    except ValueError:
        return len(ids)
