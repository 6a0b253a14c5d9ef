"""A whole batch as one CUDA graph: one upload, the lookup, a dense part, and one download.

While kernels fetch missed rows over the bus, most of the GPU is idle. So a large batch is cut into
chunks, and each one's dense part runs on a second stream, beside the next one's lookup:

    upload  lookup 0  upkeep 0  lookup 1  upkeep 1  lookup 2           download  upkeep 2
                      dense 0             dense 1             dense 2

To the cache, the chunks are batches like any other, one after another on its one stream. The last
upkeep is a graph of its own, which the reply does not wait for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from embedding_backend.base.arrays import Array, ceil_divide
from embedding_backend.gpu.batch import MIN_PADDED_IDS, Scratch, padded_size
from embedding_backend.gpu.device import Launch, in_turn
from embedding_backend.gpu.lookup import GpuLookup
from embedding_backend.gpu.packing import (
    Arenas,
    Chunk,
    HostBatch,
    Packing,
    PaddedSizes,
    Ports,
    offsets_within,
)
from embedding_backend.gpu.recording import Recording

CHUNK_ROWS = 2048
MIN_PADDED_ROWS = 16  # A matrix product takes no fewer at once.


class DensePart(Protocol):
    """The work that follows a lookup."""

    def bind(self, chunks: Sequence[Chunk], sizes: PaddedSizes) -> list[Launch]:
        """Return for each chunk the work that fills its outputs. They will run in this order.

        The work allocates nothing, and reads the numbers of rows from the chunk's headers.
        """


@dataclass(frozen=True)
class _Prepared:
    """All that the batches of the same padded sizes need."""

    packing: Packing
    steps: list[Launch]
    dry_steps: list[Launch]  # the same, without any chunk's upkeep
    last_upkeep: Recording


class Pipeline:
    """A lookup and the dense part after it. Like the lookup, it takes one batch at a time."""

    def __init__(self, lookup: GpuLookup, ports: Ports, dense: DensePart) -> None:
        self._lookup, self._ports, self._dense = lookup, ports, dense
        self._in_chunks = lookup.cache.zero_copy is not None
        self._prepared: dict[PaddedSizes, _Prepared] = {}
        with lookup.gpu.active():
            self._arenas = Arenas(lookup.gpu)
            self._scratch = self._new_scratch(MIN_PADDED_IDS)
            for layout, _ in ports.lookups.values():
                lookup.launches.prepare(layout)

    def run(self, batch: HostBatch, *, dry_run: bool = False) -> dict[str, Array]:
        """Return the outputs for a batch of one row or more. A dry run changes no cache."""
        sizes = self._padded_sizes(batch)
        with self._lookup.running():
            if (prepared := self._prepared.get(sizes)) is None:
                prepared = self._prepared[sizes] = self._prepare(sizes)
            prepared.packing.pack(batch)
            in_turn(prepared.dry_steps if dry_run else prepared.steps)
            self._lookup.finish(prepared.last_upkeep, dry_run=dry_run)
        return prepared.packing.unpack(batch.rows)

    def _padded_sizes(self, batch: HostBatch) -> PaddedSizes:
        if self._in_chunks and batch.rows > CHUNK_ROWS:
            chunks, rows = ceil_divide(batch.rows, CHUNK_ROWS), CHUNK_ROWS
            ids = max(self._ids_in(batch, range(n * rows, (n + 1) * rows)) for n in range(chunks))
        else:
            chunks, rows = 1, padded_size(batch.rows, MIN_PADDED_ROWS)
            ids = sum(len(bags.ids) for bags in batch.bags.values())
        requests = padded_size(batch.requests, self._ports.fewest_requests)
        return PaddedSizes(chunks, rows, padded_size(ids, MIN_PADDED_IDS), requests)

    def _ids_in(self, batch: HostBatch, rows: range) -> int:
        spans = (offsets_within(self._ports, name, batch, rows) for name in self._ports.lookups)
        return sum(int(offsets[-1] - offsets[0]) for offsets in spans)

    def _prepare(self, sizes: PaddedSizes) -> _Prepared:
        lookup = self._lookup
        if sizes.ids > self._scratch.capacity:
            self._scratch = self._new_scratch(sizes.ids)  # Earlier sizes keep the old one.
        packing = Packing(self._ports, sizes, self._arenas, self._scratch)
        dense = self._dense.bind(packing.chunks, sizes)
        last = packing.chunks[-1]
        last_upkeep = lookup.recording(partial(lookup.launches.upkeep, last.ids), admits=True)
        if sizes.chunks == 1:
            steps = lookup.steps(last.ids, last.bags, [packing.upload], [*dense, packing.download])
            return _Prepared(packing, steps, steps, last_upkeep)
        whole = self._overlapped(packing, dense, admits=True)
        dry = self._overlapped(packing, dense, admits=False)
        return _Prepared(packing, [whole.run], [dry.run, whole.record], last_upkeep)

    def _overlapped(self, packing: Packing, dense: Sequence[Launch], *, admits: bool) -> Recording:
        gpu, launches = self._lookup.gpu, self._lookup.launches
        work: list[Launch] = [packing.upload]
        for chunk, own_dense in zip(packing.chunks, dense, strict=True):
            work.append(partial(launches.probe, chunk.ids))
            work.extend(partial(launches.pool, chunk.ids, bags) for bags in chunk.bags)
            work.append(partial(gpu.fork, own_dense))
            if admits and chunk is not packing.chunks[-1]:
                work.append(partial(launches.upkeep, chunk.ids))
        return self._lookup.recording(*work, gpu.join, packing.download, admits=admits)

    def _new_scratch(self, ids: int) -> Scratch:
        return Scratch(self._lookup.gpu, ids, staged=self._lookup.staged is not None)
