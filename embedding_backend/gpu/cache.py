"""The cache's memory on the device: whole tables, slots, filters and counters."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.cache import counters
from embedding_backend.cache.geometry import WAYS, Geometry
from embedding_backend.cache.policy import CLOCK_MASK, CUSTOM, Policy
from embedding_backend.cache.slots import Slots, cached_rows, empty_slots
from embedding_backend.cache.warm import HotSet, hot_set, slot_rows
from embedding_backend.gpu.common import NOW
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.upkeep_kernels import STRIPES
from embedding_backend.store.base import BaseStore

VECTOR_BYTES = 16  # the widest load
_UPLOAD_BYTES = 64 << 20


@dataclass(frozen=True)
class ZeroCopy:
    """Where kernels find the tables that can miss."""

    large_pages: bool  # whether the driver allocates the pinned copy of their rows
    device_index: bool  # whether their indexes are on the device, rather than beside the rows


class DeviceCache:
    """A cache's tensors on a GPU, which the kernels read and write.

    With `zero_copy`, the extents of the tables that can miss point at pinned copies on the host.
    That is only for a local store.
    """

    def __init__(
        self,
        gpu: Gpu,
        store: BaseStore,
        geometry: Geometry,
        policy: Policy,
        zero_copy: ZeroCopy | None,
    ) -> None:
        self._gpu, self._store = gpu, store
        self.geometry, self.policy, self.zero_copy = geometry, policy, zero_copy
        self.memory: list[Tensor] = []  # besides the directory and the slots' rows
        self._pinned: list[Array] = []
        sizes = [store.schema.tables[number].row_bytes for number in geometry.partial]
        self.longest_row = max(sizes, default=4)
        self.alignment = math.gcd(VECTOR_BYTES, *sizes)

        self.rows = [gpu.zeros(g.slots * g.row_bytes, torch.uint8) for g in geometry.groups]
        routes = geometry.routes([rows.data_ptr() for rows in self.rows])
        extents = store.relocated_extents(geometry.whole, self._keep)
        for number in geometry.filtered:
            words = store.filter(number)
            routes["filter_at"][number] = self._keep(words)
            routes["filter_words"][number] = len(words)
        if zero_copy:
            partial = geometry.partial
            copy_index = self._keep if zero_copy.device_index else self._pin
            extents[partial] = store.relocated_extents(partial, self._pin, copy_index)[partial]
            if policy.strategy == CUSTOM:
                for number in partial:
                    if (priorities := store.priorities_by_row(number)) is not None:
                        routes["priorities_at"][number] = self._pin(priorities)
        self.routes = self.upload(routes.view(np.int64))
        self.extents = self.upload(extents.view(np.int64))

        cold = empty_slots(geometry)
        self.directory = list(map(self.upload, cold))
        self.keys, self.slot_tables, self.counts, self.stamps, self.bids, self.ghosts = (
            self.directory
        )
        self.clock = self.upload(np.array([0, 0, *policy.clock_rate(geometry.sets * WAYS)]))
        self.totals = gpu.zeros(len(store.schema.tables) * counters.COUNT * STRIPES, torch.int64)
        self._rows_at_start = cached_rows(geometry, cold.slot_tables)

    @property
    def pinned_bytes(self) -> int:
        return sum(array.nbytes for array in self._pinned)

    def restart(self, slots: Slots) -> None:
        """Forget all traffic, and hold the ids in `slots`."""
        for tensor, array in zip(self.directory, cast(tuple[Array, ...], slots), strict=True):
            tensor[: len(array)] = torch.from_numpy(array)
        for group, rows in zip(self.geometry.groups, self.rows, strict=True):
            for offset, piece in slot_rows(self._store, slots, group):
                rows[offset : offset + len(piece)] = torch.from_numpy(piece)
        self.clock[:2] = 0  # EVENTS and NOW
        self.totals.zero_()
        self._rows_at_start = cached_rows(self.geometry, slots.slot_tables)

    def counters(self) -> Int64s:
        """Return the running totals, as int64 [tables, counters.COUNT]."""
        totals: Int64s = self.totals.view(-1, counters.COUNT, STRIPES).sum(2).cpu().numpy()
        growth = totals[:, counters.ADMISSIONS] - totals[:, counters.EVICTIONS]
        totals[:, counters.CACHED_ROWS] = self._rows_at_start + growth
        return totals

    def hot_set(self) -> HotSet:
        used = self.geometry.sets * WAYS
        keys, slot_tables, counts, stamps = (t[:used].cpu().numpy() for t in self.directory[:4])
        slots = Slots(keys, slot_tables, counts, stamps, bids=keys[:0], ghosts=counts[:0])
        return hot_set(slots, self.policy, int(self.clock[NOW.value]) & CLOCK_MASK)

    def upload(self, array: Array) -> Tensor:
        """Return a flat copy on the device, made in pieces since `array` may be a mapped file."""
        flat = array.reshape(-1)
        tensor = self._gpu.zeros(len(flat), torch.from_numpy(flat[:0].copy()).dtype)
        step = _UPLOAD_BYTES // flat.itemsize
        for start in range(0, len(flat), step):
            piece = torch.from_numpy(flat[start : start + step].copy())
            tensor[start : start + len(piece)] = piece
        return tensor

    def _keep(self, array: Array) -> int:
        """Copy an array to the device for as long as the cache lives, and return its address."""
        self.memory.append(self.upload(array.reshape(-1).view(np.uint8)))
        return self.memory[-1].data_ptr()

    def _pin(self, array: Array) -> int:
        """Copy an array to pinned memory for as long as the cache lives, and return its address."""
        assert self.zero_copy is not None
        self._pinned.append(self._gpu.pinned_copy(array, large_pages=self.zero_copy.large_pages))
        return int(self._pinned[-1].ctypes.data)
