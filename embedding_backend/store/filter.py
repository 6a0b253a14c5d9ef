"""A Bloom filter over a hashed table's ids. It passes every known id, and a few unknown ones.

All of an id's bits are in one 64-bit word, so a test is one read. Words follow the hash in the
same order as the index's buckets, which makes building it one sequential pass.
"""

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.native.hashing import mix, spread
from embedding_backend.native.intrinsics import peek
from embedding_backend.native.jit import helper, kernel
from embedding_backend.store.index import PLACES

IDS_PER_WORD = 5  # 1.6 bytes a row
BITS_PER_ID = 5


def filter_words(rows: int) -> int:
    """Return how many 64-bit words the filter of a table with so many rows has."""
    return rows // IDS_PER_WORD + 1


def build_filter(index: Array, rows: int) -> Int64s:
    """Return the words of the filter of the ids in a table's index."""
    words = np.zeros(filter_words(rows), np.int64)
    _fill(index, words)
    return words


@helper
def may_hold(words_at: int, words: int, key: int) -> bool:
    """Test an id against the filter at address `words_at`. False means that it has no row."""
    hashed = mix(key)
    bits = _bits(hashed)
    return bool(peek(words_at + 8 * spread(hashed, words), np.int64) & bits == bits)


@helper
def _bits(hashed: np.uint64) -> np.int64:
    """Return the bits that an id sets in its word."""
    bits = np.int64(0)
    for bit in range(BITS_PER_ID):
        bits |= 1 << ((np.int64(hashed) >> 6 * bit) & 63)
    return bits


@kernel
def _fill(index: Array, words: Int64s) -> None:
    for bucket in index:
        for place in range(min(bucket["fill"], PLACES)):
            hashed = mix(bucket["ids"][place])
            words[spread(hashed, len(words))] |= _bits(hashed)
