"""One delta as bytes; docs/updates.md gives the layout.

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
from embedding_backend.store.schema import Schema

FORMAT_VERSION = 1
CHECKSUM_BYTES = 32

_MAGIC = b"CTRDELTA"
_HEADER = struct.Struct("<8sII32s32sQ")  # magic, format version, number, base, previous, sections
_SECTION = struct.Struct("<QQQ")  # a table's number, its rows and its deletions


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
    """What a delta says of itself."""

    mark: Mark
    previous: bytes
    sizes: dict[int, tuple[int, int]]  # rows and deletions, by table number


def write_delta(path: Path, base: bytes, after: Mark, tables: Mapping[int, Changes]) -> Mark:
    number, digest = after.number + 1, hashlib.sha256()

    def parts() -> Iterator[bytes | memoryview]:
        yield _HEADER.pack(_MAGIC, FORMAT_VERSION, number, base, after.checksum, len(tables))
        for table, changes in tables.items():
            yield _SECTION.pack(table, len(changes.ids), len(changes.deleted))
        for changes in tables.values():
            yield from (changes.ids.data, changes.deleted.data)
        for changes in tables.values():
            yield changes.rows.reshape(-1).data

    with path.open("xb") as file:
        for part in parts():
            digest.update(part)
            file.write(part)
        file.write(digest.digest())
    return Mark(number, digest.digest())


def read_summary(file: IO[bytes], name: str, number: int, base: bytes, schema: Schema) -> Summary:
    """Everything is checked but the checksum, so this reads only the file's two ends."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size < _HEADER.size + CHECKSUM_BYTES:
        raise FormatError(f"{name} is truncated: it has {size:,} bytes")
    magic, version, own, bound, previous, count = _HEADER.unpack(file.read(_HEADER.size))
    if magic != _MAGIC:
        raise FormatError(f"{name} is damaged, or not a delta")
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{name} has format version {version}, and this ctrserve reads version "
            f"{FORMAT_VERSION}; a delta from a newer release needs that release"
        )
    if bound != base:
        raise FormatError(f"{name} was made for another version of the model")
    if own != number:
        raise FormatError(f"{name} was published as delta {own}")
    expected = _HEADER.size + count * _SECTION.size + CHECKSUM_BYTES
    sections = _SECTION.iter_unpack(file.read(count * _SECTION.size * (expected <= size)))
    sizes = {table: (rows, deleted) for table, rows, deleted in sections}
    for table, (rows, deleted) in sizes.items():
        if table >= len(schema.tables):
            raise FormatError(f"{name} is damaged: the model has no table number {table}")
        expected += 8 * (rows + deleted) + rows * schema.tables[table].row_bytes
    if size != expected or len(sizes) != count:
        raise FormatError(
            f"{name} is truncated or damaged: it has {size:,} bytes and should have {expected:,}"
        )
    file.seek(-CHECKSUM_BYTES, os.SEEK_END)
    return Summary(Mark(number, file.read()), previous, sizes)


def read_changes(data: Array, name: str, summary: Summary, schema: Schema) -> dict[int, Changes]:
    """From a delta's bytes, as uint8."""
    if hashlib.sha256(data[:-CHECKSUM_BYTES].data).digest() != summary.mark.checksum:
        raise FormatError(f"{name} is damaged: its contents do not match its checksum")
    at = _HEADER.size + len(summary.sizes) * _SECTION.size

    def take(size: int) -> Array:
        nonlocal at
        at += size
        return data[at - size : at]

    ids = {t: [take(8 * n).view(np.int64) for n in sizes] for t, sizes in summary.sizes.items()}
    tables = {}
    for table, (changed, deleted) in ids.items():
        size = schema.tables[table].row_bytes
        tables[table] = Changes(changed, take(len(changed) * size).reshape(-1, size), deleted)
    return tables
