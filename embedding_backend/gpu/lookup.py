"""The lookup on a GPU. One batch at a time runs on one stream, so cache writes need no locks:

    upload, probe, fetch misses, pool, [the caller's work and its copy to the host], upkeep

The caller waits only for its own copy; upkeep runs while the host sends the reply.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from embedding_backend.bags import Bags, Compute
from embedding_backend.base.arrays import Floats, Int64s
from embedding_backend.base.errors import DeviceError
from embedding_backend.cache.warm import HotSet
from embedding_backend.gpu.cache import DeviceCache
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.launches import Launches
from embedding_backend.gpu.overlay import DeviceOverlay
from embedding_backend.gpu.staged import StagedMisses
from embedding_backend.gpu.workspace import MIN_PADDED_IDS, Capacity, Workspace, padded_size
from embedding_backend.store.overlay import Overlay


class GpuLookup:
    """The `Lookup` of a GPU.

    Misses go through `staged` if it is given; otherwise kernels read the pinned host copy.
    """

    def __init__(
        self, gpu: Gpu, cache: DeviceCache, staged: StagedMisses | None, *, graphs: bool
    ) -> None:
        self.gpu, self.cache, self.staged = gpu, cache, staged
        self.cache_bytes = cache.geometry.bytes
        self._zero_copy = staged is None and bool(cache.geometry.partial)
        self._overlay = DeviceOverlay(gpu, len(cache.geometry.schema.tables))
        self._launches = Launches(gpu, cache, self._overlay.descriptor, zero_copy=self._zero_copy)
        self._use_graphs = graphs
        self._graphs: dict[tuple[object, ...], Callable[[], None]] = {}
        self.workspace = Workspace(gpu, Capacity(), staged=staged is not None)
        # By place in the batch and shape. They never move, so that graphs can be replayed on them.
        self._set_aside: dict[tuple[int, torch.Size], Tensor] = {}

    @contextmanager
    def pooled(self, bags: Bags, *, dry_run: bool = False) -> Iterator[Tensor]:
        """Look up a batch, and yield its vectors on the device, as float32 [padded rows, width].

        Rows past the batch's hold anything. What the block puts on the stream has finished when it
        ends.
        """
        with self.gpu.active():
            try:
                self.upload(bags)
                yield self.look_up(bags)
                self.gpu.mark()
                if not dry_run:
                    self.upkeep(bags)
                self.gpu.wait_for_mark()
            except BaseException:
                self.gpu.synchronize()  # the next batch will overwrite the pinned buffers
                raise

    def pool(self, bags: Bags, *, dry_run: bool = False) -> Floats:
        if not bags.rows:
            return np.empty((0, bags.layout.width), np.float32)
        with self.pooled(bags, dry_run=dry_run) as pooled:
            return torch.empty(bags.rows, bags.layout.width).copy_(pooled[: bags.rows]).numpy()

    def pool_many(self, batch: Sequence[Bags], *, dry_run: bool = False) -> list[Floats]:
        return [self.pool(bags, dry_run=dry_run) for bags in batch]

    def feed(
        self, batch: Sequence[Bags], compute: Compute, *, dry_run: bool = False
    ) -> Callable[[], Floats]:
        # There is one workspace, so the vectors of all but the last are copied out of its way.
        *earlier, last = batch
        vectors = [self._pool_aside(place, bags, dry_run) for place, bags in enumerate(earlier)]
        with self.pooled(last, dry_run=dry_run) as pooled:
            pinned_output = compute([*vectors, pooled])
        output = pinned_output.copy()  # The stream has filled it now, and the next batch reuses it.
        return lambda: output

    def counters(self) -> Int64s:
        with self.gpu.active():
            return self.cache.counters()

    def hot_set(self) -> HotSet | None:
        with self.gpu.active():
            return self.cache.hot_set()

    def prepare_overlay(self, overlay: Overlay, lock: threading.Lock) -> Callable[[], None]:
        return self._overlay.prepare_overlay(overlay, lock)

    def upload(self, bags: Bags) -> None:
        """Start copying a batch to the device, into a new workspace if it is the largest yet."""
        layout = bags.layout
        capacity = self.workspace.capacity.grown_for(bags)
        if capacity is not self.workspace.capacity:
            self.gpu.synchronize()
            self._graphs.clear()
            self.workspace = Workspace(self.gpu, capacity, staged=self.staged is not None)
        self._launches.prepare(layout)
        self.workspace.upload(layout, bags)

    def look_up(self, bags: Bags) -> Tensor:
        """Launch the probe, the fetch and the pooling of the uploaded batch. Returns the output."""
        layout, workspace, launches = bags.layout, self.workspace, self._launches
        padded_ids = padded_size(len(bags.ids), MIN_PADDED_IDS)
        padded_rows = padded_size(bags.rows)

        def launch_all() -> None:
            launches.probe(workspace, padded_ids)
            if self._zero_copy:
                launches.fetch(workspace, padded_ids)
            launches.pool(workspace, layout, padded_rows)

        if self.staged is None:
            self._run((layout, padded_ids, padded_rows), launch_all)
        else:
            self._run(("probe", padded_ids), lambda: launches.probe(workspace, padded_ids))
            self.staged.fetch(workspace)
            self._run((layout, padded_rows), lambda: launches.pool(workspace, layout, padded_rows))
        return workspace.output(padded_rows, layout.width)

    def upkeep(self, bags: Bags) -> None:
        """Launch the kernels that count the batch and admit misses, and commit the host tier."""
        padded_ids = padded_size(len(bags.ids), MIN_PADDED_IDS)
        workspace = self.workspace
        try:
            self._run(("upkeep", padded_ids), lambda: self._launches.upkeep(workspace, padded_ids))
        except Exception as error:
            # A slot may have its new id but its old row. Whatever the cause, even a lack of memory,
            # this must count as a fault of the device.
            raise DeviceError(f"a CUDA launch failed while rows were admitted: {error}") from error
        if self.staged is not None:
            self.staged.source.commit()

    def _pool_aside(self, place: int, bags: Bags, dry_run: bool) -> Tensor:
        """Return what `pooled` yields, in a buffer on the device that outlasts the next lookup."""
        with self.pooled(bags, dry_run=dry_run) as pooled:
            key = (place, pooled.shape)
            if key not in self._set_aside:
                self._set_aside[key] = torch.empty_like(pooled)
            return self._set_aside[key].copy_(pooled, non_blocking=True)

    def _run(self, key: tuple[object, ...], launches: Callable[[], None]) -> None:
        """Launch directly the first time, which compiles, and record a graph for later times."""
        if replay := self._graphs.get(key):
            replay()
            return
        launches()
        if self._use_graphs:
            self._graphs[key] = self.gpu.capture(launches)
