"""Writing a table with its overlay folded in, in bounded memory.

Rows are copied as bytes and keep their order: rounding a rounded row again could move it.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import FormatError
from embedding_backend.store.base import UNKNOWN
from embedding_backend.store.index import build_index
from embedding_backend.store.manifest import table_file
from embedding_backend.store.overlay import UNCHANGED, Overlay
from embedding_backend.store.reader import LocalStore, MappedTable
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import CHUNK_BYTES, chunk_rows


def fold_table(folder: Path, store: LocalStore, overlay: Overlay, number: int) -> Table:
    """Write a changed table's files under `folder`. A direct table that gets gaps becomes hashed.

    A changed id keeps its count and its custom score; a new id has 0 for both.
    """
    table, base, patch = store.schema.tables[number], store.tables[number], overlay.patches[number]
    extras = {} if base.counts is None else {"counts": base.counts}
    if any(other.priorities is not None for other in store.tables):  # all tables have them, or none
        none = np.broadcast_to(np.uint32(0), table.rows)
        extras["scores"] = none if base.priorities is None else base.priorities

    def own(ids: Int64s) -> Array:
        return np.full(len(ids), number, np.int32)

    def patched(locations: Int64s) -> Array:
        rows: Array = patch.rows[(locations - patch.rows.ctypes.data) // table.row_bytes]
        return rows

    def pieces(scratch: IO[bytes]) -> Iterator[tuple[Int64s, dict[str, Array]]]:
        step = chunk_rows(table.width + 8)  # the ids and locations take room too
        for start, ids in _in_row_order(base, step, scratch):
            span, locations = slice(start, start + len(ids)), overlay.probe(own(ids), ids)
            kept = locations != UNKNOWN
            rows, locations = base.rows[span][kept], locations[kept]
            rows[locations != UNCHANGED] = patched(locations[locations != UNCHANGED])
            yield ids[kept], {"rows": rows} | {k: v[span][kept] for k, v in extras.items()}
        ids, locations = patch.entries()
        new = np.flatnonzero((locations != UNKNOWN) & (store.locate(own(ids), ids) == UNKNOWN))
        new = new[np.argsort(ids[new])]
        for start in range(0, len(new), step):
            part = new[start : start + step]
            zeros = np.zeros(len(part), np.uint32)
            yield ids[part], {"rows": patched(locations[part])} | dict.fromkeys(extras, zeros)

    paths = {kind: folder / table_file(number, kind) for kind in ("rows", *extras)}
    paths["rows"].parent.mkdir(exist_ok=True)
    count, hashed = 0, table.hashed
    with ExitStack() as stack:
        files = {kind: stack.enter_context(path.open("xb")) for kind, path in paths.items()}
        scratch, listed = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in "ab")
        for ids, columns in pieces(scratch):
            hashed = hashed or not np.array_equal(ids, np.arange(count, count + len(ids)))
            count += len(ids)
            listed.write(ids.data)
            for kind, values in columns.items():
                files[kind].write(values.reshape(-1).data)
        table = replace(table, rows=count, hashed=hashed)
        if hashed:
            listed.seek(0)
            blocks = iter(lambda: listed.read(CHUNK_BYTES), b"")
            chunks = (np.frombuffer(block, np.int64) for block in blocks)
            build_index(folder / table_file(number, "index"), chunks, count, _refuse_repeats)
    return table


def _in_row_order(
    table: MappedTable, step: int, scratch: IO[bytes]
) -> Iterator[tuple[int, Int64s]]:
    """A row number, and the ids of up to `step` rows from there."""
    count, by_row = len(table.rows), None
    if table.index is not None and count:
        # Reserved now, since a full disk under a mapping is a crash rather than an error.
        os.posix_fallocate(scratch.fileno(), 0, 8 * count)
        by_row = np.memmap(scratch, np.int64, "r+")
        for ids, numbers in table.scan():
            by_row[numbers] = ids
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield start, np.arange(start, stop) if by_row is None else np.array(by_row[start:stop])


def _refuse_repeats(ids: Int64s, _firsts: Int64s, _laters: Int64s) -> None:
    raise FormatError(f"the version's index is damaged: it has id {ids[0]} twice")
