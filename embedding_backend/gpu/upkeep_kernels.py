"""The kernels that run after a reply has left: touch, bid, settle and fill.

They apply cache/policy.py, and make the same choices as the CPU's kernels. Exactly one lane settles
each set, and rows are copied only once the directory is final, so a slot's id and row cannot come
apart. Ghosts are the one place where lanes may race, and losing that race only forgets an id.
"""

import triton.language as tl

from embedding_backend.cache import counters, geometry, policy, slots
from embedding_backend.gpu.common import (
    DISTINCT,
    EVENTS,
    N_IDS,
    NOW,
    ROUTE_WORDS,
    ROW_BYTES,
    SETS,
    SLOTS_AT,
    UNKNOWN,
    WAYS,
    any_of,
    copy_rows,
    flip,
    home_set,
    jit,
    resolve,
    slot_hash,
)

STRIPES = 64  # copies of each counter, so that atomics on one table do not queue

# A kernel can read only globals that are constexpr.
_STRIPES = tl.constexpr(STRIPES)
_COUNTERS = tl.constexpr(counters.COUNT)
_HITS = tl.constexpr(counters.HITS)
_MISSES = tl.constexpr(counters.MISSES)
_UNKNOWNS = tl.constexpr(counters.UNKNOWNS)
_ADMISSIONS = tl.constexpr(counters.ADMISSIONS)
_EVICTIONS = tl.constexpr(counters.EVICTIONS)
_BIDS = tl.constexpr(geometry.BIDS)
_EMPTY = tl.constexpr(slots.EMPTY)
_BLOCKED = tl.constexpr(slots.BLOCKED)
_ADAPTIVE = tl.constexpr(policy.ADAPTIVE)
_LFU = tl.constexpr(policy.LFU)
_EPOCH_LFU = tl.constexpr(policy.EPOCH_LFU)
_CUSTOM = tl.constexpr(policy.CUSTOM)
_CLOCK_MASK = tl.constexpr(policy.CLOCK_MASK)
_PRIORITY_BIAS = tl.constexpr(policy.PRIORITY_BIAS)
_ONE_USE_WAIT = tl.constexpr(policy.HORIZON * policy.ONE_USE)
_HALF_LIFE = tl.constexpr(policy.GHOST_HALF_LIFE)
_GHOST_TAG = tl.constexpr(policy.GHOST_TAG)
_GHOST_TIME = tl.constexpr(policy.GHOST_TIME)
_GHOST_COUNT = tl.constexpr(policy.GHOST_COUNT)
_COLDEST = tl.constexpr(1 << 62)


@jit
def touch(
    header: tl.tensor,
    tables: tl.tensor,
    locations: tl.tensor,
    id_slots: tl.tensor,
    numbers: tl.tensor,
    found: tl.tensor,
    counts: tl.tensor,
    stamps: tl.tensor,
    clock: tl.tensor,
    totals: tl.tensor,
    BLOCK: tl.constexpr,
    ANY_CACHE: tl.constexpr,
    ANY_SETS: tl.constexpr,
    STRATEGY: tl.constexpr,
    STEP: tl.constexpr,
    MAX_COUNT: tl.constexpr,
) -> None:
    """Count every occurrence, and credit the slots that were hit."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < tl.load(header + N_IDS)
    location = tl.load(locations + position, live, 0)
    kind = tl.full([BLOCK], _MISSES, tl.int32)  # with no cache, the overlay's rows too
    if ANY_CACHE:
        kind = tl.where(location < 0, kind, _HITS)
    kind = tl.where(resolve(location, numbers, found) == UNKNOWN, _UNKNOWNS, kind)
    _count(totals, tl.load(tables + position, live, 0), kind, position, live)
    if ANY_SETS:
        slot = tl.load(id_slots + position, live, -1)
        hit, now = slot >= 0, _now(clock)
        # Reading first spares the hottest slots, which every warp meets, nearly all writes.
        tl.store(stamps + slot, now, hit & (tl.load(stamps + slot, hit, 0) != now))
        if STRATEGY != _CUSTOM:
            below = hit & (tl.load(counts + slot, hit, 0) < MAX_COUNT)
            tl.atomic_add(counts + slot, STEP, below, sem="relaxed")


@jit
def bid(
    header: tl.tensor,
    ids: tl.tensor,
    tables: tl.tensor,
    routes: tl.tensor,
    claims: tl.tensor,
    entries: tl.tensor,
    found: tl.tensor,
    bids: tl.tensor,
    ghosts: tl.tensor,
    clock: tl.tensor,
    BLOCK: tl.constexpr,
    GHOSTS: tl.constexpr,
    STRATEGY: tl.constexpr,
    STEP: tl.constexpr,
    MAX_COUNT: tl.constexpr,
) -> None:
    """Leave each set's best newcomers in `bids`, in falling order."""
    if STRATEGY != _ADAPTIVE:  # noqa: SIM102 (one test is made by the compiler, one at run time)
        if tl.program_id(0) == 0:
            tl.atomic_add(clock + EVENTS, 1, sem="relaxed")
    if tl.program_id(0) * BLOCK < tl.load(header + DISTINCT):
        number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        live, claim, position = _newcomers(header, tables, routes, claims, entries, found, number)
        table = tl.load(tables + position, live, 0)
        hashed = slot_hash(table, tl.load(ids + position, live, 0))
        if STRATEGY == _CUSTOM:
            rank = tl.load(found + 2 * number + 1, live, 0)
        else:
            rank = tl.minimum(tl.load(claim + 1, live, 0).to(tl.int64) * STEP, MAX_COUNT)
        if STRATEGY == _ADAPTIVE:
            now = _now(clock)
            place, tag = _ghost(hashed, GHOSTS)
            ghost = tl.load(ghosts + place, live, 0)
            faded = (
                (ghost & _GHOST_COUNT)
                * _HALF_LIFE
                // (((now - (ghost >> 8)) & _GHOST_TIME) + _HALF_LIFE)
            )
            rank = tl.minimum(rank + tl.where(ghost >> 22 == tag, faded, 0), MAX_COUNT)
            _remember(ghosts, hashed, rank.to(tl.int32), now, live, GHOSTS)
            returning_ids = tl.sum((live & (rank > STEP)).to(tl.int64), 0)
            tl.atomic_add(clock + EVENTS, returning_ids, sem="relaxed")
        # Each place keeps the larger bid and passes the smaller on: a sort, in any arrival order.
        places = bids + home_set(routes + table * ROUTE_WORDS, hashed, live) * _BIDS
        offer = tl.where(live, (rank << 31) | flip(position).to(tl.int64), 0)
        turn = 0
        while (turn < _BIDS) & any_of(offer > 0):
            before = tl.atomic_max(places + turn, offer, offer > 0, sem="relaxed")
            offer = tl.where(offer > 0, tl.minimum(offer, before), 0)
            turn += 1


@jit
def settle(
    header: tl.tensor,
    ids: tl.tensor,
    tables: tl.tensor,
    routes: tl.tensor,
    claims: tl.tensor,
    entries: tl.tensor,
    found: tl.tensor,
    id_slots: tl.tensor,
    keys: tl.tensor,
    slot_tables: tl.tensor,
    counts: tl.tensor,
    stamps: tl.tensor,
    bids: tl.tensor,
    ghosts: tl.tensor,
    clock: tl.tensor,
    totals: tl.tensor,
    BLOCK: tl.constexpr,
    GHOSTS: tl.constexpr,
    STRATEGY: tl.constexpr,
    MAX_COUNT: tl.constexpr,
) -> None:
    """Give each set's bids their slots, where they are not colder than what they would evict.

    The best bidder's lane takes all of its set's bids in turn, with the set held in registers.
    """
    if tl.program_id(0) * BLOCK < tl.load(header + DISTINCT):
        number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        live, _, position_of_lane = _newcomers(
            header, tables, routes, claims, entries, found, number
        )
        table_of_lane = tl.load(tables + position_of_lane, live, 0)
        hash_of_lane = slot_hash(table_of_lane, tl.load(ids + position_of_lane, live, 0))
        home = home_set(routes + table_of_lane * ROUTE_WORDS, hash_of_lane, live)
        offer = tl.load(bids + home * _BIDS, live, 0)
        live = live & (flip(offer) == position_of_lane)

        way = tl.arange(0, WAYS)[None, :]
        slot = home[:, None] * WAYS + way
        set_keys = tl.load(keys + slot, live[:, None], 0)
        set_owners = tl.load(slot_tables + slot, live[:, None], _BLOCKED).to(tl.int32)
        set_counts = tl.load(counts + slot, live[:, None], 0)
        set_stamps = tl.load(stamps + slot, live[:, None], 0)
        changed = slot < 0
        now = _now(clock)
        turn = number * 0
        while any_of(live):
            position = flip(offer)
            table, key = tl.load(tables + position, live, 0), tl.load(ids + position, live, 0)
            count = (offer >> 31).to(tl.int32)
            if STRATEGY == _CUSTOM:
                count = ((offer >> 31) - _PRIORITY_BIAS).to(tl.int32)
            cold = _coldness(set_counts, (now - set_stamps) & _CLOCK_MASK, STRATEGY, MAX_COUNT)
            cold = tl.where(set_owners == _EMPTY, _COLDEST, cold)
            cold = tl.where(set_owners == _BLOCKED, -_COLDEST, cold)
            coldest = tl.max(cold, 1)
            chosen = tl.min(tl.where(cold == coldest[:, None], way, WAYS), 1)
            admitted = live
            if STRATEGY != _LFU:
                admitted = live & (_coldness(count, count * 0, STRATEGY, MAX_COUNT) <= coldest)
            taken = admitted[:, None] & (way == chosen[:, None])

            victim = _pick(set_owners, taken)
            evicted = admitted & (victim != _EMPTY)
            if STRATEGY == _ADAPTIVE:
                hashed = slot_hash(victim, _pick(set_keys, taken))
                uses, last = _pick(set_counts, taken), _pick(set_stamps, taken)
                _remember(ghosts, hashed, uses, last, evicted, GHOSTS)
            _count(totals, victim, _EVICTIONS, number, evicted)
            _count(totals, table, _ADMISSIONS, number, admitted)
            tl.store(id_slots + position, (home * WAYS + chosen).to(tl.int32), admitted)
            set_keys = tl.where(taken, key[:, None], set_keys)
            set_owners = tl.where(taken, table[:, None], set_owners)
            set_counts = tl.where(taken, count[:, None], set_counts)
            set_stamps = tl.where(taken, now, set_stamps)
            changed = changed | taken

            turn += 1
            offer = tl.load(bids + home * _BIDS + turn, live & (turn < _BIDS), 0)
            live = offer > 0
        tl.store(keys + slot, set_keys, changed)
        tl.store(slot_tables + slot, set_owners.to(tl.int16), changed)
        tl.store(counts + slot, set_counts, changed)
        tl.store(stamps + slot, set_stamps, changed)


@jit
def fill(
    header: tl.tensor,
    ids: tl.tensor,
    tables: tl.tensor,
    routes: tl.tensor,
    claims: tl.tensor,
    entries: tl.tensor,
    found: tl.tensor,
    id_slots: tl.tensor,
    keys: tl.tensor,
    slot_tables: tl.tensor,
    bids: tl.tensor,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
    LONGEST: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Copy in the row of each newcomer that still holds its slot, and clear the bids."""
    start = tl.program_id(0) * BLOCK
    while start < tl.load(header + DISTINCT):
        number = start + tl.arange(0, BLOCK)
        live, _, position = _newcomers(header, tables, routes, claims, entries, found, number)
        table, key = tl.load(tables + position, live, 0), tl.load(ids + position, live, 0)
        route = routes + table * ROUTE_WORDS
        places = home_set(route, slot_hash(table, key), live)[:, None] * _BIDS + tl.arange(0, _BIDS)
        tl.store(bids + places, 0, live[:, None])

        slot = tl.load(id_slots + position, live, -1).to(tl.int64)
        kept = (slot >= 0) & (tl.load(keys + slot, slot >= 0, 0) == key)
        kept = kept & (tl.load(slot_tables + slot, kept, _EMPTY).to(tl.int32) == table)
        size = tl.load(route + ROW_BYTES, kept, 0)
        target = tl.load(route + SLOTS_AT, kept, 0) + slot * size
        copy_rows(target, tl.load(found + 2 * number, kept, 0), size, WORDS, LONGEST, ALIGN)
        start += tl.num_programs(0) * BLOCK


@jit
def _newcomers(
    header: tl.tensor,
    tables: tl.tensor,
    routes: tl.tensor,
    claims: tl.tensor,
    entries: tl.tensor,
    found: tl.tensor,
    number: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return which distinct misses may be cached, their claims, and their first positions."""
    live = number < tl.load(header + DISTINCT)
    live = live & (tl.load(found + 2 * number, live, 0) != UNKNOWN)
    claim = claims + 2 * tl.load(entries + number, live, 0)
    position = flip(tl.load(claim, live, 0))
    route = routes + tl.load(tables + position, live, 0) * ROUTE_WORDS
    return live & (tl.load(route + SETS) > 0), claim, position


@jit
def _now(clock: tl.tensor) -> tl.tensor:
    return (tl.load(clock + NOW) & _CLOCK_MASK).to(tl.int32)


@jit
def _count(
    totals: tl.tensor, table: tl.tensor, kind: tl.tensor, lane: tl.tensor, live: tl.tensor
) -> None:
    """Add one to a table's counter for each live lane."""
    place = (table * _COUNTERS + kind) * _STRIPES + lane % _STRIPES
    tl.atomic_add(totals + place, 1, live, sem="relaxed")


@jit
def _pick(ways: tl.tensor, taken: tl.tensor) -> tl.tensor:
    """Return each set's value in the one way that is taken."""
    return tl.sum(tl.where(taken, ways, 0), 1)


@jit
def _coldness(
    count: tl.tensor, idle: tl.tensor, STRATEGY: tl.constexpr, MAX_COUNT: tl.constexpr
) -> tl.tensor:
    """Return each slot's coldness, as `cache.policy.coldness` does."""
    if STRATEGY == _ADAPTIVE:
        # Racing hits may take a count past MAX_COUNT, and an empty slot's is 0.
        uses = tl.minimum(tl.maximum(count, 1), MAX_COUNT)
        cold = (tl.full(count.shape, _ONE_USE_WAIT, tl.int32) // uses + idle).to(tl.int64)
    elif STRATEGY == _EPOCH_LFU:
        cold = (idle.to(tl.int64) << 32) - count
    elif STRATEGY == _LFU or STRATEGY == _CUSTOM:  # noqa: SIM109 (Triton has no `in`)
        cold = -count.to(tl.int64)
    else:
        cold = idle.to(tl.int64)
    return cold


@jit
def _ghost(hashed: tl.tensor, GHOSTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each id's place among the ghosts, and its tag."""
    place = ((hashed & 0x7FFFFFFF).to(tl.int64) * GHOSTS) >> 31
    return place, ((hashed >> 32) & _GHOST_TAG).to(tl.int32)


@jit
def _remember(
    ghosts: tl.tensor,
    hashed: tl.tensor,
    count: tl.tensor,
    stamp: tl.tensor,
    live: tl.tensor,
    GHOSTS: tl.constexpr,
) -> None:
    """Write each live id's ghost, as `cache.policy.remember` does."""
    place, tag = _ghost(hashed, GHOSTS)
    tl.store(
        ghosts + place,
        (tag << 22) | ((stamp & _GHOST_TIME) << 8) | tl.minimum(count, _GHOST_COUNT),
        live,
    )
