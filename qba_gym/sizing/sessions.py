"""How many sessions in flight a server carries, with and without the plug-in, and that in words."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from qba_gym._checks import InputError
from qba_gym._display import figure, progress_bar
from qba_gym.baselines import FCFS, SessionCap
from qba_gym.engine.metrics import OutsideFitWarning
from qba_gym.engine.requests import REPORTING_SEEDS, VALIDATION_SEEDS
from qba_gym.envs.agent import Policy
from qba_gym.experiments.playing import TURNOVER, check_runnable, measure, sessions_in
from qba_gym.scenario import Engine, Scenario, resolve
from qba_gym.scenario.sections import has_slo
from qba_gym.sizing.advice import paragraph
from qba_gym.sizing.load_curve import counted_attainments
from qba_gym.sizing.setups import Setup, serve_command
from qba_gym.traffic.holdout import searched_and_rest, unseen_by
from qba_gym.traffic.source import Source
from qba_gym.vllm.plan import AGING_WINDOW

# Throughput sets no limit, as it stays level while ever more sessions wait. Nor does an SLO alone, since a
# session that is kept waiting sends few turns that could miss it.
_SLOWDOWN = 2
_LONG_THINK = 3600  # seconds
_WORTHWHILE = 1.03  # a smaller gain is within the simulator's own error
_MOST_TURNS = 50_000  # in a part's episodes, unless the first has more
_FAILURES = ["timeouts", "rejections", "lost_turns"]
_SHOWN = ("slowdown", "turns_per_hour", "max_ttft", "lost_turns", "prefix_hit_rate", "slo_attainment")
_LIMITS = {
    "slowdown": "sessions take too long",
    "slo": "too many turns miss the SLO",
    "unfinished": "too many turns do not finish",
}
_CAVEATS = (
    "Offloading KV to the CPU is not simulated. It makes a miss cheaper, and so the plug-in's gain smaller. "
    "The figures are one server's, at its present limits on a batch. A fleet needs a router that keeps each "
    "session on one replica."
)


@dataclass(frozen=True)
class SessionOption:
    """One way to run the server, and the most `sessions` in flight that it carries, which may be 0."""

    policy: str
    flags: str
    """For `vllm serve`."""
    sessions: int
    binding: str | None
    """The limit that one more breaks. None if the trace is too short to try more, so that more may do."""


@dataclass(frozen=True)
class SessionAdvice:
    """`best` is `current`, which is FCFS, unless the last of `options` carries more. Print it for advice.

    `table` has each option's figures with as many in flight as either carries, and with twice FCFS's number.
    """

    best: SessionOption
    current: SessionOption
    options: tuple[SessionOption, ...]
    table: pd.DataFrame = field(repr=False, compare=False)
    _target: float = field(repr=False)
    _doubts: tuple[str, ...] = field(repr=False)
    _engine: Engine = field(repr=False)

    @property
    def flags(self) -> str:
        return self.best.flags

    def __str__(self) -> str:
        other, parts = self.options[-1], [paragraph(*self._verdict())]
        if other is not self.current and other.sessions:
            parts.append(paragraph(*map(self._trade_at, self.table["sessions"].unique())))
            parts += [f"To try {other.policy} all the same:"] * (self.best is not other)
            parts.append(serve_command(self._engine, other.flags))
        return "\n\n".join([*parts, paragraph(self._meaning(), *self._doubts), paragraph(_CAVEATS)])

    def _verdict(self) -> list[str]:
        current, other = self.current, self.options[-1]
        words = [f"Without the plug-in, the server carries {_count(current)}."]
        if other is current:
            return words
        words.append(f"With the plug-in under {other.policy}, it carries {_count(other)}.")
        if self.best is other:
            return [f"Use {other.policy}.", *words]
        if current.binding is None:
            return ["Keep FCFS, which carries as many as this trace can test.", *words]
        return ["Keep FCFS, since the plug-in does not clearly carry more.", *words]

    def _trade_at(self, sessions: int) -> str:
        old, new = self.table[self.table["sessions"] == sessions].to_dict("records")
        if not (old["turns_per_hour"] > 0 and new["turns_per_hour"] > 0):
            return ""
        ratio = new["turns_per_hour"] / old["turns_per_hour"]
        return (
            f"With {sessions} in flight, it completes {ratio:.2f} times FCFS's turns an hour, and the worst "
            "time to first token goes from "
            f"{figure(old['max_ttft'])} s to {figure(new['max_ttft'])} s."
        )

    def _meaning(self) -> str:
        must = "meet the SLO" if "slo_attainment" in self.table else "that finish on an idle server still do"
        return (
            "A server carries a number of sessions if, with so many always in flight, they take at most "
            f"twice as long as alone, and {100 * self._target:g}% of the turns {must}."
        )


def _count(option: SessionOption) -> str:
    count = f"{option.sessions} session{'s' * (option.sessions > 1)} in flight"
    if option.binding is None:
        return f"at least {count}"
    limit = _LIMITS[option.binding]
    return f"{count}, and with more, {limit}" if option.sessions else f"none, since even with one {limit}"


class _Curve:
    """One setup's figures on one part of the sessions, by the number in flight."""

    def __init__(self, setup: Setup, scenario: Scenario, seeds: Sequence[int], target: float) -> None:
        self.setup, self._target = setup, target
        with warnings.catch_warnings(action="ignore"):  # the whole trace has given them
            self._source = source = Source(setup.scenario(scenario))
        self.seeds = source.one_per_sample(seeds)[: max(_MOST_TURNS // source.episode_length, 1)]
        check_runnable([setup.policy], source, self.seeds)
        self.sessions = sessions_in(source, self.seeds)
        self.most = self.sessions // TURNOVER
        if self.most < 2:
            raise InputError(
                "recommend searches on one part of the sessions and reports on another, and needs episodes "
                f"of at least {2 * TURNOVER} sessions in each, but one has {self.sessions}; give a longer "
                "trace, or raise workload.requests if it is set"
            )
        thinks = [each for seed in self.seeds if (each := source.draw(seed).think) is not None]
        self._turns = sum(len(each) - scenario.workload.warmup for each in thinks)
        self.longest_think = max(each.max() for each in thinks)
        self.at = functools.cache(self._quietly_at)

    def _quietly_at(self, sessions: int) -> dict[str, float]:
        with warnings.catch_warnings(action="ignore", category=OutsideFitWarning):
            return self.run(sessions)

    def run(self, sessions: int) -> dict[str, float]:
        episodes = list(measure(self.setup.policy, self._source.in_flight(sessions), self.seeds))
        table = pd.DataFrame(episodes)
        figures = {
            "turns_per_hour": 0.0,
            **table.mean(),
            "max_ttft": table.filter(["max_ttft"]).max(axis=None),
        }
        if has_slo(objective := self._source.scenario.objective):
            figures["slo_attainment"] = pd.Series(counted_attainments(episodes, objective)).mean()
        return figures | {"finished": self._turns - table.filter(_FAILURES).sum().sum()}

    def slowdown(self, sessions: int) -> float:
        """By Little's law, from the turns that each session gets in an hour."""
        pace = self.at(sessions)["turns_per_hour"] / sessions
        return self.at(1)["turns_per_hour"] / pace if pace else math.inf

    def broken_at(self, sessions: int) -> str | None:
        figures = self.at(sessions)
        if figures["finished"] < max(self._target * self.at(1)["finished"], 1):  # or shedding would pay
            return "unfinished"
        if figures.get("slo_attainment", 1) < self._target:
            return "slo"
        return "slowdown" if self.slowdown(sessions) > _SLOWDOWN else None

    @functools.cached_property
    def carried(self) -> int:
        """A count that will do, where one more will not. It doubles until one fails, and then bisects."""
        enough, too_many = 0, self.most + 1
        while too_many - enough > 1:
            has_failed = too_many <= self.most
            count = (enough + too_many) // 2 if has_failed else min(max(2 * enough, 1), self.most)
            enough, too_many = (enough, count) if self.broken_at(count) else (count, too_many)
        return enough

    @property
    def may_carry_more(self) -> bool:
        return self.carried == self.most

    def option(self, scenario: Scenario) -> SessionOption:
        binding = None if self.may_carry_more else self.broken_at(self.carried + 1)
        return SessionOption(self.setup.name, self.setup.flags(scenario), self.carried, binding)

    def row(self, sessions: int) -> dict[str, object]:
        figures = self.at(sessions) | {"slowdown": self.slowdown(sessions)}
        shown = {name: figures[name] for name in _SHOWN if name in figures}
        return {"sessions": sessions, "policy": self.setup.name, **shown}


def recommend_for_sessions(
    policies: Mapping[str, Policy], given: Scenario, target: float, progress: bool
) -> SessionAdvice:
    """Near ties go to the earlier policy. It must carry more than FCFS on both parts of the sessions."""
    if any(isinstance(policy, SessionCap) for policy in policies.values()):
        raise InputError("session-cap is a gateway's rule, which a server cannot run; use evaluate for it")
    searched, reported = _parts_of(given, policies)
    engine = reported.engine
    setups = [
        Setup(name, policy, engine.token_budget, engine.long_prefill_tokens or 0)
        for name, policy in {"fcfs": FCFS(), **policies}.items()
    ]
    tried = [_Curve(setup, searched, VALIDATION_SEEDS, target) for setup in setups]
    finalists = tried[:2]
    with progress_bar("searching", len(tried) + len(finalists), progress) as bar:
        for curve in tried:
            if curve.carried > _WORTHWHILE * finalists[-1].carried and curve is not tried[0]:
                finalists[-1] = curve
            bar.advance()
        curves, options = [_Curve(each.setup, reported, REPORTING_SEEDS, target) for each in finalists], []
        for curve in curves:
            options.append(curve.option(reported))
            bar.advance()

    current, other = options[0], options[-1]
    did_well = finalists[-1].carried > finalists[0].carried or finalists[-1].may_carry_more
    best = other if did_well and other.sessions > _WORTHWHILE * current.sessions else current
    counts = {max(count, 1) for count in (current.sessions, other.sessions)}
    counts.add(min(max(2 * current.sessions, 1), curves[0].most))
    curves[-1].run(max(other.sessions, 1))  # which warns if the calibration does not reach so far
    table = pd.DataFrame([curve.row(count) for count in sorted(counts) for curve in curves])
    return SessionAdvice(best, current, tuple(options), table, target, _doubts_of(finalists, curves), engine)


def _doubts_of(searched: Sequence[_Curve], reported: Sequence[_Curve]) -> tuple[str, ...]:
    first = reported[0]
    episodes = "one episode of" if len(first.seeds) == 1 else f"{len(first.seeds)} episodes of at least"
    counts = " and ".join("at least " * each.may_carry_more + str(each.carried) for each in searched)
    words = [
        f"The figures are from {episodes} {first.sessions:,} sessions, and have no interval. The sessions "
        f"that the search saw gave {counts}."
    ]
    if any(each.may_carry_more for each in reported):
        words.append(
            f"The trace is too short to try over {first.most} in flight, since an episode needs {TURNOVER} "
            "sessions for each; give a longer one, or raise workload.requests if it is set."
        )
    if first.longest_think > _LONG_THINK:
        words.append(
            f"Sessions that are idle for up to {figure(first.longest_think / 3600)} hours count as in "
            "flight, which makes the counts higher and much less sure; set workload.max_think, such as 300."
        )
    return tuple(words)


def _parts_of(given: Scenario, policies: Mapping[str, Policy]) -> tuple[Scenario, Scenario]:
    """To search on and to report on. Unless `workload.requests` is set, each is one long episode."""
    engine = {"aging_window": given.engine.aging_window or AGING_WINDOW}  # as in the plug-in
    lone = resolve(given, workload={"concurrency": 1}, engine=engine, fleet={"replicas": 1})
    scenario = unseen_by(policies.values(), Source(lone)).scenario
    if scenario.predictor.long_by != "cache":
        raise InputError(
            "on sessions, recommend tries classes by cache; leave engine.prefix_caching on, and set "
            'predictor.long_by to "cache"'
        )
    return searched_and_rest(scenario)
