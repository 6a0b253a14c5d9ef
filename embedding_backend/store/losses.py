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
    def __init__(self, message: str, tables: Int32s, ids: Int64s) -> None:
        super().__init__(message)
        self._tables, self._ids = tables, ids

    def among(self, tables: Int32s, ids: Int64s) -> Array:
        """bool [n]: which of these were lost."""
        lost = np.zeros(len(ids), bool)
        for table in np.unique(self._tables):
            own = np.flatnonzero(tables == table)
            lost[own] = np.isin(ids[own], self._ids[self._tables == table])
        return lost

    def report(self) -> None:
        """Raise it, unless it is tolerated."""
        if (noted := _noted.get()) is None:
            raise self
        noted.append(self)


@contextlib.contextmanager
def tolerated() -> Iterator[list[LostRows]]:
    """This thread's lookups read default vectors for lost rows, and list what they lost."""
    noted: list[LostRows] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
