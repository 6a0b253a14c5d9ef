"""Feature admission at conversion: a dropped id is unknown, and reads its table's default."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import AdmissionRule, SourceTable
from embedding_backend.store.writer import Chunk

ADMITTED_IN_TRAINING = "admitted in training"  # the rule's name, where the files record admission


def admit(chunk: Chunk, keep: Array, rule: AdmissionRule) -> Chunk:
    """Return the rows that `keep` marks, and add the rows seen and kept to `rule`."""
    rule.seen += len(keep)
    rule.kept += int(keep.sum())
    return Chunk(
        rows=chunk.rows[keep],
        ids=None if chunk.ids is None else chunk.ids[keep],
        counts=None if chunk.counts is None else chunk.counts[keep],
        priorities=None if chunk.priorities is None else chunk.priorities[keep],
    )


def with_min_count(source: SourceTable, count: int) -> SourceTable:
    """Keep only the ids that training saw `count` times or more.

    A direct table becomes hashed, since its ids now have gaps.
    """
    rule = AdmissionRule(f"count >= {count}", min_count=count)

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
