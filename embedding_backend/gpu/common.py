"""What the kernels share: constants, hashing and the index search.

Everything that changes between batches is read from a *header* in device memory, not passed as an
argument. A kernel is therefore compiled once per model, and a CUDA graph can be replayed as it is.

A *location* is a row's device address, UNKNOWN, or negative for a miss: `-1 - entry`, where
`entry` is the id's place in the batch's hash table of distinct misses, the *claims*.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl

from embedding_backend.cache import geometry, policy
from embedding_backend.native import hashing
from embedding_backend.store import base, index


def jit(function: Callable[..., Any]) -> Any:
    """Make a function a Triton kernel. It is `triton.jit`, with a type that mypy accepts."""
    return triton.jit(function)


def field_positions(record: np.dtype[np.void], *names: str) -> list[Any]:
    """Return the positions of some fields in a record of int64s, and then the record's length."""
    assert record.names is not None
    positions = [record.names.index(name) for name in names]
    return [tl.constexpr(number) for number in [*positions, len(record.names)]]


# The header's words. DISTINCT arrives as zero, and counts the distinct missed ids.
N_IDS, N_ROWS, CLAIM_MASK, DISTINCT = (tl.constexpr(word) for word in range(4))
HEADER_WORDS = 8
# The clock's words. NOW is EVENTS * TICKS // PER_EVENTS, and is fixed for a batch.
EVENTS, NOW, TICKS, PER_EVENTS = (tl.constexpr(word) for word in range(4))
# The overlay's descriptor starts with how many tables have changed; each table's extent follows.
OVERLAY_HEAD = tl.constexpr(1)

ROWS_AT, ROWS, EXTENT_ROW_BYTES, INDEX_AT, BUCKETS, EXTENT_WORDS = field_positions(
    base.EXTENT, "rows_at", "rows", "row_bytes", "index_at", "buckets"
)
WHOLE, FIRST_SET, SETS, SLOTS_AT, ROW_BYTES, FILTER_AT, FILTER_WORDS, PRIORITIES_AT, ROUTE_WORDS = (
    field_positions(
        geometry.ROUTE,
        "whole",
        "first_set",
        "sets",
        "slots_at",
        "row_bytes",
        "filter_at",
        "filter_words",
        "priorities_at",
    )
)

UNKNOWN = tl.constexpr(base.UNKNOWN)
WAYS = tl.constexpr(geometry.WAYS)
LAST = tl.constexpr((1 << 31) - 1)

_MIX_A, _MIX_B = tl.constexpr(hashing.MIX_A), tl.constexpr(hashing.MIX_B)
_TABLE_SALT = tl.constexpr(policy.TABLE_SALT)
_PLACES, _SPILLED = tl.constexpr(index.PLACES), tl.constexpr(index.SPILLED)
_BUCKET_BYTES = tl.constexpr(index.BUCKET_BYTES)


@jit
def mix(key: tl.tensor) -> tl.tensor:
    """Hash ids, exactly as `native.hashing.mix` does."""
    bits = key.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * _MIX_A
    bits = (bits ^ (bits >> 27)) * _MIX_B
    return bits ^ (bits >> 31)


@jit
def spread(hashed: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Map hashes onto 0..count-1, exactly as `native.hashing.spread` does."""
    return (((hashed >> 32) * count.to(tl.uint64)) >> 32).to(tl.int64)


@jit
def slot_hash(table: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Hash ids with their tables, exactly as `cache.policy.slot_hash` does."""
    return mix(mix(key).to(tl.int64, bitcast=True) + table.to(tl.int64) * _TABLE_SALT)


@jit
def home_set(route: tl.tensor, hashed: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Return the number of the only set in which each live id can be cached."""
    return tl.load(route + FIRST_SET, live, 0) + spread(hashed, tl.load(route + SETS, live, 0))


@jit
def flip(position: tl.tensor) -> tl.tensor:
    """Turn a position into the low 31 bits of a claim or bid, or back.

    The earliest position gives the largest bits, and so wins an atomic maximum.
    """
    return (position & LAST) ^ LAST


@jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32), 0) > 0


@jit
def find_row(extent: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Return each live id's row number, or -1. A bucket is read whole, in one transaction."""
    buckets = tl.load(extent + BUCKETS, live, 0)
    row = tl.where(live & (buckets == 0), key, -1)
    searching = buckets > 0
    start = tl.load(extent + INDEX_AT, searching, 0)
    home = spread(mix(key), buckets)
    bucket = home
    word = tl.arange(0, 8)[None, :]
    while any_of(searching):
        at = (start + bucket * _BUCKET_BYTES).to(tl.pointer_type(tl.int64))
        words = tl.load(at[:, None] + word, searching[:, None], 0)
        # Words 0-4 are ids; the halves of words 5-7 are five row numbers and then the fill.
        fill = tl.sum(tl.where(word == 7, words >> 32, 0), 1)
        match = (words == key[:, None]) & (word < tl.minimum(fill, _PLACES)[:, None])
        place = tl.max(tl.where(match, word, -1), 1)
        pair = tl.sum(tl.where(word == ((place >> 1) + _PLACES)[:, None], words, 0), 1)
        row = tl.where(place >= 0, (pair >> ((place & 1) * 32).to(tl.int64)) & 0xFFFFFFFF, row)
        bucket = tl.where(bucket + 1 == buckets, 0, bucket + 1)
        searching = searching & (place < 0) & (fill == _SPILLED) & (bucket != home)
    return tl.where((row >= 0) & (row < tl.load(extent + ROWS, live, 0)), row, -1)


@jit
def row_location(extent: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return each row's address, or UNKNOWN where the row number is negative."""
    known = row >= 0
    return tl.load(extent + ROWS_AT, known, 0) + row * tl.load(extent + EXTENT_ROW_BYTES, known, 0)


@jit
def resolve(location: tl.tensor, numbers: tl.tensor, found: tl.tensor) -> tl.tensor:
    """Replace each miss by where its row was fetched to, or by UNKNOWN."""
    missed = location < 0
    number = tl.load(numbers + (-1 - location), missed, 0)
    return tl.where(missed, tl.load(found + 2 * number, missed, 0), location)


@jit
def copy_rows(
    target: tl.tensor,
    source: tl.tensor,
    size: tl.tensor,
    WORDS: tl.constexpr,
    LONGEST: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Copy `size` bytes for each lane. Addresses and sizes are multiples of ALIGN."""
    to = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), ALIGN)[:, None]
    origin = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), ALIGN)[:, None]
    words = tl.multiple_of((size >> 2).to(tl.int32), ALIGN // 4)[:, None]
    for first in range(0, LONGEST // 4, WORDS):
        word = first + tl.arange(0, WORDS)[None, :]
        tl.store(to + word, tl.load(origin + word, word < words), word < words)
