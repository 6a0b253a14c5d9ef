"""A cache's geometry: how its budget is spent on whole tables, sets of slots, and filters.

Every table has a claim to an equal part of the budget. One that fits in its part is held *whole*,
with no policy and no misses, and what it leaves over goes to the others. The remaining tables of
one width and row type share a *group* of sets; an id can live only in the WAYS slots of its set.
"""

from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array, ceil_divide
from embedding_backend.cache.size import Size
from embedding_backend.native.intrinsics import CACHE_LINE
from embedding_backend.store.filter import filter_words
from embedding_backend.store.index import BUCKET_BYTES, bucket_count
from embedding_backend.store.schema import Schema, Table

WAYS = 16  # slots in a set
BIDS = 8  # the most rows that one set admits from one batch
GHOSTS_PER_SET = 76  # remembered ids that are not cached
POLICY_BYTES_PER_SET = WAYS * (4 + 4) + BIDS * 8 + GHOSTS_PER_SET * 4  # 31 bytes a slot
SET_BYTES = WAYS * (8 + 2) + POLICY_BYTES_PER_SET  # with each slot's id and table
MAX_SLOTS = 1 << 29  # slots and ghosts are numbered in 32 bits
FILTER_SHARE = 4  # filters may take one part in this many of a byte budget

# Where a table's cached rows are, as kernels see it. Slot n, numbered across all groups, lies at
# `slots_at + n * row_bytes`. A field that ends in `_at` is an address.
ROUTE = np.dtype(
    [
        ("whole", "i8"),
        ("first_set", "i8"),
        ("sets", "i8"),
        ("slots_at", "i8"),
        ("row_bytes", "i8"),
        ("filter_at", "i8"),
        ("filter_words", "i8"),
        ("priorities_at", "i8"),
    ]
)


@dataclass(frozen=True)
class Group:
    """Tables of one width and row type, and the run of sets that they share."""

    tables: tuple[int, ...]
    row_bytes: int
    first_set: int
    slots: int  # the last set may be partial

    @property
    def sets(self) -> int:
        return ceil_divide(self.slots, WAYS)

    @property
    def span(self) -> slice:
        """The numbers of its slots."""
        return slice(self.first_set * WAYS, self.first_set * WAYS + self.slots)

    @property
    def bytes(self) -> int:
        return self.slots * self.row_bytes + self.sets * SET_BYTES + CACHE_LINE


@dataclass(frozen=True)
class Geometry:
    """The shape of one cache: which tables it holds whole, and how many slots the others share."""

    schema: Schema
    whole: tuple[int, ...]  # tables, by number
    groups: tuple[Group, ...]
    filtered: tuple[int, ...]  # the tables that have a Bloom filter

    @property
    def sets(self) -> int:
        return sum(group.sets for group in self.groups)

    @property
    def partial(self) -> list[int]:
        """The tables that are not held whole, and so can miss."""
        return sorted(set(range(len(self.schema.tables))) - set(self.whole))

    @property
    def rows(self) -> int:
        """The most rows that the cache can hold."""
        whole_rows = sum(self.schema.tables[number].rows for number in self.whole)
        return whole_rows + sum(group.slots for group in self.groups)

    @property
    def bytes(self) -> int:
        """Everything that the cache allocates, metadata included."""
        tables = self.schema.tables
        return (
            sum(whole_bytes(tables[number]) for number in self.whole)
            + sum(group.bytes for group in self.groups)
            + sum(filter_bytes(tables[number]) for number in self.filtered)
        )

    def routes(self, group_addresses: list[int]) -> Array:
        """Return ROUTE [tables], given the address of each group's first slot."""
        routes = np.zeros(len(self.schema.tables), ROUTE)
        routes["whole"][list(self.whole)] = 1
        routes["row_bytes"] = [table.row_bytes for table in self.schema.tables]
        for group, start in zip(self.groups, group_addresses, strict=True):
            members = list(group.tables)
            routes["first_set"][members] = group.first_set
            routes["sets"][members] = group.sets
            routes["slots_at"][members] = start - group.span.start * group.row_bytes
        return routes


def whole_bytes(table: Table) -> int:
    """Return the bytes that a copy of a table's rows and index takes, each aligned."""
    if not table.rows:
        return 0
    return table.rows * table.row_bytes + CACHE_LINE + index_bytes(table)


def index_bytes(table: Table) -> int:
    """Return the bytes that an aligned copy of a table's index takes. A direct table has none."""
    return bucket_count(table.rows) * BUCKET_BYTES + CACHE_LINE if table.hashed else 0


def choose_geometry(schema: Schema, size: Size, *, filters: bool = False) -> Geometry:
    """Divide a cache of `size` among the tables, and never exceed it.

    `filters` is for a GPU, where an unknown id would otherwise cost a trip to the host.
    """
    tables = schema.tables
    by_rows = size.share is not None
    budget = size.bytes if size.share is None else int(size.share * sum(t.rows for t in tables))
    costs = [table.rows if by_rows else whole_bytes(table) for table in tables]
    remaining = sorted(range(len(tables)), key=lambda number: (costs[number], number), reverse=True)
    whole = []
    while remaining and costs[remaining[-1]] * len(remaining) <= budget:
        whole.append(remaining.pop())
        budget -= costs[whole[-1]]

    filtered = []
    allowance = budget // FILTER_SHARE
    if filters and size:
        for number in reversed(remaining):
            cost = 0 if by_rows else filter_bytes(tables[number])
            if tables[number].hashed and cost <= allowance:
                filtered.append(number)
                allowance -= cost
                budget -= cost

    members: dict[tuple[int, str], list[int]] = {}
    for number in sorted(remaining):
        members.setdefault((tables[number].width, tables[number].dtype), []).append(number)
    groups: list[Group] = []
    for numbers in members.values():
        part = budget * len(numbers) // len(remaining)
        row_bytes = tables[numbers[0]].row_bytes
        slots = part if by_rows else _slots_within(part, row_bytes)
        slots = min(slots, MAX_SLOTS * len(numbers) // len(remaining))
        if slots:
            groups.append(Group(tuple(numbers), row_bytes, sum(g.sets for g in groups), slots))
    return Geometry(schema, tuple(sorted(whole)), tuple(groups), tuple(sorted(filtered)))


def _slots_within(budget: int, row_bytes: int) -> int:
    """Return how many slots fit in `budget` bytes, with their sets' metadata."""
    sets, left = divmod(max(0, budget - CACHE_LINE), WAYS * row_bytes + SET_BYTES)
    return sets * WAYS + max(0, left - SET_BYTES) // row_bytes


def filter_bytes(table: Table) -> int:
    """Return the size of a table's Bloom filter."""
    return 8 * filter_words(table.rows)
