"""The cache's kernels on a CPU. `probe` only reads; `touch` and `admit` run after the lookup."""

from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache import policy
from embedding_backend.cache.counters import (
    ADMISSIONS,
    CACHED_ROWS,
    EVICTIONS,
    HITS,
    MISSES,
    UNKNOWNS,
)
from embedding_backend.cache.geometry import BIDS, WAYS
from embedding_backend.cache.policy import (
    ADAPTIVE,
    CLOCK_MASK,
    CUSTOM,
    LFU,
    PRIORITY_BIAS,
    slot_hash,
)
from embedding_backend.cache.slots import BLOCKED, EMPTY, Slots
from embedding_backend.native.hashing import spread
from embedding_backend.native.intrinsics import (
    CACHE_LINE,
    address,
    copy_bytes,
    lowest_bit,
    matches,
    prefetch,
)
from embedding_backend.native.jit import helper, kernel
from embedding_backend.store.base import UNKNOWN
from embedding_backend.store.reader import locate_one

WHOLE, MISSED = -1, -2  # in `id_slots`, where any other value is the slot that was hit
LAST = (1 << 31) - 1  # a bid is `rank << 31 | LAST - order`: higher rank wins, then earlier order
_BLOCK = 64  # ids whose sets are in flight at once


@helper
def _home_set(route: Any, hashed: np.uint64) -> int:
    """Return the number of the only set in which an id can be cached."""
    return int(route.first_set + spread(hashed, route.sets))


@kernel
def probe(
    routes: Array,
    extents: Array,
    keys: Int64s,
    slot_tables: Array,
    tables: Int32s,
    ids: Int64s,
    locations: Int64s,
    id_slots: Int32s,
) -> int:
    """Locate the hits and the ids of whole tables, and fill `id_slots`. Returns how many missed."""
    missed = 0
    for start in range(0, len(ids), _BLOCK):
        stop = min(start + _BLOCK, len(ids))
        for i in range(start, stop):
            route = routes[tables[i]]
            if route.sets:
                id_slots[i] = _home_set(route, slot_hash(tables[i], ids[i])) * WAYS
                prefetch(address(keys) + 8 * id_slots[i])
                prefetch(address(keys) + 8 * id_slots[i] + CACHE_LINE)
                prefetch(address(slot_tables) + 2 * id_slots[i])
        for i in range(start, stop):
            route = routes[tables[i]]
            if route.whole:
                locations[i], id_slots[i] = locate_one(extents[tables[i]], ids[i]), WHOLE
                continue
            first = id_slots[i]  # The loop above left the first slot of the id's set here.
            id_slots[i] = MISSED
            same = matches(address(keys) + 8 * first, ids[i], WAYS) if route.sets else 0
            while same:
                slot = first + lowest_bit(same)
                if slot_tables[slot] == tables[i]:
                    locations[i], id_slots[i] = route.slots_at + slot * route.row_bytes, slot
                    break
                same &= same - 1  # That slot is not this table's, so try the next match.
            missed += id_slots[i] == MISSED
    return missed


@kernel
def distinct_misses(
    tables: Int32s, ids: Int64s, id_slots: Int32s, missed: int, locations: Int64s
) -> tuple[Int32s, Int64s, Int64s]:
    """List the distinct misses in order of first appearance: their tables, ids and occurrences.

    A missed id's entry in `locations` becomes its number in that list.
    """
    size = 16
    while size < 2 * missed:
        size *= 2
    numbers = np.full(size, -1, np.int32)
    missed_tables, missed_ids = np.empty(missed, np.int32), np.empty(missed, np.int64)
    repeats = np.zeros(missed, np.int64)
    count = 0
    for i in range(len(ids)):
        if id_slots[i] == MISSED:
            entry = spread(slot_hash(tables[i], ids[i]), size)
            n = numbers[entry]
            while n >= 0 and (missed_ids[n] != ids[i] or missed_tables[n] != tables[i]):
                entry = (entry + 1) & (size - 1)
                n = numbers[entry]
            if n < 0:
                n = count
                numbers[entry], missed_tables[n], missed_ids[n] = n, tables[i], ids[i]
                count += 1
            locations[i] = n
            repeats[n] += 1
    return missed_tables[:count], missed_ids[:count], repeats[:count]


@kernel
def resolve(id_slots: Int32s, found: Int64s, locations: Int64s) -> None:
    """Give each missed id its location, from `found`, which has one for each distinct miss."""
    for i in range(len(id_slots)):
        if id_slots[i] == MISSED:
            locations[i] = found[locations[i]]


@kernel
def touch(
    slots: Slots,
    strategy: int,
    now: int,
    tables: Int32s,
    locations: Int64s,
    id_slots: Int32s,
    totals: Int64s,
) -> None:
    """Count every occurrence, and credit the slots that were hit."""
    step, max_count = policy.use_scale(strategy)
    counts, stamps = slots.counts, slots.stamps
    for i in range(len(id_slots)):
        slot = id_slots[i]
        if locations[i] == UNKNOWN:
            kind = UNKNOWNS
        elif slot == MISSED:
            kind = MISSES
        else:
            kind = HITS
        totals[tables[i], kind] += 1
        if slot >= 0:
            stamps[slot] = now
            if strategy != CUSTOM:
                counts[slot] = min(counts[slot] + step, max_count)


@kernel
def admit(
    slots: Slots,
    routes: Array,
    strategy: int,
    now: int,
    tables: Int32s,
    ids: Int64s,
    found: Int64s,
    repeats_or_priorities: Int64s,
    totals: Int64s,
) -> int:
    """Offer distinct missed ids to their sets. Returns how many of them had been seen before.

    Newcomers are ranked by their occurrences in the batch, or under the custom strategy by their
    priorities. An unknown id changes nothing.
    """
    step, max_count = policy.use_scale(strategy)
    keys, slot_tables, counts, stamps, bids, ghosts = slots
    homes = np.full(len(ids), -1, np.int64)
    if strategy == CUSTOM:
        ranks = repeats_or_priorities.copy()
    else:
        ranks = np.minimum(repeats_or_priorities * step, max_count)
    returning_ids = 0
    # Find each newcomer's set, and add what its ghost remembers to its rank.
    for n in range(len(ids)):
        if found[n] != UNKNOWN and routes[tables[n]].sets:
            hashed = slot_hash(tables[n], ids[n])
            homes[n] = _home_set(routes[tables[n]], hashed)
            if strategy == ADAPTIVE:
                ranks[n] = min(ranks[n] + policy.recall(ghosts, hashed, now), max_count)
                returning_ids += ranks[n] > step
    # Keep each set's highest bids, in falling order.
    for n in range(len(ids)):
        if homes[n] >= 0:
            if strategy == ADAPTIVE:
                policy.remember(ghosts, slot_hash(tables[n], ids[n]), ranks[n], now)
            bid = ranks[n] << 31 | (LAST - n)
            for place in range(homes[n] * BIDS, (homes[n] + 1) * BIDS):
                bids[place], bid = max(bids[place], bid), min(bids[place], bid)
                if not bid:
                    break
    # Let each bid in turn take its set's coldest slot, unless it is colder itself.
    for home in homes[homes >= 0]:
        for place in range(home * BIDS, (home + 1) * BIDS):
            if not bids[place]:
                break
            n = LAST - (bids[place] & LAST)
            bids[place] = 0
            count = ranks[n] - PRIORITY_BIAS if strategy == CUSTOM else ranks[n]
            slot, coldest = _coldest(slot_tables, counts, stamps, home, strategy, now)
            if strategy != LFU and policy.coldness(strategy, count, 0) > coldest:
                continue
            victim = slot_tables[slot]
            if victim != EMPTY:
                totals[victim, EVICTIONS] += 1
                totals[victim, CACHED_ROWS] -= 1
                if strategy == ADAPTIVE:
                    policy.remember(
                        ghosts, slot_hash(victim, keys[slot]), counts[slot], stamps[slot]
                    )
            keys[slot], slot_tables[slot], counts[slot], stamps[slot] = (
                ids[n],
                tables[n],
                count,
                now,
            )
            route = routes[tables[n]]
            copy_bytes(route.slots_at + slot * route.row_bytes, found[n], route.row_bytes)
            totals[tables[n], ADMISSIONS] += 1
            totals[tables[n], CACHED_ROWS] += 1
    return returning_ids


@helper
def _coldest(
    slot_tables: Array, counts: Int32s, stamps: Int32s, home: int, strategy: int, now: int
) -> tuple[int, int]:
    """Return the first of a set's coldest slots, and its coldness. An empty slot is coldest."""
    chosen, coldest = home * WAYS, -(1 << 62)
    for slot in range(home * WAYS, (home + 1) * WAYS):
        if slot_tables[slot] == EMPTY:
            return slot, 1 << 62
        if slot_tables[slot] != BLOCKED:
            cold = policy.coldness(strategy, counts[slot], (now - stamps[slot]) & CLOCK_MASK)
            if cold > coldest:
                chosen, coldest = slot, cold
    return chosen, coldest


@kernel
def fill_empty_slots(
    slots: Slots, routes: Array, tables: Int32s, ids: Int64s, counts: Int32s
) -> None:
    """Put ids, in the order given, into whatever empty slots their sets have."""
    for n in range(len(ids)):
        first = _home_set(routes[tables[n]], slot_hash(tables[n], ids[n])) * WAYS
        for slot in range(first, first + WAYS):
            if slots.slot_tables[slot] == EMPTY:
                slots.keys[slot], slots.slot_tables[slot] = ids[n], tables[n]
                slots.counts[slot] = counts[n]
            if slots.slot_tables[slot] == tables[n] and slots.keys[slot] == ids[n]:
                break


@kernel
def copy_rows(sources: Int64s, targets: Int64s, row_bytes: Int64s) -> None:
    """Copy each row that exists from its location to its target."""
    for n in range(len(sources)):
        ahead = sources[min(n + 8, len(sources) - 1)]
        for offset in range(0, row_bytes[n], CACHE_LINE):
            prefetch(ahead + offset)
        if sources[n] != UNKNOWN:
            copy_bytes(targets[n], sources[n], row_bytes[n])
