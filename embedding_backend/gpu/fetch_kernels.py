"""The zero-copy miss path: kernels read the pinned host copy, once per distinct miss.

Scattered reads over the bus are limited by address translation, not by bandwidth. So `search` finds
each row and counts it into a *region* of host memory, `arrange` lists the rows region by region,
and `fetch` copies them in that order, with few enough in flight to stay in a few regions.
"""

import triton.language as tl

from embedding_backend.gpu.common import (
    DISTINCT,
    EXTENT_WORDS,
    PRIORITIES_AT,
    ROUTE_WORDS,
    ROW_BYTES,
    UNKNOWN,
    copy_rows,
    find_row,
    jit,
    row_location,
)

MOST_REGIONS = 4096


@jit
def search(
    header: tl.tensor,
    wanted: tl.tensor,
    routes: tl.tensor,
    extents: tl.tensor,
    found: tl.tensor,
    regions: tl.tensor,
    turns: tl.tensor,
    BLOCK: tl.constexpr,
    PRIORITIES: tl.constexpr,
    REGIONS: tl.constexpr,
    REGION_BITS: tl.constexpr,
) -> None:
    """Give each distinct miss its host location, its priority, and a turn in its region."""
    if tl.program_id(0) * BLOCK < tl.load(header + DISTINCT):
        number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        live = number < tl.load(header + DISTINCT)
        table = tl.load(wanted + 2 * number, live, 0)
        extent = extents + table * EXTENT_WORDS
        row = find_row(extent, tl.load(wanted + 2 * number + 1, live, 0), live)
        location = row_location(extent, row)
        tl.store(found + 2 * number, location, live)
        region = _region(location, REGIONS, REGION_BITS)
        turn = tl.atomic_add(regions + region, 1, live, sem="relaxed")
        tl.store(turns + number, turn, live)
        if PRIORITIES:
            at = tl.load(routes + table * ROUTE_WORDS + PRIORITIES_AT) + 4 * row
            priority = tl.load(at.to(tl.pointer_type(tl.int32)), row >= 0, 0)
            tl.store(found + 2 * number + 1, priority.to(tl.int64) & 0xFFFFFFFF, live)


@jit
def arrange(
    header: tl.tensor,
    found: tl.tensor,
    regions: tl.tensor,
    turns: tl.tensor,
    order: tl.tensor,
    BLOCK: tl.constexpr,
    REGIONS: tl.constexpr,
    REGION_BITS: tl.constexpr,
) -> None:
    """List the distinct misses in `order`, region by region. It completes a counting sort."""
    if tl.program_id(0) * BLOCK < tl.load(header + DISTINCT):
        number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        live = number < tl.load(header + DISTINCT)
        sizes = tl.load(regions + tl.arange(0, REGIONS))
        region = _region(tl.load(found + 2 * number, live, 0), REGIONS, REGION_BITS)
        first = tl.gather(tl.cumsum(sizes, 0) - sizes, region, 0)
        tl.store(order + first + tl.load(turns + number, live, 0), number, live)


@jit
def fetch(
    header: tl.tensor,
    wanted: tl.tensor,
    routes: tl.tensor,
    found: tl.tensor,
    order: tl.tensor,
    fetch_buffer: tl.tensor,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
    LONGEST: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ROWS: tl.constexpr,
    BUFFER_STRIDE: tl.constexpr,
) -> None:
    """Copy rows to `fetch_buffer` on the device, and point `found` at the copies.

    Rows that do not fit in the buffer keep their host address, which later kernels read just as
    well, only more slowly.
    """
    count = tl.minimum(tl.load(header + DISTINCT), BUFFER_ROWS)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < count:
        place = start + tl.arange(0, BLOCK)
        number = tl.load(order + place, place < count, 0)
        source = tl.load(found + 2 * number, place < count, 0)
        known = source != UNKNOWN
        route = routes + tl.load(wanted + 2 * number, known, 0) * ROUTE_WORDS
        target = fetch_buffer.to(tl.int64) + place * BUFFER_STRIDE
        copy_rows(target, source, tl.load(route + ROW_BYTES, known, 0), WORDS, LONGEST, ALIGN)
        tl.debug_barrier()  # several warps may read the location that one of them now replaces
        tl.store(found + 2 * number, target, known)
        start += tl.num_programs(0) * BLOCK


@jit
def _region(location: tl.tensor, REGIONS: tl.constexpr, REGION_BITS: tl.constexpr) -> tl.tensor:
    """Return the region of host memory in which each location lies. Far ones wrap around."""
    return ((location >> REGION_BITS) % REGIONS).to(tl.int32)
