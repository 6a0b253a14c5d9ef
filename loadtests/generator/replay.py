"""The replay of a log to a packed model. The log is read as `ctrserve predict` reads it."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from embedding_backend.base.arrays import Array, Floats, Int32s, Int64s
from embedding_backend.base.errors import InputError
from loadtests.generator.wire import Tensors
from loadtests.generator.workload import Workload
from serving.logs.columns import from_parameters
from serving.logs.criteo import Log
from serving.logs.for_model import read_for_model
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS
from serving.protocol import packed
from serving.protocol.signature import Signature

LOG_BYTES = 500 << 20  # in each worker, which is 2 million of Criteo's rows

Part = TypeVar("Part")

log = logging.getLogger(__name__)


def first_parts(parts: Iterable[Part], size: Callable[[Part], int], limit: int) -> Iterator[Part]:
    """Yield the parts of a log until they take up `limit` bytes, and say so if any is left out."""
    total = 0
    for part in parts:
        if total >= limit:
            log.info("Only the log's start is replayed, as much as fits in %d MiB.", limit >> 20)
            return
        total += size(part)
        yield part


@dataclass(frozen=True)
class _Block:
    """Consecutive rows of a log. Their ids lie end to end, so that one long row pads no other."""

    dense: Floats
    ids: Int64s
    offsets: Int32s | None  # [rows + 1]; None if there are no `lengths`, and `ids` is a matrix
    lengths: Int32s | None

    @classmethod
    def of(cls, chunk: Log) -> Self:
        if chunk.lengths is None:
            return cls(chunk.dense, chunk.ids, None, None)
        totals = chunk.lengths.sum(axis=1)
        ids = chunk.ids[np.arange(chunk.ids.shape[1]) < totals[:, None]]
        return cls(chunk.dense, ids, np.append(0, totals).cumsum(dtype=np.int32), chunk.lengths)

    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values() if array is not None)

    def rows(self, start: int, stop: int) -> Tensors:
        tensors: Tensors = {}
        if self.offsets is None or self.lengths is None:
            tensors[packed.IDS] = self.ids[start:stop]
        else:
            tensors[packed.IDS] = self.ids[self.offsets[start] : self.offsets[stop]]
            tensors[packed.LENGTHS] = self.lengths[start:stop]
        if self.dense.shape[1]:
            tensors[packed.DENSE] = self.dense[start:stop]
        return tensors

    def __len__(self) -> int:
        return len(self.dense)


class Replay:
    """`Traffic` that gives a log's rows in order, over and over, from some way into the log."""

    def __init__(
        self,
        workload: Workload,
        signature: Signature,
        parameters: Mapping[str, str],
        start_share: float,
    ) -> None:
        blocks = map(_Block.of, _read(workload, signature, parameters))
        self._blocks = list(first_parts(blocks, _Block.nbytes, LOG_BYTES))
        self._block = 0
        self._row = int(start_share * sum(map(len, self._blocks)))

    def __call__(self, rows: int, _now: float) -> Tensors:
        parts = []
        while rows:
            while self._row >= len(block := self._blocks[self._block]):
                self._row -= len(block)
                self._block = (self._block + 1) % len(self._blocks)
            count = min(rows, len(block) - self._row)
            parts.append(block.rows(self._row, self._row + count))
            self._row += count
            rows -= count
        tensors = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if packed.LENGTHS in tensors:
            tensors[packed.IDS] = _padded(tensors[packed.IDS], tensors[packed.LENGTHS].sum(axis=1))
        return tensors


def _padded(ids: Int64s, totals: Array) -> Int64s:
    """Lay flat ids out in rows as wide as the longest. Triton refuses an empty tensor."""
    matrix = np.zeros((len(totals), max(1, totals.max())), np.int64)
    matrix[np.arange(matrix.shape[1]) < totals[:, None]] = ids
    return matrix


def _read(workload: Workload, signature: Signature, parameters: Mapping[str, str]) -> Iterator[Log]:
    """Read a log by the model's column names or, failing that, by Criteo's positions.

    Criteo's ids make load for any model that takes as many, whatever it calls its features.
    """
    path, id_format = Path(workload.log), workload.log_ids
    dense, features = packed.dense_features(signature), packed.feature_count(signature)
    fits_criteo = dense == len(DENSE_COLUMNS) and features <= len(ID_COLUMNS)
    columns = from_parameters(parameters)
    if not columns and not fits_criteo:
        raise InputError(
            f"a click log has {len(DENSE_COLUMNS)} counts and {len(ID_COLUMNS)} ids a row, but "
            f"the model takes {dense} values and {features} features, which its config does not "
            "name; convert it again"
        )
    chunks = read_for_model(path, columns, dense, id_format)
    try:
        first = next(chunks)
    except InputError as refusal:
        if not columns or not fits_criteo or path.is_fifo():
            raise
        chunks = read_for_model(path, [], dense, id_format)
        try:
            first = next(chunks)
        except InputError:
            raise refusal from None
        log.warning("warning: %s. Its rows are sent by position, as Criteo's.", refusal)
    return itertools.chain([first], chunks)
