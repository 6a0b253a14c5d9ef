"""Saying which updates stop being served when a model changes to another of its versions."""

from pathlib import Path

from embedding_backend.base.errors import Error
from embedding_backend.formats.source import short_list
from embedding_backend.store.lineage import ancestors
from embedding_backend.store.manifest import read_manifest
from embedding_backend.store.schema import Schema
from embedding_backend.store.updates import Update, held_updates, lacking, named_runs


def left_behind(old: Path, new: Path) -> str | None:
    """Word a warning of the updates that version `old` has and `new` lacks, if there are any.

    Damaged files are a reason to change versions, so they give a warning too, and no error.
    """
    try:
        old_schema, new_schema = (read_manifest(v, tables=False).schema for v in (old, new))
        missing = lacking(held_updates(old, old_schema), held_updates(new, new_schema))
        removed = [lineage.version for lineage, folder in ancestors(new) if folder is None]
    except (Error, OSError) as error:
        return (
            f"version {new.name} may lack updates of version {old.name}, and they cannot be "
            f"listed: {error}"
        )
    if not missing:
        return None
    # A version that has been removed may have held the updates of those before it.
    unsure = any(int(missing[0].version) < version for version in removed)
    lines = [
        f"version {new.name} {'may lack' if unsure else 'lacks'} these updates of version "
        f"{old.name}; run them again if their rows belong with it:",
        *(f"  {name}{_totals(run, old_schema)}" for name, run in named_runs(missing)),
    ]
    return "\n".join(lines)


def _totals(updates: list[Update], schema: Schema) -> str:
    sizes = [item for update in updates for item in (update.sizes or {}).items()]
    if not sizes:
        return ""
    rows = sum(size.rows for _, size in sizes)
    deletions = sum(size.deletions for _, size in sizes)
    tables = [schema.tables[number].name for number in sorted({number for number, _ in sizes})]
    return f": {rows:,} set, {deletions:,} deleted, in {short_list(tables)}"
