"""Turning a user's tables and lists of ids into one delta's changes, checked against the model."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable, short_list
from embedding_backend.store import codecs
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.manifest import read_manifest
from embedding_backend.store.overlay import overlay_bytes
from embedding_backend.store.schema import Schema, Table
from serving.repository.conversion_notes import read_notes
from serving.repository.layout import FACEBOOK_DLRM, model_info
from serving.repository.tied_tables import tied_tables

log = logging.getLogger(__name__)


def table_number(schema: Schema, name: str | None) -> int:
    """Return the number of the table called `name`. A model with one table needs no name."""
    names = [table.name for table in schema.tables]
    if name is None and len(names) > 1:
        raise InputError(
            f"the model has several tables ({short_list(names, 30)}); name one with --table"
        )
    if name is not None and name not in names:
        raise InputError(f"the model has no table {name!r}, only {short_list(names, 30)}")
    return 0 if name is None else names.index(name)


def match_tables(
    schema: Schema, sources: Sequence[SourceTable], name: str | None
) -> dict[int, SourceTable]:
    """Match sources to the model's tables by name, and return them by table number.

    A single source may instead go to the table `name`, or to the model's only table.
    """
    numbers = {table.name: number for number, table in enumerate(schema.tables)}
    found = {source.table.name: source for source in sources}
    if len(sources) == 1 and (name is not None or len(numbers) == 1):
        return {table_number(schema, name): sources[0]}
    if name is not None:
        number = table_number(schema, name)
        if name not in found:
            raise InputError(
                f"the source has several tables ({short_list(found, 30)}) and none is {name!r}; "
                "choose one with --option tables=NAME"
            )
        return {number: found[name]}
    if unmatched := [source_name for source_name in found if source_name not in numbers]:
        hint = "name its table with --table" if len(found) == 1 else "choose with --option tables="
        raise InputError(
            f"the source has a table {unmatched[0]!r}, but the model's are "
            f"{short_list(numbers, 30)}; {hint}"
        )
    return {numbers[source_name]: source for source_name, source in found.items()}


def collect(
    schema: Schema, sources: Mapping[int, SourceTable], deletions: Mapping[int, Int64s], limit: int
) -> dict[int, Changes]:
    """Read the sources and deletions, and return the changes by table number.

    A table that nothing changes is left out. `limit` is in bytes of the overlay.
    """
    delta = {}
    for number in sorted({*sources, *deletions}):
        table = schema.tables[number]
        ids, rows = np.empty(0, np.int64), np.empty((0, table.row_bytes), np.uint8)
        if source := sources.get(number):
            try:
                ids, rows = _distinct(table, *_read(table, source, limit))
            except InputError as error:
                if source.origin in str(error):
                    raise
                raise InputError(f"{source.origin}: {error}") from error
        deleted = np.unique(deletions.get(number, ids[:0]))
        if table.modulo and len(deleted):
            raise InputError(
                f"table {table.name!r} wraps its ids (modulo), so ids share rows and none can be "
                "deleted; give the row a new value instead"
            )
        both = np.intersect1d(ids, deleted, assume_unique=True)
        if len(both):
            raise InputError(f"id {both[0]} of table {table.name!r} is both updated and deleted")
        if len(ids) or len(deleted):
            delta[number] = Changes(ids, rows, deleted)
            limit -= overlay_bytes(table, len(ids), len(deleted))
    return delta


def require_updatable(version: Path, delta: Mapping[int, Changes]) -> None:
    """Refuse a delta that would not reach all that the model computes from its rows."""
    manifest = read_manifest(version)
    tables = manifest.schema.tables
    tied, info = tied_tables(version, tables), model_info(version, manifest)
    for number, changes in delta.items():
        name = tables[number].name
        if name in tied:
            raise InputError(
                f"table {name!r} is tied: its weights are also elsewhere in the model, where a "
                "delta would leave the old ones. Convert the model again to change them"
            )
        if info.named is not None:
            _require_reachable(name, changes, info.named.wrap_rows[name])


def require_unweighted(version: Path, delta: Mapping[int, Changes]) -> None:
    """Refuse bare rows for a table whose stored rows are not simply the model's weights."""
    manifest, notes = read_manifest(version), read_notes(version)
    info = model_info(version, manifest)
    for number, changes in delta.items():
        name = manifest.schema.tables[number].name
        if notes is not None and name in notes.weighted_tables and len(changes.ids):
            raise InputError(
                f"the rows of table {name!r} are stored multiplied by their pooling weights "
                "(v_W_l), which a delta's rows would lack. Convert the newer checkpoint instead, "
                "or give all of it to `ctrserve update`"
            )
    may_be_weighted = notes is None and FACEBOOK_DLRM in info.description
    if may_be_weighted and any(len(changes.ids) for changes in delta.values()):
        log.warning(
            "warning: %s does not record whether its checkpoint had pooling weights (v_W_l). If it "
            "had, these rows are right only if multiplied by them; `ctrserve convert` does that.",
            version,
        )


def _require_reachable(name: str, changes: Changes, wrap_rows: int) -> None:
    """Refuse an id that no request can read, since a named model takes it to count back."""
    ids = np.concatenate([changes.ids, changes.deleted])
    if len(hidden := ids[(ids < 0) & (ids >= -wrap_rows)]):
        raise InputError(
            f"in table {name!r}, the index {hidden[0]} counts back to row {hidden[0] + wrap_rows}; "
            "give that as the id"
        )


def _read(table: Table, source: SourceTable, limit: int) -> tuple[Int64s, Array]:
    """Check a source against its table, and return its ids and its encoded rows."""
    subject = f"table {table.name!r}"
    largest = codecs.LARGEST[table.dtype]
    if source.table.width != table.width:
        raise InputError(f"the rows are {source.table.width} wide, but {subject} is {table.width}")
    if table.hashed and not source.table.hashed:
        raise InputError(f"the rows have no ids, and {subject} is hashed; save the ids with them")
    ids = [np.empty(0, np.int64)]
    rows = [np.empty((0, table.row_bytes), np.uint8)]
    count = 0
    for chunk in source.chunks:
        ids.append(np.arange(count, count + len(chunk.rows)) if chunk.ids is None else chunk.ids)
        count += len(chunk.rows)
        if overlay_bytes(table, count, 0) > limit:
            raise InputError(
                "the rows are too many for a delta, which servers hold in memory; send only those "
                "that changed, raise --limit, or make a version with `ctrserve convert`"
            )
        unfit = ~(np.abs(chunk.rows) <= largest)  # NaN too
        if unfit.any():
            row, column = np.argwhere(unfit)[0]
            raise InputError(
                f"the row of id {ids[-1][row]} holds {chunk.rows[row, column]}, and {subject} "
                f"takes only finite {table.dtype} values"
            )
        rows.append(codecs.encode(table.dtype, chunk.rows))
    # Rows without ids are a whole table; a few changed ones would land on ids 0, 1, 2...
    if not source.table.hashed and (count < table.rows or (table.modulo and count > table.rows)):
        raise InputError(
            f"there are {count:,} rows and no ids, but {subject} has {table.rows:,} rows; give the "
            "whole table, or save the ids with the rows"
        )
    return np.concatenate(ids), np.concatenate(rows)


def _distinct(table: Table, ids: Int64s, rows: Array) -> tuple[Int64s, Array]:
    """Wrap a modulo table's ids, and drop repeats. Returns the ids, sorted, and their rows.

    As in a conversion, an id may come again only with the same row.
    """
    keys = ids
    if table.modulo and len(ids):
        if not table.rows:
            raise InputError(f"table {table.name!r} wraps its ids (modulo), and has no row")
        keys = (ids.view(np.uint64) % np.uint64(table.rows)).view(np.int64)
    keys, firsts, key_of_row = np.unique(keys, return_index=True, return_inverse=True)
    if len(keys) < len(ids):
        first_of_row = firsts[key_of_row]
        differ = (rows != rows[first_of_row]).any(axis=1)
        if differ.any():
            later = differ.argmax()
            one, other = ids[first_of_row[later]], ids[later]
            cause = f"id {one} has more than one row"
            if one != other:
                cause = f"ids {one} and {other} wrap to the same row"
            raise InputError(f"table {table.name!r}: {cause}, and the duplicates differ")
    return keys, rows[firsts]
