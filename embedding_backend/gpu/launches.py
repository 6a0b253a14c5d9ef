"""Each kernel's arguments, tile and grid. Grids depend only on a batch's padded size."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from embedding_backend.bags import FeatureLayout
from embedding_backend.base.arrays import ceil_divide
from embedding_backend.cache.policy import CUSTOM, use_scale
from embedding_backend.gpu import fetch_kernels, lookup_kernels, upkeep_kernels
from embedding_backend.gpu.batch import DeviceBags, DeviceIds
from embedding_backend.gpu.cache import VECTOR_BYTES, DeviceCache
from embedding_backend.gpu.device import LARGE_PAGE_BYTES, Gpu
from embedding_backend.store.codecs import CODECS, row_bytes

LANES = 128  # ids per program, one per thread
POOL_TILE = 2048  # values per program
COPY_TILE = 2048  # 4-byte words per program
FETCHED_AT_ONCE = 2048  # rows: enough to fill the bus
FILL_PROGRAMS = 2048  # they loop, since most of a batch's ids usually hit
WIDEST_TILE = 128
FETCH_BUFFER_BYTES = 128 << 20  # for zero-copy misses


@dataclass(frozen=True)
class _DeviceLayout:
    """What the pooling kernel reads of a `FeatureLayout`."""

    members: list[Tensor]  # the features of each of its groups
    defaults: Tensor


class Launches:
    """Launches the kernels of each step of a lookup, for one cache. No method waits for the GPU."""

    def __init__(self, gpu: Gpu, cache: DeviceCache, overlay: Tensor) -> None:
        self._launch = partial(gpu.launch, num_warps=LANES // 32)
        self._cache = cache
        self._overlay = overlay
        geometry = cache.geometry
        self._any_partial = bool(geometry.partial)
        self._any_sets = bool(geometry.sets)
        self._step, self._max_count = use_scale(cache.policy.strategy)
        words = min(WIDEST_TILE, triton.next_power_of_2(cache.longest_row // 4))
        self._copy_tile: dict[str, int] = {
            "BLOCK": min(LANES, COPY_TILE // words),
            "WORDS": words,
            "LONGEST": cache.longest_row,
            "ALIGN": cache.alignment,
        }
        # Pooling reads a row with the widest loads that its own size allows, wherever it lies.
        self._buffer_stride = ceil_divide(cache.longest_row, VECTOR_BYTES) * VECTOR_BYTES
        self._buffer_rows = 0
        if cache.zero_copy:
            partial_rows = sum(geometry.schema.tables[number].rows for number in geometry.partial)
            # Unknown ids that pass the filter take a number too, hence the spare room.
            self._buffer_rows = min(FETCH_BUFFER_BYTES // self._buffer_stride, 2 * partial_rows)
        self._fetch_buffer = gpu.zeros(self._buffer_rows * self._buffer_stride, torch.uint8)
        self._regions = _regions(cache)
        self._layouts: dict[FeatureLayout, _DeviceLayout] = {}

    def prepare(self, layout: FeatureLayout) -> None:
        """Upload a layout, which cannot be done while a graph is recorded."""
        if layout not in self._layouts:
            upload = self._cache.upload
            members = [upload(group.view(np.int64)) for group in layout.groups.values()]
            self._layouts[layout] = _DeviceLayout(members, upload(layout.defaults))

    def probe(self, batch: DeviceIds) -> None:
        """Give every id a location, and list the distinct misses. Zero-copy ones are fetched."""
        cache, scratch, padded_ids = self._cache, batch.scratch, batch.padded_ids
        if self._any_partial:
            scratch.clear(padded_ids)
        self._launch(
            lookup_kernels.probe,
            (padded_ids // LANES,),
            header=batch.header,
            ids=batch.ids,
            tables=batch.tables,
            routes=cache.routes,
            extents=cache.extents,
            overlay=self._overlay,
            keys=cache.keys,
            slot_tables=cache.slot_tables,
            clock=cache.clock,
            locations=scratch.locations,
            id_slots=scratch.id_slots,
            claims=scratch.claims,
            numbers=scratch.numbers,
            entries=scratch.entries,
            wanted=scratch.wanted,
            BLOCK=LANES,
            ANY_WHOLE=bool(cache.geometry.whole),
            ANY_PARTIAL=self._any_partial,
        )
        if cache.zero_copy:
            self._fetch(batch)

    def _fetch(self, batch: DeviceIds) -> None:
        """Copy the missed rows from pinned host memory. This is the zero-copy miss path."""
        cache, scratch, padded_ids = self._cache, batch.scratch, batch.padded_ids
        grid = (padded_ids // LANES,)
        self._launch(
            fetch_kernels.search,
            grid,
            header=batch.header,
            wanted=scratch.wanted,
            routes=cache.routes,
            extents=cache.extents,
            found=scratch.found,
            regions=scratch.regions,
            turns=scratch.turns,
            BLOCK=LANES,
            PRIORITIES=cache.policy.strategy == CUSTOM,
            **self._regions,
        )
        self._launch(
            fetch_kernels.arrange,
            grid,
            header=batch.header,
            found=scratch.found,
            regions=scratch.regions,
            turns=scratch.turns,
            order=scratch.order,
            BLOCK=LANES,
            **self._regions,
        )
        self._launch(
            fetch_kernels.fetch,
            (min(padded_ids, FETCHED_AT_ONCE) // self._copy_tile["BLOCK"],),
            header=batch.header,
            wanted=scratch.wanted,
            routes=cache.routes,
            found=scratch.found,
            order=scratch.order,
            fetch_buffer=self._fetch_buffer,
            BUFFER_ROWS=self._buffer_rows,
            BUFFER_STRIDE=self._buffer_stride,
            **self._copy_tile,
        )

    def pool(self, batch: DeviceIds, bags: DeviceBags) -> None:
        """Pool every bag into the output, with one launch for each width and row type."""
        layout, scratch = bags.layout, batch.scratch
        uploaded = self._layouts[layout]
        groups = zip(layout.groups.items(), uploaded.members, strict=True)
        for ((width, dtype), features), members in groups:
            columns = min(WIDEST_TILE, triton.next_power_of_2(width))
            tile_bags = min(LANES, POOL_TILE // columns)
            tiles = triton.cdiv(bags.padded_rows, tile_bags)
            size = row_bytes(dtype, width)
            self._launch(
                lookup_kernels.pool,
                (tiles * len(features), triton.cdiv(width, columns)),
                header=bags.header,
                offsets=bags.offsets,
                locations=scratch.locations,
                numbers=scratch.numbers,
                found=scratch.found,
                members=members,
                defaults=uploaded.defaults,
                out=bags.out,
                MEMBERS=len(features),
                FEATURES=len(layout.names),
                OUT_WIDTH=layout.width,
                WIDTH=width,
                CODEC=CODECS[dtype],
                SIZE=size,
                ALIGN=math.gcd(VECTOR_BYTES, size),
                OUT_ALIGN=math.gcd(VECTOR_BYTES // 4, *features["column"].tolist()),
                BAGS=tile_bags,
                COLUMNS=columns,
            )

    def upkeep(self, batch: DeviceIds) -> None:
        """Count the batch, credit its hits, and admit its misses to the cache."""
        cache, scratch, padded_ids = self._cache, batch.scratch, batch.padded_ids
        grid = (padded_ids // LANES,)
        self._launch(
            upkeep_kernels.touch,
            grid,
            header=batch.header,
            tables=batch.tables,
            locations=scratch.locations,
            id_slots=scratch.id_slots,
            numbers=scratch.numbers,
            found=scratch.found,
            counts=cache.counts,
            stamps=cache.stamps,
            clock=cache.clock,
            totals=cache.totals,
            BLOCK=LANES,
            ANY_CACHE=bool(cache.geometry.rows),
            ANY_SETS=self._any_sets,
            STRATEGY=cache.policy.strategy,
            STEP=self._step,
            MAX_COUNT=self._max_count,
        )
        if not self._any_sets:
            return
        # The three kernels of admission all find the batch's newcomers from these.
        newcomers = {
            "header": batch.header,
            "ids": batch.ids,
            "tables": batch.tables,
            "routes": cache.routes,
            "claims": scratch.claims,
            "entries": scratch.entries,
            "found": scratch.found,
        }
        ghost_count = len(cache.ghosts)
        self._launch(
            upkeep_kernels.bid,
            grid,
            **newcomers,
            bids=cache.bids,
            ghosts=cache.ghosts,
            clock=cache.clock,
            BLOCK=LANES,
            GHOSTS=ghost_count,
            STRATEGY=cache.policy.strategy,
            STEP=self._step,
            MAX_COUNT=self._max_count,
        )
        self._launch(
            upkeep_kernels.settle,
            grid,
            **newcomers,
            id_slots=scratch.id_slots,
            keys=cache.keys,
            slot_tables=cache.slot_tables,
            counts=cache.counts,
            stamps=cache.stamps,
            bids=cache.bids,
            ghosts=cache.ghosts,
            clock=cache.clock,
            totals=cache.totals,
            BLOCK=LANES,
            GHOSTS=ghost_count,
            STRATEGY=cache.policy.strategy,
            MAX_COUNT=self._max_count,
        )
        self._launch(
            upkeep_kernels.fill,
            (min(FILL_PROGRAMS, padded_ids // self._copy_tile["BLOCK"]),),
            **newcomers,
            id_slots=scratch.id_slots,
            keys=cache.keys,
            slot_tables=cache.slot_tables,
            bids=cache.bids,
            **self._copy_tile,
        )


def _regions(cache: DeviceCache) -> dict[str, int]:
    """Return the number and the size of the regions by which zero-copy misses are sorted."""
    if not (cache.zero_copy and cache.zero_copy.large_pages):
        return {"REGIONS": 256, "REGION_BITS": 28}
    # A region is a page, or as few as still give each region of the tables a number of its own.
    size = max(LARGE_PAGE_BYTES, ceil_divide(cache.pinned_bytes, fetch_kernels.MOST_REGIONS))
    return {"REGIONS": fetch_kernels.MOST_REGIONS, "REGION_BITS": (size - 1).bit_length()}
