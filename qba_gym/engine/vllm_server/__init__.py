"""vLLM's scheduler and block pool. Importing this registers its functions with `engine/server.py`."""

from qba_gym.engine.vllm_server import batch, choosing, skipping  # noqa: F401
from qba_gym.engine.vllm_server.state import allocate

__all__ = ["allocate"]
