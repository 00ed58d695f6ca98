"""A baseline as the picks of one particular admission env."""

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from qba_gym._errors import InputError
from qba_gym._layers import layers_of
from qba_gym.baselines.binding import BoundBaseline, look_inside
from qba_gym.engine.simulator import Simulator
from qba_gym.engine.state import REJECTED
from qba_gym.scheduling import candidates
from qba_gym.scheduling.online import OnlineQueue
from qba_gym.scheduling.state import DECODING, FCFS, HRRN, PSF, PastWaits, RecentWaits, Setting, Terms

if TYPE_CHECKING:
    from qba_gym.envs.episodes import Episodes


class BoundRanking(BoundBaseline):
    """A rule whose pick follows from the observation alone."""

    def __init__(self, env: Any, name: str, setting: Setting) -> None:
        super().__init__(env, {"rule": name})
        self._setting, self._observation = setting, look_inside(env)[0].kind.observation

    def _slots(self, observations: np.ndarray) -> np.ndarray:
        layout, setting = self._observation, self._setting
        slots = observations[:, len(layout.context_names) :].reshape(len(observations), candidates.COUNT, -1)
        feature = dict(zip(layout.feature_names, np.moveaxis(slots, 2, 0).astype(float), strict=True))
        is_long = np.arange(candidates.COUNT) >= candidates.PER_CLASS
        waits, prompts = layout.waits(feature["wait"]), layout.prompts(feature["prompt"])
        if setting.rule == HRRN:
            scores = waits / prompts**setting.exponent * np.where(is_long, setting.long_weight, 1)
        else:
            scores = {FCFS: 0 * waits, PSF: 0 * waits - is_long}.get(setting.rule, -prompts)
        long_is_oldest = observations[:, [layout.context_names.index("long_is_oldest")]] > 0
        # The sort is stable, and each class's slots are in arrival order, so ties go to the oldest.
        return np.lexsort((is_long != long_is_oldest, -waits, -scores, feature["present"] == 0))[:, 0]


class BoundAging(BoundBaseline):
    """AA or QBA. The observation lacks their memory, so a queue of their own follows each episode."""

    def __init__(self, env: Any, name: str, setting: Setting) -> None:
        super().__init__(env, {"rule": name})
        if any("remotes" in vars(layer) or len(vars(layer).get("envs", ())) > 1 for layer in layers_of(env)):
            raise InputError(
                f"{name} follows the env's requests; bind it to one env or to a native vector env"
            )
        self._setting, self._episodes = setting, look_inside(env)[0]
        self._mirrors: dict[int, tuple[int, _Mirror]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_episodes": None, "_mirrors": {}}

    def _following(self, episodes: "Episodes") -> Self:
        follower = copy.copy(self)
        follower._episodes = episodes
        return follower

    def _slots(self, observations: np.ndarray) -> np.ndarray:
        episodes = self._episodes
        if episodes is None or not np.array_equal(observations, episodes.observe_all()):
            raise InputError(
                f"{self._rule} acts only on the latest observation of the env that it was bound to"
            )
        slots = []
        for row, resets in enumerate(episodes.resets):
            if row not in self._mirrors or self._mirrors[row][0] != resets:
                self._mirrors[row] = resets, _Mirror(self._setting, episodes.simulator, row)
            slots.append(candidates.PER_CLASS * self._mirrors[row][1].picks_long())
        return np.array(slots)


class _Mirror:
    """Tells a queue what a live server would have told it since the last pick."""

    def __init__(self, setting: Setting, simulator: Simulator, row: int) -> None:
        queues = simulator.sims.queue
        aging = RecentWaits(simulator.length) if isinstance(queues.aging, PastWaits) else queues.aging
        self._queue = OnlineQueue(setting, aging, Terms(*queues.state["terms"][row].tolist()))
        self._simulator, self._row = simulator, row
        self._handles: dict[int, int] = {}
        self._long_handles: set[int] = set()
        self._arrived = self._started = self._finished = 0
        self._batch = -1
        self._serving: set[int] = set()

    def picks_long(self) -> bool:
        """Both rules take the oldest request of a class."""
        simulator, row, queue, handles = self._simulator, self._row, self._queue, self._handles
        episode, order = simulator.sims.episode[row], simulator.sims.order[row]
        started = order["started"][self._started : episode["started"]].tolist()
        self._add_arrivals(max(started, default=-1) + 1)  # if others have acted in between
        for index in started:
            queue.start(handles[index])
        self._serving.update(started)
        requests, theirs = simulator.sims.requests[row], simulator.sims.queue
        entries = {index: theirs.entries[requests["handle"][index], row] for index in self._serving}
        batch = theirs.state["batch"][row]
        if self._batch != batch:
            for index in order["finished"][self._finished : episode["finished"]].tolist():
                self._add_arrivals(index + 1)
                if entries.pop(index, None) is not None and not np.isnan(requests["first_token"][index]):
                    self._set_decoding(index, True)
                if index in handles:
                    queue.remove(handles.pop(index))
                self._serving.discard(index)
            for index, entry in entries.items():  # as they stood when this batch began
                if not np.isnan(requests["first_token"][index]):
                    self._set_decoding(index, True)
                self._set_decoding(index, entry["stage"] == DECODING and entry["prompt_done_in"] != batch)
            self._add_arrivals(episode["arrived"])
            queue.begin_batch(simulator.clock(row))
        for index, entry in entries.items():
            self._set_decoding(index, entry["stage"] == DECODING)
        self._started, self._finished, self._batch = episode["started"], episode["finished"], batch
        return queue.peek() in self._long_handles

    def _set_decoding(self, index: int, is_decoding: bool) -> None:
        handle = self._handles[index]
        if is_decoding != (self._queue.entries["stage"][handle] == DECODING):
            (self._queue.prompt_done if is_decoding else self._queue.evict)(handle)

    def _add_arrivals(self, count: int) -> None:
        requests = self._simulator.sims.requests[self._row]
        for index in range(self._arrived, count):
            request = requests[index]
            if request["outcome"] == REJECTED:
                continue
            is_long = bool(request["predicted_class"])
            self._handles[index] = handle = self._queue.arrive(request["arrival"], request["prompt"], is_long)
            (self._long_handles.add if is_long else self._long_handles.discard)(handle)
        self._arrived = max(self._arrived, count)
