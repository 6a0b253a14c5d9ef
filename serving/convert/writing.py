"""Writing a new version's tables, while some of their rows are kept for the check afterwards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable
from embedding_backend.store import codecs
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk, RowError, write_table
from serving.repository.layout import BACKEND_FILE

BACKEND_SOURCE = "from serving.server.model import TritonPythonModel  # noqa: F401\n"

Progress = Callable[[str, int, int | None], None]  # a step, its rows done, and its total if known


_KEPT_PER_CHUNK = 16
_MOST_KEPT = 1024


class RowSample:
    """A few of a table's rows, kept as they stream past so that the check need not trust files."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.rows: dict[int, Floats] = {}  # rounded to the table's type
        self.rounding = 0.0  # the most that this moved a value

    def watch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Pass the chunks on unchanged, and keep evenly spaced rows of each."""
        first = 0
        for chunk in chunks:
            yield chunk
            if not (count := len(chunk.rows)):
                continue
            picks = np.linspace(0, count - 1, min(count, _KEPT_PER_CHUNK)).astype(int)
            dtype = self.table.dtype
            stored = codecs.decode(dtype, codecs.encode(dtype, chunk.rows[picks]), self.table.width)
            self.rounding = np.abs(stored - chunk.rows[picks]).max(initial=self.rounding).item()
            for row, values in zip(picks.tolist(), stored, strict=True):
                key = first + row if chunk.ids is None else int(chunk.ids[row])
                if key != self.table.padding_id:
                    self.rows[key] = values
            if len(self.rows) > _MOST_KEPT:
                self.rows = dict(list(self.rows.items())[::2])
            first += count


def write_tables(
    folder: Path,
    sources: Sequence[SourceTable],
    tables: Sequence[Table],
    report: Progress,
    origin: str,
) -> tuple[list[Table], list[RowSample]]:
    """Write the backend's file and each table's. Returns the tables with their row counts.

    `tables` describe how the rows of `sources` are stored. Messages name `origin` for a source that
    has none of its own.
    """
    (folder / BACKEND_FILE).write_text(BACKEND_SOURCE)
    samples = [RowSample(table) for table in tables]
    written = []
    for number, (sample, item) in enumerate(zip(samples, sources, strict=True)):
        chunks = sample.watch(_reported(sample.table, item.chunks, report))
        try:
            written.append(write_table(folder, number, sample.table, chunks))
        except RowError as error:
            raise InputError(f"{item.origin or origin}: {error}") from error
    return written, samples


def _reported(table: Table, chunks: Iterable[Chunk], report: Progress) -> Iterator[Chunk]:
    """Pass a table's chunks on, and report the progress after each."""
    done = 0
    for chunk in chunks:
        yield chunk
        done += len(chunk.rows)
        report(f"Writing {table.name}", done, table.rows or None)
    if table.hashed:
        report(f"Indexing {table.name}", 0, None)
