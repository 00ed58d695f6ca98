"""A recommendation, and how it is put into words."""

import math
import textwrap
from dataclasses import dataclass, field

from qba_gym.evaluation.capacity import LIMITS, Capacity
from qba_gym.evaluation.wording import figure
from qba_gym.recommendation.traffic import Load

_WIDTH = 80


@dataclass(frozen=True)
class Option:
    """One way to run the server. Its capacity's gain is over FCFS on the current settings."""

    policy: str
    token_budget: int
    flags: str
    """For `vllm serve`."""
    capacity: Capacity


@dataclass(frozen=True)
class Recommendation:
    """`best` is the option to use, which is `current` unless another is clearly better. Print it for advice.

    `options` has `current`, and then FCFS and another policy, each as it did best in the search.
    """

    best: Option
    current: Option
    options: tuple[Option, ...]
    needs_hints: bool
    """Whether the figures assume that clients send predictions."""
    _load: Load = field(repr=False)

    @property
    def flags(self) -> str:
        return self.best.flags

    def __str__(self) -> str:
        best, rival = self.best, self.options[-1]
        parts = [_paragraph(self._verdict(), _who_pays(best.capacity))]
        if best.capacity.rate is None:
            return parts[0]
        parts.append(_paragraph(_against_traffic(best.capacity.rate, self._load)))
        if best is not self.current:
            parts.append(f"vllm serve MODEL {best.flags}")
        if best.policy == "fcfs" and rival.policy != "fcfs":
            parts += [f"To try {rival.policy} all the same:", f"vllm serve MODEL {rival.flags}"]
        if rival.policy != "fcfs":
            parts.append(_paragraph(_WITH_HINTS if self.needs_hints else _WITHOUT_HINTS))
        return "\n\n".join(parts)

    def _verdict(self) -> str:
        best, found = self.best, self.best.capacity
        if found.rate is None:
            nearest = max((option.capacity for option in self.options), key=lambda each: each.attainment)
            return f"Keep FCFS, since nothing that was tried will do. {nearest}"
        carries = f"carries {figure(found.rate)} requests/s"
        if best is self.current:
            return f"Keep FCFS and the current settings, since no gain is clear. The server {carries}."
        gain = (
            "where the current settings carry none"
            if math.isnan(found.gain)
            else f"which is {figure(1 + found.gain)} times as much as the current settings{_spread(found)}"
        )
        if best.policy == "fcfs":
            return (
                f"Keep FCFS, since no other order is clearly better, but set the token budget to "
                f"{best.token_budget}. That {carries}, {gain}."
            )
        return f"Use {best.policy} and a token budget of {best.token_budget}. That {carries}, {gain}."


_WITH_HINTS = (
    "These figures assume that clients send predicted_tokens or predicted_long in vllm_xargs, as good as "
    "those of the scenario's predictor."
)
_WITHOUT_HINTS = (
    "No prediction of response lengths was assumed. If you have a predictor, give its errors, as in "
    "--predictor log_error=0.5."
)


def _spread(found: Capacity) -> str:
    low, high = figure(1 + found.gain_low), figure(1 + found.gain_high)
    return f" (95% interval {low} to {high})" if low else ""


def _against_traffic(rate: float, load: Load) -> str:
    if load.is_generated:
        return "These rates are for the paper's generated requests. Give a log of your own with --trace."
    words = f"Each rate is a mean over {load.window:,} requests in a row."
    if load.peak is None:
        return words
    verdict = "it is within this capacity" if rate >= load.peak else "one server is not enough for it"
    return f"{words} The trace's busiest such stretch has {figure(load.peak)} a second, so {verdict}."


def _who_pays(found: Capacity) -> str:
    if found.rate is None or found.binding is None:
        return ""
    words = f"The binding limit is {LIMITS[found.binding]}."
    if found.missed_prompt > 0:
        words += (
            f" At that rate {1 - found.attainment:.0%} of requests miss the SLO, and their prompts are "
            f"{found.missed_prompt:.1f} times as long as is typical."
        )
    gave_up = f", and {found.timed_out:.1%} of clients give up" if found.timed_out else ""
    return f"{words} The longest time to first token is {figure(found.max_ttft)} s{gave_up}."


def _paragraph(*sentences: str) -> str:
    return textwrap.fill(" ".join(filter(None, sentences)), _WIDTH, break_on_hyphens=False)
