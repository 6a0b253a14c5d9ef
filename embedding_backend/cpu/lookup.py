"""The lookup on a CPU: locate every id, then pool."""

import numpy as np

from embedding_backend import counters
from embedding_backend.arrays import Floats, Int32s, Int64s
from embedding_backend.bags import Bags, Layout
from embedding_backend.counters import MISSES, UNKNOWNS
from embedding_backend.cpu.pool import pool
from embedding_backend.jit import kernel
from embedding_backend.store.reader import UNKNOWN, Store


class CpuLookup:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.cache_bytes = 0
        self._counters = np.zeros((len(store.tables), counters.COUNT), np.int64)

    def pool(self, layout: Layout, bags: Bags, *, record: bool = True) -> Floats:
        locations = self._store.locate(bags.tables, bags.ids)
        if record:
            _tally(bags.tables, locations, self._counters)
        return pool(layout, bags, locations)

    def counters(self) -> Int64s:
        return self._counters.copy()


@kernel
def _tally(tables: Int32s, locations: Int64s, totals: Int64s) -> None:
    for i in range(len(tables)):
        totals[np.uint32(tables[i]), UNKNOWNS if locations[i] == UNKNOWN else MISSES] += 1
