"""A cache's directory: which id each slot holds, and the policy's state. Both devices use it."""

from typing import NamedTuple

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache.geometry import BIDS, GHOSTS_PER_SET, WAYS, Geometry
from embedding_backend.native.memory import aligned_zeros

EMPTY, BLOCKED = -1, -2  # in `slot_tables`; a partial set's spare slots are BLOCKED


class Slots(NamedTuple):
    """The directory's arrays, as a tuple that a numba kernel can take."""

    keys: Int64s  # [sets * WAYS]: the id that a slot holds
    slot_tables: Array  # int16 [sets * WAYS]: the table of the slot's id, or EMPTY or BLOCKED
    counts: Int32s  # [sets * WAYS]: its uses, or its priority
    stamps: Int32s  # [sets * WAYS]: the time of its last use
    bids: Int64s  # [sets * BIDS]: a set's best newcomers; all zero between batches
    ghosts: Int32s  # [sets * GHOSTS_PER_SET]


def empty_slots(geometry: Geometry) -> Slots:
    """Return the directory of a cache that holds nothing."""
    size = geometry.sets * WAYS
    slot_tables = np.full(size, BLOCKED, np.int16)
    for group in geometry.groups:
        slot_tables[group.span] = EMPTY
    return Slots(
        aligned_zeros(size, np.int64),
        slot_tables,
        np.zeros(size, np.int32),
        np.zeros(size, np.int32),
        np.zeros(geometry.sets * BIDS, np.int64),
        np.zeros(geometry.sets * GHOSTS_PER_SET, np.int32),
    )


def cached_rows(geometry: Geometry, slot_tables: Array) -> Int64s:
    """Count each table's cached rows, which for a whole table are all of them."""
    tables = geometry.schema.tables
    rows = np.bincount(slot_tables[slot_tables >= 0], minlength=len(tables))
    rows[list(geometry.whole)] = [tables[number].rows for number in geometry.whole]
    return rows
