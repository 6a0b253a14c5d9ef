"""The last checks of a named model's conversion, on the version as it has been written."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import Error
from embedding_backend.store.reader import LocalStore
from serving.convert.named.analysis import CheckedRequest, largest_difference
from serving.convert.writing import RowSample
from serving.protocol.named import Tensors
from serving.scoring.engine import Engine

_CHECKED_ROWS = 32  # of each table
_EVICTED_BYTES = 16 << 20


class WrittenVersion:
    """A version that is loaded to be checked. Its requests have ids where callers give strings."""

    def __init__(self, folder: Path) -> None:
        engine = Engine.load(folder, device="cpu", cache=0, dense_executor="onnxruntime")
        if isinstance(store := engine.tables.store, LocalStore):
            store.expect_disk_reads()
        _evict_large_files(folder)
        assert engine.named is not None
        self._tables, self.scorer = engine.tables, engine.named

    def check_rows(self, samples: Sequence[RowSample]) -> None:
        for sample in samples:
            ids = list(sample.rows)[:: len(sample.rows) // _CHECKED_ROWS + 1]
            if ids and not np.array_equal(
                self._tables.rows(sample.table.name, ids), [sample.rows[key] for key in ids]
            ):
                raise Error(f"table {sample.table.name} does not read back as it was written")

    def check_outputs(self, expected: Sequence[CheckedRequest], tolerance: float) -> float:
        """Return how far the version's outputs are from the source's, unless that is too far."""
        if (error := largest_difference(self._score, expected)) > tolerance:
            raise Error(
                f"the converted model's outputs differ from the source's by {error:.1e}, more "
                f"than the {tolerance:.0e} allowed; nothing was published"
            )
        return error

    def check_shared_calls(self, calls: Sequence[Tensors], tolerance: float) -> None:
        """Refuse a version in which a shared call scores otherwise than its rows in full."""
        repeated = self.scorer.signature.repeated
        expected = [CheckedRequest(call, self._score(repeated(call))) for call in calls]
        if (error := largest_difference(self._score, expected)) > tolerance:
            raise Error(
                f"giving the shared inputs as one row moves the outputs by {error:.1e}, more than "
                f"the {tolerance:.0e} allowed; nothing was published. Convert it with none shared"
            )

    def _score(self, request: Tensors) -> Tensors:
        (result,) = self.scorer.score([self.scorer.info.graph_signature.check(request)]).results
        if isinstance(result, Error):
            raise result
        return result.outputs


def _evict_large_files(folder: Path) -> None:
    """Drop freshly written tables from the page cache, where one row would map megabytes."""
    for path in folder.rglob("*"):
        if path.stat().st_size > _EVICTED_BYTES:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
