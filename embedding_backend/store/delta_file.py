"""The file format of one delta; docs/updates.md gives the layout.

A delta names its number, its base version and the delta before it, so a file that is renamed,
copied to another version or mixed with another history is refused like a damaged one.
"""

import hashlib
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import FormatError
from embedding_backend.native.mapped_file import read_in_windows
from embedding_backend.store.schema import Schema

FORMAT_VERSION = 1
CHECKSUM_BYTES = 32

_MAGIC = b"CTRDELTA"
_HEADER = struct.Struct("<8sII32s32sQ")  # magic, format version, number, base, previous, sections
_SECTION = struct.Struct("<QQQ")  # a table's number, its rows and its deletions


@dataclass(frozen=True)
class ChangeCounts:
    """How much a delta changes in one table."""

    rows: int
    deletions: int


@dataclass(frozen=True)
class Changes:
    """What a delta does to one table. No id occurs twice."""

    ids: Int64s  # [n]; already wrapped, for a modulo table
    rows: Array  # uint8 [n, row_bytes], in the table's row type
    deleted: Int64s


@dataclass(frozen=True)
class Mark:
    """A place in a version's history: a delta, or number 0 and the manifest's digest."""

    number: int
    checksum: bytes


@dataclass(frozen=True)
class Summary:
    """What a delta's header and checksum say: its place in the history, and its size."""

    mark: Mark
    previous: bytes  # the checksum of the mark before it
    sizes: dict[int, ChangeCounts]  # by table number


def write_delta(path: Path, base: bytes, after: Mark, tables: Mapping[int, Changes]) -> Mark:
    """Write the delta that follows `after`, and return its mark.

    `base` is the digest of the version's manifest.
    """
    number = after.number + 1
    digest = hashlib.sha256()

    def parts() -> Iterator[bytes | memoryview]:
        yield _HEADER.pack(_MAGIC, FORMAT_VERSION, number, base, after.checksum, len(tables))
        for table, changes in tables.items():
            yield _SECTION.pack(table, len(changes.ids), len(changes.deleted))
        for changes in tables.values():
            yield from (changes.ids.data, changes.deleted.data)
        for changes in tables.values():
            yield from (part.data for part in read_in_windows(changes.rows.reshape(-1)))

    with path.open("xb") as file:
        for part in parts():
            digest.update(part)
            file.write(part)
        file.write(digest.digest())
    return Mark(number, digest.digest())


def read_summary(file: IO[bytes], name: str, number: int, base: bytes, schema: Schema) -> Summary:
    """Read a delta's summary, and check that it is delta `number` of the version `base`.

    Everything is checked but the checksum, so this reads only the file's two ends.
    """
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size < _HEADER.size + CHECKSUM_BYTES:
        raise FormatError(f"{name} is truncated: it has {size:,} bytes")
    header = _HEADER.unpack(file.read(_HEADER.size))
    magic, version, stated_number, stated_base, previous, count = header
    if magic != _MAGIC:
        raise FormatError(f"{name} is damaged, or not a delta")
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{name} has format version {version}, and this ctrserve reads version "
            f"{FORMAT_VERSION}; a delta from a newer release needs that release"
        )
    if stated_base != base:
        raise FormatError(f"{name} was made for another version of the model")
    if stated_number != number:
        raise FormatError(f"{name} was published as delta {stated_number}")
    expected = _HEADER.size + count * _SECTION.size + CHECKSUM_BYTES
    # A damaged count may be huge, so the sections are read only if the file can hold them.
    sections = _SECTION.iter_unpack(file.read(count * _SECTION.size) if expected <= size else b"")
    sizes = {table: ChangeCounts(rows, deletions) for table, rows, deletions in sections}
    for table, counts in sizes.items():
        if table >= len(schema.tables):
            raise FormatError(f"{name} is damaged: the model has no table number {table}")
        id_bytes = 8 * (counts.rows + counts.deletions)
        expected += id_bytes + counts.rows * schema.tables[table].row_bytes
    if size != expected or len(sizes) != count:
        raise FormatError(
            f"{name} is truncated or damaged: it has {size:,} bytes and should have {expected:,}"
        )
    file.seek(-CHECKSUM_BYTES, os.SEEK_END)
    return Summary(Mark(number, file.read()), previous, sizes)


def changes_digest(data: Array) -> bytes:
    """Return a digest of what a delta's bytes change, whatever its version and its number."""
    return hashlib.sha256(data[_HEADER.size : -CHECKSUM_BYTES].data).digest()


def read_changes(data: Array, name: str, summary: Summary, schema: Schema) -> dict[int, Changes]:
    """Check a delta's bytes, given as uint8, and return its changes by table number."""
    if hashlib.sha256(data[:-CHECKSUM_BYTES].data).digest() != summary.mark.checksum:
        raise FormatError(f"{name} is damaged: its contents do not match its checksum")
    at = _HEADER.size + len(summary.sizes) * _SECTION.size

    def take(size: int) -> Array:
        nonlocal at
        at += size
        return data[at - size : at]

    changed, deleted = {}, {}
    for table, counts in summary.sizes.items():  # The ids of all tables come before any rows.
        changed[table] = take(8 * counts.rows).view(np.int64)
        deleted[table] = take(8 * counts.deletions).view(np.int64)
    tables = {}
    for table, ids in changed.items():
        size = schema.tables[table].row_bytes
        tables[table] = Changes(ids, take(len(ids) * size).reshape(-1, size), deleted[table])
    return tables
