"""Ids that are computed from a token's bytes: by FarmHash, by MurmurHash3, or as hexadecimal."""

import numpy as np
from numpy import uint64

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.native.intrinsics import address, peek
from embedding_backend.native.jit import helper, kernel
from embedding_backend.strings.farmhash import fingerprint64
from embedding_backend.strings.tokens import Tokens

_LOW_32 = uint64(0xFFFFFFFF)
_MOST_DIGITS = 16
_NO_DIGIT = 16
_DIGITS = np.full(256, _NO_DIGIT, np.uint8)  # the value of each byte
_DIGITS[list(b"0123456789abcdef")] = _DIGITS[list(b"0123456789ABCDEF")] = range(16)


class NotHexadecimal(ValueError):
    """The token with this `number` is not up to 16 hexadecimal digits."""

    def __init__(self, number: int) -> None:
        self.number = number


def hash_tokens(tokens: Tokens, kind: str, buckets: int | None) -> Int64s:
    """Return each token's unsigned hash modulo `buckets`, or with none, the hash's bits."""
    ids = np.empty(len(tokens), np.int64)
    done = _KERNELS[kind](tokens.data, tokens.starts, buckets or 0, ids)
    if done < len(ids):
        raise NotHexadecimal(done)
    return ids


@helper
def _bucket(value: uint64, buckets: int) -> np.int64:
    return np.int64(value % uint64(buckets) if buckets else value)


@helper
def _rotate_32(value: uint64, bits: int) -> uint64:
    low = value & _LOW_32
    return (low << uint64(bits)) | (low >> uint64(32 - bits))


@helper
def _scramble(word: uint64) -> uint64:
    return _rotate_32(word * uint64(0xCC9E2D51), 15) * uint64(0x1B873593)


@helper
def _murmur3_32(start: int, length: int) -> uint64:
    """MurmurHash3_x86_32 with seed 0. Bits above the lowest 32 are dropped before they matter."""
    state, tail, tail_start = uint64(0), uint64(0), start + length - length % 4
    for at in range(start, tail_start, 4):
        state = _rotate_32(state ^ _scramble(uint64(peek(at, np.uint32))), 13)
        state = state * uint64(5) + uint64(0xE6546B64)
    for place in range(length % 4):
        tail |= uint64(peek(tail_start + place, np.uint8)) << uint64(8 * place)
    state = (state ^ _scramble(tail) ^ uint64(length)) & _LOW_32
    state = ((state ^ (state >> uint64(16))) * uint64(0x85EBCA6B)) & _LOW_32
    state = ((state ^ (state >> uint64(13))) * uint64(0xC2B2AE35)) & _LOW_32
    return state ^ (state >> uint64(16))


# Each kernel fills `ids`, and returns how many tokens it read before one that it could not.


@kernel
def _farmhash64(data: Array, starts: Int64s, buckets: int, ids: Int64s) -> int:
    for i in range(len(ids)):
        value = fingerprint64(address(data) + starts[i], starts[i + 1] - starts[i] - 1)
        ids[i] = _bucket(value, buckets)
    return len(ids)


@kernel
def _murmur3(data: Array, starts: Int64s, buckets: int, ids: Int64s) -> int:
    for i in range(len(ids)):
        value = _murmur3_32(address(data) + starts[i], starts[i + 1] - starts[i] - 1)
        ids[i] = _bucket(value, buckets)
    return len(ids)


@kernel
def _hex(data: Array, starts: Int64s, buckets: int, ids: Int64s) -> int:
    for i in range(len(ids)):
        start, end = starts[i], starts[i + 1] - 1
        if end - start > 2 and data[start] == ord("0") and data[start + 1] in (ord("x"), ord("X")):
            start += 2
        if end - start > _MOST_DIGITS:
            return i
        value = uint64(0)
        for place in range(start, end):
            digit = _DIGITS[data[place]]
            if digit == _NO_DIGIT:
                return i
            value = (value << uint64(4)) | uint64(digit)
        ids[i] = _bucket(value, buckets)
    return len(ids)


_KERNELS = {"farmhash64": _farmhash64, "murmur3": _murmur3, "hex": _hex}
