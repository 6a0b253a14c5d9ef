"""The GPU's lookups and latency beside torch and the GPU's own limits, in one run."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from embedding_backend import open_tables
from embedding_backend.base.arrays import Int64s
from embedding_backend.cache.counters import HITS, MISSES
from embedding_backend.gpu.common import DISTINCT
from embedding_backend.gpu.lookup import GpuLookup
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Table
from embedding_backend.tables import Tables
from loadtests.bench.gpu_latency import HEADINGS, THREADS, latency
from loadtests.bench.rounds import interleave, print_markdown, rate, ratio
from loadtests.bench.workloads import MODELS
from loadtests.fixtures.models import write_tables
from loadtests.fixtures.traces import raw_ids, zipf_rows

TABLES, ROWS, WIDTH = 26, 400_000, 128
BATCH = 8192  # rows, so 212,992 ids
WARM_BATCHES, BATCHES, ROUNDS = 60, 8, 9
ROW_BYTES = 4 * WIDTH

_Start = Callable[[Tables, Int64s], Callable[[int], None]]  # where a batch's ids start


class GpuBenchmark:
    """The benchmark's tables, direct and hashed, and its Zipf batches.

    Every call gets a fresh batch, since a repeated one would flatter a cache.
    """

    def __init__(self, folder: Path) -> None:
        self.direct, self.hashed = (
            write_tables(
                folder / str(kind), [Table(f"t{n}", WIDTH, kind, ROWS) for n in range(TABLES)]
            )
            for kind in (False, True)
        )
        shape = (WARM_BATCHES + BATCHES * (ROUNDS + 1), BATCH, TABLES)
        batches = zipf_rows(np.random.default_rng(0), ROWS, shape)
        self.warm, self.batches = batches[:WARM_BATCHES], batches[WARM_BATCHES:]
        store = LocalStore(self.direct)
        rows = np.concatenate([table.rows.view(np.float32) for table in store.tables])
        self.joined = torch.from_numpy(rows)  # the peers' one table, on the host
        self.joined_ids = torch.from_numpy(self.batches + ROWS * np.arange(TABLES)).flatten(1)

    def opened(self, cache: str, *, hashed: bool = False, **options: object) -> Tables:
        """Open the tables on the GPU, warm their cache, and check one batch's vectors."""
        tables = open_tables(self.hashed if hashed else self.direct, "cuda", cache, **options)
        look_up = from_host(tables, raw_ids(self.warm) if hashed else self.warm)
        for batch in range(len(self.warm) if cache != "100%" else 1):
            look_up(batch)
        pooled = tables.pool(raw_ids(self.warm[0]) if hashed else self.warm[0])
        expected = self.joined.numpy()[self.warm[0] + ROWS * np.arange(TABLES)]
        np.testing.assert_array_equal(pooled, expected.reshape(BATCH, -1))
        return tables


def _gpu(tables: Tables) -> GpuLookup:
    """Return the GPU's own lookup, whose steps the benchmark times one by one."""
    return cast(GpuLookup, tables.lookup)


def from_host(tables: Tables, batches: Int64s) -> Callable[[int], None]:
    """Return a function that looks up a batch as a server does.

    The ids start on the host, the vectors stay on the device, and each batch is waited for.
    """

    def look_up(batch: int) -> None:
        with _gpu(tables).pooled(tables.layout.bags(batches[batch])):
            pass

    return look_up


def from_device(tables: Tables, batches: Int64s) -> Callable[[int], None]:
    """Return a function that runs the same kernels, upkeep included, on ids already uploaded.

    It does not wait between batches.
    """
    lookup, bags = _gpu(tables), tables.layout.bags(batches[0])
    requests = []
    with lookup.gpu.active():
        for ids in batches:
            lookup.upload(tables.layout.bags(ids))
            requests.append(lookup.workspace.request.clone())
            lookup.gpu.synchronize()

    def look_up(batch: int) -> None:
        with lookup.gpu.active():
            lookup.workspace.request.copy_(requests[batch])
            lookup.look_up(bags)
            lookup.upkeep(bags).run()

    return look_up


def bandwidth(target: Tensor, source: Tensor) -> float:
    """Measure how many bytes a second are copied from `source` to `target`."""
    copy = {"copy": lambda _: target.copy_(source, non_blocking=True)}
    return source.nbytes / float(np.median(interleave(copy, 4, 5, torch.cuda.synchronize)["copy"]))


def all_cached(benchmark: GpuBenchmark, copy_rate: float) -> Iterator[Sequence[object]]:
    """Yield the report's rows for tables that the GPU holds whole, beside `embedding_bag`."""
    table, ids = benchmark.joined.cuda(), benchmark.joined_ids.cuda()
    offsets = torch.arange(BATCH * TABLES, device="cuda")
    for hashed in (False, True):
        tables = benchmark.opened("100%", hashed=hashed)
        seconds = interleave(
            {
                "ours": from_device(
                    tables, raw_ids(benchmark.batches) if hashed else benchmark.batches
                ),
                "peer": lambda n: torch.nn.functional.embedding_bag(
                    ids[n], table, offsets, mode="sum"
                ),
            },
            BATCHES,
            ROUNDS,
            torch.cuda.synchronize,
        )
        share = BATCH * TABLES * ROW_BYTES / np.median(seconds["ours"]) / copy_rate
        yield (
            "hashed" if hashed else "direct",
            rate(BATCH * TABLES, seconds["ours"]),
            rate(BATCH * TABLES, seconds["peer"]),
            ratio(seconds["ours"], seconds["peer"]),
            f"{share:.0%}",
        )


def tenth_cached(benchmark: GpuBenchmark, bus_rate: float) -> Iterator[Sequence[object]]:
    """Yield the report's rows for a cache of 10%, beside a gather on the CPU and a copy."""
    pinned = torch.empty(BATCH * TABLES, WIDTH, pin_memory=True)
    target = torch.empty_like(pinned, device="cuda")

    cores = torch.get_num_threads()

    def gather_and_copy(threads: int, batch: int) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        torch.index_select(benchmark.joined, 0, benchmark.joined_ids[batch], out=pinned)
        target.copy_(pinned, non_blocking=True)
        torch.cuda.synchronize()

    peers = {"one core": partial(gather_and_copy, 1), "all cores": partial(gather_and_copy, cores)}
    large_pages = {"misses": "zero-copy", "large_pages": True}
    cases: list[tuple[str, dict[str, Any], bool, _Start]] = [
        ("zero-copy", {"misses": "zero-copy"}, False, from_device),
        ("zero-copy", {"misses": "zero-copy"}, False, from_host),
        ("zero-copy", {"misses": "zero-copy"}, True, from_host),
        ("large pages", large_pages, False, from_device),
        ("large pages", large_pages, True, from_host),
        ("large pages, device index", large_pages | {"device_index": True}, True, from_host),
        ("staged, 1 thread", {"misses": "staged"}, False, from_host),
        (f"staged, {THREADS} threads", {"misses": "staged", "threads": THREADS}, False, from_host),
    ]
    for label, options, hashed, start in cases:
        tables = benchmark.opened("10%", hashed=hashed, **options)
        assert (_gpu(tables).staged is None) == (options["misses"] == "zero-copy")
        batches = raw_ids(benchmark.batches) if hashed else benchmark.batches
        before = tables.lookup.counters().sum(axis=0)
        contenders: dict[str, Callable[[int], None]] = {"ours": start(tables, batches), **peers}
        seconds = interleave(contenders, BATCHES, ROUNDS, torch.cuda.synchronize)
        change = tables.lookup.counters().sum(axis=0) - before
        # What must cross the bus: each distinct missed row once, and the ids if they start there.
        least = int(_gpu(tables).workspace.header[DISTINCT.value]) * ROW_BYTES
        if start is from_host:
            least += batches[0].nbytes
        yield (
            label,
            "hashed" if hashed else "direct",
            "host" if start is from_host else "device",
            f"{change[HITS] / (change[HITS] + change[MISSES]):.1%}",
            rate(BATCH * TABLES, seconds["ours"]),
            ratio(seconds["ours"], seconds["one core"]),
            ratio(seconds["ours"], seconds["all cores"]),
            f"{least / bus_rate / np.median(seconds['ours']):.0%}",
        )


def main() -> None:
    started = time.monotonic()
    device = torch.empty(1 << 28, dtype=torch.uint8, device="cuda").random_()
    copy_rate = bandwidth(torch.empty_like(device), device)
    bus_rate = bandwidth(device, device.cpu().pin_memory())
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {torch.get_num_threads()} CPU "
        f"cores. Copies: {copy_rate / 1e9:,.0f} GB/s on the device, "
        f"{bus_rate / 1e9:.1f} GB/s from the host."
    )
    with tempfile.TemporaryDirectory() as folder:
        print("\nThe Kaggle-size DLRM, from host to host, beside torch with every row on the GPU.")
        print_markdown(HEADINGS, latency(MODELS["Kaggle"], Path(folder, "repository")))
        print(f"\n{TABLES} tables x {ROWS:,} x {WIDTH}, Zipf 1.05, {BATCH * TABLES:,} ids a call.")
        benchmark = GpuBenchmark(Path(folder))
        print_markdown(
            ("all rows cached", "ids/s", "embedding_bag", "ratio", "of the copy rate"),
            all_cached(benchmark, copy_rate),
        )
        print_markdown(
            (
                "10% cached",
                "ids",
                "ids start on",
                "hit rate",
                "ids/s",
                "vs gather + copy, 1 core",
                "vs the same, all cores",
                "of the bus's bound",
            ),
            tenth_cached(benchmark, bus_rate),
        )
    print(f"\nThe benchmark took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
