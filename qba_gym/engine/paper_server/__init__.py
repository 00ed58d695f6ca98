"""The paper's server. Importing this registers its functions with `engine/server.py`."""

from qba_gym.engine.paper_server import batch, coasting  # noqa: F401
from qba_gym.engine.paper_server.state import allocate

__all__ = ["allocate"]
