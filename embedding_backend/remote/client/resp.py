"""A fetch's kernels. They write requests and read replies in RESP, with no Python object a row.

A request is one HMGET for each run of ids in one bucket. Its first field is the sentinel.
"""

from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache.host_kernels import MISSED, WHOLE
from embedding_backend.native.hashing import mix, spread
from embedding_backend.native.intrinsics import address, copy_bytes, peek
from embedding_backend.native.jit import helper, kernel
from embedding_backend.remote.client.keys import SENTINEL, TAG_LETTERS
from embedding_backend.store.base import UNKNOWN
from embedding_backend.store.filter import may_hold
from embedding_backend.store.reader import locate_one

# A table, as kernels see it. It has no `buckets` if this process holds it.
PARTITION_ROUTE = np.dtype(
    [(n, "i8") for n in ("first", "buckets", "hashed", "filter_at", "filter_words")]
)

# What came of asking for a row. ABSENT comes from a bucket with its sentinel; EMPTIED, without.
UNANSWERED, FOUND, ABSENT, EMPTIED = range(4)
# The state of `decode`: the next id, the end of its run, that run's sentinel, and the last's end.
NEXT, RUN_END, INTACT, STOP = range(4)
# Why `decode` stopped.
DONE, NEEDS_MORE, REFUSED, GARBLED = range(4)

KEY_TAIL = TAG_LETTERS + 10  # after the prefix: a tag in braces, and 8 hexadecimal digits
_COMMAND_BYTES, _ID_BYTES = 72 + KEY_TAIL, 14  # the most that `encode` needs, besides the prefix

_ASKING, _HMGET, _SENTINEL, _ID, _HEX = (
    np.frombuffer(text, np.uint8)
    for text in (
        b"*1\r\n$6\r\nASKING\r\n",
        b"$5\r\nHMGET\r\n",
        b"\r\n$%d\r\n%s\r\n" % (len(SENTINEL), SENTINEL),
        b"$8\r\n",
        b"0123456789abcdef",
    )
)
_CR, _LF, _ARRAY, _BULK, _STATUS, _ERROR, _ZERO, _OPEN, _CLOSE = b"\r\n*$+-0{}"
_NIL, _NOT_A_NUMBER = -1, -2


@kernel
def answer_locally(
    routes: Array, extents: Array, tables: Int32s, ids: Int64s, locations: Int64s, held: Int32s
) -> int:
    """Locate what is held here or surely unknown, and mark the rest MISSED; returns how many."""
    missed = 0
    for i in range(len(ids)):
        route, extent = routes[tables[i]], extents[tables[i]]
        locations[i], held[i] = UNKNOWN, WHOLE
        if not route.buckets:
            locations[i] = locate_one(extent, ids[i])
        elif _may_exist(route, extent, ids[i]):
            held[i] = MISSED
            missed += 1
    return missed


@helper
def _may_exist(route: Any, extent: Any, key: int) -> bool:
    if not route.hashed:
        return bool(np.uint64(key) < np.uint64(extent.rows))
    return not route.filter_words or may_hold(route.filter_at, route.filter_words, key)


@kernel
def buckets_of(routes: Array, tables: Int32s, ids: Int64s) -> Int64s:
    """For ids of tables that have buckets; those of a direct table must be in its range."""
    found = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        route = routes[tables[i]]
        own = spread(mix(ids[i]), route.buckets) if route.hashed else ids[i] % route.buckets
        found[i] = route.first + own
    return found


@kernel
def encode(
    prefix: Array,
    tags: Array,
    slots: Array,
    nodes: Int64s,
    buckets: Int64s,
    ids: Int64s,
    asking: Array,
) -> tuple[Array, Int64s]:
    """The commands for ids that are ordered by node and bucket, and each node's part of them.

    A part is the node, the start and stop of its ids, and the start and stop of its bytes.
    """
    commands = count = 0
    for i in range(len(ids)):
        commands += i == 0 or buckets[i] != buckets[i - 1]
        count += i == 0 or nodes[i] != nodes[i - 1]
    out = np.empty(commands * (_COMMAND_BYTES + len(prefix)) + len(ids) * _ID_BYTES, np.uint8)
    parts = np.empty((count, 5), np.int64)
    at = start = count = 0
    while start < len(ids):
        stop, bucket = _run_end(buckets, start), buckets[start]
        if start == 0 or nodes[start] != nodes[start - 1]:
            parts[count, 0], parts[count, 1], parts[count, 3] = nodes[start], start, at
            count += 1
        if asking[start]:
            at = _put(out, at, _ASKING)
        at = _put(out, _put_count(out, at, _ARRAY, 3 + stop - start), _HMGET)
        at = _put(out, _put_count(out, at, _BULK, len(prefix) + KEY_TAIL), prefix)
        out[at] = _OPEN
        at = _put(out, at + 1, tags[slots[bucket]])
        out[at] = _CLOSE
        for digit in range(8):
            out[at + 8 - digit] = _HEX[bucket >> 4 * digit & 15]
        at = _put(out, at + 9, _SENTINEL)
        for i in range(start, stop):
            at = _put(out, at, _ID)
            copy_bytes(address(out) + at, address(ids) + 8 * i, 8)
            out[at + 8], out[at + 9] = _CR, _LF
            at += 10
        parts[count - 1, 2], parts[count - 1, 4], start = stop, at, stop
    return out[:at], parts


@kernel
def decode(
    data: Array,
    at: int,
    state: Int64s,
    buckets: Int64s,
    sizes: Int64s,
    targets: Int64s,
    outcomes: Array,
) -> tuple[int, int]:
    """Copy the rows in `data[at:]` to their targets. Returns where it stopped, and why.

    It stops before an element that is cut short, and before an error, whose run ends at RUN_END.
    """
    while state[NEXT] < state[STOP]:
        i = state[NEXT]
        count, body = _header(data, at)
        if not body:
            break
        if i < state[RUN_END]:
            if data[at] != _BULK or (count != _NIL and count != sizes[i]):
                return at, GARBLED
            end = body if count == _NIL else body + count + 2
            if end > len(data):
                break
            outcomes[i] = EMPTIED if not state[INTACT] else ABSENT if count == _NIL else FOUND
            if outcomes[i] == FOUND:
                copy_bytes(targets[i], address(data) + body, count)
            at, state[NEXT] = end, i + 1
        elif data[at] == _STATUS:  # to ASKING
            at = body
        elif data[at] == _ERROR:
            state[RUN_END] = _run_end(buckets, i)
            return at, REFUSED
        else:
            stop = _run_end(buckets, i)
            if data[at] != _ARRAY or count != 1 + stop - i:
                return at, GARBLED
            size, value = _header(data, body)
            if value and (data[body] != _BULK or (size != _NIL and size != 4)):
                return at, GARBLED
            end = value if size == _NIL else value + size + 2
            if not value or end > len(data):
                break
            state[INTACT] = size != _NIL and peek(address(data) + value, np.uint32) == buckets[i]
            at, state[RUN_END] = end, stop
    return at, NEEDS_MORE if state[NEXT] < state[STOP] else DONE


@kernel
def find_priorities(
    starts: Int64s, scored: Int64s, priorities: Array, tables: Int32s, ids: Int64s
) -> Int64s:
    """Table t's ids are `scored[starts[t]:starts[t + 1]]`, in order. Any other id scores 0."""
    found = np.zeros(len(ids), np.int64)
    for i in range(len(ids)):
        start, stop = starts[tables[i]], starts[tables[i] + 1]
        place = start + np.searchsorted(scored[start:stop], ids[i])
        if place < stop and scored[place] == ids[i]:
            found[i] = priorities[place]
    return found


@helper
def _run_end(buckets: Int64s, start: int) -> int:
    stop = start + 1
    while stop < len(buckets) and buckets[stop] == buckets[start]:
        stop += 1
    return stop


@helper
def _put(out: Array, at: int, text: Array) -> int:
    copy_bytes(address(out) + at, address(text), len(text))
    return at + len(text)


@helper
def _put_count(out: Array, at: int, kind: int, count: int) -> int:
    digits, rest = 1, count // 10
    while rest:
        digits, rest = digits + 1, rest // 10
    out[at], out[at + digits + 1], out[at + digits + 2] = kind, _CR, _LF
    for place in range(at + digits, at, -1):
        out[place], count = _ZERO + count % 10, count // 10
    return at + digits + 3


@helper
def _header(data: Array, at: int) -> tuple[int, int]:
    """The number on the line at `at`, and where the next starts: 0 if this one is cut short."""
    count, end = 0, at + 1
    while end + 1 < len(data) and data[end] != _CR:
        digit = int(np.int64(data[end])) - _ZERO
        count = 10 * count + digit if 0 <= digit <= 9 and 0 <= count < 1 << 40 else _NOT_A_NUMBER
        end += 1
    if end + 1 >= len(data):
        return 0, 0
    if end == at + 3 and data[at + 1] == _ERROR and data[at + 2] == _ZERO + 1:
        count = _NIL
    return count, end + 2
