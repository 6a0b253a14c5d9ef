"""The changes that turn a version's served rows into another stream of rows, in bounded memory.

Rows are compared as they are stored. The files are mapped, but read a window at a time, and each
window's pages are then let go. Changed rows wait in a temporary file, so what grows is one bit for
each served row, and the changed ids.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.native.hashing import mix, spread
from embedding_backend.native.jit import kernel
from embedding_backend.native.mapped_file import WINDOW_BYTES, advise, map_file
from embedding_backend.store import codecs, index
from embedding_backend.store.base import UNKNOWN
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.overlay import UNCHANGED, Overlay
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk, RowError, check_chunk

_IDS_AT_ONCE = 1 << 19  # A chunk of narrow rows has millions, and each takes some 100 bytes here.

OnProgress = Callable[[int, int, int], None]  # the rows read, set and deleted so far


class ServedTable:
    """One table as it is served: its files, under the overlay.

    An id's *place* numbers its row among the files' and then the overlay's, or is `index.ABSENT`.
    """

    def __init__(self, store: LocalStore, overlay: Overlay, number: int) -> None:
        self.table = store.schema.tables[number]
        self._store, self._overlay, self._number = store, overlay, number
        self._files, self._patch = store.tables[number], overlay.patches.get(number)
        self.places = self.table.rows + (0 if self._patch is None else len(self._patch.rows))

    def find(self, ids: Int64s) -> Int64s:
        """Return each id's place."""
        places = self._find_in_files(ids)
        if self._patch is not None:
            probed = self._overlay.probe(self._tables(ids), ids)
            patched = probed != UNCHANGED
            places[patched] = self._places(probed[patched], self._patch.rows, self.table.rows)
        return places

    def rows(self, places: Int64s) -> Array:
        """Return the encoded rows at some places, none of which is absent."""
        rows = np.empty((len(places), self.table.row_bytes), np.uint8)
        in_files = np.flatnonzero(places < self.table.rows)
        for part in _by_window(self._files.rows, places[in_files]):
            rows[in_files[part]] = self._files.rows.take(places[in_files[part]], axis=0)
        if self._patch is not None:
            patched = places >= self.table.rows
            rows[patched] = self._patch.rows[places[patched] - self.table.rows]
        return rows

    def unmarked(self, marks: Array) -> Iterator[Int64s]:
        """Yield the served ids whose places are not marked."""
        for ids, places in self._files.scan():
            if self._files.index is not None:
                advise(self._files.index, mmap.MADV_DONTNEED)
            ids = ids[~_are_marked(marks, places)]
            yield ids[self._overlay.probe(self._tables(ids), ids) == UNCHANGED]
        if self._patch is not None:
            ids, locations = self._patch.entries()
            ids, locations = ids[locations != UNKNOWN], locations[locations != UNKNOWN]
            places = self._places(locations, self._patch.rows, self.table.rows)
            yield ids[~_are_marked(marks, places)]

    def _find_in_files(self, ids: Int64s) -> Int64s:
        buckets = self._files.index
        if buckets is None:
            return np.where((ids >= 0) & (ids < self.table.rows), ids, index.ABSENT)
        locations = np.empty(len(ids), np.int64)
        for part in _by_window(buckets, _home_buckets(ids, len(buckets))):
            locations[part] = self._store.locate(self._tables(part), ids[part])
        return self._places(locations, self._files.rows, 0)

    def _places(self, locations: Int64s, rows: Array, first: int) -> Int64s:
        numbers = (locations - rows.ctypes.data) // self.table.row_bytes
        return np.where(locations == UNKNOWN, index.ABSENT, first + numbers)

    def _tables(self, ids: Int64s) -> Array:
        return np.full(len(ids), self._number, np.int32)


def difference(
    served: ServedTable, table: Table, chunks: Iterable[Chunk], on_progress: OnProgress
) -> Changes:
    """Return what makes `served` hold just the rows of `chunks`, which `table` describes.

    As in a conversion, an id may come again only with the same row. `on_progress` may raise, to
    stop changes that are too many.
    """
    marks = np.zeros(served.places // 8 + 1, np.uint8)  # the places whose rows are unchanged
    changed, deleted = bytearray(), bytearray()  # These grow in place.
    read = 0
    with tempfile.NamedTemporaryFile() as spool:
        for ids, rows in _encoded(table, chunks):
            places = served.find(ids)
            known = np.flatnonzero(places != index.ABSENT)
            same = np.zeros(len(ids), bool)
            same[known] = _are_equal(rows, known, served.rows(places[known]))
            _mark(marks, places[same])
            changed += ids[~same].data
            spool.write(rows[~same].reshape(-1).data)
            read += len(ids)
            on_progress(read, len(changed) // 8, 0)
        spool.flush()
        rows = map_file(Path(spool.name)) if changed else np.empty(0, np.uint8)
    ids = np.frombuffer(changed, np.int64)
    ids, rows = _without_repeats(table, ids, rows.reshape(-1, table.row_bytes))
    for start in range(0, len(ids), _IDS_AT_ONCE):
        part = ids[start : start + _IDS_AT_ONCE]
        places = served.find(part)
        part, places = part[places != index.ABSENT], places[places != index.ABSENT]
        _refuse_repeats(table, part[_are_marked(marks, places)])
        _mark(marks, places)
    for gone in served.unmarked(marks):
        deleted += gone.data
        on_progress(read, len(ids), len(deleted) // 8)
    return Changes(ids, rows, np.frombuffer(deleted, np.int64))


def _encoded(table: Table, chunks: Iterable[Chunk]) -> Iterator[tuple[Int64s, Array]]:
    """Check chunks as a conversion does, and yield their ids and their rows as stored."""
    first = 0
    for chunk in chunks:
        check_chunk(table, chunk, first)
        for start in range(0, len(chunk.rows), _IDS_AT_ONCE):
            part = slice(start, start + _IDS_AT_ONCE)
            rows = codecs.encode(table.dtype, chunk.rows[part])
            ids = first + start + np.arange(len(rows)) if chunk.ids is None else chunk.ids[part]
            yield np.array(ids, np.int64), rows
        first += len(chunk.rows)


def _by_window(mapped: Array, numbers: Int64s) -> Iterator[Int64s]:
    """Yield positions in `numbers`, grouped by the window of `mapped` that has those records."""
    if not len(numbers):
        return
    windows = numbers * mapped.strides[0] // WINDOW_BYTES
    order = np.argsort(windows.astype(np.min_scalar_type(windows.max())), kind="stable")
    pages = mapped.reshape(-1).view(np.uint8)
    for part in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
        yield part
        start = windows[part[0]] * WINDOW_BYTES  # A read may also have run into the next window.
        advise(pages[start : start + 2 * WINDOW_BYTES], mmap.MADV_DONTNEED)


def _without_repeats(table: Table, ids: Int64s, rows: Array) -> tuple[Int64s, Array]:
    order = np.argsort(ids)
    again = np.flatnonzero(np.diff(ids[order]) == 0)
    if not len(again):
        return ids, rows
    firsts, laters = order[again], order[again + 1]
    _refuse_repeats(table, ids[firsts[~_are_equal(rows, firsts, rows[laters])]])
    return np.delete(ids, laters), np.delete(rows, laters, axis=0)


def _refuse_repeats(table: Table, ids: Int64s) -> None:
    if len(ids):
        raise RowError(
            f"table {table.name!r}: id {ids[0]} has more than one row, and the duplicates differ"
        )


@kernel
def _home_buckets(ids: Int64s, buckets: int) -> Int64s:
    homes = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        homes[i] = spread(mix(ids[i]), buckets)
    return homes


@kernel
def _are_equal(rows: Array, picks: Int64s, others: Array) -> Array:
    """Tell for each of `rows[picks]` whether it has the bytes of its row in `others`."""
    equal = np.empty(len(picks), np.bool_)
    for i in range(len(picks)):
        one, other, differing = rows[picks[i]], others[i], 0
        for column in range(len(one)):
            differing |= one[column] ^ other[column]
        equal[i] = differing == 0
    return equal


@kernel
def _mark(marks: Array, places: Int64s) -> None:
    for place in places:
        marks[place >> 3] |= 1 << (place & 7)


def _are_marked(marks: Array, places: Int64s) -> Array:
    marked: Array = (marks[places >> 3] >> (places & 7)) & 1 == 1
    return marked
