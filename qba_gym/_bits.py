"""A hash of whole numbers, for compiled code."""

import numpy as np

from qba_gym._compile import inlined


@inlined
def scrambled(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser, which maps distinct inputs to distinct outputs that look random."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
