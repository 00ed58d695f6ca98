"""A baseline as the picks of one particular admission env."""

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from qba_gym._errors import InputError
from qba_gym._layers import layers_of
from qba_gym.baselines.binding import BoundBaseline, look_inside
from qba_gym.engine.simulator import Simulator
from qba_gym.scheduling import candidates
from qba_gym.scheduling.online import OnlineQueue
from qba_gym.scheduling.state import FCFS, HRRN, PSF, PastWaits, RecentWaits, Setting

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
        aging = simulator.sims.queue.aging
        self._queue = OnlineQueue(
            setting, RecentWaits(simulator.length) if isinstance(aging, PastWaits) else aging
        )
        self._simulator, self._row = simulator, row
        self._handles: dict[int, int] = {}
        self._long_handles: set[int] = set()
        self._arrived = self._started = self._finished = 0
        self._batch = -1

    def picks_long(self) -> bool:
        """Both rules take the oldest request of a class."""
        simulator, row, queue, handles = self._simulator, self._row, self._queue, self._handles
        episode, order = simulator.sims.episode[row], simulator.sims.order[row]
        started = order["started"][self._started : episode["started"]].tolist()
        self._add_arrivals(max(started, default=-1) + 1)  # if others have acted in between
        for index in started:
            queue.start(handles[index])
        prefilling = set(started)
        if self._batch != episode["batches"]:
            resumed = set(simulator.unfinished(row)[simulator.status(row).decoding :].tolist())
            for index in prefilling - resumed:
                queue.prompt_done(handles[index])
            for index in order["finished"][self._finished : episode["finished"]].tolist():
                queue.remove(handles.pop(index))
            for index in resumed:
                queue.evict(handles[index])
            self._add_arrivals(episode["arrived"])
            queue.begin_batch(simulator.clock(row))
            prefilling = resumed
        for index in prefilling:  # a pick is asked for only once every started prompt is done
            queue.prompt_done(handles[index])
        self._started, self._finished, self._batch = (
            episode["started"],
            episode["finished"],
            episode["batches"],
        )
        return queue.peek() in self._long_handles

    def _add_arrivals(self, count: int) -> None:
        requests = self._simulator.sims.requests[self._row]
        for index in range(self._arrived, count):
            request = requests[index]
            is_long = bool(request["predicted_class"])
            self._handles[index] = handle = self._queue.arrive(request["arrival"], request["prompt"], is_long)
            (self._long_handles.add if is_long else self._long_handles.discard)(handle)
        self._arrived = max(self._arrived, count)
