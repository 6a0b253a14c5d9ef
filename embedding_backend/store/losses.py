"""Rows that a store should have and could not give. They are never taken for unknown ids.

A lookup that needs one raises `LostRows` before any cache or counter has changed, so code that
knows nothing of outages cannot return a wrong vector. Only within `tolerated` does it go on.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.base.errors import StoreError

_noted: ContextVar[list["LostRows"] | None] = ContextVar("losses", default=None)


class LostRows(StoreError):
    """A remote store could not give the rows of these (table number, id) pairs."""

    def __init__(self, message: str, tables: Int32s, ids: Int64s) -> None:
        super().__init__(message)
        self._tables, self._ids = tables, ids

    def among(self, tables: Int32s, ids: Int64s) -> Array:
        """Return bool [n], which says which of these ids were lost."""
        lost = np.zeros(len(ids), bool)
        for table in np.unique(self._tables):
            positions = np.flatnonzero(tables == table)
            lost[positions] = np.isin(ids[positions], self._ids[self._tables == table])
        return lost

    def report(self) -> None:
        """Raise this error, or within `tolerated` only add it to the list."""
        if (noted := _noted.get()) is None:
            raise self
        noted.append(self)


@contextlib.contextmanager
def tolerated() -> Iterator[list[LostRows]]:
    """Let this thread's lookups read default vectors for lost rows. Yields the list of losses."""
    noted: list[LostRows] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
