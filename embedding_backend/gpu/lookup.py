"""The lookup on a GPU. One batch at a time runs on one stream, so cache writes need no locks:

    upload, probe, fetch misses, pool, [the caller's work and its copy to the host], upkeep

The caller waits only for its own copy; upkeep runs while the host sends the reply.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from embedding_backend.bags import Bags, Compute
from embedding_backend.base.arrays import Floats, Int64s
from embedding_backend.cache.warm import HotSet
from embedding_backend.gpu.batch import MIN_PADDED_IDS, DeviceBags, DeviceIds, padded_size
from embedding_backend.gpu.cache import DeviceCache
from embedding_backend.gpu.device import Gpu, Launch, in_turn
from embedding_backend.gpu.launches import Launches
from embedding_backend.gpu.overlay import DeviceOverlay
from embedding_backend.gpu.recording import Recording
from embedding_backend.gpu.staged import StagedMisses
from embedding_backend.gpu.workspace import Capacity, Workspace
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
        self._overlay = DeviceOverlay(gpu, len(cache.geometry.schema.tables))
        self.launches = Launches(gpu, cache, self._overlay.descriptor)
        self._use_graphs = graphs
        self.workspace = Workspace(gpu, Capacity(), staged=staged is not None)
        # The workspace's recordings, by layout and padded sizes.
        self._lookups: dict[tuple[object, int, int], list[Launch]] = {}
        self._upkeeps: dict[int, Recording] = {}
        # By place in the batch and shape. They never move, so that graphs can be replayed on them.
        self._set_aside: dict[tuple[int, torch.Size], Tensor] = {}

    @contextmanager
    def pooled(self, bags: Bags, *, dry_run: bool = False) -> Iterator[Tensor]:
        """Look up a batch, and yield its vectors on the device, as float32 [padded rows, width].

        Rows past the batch's hold anything. What the block puts on the stream has finished when it
        ends.
        """
        with self.running():
            self.upload(bags)
            yield self.look_up(bags)
            self.finish(self.upkeep(bags), dry_run=dry_run)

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

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make the GPU active for a batch. If that fails, wait for whatever it has launched."""
        with self.gpu.active():
            try:
                yield
            except BaseException:
                self.gpu.join()
                self.gpu.synchronize()  # the next batch will overwrite the pinned buffers
                raise

    def finish(self, upkeep: Recording, *, dry_run: bool) -> None:
        """Wait for a batch's work, with its upkeep launched behind it."""
        self.gpu.mark()
        if dry_run:
            upkeep.record()  # so that a warm-up leaves no graph for a request to make
        else:
            upkeep.run()
            if self.staged is not None:
                self.staged.source.commit()
        self.gpu.wait_for_mark()

    def recording(self, *work: Launch, admits: bool = False) -> Recording:
        """Make one recording of several pieces of work, in order."""
        return Recording(self.gpu, partial(in_turn, work), graphs=self._use_graphs, admits=admits)

    def steps(
        self,
        ids: DeviceIds,
        bags: Sequence[DeviceBags],
        before: Sequence[Launch] = (),
        after: Sequence[Launch] = (),
    ) -> list[Launch]:
        """Return the steps of a lookup, with other work before and after it.

        That is one graph, unless the CPU must gather the missed rows in the middle.
        """
        probe = partial(self.launches.probe, ids)
        pools = [partial(self.launches.pool, ids, own) for own in bags]
        if self.staged is None:
            return [self.recording(*before, probe, *pools, *after).run]
        gather = partial(self.staged.fetch, ids)
        return [self.recording(*before, probe).run, gather, self.recording(*pools, *after).run]

    def upload(self, bags: Bags) -> None:
        """Start copying a batch to the device, into a new workspace if it is the largest yet."""
        capacity = self.workspace.capacity.grown_for(bags)
        if capacity is not self.workspace.capacity:
            self.gpu.synchronize()
            self._lookups.clear()
            self._upkeeps.clear()
            self.workspace = Workspace(self.gpu, capacity, staged=self.staged is not None)
        self.launches.prepare(bags.layout)
        self.workspace.upload(bags)

    def look_up(self, bags: Bags) -> Tensor:
        """Launch the probe, the fetch and the pooling of the uploaded batch. Returns the output."""
        layout, workspace = bags.layout, self.workspace
        padded_ids = padded_size(len(bags.ids), MIN_PADDED_IDS)
        padded_rows = padded_size(bags.rows)
        key = (layout, padded_ids, padded_rows)
        if key not in self._lookups:
            self._lookups[key] = self.steps(
                workspace.device_ids(padded_ids), [workspace.device_bags(layout, padded_rows)]
            )
        in_turn(self._lookups[key])
        return workspace.output(padded_rows, layout.width)

    def upkeep(self, bags: Bags) -> Recording:
        """Return the work that counts the uploaded batch, and admits its misses."""
        padded_ids = padded_size(len(bags.ids), MIN_PADDED_IDS)
        if padded_ids not in self._upkeeps:
            launch = partial(self.launches.upkeep, self.workspace.device_ids(padded_ids))
            self._upkeeps[padded_ids] = self.recording(launch, admits=True)
        return self._upkeeps[padded_ids]

    def _pool_aside(self, place: int, bags: Bags, dry_run: bool) -> Tensor:
        """Return what `pooled` yields, in a buffer on the device that outlasts the next lookup."""
        with self.pooled(bags, dry_run=dry_run) as pooled:
            key = (place, pooled.shape)
            if key not in self._set_aside:
                self._set_aside[key] = torch.empty_like(pooled)
            return self._set_aside[key].copy_(pooled, non_blocking=True)
