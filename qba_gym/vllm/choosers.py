"""How each kind of policy names the next request of a live queue."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from qba_gym.baselines import Priority
from qba_gym.baselines.base import Baseline, setting_of
from qba_gym.baselines.priority import scorer_of, takes
from qba_gym.engine import steps
from qba_gym.engine.view import CACHED, table_of
from qba_gym.envs.agent import Agent
from qba_gym.envs.kinds import Scheduling, Serving, kind_of
from qba_gym.scenario.sections import labelling_of
from qba_gym.scheduling.observing import CACHE
from qba_gym.scheduling.online import OnlineQueue, Picker, RuleSetter
from qba_gym.scheduling.predictor import UNKNOWN_RESPONSE
from qba_gym.scheduling.rules import Setting, reads_fit
from qba_gym.scheduling.state import CURRENT_WAITS, RECENT_WAITS, Aging, Terms
from qba_gym.scheduling.status import Status
from qba_gym.vllm.plan import Options, Plan

_MOST_PASSED_OVER = 16  # in a step, after which the shortest prompt goes first
_LOOKED_UP = 64  # the oldest requests, whose cached tokens a Priority sees as they are now


class Server(Protocol):
    """The meanings are those of `engine/server.py`."""

    caches: bool
    is_by_priority: bool
    most_uncached: float  # NaN unless the classes go by cache

    def status(self) -> Status: ...
    def admission_possible(self) -> bool: ...
    def has_free_block(self) -> bool: ...
    def cached_tokens(self, handle: int) -> int: ...
    def look_up_harm(self, now: float) -> None: ...
    def waiting_handles(self) -> Iterable[int]: ...
    def running(self) -> list[tuple[int, int]]: ...


class Chooser:
    """A compiled rule, which the queue follows by itself. Making one compiles all that it will need."""

    def __init__(self, setting: Setting, options: Options, server: Server) -> None:
        times = options.max_wait or math.inf, options.ttft or math.inf, options.time_per_prompt_token or 0.0
        terms = Terms(
            *times,
            *labelling_of(options.predictor),
            server.is_by_priority,
            options.tier_quota or math.inf,
            server.most_uncached,
            options.protect_cache,
        )
        by_queue = options.aging_reference == "queue"
        aging = Aging(CURRENT_WAITS) if by_queue else Aging(RECENT_WAITS, options.aging_window)
        self.queue, self._server = OnlineQueue(setting, aging, terms), server
        self.reads_cache, self._favours_fit = setting.cache_weight > 0, reads_fit(setting)
        self.reads_status = self._favours_fit

    def before_batch(self, now: float, started: int) -> None:
        """`started` counts the requests that have ever started."""

    def choose(self, now: float) -> int | None:
        handle = self.queue.peek()
        if handle is None or not self._favours_fit:
            return handle
        return self.queue.best_with_fit(self._server.status(), handle)

    def forget(self, handle: int) -> None:
        """This request waits no longer."""

    def bring_back(self, handle: int) -> None:
        """This request is back from being passed over."""
        self.forget(handle)

    def pass_over(self, handle: int) -> None:
        """This request has been set aside for the rest of the step."""
        self.forget(handle)


class _SetsRule(Chooser):
    """An agent of QBAServing, which acts where that env's steps end."""

    def __init__(self, agent: Agent, kind: Scheduling, options: Options, server: Server) -> None:
        super().__init__(kind.initial, options, server)
        actions = kind.actions(1)
        assert isinstance(actions, steps.Settings)
        self._agent, self._sizes, self._hold, self._due = agent, kind.action_sizes, actions.hold, -1
        self.reads_status, self._reads_harm = True, kind.observation.kind == CACHE
        self._setter = RuleSetter(
            self.queue, actions.by_action, kind.observation.kind, len(kind.observation_names)
        )

    def before_batch(self, now: float, started: int) -> None:
        if self._is_due(started):
            if self._reads_harm:
                self._server.look_up_harm(now)
            action, _ = self._agent.policy.predict(self._setter.observe(self._server.status(), now))
            self._setter.act(int(np.ravel_multi_index(tuple(np.atleast_1d(action)), self._sizes)))
            self._due = started + self._hold

    def _is_due(self, started: int) -> bool:
        if self._due < 0 or self._hold == 0:
            return bool(self.queue.state["arrived"])
        return started >= self._due and self.queue.has_choice() and self._server.admission_possible()


class _Picks(Chooser):
    """A policy that is asked before each admission, unless `max_wait` or a full cache leaves no choice."""

    def choose(self, now: float) -> int | None:
        first = self.queue.peek()
        if first is None or self.queue.overdue() is not None or not self._server.has_free_block():
            return first
        return self._pick(now)

    def _pick(self, now: float) -> int:
        raise NotImplementedError


class _AgentPicks(_Picks):
    def __init__(self, agent: Agent, kind: Scheduling, options: Options, server: Server) -> None:
        super().__init__(kind.initial, options, server)
        actions = kind.actions(1)
        assert isinstance(actions, steps.Picks)
        self._agent, self._holds, self.reads_cache = agent, actions.hold, kind.is_scale_free
        self.reads_status = True
        observed = kind.observation.kind, len(kind.observation_names)
        self._picker = Picker(self.queue, actions.are_wide, *observed, server.running)
        self._standing: int | None = None
        self._arrived_at_pick = self._passed_over = 0

    def pass_over(self, handle: int) -> None:
        self._passed_over += 1
        self.forget(handle)

    def choose(self, now: float) -> int | None:
        """Asking again for each of a long queue that vLLM passes over would stall the step."""
        return self.queue.peek() if self._passed_over > _MOST_PASSED_OVER else super().choose(now)

    def _pick(self, now: float) -> int:
        server, arrived = self._server, self.queue.state["arrived"]
        if self._standing is not None and arrived == self._arrived_at_pick:
            return self._standing
        status, look_up = (
            server.status(),
            server.cached_tokens if self.reads_cache and server.caches else None,
        )
        slot, _ = self._agent.policy.predict(self._picker.observe(status, now, look_up))
        handle = self._picker.chosen(int(slot))
        self._standing = handle if self._holds and self._picker.may_stand(status) else None
        self._arrived_at_pick = arrived
        return handle

    def bring_back(self, handle: int) -> None:
        self._passed_over = 0

    def forget(self, handle: int) -> None:
        if handle == self._standing:
            self._standing = None


class _PriorityPicks(_Picks):
    def __init__(self, priority: Priority, options: Options, server: Server) -> None:
        super().__init__(setting_of(priority), options, server)
        self._scorer, self.reads_cache = scorer_of(priority, server.status), True
        self.reads_status = not takes(priority.fn, 2)
        self._ranked: deque[int] = deque()  # which stands while vLLM only passes over requests

    def before_batch(self, now: float, started: int) -> None:
        self._ranked.clear()

    def forget(self, handle: int) -> None:
        self._ranked.clear()

    def pass_over(self, handle: int) -> None:
        if not self._ranked or self._ranked.popleft() != handle:
            self._ranked.clear()

    def _pick(self, now: float) -> int:
        if not self._ranked:
            self._ranked = deque(self._rank(now))
        return self._ranked[0]

    def _rank(self, now: float) -> list[int]:
        server = self._server
        handles = np.fromiter(server.waiting_handles(), np.intp)
        if server.is_by_priority:
            handles = handles[self.queue.entries["tier"][handles] == self.queue.state["tier"]]
        entries = self.queue.entries.take(handles)
        if server.caches:
            looked_up = [server.cached_tokens(handle) for handle in handles[:_LOOKED_UP].tolist()]
            entries["cached_tokens"][:_LOOKED_UP] = looked_up
        waiting = table_of(
            entries,
            entries["id"],
            now - entries["arrival"],
            self.queue.priorities[handles],
            CACHED if server.caches else {},
        )
        return handles[np.argsort(-self._scores(waiting, now), kind="stable")].tolist()  # NaN goes last

    def _scores(self, waiting: np.recarray, now: float) -> np.ndarray:
        try:
            return self._scorer(waiting, now).astype(float)
        except SystemExit as error:
            raise RuntimeError("the function called sys.exit") from error
        except Exception:
            if (waiting["predicted_tokens"] >= 1).all():
                raise
        # A request without a prediction, or with a hint of 0, is no reason to give up on the function.
        filled = waiting.copy()
        filled["predicted_tokens"] = np.nan_to_num(waiting["predicted_tokens"], nan=UNKNOWN_RESPONSE).clip(1)
        return self._scores(filled, now)


def chooser_for(plan: Plan, server: Server) -> Chooser:
    policy, options = plan
    if isinstance(policy, Priority):
        return _PriorityPicks(policy, options, server)
    if isinstance(policy, Baseline):
        return Chooser(setting_of(policy), options, server)
    kind = kind_of(policy.env_id, policy.env_options())
    assert isinstance(kind, Scheduling)
    return (_SetsRule if isinstance(kind, Serving) else _AgentPicks)(policy, kind, options, server)
