"""Keeping the requests that a policy learned from apart from those that it is judged on."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qba_gym._checks import InputError
from qba_gym.scenario import Scenario, resolve
from qba_gym.traffic.source import Source
from qba_gym.traffic.windows import Windows

PARTS = (0.3, 0.2, 0.5)  # for training, validation and testing, as in the benchmark
_FEWEST_ROWS = 10
_PER_SECOND = 1e6
_SEARCHED_SHARE = 0.4  # of a trace that has no `parts`, by `recommend`
_WINDOWS, _SHORTEST_WINDOW, _LONGEST_WINDOW = 8, 100, 2000  # in the rest of it

Policy = TypeVar("Policy")


class Seen(NamedTuple):
    """Rows of a trace, which is known by its lengths and not by its name.

    Of one model's share of a log, they are microseconds on the log's clock, which every choice has in common.
    """

    trace: str
    first: int
    end: int


def for_training(source: Source) -> Source:
    """With a trace cut into parts, unless it has its own."""
    if not source.windows or source.scenario.workload.parts:
        return source
    return _recut(source, int(len(_rows_to_cut(source)) * min(PARTS)) - 1, parts=PARTS)


def for_tuning(source: Source) -> Source:
    """A rule needs no training part, so it is tuned on all that comes before the test part."""
    if not source.windows or source.scenario.workload.parts:
        return source
    rows = _rows_to_cut(source)
    return _narrowed(source, rows[: round(len(rows) * (1 - PARTS[-1]))])


def for_recommending(source: Source) -> tuple[Scenario, Scenario]:
    """One to search on with the validation seeds, and one to report on, in windows of the same length."""
    scenario, workload = source.scenario, source.scenario.workload
    if not source.windows:
        return scenario, scenario
    (start, end), shares = workload.split, workload.parts or (1, _SEARCHED_SHARE, 1 - _SEARCHED_SHARE)
    rows = int(len(source.windows.trace.columns["arrival"]) * (end - start))
    fitting = min(int(rows * shares[2]) // _WINDOWS, int(rows * min(shares)) - 1)
    length = workload.requests or min(max(fitting, _SHORTEST_WINDOW), _LONGEST_WINDOW)
    if (needed := int(length / min(*shares, shares[2] / 2)) + 1) > rows:
        remedy = "lower workload.requests" if workload.requests else "give a longer log"
        raise InputError(
            f"searching on one part of the traffic and reporting on another takes {needed:,} requests, and "
            f"the trace has {rows:,}; {remedy}"
        )
    scenario = resolve(scenario, workload={"requests": length})
    return searched_and_rest(scenario)


def searched_and_rest(scenario: Scenario) -> tuple[Scenario, Scenario]:
    """A trace's two stretches. One with `parts` is both, since there the seeds choose the part."""
    if scenario.workload.parts:
        return scenario, scenario
    searched = for_searching(scenario)
    rest = searched.workload.split[1], scenario.workload.split[1]
    return searched, resolve(scenario, workload={"split": rest})


def for_searching(scenario: Scenario) -> Scenario:
    """The start of its split, on which `recommend` makes its choices."""
    start, end = scenario.workload.split
    return resolve(scenario, workload={"split": (start, start + _SEARCHED_SHARE * (end - start))})


def outside_split(source: Source) -> Source | None:
    """The longer stretch beside a trace's split, if that has room for an episode."""
    if not (windows := source.windows) or source.scenario.workload.parts:
        return None
    beside = range(windows.rows.start), range(windows.rows.stop, len(windows.trace.columns["arrival"]))
    rows = max(beside, key=len)
    return _narrowed(source, rows) if len(rows) >= (source.scenario.workload.requests or 1) else None


def seen_in(source: Source) -> list[Seen]:
    """What a learner may have used of a source that `for_training` or `for_tuning` gave."""
    if not (windows := source.windows):
        return []
    end = windows.test_rows.start if source.scenario.workload.parts else windows.rows.stop
    seen = [Seen(windows.identity, windows.rows.start, end)]
    if windows.trace.origin:
        shares, start = windows.trace.origin
        first, last = (start + windows.trace.columns["arrival"][[windows.rows.start, end - 1]]) * _PER_SECOND
        seen += [Seen(share, int(first) - 1, int(last) + 2) for share in shares]  # with room for rounding
    return seen


def _rows_seen(seen: Sequence[Seen], windows: Windows) -> list[range]:
    own = [range(each.first, each.end) for each in seen if each.trace == windows.identity]
    if own or not windows.trace.origin:
        return own
    shares, start = windows.trace.origin
    times = {(each.first, each.end) for each in seen if each.trace in shares}
    arrival = windows.trace.columns["arrival"]
    found = (range(*np.searchsorted(arrival, np.divide(ends, _PER_SECOND) - start)) for ends in times)
    return list(filter(None, found))


def remembering(policy: Policy, seen: Iterable[Seen]) -> Policy:
    marked = copy.copy(policy)
    object.__setattr__(marked, "_seen", tuple(seen))  # a rule is frozen
    return marked


def unseen_by(policies: Iterable[Any], source: Source) -> Source:
    """The source, narrowed if need be to the longest stretch that none of these learned from."""
    seen = [own for policy in policies if (own := getattr(policy, "_seen", ()))]
    if not (seen and (windows := source.windows)):
        return source
    used = [rows for own in seen for rows in _rows_seen(own, windows)]
    if all(rows.stop <= windows.test_rows.start or rows.start >= windows.test_rows.stop for rows in used):
        return source
    free = [windows.rows]
    for rows in used:
        ends = (
            ((own.start, min(own.stop, rows.start)), (max(own.start, rows.stop), own.stop)) for own in free
        )
        free = [range(*each) for pair in ends for each in pair]
    if not (rest := max(free, key=len)):
        raise InputError(
            f"a policy was tuned or trained on all of these requests of {windows.trace.name}, so none is "
            "left to judge it on; widen workload.split"
        )
    return _narrowed(source, rest)


def _rows_to_cut(source: Source) -> range:
    assert source.windows
    if len(rows := source.windows.rows) < _FEWEST_ROWS:
        raise InputError(
            f"{source.windows.trace.name} has {len(rows)} requests, too few to learn on some and test on "
            "others; give a longer trace"
        )
    return rows


def _narrowed(source: Source, rows: range) -> Source:
    assert source.windows
    total = len(source.windows.trace.columns["arrival"])
    return _recut(source, len(rows), split=(rows.start / total, rows.stop / total), parts=None)


def _recut(source: Source, longest: int, **workload: Any) -> Source:
    """Episodes that would no longer fit are shortened, and their warm-up with them."""
    if source.episode_length > longest:
        warmup = source.scenario.workload.warmup * longest // source.episode_length
        workload |= {"warmup": warmup, "requests": source.scenario.workload.requests and longest}
    with warnings.catch_warnings(action="ignore"):  # the whole trace has given them
        return Source(resolve(source.scenario, workload=workload))
