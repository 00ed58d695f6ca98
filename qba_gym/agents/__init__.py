"""Trained agents: load one (NumPy only), or train or export one (needs the `train` extra)."""

from collections.abc import Callable, Mapping
from typing import Any

from qba_gym._files import PathLike
from qba_gym.agents.export import save
from qba_gym.agents.store import load
from qba_gym.agents.training import require_train_extra
from qba_gym.envs.agent import Agent

__all__ = ["load", "make_vec_env", "save", "train", "validation_callback"]


def make_vec_env(
    env_id: str = "QBAServing-v0", n_envs: int = 1, seed: int | None = None, **keywords: Any
) -> Any:
    """A native SB3 `VecEnv`. The keywords are those of `gym.make`."""
    require_train_extra()
    from qba_gym.envs.sb3_vector import SchedulingVecEnv

    venv = SchedulingVecEnv(env_id, n_envs, keywords)
    if seed is not None:
        venv.seed(seed)
    return venv


def train(
    recipe: PathLike | None = None,
    *,
    out: PathLike,
    seed: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    metric: str | None = None,
    subject_to: Mapping[str, float] | None = None,
    resume: bool = False,
    **scenario: Any,
) -> Agent:
    """Train PPO into the new folder `out`, and return the checkpoint with the best validation `metric`.

    `recipe` is a TOML file, or "tune-k" (the default), "rollouts", "router", "specialist" or
    "slo-specialist". The other arguments override it. A trace without `parts` keeps its second half for
    testing. `resume=True` continues the run in `out` with the settings that it was started with.

    `subject_to` has limits as in `tune`, such as `{"max_wait": 30}`, which steer PPO and choose the
    checkpoint.

    It ends by printing the agent's results on the test seeds, and the `vllm serve` line for it.
    """
    require_train_extra()
    from qba_gym.agents.training.trainer import train_run

    changes = {"seed": seed, "steps": steps, "minutes": minutes, "metric": metric, "subject_to": subject_to}
    return train_run(recipe, out, resume, changes, scenario)


def validation_callback(
    every: int = 10_000,
    *,
    episodes: int = 20,
    baselines: Any = None,
    as_agent: Callable[[Any], Agent] | None = None,
    **scenario: Any,
) -> Any:
    """An SB3 callback that logs the model's cost on the validation seeds, and that of the baselines.

    It runs at the start, after every `every` steps and at the end. `baselines` are as in `evaluate`, and
    default to the paper's rules, or to two routers. The scenario is the training env's, with any keywords
    over it. `as_agent` makes an `Agent` of a model whose env cannot be read off,
    such as one with your own wrappers.

    The metrics are under `validation/`, with `cost_against/NAME` for each baseline.
    """
    require_train_extra()
    from qba_gym.agents.training.validation import ValidationCallback

    return ValidationCallback(every, episodes, baselines, as_agent, scenario)
