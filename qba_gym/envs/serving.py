"""QBAServing-v0."""

from qba_gym.envs.base import SchedulingEnv
from qba_gym.envs.kinds import SERVING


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
