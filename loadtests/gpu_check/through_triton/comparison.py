"""Comparing scores with the CPU's."""

from collections.abc import Iterable

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error
from serving.scoring.load_checks import TOLERANCE


def require_same_scores(pairs: Iterable[tuple[Array, Array]]) -> str:
    """Raise unless each of the served arrays matches the CPU's, and say how closely they do."""
    differences = []
    for served, expected in pairs:
        if served.shape != expected.shape:
            raise Error(f"a reply has the shape {served.shape}, and the CPU's {expected.shape}")
        differences.append(np.abs(served - expected).max())
    largest = np.max(differences)
    if not largest <= TOLERANCE:  # A NaN fails too.
        raise Error(f"a score is {largest:.1e} from the CPU's, and may be {TOLERANCE:.0e}")
    return f"scores within {largest:.1e} of the CPU's"
