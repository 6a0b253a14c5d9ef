"""What a version's deltas hold, for `inspect` and `verify`."""

from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.errors import FormatError
from embedding_backend.store.history import History
from embedding_backend.store.manifest import read_manifest


@dataclass(frozen=True)
class DeltaStatus:
    """Totals over the deltas before the first fault."""

    deltas: int
    rows: int
    deletions: int
    fault: str | None

    def __str__(self) -> str:
        totals = f"{self.deltas:,}, with {self.rows:,} rows and {self.deletions:,} deletions"
        text = totals if self.deltas else "none"
        return f"{text}; {self.fault}" if self.fault else text


def delta_status(version: Path) -> DeltaStatus:
    """Add up a version's deltas from their headers alone, with no checksum compared."""
    summaries = []
    fault = None
    try:
        for summary in History(version, read_manifest(version).schema).summaries():
            summaries.append(summary)
    except FormatError as error:
        fault = str(error)
    sizes = [size for summary in summaries for size in summary.sizes.values()]
    return DeltaStatus(
        deltas=len(summaries),
        rows=sum(size.rows for size in sizes),
        deletions=sum(size.deletions for size in sizes),
        fault=fault,
    )


def check_deltas(version: Path) -> int:
    """Compare every delta with its checksum; returns how many there are."""
    history = History(version, read_manifest(version).schema)
    count = 0
    for summary in history.summaries():
        history.changes(summary)
        count += 1
    return count
