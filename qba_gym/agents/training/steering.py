"""Steering PPO towards `subject_to`: each limit charges steps for what they add to its metric.

The charge's weight is a Lagrange multiplier, which rises while validation finds the limit broken.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from stable_baselines3.common.vec_env import VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from qba_gym.engine import blame
from qba_gym.engine.metrics import split_tier_metric, untiered
from qba_gym.engine.simulator import Simulator
from qba_gym.envs.sb3_vector import SchedulingVecEnv
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.envs.shell import episodes_of
from qba_gym.scheduling.rules import LONG, SHORT

# A scheduler changes the time to a first token through the wait.
_TIMES = {"wait": blame.WAIT, "ttft": blame.WAIT, "latency": blame.LATENCY, "tpot": blame.TPOT}
_POWERS = {"mean": 1, "p50": 1, "p90": 2, "p99": 4, "max": 4}
_COUNTS = {
    **dict.fromkeys(("slo_attainment", "goodput"), blame.MISSED),
    **dict.fromkeys(("timeouts", "rejections", "lost_turns"), blame.DROPPED),
    "prefix_hit_rate": blame.UNCACHED,
}
# The server's own totals. The work is given, so more time lowers a rate, and more batches the utilization.
_TOTALS = {
    **{name: name for name in ("preemptions", "promotions", "batches", "kv_peak")},
    **{"kv_overflow_rate": "overflows", "utilization": "batches"},
    **dict.fromkeys(("throughput", "turns_per_hour"), "clock"),
}
_FIRST_WEIGHT = 0.5  # a charge's spread against the reward's
_GAIN, _RISE, _FALL = (
    10.0,
    (1.5, 4.0),
    (0.6, 1.0),
)  # a weight is multiplied by exp(gain × excess), within these
_HEAVIEST = 1000.0


class Steered(VecEnvWrapper):
    def __init__(self, venv: SchedulingVecEnv, limited: Iterable[str]) -> None:
        super().__init__(venv)
        episodes = episodes_of(venv)
        assert isinstance(episodes, ServerEpisodes)
        self.weights: Mapping[str, float] = {}
        self._charges = {name: _charges_for(name, episodes.simulator) for name in limited}
        self._squares, self._rewards_squared = dict.fromkeys(self._charges, 0.0), 0.0

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self._rewards_squared += rewards @ rewards
        for name, charge in self._charges.items():
            charges = np.where(dones, 0, charge().clip(0))  # a server's totals restart after the warm-up
            self._squares[name] += charges @ charges
            if self._squares[name]:
                unit = np.sqrt(self._rewards_squared / self._squares[name]) or 1.0
                rewards = rewards - self.weights.get(name, 0.0) * unit * charges
        return observations, rewards, dones, infos


def _charges_for(name: str, simulator: Simulator) -> Callable[[], np.ndarray]:
    metric, priority = untiered(name), tier[0] if (tier := split_tier_metric(name)) else blame.ANY
    if metric in _TOTALS:
        totals, before = simulator.running_totals(_TOTALS[metric]), np.zeros(simulator.count)

        def growth() -> np.ndarray:
            grown, before[:] = totals - before, totals
            return grown

        return growth
    if metric == "cost":
        parts = [blame.Charges(simulator, each, priority=priority) for each in blame.PARTS_OF_COST]
        return lambda: parts[0]() + parts[1]()
    if metric in _COUNTS:
        return blame.Charges(simulator, _COUNTS[metric], priority=priority)
    *kind, statistic, time = metric.split("_")
    true_class = {"short": SHORT, "long": LONG}[kind[0]] if kind else blame.ANY
    return blame.Charges(simulator, _TIMES[time], _POWERS[statistic], true_class, priority)


def reweighted(weights: Mapping[str, float], excesses: Mapping[str, float]) -> dict[str, float]:
    """A limit that has never been broken charges nothing."""
    changed = dict(weights)
    for name, excess in excesses.items():
        if name in weights:
            factor = np.exp(np.clip(_GAIN * excess, *np.log(_RISE if excess > 0 else _FALL)))
            changed[name] = min(weights[name] * float(factor), _HEAVIEST)
        elif excess > 0:
            changed[name] = _FIRST_WEIGHT
    return changed
