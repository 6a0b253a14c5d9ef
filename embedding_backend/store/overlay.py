"""The overlay: the rows and deletions of every delta applied, in memory and probed first.

Each changed table has an index, laid out as a hashed table's, and the newest row of each id. Row 0
is no row: an id that points at it is deleted. An id in the overlay never reaches a cache or a
filter, so those hold only what the base files say, and a delta has nothing to invalidate.

An overlay never changes. The next one rebuilds the tables that its deltas touch and shares the
rest, which costs a copy of those tables and lets a swap be one assignment.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.native.hashing import mix, spread
from embedding_backend.native.intrinsics import address, copy_bytes, prefetch
from embedding_backend.native.jit import kernel
from embedding_backend.native.memory import aligned_empty, aligned_zeros
from embedding_backend.store import index
from embedding_backend.store.base import EXTENT, UNKNOWN
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.reader import locate_one
from embedding_backend.store.schema import Schema, Table

DELETED = 0  # as a row number
UNCHANGED = -1  # as a location: the overlay does not have the id
_AHEAD = 16  # ids between a prefetch and its use


@dataclass(frozen=True, eq=False)
class Patch:
    """One table's part of the overlay."""

    index: Array  # index.BUCKET [buckets]
    rows: Array  # uint8 [1 + rows, row_bytes]

    def entries(self) -> tuple[Int64s, Int64s]:
        """Return each id, and its row's location, which is UNKNOWN if the id is deleted."""
        ids, numbers = index.entries(self.index)
        locations = self.rows.ctypes.data + numbers * self.rows.shape[1]
        return ids, np.where(numbers == DELETED, UNKNOWN, locations)


class Overlay:
    """The patch of each table that deltas have changed, by table number."""

    def __init__(self, schema: Schema, patches: Mapping[int, Patch] | None = None) -> None:
        self.schema = schema
        self.patches = patches or {}
        self.bytes = sum(p.index.nbytes + p.rows.nbytes for p in self.patches.values())
        self._extents = self.extents(
            {n: (p.rows.ctypes.data, p.index.ctypes.data) for n, p in self.patches.items()}
        )

    def extents(self, addresses: Mapping[int, tuple[int, int]]) -> Array:
        """Return EXTENT [tables], given the addresses of each patch's rows and index."""
        extents = np.zeros(len(self.schema.tables), EXTENT)
        for number, patch in self.patches.items():
            rows_at, index_at = addresses[number]
            extents[number] = (rows_at, *patch.rows.shape, index_at, len(patch.index))
        return extents

    def updated(self, deltas: Sequence[Mapping[int, Changes]]) -> "Overlay":
        """Return the overlay after more deltas, which come oldest first."""
        patches = dict(self.patches)
        for number in {number for delta in deltas for number in delta}:
            newest_first = [_entries(d[number]) for d in reversed(deltas) if number in d]
            if number in patches:
                newest_first.append(patches[number].entries())
            patches[number] = _patch(self.schema.tables[number], newest_first)
        return Overlay(self.schema, patches)

    def probe(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Return each id's location in the overlay, UNKNOWN if it is deleted, or UNCHANGED."""
        locations = np.empty(len(ids), np.int64)
        _probe(self._extents, tables, ids, locations)
        return locations

    def locate(
        self, tables: Int32s, ids: Int64s, below: Callable[[Int32s, Int64s], Int64s]
    ) -> Int64s:
        """Return each id's location, asking `below` for those that no delta has changed."""
        return complete(self.probe(tables, ids), tables, ids, below)


def complete(
    probed: Int64s, tables: Int32s, ids: Int64s, below: Callable[[Int32s, Int64s], Int64s]
) -> Int64s:
    """Return what `Overlay.probe` gave, with the unchanged ids located by `below`."""
    return _merge(probed, below(*_unchanged(probed, tables, ids)))


def overlay_bytes(table: Table, rows: int, deletions: int) -> int:
    """Return the most bytes that so many changes to a table can add to an overlay."""
    return (rows + 1) * table.row_bytes + index.bucket_count(rows + deletions) * index.BUCKET_BYTES


def _entries(changes: Changes) -> tuple[Int64s, Int64s]:
    """Return a delta's ids and locations, in the form of `Patch.entries`."""
    locations = np.full(len(changes.ids) + len(changes.deleted), UNKNOWN, np.int64)
    offsets = np.arange(len(changes.ids)) * changes.rows.shape[1]
    locations[: len(offsets)] = changes.rows.ctypes.data + offsets
    return np.concatenate([changes.ids, changes.deleted]), locations


def _patch(table: Table, newest_first: Sequence[tuple[Int64s, Int64s]]) -> Patch:
    """Build a table's patch from lists of ids and locations. An id's first entry wins."""
    most = sum(len(ids) for ids, _ in newest_first)
    buckets = aligned_zeros(index.bucket_count(most), index.BUCKET)
    # Rows that turn out to be superseded leave pages that are never touched, and cost nothing.
    rows = aligned_empty((1 + most) * table.row_bytes, np.uint8).reshape(1 + most, -1)
    rows[DELETED] = 0
    used = 1
    for ids, locations in newest_first:
        used = _insert(buckets, rows, used, ids, locations)
    return Patch(buckets, rows[:used])


@kernel
def _insert(buckets: Array, rows: Array, used: int, ids: Int64s, locations: Int64s) -> int:
    """Add the ids that are not there yet; returns how many rows are then in use."""
    start, count, size = address(buckets), len(buckets), rows.shape[1]
    for i in range(len(ids)):
        ahead = min(i + _AHEAD, len(ids) - 1)
        prefetch(index.home(start, count, ids[ahead]))
        prefetch(locations[ahead])
        if index.find(start, count, index.home(start, count, ids[i]), ids[i]) != index.ABSENT:
            continue
        number = spread(mix(ids[i]), count)
        while buckets[number]["fill"] >= index.PLACES:
            buckets[number]["fill"] = index.SPILLED
            number = (number + 1) % count
        bucket = buckets[number]
        place = bucket["fill"]
        bucket["ids"][place], bucket["rows"][place], bucket["fill"] = ids[i], DELETED, place + 1
        if locations[i] != UNKNOWN:
            copy_bytes(address(rows) + used * size, locations[i], size)
            bucket["rows"][place] = used
            used += 1
    return used


@kernel
def _probe(extents: Array, tables: Int32s, ids: Int64s, locations: Int64s) -> None:
    for i in range(len(ids)):
        ahead = min(i + _AHEAD, len(ids) - 1)
        coming = extents[tables[ahead]]
        if coming.buckets:
            prefetch(index.home(coming.index_at, coming.buckets, ids[ahead]))
        patch = extents[tables[i]]
        location = locate_one(patch, ids[i])
        if location == UNKNOWN:
            locations[i] = UNCHANGED
        else:
            locations[i] = UNKNOWN if location == patch.rows_at else location


@kernel
def _unchanged(probed: Int64s, tables: Int32s, ids: Int64s) -> tuple[Int32s, Int64s]:
    """Return the tables and ids of the entries that `probed` marks as UNCHANGED."""
    kept_tables, kept_ids = np.empty(len(ids), np.int32), np.empty(len(ids), np.int64)
    count = 0
    for i in range(len(ids)):
        # Every id is written and only an unchanged one is kept, which needs no branch.
        kept_tables[count], kept_ids[count] = tables[i], ids[i]
        count += probed[i] == UNCHANGED
    return kept_tables[:count], kept_ids[:count]


@kernel
def _merge(probed: Int64s, found: Int64s) -> Int64s:
    """Return `probed`, with its UNCHANGED entries replaced in order by those of `found`."""
    locations, count = probed.copy(), 0
    for i in range(len(probed)):
        if probed[i] == UNCHANGED:
            locations[i] = found[count]
            count += 1
    return locations
