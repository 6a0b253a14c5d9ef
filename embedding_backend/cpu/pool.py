"""Pooling on a CPU: from the locations of a batch's rows to the sum or mean of each bag.

A location is an address, so a row in a cache and a row in a file go through the same decoder.
A bag is summed left to right in float32, starting from its first row; a mean then divides once.

The kernel is compiled for each width and row type. With both constant, a row is a few vector
moves with no loop or branch around them, which measured over twice as fast as one kernel for all.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Array, Floats, Int32s, Int64s
from embedding_backend.native import intrinsics as simd
from embedding_backend.native.intrinsics import CACHE_LINE, address, peek, prefetch, zeros
from embedding_backend.native.jit import helper, kernel
from embedding_backend.native.memory import aligned_empty
from embedding_backend.store.base import UNKNOWN
from embedding_backend.store.codecs import CODECS, FP16, FP32, INT8_TRAILER, RowType, row_bytes

AHEAD = 16  # ids between a row's prefetch and its use
BLOCK = 64  # columns summed at once: eight of AVX2's sixteen registers
ALIGNED_VALUES = 1 << 14  # With fewer, aligning the output takes longer than it saves.
PREFETCHED_BYTES = 1024  # of a longer row, the processor fetches the rest by itself


def pool(bags: Bags, locations: Int64s) -> Floats:
    """Pool the bags, given each id's location. Returns float32 [rows, layout.width]."""
    layout = bags.layout
    size = bags.rows * layout.width
    allocate = aligned_empty if size >= ALIGNED_VALUES else np.empty
    out = allocate(size, np.float32).reshape(bags.rows, layout.width)
    for (width, dtype), members in layout.groups.items():
        copy_rows, sum_bags = _kernels_for(width, dtype)
        if bags.regular and layout.one_hot:
            copy_rows(layout.defaults, locations, out)
        else:
            sum_bags(members, len(layout.names), layout.defaults, bags.offsets, locations, out)
    return out


@helper
def _decode(
    row_format: tuple[int, int], location: int, default: int, column: int, like: Any
) -> Any:
    """Read a row's values from `column` on, as many as the vector `like` has lanes.

    `row_format` is the codec and the bytes in a row. `default` is the default vector's address.
    """
    codec, size = row_format
    if location == UNKNOWN:
        return simd.load_fp32(default + 4 * column, like)
    if codec == FP32:
        return simd.load_fp32(location + 4 * column, like)
    if codec == FP16:
        return simd.load_fp16(location + 2 * column, like)
    trailer = location + size - INT8_TRAILER
    scaled = simd.multiply(simd.load_uint8(location + column, like), peek(trailer, np.float32))
    return simd.add(scaled, peek(trailer + 4, np.float32))


@helper
def _read_row(
    row_format: tuple[int, int], at: int, last: int, default: int, column: int, like: Any
) -> Any:
    """Decode some columns of the row whose location is stored at `at`, and prefetch a later row.

    `last` is the address of the batch's last location.
    """
    if column == 0:
        size = min(row_format[1], PREFETCHED_BYTES)
        coming = peek(min(at + 8 * AHEAD, last), np.int64)
        for offset in range(0, size, CACHE_LINE):
            prefetch(coming + offset)
        if size % CACHE_LINE and CACHE_LINE % size:  # such rows may start inside a line
            prefetch(coming + size - 1)
    return _decode(row_format, peek(at, np.int64), default, column, like)


@helper
def _sum_bag(
    row_format: tuple[int, int], bag: tuple[int, int, int, int], mean: int, column: int, like: Any
) -> Any:
    """Pool some columns of one bag. An empty bag gives `like`, which is all zeros."""
    at, length, last, default = bag
    if length == 0:
        return like
    total = _read_row(row_format, at, last, default, column, like)
    if length == 1:
        return total
    for i in range(1, length):
        total = simd.add(total, _read_row(row_format, at + 8 * i, last, default, column, like))
    return simd.divide(total, np.float32(length)) if mean else total


@cache
def _kernels_for(width: int, dtype: RowType) -> tuple[Callable[..., None], Callable[..., None]]:
    """Return the kernels `copy_rows` and `sum_bags` for one width and row type."""
    row_format = (CODECS[dtype], row_bytes(dtype, width))
    blocks = (width - 1) // BLOCK  # whole blocks before the last one
    rest = width - blocks * BLOCK

    def copy_rows(defaults: Floats, locations: Int64s, out: Floats) -> None:
        """Write the rows end to end, which is enough with one id a bag and one width."""
        at, target = address(locations), address(out)
        last = at + 8 * (len(locations) - 1)
        start = address(defaults)
        for _ in range(len(out)):
            for default in range(start, start + 4 * len(defaults), 4 * width):
                for column in range(0, blocks * BLOCK, BLOCK):
                    simd.write_fp32(
                        target + 4 * column,
                        _read_row(row_format, at, last, default, column, zeros(BLOCK)),
                    )
                column = blocks * BLOCK
                simd.write_fp32(
                    target + 4 * column,
                    _read_row(row_format, at, last, default, column, zeros(rest)),
                )
                at += 8
                target += 4 * width

    def sum_bags(
        members: Array,
        features: int,
        defaults: Floats,
        offsets: Int32s,
        locations: Int64s,
        out: Floats,
    ) -> None:
        """Pool the bags of `members`, the features that have this width and row type."""
        first = address(locations)
        last = first + 8 * (len(locations) - 1)
        for row in range(len(out)):
            bounds = address(offsets) + 4 * row * features
            out_row = address(out) + 4 * row * out.shape[1]
            for number in range(len(members)):
                member = members[number]
                start = peek(bounds + 4 * member.number, np.int32)
                length = peek(bounds + 4 * member.number + 4, np.int32) - start
                default = address(defaults) + 4 * member.column
                target, mean = out_row + 4 * member.column, member.mean
                bag = (first + 8 * start, length, last, default)
                for column in range(0, blocks * BLOCK, BLOCK):
                    simd.write_fp32(
                        target + 4 * column, _sum_bag(row_format, bag, mean, column, zeros(BLOCK))
                    )
                column = blocks * BLOCK
                simd.write_fp32(
                    target + 4 * column, _sum_bag(row_format, bag, mean, column, zeros(rest))
                )

    for function in (copy_rows, sum_bags):  # numba names its cache files after these.
        function.__qualname__ = f"{function.__name__}_{dtype}x{width}"
    return kernel(copy_rows), kernel(sum_bags)
