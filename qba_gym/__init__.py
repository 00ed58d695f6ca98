"""Gymnasium environments for request scheduling in LLM serving. Importing this registers them."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from qba_gym import agents, baselines, envs, scenario, surrogate
    from qba_gym.calibration.measured_run import calibrate
    from qba_gym.evaluation.capacity import capacity
    from qba_gym.evaluation.comparison import compare
    from qba_gym.evaluation.simulation import evaluate, simulate
    from qba_gym.policies.agent import Agent
    from qba_gym.sweeps.grid import sweep
    from qba_gym.sweeps.tuning import tune
    from qba_gym.workloads.traces.errors import TraceError
    from qba_gym.workloads.traces.load import load_trace

__version__ = "0.1.0"
__all__ = [
    "Agent",
    "TraceError",
    "agents",
    "baselines",
    "calibrate",
    "capacity",
    "compare",
    "envs",
    "evaluate",
    "load_trace",
    "scenario",
    "simulate",
    "surrogate",
    "sweep",
    "tune",
]

# Loaded on first use, so that a training script does not wait for pandas and SciPy.
_MODULES = {
    "agents": "agents",
    "baselines": "baselines",
    "envs": "envs",
    "scenario": "scenario",
    "surrogate": "surrogate",
}
_HOMES = {
    "Agent": "policies.agent",
    "TraceError": "workloads.traces.errors",
    "calibrate": "calibration.measured_run",
    "capacity": "evaluation.capacity",
    "compare": "evaluation.comparison",
    "evaluate": "evaluation.simulation",
    "load_trace": "workloads.traces.load",
    "simulate": "evaluation.simulation",
    "sweep": "sweeps.grid",
    "tune": "sweeps.tuning",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"qba_gym.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"qba_gym.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'qba_gym' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


for _name in ("Serving", "Admission"):
    gymnasium.register(
        f"QBA{_name}-v0",
        entry_point=f"qba_gym.envs:{_name}Env",
        vector_entry_point=f"qba_gym.envs.vector:make_{_name.lower()}",
        # The envs check their own order and actions, and each wrapper would cost a tenth of a step.
        order_enforce=False,
        disable_env_checker=True,
    )
