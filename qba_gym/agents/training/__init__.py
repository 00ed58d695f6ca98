"""Our own trainer. All but this file need the `train` extra."""

import importlib.util

from qba_gym._checks import MissingExtraError


def require_train_extra() -> None:
    missing = [
        name for name in ("stable_baselines3", "torch", "tensorboard") if not importlib.util.find_spec(name)
    ]
    if missing:
        raise MissingExtraError(
            f"training needs {', '.join(missing)}; in the qba-gym folder, run: pip install '.[train]'"
        )
