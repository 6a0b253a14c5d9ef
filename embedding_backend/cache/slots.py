"""A cache's directory: which id each slot holds, and the policy's state. Both devices use it."""

from typing import NamedTuple

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache.geometry import BIDS, GHOSTS_PER_SET, WAYS, Geometry
from embedding_backend.native.memory import aligned_zeros

EMPTY, BLOCKED = -1, -2  # owners that are not tables; a partial set's spare ways are BLOCKED


class Slots(NamedTuple):
    keys: Int64s  # [sets * WAYS]
    owners: Array  # int16 [sets * WAYS]: the table
    counts: Int32s  # [sets * WAYS]
    stamps: Int32s  # [sets * WAYS]
    bids: Int64s  # [sets * BIDS]: a set's best newcomers; all zero between batches
    ghosts: Int32s  # [sets * GHOSTS_PER_SET]


def empty_slots(geometry: Geometry) -> Slots:
    size = geometry.sets * WAYS
    owners = np.full(size, BLOCKED, np.int16)
    for group in geometry.groups:
        owners[group.span] = EMPTY
    return Slots(
        aligned_zeros(size, np.int64),
        owners,
        np.zeros(size, np.int32),
        np.zeros(size, np.int32),
        np.zeros(geometry.sets * BIDS, np.int64),
        np.zeros(geometry.sets * GHOSTS_PER_SET, np.int32),
    )


def cached_rows(geometry: Geometry, owners: Array) -> Int64s:
    """Per table."""
    tables = geometry.schema.tables
    rows = np.bincount(owners[owners >= 0], minlength=len(tables))
    rows[list(geometry.whole)] = [tables[number].rows for number in geometry.whole]
    return rows
