"""QBATuneK-v0."""

from qba_gym.envs.kinds import TUNE_K
from qba_gym.envs.serving import ServingEnv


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
