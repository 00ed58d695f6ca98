"""The four Gymnasium envs. Each one's docstring is its manual."""

import itertools
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded

from qba_gym.engine.advance import OVER, PAUSED, UNFINISHED
from qba_gym.engine.steps import ACT, CARRY_ON
from qba_gym.envs.kinds import ADMISSION, ROUTING, SERVING, TUNE_K
from qba_gym.envs.render import RENDER_MODES, check_render_mode, render
from qba_gym.envs.shell import PlainSpec, Shell, open_episodes
from qba_gym.scenario import Scenario


class SchedulingEnv(Shell, PlainSpec, gym.Env[np.ndarray, Any]):
    metadata: dict[str, Any] = {"render_modes": list(RENDER_MODES), "render_fps": 30}  # noqa: RUF012
    _env_id: ClassVar[str]

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        self.render_mode = check_render_mode(render_mode)
        self._episodes = episodes = open_episodes(self._env_id, 1, keywords)
        episodes.kind.warn_of_unused_options()
        self.observation_space = episodes.kind.observation_space()
        self.action_space = episodes.kind.action_space()
        self.observation_names: tuple[str, ...] = episodes.kind.observation_names
        self.scenario: Scenario = episodes.source.scenario
        self._observation_size = len(self.observation_names)
        # One lookup both validates an action and flattens it. It is empty while no episode runs.
        self._valid_actions: dict[Any, int] = {}
        self._all_actions: dict[Any, int] = {}
        for flat, parts in enumerate(itertools.product(*map(range, episodes.kind.action_sizes))):
            self._all_actions[parts] = flat
            if len(parts) == 1:
                self._all_actions[flat] = flat

    @property
    def view(self) -> Any:
        """A read-only picture of this moment, for your own rewards and features."""
        self._episodes.require_loaded(0)
        return self._episodes.view(0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        [start] = self._episodes.starts(options, 1)
        super().reset(seed=seed)
        self._episodes.streams[0] = self.np_random
        observation = np.empty(self._observation_size, np.float32)
        self._valid_actions = {}
        workload_seed = self._episodes.reset(0, observation, start).seed
        self._valid_actions = self._all_actions
        return observation, {"workload_seed": workload_seed}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        try:
            key = action.tolist() if type(action) is np.ndarray else action
            flat = self._valid_actions[tuple(key) if type(key) is list else key]
        except (KeyError, TypeError):
            raise self._refusal(action) from None
        observation = np.empty(self._observation_size, np.float32)
        episodes: Any = self._episodes  # only those on lone servers can be plain or unfinished
        try:
            if episodes.is_plain:
                status, reward, elapsed = episodes.step_one(episodes.packed, 0, ACT, flat, observation)
            else:
                status, reward, elapsed = episodes.step_row(0, flat, observation)
            if status == PAUSED:
                return observation, reward, False, False, {"elapsed": elapsed}
            if status == UNFINISHED:
                status, reward, elapsed = episodes.run(0, CARRY_ON, 0, observation)
            info: dict[str, Any] = {"elapsed": elapsed}
            if status == OVER:
                self._valid_actions = {}
                info["metrics"] = episodes.simulator.metrics(0)
        except BaseException:
            self._valid_actions = {}
            episodes.abandon()
            raise
        return observation, reward, status == OVER, False, info

    def render(self) -> Any:
        return render(self._episodes, 0, self.render_mode)

    def _refusal(self, action: Any) -> Exception:
        self._episodes.require_loaded(0)
        if not self._valid_actions:
            return ResetNeeded("the episode has ended; call reset() before the next step")
        return self._episodes.invalid_action(action)


class ServingEnv(SchedulingEnv):
    """An LLM server whose scheduling rule, quota k and aging quantile γ an agent sets as it runs.

    ## Action
    `MultiDiscrete([4, 10, 8])`: indices into the rules (FCFS, PSF, AA, QBA), `k_values` and
    `gamma_values`. `controls` keeps some of the three, in that order; one control gives `Discrete`.

    ## Observation
    24 float32 values in [0, 1], named by `observation_names`: each predicted class's queue, the KV
    cache, the running requests, the quota, the aging threshold and the arrival rate. None depends on a
    response length, a true class or an arrival that a real scheduler could not yet know.

    ## Reward
    Minus the cost accrued during the step. A request that waits w seconds costs w + α w², with α set by
    its true class, so an episode's return is −Σ cost. `info["elapsed"]` is the simulated time taken.

    ## Episode end
    It terminates when the last request finishes, with `info["metrics"]`. It is never truncated.

    ## Arguments
    - `scenario`, `workload`, `predictor`, `engine`, `objective`: the scenario.
    - `controls`: which of "rule", "k" and "gamma" the action sets (default: all).
    - `fixed`: the values of the others (default: `{"rule": "QBA", "k": 5, "gamma": 0.8}`).
    - `k_values`, `gamma_values`: the grids.
    - `step_on`: "batch" (default) makes a step one batch. "choice" holds the action until `hold`
      (default 4) more requests have started, both classes wait and admission is possible.
    - `observation`: "bounded", the default on the paper's server, or "scale_free", the default on
      vLLM's, whose 28 values are centred and suit any server. "tiers" puts four values about
      priorities before those.
    - `reference`: a baseline or its name. The reward is then what the step saved against that rule.
    - `render_mode`: "ansi" or "rgb_array".

    `reset(seed=s)` seeds a stream of training workloads; `reset(options={"workload_seed": 42})` picks one.
    """

    _env_id = SERVING


class TuneKEnv(ServingEnv):
    """QBAServing-v0, set up so that a stock learner can tune QBA's quota k.

    It has the same keywords, and these defaults: `controls=["k"]`, `step_on="choice"`,
    `observation="scale_free"` and `reference="qba"`.

    ## Action
    `Discrete(10)`: an index into `k_values`. It holds until four more requests have started and both
    predicted classes are waiting.

    ## Observation
    28 float32 values in [−5, 5], centred and with a spread near 1, named by `observation_names`.

    ## Reward
    How much cost the step saved against default QBA, and exactly 0 if it made the same choices. This is a
    training signal made with hindsight. The true result is in `info["metrics"]` when the episode ends.
    """

    _env_id = TUNE_K


class AdmissionEnv(SchedulingEnv):
    """An LLM server whose agent picks the request to admit next.

    ## Action
    `Discrete(16)`: a candidate. Slots 0–7 are predicted short and 8–15 predicted long. Each class offers
    its oldest request, then the next oldest with a strictly shorter prompt, and so on; a longer
    staircase is thinned and keeps both ends. An empty slot means the oldest request, and
    `action_masks()` marks the filled ones. A pick that does not fit in the KV cache ends the batch's
    admissions, as it does under every rule, and keeps waiting. `candidates="wide"` fills the empty slots
    with requests that look small for their wait.

    ## Observation
    Float32 values in [−5, 5], named by `observation_names`: the 28 of QBATuneK-v0, some on the batch
    being formed, and some for each candidate.

    ## Reward and episode end
    As in QBAServing-v0. A step lasts until the next pick, which may be in the same batch. With
    `step_on="choice"`, a pick that does not fit stands until it starts or another request arrives.

    ## Arguments
    `observation`, `reference`, `candidates`, `step_on`,
    `scenario`, `workload`, `predictor`, `engine`, `objective` and `render_mode`.
    """

    _env_id = ADMISSION

    def action_masks(self) -> np.ndarray:
        """Which slots hold a request."""
        return self._episodes.action_masks()[0]


class RoutingEnv(SchedulingEnv):
    """A fleet of LLM servers, whose agent picks the replica for each request as it arrives.

    ## Action
    `Discrete(fleet.replicas)`. Each replica orders its own queue by `fleet.scheduler`.

    ## Observation
    Float32 values in [−5, 5], named by `observation_names`: six on the request and the whole fleet, and then
    nine for each replica, most of them against the mean of all. They hold only what a router can know: its
    own dispatches, first tokens and ends, the caches' contents, and statistics that are scraped every 50 ms.

    ## Reward
    What the choice saved against that of the `reference` router, by default "least-delay". With
    `reference=None` it is minus the cost that the router heard of in the step, so the return is −Σ cost.

    ## Episode end
    A step lasts until the next arrival, and the last until every request has left. The episode then
    terminates, with `info["metrics"]`.

    ## Arguments
    `reference`, `scenario`, `workload`, `predictor`, `engine`, `objective`, `fleet` and `render_mode`.
    Without a `scenario` or a `fleet`, it is the preset "paper-fleet".
    """

    _env_id = ROUTING

    def action_masks(self) -> np.ndarray:
        """Every replica can be picked."""
        return self._episodes.action_masks()[0]
