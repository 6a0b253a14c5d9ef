"""Made-up requests to a packed model, with Zipf-distributed ids."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.store.reader import LocalStore, MappedTable
from loadtests.generator.wire import Tensors, Traffic
from loadtests.generator.workload import Workload
from serving.protocol import packed
from serving.protocol.signature import Signature
from serving.repository.layout import find_version

MADE_UP_IDS = 1_000_000  # per table, when there is no repository to say

_BLOCK_ROWS = 256  # the least that is drawn at once; more would delay the next request
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over [0, 1)


def made_up_traffic(workload: Workload, signature: Signature, worker: int) -> Traffic:
    """Open one worker's traffic. All workers agree on which ids are hot."""
    features = packed.feature_count(signature)
    rng = np.random.default_rng([workload.seed, worker])
    if not workload.repository:
        columns = [_Ids(workload.ids or MADE_UP_IDS, None)] * features
        return _Zipf(workload, signature, columns, rng)
    folder = find_version(Path(workload.repository, workload.model))
    store = LocalStore(folder)
    if len(store.schema.features) != features:
        raise InputError(
            f"{folder} has {len(store.schema.features)} features, "
            f"but the server's {workload.model} has {features}"
        )
    tables = [_table_ids(table, workload.ids) for table in store.tables]
    bag_sizes = [feature.bag for feature in store.schema.features]
    table_of_id = np.repeat(store.schema.feature_tables, bag_sizes)
    default_sizes = len(table_of_id) > 0
    if not default_sizes:  # Every default bag is empty, and Triton refuses an empty tensor.
        table_of_id = np.array(store.schema.feature_tables)
    columns = [tables[table] for table in table_of_id]
    return _Zipf(workload, signature, columns, rng, default_sizes=default_sizes)


@dataclass(frozen=True)
class _Ids:
    """The ids to draw from: those listed, or else 0 to count - 1."""

    count: int
    listed: Int64s | None


def _table_ids(table: MappedTable, limit: int) -> _Ids:
    """Choose up to `limit` of a table's ids to draw from, or all of them if it is 0."""
    count = min(limit or len(table.rows), len(table.rows))
    if table.index is None or not count:
        return _Ids(max(1, count), None)
    listed = np.empty(count, np.int64)
    filled = 0
    for ids, _ in table.scan():  # in hash order, so the first are a fair sample
        part = ids[: count - filled]
        listed[filled : filled + len(part)] = part
        filled += len(part)
        if filled == count:
            break
    return _Ids(count, listed)


class _Zipf:
    """`Traffic` of Zipf-distributed ids, with a source of ids for each column of `ids`.

    Rank r is drawn about in proportion to (r + 1) ** -skew, and stands for one id at a time. Ranks
    come from inverting the continuous power law, so a table of any size needs no array.
    """

    def __init__(
        self,
        workload: Workload,
        signature: Signature,
        columns: list[_Ids],
        rng: np.random.Generator,
        *,
        default_sizes: bool = False,
    ) -> None:
        self._workload, self._rng = workload, rng
        self._dense_features = packed.dense_features(signature)
        self._features = packed.feature_count(signature)
        self._default_sizes = default_sizes
        self._counts = np.array([column.count for column in columns], np.int64)
        self._strides = np.array([_stride(column.count) for column in columns], np.int64)
        self._listed = [(n, c.listed) for n, c in enumerate(columns) if c.listed is not None]
        self._block: Tensors = {}
        self._left = 0

    def __call__(self, rows: int, now: float) -> Tensors:
        if rows > self._left:
            self._left = max(rows, _BLOCK_ROWS)
            self._block = self._draw(self._left, now)
        self._left -= rows
        return {name: t[self._left : self._left + rows] for name, t in self._block.items()}

    def _draw(self, rows: int, now: float) -> Tensors:
        tensors: Tensors = {packed.IDS: self._ids(rows, now)}
        if self._dense_features:  # values that every transform accepts
            tensors[packed.DENSE] = self._rng.random((rows, self._dense_features), np.float32)
        if not self._default_sizes:
            tensors[packed.LENGTHS] = np.ones((rows, self._features), np.int32)
        return tensors

    def _ids(self, rows: int, now: float) -> Int64s:
        positions = self._ranks(rows)
        if drift := self._workload.drift:
            # Each rank moves once in 1 / drift minutes, at a moment of its own.
            moves = np.floor(now / 60 * drift + _fraction(positions * _GOLDEN))
            positions += (_fraction(moves * _GOLDEN) * self._counts).astype(np.int64)
        ids = positions * self._strides % self._counts
        for column, listed in self._listed:
            ids[:, column] = listed[ids[:, column]]
        if self._workload.unknown:
            # A negative id is out of a direct table's range, and almost never in a hashed table.
            chosen = self._rng.random(ids.shape) < self._workload.unknown
            ids[chosen] = self._rng.integers(-(1 << 63), -(1 << 62), np.count_nonzero(chosen))
        return ids

    def _ranks(self, rows: int) -> Int64s:
        uniform = self._rng.random((rows, len(self._counts)))
        span = np.log(2.0 * self._counts + 1)
        power = 1 - self._workload.skew
        # The logarithm of twice a point between 0.5 and count + 0.5.
        logs = np.log(1 + uniform * np.expm1(power * span)) / power if power else uniform * span
        ranks: Int64s = np.minimum((np.exp(logs) - 1).astype(np.int64) >> 1, self._counts - 1)
        return ranks


def _fraction(values: Array) -> Array:
    fractions: Array = values - np.floor(values)
    return fractions


def _stride(count: int) -> int:
    """Find a step that visits every id once and scatters the hot ones, without overflowing."""
    stride = max(1, min(int(count * _GOLDEN), (1 << 61) // count))
    while math.gcd(stride, count) != 1:
        stride -= 1
    return stride
