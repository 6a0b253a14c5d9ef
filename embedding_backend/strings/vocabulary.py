"""A map from tokens to ids, which is read where it lies and checks every byte that it reads.

    uint64 [tokens + 1]   where each bucket starts, and then the end of the file
    buckets               each a uint32 checksum, and then its entries
    an entry              an int64 id, a uint32 length, and the token's bytes

A token's bucket follows from its Fingerprint64, and there are as many buckets as tokens. A lookup
thus reads two places in memory, and compares whole tokens.

A large file cannot be checksummed in the time that a start may take, so a lookup checks the bucket
that it reads, even an empty one. The checksum also covers the bucket's number, and a digest of the
whole vocabulary that is kept elsewhere. So a wrong start, a zeroed page and another vocabulary's
file are all errors, and never a wrong id or a missed token.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy import uint64

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import FormatError
from embedding_backend.native.hashing import mix, spread
from embedding_backend.native.intrinsics import (
    CACHE_LINE,
    address,
    copy_bytes,
    peek,
    poke,
    prefetch,
    same_bytes,
)
from embedding_backend.native.jit import helper, kernel
from embedding_backend.strings.farmhash import fingerprint64
from embedding_backend.strings.tokens import Tokens

_START_BYTES, _CHECKSUM_BYTES = 8, 4
_LENGTH_OFFSET, _TOKEN_OFFSET = 8, 12  # within an entry
_BLOCK = 64  # tokens whose buckets are in flight at once
_DAMAGED = -1


class DuplicateToken(ValueError):
    """A token is listed twice, with these two ids."""

    def __init__(self, token: bytes, first: int, second: int) -> None:
        self.token, self.first, self.second = token, first, second


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary's bytes, in memory or mapped. `name` is for messages."""

    content: Array  # uint8
    tokens: int
    digest: int  # of its tokens and their ids, in any order
    name: str = "the vocabulary"

    def __post_init__(self) -> None:
        if not 0 < self.tokens < len(self.content) // _START_BYTES:
            raise FormatError(f"{self.name} is damaged: it cannot hold {self.tokens:,} tokens")
        self.content.flags.writeable = False  # as a mapping is, so that one kernel serves both

    @classmethod
    def build(cls, tokens: Tokens, ids: Int64s) -> Self:
        """Make the vocabulary of one or more tokens, or raise DuplicateToken."""
        count = len(tokens)
        fixed = count * (_START_BYTES + _CHECKSUM_BYTES + _TOKEN_OFFSET) + _START_BYTES
        content = np.zeros(fixed + len(tokens.data) - count, np.uint8)
        starts = content[: (count + 1) * _START_BYTES].view(np.int64)
        digest = _fill(tokens.data, tokens.starts, ids, content, starts)
        first, second = _seal(content, starts, digest)
        if second:
            length = int(content[first + _LENGTH_OFFSET :][:4].view(np.uint32)[0])
            both = (int(content[at:][:8].view(np.int64)[0]) for at in (first, second))
            raise DuplicateToken(content[first + _TOKEN_OFFSET :][:length].tobytes(), *both)
        return cls(content, count, digest)

    def look_up(self, tokens: Tokens, other: int) -> tuple[Int64s, int]:
        """Return the tokens' ids, and how many are not in the vocabulary and so got `other`."""
        ids = np.empty(len(tokens), np.int64)
        absent = _look_up(
            self.content, self.tokens, self.digest, tokens.data, tokens.starts, other, ids
        )
        if absent == _DAMAGED:
            raise FormatError(
                f"{self.name} is damaged: the checksum differs for a token in this request; copy "
                "or convert this version again"
            )
        return ids, absent


@helper
def _checksum(start: int, end: int, bucket: int, digest: int) -> np.uint32:
    """Return the checksum of the bucket that lies between two addresses."""
    entries = fingerprint64(start + _CHECKSUM_BYTES, end - start - _CHECKSUM_BYTES)
    return np.uint32(mix(entries ^ mix(digest ^ bucket)))


@helper
def _next_entry(entry: int) -> int:
    return entry + _TOKEN_OFFSET + int(np.int64(peek(entry + _LENGTH_OFFSET, np.uint32)))


@helper
def _find(entry: int, end: int, token: int, length: int) -> int:
    """Return the address of a token's entry among those between two addresses, or 0."""
    while entry < end:
        following = _next_entry(entry)
        own = entry + _TOKEN_OFFSET
        if following - own == length and same_bytes(own, token, length):
            return entry
        entry = following
    return 0


@kernel
def _look_up(
    content: Array, buckets: int, digest: int, data: Array, starts: Int64s, other: int, ids: Int64s
) -> int:
    """Fill `ids`, and return how many tokens are absent, or _DAMAGED."""
    base, absent = address(content), 0
    for first in range(0, len(ids), _BLOCK):
        last = min(first + _BLOCK, len(ids))
        for i in range(first, last):  # Until its last pass, `ids` holds each token's bucket.
            hashed = fingerprint64(address(data) + starts[i], starts[i + 1] - starts[i] - 1)
            ids[i] = spread(hashed, buckets)
            prefetch(base + ids[i] * _START_BYTES)
        for i in range(first, last):
            start = peek(base + ids[i] * _START_BYTES, np.int64)
            prefetch(base + start)
            prefetch(base + start + CACHE_LINE)
        for i in range(first, last):
            start = peek(base + ids[i] * _START_BYTES, np.int64)
            end = peek(base + (ids[i] + 1) * _START_BYTES, np.int64)
            if not 0 <= start < end <= len(content) or end - start < _CHECKSUM_BYTES:
                return _DAMAGED
            if peek(base + start, np.uint32) != _checksum(base + start, base + end, ids[i], digest):
                return _DAMAGED
            token, length = address(data) + starts[i], starts[i + 1] - starts[i] - 1
            entry = _find(base + start + _CHECKSUM_BYTES, base + end, token, length)
            ids[i] = peek(entry, np.int64) if entry else other
            absent += entry == 0
    return absent


@kernel
def _fill(data: Array, starts: Int64s, ids: Int64s, content: Array, buckets: Int64s) -> int:
    """Sort the entries into `content`, of which `buckets` is the start. Returns the digest."""
    count, digest = len(ids), uint64(0)
    homes = np.empty(count, np.uint32)
    for i in range(count):
        hashed = fingerprint64(address(data) + starts[i], starts[i + 1] - starts[i] - 1)
        homes[i] = spread(hashed, count)
        digest += mix(hashed ^ mix(ids[i]))
    for i in range(count):
        buckets[homes[i]] += _TOKEN_OFFSET + starts[i + 1] - starts[i] - 1
    end = len(buckets) * _START_BYTES
    for bucket in range(count):
        end += _CHECKSUM_BYTES + buckets[bucket]
        buckets[bucket] = end
    buckets[count] = end
    for i in range(count - 1, -1, -1):  # Each bucket fills from its end, so it keeps their order.
        length = starts[i + 1] - starts[i] - 1
        buckets[homes[i]] -= _TOKEN_OFFSET + length
        entry = address(content) + buckets[homes[i]]
        poke(entry, ids[i])
        poke(entry + _LENGTH_OFFSET, np.uint32(length))
        copy_bytes(entry + _TOKEN_OFFSET, address(data) + starts[i], length)
    for bucket in range(count):
        buckets[bucket] -= _CHECKSUM_BYTES
    return int(np.int64(digest >> uint64(1)))


@kernel
def _seal(content: Array, buckets: Int64s, digest: int) -> tuple[int, int]:
    """Write the checksums. Returns where two entries of one token are, or else zeros."""
    base = address(content)
    for bucket in range(len(buckets) - 1):
        start, end = base + buckets[bucket], base + buckets[bucket + 1]
        entry = start + _CHECKSUM_BYTES
        while entry < end:
            token, following = entry + _TOKEN_OFFSET, _next_entry(entry)
            earlier = _find(start + _CHECKSUM_BYTES, entry, token, following - token)
            if earlier:
                return earlier - base, entry - base
            entry = following
        poke(start, _checksum(start, end, bucket, digest))
    return 0, 0
