"""A baseline as the actions of one particular env."""

import copy
from typing import Any, Self

import gymnasium as gym
import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines import AA, QBA, Deadline, LeastWork, Pinning, Priority, SessionCap, ShortestPredicted
from qba_gym.baselines.base import Baseline, ByClass, setting_of
from qba_gym.baselines.routers import Router
from qba_gym.baselines.running import check_labels, check_lengths, check_scenario
from qba_gym.envs.episodes import Episodes
from qba_gym.envs.fleet_episodes import FleetEpisodes, Shadow
from qba_gym.envs.kinds import Serving
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.envs.wrappers import GridAction
from qba_gym.scheduling import candidates, rules
from qba_gym.scheduling.state import MAX_ADVISERS


def bind(episodes: Episodes, baseline: Baseline, layers: list[Any]) -> "BoundBaseline":
    """`layers` are the env that the user gave, and all inside it."""
    name = type(baseline).__name__
    if isinstance(episodes, FleetEpisodes) and isinstance(baseline, Router):
        return _BoundRouter(episodes, layers, baseline)
    if not isinstance(episodes, ServerEpisodes):
        raise InputError(
            f"{name} is a scheduler, and this env routes; set fleet.scheduler to it, and bind a router"
        )
    if isinstance(baseline, Router):
        raise InputError(f"{name} is a router; bind it to QBARouting-v0, or pass it to qba_gym.simulate")
    kind = episodes.kind
    check_labels(baseline, episodes.source.scenario)
    if isinstance(baseline, Priority | Pinning | SessionCap) or baseline.oracle:
        raise InputError(
            f"no env's actions can express {name}; pass it to qba_gym.simulate or qba_gym.evaluate instead"
        )
    if isinstance(kind, Serving):
        if rules.ranks(setting_of(baseline).rule):
            raise InputError(
                f"{kind.env_id} cannot express {name}; bind it to QBAAdmission-v0, or pass it to "
                "qba_gym.simulate"
            )
        rule = rules.PAPER_RULE_NAMES[setting_of(baseline).rule]
        indices = kind.controls.action_for({"rule": rule, **vars(baseline)})
        return _BoundSetting(episodes, layers, indices[0] if len(indices) == 1 else indices)
    scenario = episodes.source.scenario
    if (
        isinstance(baseline, ByClass)
        and scenario.predictor.long_by == "cache"
        and scenario.engine.protect_cache
    ):
        raise InputError(
            f"{name} holds requests back to protect the cache, which no pick can express; pass it to "
            "qba_gym.simulate, or set engine.protect_cache to 0"
        )
    _refuse_changed_observations(name, episodes, layers)
    if isinstance(baseline, LeastWork | Deadline | ShortestPredicted):
        check_scenario(baseline, scenario)
        check_lengths(baseline, episodes.source.has_lengths)
        return _BoundFavourite(episodes, layers, baseline)
    return (_BoundAging if isinstance(baseline, AA | QBA) else _BoundRanking)(episodes, layers, baseline)


def _refuse_changed_observations(name: str, episodes: Episodes, layers: list[Any]) -> None:
    if any(map(_changes_observations, layers)):
        env_id = episodes.kind.env_id
        raise InputError(f"{name} reads {env_id}'s own observation; remove the wrapper that changes it")


def _changes_observations(layer: Any) -> bool:
    is_wrapper = isinstance(layer, gym.ObservationWrapper | gym.vector.VectorObservationWrapper)
    return is_wrapper or bool(vars(layer).get("norm_obs")) or "stacked_obs" in vars(layer)


class BoundBaseline:
    """Has SB3's `predict`, for `env.step` and `evaluate_policy`."""

    def __init__(self, episodes: Episodes, layers: list[Any]) -> None:
        self._wrappers: list[GridAction] = []  # innermost first
        for layer in layers:
            if isinstance(layer, GridAction):
                self._wrappers.insert(0, layer)
            elif isinstance(layer, gym.ActionWrapper | gym.vector.VectorActionWrapper):
                raise InputError(
                    f"cannot tell what actions mean through {type(layer).__name__}; bind to the env inside it"
                )
        self.acts_in = episodes.kind.env_id, episodes.kind.options, [*map(type, self._wrappers)]
        space = getattr(layers[0], "single_observation_space", layers[0].observation_space)
        self._observation_rank = max(len(space.shape or ()), 1)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        sample = np.asarray(
            next(iter(observation.values())) if isinstance(observation, dict) else observation
        )
        is_batch = sample.ndim > self._observation_rank
        actions = self._actions(sample if is_batch else sample[None])
        return (actions if is_batch else np.asarray(actions[0])), state

    def _actions(self, observations: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _wrap(self, action: Any) -> np.ndarray:
        for wrapper in self._wrappers:
            action = wrapper.reverse_action(action)
        return np.asarray(action)


class _BoundSetting(BoundBaseline):
    def __init__(self, episodes: Episodes, layers: list[Any], action: Any) -> None:
        super().__init__(episodes, layers)
        self._action = self._wrap(action)

    def _actions(self, observations: np.ndarray) -> np.ndarray:
        return self._action[None].repeat(len(observations), 0)


class _BoundRanking(BoundBaseline):
    """A rule whose pick follows from the observation alone."""

    def __init__(self, episodes: ServerEpisodes, layers: list[Any], baseline: Baseline) -> None:
        super().__init__(episodes, layers)
        self._setting, self._observation = setting_of(baseline), episodes.kind.observation

    def _actions(self, observations: np.ndarray) -> np.ndarray:
        layout, setting = self._observation, self._setting
        slots = observations[:, len(layout.context_names) :].reshape(len(observations), candidates.COUNT, -1)
        feature = dict(zip(layout.feature_names, np.moveaxis(slots, 2, 0).astype(float), strict=True))
        is_long = np.arange(candidates.COUNT) >= candidates.PER_CLASS
        waits, prompts = layout.waits(feature["wait"]), layout.prompts(feature["prompt"])
        if setting.rule == rules.HRRN:
            scores = waits / prompts**setting.exponent * np.where(is_long, setting.long_weight, 1)
        else:
            scores = {rules.FCFS: 0 * waits, rules.PSF: 0 * waits - is_long}.get(setting.rule, -prompts)
        long_is_oldest = observations[:, [layout.context_names.index("long_is_oldest")]] > 0
        # The sort is stable, and each class's slots are in arrival order, so ties go to the oldest.
        order = np.lexsort((is_long != long_is_oldest, -waits, -scores, feature["present"] == 0))
        return np.array([self._wrap(slot) for slot in order[:, 0]])


class Follower(BoundBaseline):
    """A rule that knows more than the observation holds, and so asks the env itself."""

    def __init__(self, episodes: Episodes, layers: list[Any], baseline: Baseline) -> None:
        super().__init__(episodes, layers)
        self._name, self._baseline = type(baseline).__name__, baseline
        self._episodes: Any = episodes
        if any("remotes" in vars(layer) or len(vars(layer).get("envs", ())) > 1 for layer in layers):
            raise InputError(
                f"{self._name} follows the env's requests; bind it to one env or to a native vector env"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_episodes": None}

    def following(self, episodes: Episodes) -> Self:
        follower = copy.copy(self)
        follower._episodes = episodes
        return follower

    def _actions(self, observations: np.ndarray) -> np.ndarray:
        episodes = self._episodes
        if episodes is None:
            raise InputError(f"a copy of a bound {self._name} has no env; bind the rule again")
        if not np.array_equal(observations, episodes.observe_all()):
            raise InputError(
                f"{self._name} acts only on the latest observation of the env that it was bound to"
            )
        return np.array([self._wrap(slot) for slot in self._slots(episodes)])

    def _slots(self, episodes: Any) -> list[int]:
        raise NotImplementedError


class _BoundAging(Follower):
    """AA or QBA, whose memory the env's queue keeps."""

    def _slots(self, episodes: ServerEpisodes) -> list[int]:
        setting = setting_of(self._baseline)
        classes = [episodes.simulator.advised_class(row, setting) for row in range(episodes.count)]
        if -1 in classes:
            raise InputError(f"an episode can follow {MAX_ADVISERS} bound AA and QBA rules; ask fewer")
        return [candidates.PER_CLASS * each for each in classes]


class _BoundFavourite(Follower):
    """A rule that reads more of the candidates than the observation shows."""

    def _slots(self, episodes: ServerEpisodes) -> list[int]:
        settings = np.array([setting_of(self._baseline)] * 2, rules.SETTING)
        return [episodes.best_slot(row, settings) for row in range(episodes.count)]


class _BoundRouter(Follower):
    def __init__(self, episodes: FleetEpisodes, layers: list[Any], router: Router) -> None:
        super().__init__(episodes, layers, router)
        _refuse_changed_observations(self._name, episodes, layers)
        self._router = router
        self._shadow: Shadow | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shadow": None}  # `following` copies through this too

    def _slots(self, episodes: FleetEpisodes) -> list[int]:
        self._shadow = self._shadow or Shadow(self._router, episodes)
        return [self._shadow.advice(episodes.simulator, row) for row in range(episodes.count)]
