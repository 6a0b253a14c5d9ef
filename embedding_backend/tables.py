"""A model version's tables, which turn ids into pooled vectors on the CPU or on a GPU."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.bags import Bags, Compute, FeatureLayout
from embedding_backend.base.arrays import Array, Floats, Int32s, Int64s
from embedding_backend.base.devices import choose_device
from embedding_backend.base.errors import InputError
from embedding_backend.base.inputs import as_ids
from embedding_backend.cache import counters
from embedding_backend.cache.warm import HotSet, save_hot_set
from embedding_backend.cpu.pool import pool
from embedding_backend.options import TableOptions
from embedding_backend.store.base import UNKNOWN, BaseStore, FetchTotals
from embedding_backend.store.delta_poller import DeltaPoller
from embedding_backend.store.losses import LostRows, tolerated
from embedding_backend.store.overlay import Overlay
from embedding_backend.store.sample import sample_overlay, sample_request
from embedding_backend.store.schema import Feature, Schema
from embedding_backend.tiers import cpu_lookup, open_tiers

if TYPE_CHECKING:
    from embedding_backend.gpu.device import Gpu
    from embedding_backend.gpu.packing import HostBatch
    from embedding_backend.gpu.pipeline import Pipeline

Output = TypeVar("Output")

_STATS = (counters.HITS, counters.MISSES, counters.UNKNOWNS, counters.CACHED_ROWS)


class Lookup(Protocol):
    """What a device provides to `Tables`, which makes one call at a time.

    In a dry run, no cache or counter changes.
    """

    cache_bytes: int

    @property
    def gpu(self) -> "Gpu | None":
        """The GPU that it runs on, or None for the CPU."""

    def pool(self, bags: Bags, *, dry_run: bool = False) -> Floats:
        """Return the pooled vectors on the host, as float32 [rows, width]."""

    def pool_many(self, batch: Sequence[Bags], *, dry_run: bool = False) -> list[Floats]:
        """Return the pooled vectors of each of `batch` on the host."""

    def feed(
        self, batch: Sequence[Bags], compute: Compute, *, dry_run: bool = False
    ) -> Callable[[], Floats]:
        """Pool each of `batch`, and give the vectors to `compute` where they lie.

        Returns a function that gives the result, and that may be called while the next batch is
        looked up. A device leaves to that function whatever does not need the lookup's own memory.
        """

    def counters(self) -> Int64s:
        """Return the running totals, as int64 [tables, counters.COUNT]."""

    def hot_set(self) -> HotSet | None:
        """Return the ids in the first tier's slots, if there is a cache."""

    def prepare_overlay(self, overlay: Overlay, lock: threading.Lock) -> Callable[[], None]:
        """Get an overlay ready while batches run under `lock`; call the result under it to swap."""


@dataclass(slots=True)
class BatchResult(Generic[Output]):
    """Everything that came of running one batch against the tables."""

    output: Output  # a row for each row of the batch
    delta: int  # the last live update that the batch saw
    lookup_seconds: float
    # A GPU runs behind the host, so there this includes the wait for the lookup.
    compute_seconds: float
    lost_ids: list[Int32s] | None = None  # as in `PooledBatch`


@dataclass(slots=True)
class PooledBatch:
    """The vectors of several `Bags`, which were looked up together."""

    vectors: list[Floats]
    delta: int  # the last live update that they saw
    lost_ids: list[Int32s] | None = None  # for each row of each; only if lost rows were defaulted


class Tables:
    """The open tables of one version. Threads may share them, and then take turns.

    `open_tables` makes them. `names`, `rows`, `pool`, `stats`, `save_hot_set`, `refresh`, `delta`
    and `delta_fault` are public; the rest serves the engine.
    """

    def __init__(self, store: BaseStore, lookup: Lookup, device: str) -> None:
        self.store, self.lookup, self.device = store, lookup, device
        self.schema, self.gpu, self.cache_bytes = store.schema, lookup.gpu, lookup.cache_bytes
        self.layout = FeatureLayout(self.schema)
        self._lock = threading.Lock()  # guards the lookup, and changes to the next three
        self.delta = 0  # the last live update applied
        self._overlay = Overlay(self.schema)
        self.defaulted = np.zeros(len(self.schema.tables), np.int64)  # occurrences, for each table
        self._single_table_layouts: dict[str, FeatureLayout] = {}
        self._poller, self._refreshing = DeltaPoller(store), threading.Lock()
        self.refresh()

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.schema.tables]

    @property
    def delta_fault(self) -> str | None:
        """Why the last `refresh` stopped short, if it did."""
        return self._poller.fault

    @property
    def overlay_bytes(self) -> int:
        """The memory that the applied deltas hold."""
        return self._overlay.bytes

    @property
    def fetch_totals(self) -> FetchTotals | None:
        """The running totals of the remote store, if there is one."""
        return self.store.fetch_totals

    def rows(self, table: str, ids: ArrayLike) -> Floats:
        """Look up ids [n] in one table, through the cache. Returns float32 [n, width]."""
        if table not in self._single_table_layouts:
            if table not in self.names:
                listing = self.schema.listing
                raise InputError(f"there is no table {table!r}; the tables are {listing}")
            schema = Schema(self.schema.tables, (Feature(table, table),))
            self._single_table_layouts[table] = FeatureLayout(schema)
        checked = as_ids(ids)
        if checked.ndim != 1:
            raise InputError(f"ids: expected shape [n], got {list(checked.shape)}")
        bags = self._single_table_layouts[table].bags(checked.reshape(-1, 1))
        with self._lock:
            return self.lookup.pool(bags)

    def pool(self, ids: ArrayLike, lengths: ArrayLike | None = None) -> Floats:
        """Pool ids [B, L], with optional bag sizes [B, F]. Returns float32 [B, sum of widths]."""
        bags = self.layout.bags(ids, lengths)
        with self._lock:
            return self.lookup.pool(bags)

    def run(
        self,
        batch: Sequence[Bags],
        compute: Compute | None = None,
        *,
        dry_run: bool = False,
        default_lost_rows: bool = False,
    ) -> BatchResult[Floats]:
        """Look up all of `batch` under one delta, and apply `compute` to the pooled vectors.

        Without `compute` the output is the vectors themselves. Only then, or on the CPU, do they
        come to the host; and only `compute` can take more than one `Bags`, the largest of which
        should come last. A dry run changes no cache and no counter.

        If a remote store cannot give some rows, this raises `LostRows`. With `default_lost_rows`,
        they read their tables' default vectors and are counted instead.
        """
        started, pooled = time.perf_counter(), 0.0

        def timed(vectors: Sequence[Any]) -> Floats:
            nonlocal pooled
            assert compute is not None
            pooled = time.perf_counter()
            return compute(vectors)

        consumer = None if compute is None else timed
        with self._lock:
            delta = self.delta
            if default_lost_rows:
                look_up = partial(self._look_up, batch, consumer, dry_run)
                finish, lost_ids = self._defaulting(look_up, batch, dry_run)
            else:
                finish, lost_ids = self._look_up(batch, consumer, dry_run), None
        output = finish()
        ended = time.perf_counter()
        pooled = pooled or ended
        return BatchResult(output, delta, pooled - started, ended - pooled, lost_ids)

    def pool_many(
        self, batch: Sequence[Bags], *, dry_run: bool = False, default_lost_rows: bool = False
    ) -> PooledBatch:
        """Look up all of `batch` under one delta, with the options of `run`."""
        with self._lock:
            if not default_lost_rows:
                return PooledBatch(self.lookup.pool_many(batch, dry_run=dry_run), self.delta)
            look_up = partial(self.lookup.pool_many, batch, dry_run=dry_run)
            vectors, lost_ids = self._defaulting(look_up, batch, dry_run)
            return PooledBatch(vectors, self.delta, lost_ids)

    def run_pipeline(
        self,
        pipeline: "Pipeline",
        batch: "HostBatch",
        *,
        dry_run: bool = False,
        default_lost_rows: bool = False,
    ) -> BatchResult[dict[str, Array]]:
        """Run a batch through a pipeline on these tables' lookup, with the options of `run`.

        Its lookup cannot be timed apart, so all its time counts as computing.
        """
        started, run = time.perf_counter(), partial(pipeline.run, batch, dry_run=dry_run)
        with self._lock:
            if default_lost_rows:
                outputs, lost_ids = self._defaulting(run, batch.bags.values(), dry_run)
            else:
                outputs, lost_ids = run(), None
            return BatchResult(outputs, self.delta, 0.0, time.perf_counter() - started, lost_ids)

    def reference(self, bags: Bags) -> Floats:
        """Compute the vectors that a lookup must give, on the CPU and past every cache."""
        overlay = self._overlay  # This keeps it alive, since the locations point into it.
        return pool(bags, overlay.locate(bags.tables, bags.ids, self.store.locate))

    def id_counts(self, bags: Bags) -> Int32s:
        """Count each bag's known and unknown ids, as [rows, F, 2], past every cache and counter.

        An id whose row is lost counts as known.
        """
        with self._lock, tolerated() as losses:
            unknown = self._overlay.locate(bags.tables, bags.ids, self.store.locate) == UNKNOWN
        for loss in losses:
            unknown &= ~loss.among(bags.tables, bags.ids)
        in_bag = np.diff(np.concatenate([[0], unknown.cumsum()])[bags.offsets])
        counts: Array = np.stack([np.diff(bags.offsets) - in_bag, in_bag], axis=1)
        return counts.astype(np.int32).reshape(bags.rows, len(bags.layout.names), 2)

    def sample_request(self, rows: int, seed: int, *, ragged: bool) -> tuple[Int64s, Int32s | None]:
        """Make up the `ids` and `lengths` of a request, mostly from ids that have rows."""
        return sample_request(self.store, rows, seed, ragged=ragged)

    def stats(self) -> dict[str, dict[str, int]]:
        """Return each table's `hits`, `misses` and `unknown` so far, and its `cached_rows` now."""
        values = self.counters().tolist()
        return {
            name: {counters.NAMES[column]: row[column] for column in _STATS}
            for name, row in zip(self.names, values, strict=True)
        }

    def counters(self) -> Int64s:
        """Return the lookup's counters, with each defaulted id as a miss and not as unknown."""
        with self._lock:
            totals = self.lookup.counters()
            totals[:, counters.UNKNOWNS] -= self.defaulted
            totals[:, counters.MISSES] += self.defaulted
        return totals

    def save_hot_set(self, path: str | os.PathLike[str]) -> None:
        """Write the cached ids, if there are any, for a later `open_tables(..., hot_set=path)`."""
        with self._lock:
            hot = self.lookup.hot_set()
        if hot is not None and len(hot.ids):
            save_hot_set(Path(path), self.store, hot)

    def refresh(self) -> int:
        """Apply the deltas published since the last call, while lookups go on. Returns `delta`.

        A damaged or missing delta is logged and named in `delta_fault`; the last good state stays.
        """
        with self._refreshing:
            self._poller.poll(self._apply)
            return self.delta

    def expect_deltas(self) -> None:
        """Load or compile now the CPU kernels that the first delta would wait for."""
        tables, ids = np.zeros(1, np.int32), np.zeros(1, np.int64)
        sample_overlay(self.schema, tables, ids).locate(tables, ids, self.store.locate)
        with self._refreshing:
            self._apply(self._overlay, self.delta)

    def _look_up(
        self, batch: Sequence[Bags], compute: Compute | None, dry_run: bool
    ) -> Callable[[], Floats]:
        if compute is not None:
            return self.lookup.feed(batch, compute, dry_run=dry_run)
        (bags,) = batch
        vectors = self.lookup.pool(bags, dry_run=dry_run)
        return lambda: vectors

    def _defaulting(
        self, look_up: Callable[[], Output], batch: Iterable[Bags], dry_run: bool
    ) -> tuple[Output, list[Int32s]]:
        """Call what looks up `batch`, with default vectors for lost rows. Also counts their ids."""
        with tolerated() as losses:
            result = look_up()
        return result, [self._count_lost(bags, losses, dry_run) for bags in batch]

    def _count_lost(self, bags: Bags, losses: Sequence[LostRows], dry_run: bool) -> Int32s:
        """Add the ids whose rows were lost to `defaulted`, and return how many each row has."""
        lost = np.zeros(len(bags.ids), bool)
        for loss in losses:
            lost |= loss.among(bags.tables, bags.ids)
        if not dry_run:
            self.defaulted += np.bincount(bags.tables[lost], minlength=len(self.defaulted))
        return bags.per_row(lost)

    def _apply(self, overlay: Overlay, delta: int) -> None:
        swap = self.lookup.prepare_overlay(overlay, self._lock)
        with self._lock:
            swap()
            self._overlay, self.delta = overlay, delta


def open_tables(
    folder: str | os.PathLike[str],
    device: str = "cpu",
    cache: str | int | None = None,
    **options: Any,
) -> Tables:
    """Open the tables in a version folder, REPO/NAME/<number>. `TableOptions` lists the options."""
    return open_with_options(Path(folder), device, TableOptions(cache, **options))


def open_with_options(folder: Path, device: str, options: TableOptions) -> Tables:
    """Open the tables in a version folder, with options that have been checked."""
    device = choose_device(device)
    tiers = open_tiers(folder, options)
    if device == "cpu":
        return Tables(tiers.store, cpu_lookup(tiers), device)

    from embedding_backend.gpu.device import Gpu  # Only now, since these import torch.
    from embedding_backend.gpu.setup import gpu_lookup

    return Tables(tiers.store, gpu_lookup(tiers, Gpu(device)), device)
