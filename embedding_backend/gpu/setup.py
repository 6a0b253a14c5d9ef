"""Setting a GPU lookup up: its size, its miss path, the check at load, and the warm start."""

import logging
import threading

import numpy as np
import torch

from embedding_backend.bags import FeatureLayout
from embedding_backend.base.errors import DeviceError
from embedding_backend.cache.geometry import Geometry, choose_geometry, index_bytes, whole_bytes
from embedding_backend.cache.policy import CUSTOM
from embedding_backend.cache.warm import warm_slots
from embedding_backend.cpu.pool import pool
from embedding_backend.gpu.cache import DeviceCache, ZeroCopy
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.lookup import GpuLookup
from embedding_backend.gpu.staged import StagedMisses
from embedding_backend.store.base import BaseStore
from embedding_backend.store.overlay import Overlay
from embedding_backend.store.sample import sample_overlay, sample_request
from embedding_backend.tiers import Tiers, log_geometry

log = logging.getLogger(__name__)

# (seed, ragged). Repeats bring hits on rows just admitted, and replay graphs on other inputs.
_CHECKS = ((0, False), (1, False), (0, False), (2, True), (3, True), (2, True))
_OVERLAID_CHECK = 4  # this one runs under made-up deltas, since real ones may come at any time
_CHECKED_ROWS = 24
_DENORMAL = 1e-36  # a GPU may flush what is smaller to zero


def gpu_lookup(tiers: Tiers, gpu: Gpu) -> GpuLookup:
    """Build the lookup on a GPU, check it against the CPU, and warm its cache."""
    store, options = tiers.store, tiers.options
    with gpu.active():
        with gpu.turn_to_allocate():
            cache = _allocate_cache(tiers, gpu)
        geometry, staged = cache.geometry, None
        if geometry.partial and not cache.zero_copy:
            priorities = tiers.policy.strategy == CUSTOM
            staged = StagedMisses(gpu, store, store, options.threads, priorities=priorities)
        lookup = GpuLookup(gpu, cache, staged, graphs=bool(options.cuda_graphs))
        check_lookup(lookup, store)
        cache.restart(warm_slots(store, geometry, tiers.policy, tiers.saved))
        gpu.synchronize()
    if staged is not None:  # only now, so that the check's ids take no place in a host cache
        staged.source = tiers.host_source(geometry)
    return lookup


def check_lookup(lookup: GpuLookup, store: BaseStore) -> None:
    """Refuse a GPU whose vectors are not the CPU's."""
    layout = FeatureLayout(store.schema)
    for turn, (seed, ragged) in enumerate(_CHECKS):
        bags = layout.bags(*sample_request(store, _CHECKED_ROWS, seed, ragged=ragged))
        overlay = Overlay(store.schema)
        if turn == _OVERLAID_CHECK:
            overlay = sample_overlay(store.schema, bags.tables, bags.ids)
        swap = lookup.prepare_overlay(overlay, threading.Lock())
        swap()
        expected = pool(bags, overlay.locate(bags.tables, bags.ids, store.locate))
        wrong = ~np.isclose(lookup.pool(bags), expected, rtol=0, atol=_DENORMAL)
        if wrong.any():
            raise DeviceError(
                f"{lookup.gpu.name} failed the check at load: {wrong.sum():,} of {wrong.size:,} "
                "pooled values differ from the CPU's. Try misses=staged and cuda_graphs=false, "
                "or serve on the CPU"
            )


def _allocate_cache(tiers: Tiers, gpu: Gpu) -> DeviceCache:
    """Choose the cache's size and its miss path from the memory that is free, and take that."""
    options, free_bytes = tiers.options, gpu.free_bytes()
    size = tiers.cache_size
    if size is None:
        size = tiers.automatic_on_gpu(free_bytes)
    geometry = choose_geometry(tiers.store.schema, size, filters=True)
    log_geometry(f"cache on {gpu.name}", geometry)
    zero_copy = None
    if _may_pin(tiers, geometry):
        room = tiers.automatic_on_gpu(max(0, free_bytes - geometry.bytes)).bytes
        device_index = bool(options.device_index) and _index_fits(geometry, room)
        zero_copy = ZeroCopy(bool(options.large_pages), device_index)
    try:
        return DeviceCache(gpu, tiers.store, geometry, tiers.policy, zero_copy)
    except torch.cuda.OutOfMemoryError as error:
        raise DeviceError(
            f"a cache of {geometry.bytes:,} bytes does not fit in the memory of {gpu.name}"
        ) from error


def _index_fits(geometry: Geometry, room: int) -> bool:
    """Say whether the indexes of the tables that can miss fit in `room` bytes, and log that."""
    needed = sum(index_bytes(geometry.schema.tables[number]) for number in geometry.partial)
    if needed <= room:
        log.info("indexes: %s bytes on the GPU, besides the cache", f"{needed:,}")
    else:
        log.warning(
            "warning: the indexes stay on the host, since they take %s bytes and the GPU has %s "
            "to spare",
            f"{needed:,}",
            f"{room:,}",
        )
    return needed <= room


def _may_pin(tiers: Tiers, geometry: Geometry) -> bool:
    """Say whether misses take the zero-copy path, and log why.

    That path reads a pinned copy of the tables, which counts against the host budget.
    """
    if not geometry.partial or tiers.options.misses == "staged":
        return False
    level = logging.WARNING if tiers.options.misses == "zero-copy" else logging.INFO
    if tiers.options.store is not None:
        log.log(level, "misses: staged, because the rows are in a remote store")
        return False
    tables = [geometry.schema.tables[number] for number in geometry.partial]
    needed = sum(map(whole_bytes, tables))
    if tiers.policy.strategy == CUSTOM:
        needed += sum(4 * table.rows for table in tables)
    budget = tiers.host_budget()
    if budget.share is None:
        fits = needed <= budget.bytes
    else:
        all_rows = sum(table.rows for table in geometry.schema.tables)
        fits = sum(table.rows for table in tables) <= budget.share * all_rows
    if fits and not tiers.store.on_disk:
        log.info("misses: zero-copy, from %s bytes of pinned host memory", f"{needed:,}")
        return True
    log.log(
        level,
        "misses: staged, because a pinned copy of %s bytes is over the host budget (host_cache)",
        f"{needed:,}",
    )
    return False
