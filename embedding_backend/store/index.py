"""The index of a hashed table: id to row number, by open addressing.

A bucket is one cache line: five ids, their row numbers and a fill count. The count, not a
reserved id, marks empty places, so every 64-bit id is usable. An id lives in its home bucket or
the first later one with room; a bucket that turned an id away is marked SPILLED, and a search
stops at the first unmarked one. At two thirds full, most searches read one line and the index
costs 19.4 bytes a row.

Home buckets rise with the hash, so the builder sorts ids into ranges of the hash on disk and
fills the index one window at a time, in bounded memory and without random writes to the disk.
"""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int64s, ceil_divide
from embedding_backend.native.hashing import mix, spread
from embedding_backend.native.intrinsics import lowest_bit, matches, peek
from embedding_backend.native.jit import helper, kernel
from embedding_backend.native.memory import aligned_zeros

PLACES = 5  # ids in a bucket
SPILLED = PLACES + 1
BUCKET = np.dtype([("ids", "<i8", PLACES), ("rows", "<u4", PLACES), ("fill", "<u4")])
BUCKET_BYTES = 64
ROWS_OFFSET, FILL_OFFSET = 40, 60  # within a bucket
ABSENT = -1  # as a row number

WINDOW_BUCKETS = 1 << 21  # 128 MiB of index is filled at a time
_ENTRY = np.dtype([("id", "<i8"), ("row", "<u4")])
_ENTRIES_AT_ONCE = 1 << 22  # one id repeated without end must not fill the memory

OnRepeats = Callable[[Int64s, Int64s, Int64s], None]  # ids, their first rows, and their later rows


def bucket_count(rows: int) -> int:
    """Return how many buckets the index of a table with so many rows has."""
    return rows * 10 // 33 + 1


@helper
def home(index: int, buckets: int, key: int) -> int:
    """Return the address of an id's home bucket, in the index at address `index`."""
    return index + spread(mix(key), buckets) * BUCKET_BYTES


@helper
def find(index: int, buckets: int, bucket: int, key: int) -> int:
    """Return an id's row number or ABSENT, searching from the address of its home bucket."""
    for _ in range(buckets):
        fill = peek(bucket + FILL_OFFSET, np.uint32)
        found = matches(bucket, key, 8) & ((1 << min(fill, PLACES)) - 1)
        if found:
            return int(np.int64(peek(bucket + ROWS_OFFSET + 4 * lowest_bit(found), np.uint32)))
        if fill != SPILLED:
            break
        bucket += BUCKET_BYTES
        if bucket == index + buckets * BUCKET_BYTES:
            bucket = index
    return ABSENT


def entries(buckets: Array) -> tuple[Int64s, Int64s]:
    """Return the ids in some buckets, and their row numbers."""
    used = np.arange(PLACES) < buckets["fill"][:, None]
    return buckets["ids"][used], buckets["rows"][used].astype(np.int64)


def index_in_memory(ids: Int64s) -> Array:
    """Build in memory the index of distinct ids, which come in row order."""
    index = aligned_zeros(bucket_count(len(ids)), BUCKET)
    part = np.empty(len(ids), _ENTRY)
    part["id"], part["row"] = ids, np.arange(len(ids))
    _insert(index, part)
    return index


def build_index(path: Path, chunks: Iterable[Int64s], rows: int, on_repeats: OnRepeats) -> None:
    """Write the index of `rows` ids, which come in row order.

    Of an id that comes more than once, the first row is indexed and `on_repeats` is told the rest.
    """
    buckets = bucket_count(rows)
    with path.open("wb") as file:
        # Reserved now, since a full disk under a mapping is a crash rather than an error.
        os.posix_fallocate(file.fileno(), 0, buckets * BUCKET_BYTES)
    index = np.memmap(path, BUCKET, "r+")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        windows = [Path(scratch, str(n)) for n in range(ceil_divide(buckets, WINDOW_BUCKETS))]
        first_row = 0
        for ids in chunks:
            ordered = np.empty(len(ids), _ENTRY)
            ends = _by_window(ids, first_row, len(windows), ordered)
            for window, part in zip(windows, np.split(ordered, ends[:-1]), strict=True):
                with window.open("ab") as spill:
                    spill.write(part.data)
            first_row += len(ids)
        for window in filter(Path.exists, windows):
            with window.open("rb") as spilled:
                while len(part := np.fromfile(spilled, _ENTRY, _ENTRIES_AT_ONCE)):
                    firsts = _insert(np.asarray(index), part)
                    repeats = part[firsts != ABSENT]
                    if len(repeats):
                        laters = repeats["row"].astype(np.int64)
                        on_repeats(repeats["id"], firsts[firsts != ABSENT], laters)
            window.unlink()
    index.flush()


@kernel
def _by_window(ids: Int64s, first_row: int, windows: int, ordered: Array) -> Int64s:
    """Fill `ordered` with the ids and their rows, sorted by window. Returns where each ends.

    It is a counting sort, and stable.
    """
    cursor = np.zeros(windows + 1, np.int64)
    for key in ids:
        cursor[spread(mix(key), windows) + 1] += 1
    cursor = np.cumsum(cursor)
    for i, key in enumerate(ids):
        window = spread(mix(key), windows)
        ordered[cursor[window]]["id"] = key
        ordered[cursor[window]]["row"] = first_row + i
        cursor[window] += 1
    return cursor[:-1]


@kernel
def _insert(index: Array, part: Array) -> Int64s:
    """Add entries to the index. Returns for each the row that its id had already, or ABSENT."""
    firsts = np.full(len(part), ABSENT, np.int64)
    for i in range(len(part)):
        key = part[i]["id"]
        number = spread(mix(key), len(index))
        while True:
            bucket = index[number]
            fill = bucket["fill"]
            for place in range(min(fill, PLACES)):
                if bucket["ids"][place] == key:
                    firsts[i] = bucket["rows"][place]
            if firsts[i] != ABSENT:
                break
            if fill < PLACES:
                bucket["ids"][fill] = key
                bucket["rows"][fill] = part[i]["row"]
                bucket["fill"] = fill + 1
                break
            bucket["fill"] = SPILLED
            number = (number + 1) % len(index)
    return firsts
