"""Which replicas may have been sent a run of tokens. It spares most searches of a large fleet's caches.

Each slot serves many names, and each of its bits every 64th replica, so it errs only towards "may".
"""

import numpy as np

from qba_gym._compile import Array, inlined
from qba_gym.routing.state import Prompt

_SLOTS, _FEW_REPLICAS = 2**16, 8


def slots_for(replicas: int, names: int) -> int:
    return _SLOTS if replicas > _FEW_REPLICAS and names > 1 else 0


@inlined
def note(sieve: Array, replica: int, prompt: Prompt) -> None:
    for name in prompt.names:
        sieve[name % np.uint64(_SLOTS)] |= np.uint64(1) << np.uint64(replica % 64)


@inlined
def most_runs(sieve: Array, replica: int, prompt: Prompt) -> int:
    """Of the prompt's first runs, which that replica could hold."""
    count, bit = 0, np.uint64(1) << np.uint64(replica % 64)
    while count < len(prompt.names) and sieve[prompt.names[count] % np.uint64(_SLOTS)] & bit:
        count += 1
    return count
