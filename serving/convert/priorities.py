"""Cache priorities for the custom eviction strategy, from a function that the user writes."""

import runpy
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable
from embedding_backend.store.writer import Chunk

MAX_PRIORITY = (1 << 32) - 1

# (table, ids [n], rows [n, width], counts [n] or None) to priorities [n]
PriorityFunction = Callable[[str, Int64s, Floats, Array | None], ArrayLike]


def load_function(reference: str) -> PriorityFunction:
    """Run FILE.py and return its FUNCTION."""
    file, _, name = reference.rpartition(":")
    if not Path(file).is_file():
        raise InputError(
            f"--score takes FILE.py:FUNCTION with a file that exists, not {reference!r}"
        )
    try:
        function: PriorityFunction | None = runpy.run_path(file).get(name)
    except Exception as error:
        raise InputError(f"{file} failed to run: {error!r}") from error
    if not callable(function):
        raise InputError(f"{file} defines no function {name!r}")
    return function


def with_priorities(item: SourceTable, function: PriorityFunction) -> SourceTable:
    """Return a table with a priority on each row, which `function` gives as the rows stream."""
    return replace(item, chunks=_with_priorities(item, function))


def _with_priorities(item: SourceTable, function: PriorityFunction) -> Iterator[Chunk]:
    name = item.table.name
    first = 0
    for chunk in item.chunks:
        ids = np.arange(first, first + len(chunk.rows)) if chunk.ids is None else chunk.ids
        first += len(ids)
        # Copies, so that the function cannot change what is written.
        counts = None if chunk.counts is None else chunk.counts.copy()
        try:
            priorities = np.asarray(function(name, ids.copy(), chunk.rows.copy(), counts))
        except Exception as error:
            raise InputError(f"the score function failed on table {name!r}: {error!r}") from error
        if priorities.shape != ids.shape or priorities.dtype.kind not in "biu":
            raise InputError(
                f"the score function must return one integer for each of the {len(ids)} ids of "
                f"table {name!r}, but returned {priorities.dtype} {list(priorities.shape)}"
            )
        if len(outside := np.flatnonzero((priorities < 0) | (priorities > MAX_PRIORITY))):
            raise InputError(
                f"the score function gave id {ids[outside[0]]} of table {name!r} the score "
                f"{priorities[outside[0]]}; scores run from 0 to {MAX_PRIORITY:,}"
            )
        yield replace(chunk, priorities=priorities)
