"""The paper's server. Importing this registers its functions with `engine/server.py`."""

from qba_gym.engine.paper import batch, coasting  # noqa: F401
from qba_gym.engine.paper.state import allocate

__all__ = ["allocate"]
