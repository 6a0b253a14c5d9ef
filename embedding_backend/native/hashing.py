"""The one hash of ids. It is part of the file format: the index on disk depends on it."""

import numpy as np

from embedding_backend.native.jit import helper

# SplitMix64's finaliser, a bijection on 64 bits.
MIX_A = 0xBF58476D1CE4E5B9
MIX_B = 0x94D049BB133111EB


@helper
def mix(key: int | np.int64 | np.uint64) -> np.uint64:
    """Return the 64-bit hash of an id."""
    bits = np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(MIX_A)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(MIX_B)
    return bits ^ (bits >> np.uint64(31))


@helper
def spread(hashed: np.uint64, count: int) -> int:
    """Map a hash's upper half onto 0..count-1, keeping order; count is below 2**32."""
    return int(np.int64(((hashed >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)))
