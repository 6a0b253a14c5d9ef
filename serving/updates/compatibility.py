"""The comparison of a checkpoint with a version in everything but the rows.

A delta carries only rows, so any other difference is refused. To compare one more thing, either add
its digest to `Fingerprint.fixed`, or yield its difference from `_differences`.
"""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import short_list
from embedding_backend.store.lineage import read_lineage
from embedding_backend.store.schema import Table
from serving.updates.records import Candidate, Served
from serving.updates.unrecorded import stored_fingerprint

log = logging.getLogger(__name__)


def require_same_tables(served: Served, path: Path, widths: Mapping[str, int]) -> None:
    """Refuse a checkpoint with other tables, given each one's width by its name."""
    own = {table.name: table.width for table in served.schema.tables}
    clauses = []
    if added := [name for name in widths if name not in own]:
        clauses.append(f"also has {short_list(added)}")
    if missing := [name for name in own if name not in widths]:
        clauses.append(f"lacks {short_list(missing)}")
    if clauses:
        raise refusal(served, path, f"its set of tables, as it {' and '.join(clauses)}")
    for name, width in own.items():
        if widths[name] != width:
            raise refusal(served, path, f"the width of table {name}, {widths[name]} for {width}")


def require_same_model(served: Served, candidate: Candidate, *, tables_only: bool) -> None:
    """Refuse a checkpoint that differs in more than rows, or with `tables_only`, dense weights."""
    if difference := next(_differences(served, candidate), None):
        raise refusal(served, candidate.path, difference)
    for name, item in candidate.tables.items():
        if item.table.rows:  # or else its files do not say, and its rows must be counted
            require_fitting_size(served, candidate.path, item.table, item.table.rows)
        wrap_rows = served.info.named.wrap_rows[name] if served.info.named else 0
        if wrap_rows and item.table.hashed:  # The length of its key map is its number of ids.
            _require_same_id_count(
                served, candidate.path, name, wrap_rows, candidate.wrap_rows[name]
            )
        if 0 < wrap_rows < candidate.wrap_rows[name]:
            log.warning(
                "warning: table %s has grown, but a negative index still counts back from the %s "
                "rows that it had at conversion.",
                name,
                f"{wrap_rows:,}",
            )
    _compare_dense_parts(served, candidate, tables_only)


def require_fitting_size(served: Served, path: Path, table: Table, rows: int) -> None:
    """Refuse a direct table that has shrunk, or whose growth shows that its ids have changed."""
    if table.hashed:
        return
    (own,) = (each for each in served.schema.tables if each.name == table.name)
    had = own.rows
    if own.hashed:  # since a compaction
        had = served.recipe.direct_rows[table.name] if served.recipe else 0
    sizes = f"from {had:,} to {rows:,} rows"
    if rows < had:
        raise refusal(served, path, f"the size of table {table.name}, which shrank {sizes}")
    if rows > had and own.modulo:
        cause = f"the size of table {table.name}, which wraps its ids (modulo) and grew {sizes}"
        raise refusal(served, path, cause)
    _require_same_id_count(served, path, table.name, had, rows)


def _require_same_id_count(served: Served, path: Path, table: str, old: int, new: int) -> None:
    """Refuse another size for a table whose ids come from a vocabulary or buckets in the spec."""
    if new != old and served.recipe and (name := served.recipe.sized_by.get(table)):
        cause = (
            f"the size of table {table}, which went from {old:,} to {new:,} ids, and so presumably "
            f"in the vocabulary or the buckets of {name}"
        )
        raise refusal(served, path, cause)


def _differences(served: Served, candidate: Candidate) -> Iterator[str]:
    """Name what differs, of the things that `--tables-only` does not waive."""
    if served.recipe is not None:
        old, new = served.recipe.fingerprint, candidate.fingerprint
        yield from (what for what, digest in old.fixed.items() if new.fixed.get(what) != digest)
        if moved := [name for name, digest in old.lookups.items() if new.lookups[name] != digest]:
            yield f"the index arithmetic that gives the ids of {short_list(moved)}"
    if candidate.features != served.schema.features:
        yield "its features"
    if served.info.has_dense_part and candidate.info.transform != served.info.transform:
        yield f"its transform, {candidate.info.transform} for {served.info.transform}"
    for table in served.schema.tables:
        yield from _table_differences(served, table, candidate.tables[table.name].table)
    for name, rows in candidate.wrap_rows.items():
        if served.recipe and not rows and name not in served.recipe.origins:
            yield f"the ids of table {name}, which would be those of a `source`"


def _table_differences(served: Served, old: Table, new: Table) -> Iterator[str]:
    if served.recipe is not None:
        was_hashed = old.name not in served.recipe.direct_rows
    else:  # A compaction makes a direct table hashed, if its ids have gaps.
        was_hashed = old.hashed and (new.hashed or read_lineage(served.folder) is None)
    if new.hashed != was_hashed:
        kinds = "hashed, not direct" if new.hashed else "direct, not hashed"
        hint = "" if served.recipe else " (if its rows came from a `source`, give that --spec)"
        yield f"the ids of table {old.name}, which is {kinds}{hint}"
    if _vector(new) != _vector(old):
        yield f"the default vector of table {old.name}"
    for key in ("dtype", "modulo", "padding_id"):
        if getattr(new, key) != getattr(old, key):
            yield f"the {key} of table {old.name}"


def _vector(table: Table) -> tuple[float, ...]:
    return table.default * (table.width // len(table.default))


def _compare_dense_parts(served: Served, candidate: Candidate, tables_only: bool) -> None:
    new = candidate.fingerprint
    old = served.recipe.fingerprint if served.recipe else stored_fingerprint(served, candidate)
    if old is not None and old.layers != new.layers:
        raise refusal(served, candidate.path, "the layers of its dense part")
    if old is not None and old.weights == new.weights:
        return
    cause = f"the dense weights of {candidate.path} differ from those of {served.folder}"
    if old is None:
        kind = f"{served.info.description}, {served.info.dense_dtype}"
        cause = (
            f"the dense weights of {candidate.path} cannot be compared with those of "
            f"{served.folder} ({kind}), which does not record the checkpoint's own"
        )
    if not tables_only:
        raise InputError(
            f"{cause}, and a delta holds only rows. Make a version with `ctrserve convert`, or "
            "give --tables-only to serve the new rows with the old dense weights"
        )
    log.warning("warning: %s. The served ones stay, as --tables-only was given.", cause)


def refusal(served: Served, path: Path, what: str) -> InputError:
    """Return the error for a checkpoint that differs from a version in `what`."""
    return InputError(
        f"{path} differs from {served.folder} in {what}. A delta cannot carry that, so make a "
        "version with `ctrserve convert`"
    )
