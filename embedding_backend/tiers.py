"""Choosing the tiers between a lookup and the store, and their sizes."""

import logging
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base import resources
from embedding_backend.base.errors import InputError
from embedding_backend.cache.geometry import Geometry, choose_geometry, whole_bytes
from embedding_backend.cache.host import HostCache
from embedding_backend.cache.policy import Policy, choose_policy
from embedding_backend.cache.size import Size, parse_size
from embedding_backend.cache.warm import HotSet, load_hot_set
from embedding_backend.cpu.lookup import CpuLookup
from embedding_backend.options import TableOptions
from embedding_backend.remote.client.url import parse_url
from embedding_backend.store.base import BaseStore, RowSource
from embedding_backend.store.manifest import PRIORITIES
from embedding_backend.store.reader import LocalStore

log = logging.getLogger(__name__)

HOST_TO_DEVICE = 10  # an automatic host cache is this many times the cache above it
FREE_MEMORY_SHARE = 0.5  # automatic sizes leave the rest for the next version, and for batches
FILTER_MEMORY_SHARE = 0.25  # of the free memory, for the filters of a remote store


@dataclass(frozen=True)
class Tiers:
    """A version's store, and what either device needs to build the caches in front of it."""

    store: BaseStore
    options: TableOptions
    policy: Policy
    saved: HotSet | None

    @property
    def cache_size(self) -> Size | None:
        return parse_size(self.options.cache, "cache")

    def automatic_on_gpu(self, free_bytes: int) -> Size:
        """Return this instance's share of its GPU's free memory."""
        return _share(free_bytes, self.options.instances_on_gpu or self.options.instances)

    def host_budget(self) -> Size:
        """Return the host memory that a host cache, or a GPU's pinned tables, may take."""
        given = parse_size(self.options.host_cache, "host_cache")
        if given is None:
            return _share(resources.memory_available(), self.options.instances)
        return given

    def host_source(self, above: Geometry) -> RowSource:
        """Return the tier that takes the misses of the cache `above`: a host cache or the store."""
        size = self.host_budget()
        if self.options.host_cache is None:
            if not self.store.slow:
                return self.store
            most = HOST_TO_DEVICE * above.bytes if above.bytes else size.bytes
            size = Size(bytes=min(size.bytes, most))
        if not size or not above.partial:
            return self.store
        geometry = choose_geometry(self.store.schema, size)
        return self.host_cache("host cache", self.store, geometry, Policy())

    def host_cache(
        self, name: str, source: RowSource, geometry: Geometry, policy: Policy
    ) -> HostCache:
        """Build a cache in host memory in front of `source`. `name` is what messages call it."""
        if geometry.bytes > (limit := resources.memory_limit()):
            raise InputError(
                f"the {name} needs {geometry.bytes:,} bytes, and this process may use {limit:,}"
            )
        log_geometry(name, geometry)
        return HostCache(self.store, source, geometry, policy, self.saved)


def open_store(folder: Path) -> LocalStore:
    """Open a version's local tables, to be read from the disk if they exceed memory."""
    store = LocalStore(folder)
    size = sum(map(whole_bytes, store.schema.tables))
    limit = resources.memory_limit()
    if size > limit:
        log.info("the tables (%s) exceed memory (%s): reading from disk", _mib(size), _mib(limit))
        store.expect_disk_reads()
    return store


def open_tiers(folder: Path, options: TableOptions) -> Tiers:
    """Open the store that the options name, choose the policy, and load any saved hot set."""
    store: BaseStore
    if options.store is None:
        store = open_store(folder)
    else:
        from embedding_backend.remote.store import RemoteStore

        spare = resources.memory_available() * FILTER_MEMORY_SHARE / options.instances
        store = RemoteStore(folder, parse_url(options.store), options.store_timeout_ms, int(spare))
    has_priorities = _has_priorities(store)
    policy = choose_policy(options.eviction, options.steps_per_epoch, has_priorities=has_priorities)
    saved = None if options.hot_set is None else load_hot_set(Path(options.hot_set), store)
    return Tiers(store, options, policy, saved)


def cpu_lookup(tiers: Tiers) -> CpuLookup:
    """Build the CPU's lookup, with whatever caches the options ask for.

    By default no cache stands in front of local tables, since the page cache does that job.
    """
    geometry = choose_geometry(tiers.store.schema, tiers.cache_size or Size())
    source = tiers.host_source(geometry)
    if tiers.cache_size:
        source = tiers.host_cache("cache", source, geometry, tiers.policy)
    return CpuLookup(source, len(tiers.store.schema.tables))


def log_geometry(name: str, geometry: Geometry) -> None:
    tables = geometry.schema.tables
    log.info(
        "%s: %s for %s of %s rows; %d of %d tables whole",
        name,
        _mib(geometry.bytes),
        f"{geometry.rows:,}",
        f"{sum(table.rows for table in tables):,}",
        len(geometry.whole),
        len(tables),
    )


def _share(free_bytes: int, instances: int) -> Size:
    return Size(bytes=int(free_bytes * FREE_MEMORY_SHARE / instances))


def _has_priorities(store: BaseStore) -> bool:
    """Say whether the model was converted with priorities. An empty table may lack them."""
    tables = store.schema.tables
    has = [store.has(number, PRIORITIES) for number in range(len(tables))]
    return any(has) and all(has[number] for number, table in enumerate(tables) if table.rows)


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
