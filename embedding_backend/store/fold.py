"""Writing a table with the overlay's changes merged in, in bounded memory, for compaction.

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
from embedding_backend.store.manifest import COUNTS, PRIORITIES, table_file
from embedding_backend.store.overlay import UNCHANGED, Overlay
from embedding_backend.store.reader import LocalStore, MappedTable
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import CHUNK_BYTES, chunk_rows


def fold_table(folder: Path, store: LocalStore, overlay: Overlay, number: int) -> Table:
    """Write a changed table's files under `folder`. A direct table that gets gaps becomes hashed.

    A changed id keeps its count and its priority; a new id has 0 for both.
    """
    table = store.schema.tables[number]
    base = store.tables[number]
    patch = overlay.patches[number]
    extras = {} if base.counts is None else {COUNTS: base.counts}
    if any(other.priorities is not None for other in store.tables):  # all tables have them, or none
        all_zero = np.broadcast_to(np.uint32(0), table.rows)
        extras[PRIORITIES] = all_zero if base.priorities is None else base.priorities

    def table_of(ids: Int64s) -> Array:
        return np.full(len(ids), number, np.int32)

    def patched(locations: Int64s) -> Array:
        rows: Array = patch.rows[(locations - patch.rows.ctypes.data) // table.row_bytes]
        return rows

    def pieces(scratch: IO[bytes]) -> Iterator[tuple[Int64s, dict[str, Array]]]:
        """Yield ids, and what each kind of file holds for them: the old ids, and then the new."""
        step = chunk_rows(table.width + 8)  # the ids and locations take room too
        for start, ids in _in_row_order(base, step, scratch):
            span = slice(start, start + len(ids))
            locations = overlay.probe(table_of(ids), ids)
            kept = locations != UNKNOWN
            rows, locations = base.rows[span][kept], locations[kept]
            rows[locations != UNCHANGED] = patched(locations[locations != UNCHANGED])
            kept_extras = {kind: values[span][kept] for kind, values in extras.items()}
            yield ids[kept], {"rows": rows} | kept_extras
        ids, locations = patch.entries()
        not_in_base = store.locate(table_of(ids), ids) == UNKNOWN
        new = np.flatnonzero((locations != UNKNOWN) & not_in_base)
        new = new[np.argsort(ids[new])]
        for start in range(0, len(new), step):
            part = new[start : start + step]
            zeros = np.zeros(len(part), np.uint32)
            yield ids[part], {"rows": patched(locations[part])} | dict.fromkeys(extras, zeros)

    paths = {kind: folder / table_file(number, kind) for kind in ("rows", *extras)}
    paths["rows"].parent.mkdir(exist_ok=True)
    count = 0
    hashed = table.hashed
    with ExitStack() as stack:
        files = {kind: stack.enter_context(path.open("xb")) for kind, path in paths.items()}
        scratch = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        ids_file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        for ids, columns in pieces(scratch):
            hashed = hashed or not np.array_equal(ids, np.arange(count, count + len(ids)))
            count += len(ids)
            ids_file.write(ids.data)
            for kind, values in columns.items():
                files[kind].write(values.reshape(-1).data)
        table = replace(table, rows=count, hashed=hashed)
        if hashed:
            ids_file.seek(0)
            blocks = iter(lambda: ids_file.read(CHUNK_BYTES), b"")
            chunks = (np.frombuffer(block, np.int64) for block in blocks)
            build_index(folder / table_file(number, "index"), chunks, count, _refuse_repeats)
    return table


def _in_row_order(
    table: MappedTable, step: int, scratch: IO[bytes]
) -> Iterator[tuple[int, Int64s]]:
    """Yield a table's ids in row order: a row number, and up to `step` ids from there."""
    count = len(table.rows)
    by_row = None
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
