"""The trace "generated-sessions": sessions of coding agents from a small model, which needs no download.

The model was fitted to the odd-numbered sessions of callanjfox/kv-cache-tester (Callan Fox, WEKA;
Apache-2.0) by `python benchmarks/tasks.py fit-sessions`. A benchmark task runs on it, so it never changes.
"""

from typing import NamedTuple

import numpy as np

from qba_gym.engine.requests import side_stream
from qba_gym.traffic.traces.collecting import Trace
from qba_gym.traffic.traces.sessions import COLUMNS

GENERATED_SESSIONS = "generated-sessions"
LONGEST_TURN = 131_072  # a session ends before a turn whose prompt and response would pass it
FRESH_BELOW = 32_768  # a longer first prompt resumes an earlier conversation
_SESSIONS = 5000


class Model(NamedTuple):
    """A pair is the median and the sigma of a log-normal distribution, and a lone fraction is a chance."""

    turns: tuple[float, float] = (61, 0.786)  # if the context had no limit
    fresh_prompt: tuple[float, float] = (18_300, 0.233)
    resumed: float = 0.321  # the first prompt is instead uniform from FRESH_BELOW to LONGEST_TURN
    response: tuple[float, float] = (204, 1.21)
    added: tuple[float, float] = (948, 1.68)  # tokens from tools or the user, after the last response
    added_decay: float = 0.429  # turn n adds n ** -added_decay times that, since an agent reads most at first
    shortest_think: float = 2.65  # in seconds. Think times follow Pareto's law from there
    think_exponent: float = 0.567
    longest_think: float = 11_300
    edited: float = 0.051  # a prompt shares the last prompt, but not its response
    rewritten: float = 0.00987  # it shares only the first `kept` tokens
    kept: float = 12_900
    compacted: float = 0.115  # a rewritten prompt also shrinks to the size of a fresh one


def generated_sessions() -> Trace:
    """Turns are drawn independently. There are no start times, as in the real sessions."""
    model, random = Model(), side_stream(0, GENERATED_SESSIONS)

    def counts(median: float | np.ndarray, sigma: float, size: int) -> np.ndarray:
        return np.maximum(np.rint(random.lognormal(np.log(median), sigma, size)), 1).astype(np.int64)

    sizes = counts(*model.turns, _SESSIONS)
    session = np.repeat(np.arange(_SESSIONS), sizes)
    rows = np.arange(size := len(session))
    opener = (np.cumsum(sizes) - sizes)[session]
    turn, follows = rows - opener, rows > opener

    def happens(chance: float) -> np.ndarray:
        return random.random_sample(size) < chance

    response, fresh = counts(*model.response, size), counts(*model.fresh_prompt, size)
    resumed = np.rint(random.uniform(FRESH_BELOW, LONGEST_TURN, size)).astype(np.int64)
    first_prompt = np.where(happens(model.resumed) & ~follows, resumed, fresh)
    is_edited, is_rewritten = happens(model.edited), happens(model.rewritten)
    starts_over = ~follows | (is_rewritten & happens(model.compacted))
    start = np.maximum.accumulate(rows * starts_over)
    added = counts(model.added[0] * np.maximum(turn, 1) ** -model.added_decay, model.added[1], size)
    grown = np.cumsum(np.roll(response, 1) + added)
    prompt = first_prompt[start] + grown - grown[start]

    shared = np.minimum(np.roll(prompt + response * ~np.roll(is_edited, -1), 1), prompt)
    shared = np.where(is_rewritten, np.minimum(shared, model.kept), shared)
    think = np.minimum(
        model.shortest_think * (1 + random.pareto(model.think_exponent, size)), model.longest_think
    )

    fits = np.maximum.accumulate(np.where(prompt + response > LONGEST_TURN, rows, -1)) < opener
    values = {
        "prompt_tokens": prompt,
        "response_tokens": response,
        "session": np.cumsum(fits & ~follows) - 1,
        "turn": turn,
        "after": follows,
        "think": think.round(3) * follows,  # so that the last bits of a platform's exp do not show
        "joins": np.zeros(size),
        "shares_with": follows,
        "shared_tokens": shared * follows,
    }
    columns = {name: column[fits].astype(COLUMNS[name]) for name, column in values.items()}
    names = [str(number) for number in range(columns["session"][-1] + 1)]
    return Trace(GENERATED_SESSIONS, "generated sessions", None, columns, [], sessions=names)
