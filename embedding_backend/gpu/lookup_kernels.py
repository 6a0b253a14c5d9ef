"""The kernels on the way to a reply: probe and pool. Neither changes the cache."""

import triton.language as tl

from embedding_backend import bags
from embedding_backend.gpu.common import (
    BUCKETS,
    CLAIM_MASK,
    DISTINCT,
    EVENTS,
    EXTENT_WORDS,
    FILTER_AT,
    FILTER_WORDS,
    N_IDS,
    N_ROWS,
    NOW,
    OVERLAY_HEAD,
    PER_EVENTS,
    ROUTE_WORDS,
    ROW_BYTES,
    ROWS,
    SETS,
    SLOTS_AT,
    TICKS,
    UNKNOWN,
    WAYS,
    WHOLE,
    any_of,
    field_positions,
    find_row,
    flip,
    home_set,
    jit,
    mix,
    resolve,
    row_location,
    slot_hash,
    spread,
)
from embedding_backend.store import codecs
from embedding_backend.store import filter as bloom
from embedding_backend.store.overlay import DELETED

_NUMBER, _COLUMN, _MEAN, _FEATURE_WORDS = field_positions(bags.FEATURE, "number", "column", "mean")
_FP32, _FP16 = tl.constexpr(codecs.FP32), tl.constexpr(codecs.FP16)
_INT8_TRAILER = tl.constexpr(codecs.INT8_TRAILER)
_FILTER_BITS = tl.constexpr(bloom.BITS_PER_ID)
_DELETED = tl.constexpr(DELETED)
_UNROLL = tl.constexpr(4)  # rows of a bag in flight at once


@jit
def probe(
    header: tl.tensor,
    ids: tl.tensor,
    tables: tl.tensor,
    routes: tl.tensor,
    extents: tl.tensor,
    overlay: tl.tensor,
    keys: tl.tensor,
    slot_tables: tl.tensor,
    clock: tl.tensor,
    locations: tl.tensor,
    id_slots: tl.tensor,
    claims: tl.tensor,
    numbers: tl.tensor,
    entries: tl.tensor,
    wanted: tl.tensor,
    BLOCK: tl.constexpr,
    ANY_WHOLE: tl.constexpr,
    ANY_PARTIAL: tl.constexpr,
) -> None:
    """Give every id of every table a location, and list the distinct misses in `wanted`."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < tl.load(header + N_IDS)
    key, table = tl.load(ids + position, live, 0), tl.load(tables + position, live, 0)
    route, extent = routes + table * ROUTE_WORDS, extents + table * EXTENT_WORDS
    whole = tl.load(route + WHOLE) != 0
    location = tl.zeros([BLOCK], tl.int64)
    unchanged = live
    if tl.load(overlay) != 0:  # decided at run time, so the first delta compiles nothing
        patch = overlay + table * EXTENT_WORDS + OVERLAY_HEAD
        row = find_row(patch, key, live)
        unchanged = live & (row < 0)
        location = row_location(patch, tl.where(row == _DELETED, -1, row))
    if ANY_WHOLE:
        held_whole = row_location(extent, find_row(extent, key, unchanged & whole))
        location = tl.where(unchanged, held_whole, location)
    if ANY_PARTIAL:
        if tl.program_id(0) == 0:
            tl.store(
                clock + NOW,
                tl.load(clock + EVENTS) * tl.load(clock + TICKS) // tl.load(clock + PER_EVENTS),
            )
        partial = unchanged & ~whole
        hashed = slot_hash(table, key)
        slot = _cached_slot(route, keys, slot_tables, table, key, hashed, partial)
        hit = slot >= 0
        location = tl.where(
            hit, tl.load(route + SLOTS_AT) + slot * tl.load(route + ROW_BYTES), location
        )
        tl.store(id_slots + position, slot.to(tl.int32), live)

        missed = _may_exist(route, extent, key, partial & ~hit)
        entry, first = _claim(header, claims, ids, tables, position, table, key, hashed, missed)
        location = tl.where(missed, (-1 - entry).to(tl.int64), location)
        firsts = first.to(tl.int32)
        if any_of(first):
            base = tl.atomic_add(header + DISTINCT, tl.sum(firsts, 0).to(tl.int64), sem="relaxed")
            number = base + tl.cumsum(firsts, 0) - 1
            tl.store(numbers + entry, number.to(tl.int32), first)
            tl.store(entries + number, entry, first)
            tl.store(wanted + 2 * number, table.to(tl.int64), first)
            tl.store(wanted + 2 * number + 1, key, first)
    tl.store(locations + position, location, live)


@jit
def _cached_slot(
    route: tl.tensor,
    keys: tl.tensor,
    slot_tables: tl.tensor,
    table: tl.tensor,
    key: tl.tensor,
    hashed: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Return the slot that holds each live id, or -1."""
    cached = live & (tl.load(route + SETS) > 0)
    first = home_set(route, hashed, cached) * WAYS
    way = tl.arange(0, WAYS)[None, :]
    slot = first[:, None] + way
    same = tl.load(keys + slot, cached[:, None], 0) == key[:, None]
    same = same & (tl.load(slot_tables + slot, cached[:, None], -1).to(tl.int32) == table[:, None])
    found = tl.max(tl.where(same, way, -1), 1)
    return tl.where(found >= 0, first + found, -1)


@jit
def _may_exist(route: tl.tensor, extent: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Say which live ids may have a row: those in a direct table's range, or that pass a filter."""
    in_range = (tl.load(extent + BUCKETS) > 0) | ((key >= 0) & (key < tl.load(extent + ROWS)))
    words = tl.load(route + FILTER_WORDS, live, 0)
    hashed = mix(key)
    at = tl.load(route + FILTER_AT) + 8 * spread(hashed, words)
    word = tl.load(at.to(tl.pointer_type(tl.int64)), words > 0, -1)
    passed = word * 0 + 1
    for bit in tl.static_range(_FILTER_BITS):
        passed = passed & (word >> ((hashed >> (6 * bit)) & 63).to(tl.int64))
    return live & in_range & (passed != 0)


@jit
def _claim(
    header: tl.tensor,
    claims: tl.tensor,
    ids: tl.tensor,
    tables: tl.tensor,
    position: tl.tensor,
    table: tl.tensor,
    key: tl.tensor,
    hashed: tl.tensor,
    missed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Enter each missed id in the claims. Returns its entry, and whether this lane took it first.

    An entry is two words: the id's earliest position in the batch, and its occurrences. Holding a
    position rather than the id leaves every 64-bit id usable, and lets one 32-bit swap claim it.
    """
    mask = tl.load(header + CLAIM_MASK).to(tl.int32)
    entry = hashed.to(tl.int32) & mask
    mine = flip(position)
    pending, first = missed, position < 0
    while any_of(pending):
        # The swap has no mask, so idle lanes spread out and expect a value that is never there.
        place = tl.where(pending, entry, position & mask)
        seen = tl.atomic_cas(claims + 2 * place, tl.where(pending, 0, -1), mine, sem="relaxed")
        first = first | (pending & (seen == 0))
        pending = pending & (seen != 0)
        other_key = tl.load(ids + flip(seen), pending, 0)
        other_table = tl.load(tables + flip(seen), pending, 0)
        pending = pending & ((other_key != key) | (other_table != table))
        entry = tl.where(pending, (entry + 1) & mask, entry)
    tl.atomic_max(claims + 2 * entry, mine, missed & ~first, sem="relaxed")
    tl.atomic_add(claims + 2 * entry + 1, 1, missed, sem="relaxed")
    return entry, first


@jit
def pool(
    header: tl.tensor,
    offsets: tl.tensor,
    locations: tl.tensor,
    numbers: tl.tensor,
    found: tl.tensor,
    members: tl.tensor,
    defaults: tl.tensor,
    out: tl.tensor,
    MEMBERS: tl.constexpr,
    FEATURES: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CODEC: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum bags left to right, for all the features of one width and row type.

    A program takes one feature's bags from BAGS rows, since those tend to be equally long.
    """
    member = members + tl.program_id(0) % MEMBERS * _FEATURE_WORDS
    row = (tl.program_id(0) // MEMBERS * BAGS + tl.arange(0, BAGS)).to(tl.int64)
    live = row < tl.load(header + N_ROWS)
    bag = offsets + row * FEATURES + tl.load(member + _NUMBER)
    start = tl.load(bag, live, 0)
    length = tl.load(bag + 1, live, 0) - start
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    out_column = tl.multiple_of(tl.load(member + _COLUMN), OUT_ALIGN) + column
    default = tl.load(defaults + out_column, column < WIDTH, 0.0)

    location = resolve(tl.load(locations + start, length > 0, 0), numbers, found)
    first = _decode(location, default, column, WIDTH, CODEC, SIZE, ALIGN)
    total = tl.where((length > 0)[:, None], first, 0.0)
    longest = tl.max(length, 0)
    done = 1
    while done < longest:
        for ahead in tl.static_range(_UNROLL):
            present = done + ahead < length
            location = resolve(
                tl.load(locations + start + done + ahead, present, 0), numbers, found
            )
            addend = _decode(location, default, column, WIDTH, CODEC, SIZE, ALIGN)
            total = tl.where(present[:, None], total + addend, total)
        done += _UNROLL
    if (tl.load(member + _MEAN) != 0) & (longest > 1):
        divisor = tl.maximum(length, 1).to(tl.float32)[:, None]
        total = tl.div_rn(total, tl.broadcast_to(divisor, BAGS, COLUMNS))
    tl.store(out + row[:, None] * OUT_WIDTH + out_column, total, live[:, None] & (column < WIDTH))


@jit
def _decode(
    location: tl.tensor,
    default: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    CODEC: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Read some columns of each row, or of the default vector, for hits and misses alike."""
    known = location != UNKNOWN
    mask = known[:, None] & (column < WIDTH)
    if CODEC == _FP32:
        at = tl.multiple_of(location.to(tl.pointer_type(tl.float32)), ALIGN)
        values = tl.load(at[:, None] + column, mask, 0.0)
    elif CODEC == _FP16:
        at = tl.multiple_of(location.to(tl.pointer_type(tl.float16)), ALIGN)
        values = tl.load(at[:, None] + column, mask, 0.0).to(tl.float32)
    else:
        at = tl.multiple_of(location.to(tl.pointer_type(tl.uint8)), ALIGN)
        trailer = (location + (SIZE - _INT8_TRAILER)).to(tl.pointer_type(tl.float32))
        scale, offset = tl.load(trailer, known, 0.0), tl.load(trailer + 1, known, 0.0)
        steps = tl.load(at[:, None] + column, mask, 0).to(tl.float32)
        values = steps * scale[:, None] + offset[:, None]
    return tl.where(known[:, None], values, default)
