"""Which requests are long, by their rank among those that arrived lately."""

from typing import Any

import numpy as np

from qba_gym._compile import inlined, rarely_called
from qba_gym.scheduling.state import RANKED_AMONG, Queue

_KV_TOKENS_PER_TOKEN = 200  # that take as much of a batch's time as computing one token does
UNKNOWN_RESPONSE = 128.0


def size_of(prompt: Any, response: Any) -> Any:
    """The server's work for a request: computing its tokens, and attending to them while it decodes."""
    return _KV_TOKENS_PER_TOKEN * (prompt + response) + response * (prompt + response / 2)


_compiled_size = inlined(size_of)


@rarely_called
def classify(queue: Queue, prompt: int, predicted_tokens: float) -> bool:
    """Whether an arrival is long. Call it once for each, since that ranks it among the later ones too."""
    state, ring, value = queue.state, queue.extras[0].recent_sizes, predicted_tokens
    if state.terms.is_long_by_size:
        value = _compiled_size(prompt, UNKNOWN_RESPONSE if np.isnan(value) else value)
    elif np.isnan(value):
        return False
    own = ring[state.ranked % RANKED_AMONG] = np.float32(value)
    state.ranked += 1
    count, below = state.ranked if state.ranked < RANKED_AMONG else RANKED_AMONG, np.int32(0)
    for position in range(count):
        below = np.int32(below + (ring[position] < own))
    return bool(below >= (1 - state.terms.long_share) * count)
