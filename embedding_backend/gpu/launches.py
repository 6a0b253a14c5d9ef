"""Each kernel's arguments, tile and grid. Grids depend only on a batch's bucket."""

import math
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from embedding_backend.bags import FeatureLayout
from embedding_backend.cache.policy import CUSTOM, use_scale
from embedding_backend.gpu import fetch_kernels, lookup_kernels, upkeep_kernels
from embedding_backend.gpu.cache import VECTOR_BYTES, DeviceCache
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.workspace import Workspace
from embedding_backend.store.codecs import CODECS, row_bytes

LANES = 128  # ids per program, one per thread
POOL_TILE = 2048  # values per program
COPY_TILE = 2048  # 4-byte words per program
FETCHED_AT_ONCE = 2048  # rows: enough to fill the bus
FILL_PROGRAMS = 2048  # they loop, since most of a bucket's ids usually hit
WIDEST_TILE = 128
STAGING_BYTES = 128 << 20  # for zero-copy misses


class Launches:
    def __init__(self, gpu: Gpu, cache: DeviceCache, overlay: Tensor, *, zero_copy: bool) -> None:
        self._cache, self._overlay = cache, overlay
        geometry, strategy = cache.geometry, cache.policy.strategy
        self._any_partial, self._any_sets = bool(geometry.partial), bool(geometry.sets)
        self._step, self._most = use_scale(strategy)
        words = min(WIDEST_TILE, triton.next_power_of_2(cache.longest_row // 4))
        self._copy: dict[str, int] = {
            "BLOCK": min(LANES, COPY_TILE // words),
            "WORDS": words,
            "LONGEST": cache.longest_row,
            "ALIGN": cache.alignment,
        }
        partial_rows = sum(geometry.schema.tables[number].rows for number in geometry.partial)
        # Unknown ids that pass the filter take a number too, hence the spare room.
        self._staged_rows = min(STAGING_BYTES // cache.longest_row, 2 * partial_rows) * zero_copy
        self._staging = gpu.zeros(self._staged_rows * cache.longest_row, torch.uint8)
        self._layouts: dict[FeatureLayout, tuple[Tensor, list[Tensor]]] = {}

    def prepare(self, layout: FeatureLayout) -> None:
        """Upload a layout, which cannot be done while a graph is recorded."""
        if layout not in self._layouts:
            upload = self._cache.upload
            members = [upload(group.view(np.int64)) for group in layout.groups.values()]
            self._layouts[layout] = (upload(layout.defaults), members)

    def probe(self, space: Workspace, ids: int) -> None:
        cache = self._cache
        if self._any_partial:
            space.clear(ids)
        self.launch(
            lookup_kernels.probe,
            (ids // LANES,),
            *(space.header, space.ids, space.tables, cache.routes, cache.extents, self._overlay),
            *(cache.keys, cache.slot_tables, cache.clock, space.locations, space.id_slots),
            *(space.claims, space.numbers, space.entries, space.wanted),
            BLOCK=LANES,
            ANY_WHOLE=bool(cache.geometry.whole),
            ANY_PARTIAL=self._any_partial,
        )

    def fetch(self, space: Workspace, ids: int) -> None:
        cache, grid = self._cache, (ids // LANES,)
        sorting = (space.found, space.regions, space.turns)
        self.launch(
            fetch_kernels.search,
            grid,
            *(space.header, space.wanted, cache.routes, cache.extents, *sorting),
            BLOCK=LANES,
            PRIORITIES=cache.policy.strategy == CUSTOM,
        )
        self.launch(fetch_kernels.arrange, grid, space.header, *sorting, space.order, BLOCK=LANES)
        self.launch(
            fetch_kernels.fetch,
            (min(ids, FETCHED_AT_ONCE) // self._copy["BLOCK"],),
            *(space.header, space.wanted, cache.routes, space.found, space.order, self._staging),
            STAGED_ROWS=self._staged_rows,
            **self._copy,
        )

    def pool(self, space: Workspace, layout: FeatureLayout, rows: int) -> None:
        defaults, groups = self._layouts[layout]
        for ((width, dtype), features), members in zip(layout.groups.items(), groups, strict=True):
            columns = min(WIDEST_TILE, triton.next_power_of_2(width))
            bags, size = min(LANES, POOL_TILE // columns), row_bytes(dtype, width)
            self.launch(
                lookup_kernels.pool,
                (triton.cdiv(rows, bags) * len(features), triton.cdiv(width, columns)),
                *(space.header, space.offsets, space.locations, space.numbers, space.found),
                *(members, defaults, space.out),
                MEMBERS=len(features),
                FEATURES=len(layout.names),
                OUT_WIDTH=layout.width,
                WIDTH=width,
                CODEC=CODECS[dtype],
                SIZE=size,
                ALIGN=math.gcd(VECTOR_BYTES, size),
                OUT_ALIGN=math.gcd(VECTOR_BYTES // 4, *features["column"].tolist()),
                BAGS=bags,
                COLUMNS=columns,
            )

    def upkeep(self, space: Workspace, ids: int) -> None:
        cache, grid = self._cache, (ids // LANES,)
        rules = {"BLOCK": LANES, "STRATEGY": cache.policy.strategy, "MOST": self._most}
        self.launch(
            upkeep_kernels.touch,
            grid,
            *(
                space.header,
                space.tables,
                space.locations,
                space.id_slots,
                space.numbers,
                space.found,
            ),
            *(cache.counts, cache.stamps, cache.clock, cache.totals),
            ANY_CACHE=bool(cache.geometry.rows),
            ANY_SETS=self._any_sets,
            STEP=self._step,
            **rules,
        )
        if not self._any_sets:
            return
        rules["GHOSTS"] = len(cache.ghosts)
        batch = (space.header, space.ids, space.tables, cache.routes)
        misses = (*batch, space.claims, space.entries, space.found)
        self.launch(
            upkeep_kernels.bid,
            grid,
            *(*misses, cache.bids, cache.ghosts, cache.clock),
            STEP=self._step,
            **rules,
        )
        self.launch(
            upkeep_kernels.settle,
            grid,
            *(*misses, space.id_slots, *cache.directory, cache.clock, cache.totals),
            **rules,
        )
        self.launch(
            upkeep_kernels.fill,
            (min(FILL_PROGRAMS, ids // self._copy["BLOCK"]),),
            *(*misses, space.id_slots, cache.keys, cache.slot_tables, cache.bids),
            **self._copy,
        )

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *buffers: Tensor, **constants: int
    ) -> None:
        # No fused multiply-add, so that int8 rows decode to the same bits as on a CPU.
        kernel[grid](*buffers, **constants, num_warps=LANES // 32, enable_fp_fusion=False)
