"""The updates that a version holds, as deltas or folded in, and which of them another one lacks.

An update is one delta's changes. It may recur under another version and number, because a
compaction carries over the deltas that came while it ran, and because a user may repeat it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import FormatError
from embedding_backend.store.delta_file import ChangeCounts, Summary, changes_digest
from embedding_backend.store.history import History
from embedding_backend.store.lineage import Lineage, ancestors
from embedding_backend.store.schema import Schema


@dataclass(frozen=True, eq=False)
class Update:
    """One delta of one version. If the delta is gone, little more than its number is known."""

    version: str  # its number, as messages give it
    manifest_sha256: str
    number: int
    checksum: str | None = None
    sizes: dict[int, ChangeCounts] | None = None
    read: Callable[[], Array] | None = None  # gives the delta's bytes

    @cached_property
    def digest(self) -> bytes | None:
        return None if self.read is None else changes_digest(self.read())

    def repeats(self, other: "Update") -> bool:
        """Say whether both make the same changes. They are read only if their sizes agree."""
        return self.sizes is not None and self.sizes == other.sizes and self.digest == other.digest


def update_of(
    version: str, manifest_sha256: str, summary: Summary, read: Callable[[], Array]
) -> Update:
    mark = summary.mark
    return Update(version, manifest_sha256, mark.number, mark.checksum.hex(), summary.sizes, read)


def held_updates(version: Path, schema: Schema) -> list[Update]:
    """List, oldest first, the updates that compactions folded into a version, and its deltas."""
    held = []
    for lineage, folder in reversed(list(ancestors(version))):
        held += _folded(lineage, folder, schema)
    return [*held, *own_updates(version, schema)]


def lacking(updates: Sequence[Update], held: Sequence[Update]) -> list[Update]:
    """Return those of `updates` that are not among `held`. Repeats count only in the same order."""
    by_place = {(update.manifest_sha256, update.number): update for update in held}
    others, shared = [], set()
    for update in updates:
        twin = by_place.get((update.manifest_sha256, update.number))
        if twin and (update.checksum == twin.checksum or not (update.checksum and twin.checksum)):
            shared.add(twin)
        else:
            others.append(update)
    candidates = [update for update in held if update not in shared]
    missing = []
    for update in others:
        match = next((n for n, other in enumerate(candidates) if update.repeats(other)), None)
        if match is None:
            missing.append(update)
        else:
            del candidates[: match + 1]
    return missing


def named_runs(updates: Sequence[Update]) -> Iterator[tuple[str, list[Update]]]:
    """Yield each run of consecutive deltas, with a name like "deltas 2 to 5 of version 1"."""
    runs = itertools.groupby(enumerate(updates), lambda at: (at[1].version, at[1].number - at[0]))
    for (version, _), members in runs:
        run = [update for _, update in members]
        yield f"{delta_range(run[0].number, run[-1].number)} of version {version}", run


def delta_range(first: int, last: int) -> str:
    return f"delta {first}" if first == last else f"deltas {first} to {last}"


def own_updates(version: Path, schema: Schema) -> Iterator[Update]:
    """Yield a version's own deltas, and raise a FormatError at one that is damaged."""
    history = History(version, schema)
    for summary in history.summaries():
        read = partial(np.fromfile, history.path(summary.mark.number), np.uint8)
        yield update_of(version.name, history.start.checksum.hex(), summary, read)


def _folded(lineage: Lineage, folder: Path | None, schema: Schema) -> list[Update]:
    """List the deltas that one compaction folded in, from their files if those are unchanged."""
    if folder is not None:
        with contextlib.suppress(FormatError):
            found = list(itertools.islice(own_updates(folder, schema), lineage.deltas))
            if len(found) == lineage.deltas and lineage.delta_sha256 in (None, found[-1].checksum):
                return found
    gone = partial(Update, str(lineage.version), lineage.manifest_sha256)
    return [*map(gone, range(1, lineage.deltas)), gone(lineage.deltas, lineage.delta_sha256)]
