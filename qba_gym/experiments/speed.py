"""Speed, against CartPole in the same run so that the machine cancels out."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from qba_gym._display import progress_bar
from qba_gym.baselines import QBA
from qba_gym.envs.kinds import ADMISSION, SERVING, TUNE_K
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.envs.shell import open_episodes
from qba_gym.experiments.evaluation import simulate

_CARTPOLE = "CartPole-v1"
_ACTIONS, _ROUNDS = 1000, 10
_WARM_START = (
    f"import gymnasium as gym; env = gym.make('qba_gym:{SERVING}'); env.reset(); "
    "env.step(env.action_space.sample())"
)

Work = Callable[[], int]  # does a little, and returns how much


def bench(seconds: float) -> dict[str, float]:
    """Rates per second, each measured for about `seconds` under random actions, resets included."""
    seeds = itertools.count(42)
    contenders: dict[str, Work] = {
        "cartpole_steps": _stepper(_CARTPOLE),
        "serving_steps": _stepper(SERVING),
        "admission_steps": _stepper(ADMISSION),
        "tune_k_steps": _stepper(TUNE_K),
        "cartpole_vector_steps": _vector_stepper(_CARTPOLE, 64),
        "serving_vector_steps": _vector_stepper(SERVING, 64),
        "cartpole_1024_steps": _vector_stepper(_CARTPOLE, 1024),
        "serving_1024_steps": _vector_stepper(SERVING, 1024),
        "simulate_batches": lambda: int(simulate(QBA(), seed=next(seeds)).metrics["batches"]),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    with progress_bar("measuring", _ROUNDS) as bar:
        for work in contenders.values():
            work()
        for _ in range(_ROUNDS):  # taking turns spreads any disturbance over all of them
            for name, work in contenders.items():
                rates[name].append(_rate(work, seconds / _ROUNDS))
            bar.advance()
    figures = {name: float(np.median(values)) for name, values in rates.items()}
    return figures | {"warm_start_seconds": _warm_start(), "bytes_per_request": _bytes_per_request()}


def _rate(work: Work, seconds: float) -> float:
    done, began = 0, time.perf_counter()
    while done == 0 or time.perf_counter() - began < seconds:
        done += work()
    return done / (time.perf_counter() - began)


def _random_actions(env: Any) -> list[Any]:
    env.reset(seed=0)
    env.action_space.seed(0)
    return [env.action_space.sample() for _ in range(_ACTIONS)]


def _stepper(env_id: str) -> Work:
    env = gym.make(env_id)
    actions = _random_actions(env)

    def work() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(actions)

    return work


def _vector_stepper(env_id: str, count: int) -> Work:
    envs = gym.make_vec(env_id, num_envs=count, vectorization_mode="vector_entry_point")
    actions = _random_actions(envs)

    def work() -> int:
        for action in actions:
            envs.step(action)
        return len(actions) * count

    return work


def _warm_start() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", _WARM_START], check=True)
    return time.perf_counter() - began


def _bytes_per_request() -> float:
    episodes = open_episodes(SERVING, 1, {})
    assert isinstance(episodes, ServerEpisodes)
    return episodes.simulator.nbytes / episodes.source.episode_length
