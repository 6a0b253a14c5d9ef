"""The kernels that write a fetch's requests and read its replies, in RESP, Valkey's protocol.

They make no Python object for a row. A request is one HMGET for each run of ids in one partition,
and its first field is the sentinel. A partition with more ids than a command may have takes several
runs, each with the sentinel, so that no run relies on what another found.
"""

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.native.intrinsics import address, copy_bytes, peek
from embedding_backend.native.jit import helper, kernel
from embedding_backend.remote.client.keys import MOST_ARGUMENTS, SENTINEL, TAG_LETTERS

# What came of asking for a row. ABSENT: the partition has its sentinel, but not the row.
# EMPTIED: it lacks its sentinel, so it has been lost.
UNANSWERED, FOUND, ABSENT, EMPTIED = range(4)
# The words of `decode`'s state: the next id, the end of that id's run, whether the run's sentinel
# was right, and the end of the node's ids.
NEXT, RUN_END, INTACT, STOP = range(4)
# Why `decode` stopped.
DONE, NEEDS_MORE, REFUSED, GARBLED = range(4)

MOST_IDS = MOST_ARGUMENTS - 3  # in a run, after the command's name, the key and the sentinel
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
_CR, _LF, _ARRAY, _BULK, _STATUS, _ERROR, _MINUS, _ZERO, _OPEN, _CLOSE = b"\r\n*$+--0{}"
_NIL, _NOT_A_NUMBER = -1, -2


@kernel
def encode(
    prefix: Array,
    tags: Array,
    hash_slots: Array,
    nodes: Int64s,
    partitions: Int64s,
    ids: Int64s,
    asking: Array,
) -> tuple[Array, Int64s]:
    """Write the commands for ids that are ordered by node and partition.

    Returns their bytes, and each node's part of them.

    A part is the node, the start and stop of its ids, and the start and stop of its bytes.
    """
    commands = count = 0
    for i in range(len(ids)):
        commands += i == 0 or partitions[i] != partitions[i - 1]
        count += i == 0 or nodes[i] != nodes[i - 1]
    commands += count + len(ids) // MOST_IDS  # A run also ends with its node, or when it is full.
    out = np.empty(commands * (_COMMAND_BYTES + len(prefix)) + len(ids) * _ID_BYTES, np.uint8)
    parts = np.empty((count, 5), np.int64)
    at = start = count = 0
    while start < len(ids):
        partition = partitions[start]
        stop = _run_end(partitions, start, len(ids))
        stop = _run_end(nodes, start, stop)  # Redirects may have sent its runs to different nodes.
        if start == 0 or nodes[start] != nodes[start - 1]:
            parts[count, 0], parts[count, 1], parts[count, 3] = nodes[start], start, at
            count += 1
        if asking[start]:
            at = _put(out, at, _ASKING)
        at = _put(out, _put_count(out, at, _ARRAY, 3 + stop - start), _HMGET)
        at = _put(out, _put_count(out, at, _BULK, len(prefix) + KEY_TAIL), prefix)
        out[at] = _OPEN
        at = _put(out, at + 1, tags[hash_slots[partition]])
        out[at] = _CLOSE
        for digit in range(8):
            out[at + 8 - digit] = _HEX[(partition >> (4 * digit)) & 15]
        at = _put(out, at + 9, _SENTINEL)
        for i in range(start, stop):
            at = _put(out, at, _ID)
            copy_bytes(address(out) + at, address(ids) + 8 * i, 8)
            out[at + 8], out[at + 9] = _CR, _LF
            at += 10
        parts[count - 1, 2], parts[count - 1, 4] = stop, at
        start = stop
    return out[:at], parts


@kernel
def decode(
    data: Array,
    at: int,
    state: Int64s,
    partitions: Int64s,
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
        if i < state[RUN_END]:  # a row of the current run
            if data[at] != _BULK or (count != _NIL and count != sizes[i]):
                return at, GARBLED
            end = body if count == _NIL else body + count + 2
            if end > len(data):
                break
            if not state[INTACT]:
                outcomes[i] = EMPTIED
            elif count == _NIL:
                outcomes[i] = ABSENT
            else:
                outcomes[i] = FOUND
                copy_bytes(targets[i], address(data) + body, count)
            at, state[NEXT] = end, i + 1
        elif data[at] == _STATUS:  # the reply to ASKING
            at = body
        elif data[at] == _ERROR:
            state[RUN_END] = _run_end(partitions, i, state[STOP])
            return at, REFUSED
        else:  # the start of a run: its array's length, and then its sentinel
            stop = _run_end(partitions, i, state[STOP])
            if data[at] != _ARRAY or count != 1 + stop - i:
                return at, GARBLED
            size, value = _header(data, body)
            if value and (data[body] != _BULK or (size != _NIL and size != 4)):
                return at, GARBLED
            end = value if size == _NIL else value + size + 2
            if not value or end > len(data):
                break
            state[INTACT] = size != _NIL and peek(address(data) + value, np.uint32) == partitions[i]
            at, state[RUN_END] = end, stop
    return at, NEEDS_MORE if state[NEXT] < state[STOP] else DONE


@helper
def _run_end(values: Int64s, start: int, limit: int) -> int:
    """Return where the equal values from `start` end: by `limit`, and after MOST_IDS at most."""
    stop, limit = start + 1, min(limit, start + MOST_IDS)
    while stop < limit and values[stop] == values[start]:
        stop += 1
    return stop


@helper
def _put(out: Array, at: int, text: Array) -> int:
    """Write `text` at `at`, and return where it ends."""
    copy_bytes(address(out) + at, address(text), len(text))
    return at + len(text)


@helper
def _put_count(out: Array, at: int, kind: int, count: int) -> int:
    """Write a line of the byte `kind` and a decimal count, and return where it ends."""
    digits, rest = 1, count // 10
    while rest:
        digits, rest = digits + 1, rest // 10
    out[at], out[at + digits + 1], out[at + digits + 2] = kind, _CR, _LF
    for place in range(at + digits, at, -1):
        out[place], count = _ZERO + count % 10, count // 10
    return at + digits + 3


@helper
def _header(data: Array, at: int) -> tuple[int, int]:
    """Read the line at `at`. Returns its number, and where the next starts, or 0 if it is cut."""
    count, end = 0, at + 1
    while end + 1 < len(data) and data[end] != _CR:
        digit = int(np.int64(data[end])) - _ZERO
        count = 10 * count + digit if 0 <= digit <= 9 and 0 <= count < 1 << 40 else _NOT_A_NUMBER
        end += 1
    if end + 1 >= len(data):
        return 0, 0
    if end == at + 3 and data[at + 1] == _MINUS and data[at + 2] == _ZERO + 1:
        count = _NIL
    return count, end + 2
