"""Feature admission at conversion: a dropped id is unknown, and reads its table's default."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import Rule, SourceTable
from embedding_backend.store.writer import Chunk

SAVED_FLAG = "admitted in training"


def admit(chunk: Chunk, keep: Array, rule: Rule) -> Chunk:
    """The rows that `keep` marks, counted under `rule`."""
    rule.seen += len(keep)
    rule.kept += int(keep.sum())
    columns = (chunk.ids, chunk.counts, chunk.priorities)
    return Chunk(chunk.rows[keep], *(None if part is None else part[keep] for part in columns))


def with_min_count(source: SourceTable, count: int) -> SourceTable:
    """Only the ids seen `count` times or more. A direct table becomes hashed, as it gets gaps."""
    rule = Rule(f"count >= {count}")

    def chunks() -> Iterator[Chunk]:
        for chunk in source.chunks:
            if chunk.counts is None:
                raise InputError(
                    f"--min-count needs each id's count, and {source.origin or 'the source'} "
                    f"records none for table {source.table.name!r}"
                )
            if chunk.ids is None:
                chunk = replace(chunk, ids=np.arange(len(chunk.rows)) + rule.seen)
            yield admit(chunk, np.asarray(chunk.counts) >= count, rule)

    table = replace(source.table, hashed=True)
    return SourceTable(table, chunks(), source.origin, (*source.rules, rule))
