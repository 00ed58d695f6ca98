"""QBARouting-v0."""

import numpy as np

from qba_gym.envs.base import SchedulingEnv
from qba_gym.envs.kinds import ROUTING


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
