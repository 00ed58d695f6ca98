"""QBAAdmission-v0."""

import numpy as np

from qba_gym.envs.base import SchedulingEnv
from qba_gym.envs.kinds import ADMISSION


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
