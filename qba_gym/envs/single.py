"""The four Gymnasium envs. Each one's docstring is its manual."""

import itertools
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded

from qba_gym.engine.advance import OVER, UNFINISHED
from qba_gym.engine.steps import ACT, CARRY_ON
from qba_gym.envs.kinds import ADMISSION, ROUTING, SERVING, TUNE_K
from qba_gym.envs.shell import Shell


class SchedulingEnv(Shell, gym.Env[np.ndarray, Any]):
    _env_id: ClassVar[str]

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        self._open(self._env_id, 1, {**keywords, "render_mode": render_mode})
        kind = self._episodes.kind
        self.observation_space, self.action_space = kind.observation_space(), kind.action_space()
        self._observation_size = len(self.observation_names)
        # One lookup both validates an action and flattens it. It is empty while no episode runs.
        self._valid_actions: dict[Any, int] = {}
        self._all_actions: dict[Any, int] = {}
        self._chosen = self._list_chosen()
        for flat, parts in enumerate(itertools.product(*map(range, kind.action_sizes))):
            self._all_actions[parts] = flat
            if len(parts) == 1:
                self._all_actions[flat] = flat

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_chosen": None}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        self._chosen = self._list_chosen()

    def _list_chosen(self) -> list[dict[str, Any]]:
        """What each flattened action's `info` begins with."""
        values = self._episodes.kind.action_values
        return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]

    @property
    def view(self) -> Any:
        """A read-only picture of this moment, for your own rewards and features."""
        return self._view(0)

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
                status, reward, elapsed = episodes.step_one(episodes.address, 0, ACT, flat, observation)
                if status == UNFINISHED:
                    status, reward, elapsed = episodes.run(0, CARRY_ON, 0, observation)
                cost = -reward
            else:
                status, reward, elapsed, cost = episodes.step_row(0, flat, observation)
            info = self._chosen[flat].copy()
            info["elapsed"], info["cost"] = elapsed, cost
            if status == OVER:
                self._valid_actions = {}
                info["metrics"] = episodes.simulator.metrics(0)
        except BaseException as error:
            self._valid_actions = {}
            episodes.abandon_after(error)
            raise
        return observation, reward, status == OVER, False, info

    def render(self) -> Any:
        return self._frame(0)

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
    On the paper's server it is the bounded one below: each value is x / (x + scale), with the scales in
    `scheduling/observing.py`. On vLLM's server it is that of QBATuneK-v0. Classes are the predicted ones,
    and no value depends on a true class or a future arrival.

    | Index | Name                                | Meaning                                               |
    |-------|-------------------------------------|-------------------------------------------------------|
    | 0, 5  | short_waiting, long_waiting         | the requests of each class that wait                  |
    | 1, 6  | short_head_wait, long_head_wait     | the wait of its oldest request                        |
    | 2, 7  | short_mean_wait, long_mean_wait     | its mean wait                                         |
    | 3, 8  | short_head_prompt, long_head_prompt | the prompt of its oldest request                      |
    | 4, 9  | short_mean_prompt, long_mean_prompt | its mean prompt                                       |
    | 10    | long_next_prompt                    | the prompt of the second oldest long request          |
    | 11    | kv_share                            | the share of the KV cache in use                      |
    | 12    | running_share                       | the running requests, against their limit             |
    | 13    | running_long                        | the long requests that are decoding                   |
    | 14    | running_prompt_share                | the share of the cache that decoding prompts fill     |
    | 15    | prefill_left                        | the tokens left of prompts that are partly processed  |
    | 16    | evicted                             | the preempted requests that wait to resume            |
    | 17    | quota                               | the short requests that QBA has counted towards k     |
    | 18    | debt                                | whether QBA owes a long request a promotion           |
    | 19    | aging_threshold                     | the wait above which a long request can be promoted   |
    | 20    | long_head_aged                      | whether the oldest long request has waited that long  |
    | 21    | recent_rate                         | the rate of the last 32 arrivals                      |
    | 22    | slow_rate                           | the rate of the last 512 arrivals                     |
    | 23    | long_share                          | the share of all arrivals that were long              |

    ## Reward
    Minus the cost accrued during the step, so an episode's return is −Σ cost. By default a request that
    waits w seconds costs w + α w², with α set by its true class. `info` has that `cost`, the simulated
    time `elapsed`, and the values that the action chose.

    ## Episode end
    It terminates when the last request finishes, with `info["metrics"]`. Only `max_episode_steps` truncates.

    ## Arguments
    - `scenario`, `workload`, `predictor`, `engine`, `objective`: the scenario. The default is "paper-hard",
      whose KV limit is enforced; a trace with no server runs on a measured vLLM server.
    - `controls`: which of "rule", "k" and "gamma" the action sets (default: all).
    - `fixed`: the values of the others (default: `{"rule": "QBA", "k": 5, "gamma": 0.8}`).
    - `k_values`, `gamma_values`: the grids.
    - `step_on`: "batch" (default) makes a step one batch. "choice" holds the action until `hold`
      (default 4) more requests have started, both classes wait and admission is possible.
    - `observation`: "bounded", "scale_free", "cache", or "tiers", which adds four values about priorities.
    - `reference`: a baseline or its name. The reward is then what the step saved against that rule.
    - `render_mode`: "ansi" or "rgb_array".

    `reset(seed=s)` seeds a stream of training workloads; `reset(options={"workload_seed": 42})` picks one.
    """

    _env_id = SERVING


class TuneKEnv(ServingEnv):
    """QBAServing-v0, set up so that a stock learner can tune QBA's quota k.

    It has the same keywords, and these defaults: `controls=["k"]`, `step_on="choice"`,
    `observation="scale_free"` and `reference="qba"`. Under classes by cache, as on sessions, the observation
    is "cache", which the second table shows, and k has nine values from 1 to 1,000.

    ## Action
    `Discrete(10)`: an index into `k_values`. It holds until four more requests have started and both
    predicted classes are waiting.

    ## Observation
    The scale-free one: values in [−5, 5], centred and with a spread near 1. Times are counted in mean gaps
    between arrivals, and lengths against recent ones, by the formulas in `scheduling/scale_free.py`.

    | Index | Name                                      | Meaning                                            |
    |-------|-------------------------------------------|----------------------------------------------------|
    | 0, 7  | short_waiting, long_waiting               | the requests of each predicted class that wait     |
    | 1, 8  | short_head_wait, long_head_wait           | the wait of its oldest request                     |
    | 2, 9  | short_mean_wait, long_mean_wait           | its mean wait                                      |
    | 3, 10 | short_head_prompt, long_head_prompt       | the prompt of its oldest request                   |
    | 4, 11 | short_mean_prompt, long_mean_prompt       | its mean prompt                                    |
    | 5, 12 | short_head_predicted, long_head_predicted | the oldest one's predicted response, or 0          |
    | 6, 13 | short_head_late, long_head_late           | how near the oldest is to a TTFT limit, or 0       |
    | 14    | long_next_prompt                          | the prompt of the second oldest long request       |
    | 15    | long_over_short_wait                      | the oldest long wait against the oldest short one  |
    | 16    | long_over_threshold                       | the oldest long wait against the aging threshold   |
    | 17    | aging_threshold                           | the wait above which a long one can be promoted    |
    | 18    | quota                                     | the short requests that QBA has counted towards k  |
    | 19    | debt                                      | whether QBA owes a long request a promotion        |
    | 20    | kv_share                                  | the KV in use, against what admission allows       |
    | 21    | running_share                             | the running requests, against their limit          |
    | 22    | running_long_share                        | the share of those that are long and decoding      |
    | 23    | running_prompt_share                      | the share of the KV in use that their prompts fill |
    | 24    | prefill_left                              | what is left of partly processed prompts           |
    | 25    | evicted                                   | the preempted requests that wait to resume         |
    | 26    | recent_rate                               | the rate of the last 32 arrivals against the usual |
    | 27    | long_share                                | the share of all arrivals that were long           |

    | Index | Name                                | Meaning                                                  |
    |-------|-------------------------------------|----------------------------------------------------------|
    | 0, 2  | short_waiting, long_waiting         | the requests of each class that wait                     |
    | 1, 3  | short_head_wait, long_head_wait     | the wait of its oldest request, in seconds               |
    | 4, 5  | long_mean_wait, long_prompts        | the long ones' mean wait, and their prompts together     |
    | 6     | long_head_uncached                  | what the oldest long request would have to compute       |
    | 7     | age_overwritten                     | how long ago the last block that it would take was freed |
    | 8, 9  | long_head_fits, long_head_aged      | whether it fits, and whether it can be promoted          |
    | 10    | quota                               | the short requests that QBA has counted towards k        |
    | 11    | debt                                | whether QBA owes a long request a promotion              |
    | 12    | kv_share                            | the share of the KV cache in use                         |
    | 13    | oldest_block_age                    | how long ago the next block to be taken was freed        |
    | 14    | running                             | the running requests                                     |
    | 15    | prefill_left                        | what is left of partly processed prompts                 |
    | 16    | typical_prompt                      | a recent prompt, against the cache                       |
    | 17    | mean_gap                            | the usual seconds between arrivals                       |
    | 18    | recent_rate                         | the rate of the last 32 arrivals against the usual       |
    | 19    | long_lately                         | the share of recent arrivals that were long              |

    ## Reward
    How much cost the step saved against default QBA, and exactly 0 if it made the same choices. This is a
    training signal made with hindsight. The true result is in `info["metrics"]` when the episode ends.
    """

    _env_id = TUNE_K


class AdmissionEnv(SchedulingEnv):
    """An LLM server whose agent picks the request to admit next.

    ## Action
    `Discrete(16)`: a candidate. Slots 0–7 are predicted short and 8–15 predicted long. Each class offers
    its oldest request, then the next oldest with a strictly shorter prompt, and so on; if that makes over
    eight, they are thinned and keep both ends. An empty slot means the oldest request, and `action_masks()`
    marks the filled ones. A pick that does not fit in the KV cache ends the batch's admissions, as it does
    under every rule, and keeps waiting. `candidates="wide"` fills the empty slots with requests that look
    small for their wait.

    ## Observation
    160 values in [−5, 5]. The first 28 are those of QBATuneK-v0, and N is a slot from 0 to 15.

    | Index   | Name                   | Meaning                                                        |
    |---------|------------------------|----------------------------------------------------------------|
    | 28      | prefill_budget         | the token budget left in the batch being formed                |
    | 29      | kv_room                | the KV that is neither in use nor promised to that batch       |
    | 30      | long_is_oldest         | whether the oldest waiting request is long                     |
    | 31      | backlog                | the prefill that can still be in time for a TTFT limit, or 0   |
    | 32 + 8N | slotN_present          | 1 if the slot holds a request; an empty slot's values are 0    |
    | 33 + 8N | slotN_predicted_long   | its predicted class                                            |
    | 34 + 8N | slotN_wait             | its wait                                                       |
    | 35 + 8N | slotN_prompt           | its prompt                                                     |
    | 36 + 8N | slotN_predicted_tokens | its predicted response, or 0                                   |
    | 37 + 8N | slotN_fits             | whether it would fit in the KV cache                           |
    | 38 + 8N | slotN_late             | how near it is to a TTFT limit, or 0                           |
    | 39 + 8N | slotN_cached           | the share of its prompt that is cached                         |

    ## Reward and episode end
    As in QBAServing-v0. A step lasts until the next pick, which may be in the same batch. With
    `step_on="choice"`, a pick that does not fit stands until it starts or another request arrives.

    ## Arguments
    `candidates`, `step_on`, `reference`, `render_mode` and the scenario's, as in QBAServing-v0.
    `observation` is "scale_free" (default), "tiers", "forecast" or "bounded".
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
    Values in [−5, 5] that a router can know: its own dispatches, first tokens and ends, the caches' contents,
    and statistics that are scraped every 50 ms. N is a replica, and ± means against the mean of all.

    | Index   | Name                | Meaning                                                           |
    |---------|---------------------|-------------------------------------------------------------------|
    | 0       | prompt              | the request's prompt, against recent ones                         |
    | 1       | predicted_tokens    | its predicted response, or 0                                      |
    | 2       | mean_in_flight      | the requests in flight on the average replica                     |
    | 3       | mean_prefill        | the prompt tokens that the average replica has yet to process     |
    | 4       | mean_kv             | the share of its KV cache that prompts in flight fill             |
    | 5       | prefill_over_decode | a typical request's time in prefill against that in decoding      |
    | 6 + 9N  | replicaN_present    | always 1                                                          |
    | 7 + 9N  | replicaN_in_flight  | ± its requests in flight                                          |
    | 8 + 9N  | replicaN_prefill    | ± the prompt tokens that it would have to process, with this one  |
    | 9 + 9N  | replicaN_uncached   | ± the tokens of this prompt that it has not cached                |
    | 10 + 9N | replicaN_held       | ± the tokens of its prompts in flight, with this one              |
    | 11 + 9N | replicaN_waiting    | ± its queue at the last scrape, and what was sent there since     |
    | 12 + 9N | replicaN_kv_share   | ± the share of its KV cache in use at the last scrape             |
    | 13 + 9N | replicaN_overfill   | how full its KV cache would be with this request                  |
    | 14 + 9N | replicaN_late       | how near the first token would be to a TTFT limit there, or 0     |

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
