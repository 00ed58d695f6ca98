"""The private modules that pickles and env specs name, and that have moved since."""

import importlib
import importlib.machinery
import types
from typing import Any

_MOVED = {
    "baselines.paper_rules": "baselines.rules",
    "baselines.ranked": "baselines.rules",
    "envs.tune_k": "envs",
    "evaluation": "experiments",
    "evaluation.summary": "experiments.comparison",
    "scenario.combined": "scenario.resolving",
    "sweeps": "experiments",
    "sweeps.tuning": "experiments.tuning",
}


class MovedModules:
    """A finder and loader, which Python asks only for a module that it has not found."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_moved = name.startswith("qba_gym.") and name.removeprefix("qba_gym.") in _MOVED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        moved = importlib.import_module(f"qba_gym.{_MOVED[module.__name__.removeprefix('qba_gym.')]}")
        vars(module).update({name: value for name, value in vars(moved).items() if isinstance(value, type)})
