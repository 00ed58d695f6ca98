"""A recommendation, and how it is put into words."""

import math
import shlex
import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

from qba_gym._display import figure
from qba_gym.agents.serving import model_word
from qba_gym.baselines.names import text_of
from qba_gym.baselines.routers import KvCost
from qba_gym.scenario import Engine, limits_of
from qba_gym.sizing.capacity import LIMITS, Capacity, Gain
from qba_gym.sizing.fleets import Layout, Outlook, Sizing
from qba_gym.sizing.setups import Setup, chunk_of, serve_command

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
_DYNAMO = (
    "Dynamo 1.6 installs vLLM 0.31, where the simulator follows 0.35, and passes on no vllm_xargs. Its "
    "processes find each other in the folder DYN_FILE_KV, which they must share. These commands have not "
    "been run."
)
_METRICS = {
    "ttft": "vllm:time_to_first_token_seconds",
    "tpot": "vllm:request_time_per_output_token_seconds",
    "latency": "vllm:e2e_request_latency_seconds",
    "wait": "vllm:request_queue_time_seconds",
}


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

    Where a fleet was sized, a change must also save a replica, and `commands` start that fleet.
    `options` has `current`, and then FCFS and another policy, each as it did best in the search. If that was
    at limits that the calibration did not measure, the best policy at measured ones comes before it.
    """

    best: Option
    current: Option
    options: tuple[Option, ...]
    needs_hints: bool
    """Whether the figures assume that clients send predictions."""
    _load: Load = field(repr=False)
    _engine: Engine = field(repr=False)
    _fastest: Option = field(repr=False)  # which is `best`, unless it saves no replica
    to_measure: Option | None = None
    """The most promising option, if the server has not been measured at its limits."""
    _learns: bool = field(default=False, repr=False)
    _sizing: Sizing | None = field(default=None, repr=False)
    _outlook: Outlook | None = field(default=None, repr=False)
    _unsized: str | None = field(default=None, repr=False)  # a policy that no simulated fleet can run

    @property
    def _layout(self) -> Layout | None:
        return self._sizing.best if self._sizing else None

    @property
    def replicas(self) -> int | None:
        """How many the traffic needs, run as `commands` say. None without a rate or a trace's times."""
        return self._layout.replicas if self._layout else None

    @property
    def current_replicas(self) -> int | None:
        """How many it needs as things are."""
        return self._sizing.current if self._sizing else None

    @property
    def router(self) -> str | None:
        return text_of(self._layout.router) if self._layout and self._layout.replicas > 1 else None

    @property
    def commands(self) -> tuple[str, ...]:
        """The one that starts each of the replicas, and then any that starts their router."""
        return self._layout.commands if self._layout else ()

    @property
    def fcfs_replicas(self) -> int | None:
        """How many it needs without the plug-in, run as `fcfs_commands` say."""
        return self._sizing.plain.replicas if self._sizing and self._sizing.plain else None

    @property
    def fcfs_commands(self) -> tuple[str, ...]:
        return self._sizing.plain.commands if self._sizing and self._sizing.plain else ()

    @property
    def benchmark(self) -> str | None:
        """The command whose log would settle what `to_measure` carries."""
        if self.to_measure is None:
            return None
        prompt, response = self._load.lengths
        return (
            f"vllm bench serve --model {shlex.quote(model_word(self._engine))} --dataset-name random "
            "--random-range-ratio 0.5 --ignore-eos "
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
            return "\n\n".join([*parts, *self._on_replicas()])
        parts.append(paragraph(_against_traffic(best.capacity.rate, self._load, self.replicas)))
        if self.current_replicas == 1 and best is self.current:  # there is nothing to save
            return "\n\n".join([*parts, *self._on_replicas()])
        if best is not self.current:
            parts.append(serve_command(self._engine, best.flags))
        if self.to_measure and self.benchmark:
            parts += [paragraph(self._doubt(self.to_measure)), self.benchmark]
        if best.policy == "fcfs" and other.policy != "fcfs" and not other.over_fcfs.gain <= 0:
            parts += [f"To try {other.policy} all the same:", serve_command(self._engine, other.flags)]
        if other.policy != "fcfs":
            assumed = _LEARNED if self._learns else _WITH_HINTS if self.needs_hints else _WITHOUT_HINTS
            parts.append(paragraph(assumed))
        return "\n\n".join([*parts, *self._on_replicas()])

    def _on_replicas(self) -> list[str]:
        if not (sizing := self._sizing):
            return []
        current = count_of(sizing.current) if sizing.current else f"over {sizing.most} replicas"
        rules = f"{sizing.paced.fleet.router} and {sizing.paced.fleet.scheduler}"
        words = [
            f"{on_traffic(sizing)}, the traffic needs {current} as things are, with {rules}.",
            on_too_long(sizing),
        ]
        if self._unsized:
            words.append(
                f"Fleets are simulated only with built-in rules, so this leaves out {self._unsized}."
            )
        if not (best := sizing.best) or not sizing.saves:
            doubt = _on_doubt(best, sizing) if best and best.replicas == sizing.current else ""
            return [paragraph(*words, doubt, "Nothing that was tried needs fewer.")]
        words += on_layouts(sizing)
        if best is sizing.plug_in and self.best.policy == "fcfs":
            words.append(
                "The plug-in's gain on one server was not sure, so measure it before you rely on it."
            )
        return [paragraph(*words), *how_to_run(sizing, self._outlook)]

    def _verdict(self) -> str:
        best, found = self.best, self.best.capacity
        if found.rate is None:
            if self._layout:
                return "No rate was found at which a lone server attains the SLO, but a fleet attains it."
            nearest = max((option.capacity for option in self.options), key=lambda each: each.attainment)
            return f"Keep FCFS, since nothing that was tried will do. {nearest}"
        carries = f"carries {figure(found.rate)} requests/s{_spread(found.low, found.high)}"
        why = "no gain is clear" if self._fastest is best else "nothing that was tried saves a replica"
        if best is self.current:
            if self._sizing and self._sizing.saves:
                saving = "On the whole traffic a change saves replicas, as is shown below."
                return f"On a lone server {why}, and it {carries}. {saving}"
            return f"Keep FCFS and the current settings, since {why}. The server {carries}."
        over_current = _times(Gain(found.gain, found.gain_low, found.gain_high), "the current settings")
        if best.policy == "fcfs":
            why = "is clearly better" if self._fastest is best else "saves a replica"
            keep = f"Keep FCFS, since no other order {why}, but use"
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


def count_of(replicas: int) -> str:
    return f"{replicas} replica{'s' * (replicas > 1)}"


def on_traffic(sizing: Sizing) -> str:
    rate = sizing.paced.workload.rate
    pace = f"{rate:.4g} a second" if rate else "their own pace"
    return f"For {sizing.target:.0%} of its {sizing.requests:,} requests to meet the SLO at {pace}"


def on_too_long(sizing: Sizing) -> str:
    if not sizing.too_long:
        return ""
    return (
        f"No fleet can serve {sizing.too_long:,} of the requests, which are too long for this server's limit "
        f"of {limits_of(sizing.paced.engine).longest_request:,} tokens. They count as misses."
    )


def on_layouts(sizing: Sizing) -> list[str]:
    """The best fleet without the plug-in, beside the best with it."""
    words = [] if sizing.plain else ["Without the plug-in, no fleet that was tried will do."]
    for name, layout in (("Without", sizing.plain), ("With", sizing.plug_in)):
        if layout is None:
            continue
        if layout is sizing.plug_in and layout is not sizing.best:
            words.append("The plug-in saves no replica.")
            continue
        router = "NVIDIA Dynamo's router" if isinstance(layout.router, KvCost) else "the router"
        behind = f", behind {router} {text_of(layout.router)}" * (layout.replicas > 1)
        how = f"under {layout.setup.name} and {_limits(layout.setup)}{behind}"
        words.append(f"{name} the plug-in, it needs {count_of(layout.replicas)}, {how}.")
        words.append(f"The longest time to first token is then {figure(layout.max_ttft)} s.")
        if layout.is_full:
            words.append("One fewer meets the SLO in a run this short, but is too near saturation to last.")
        words.append(_on_doubt(layout, sizing))
    return words


def _on_doubt(layout: Layout, sizing: Sizing) -> str:
    low, high = layout.spread
    most = high if math.isfinite(high) else f"over {sizing.most}"
    return f"Other timings that this server may have give {low} to {most}." * (low < high)


def how_to_run(sizing: Sizing, outlook: Outlook | None) -> list[str]:
    """The best layout's commands, what to watch, and the way back from the plug-in."""
    best, plain = sizing.best, sizing.plain
    assert best and outlook  # noqa: PT018
    words = ["The first command starts each replica, and the second the router." * (len(best.commands) > 1)]
    parts = [paragraph(*words, _on_trial(best)), *best.commands]
    parts.append(_what_to_watch(outlook, sizing.target, best.attainment))
    if best is sizing.plug_in:
        back = f"Removing the plug-in from this fleet leaves {outlook.without_plug_in:.1%} within the SLO."
        if plain:
            instead = f"To do without it, run {count_of(plain.replicas)} like this."
            parts += [paragraph(back, instead, _on_trial(plain)), *plain.commands]
        else:
            parts.append(paragraph(back))
    return [part for part in parts if part]


def _what_to_watch(outlook: Outlook, target: float, attainment: float) -> str:
    now = f", where as many replicas with unchanged settings give {figure(outlook.seconds_now)} s"
    return paragraph(
        f"Watch {LIMITS[outlook.limit]}, which is {_METRICS[outlook.limit]}. Expect {target:.0%} of requests",
        f"to be within {figure(outlook.seconds)} s{now * (outlook.seconds_now > outlook.seconds)}. In all,",
        f"{attainment:.1%} meet the SLO, and {outlook.at_peak:.0%} of the busiest",
        f"{outlook.window:,} in a row.",
    )


def _on_trial(layout: Layout) -> str:
    if layout.replicas == 1 or layout.commands[-1].startswith("vllm-router"):
        return ""
    if isinstance(layout.router, KvCost):
        return _DYNAMO
    return "These flags follow that router's source, and have not been run."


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
