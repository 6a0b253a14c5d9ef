"""An update from a whole checkpoint: the delta that gives a version that checkpoint's rows."""

from dataclasses import dataclass, replace

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.difference import ServedTable, difference
from embedding_backend.store.overlay import Overlay, overlay_bytes
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.writer import RowError
from serving.convert.kinds import GRAPH
from serving.convert.writing import Progress
from serving.repository.conversion_notes import read_notes
from serving.repository.layout import model_info
from serving.updates import unrecorded
from serving.updates.candidate import read_named, read_packed
from serving.updates.changes import require_updatable
from serving.updates.compatibility import require_fitting_size, require_same_model
from serving.updates.publish import intact_summaries, most_overlay_bytes
from serving.updates.records import Candidate, Checkpoint, Served
from serving.updates.update import UpdateTarget


@dataclass(frozen=True)
class Compared:
    """The difference between a version and a checkpoint."""

    delta: dict[int, Changes]  # by table number; a table that is unchanged is left out
    follows: int  # how many deltas the version had
    rows: int  # in the checkpoint


def compare(
    target: UpdateTarget,
    checkpoint: Checkpoint,
    progress: Progress,
    *,
    tables_only: bool,
    limit: int,
) -> Compared:
    """Compare a checkpoint with the served rows. `limit` is in overlay bytes, for all deltas."""
    progress(f"Reading {checkpoint.path}", 0, None)
    store, notes = LocalStore(target.real), read_notes(target.real)
    info = model_info(target.real, store.manifest)
    served = Served(target.version, store.schema, info, notes.recipe if notes else None)
    candidate = _read(served, checkpoint)
    require_same_model(served, candidate, tables_only=tables_only)
    if served.recipe is None and checkpoint.min_count is None:
        highest = unrecorded.highest_min_count(store)
        tables = candidate.tables.items()
        checked = {name: unrecorded.surely_admitted(served, t, highest) for name, t in tables}
        candidate = replace(candidate, tables=checked)
    history = store.history()
    summaries = intact_summaries(history)
    overlay = Overlay(store.schema).updated([history.changes(each) for each in summaries])
    earlier = sum(most_overlay_bytes(store.schema, each.sizes) for each in summaries)
    tally = _Tally(candidate, progress, limit, earlier)
    delta = {}
    for number, table in enumerate(store.schema.tables):
        old, new = ServedTable(store, overlay, number), candidate.tables[table.name]
        changes, rows = tally.compare(old, new)
        require_fitting_size(served, checkpoint.path, new.table, rows)
        if len(changes.ids) or len(changes.deleted):
            if missing := candidate.missing_sources.get(table.name):
                raise InputError(
                    f"{missing} is missing, and the first checkpoint's `source` for table "
                    f"{table.name} differs from the served rows, so it might undo an update. Put "
                    "the table there, or give its `source` in a --spec"
                )
            delta[number] = changes
            is_replaced = table.rows > 0 and len(changes.ids) == rows
            if is_replaced and served.recipe is None and checkpoint.spec is None:
                unrecorded.require_related(served, old, changes)
    require_updatable(served.folder, delta)
    return Compared(delta, len(summaries), tally.rows)


def _read(served: Served, checkpoint: Checkpoint) -> Candidate:
    is_graph = checkpoint.kind == GRAPH
    if served.info.named is None and not is_graph:
        return read_packed(served, checkpoint)
    if served.info.named is None:
        cause = f"is a whole ONNX model, and {served.folder} is packed"
    elif served.recipe is None:
        cause = f"is a whole model, and {served.folder} was converted from a live module"
    elif not is_graph:
        cause = f"is a checkpoint, and {served.folder} was converted from an ONNX model"
    else:
        return read_named(served, checkpoint)
    raise InputError(
        f"{checkpoint.path} {cause}, so the two cannot be compared. Save the changed rows with "
        "their ids, or convert the model again"
    )


class _Tally:
    """The rows read and the memory that their changes take, over all the tables."""

    def __init__(self, candidate: Candidate, progress: Progress, limit: int, earlier: int) -> None:
        self.rows = self._bytes = 0
        self._path, self._progress = candidate.path, progress
        self._limit, self._earlier = limit, earlier
        self._total = sum(item.table.rows for item in candidate.tables.values()) or None

    def compare(self, old: ServedTable, new: SourceTable) -> tuple[Changes, int]:
        """Return a table's changes and how many rows it has, or stop once they pass the limit."""
        rows = size = 0

        def on_progress(read: int, changed: int, deleted: int) -> None:
            nonlocal rows, size
            rows = read
            size = overlay_bytes(old.table, changed, deleted) if changed or deleted else 0
            if size and self._earlier + self._bytes + size > self._limit:
                raise self._too_many(self.rows + read, self._bytes + size)
            self._progress(f"Comparing {old.table.name}", self.rows + read, self._total)

        try:
            changes = difference(old, new.table, new.chunks, on_progress)
        except RowError as error:
            raise InputError(f"{new.origin or self._path}: {error}") from error
        self.rows += rows
        self._bytes += size
        return changes, rows

    def _too_many(self, rows: int, size: int) -> InputError:
        hint = ""
        if self._earlier and size <= self._limit:
            hint = (
                f" Earlier deltas take {self._earlier:,} of that, which `ctrserve compact` frees."
            )
        return InputError(
            f"too much has changed for a delta: after {rows:,} rows of {self._path}, the changes "
            f"pass the limit of {self._limit:,} bytes of each server's memory.{hint} Make a "
            "version with `ctrserve convert`, or raise --limit"
        )
