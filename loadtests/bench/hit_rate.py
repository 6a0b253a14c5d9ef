"""The real cache's hit rate, batch by batch, beside libcachesim's policies on the same traces."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import libcachesim
import numpy as np

from embedding_backend import Tables, open_tables
from embedding_backend.base.arrays import Int64s
from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk, seal, write_table
from loadtests.bench.rounds import print_markdown
from loadtests.fixtures import traces
from serving.logs.criteo import read_log

IDS, LOOKUPS, BATCH, SEED = 1_000_000, 3_000_000, 1000, 0
DRIFT_PERIOD, SCAN_RUN = 500_000, 100_000
PEERS = ("S3FIFO", "WTinyLFU", "LRU", "Belady")
OURS = ("adaptive", "lru", "lfu", "epoch-lfu")
# libcachesim's oracleGeneral format. `next` is when the id is next used, or -1.
_RECORD = np.dtype([("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])


@dataclass(frozen=True)
class NamedTrace:
    """A sequence of lookups to replay."""

    name: str
    lookups: Int64s
    id_count: int  # what a cache's capacity is a share of


def named_traces() -> Iterator[NamedTrace]:
    """Yield the synthetic traces, and Criteo's if the reference data is there."""
    rng = np.random.default_rng(SEED)
    ranks = traces.zipf_ranks(rng, IDS, LOOKUPS)
    yield NamedTrace("steady", ranks, IDS)
    yield NamedTrace("drift", traces.drift(ranks, IDS, DRIFT_PERIOD, rng), IDS)
    yield NamedTrace("scan", traces.scan(ranks, IDS, SCAN_RUN), IDS)
    if reference := os.environ.get("CTRSERVE_REFERENCE_DATA"):
        ids = read_log(Path(reference, "criteo/kaggle_labelled.tsv")).ids
        distinct, trace = np.unique((ids + (np.arange(26) << 32)).ravel(), return_inverse=True)
        yield NamedTrace("Criteo", trace[: len(trace) // (3 * BATCH) * (3 * BATCH)], len(distinct))


def one_table(folder: Path, rows: int, counts: Int64s | None = None) -> Path:
    """Write a version with one direct table, `t`, of width 1."""
    chunk = Chunk(np.zeros((rows, 1), np.float32), counts=counts)
    seal(folder, [write_table(folder, 0, Table("t", 1, False), [chunk])], [Feature("t", "t")], {})
    return folder


def cache_percentage(slots: int, rows: int) -> str:
    """Return the --cache percentage that gives exactly this many slots."""
    return f"{100 * (slots + 0.5) / rows:.12f}%"


def replay(tables: Tables, trace: Int64s) -> float:
    """Look up a trace batch by batch, and return its hit rate in percent."""
    before = tables.stats()["t"]["hits"]
    for batch in trace.reshape(-1, BATCH):
        tables.rows("t", batch)
    return 100 * (tables.stats()["t"]["hits"] - before) / len(trace)


def peer_hit_rates(trace: Int64s, slots: int, scratch: Path) -> Iterator[float]:
    """Yield the hit rate of each of `PEERS` in percent, after the first third of the trace."""
    records = np.zeros(len(trace), _RECORD)
    records["id"], records["size"], records["next"] = trace + 1, 1, -1
    order = np.argsort(trace, kind="stable")
    again = trace[order[1:]] == trace[order[:-1]]
    records["next"][order[:-1][again]] = order[1:][again] + 1
    paths = [scratch / "warming", scratch / "measured"]
    for path, part in zip(paths, np.split(records, [len(trace) // 3]), strict=True):
        part.tofile(path)
    kind = libcachesim.TraceType.ORACLE_GENERAL_TRACE
    for name in PEERS:
        cache = getattr(libcachesim, name)(cache_size=slots, hashpower=20)
        misses = [cache.process_trace(libcachesim.TraceReader(str(p), kind))[0] for p in paths]
        yield 100 * (1 - misses[1])


def policies(scratch: Path) -> Iterator[Sequence[object]]:
    """Yield a row of every policy's hit rate, for each trace and capacity."""
    for named in named_traces():
        trace = named.lookups
        rows = int(trace.max()) + 1
        folder = one_table(scratch / named.name, rows)
        for percent in (1, 10):
            slots = named.id_count * percent // 100
            rates = []
            for eviction in OURS:
                tables = open_tables(
                    folder,
                    cache=cache_percentage(slots, rows),
                    eviction=eviction,
                    steps_per_epoch=100,
                )
                replay(tables, trace[: len(trace) // 3])
                rates.append(replay(tables, trace[len(trace) // 3 :]))
                assert tables.stats()["t"]["cached_rows"] <= slots
            peers = list(peer_hit_rates(trace, slots, scratch))
            lead = f"{rates[0] - max(peers[:2]):+.2f}"
            adaptive, *our_others = (f"{rate:.1f}" for rate in rates)
            peer_cells = [f"{rate:.1f}" for rate in peers]
            yield named.name, f"{percent}%", adaptive, lead, *peer_cells, *our_others


def warm_starts(scratch: Path) -> Iterator[Sequence[object]]:
    """Yield a row for each capacity: the steady hit rate, and that after each kind of start."""
    rng = np.random.default_rng(SEED + 1)
    training, earlier, live = (traces.zipf_ranks(rng, IDS, LOOKUPS) for _ in range(3))
    plain = one_table(scratch / "plain", IDS)
    counted = one_table(scratch / "counted", IDS, np.bincount(training, minlength=IDS))
    for size in ("1%", "10%"):
        running = open_tables(plain, cache=size)
        replay(running, earlier)
        running.save_hot_set(scratch / "hot.npz")
        starts = (
            open_tables(plain, cache=size),
            open_tables(counted, cache=size),
            open_tables(plain, cache=size, hot_set=scratch / "hot.npz"),
        )
        rates = [replay(running, live), *(replay(start, live[: 100 * BATCH]) for start in starts)]
        yield size, *(f"{value:.1f}" for value in rates)


def main() -> None:
    print(f"Hit rates in %, after the first third of each trace; batches of {BATCH:,} ids.")
    with tempfile.TemporaryDirectory() as folder:
        headings = ("trace", "capacity", OURS[0], "lead", *PEERS, *(f"our {n}" for n in OURS[1:]))
        print_markdown(headings, policies(Path(folder)))
        print_markdown(
            ("capacity", "steady", "first 100 batches: cold", "from counts", "from a hot set"),
            warm_starts(Path(folder)),
        )


if __name__ == "__main__":
    main()
