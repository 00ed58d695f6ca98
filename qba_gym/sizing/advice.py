"""A recommendation, and how it is put into words."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

from qba_gym._display import figure
from qba_gym.sizing.capacity import LIMITS, Capacity, Gain
from qba_gym.sizing.fleets import Sizing
from qba_gym.sizing.setups import Setup, chunk_of

_WIDTH = 80
_LEARNED = (
    "Clients need send no predictions. Where an order uses response lengths, these figures assume those that "
    "the plug-in learns from finished requests."
)
_WITH_HINTS = (
    "These figures assume that clients send predicted_tokens or predicted_long in vllm_xargs, as good as "
    "those of the trace or the scenario's predictor."
)
_WITHOUT_HINTS = (
    "No prediction of response lengths was assumed. Add --predictor learned=true to let the server learn "
    "them, or give your own predictor's errors, as in --predictor log_error=0.5."
)


class Load(NamedTuple):
    """What the rates of a recommendation are to be compared with."""

    is_generated: bool
    window: int  # the requests over which a rate is the mean
    peak: float | None  # the rate of the busiest window anywhere in the trace, if it has times
    lengths: tuple[int, int]  # the mean prompt and response


@dataclass(frozen=True)
class Option:
    """One way to run the server. Its capacity's gain is over FCFS on the current settings."""

    policy: str
    token_budget: int
    flags: str
    """For `vllm serve`."""
    capacity: Capacity
    long_prefill_tokens: int = 0
    over_fcfs: Gain = field(default_factory=Gain)
    """Its gain over FCFS at the best limits."""


@dataclass(frozen=True)
class Recommendation:
    """`best` is the option to use, which is `current` unless another is clearly better. Print it for advice.

    `options` has `current`, and then FCFS and another policy, each as it did best in the search. If that was
    at limits that the calibration did not measure, the best policy at measured ones comes before it.
    """

    best: Option
    current: Option
    options: tuple[Option, ...]
    needs_hints: bool
    """Whether the figures assume that clients send predictions."""
    _load: Load = field(repr=False)
    to_measure: Option | None = None
    """The most promising option, if the server has not been measured at its limits."""
    _learns: bool = field(default=False, repr=False)
    _sizing: Sizing | None = field(default=None, repr=False)

    @property
    def replicas(self) -> int | None:
        """How many the trace needs at its own pace, run as `commands` say. None without a trace's times."""
        return self._sizing.replicas if self._sizing else None

    @property
    def current_replicas(self) -> int | None:
        """How many it needs as things are."""
        return self._sizing.current if self._sizing else None

    @property
    def router(self) -> str | None:
        return self._sizing.router if self._sizing and (self.replicas or 0) > 1 else None

    @property
    def commands(self) -> tuple[str, ...]:
        """The one that starts each of the replicas, and then any that starts their router."""
        return self._sizing.commands if self._sizing else ()

    @property
    def benchmark(self) -> str | None:
        """The command whose log would settle what `to_measure` carries."""
        if self.to_measure is None:
            return None
        prompt, response = self._load.lengths
        return (
            "vllm bench serve --model MODEL --dataset-name random --random-range-ratio 0.5 --ignore-eos "
            f"--max-concurrency 16 --num-prompts 200 --random-input-len {max(prompt, 2)} --random-output-len "
            f"{max(response, 4)} --save-result --save-detailed --result-filename "
            f"budget{chunk_of(self.to_measure)}.json"
        )

    @property
    def flags(self) -> str:
        return self.best.flags

    def __str__(self) -> str:
        best, other = self.best, self.options[-1]
        parts = [paragraph(self._verdict(), _who_pays(best.capacity))]
        if best.capacity.rate is None:
            return parts[0]
        parts.append(paragraph(_against_traffic(best.capacity.rate, self._load, self.current_replicas)))
        if best is not self.current:
            parts.append(f"vllm serve MODEL {best.flags}")
        if self.to_measure and self.benchmark:
            parts += [paragraph(self._doubt(self.to_measure)), self.benchmark]
        if best.policy == "fcfs" and other.policy != "fcfs" and not other.over_fcfs.gain <= 0:
            parts += [f"To try {other.policy} all the same:", f"vllm serve MODEL {other.flags}"]
        if other.policy != "fcfs":
            assumed = _LEARNED if self._learns else _WITH_HINTS if self.needs_hints else _WITHOUT_HINTS
            parts.append(paragraph(assumed))
        parts += _on_replicas(self._sizing, best) if self._sizing else []
        return "\n\n".join(parts)

    def _verdict(self) -> str:
        best, found = self.best, self.best.capacity
        if found.rate is None:
            nearest = max((option.capacity for option in self.options), key=lambda each: each.attainment)
            return f"Keep FCFS, since nothing that was tried will do. {nearest}"
        carries = f"carries {figure(found.rate)} requests/s{_spread(found.low, found.high)}"
        if best is self.current:
            return f"Keep FCFS and the current settings, since no gain is clear. The server {carries}."
        over_current = _times(Gain(found.gain, found.gain_low, found.gain_high), "the current settings")
        if best.policy == "fcfs":
            keep = "Keep FCFS, since no other order is clearly better, but use"
            return f"{keep} {_limits(best)}. That {carries}, which is {over_current}."
        over_fcfs = _times(best.over_fcfs, "FCFS at its best token budget")
        use = f"Use {best.policy} and {_limits(best)}."
        return f"{use} That {carries}, which is {over_fcfs}, and {over_current}."

    def _doubt(self, option: Option) -> str:
        doubt = (
            "The server has not been measured at those limits."
            if option is self.best
            else f"With {option.policy} and {_limits(option)} it may carry "
            f"{figure(option.capacity.rate or 0)} requests/s, but that has not been measured, and is not yet "
            "sure."
        )
        return (
            f"{doubt} To settle it, start the server with --max-num-batched-tokens {chunk_of(option)} "
            "and no plug-in, run this, and give its log to calibrate beside any others:"
        )


def _limits(option: Option | Setup) -> str:
    threshold = f" with a long-prefill threshold of {option.long_prefill_tokens}"
    return f"a token budget of {option.token_budget}" + threshold * bool(option.long_prefill_tokens)


def _times(gain: Gain, other: str) -> str:
    if math.isnan(gain.gain):
        return f"more than {other}, under which no rate will do"
    return f"{figure(1 + gain.gain)} times as much as {other}{_spread(1 + gain.low, 1 + gain.high)}"


def _spread(low: float, high: float) -> str:
    return "" if math.isnan(low) else f" (95% interval {figure(low)} to {figure(high)})"


def _against_traffic(rate: float, load: Load, replicas: int | None) -> str:
    if load.is_generated:
        return "These rates are for the paper's generated requests. Give a log of your own with --trace."
    words = f"Each rate is one server's, and a mean over {load.window:,} requests in a row."
    if load.peak is None:
        return words
    too_busy = "one server could not keep that up" if replicas == 1 else "one server is not enough for it"
    verdict = "it is within this capacity" if rate >= load.peak else too_busy
    return f"{words} The trace's busiest such stretch has {figure(load.peak)} a second, so {verdict}."


def _on_replicas(sizing: Sizing, best: Option) -> list[str]:
    def count(replicas: int | None) -> str:
        return f"{replicas} replica{'s' * (replicas > 1)}" if replicas else f"over {sizing.most} replicas"

    words = [
        f"For {best.capacity.target:.0%} of its {sizing.requests:,} requests to meet the SLO at their own "
        f"pace, the trace needs {count(sizing.current)} as things are, with {sizing.current_rules}."
    ]
    if not sizing.has_first_setup:
        words.append(f"Fleets are simulated only with built-in rules, so this leaves out {best.policy}.")
    if sizing.replicas is None or sizing.replicas > (sizing.current or math.inf):
        return [paragraph(*words, "Nothing that was tried needs fewer.")]
    gains, setup = sizing.replicas != sizing.current, sizing.setup
    router = "NVIDIA Dynamo's router" if "dynamo" in sizing.commands[-1] else "the router"
    behind = f" behind {router} {sizing.router}" * (sizing.replicas > 1)
    better = f"With {setup.name} and {_limits(setup)}{behind}, it needs {count(sizing.replicas)}."
    words.append(better if gains else "Nothing that was tried needs fewer.")
    if sizing.spread and sizing.spread[0] < sizing.spread[1]:
        high = sizing.spread[1] if sizing.spread[1] <= sizing.most else f"over {sizing.most}"
        words.append(f"Other timings that the server's fit allows give {sizing.spread[0]} to {high}.")
    words.append(f"In the busiest stretch alone, {sizing.at_peak:.0%} then meet it.")
    if gains and sizing.has_first_setup and sizing.same_router != sizing.replicas:
        words.append(
            f"With the advice for one server and your present router, it needs {count(sizing.same_router)}."
        )
    if gains and setup.name not in ("fcfs", best.policy):
        words.append("That order's gain on one server was not sure, so try it on one replica first.")
    if sizing.replicas == 1 and best.flags in sizing.commands[0]:
        return [paragraph(*words)]
    words.append(
        "The first command starts each replica, and the second the router." * (len(sizing.commands) > 1)
    )
    is_tried = sizing.replicas == 1 or sizing.commands[-1].startswith("vllm-router")
    words.append("These flags follow that router's source, and have not been run." * (not is_tried))
    return [paragraph(*words), *sizing.commands]


def _who_pays(found: Capacity) -> str:
    if found.rate is None or found.binding is None:
        return ""
    words = f"The binding limit is {LIMITS[found.binding]}."
    if found.missed_prompt > 0 and found.attainment < 0.995:
        words += (
            f" At that rate {1 - found.attainment:.0%} of requests miss the SLO, and their prompts are "
            f"{found.missed_prompt:.1f} times as long as is typical."
        )
    gave_up = f", and {found.timed_out:.1%} of clients give up" if found.timed_out else ""
    return f"{words} The longest time to first token is {figure(found.max_ttft)} s{gave_up}."


def paragraph(*sentences: str) -> str:
    return textwrap.fill(" ".join(filter(None, sentences)), _WIDTH, break_on_hyphens=False)
