"""The steps of `ctrserve update` around publishing: checking the target, and reading the delta."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embedding_backend.base.arrays import Int64s
from embedding_backend.base.errors import FormatError
from embedding_backend.formats.registry import read_tables
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.schema import Schema
from serving.repository.layout import (
    check_complete,
    find_version,
    versions,
)
from serving.updates.changes import (
    collect,
    match_tables,
    require_unweighted,
    require_updatable,
    table_number,
)
from serving.updates.id_list import read_ids
from serving.updates.paths import numbered

if TYPE_CHECKING:
    from serving.updates.to_store import StorePublisher


@dataclass(frozen=True)
class UpdateTarget:
    """The version that an update is for, once it is known to be able to take one."""

    version: Path
    real: Path  # where its links led when it was checked
    schema: Schema
    table: str | None  # the table to change; None matches the source's tables by name
    store_publisher: "StorePublisher | None"


@dataclass(frozen=True)
class DeletionFile:
    """A file of ids to delete."""

    path: Path
    table: str | None  # None means the model's only table


def open_target(model: Path, table: str | None, store: str | None) -> UpdateTarget:
    """Check the version that `model` names, the store and the table, before any row is read."""
    version = find_version(model)
    real = version.resolve()
    try:
        schema = check_complete(version).schema
    except FormatError as error:
        raise FormatError(
            f"{error}. No server can be running this version: mend it, or pin the one that is "
            "served with `ctrserve rollback`"
        ) from error
    store_publisher = None
    if store is not None:
        from serving.updates.to_store import StorePublisher  # Only an update to a store needs it.

        store_publisher = StorePublisher(store, version)
    if table is not None:
        table_number(schema, table)  # This raises if the model has no such table.
    return UpdateTarget(version, real, schema, table, store_publisher)


def read_delta(
    target: UpdateTarget,
    source: Path | None,
    *,
    kind: str | None,
    options: Mapping[str, object],
    deletions: Sequence[DeletionFile],
    limit: int,
) -> dict[int, Changes]:
    """Read the rows to set and the ids to delete, as each changed table's changes by its number.

    `kind` and `options` are --from and --option, and `limit` is in overlay bytes.
    """
    schema = target.schema
    sources = {}
    if source is not None:
        found = read_tables(source, kind, options, also=[table.name for table in schema.tables])
        sources = match_tables(schema, found, target.table)
    delta = collect(schema, sources, _read_deletions(schema, deletions), limit)
    require_updatable(target.version, delta)
    require_unweighted(target.version, delta)
    return delta


def newer_version(version: Path) -> Path | None:
    """Return the model's newest version, unless that is `version` itself."""
    found = versions(numbered(version).parent)
    if found and not found[-1].samefile(version):
        return found[-1]
    return None


def _read_deletions(schema: Schema, files: Sequence[DeletionFile]) -> dict[int, Int64s]:
    lists: dict[int, list[Int64s]] = {}
    for file in files:
        number = table_number(schema, file.table)
        lists.setdefault(number, []).append(read_ids(file.path.expanduser()))
    return {number: np.concatenate(parts) for number, parts in lists.items()}
