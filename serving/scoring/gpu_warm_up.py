"""Running every size of batch at load, so that no request waits for a GPU's kernels or graphs."""

import logging
from collections.abc import Callable

import numpy as np

from embedding_backend.base.arrays import Int64s
from serving.scoring.dense import is_out_of_memory

log = logging.getLogger(__name__)


def warm_every_size(most_rows: int, sample_rows: int, run: Callable[[Int64s], None]) -> None:
    """Call `run` with rows drawn from a sample, for each size. The first is always the sample's.

    The largest goes first, so that the others reuse its memory. A size that does not fit is passed
    over, since the model may never be sent so many rows.
    """
    rng = np.random.default_rng(0)
    for rows in _sizes(most_rows):
        try:
            run(np.append(0, rng.integers(sample_rows, size=rows - 1)))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log.warning("warning: a batch of %s rows does not fit in memory", f"{rows:,}")


def _sizes(most_rows: int) -> list[int]:
    """Return the sizes at both ends of each padded size, whose ids may be padded differently."""
    from embedding_backend.gpu.pipeline import CHUNK_ROWS  # Only now, since it imports torch.

    powers = [1 << bits for bits in range(most_rows.bit_length())]
    sizes = {*powers, *(power + 1 for power in powers), *range(CHUNK_ROWS, most_rows, CHUNK_ROWS)}
    return sorted({min(rows, most_rows) for rows in (*sizes, most_rows)}, reverse=True)
