"""Gymnasium environments for request scheduling in LLM serving. Importing this registers them."""

import sys

import gymnasium
import lazy_loader

from qba_gym.stored.modules import MovedModules

__version__ = "0.4.0"

# The exports are listed in __init__.pyi. They load on first use, so that a training script does not wait
# for pandas and SciPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

sys.meta_path.append(MovedModules())
for _name in ("Serving", "Admission", "TuneK", "Routing"):
    gymnasium.register(
        f"QBA{_name}-v0",
        entry_point=f"qba_gym.envs:{_name}Env",
        vector_entry_point=f"qba_gym.envs.vector:make_{_name.lower()}",
        # The envs check their own order and actions, and each wrapper would cost a tenth of a step.
        order_enforce=False,
        disable_env_checker=True,
    )
