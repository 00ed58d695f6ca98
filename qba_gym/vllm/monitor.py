"""What an operator sees: Prometheus metrics, and a line in the log each minute."""

import math
from collections import Counter

from qba_gym._checks import MAX_TIERS
from qba_gym.vllm.metrics import COUNTER, GAUGE, HISTOGRAM, Board, Metric
from qba_gym.vllm.plan import log
from qba_gym.vllm.predictions import SOURCES, Passage

_LOG_EVERY = 60.0  # seconds
_BY_KIND = ("class", "tier")

_POLICY = Metric(GAUGE, "policy", "1 for the policy in force.", ("policy",))
_FALLEN_BACK = Metric(GAUGE, "fallen_back", "1 if the policy has failed.")
_RECORDING = Metric(GAUGE, "recording", "1 while a trace is being written.")
_SPEED = Metric(GAUGE, "time_per_prompt_token_seconds", "In a full batch, as measured.")
_WAITING = Metric(GAUGE, "waiting_requests", "Requests that have not started.", _BY_KIND)
_WAIT = Metric(
    HISTOGRAM,
    "wait_seconds",
    "From arrival to start.",
    _BY_KIND,
    buckets=(0.01, 0.05, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 180),
)
_PREDICTIONS = Metric(COUNTER, "predictions", "Requests by the source of their prediction.", ("source",))
_ERROR = Metric(
    HISTOGRAM,
    "prediction_log_error",
    "|log(predicted / true)| of whole responses.",
    ("source",),
    buckets=(0.1, 0.2, 0.4, 0.7, 1, 1.5, 2, 3),
)
_EVENTS = {
    name: Metric(COUNTER, name, meaning)
    for name, meaning in {
        "reorderings": "Starts while an older request waited.",
        "promotions": "Starts of an aged long request, out of its turn.",
        "guard_hits": "Starts after a wait of max_wait or more.",
    }.items()
}


class Monitor:
    def __init__(self, policy: str, engine: int) -> None:
        self._policy, self._board = policy, Board(engine)
        self._tiers: dict[int, str] = {}
        self._waiting, self._lately = Counter[tuple[str, str]](), Counter[str]()
        self._longest_wait = self._error = 0.0
        self._last_line: float | None = None
        for counter in _EVENTS.values():
            self._board.add(counter, 0)
        self._board.set(_POLICY, 1, policy)
        self._board.set(_FALLEN_BACK, 0)
        self.recording(False)

    def close(self) -> None:
        self._board.close()

    def recording(self, is_on: bool) -> None:
        self._board.set(_RECORDING, is_on)

    def measured(self, time_per_prompt_token: float) -> None:
        self._board.set(_SPEED, time_per_prompt_token)

    def arrived(self, passage: Passage) -> None:
        self._count_waiting(passage, 1)
        self._lately[passage.prediction.source] += 1
        self._board.add(_PREDICTIONS, 1, passage.prediction.source)

    def change_class(self, passage: Passage, is_long: bool) -> None:
        """Of a request that waits."""
        if is_long != passage.prediction.is_long:
            self._count_waiting(passage, -1)
            passage.prediction = passage.prediction._replace(is_long=is_long)
            self._count_waiting(passage, 1)

    def gave_up(self, passage: Passage) -> None:
        """While it waited."""
        self._count_waiting(passage, -1)

    def started(self, passage: Passage, wait: float, **events: bool) -> None:
        self._board.observe(_WAIT, wait, *self._count_waiting(passage, -1))
        self._longest_wait = max(self._longest_wait, wait)
        self._lately["starts"] += 1
        for name in filter(events.__getitem__, events):
            self._lately[name] += 1
            self._board.add(_EVENTS[name], 1)

    def answered(self, passage: Passage, tokens: int) -> None:
        prediction = passage.prediction
        has_own_length = prediction.source in ("learned", "max_tokens") or prediction.hints.tokens is not None
        if tokens and has_own_length:
            error = abs(math.log(max(prediction.tokens, 1) / tokens))
            self._board.observe(_ERROR, error, prediction.source)
            self._error, self._lately["scored"] = self._error + error, self._lately["scored"] + 1

    def failed(self) -> None:
        self._board.set(_POLICY, 0, self._policy)
        self._board.set(_POLICY, 1, "fcfs")
        self._board.set(_FALLEN_BACK, 1)
        for kind in self._waiting:
            self._board.set(_WAITING, math.nan, *kind)  # they are no longer counted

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
        lately, error = self._lately, ""
        events = ", ".join(f"{lately[name]} {name.replace('_', ' ')}" for name in ("starts", *_EVENTS))
        predictions = ", ".join(f"{lately[source]} {source}" for source in SOURCES if lately[source])
        if lately["scored"]:
            error = f", typically off by a factor of {math.exp(self._error / lately['scored']):.2f}"
        return (
            f"{self._policy}: {self._waiting.total()} waiting; {events}; longest wait "
            f"{self._longest_wait:.1f} s; predictions: {predictions or 'none'}{error}"
        )

    def _count_waiting(self, passage: Passage, change: int) -> tuple[str, str]:
        """Returns its class and tier."""
        kind = "long" if passage.prediction.is_long else "short", self._tier_of(passage.priority)
        self._waiting[kind] += change
        self._board.set(_WAITING, self._waiting[kind], *kind)
        return kind

    def _tier_of(self, priority: int) -> str:
        """Clients choose priorities, and each label is a series that lasts."""
        if priority in self._tiers or len(self._tiers) < MAX_TIERS:
            return self._tiers.setdefault(priority, str(priority))
        if all(tier != "other" for _, tier in self._waiting):
            log.warning(
                "qba-gym: requests have had over %d priorities. The later ones are the tier 'other' in "
                "metrics, and while over that many wait, one joins the nearest; use fewer",
                MAX_TIERS,
            )
        return "other"
