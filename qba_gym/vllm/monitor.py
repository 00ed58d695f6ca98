"""What an operator sees: Prometheus metrics, and a line in the log each minute."""

import functools
import math
import os
from collections import Counter
from typing import Any

import prometheus_client as prometheus

from qba_gym.scenario.sections import MAX_TIERS
from qba_gym.vllm.passage import Passage
from qba_gym.vllm.plan import log

_LOG_EVERY = 60.0  # seconds
_ONLY_LIVE: dict[str, Any] = {"namespace": "qba_gym", "multiprocess_mode": "livemostrecent"}
_BY_KIND = ("engine", "class", "tier")

_POLICY = prometheus.Gauge("policy", "1 for the policy in force.", ("engine", "policy"), **_ONLY_LIVE)
_FALLEN_BACK = prometheus.Gauge("fallen_back", "1 if the policy has failed.", ("engine",), **_ONLY_LIVE)
_RECORDING = prometheus.Gauge("recording", "1 while a trace is being written.", ("engine",), **_ONLY_LIVE)
_WAITING = prometheus.Gauge("waiting_requests", "Requests that have not started.", _BY_KIND, **_ONLY_LIVE)
_WAIT = prometheus.Histogram(
    "qba_gym_wait_seconds",
    "From arrival to start.",
    _BY_KIND,
    buckets=(0.01, 0.05, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 180),
)
_PREDICTIONS = prometheus.Counter(
    "qba_gym_predictions", "Requests by the source of their prediction.", ("engine", "source")
)
_ERROR = prometheus.Histogram(
    "qba_gym_prediction_log_error",
    "|log(predicted / true)| of whole responses.",
    ("engine", "source"),
    buckets=(0.1, 0.2, 0.4, 0.7, 1, 1.5, 2, 3),
)
_EVENTS = {
    name: prometheus.Counter(f"qba_gym_{name}", meaning, ("engine",))
    for name, meaning in {
        "reorderings": "Starts while an older request waited.",
        "promotions": "Starts of an aged long request, out of its turn.",
        "guard_hits": "Starts after a wait of max_wait or more.",
    }.items()
}


class Monitor:
    def __init__(self, policy: str, engine: int) -> None:
        self._policy, self._engine = policy, str(engine)
        self._kinds: dict[tuple[bool, str], tuple[Any, Any]] = {}
        self._tiers: dict[int, str] = {}
        self._waiting, self._lately = Counter[tuple[bool, str]](), Counter[str]()
        self._longest_wait = self._error = 0.0
        self._last_line: float | None = None
        self._events = {name: counter.labels(engine) for name, counter in _EVENTS.items()}
        self._predictions, self._errors = (
            functools.cache(functools.partial(each.labels, engine)) for each in (_PREDICTIONS, _ERROR)
        )
        _POLICY.labels(engine, policy).set(1)
        _FALLEN_BACK.labels(engine).set(0)
        self.recording(False)
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            log.info(
                "qba-gym: for its metrics to reach /metrics, set PROMETHEUS_MULTIPROC_DIR to an empty folder"
            )

    def recording(self, is_on: bool) -> None:
        _RECORDING.labels(self._engine).set(is_on)

    def arrived(self, passage: Passage) -> None:
        self._count_waiting(passage, 1)
        self._lately[passage.prediction.source] += 1
        self._predictions(passage.prediction.source).inc()

    def gave_up(self, passage: Passage) -> None:
        """While it waited."""
        self._count_waiting(passage, -1)

    def started(self, passage: Passage, wait: float, **events: bool) -> None:
        self._count_waiting(passage, -1).observe(wait)
        self._longest_wait = max(self._longest_wait, wait)
        self._lately["starts"] += 1
        for name in filter(events.__getitem__, events):
            self._lately[name] += 1
            self._events[name].inc()

    def answered(self, passage: Passage, tokens: int) -> None:
        if tokens and passage.prediction.source != "none" and not math.isnan(passage.prediction.tokens):
            error = abs(math.log(max(passage.prediction.tokens, 1) / tokens))
            self._errors(passage.prediction.source).observe(error)
            self._error, self._lately["scored"] = self._error + error, self._lately["scored"] + 1

    def failed(self) -> None:
        for policy, is_in_force in ((self._policy, 0), ("fcfs", 1)):
            _POLICY.labels(self._engine, policy).set(is_in_force)
        _FALLEN_BACK.labels(self._engine).set(1)
        for waiting, _ in self._kinds.values():
            waiting.set(math.nan)  # they are no longer counted

    def tick(self, now: float, has_failed: bool) -> None:
        if self._last_line is not None and now - self._last_line < _LOG_EVERY:
            return
        if has_failed:
            log.warning(
                "qba-gym: still FCFS, since %s failed; see the error above, and restart", self._policy
            )
        elif self._last_line is not None and self._lately:
            log.info("qba-gym: %s", self._summary())
        self._last_line, self._longest_wait, self._error = now, 0.0, 0.0
        self._lately.clear()

    def _summary(self) -> str:
        lately, sources = self._lately, ("hints", "learned", "max_tokens", "none")
        events = ", ".join(f"{lately[name]} {name.replace('_', ' ')}" for name in ("starts", *_EVENTS))
        predictions = (
            ", ".join(f"{lately[source]} {source}" for source in sources if lately[source]) or "none"
        )
        error = (
            f", typically off by a factor of {math.exp(self._error / lately['scored']):.2f}"
            if lately["scored"]
            else ""
        )
        return (
            f"{self._policy}: {self._waiting.total()} waiting; {events}; longest wait "
            f"{self._longest_wait:.1f} s; predictions: {predictions}{error}"
        )

    def _count_waiting(self, passage: Passage, change: int) -> Any:
        """Returns the histogram of its waits."""
        key = is_long, tier = passage.prediction.is_long, self._tier_of(passage.priority)
        if key not in self._kinds:
            labels = self._engine, "long" if is_long else "short", tier
            self._kinds[key] = _WAITING.labels(*labels), _WAIT.labels(*labels)
        self._waiting[key] += change
        waiting, waits = self._kinds[key]
        waiting.set(self._waiting[key])
        return waits

    def _tier_of(self, priority: int) -> str:
        """Clients choose priorities, and each label is a series that lasts."""
        if priority not in self._tiers and len(self._tiers) < MAX_TIERS:
            self._tiers[priority] = str(priority)
        if priority not in self._tiers and self._waiting.keys().isdisjoint(
            {(False, "other"), (True, "other")}
        ):
            log.warning(
                "qba-gym: requests have had over %d priorities. The later ones are the tier 'other' in "
                "metrics, and while over that many wait, one joins the nearest; use fewer",
                MAX_TIERS,
            )
        return self._tiers.get(priority, "other")
