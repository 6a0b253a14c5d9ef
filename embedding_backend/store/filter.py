"""A Bloom filter over a hashed table's ids: it may pass an unknown id, and never rejects a known.

All of an id's bits are in one 64-bit word, so a test is one read. Words follow the hash in the
same order as the index's buckets, which makes building it one sequential pass.
"""

import numpy as np

from embedding_backend.arrays import Array, Int64s
from embedding_backend.hashing import mix, spread
from embedding_backend.jit import kernel
from embedding_backend.store.index import PLACES

IDS_PER_WORD = 5  # 1.6 bytes a row
BITS_PER_ID = 5


def filter_words(rows: int) -> int:
    return rows // IDS_PER_WORD + 1


def build_filter(index: Array, rows: int) -> Int64s:
    words = np.zeros(filter_words(rows), np.int64)
    _fill(index, words)
    return words


@kernel
def _fill(index: Array, words: Int64s) -> None:
    for bucket in index:
        for place in range(min(bucket["fill"], PLACES)):
            hashed = mix(bucket["ids"][place])
            for bit in range(BITS_PER_ID):
                words[spread(hashed, len(words))] |= 1 << ((np.int64(hashed) >> 6 * bit) & 63)
