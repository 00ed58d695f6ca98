"""Episodes of one env id, side by side. The single env and both vector envs are thin shells around this."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding

from qba_gym._checks import InputError, unknown, whole_number
from qba_gym.baselines.running import AnySimulator
from qba_gym.engine.advance import OVER
from qba_gym.engine.loading import MAX_SIMULATIONS
from qba_gym.engine.requests import TRAINING_SEEDS, Requests, check_seed
from qba_gym.engine.view import Events
from qba_gym.envs.kinds import Kind
from qba_gym.traffic.source import Source

_INDEX = np.dtype(np.int64)
_RESET_OPTIONS = ("workload_seed", "rate")
_NO_LIMIT = 2**62
Step = tuple[int, float, float, float]  # the status, the reward, the time taken and the cost that accrued


class InvalidActionError(InputError):
    """Raised before any env moves, so the episodes can go on."""


class Start(NamedTuple):
    """How an episode begins. By default it has the env's next training workload, at its present rate."""

    workload_seed: int | None = None
    source: Source | None = None


class Episodes(abc.ABC):
    """Seeds, resets, limits and checks. A subclass steps the engine, on lone servers or on fleets."""

    simulator: AnySimulator
    reference: object
    is_plain = False
    """Whether `step_one` alone makes a whole step."""

    def __init__(self, kind: Kind, source: Source, count: int, step_limit: int | None) -> None:
        self.kind, self.source = kind, source
        self.count = whole_number("the number of envs", count, 1, MAX_SIMULATIONS)
        self.step_limit = None
        if step_limit is not None and step_limit != -1:  # which is Gymnasium's way to ask for none
            self.step_limit = whole_number("max_episode_steps", step_limit, 1, _NO_LIMIT)
        self.streams: list[Any] = [None] * count
        self.stream_seeds: list[int | None] = [None] * count
        self.resets = [0] * count
        self.unready = set(range(count))
        """The rows that have had no episode, or were interrupted. No kernel may run on them."""
        # One counter serves all rows, and none can reach the limit before `_deadline`.
        self._steps, self._first_steps = 0, [0] * count
        self._deadline = self.step_limit or _NO_LIMIT
        self._sources = [source] * count  # each at the rate that `reset` last gave it
        self._ended: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # the last events of replaced episodes
        self._choices = np.array(kind.action_sizes, np.int64)
        self._values = {
            name: np.array(values, object if name == "rule" else None)
            for name, values in kind.action_values.items()
        }
        self._action_shape = (count, len(kind.action_sizes))

    @abc.abstractmethod
    def begin(self, row: int, requests: Requests, observation: np.ndarray) -> None:
        """Load a row, run it to its first step and observe."""

    @abc.abstractmethod
    def observe(self, row: int, observation: np.ndarray) -> None: ...

    @abc.abstractmethod
    def step_row(self, row: int, action: int, observation: np.ndarray) -> Step:
        """Step one env with a valid, flattened action."""

    @abc.abstractmethod
    def step_together(
        self,
        indices: np.ndarray,
        observations: np.ndarray,
        rewards: np.ndarray,
        elapsed: np.ndarray,
        statuses: np.ndarray,
    ) -> tuple[bool, int]:
        """With no reference. Returns whether the actions are valid, and how many envs did not just pause."""

    @abc.abstractmethod
    def action_masks(self) -> np.ndarray: ...

    @abc.abstractmethod
    def view(self, row: int) -> Any: ...

    @abc.abstractmethod
    def events_in(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        """What started and what finished in their last step."""

    def empty_observations(self) -> np.ndarray:
        return np.empty((self.count, len(self.kind.observation_names)), np.float32)

    def seed(self, row: int, seed: int | None) -> None:
        self.streams[row], self.stream_seeds[row] = seeding.np_random(seed)

    def stream(self, row: int) -> Any:
        """The generator of a row's training workloads."""
        if self.streams[row] is None:
            self.seed(row, None)
        return self.streams[row]

    def abandon_after(self, error: BaseException, rows: Iterable[int] | None = None) -> None:
        """Any error in a reset or a step, but that of an invalid action, may have left anything half done."""
        if not isinstance(error, InvalidActionError):
            self.unready.update(range(self.count) if rows is None else rows)

    def reset(self, row: int, observation: np.ndarray, start: Start = Start()) -> Requests:  # noqa: B008
        """Begin an episode and observe it."""
        self.unready.add(row)  # until all is consistent again, in case this is interrupted
        source, seed = start.source or self._sources[row], start.workload_seed
        if seed is None:
            seed = int(self.stream(row).integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop))
        requests = source.draw(seed)
        self.begin(row, requests, observation)
        self._sources[row] = source
        self.resets[row] += 1
        self._first_steps[row] = self._steps
        self._ended.pop(row, None)
        self.unready.remove(row)
        return requests

    def reset_within_step(self, row: int, observation: np.ndarray) -> Requests:
        """As `reset`, but `events` still has what the step did to the episode that has ended."""
        ended = self.events_in(range(row, row + 1))
        requests = self.reset(row, observation)
        self._ended[row] = ended
        return requests

    def length(self, row: int) -> int:
        """The calls of `step` since a row's reset."""
        return self._steps - self._first_steps[row]

    def outcome(self, row: int) -> dict[str, Any]:
        """What the last `info` of a row that has stopped adds. A truncated episode has no metrics."""
        return {"metrics": self.simulator.metrics(row)} if self.simulator.is_over(row) else {}

    def is_truncated(self, row: int) -> bool:
        return self.step_limit is not None and self.length(row) >= self.step_limit

    def starts(self, options: Mapping[str, Any] | None, count: int) -> list[Start]:
        """What `reset`'s options choose for each of so many envs."""
        if not isinstance(options, Mapping | None):
            raise InputError(f"options must be a dict such as {{'workload_seed': 42}}, not {options!r:.80}")
        options = options or {}
        for key in options:
            if key not in _RESET_OPTIONS:
                raise InputError(unknown("reset option", key, _RESET_OPTIONS))
        source = None
        if "rate" in options:
            source = self.source if options["rate"] is None else self.source.at_rate(options["rate"])
        return [Start(seed, source) for seed in _workload_seeds(options.get("workload_seed"), count)]

    def events(self) -> Events:
        self.require_loaded()
        tables = list(self.events_in(range(self.count)))
        if self._ended:
            joined = (np.concatenate(parts) for parts in zip(tables, *self._ended.values(), strict=True))
            tables = [table[table["env"].argsort(kind="stable")] for table in joined]
        return Events(*(table.view(np.recarray) for table in tables))

    def observe_all(self) -> np.ndarray:
        self.require_loaded()
        observations = self.empty_observations()
        for row, observation in enumerate(observations):
            self.observe(row, observation)
        return observations

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray], Sequence[int]]:
        """Step all. Returns observations, rewards, `info` by key, and the rows that are over or truncated."""
        count, indices = self.count, self._as_indices(actions)
        observations, rewards, elapsed = self.empty_observations(), np.empty(count), np.empty(count)
        statuses, self._ended = np.empty(count, np.int8), {}
        if self.reference:  # one at a time, since they share a fork, which takes far longer than the loop
            if not self.are_valid(indices):
                raise self.invalid_action(actions)
            flat = np.ravel_multi_index(tuple(indices.T), self.kind.action_sizes).tolist()
            results = map(self.step_row, range(count), flat, observations)
            costs, unusual = np.empty(count), count
            statuses[:], rewards[:], elapsed[:], costs[:] = zip(*results, strict=True)
        else:
            are_valid, unusual = self.step_together(indices, observations, rewards, elapsed, statuses)
            if not are_valid:
                raise self.invalid_action(actions)
            costs = -rewards
        self._steps += 1
        infos = {"elapsed": elapsed, "cost": costs}
        for part, (name, values) in enumerate(self._values.items()):
            infos[name] = values[indices[:, part]]
        if unusual == 0 and self._steps < self._deadline:
            return observations, rewards, infos, ()
        return observations, rewards, infos, self._stopped(statuses)

    def are_valid(self, indices: np.ndarray) -> bool:
        return bool(((indices >= 0) & (indices < self._choices)).all())

    def _stopped(self, statuses: np.ndarray) -> Sequence[int]:
        stopped = statuses == OVER
        if self.step_limit and self._steps >= self._deadline:
            stopped |= np.array(self._first_steps) <= self._steps - self.step_limit
            self._deadline = min(self._first_steps) + self.step_limit
        rows: list[int] = np.flatnonzero(stopped).tolist()
        return rows

    def require_loaded(self, row: int | None = None) -> None:
        if self.unready if row is None else row in self.unready:
            if any(self.resets[each] for each in self.unready):
                raise ResetNeeded("a reset or a step was interrupted, so the episode is lost; call reset()")
            raise ResetNeeded("the env has no episode yet; call reset() first")

    def invalid_action(self, action: Any) -> InputError:
        names, sizes = self.kind.action_names, self.kind.action_sizes
        ranges = ", ".join(f"{name} from 0 to {size - 1}" for name, size in zip(names, sizes, strict=True))
        each = f" for each of the {self.count} envs" if self.count > 1 else ""
        return InvalidActionError(
            f"invalid action {action!r:.200}: give whole-number indices ({ranges}){each}"
        )

    def _as_indices(self, actions: Any) -> np.ndarray:
        shape = self._action_shape
        if type(actions) is np.ndarray and actions.dtype is _INDEX and actions.shape == shape:
            return np.ascontiguousarray(actions)
        try:
            array = np.asarray(actions)
        except ValueError:
            raise self.invalid_action(actions) from None
        if array.shape != shape:
            if array.shape != shape[:1] or shape[1] > 1:
                raise self.invalid_action(actions)
            array = array.reshape(shape)
        if array.dtype.kind not in "iu" and (
            array.dtype.kind != "f" or not np.isin(array, range(max(self._choices))).all()
        ):
            raise self.invalid_action(actions)
        return np.ascontiguousarray(array, np.int64)


def _workload_seeds(seeds: Any, count: int) -> list[int | None]:
    if isinstance(seeds, np.ndarray) and seeds.ndim == 0:
        seeds = seeds.item()
    if not isinstance(seeds, list | tuple | range | np.ndarray):
        return [None if seeds is None else check_seed(seeds)] * count
    if len(seeds[: count + 1]) != count:  # a range may be too long even for `len`
        raise InputError(
            f"workload_seed must be one seed, or one for each of the {count} envs, not {seeds!r:.80}"
        )
    return [check_seed(seed) for seed in seeds]
