"""Fetches from a remote store beside valkey-py's, and lookups by hit rate beside local tables.

It pushes two versions of about 400 MB to the store in CTRSERVE_STORE, in turn, and drops them.
"""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from embedding_backend import Tables, open_tables
from embedding_backend.base.arrays import Floats, Int64s
from embedding_backend.cache.size import Size
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.resp import buckets_of
from embedding_backend.remote.client.url import STORE, parse_url
from embedding_backend.remote.layout import catalog, partitions
from embedding_backend.remote.push import push
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Table
from loadtests.bench.rounds import interleave, print_markdown, processor, rate, ratio
from loadtests.fixtures.models import write_tables
from loadtests.fixtures.traces import raw_ids, zipf_rows
from serving.tools.store_sizing import ExpectedTraffic, cluster_nodes, plan_version

ROWS, WIDTH = 1_000_000, 64
ROUNDS, IDS_A_ROUND = 15, 50_000
TINY_BUCKET_ROWS = 16  # hardly any two ids of a batch share a bucket, as with terabytes
BATCH_IDS, WARMING, MEASURED = 256 * 26, 600, 1000
HOST_CACHES = ("0", "1%", "10%", "30%", "100%")
PATIENCE_MS = 2000

Row = tuple[object, ...]


@contextlib.contextmanager
def pushed(folder: Path, cluster: Cluster) -> Iterator[catalog.Record]:
    store, nodes = LocalStore(folder), cluster_nodes(cluster, None)
    record = plan_version(store, nodes, ExpectedTraffic(None, 256, Size()), None)[0]
    try:
        memory, start = _total(cluster, "memory", "used_memory"), time.perf_counter()
        push(store, cluster, record)
        seconds = time.perf_counter() - start
        each = (_total(cluster, "memory", "used_memory") - memory) / ROWS
        print(
            f"{sum(record.placement.buckets):,} buckets: pushed and verified {ROWS / seconds:,.0f} "
            f"rows/s; {each:.0f} bytes a row, planned {record.bytes / ROWS:.0f}",
            file=sys.stderr,
        )
        yield record
    finally:
        catalog.drop(cluster, record.version)


def valkey_py(folder: Path, cluster: Cluster, record: catalog.Record) -> Callable[[Int64s], Floats]:
    """The same keys through valkey-py and libvalkey: a pipeline of HMGETs to every node at once."""
    placement, prefix = record.placement, record.placement.prefix(record.version)
    routes = partitions.routes(LocalStore(folder).schema, placement.buckets)
    keys = [placement.key(prefix, number) for number in range(len(placement.slots))]
    owners = cluster.owners[placement.slots].tolist()
    links = {node: cluster.connect(node) for node in cluster.primaries}

    def fetch(ids: Int64s) -> Floats:
        own = buckets_of(routes, np.zeros(len(ids), np.int32), ids)
        order = own.argsort()
        numbers, starts = (array.tolist() for array in np.unique(own[order], return_index=True))
        fields = ids[order].view("V8").tolist()
        commands: dict[int, list[tuple[bytes, ...]]] = {node: [] for node in links}
        for number, start, stop in zip(numbers, starts, [*starts[1:], len(ids)], strict=True):
            commands[owners[number]].append((b"HMGET", keys[number], *fields[start:stop]))
        for node, link in links.items():
            link.send_packed_command(link.pack_commands(commands[node]))
        data = b"".join([b"".join(links[owners[n]].read_response()) for n in numbers])
        rows = np.empty((len(ids), WIDTH), np.float32)
        rows[order] = np.frombuffer(data, np.float32).reshape(-1, WIDTH)
        return rows

    return fetch


def fetches(folder: Path, url: str, cluster: Cluster, record: catalog.Record, size: int) -> Row:
    """Distinct ids, drawn evenly, with no cache."""
    rng, count = np.random.default_rng(size), IDS_A_ROUND // size
    batches = [raw_ids(rng.choice(ROWS, size, False)) for _ in range((ROUNDS + 2) * count)]
    tables = open_tables(folder, store=url, host_cache=0, store_timeout_ms=PATIENCE_MS)
    peer, expected = valkey_py(folder, cluster, record), open_tables(folder).rows("t", batches[0])
    assert (
        tables.rows("t", batches[0]).tobytes() == peer(batches[0]).tobytes() == expected.tobytes()
    )
    seconds = interleave(
        # The peer takes them backwards, so that neither finds rows in the processor's cache.
        {"ours": lambda n: tables.rows("t", batches[n]), "peer": lambda n: peer(batches[-1 - n])},
        *(count, ROUNDS),
    )
    cpu = ("used_cpu_user", "used_cpu_sys")
    ours, theirs = time.process_time(), _total(cluster, "cpu", *cpu)
    for batch in batches:
        tables.rows("t", batch)
    ours, theirs = time.process_time() - ours, _total(cluster, "cpu", *cpu) - theirs
    return (
        *(f"{sum(record.placement.buckets):,}", f"{size:,}"),
        *(rate(size, seconds["ours"]), rate(size, seconds["peer"])),
        ratio(seconds["ours"], seconds["peer"]),
        *(f"{1e6 * spent / size / len(batches):.2f}" for spent in (ours, theirs)),
    )


def by_hit_rate(folder: Path, url: str) -> Iterator[Row]:
    """Every contender gets each batch in turn, and must return the local rows."""
    shape = (WARMING + MEASURED, BATCH_IDS)
    batches = raw_ids(zipf_rows(np.random.default_rng(0), ROWS, shape))
    contenders: dict[str, Tables] = {"local tables": open_tables(folder)}
    for size in HOST_CACHES:
        contenders[f"store, host cache {size}"] = open_tables(
            folder, store=url, host_cache=size, store_timeout_ms=PATIENCE_MS
        )
    seconds = {name: np.zeros(len(batches)) for name in contenders}
    before = {}
    for number, ids in enumerate(batches):
        results = set()
        for name, tables in contenders.items():
            if number == WARMING:
                traffic = tables.store.fetch_totals
                before[name] = (tables.stats()["t"]["hits"], traffic.rows if traffic else 0)
            start = time.perf_counter()
            rows = tables.rows("t", ids)
            seconds[name][number] = time.perf_counter() - start
            results.add(hash(rows.tobytes()))
        assert len(results) == 1
    for name, tables in contenders.items():
        own, traffic = seconds[name][WARMING:], tables.store.fetch_totals
        hits = (tables.stats()["t"]["hits"] - before[name][0]) / MEASURED / BATCH_IDS
        fetched = f"{(traffic.rows - before[name][1]) / MEASURED:,.0f}" if traffic else ""
        yield (
            *(name, f"{hits:.1%}" if traffic else "", fetched, rate(BATCH_IDS, own)),
            ratio(own, seconds["local tables"][WARMING:]),
            *(f"{1000 * np.percentile(own, p):.2f}" for p in (50, 99)),
        )


def _total(cluster: Cluster, section: str, *names: str) -> float:
    pages = [cluster.info(node, section) for node in cluster.primaries]
    return sum(float(page[name]) for page in pages for name in names)


def main() -> None:
    url = os.environ.get(STORE) or sys.exit(f"set {STORE}, or run `make bench-store`")
    cluster, fetched = Cluster(parse_url(url)), []
    print(f"{processor()}; {len(cluster.primaries)} primaries; rows of {4 * WIDTH} bytes")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_tables(
            Path(scratch, "ctrserve-benchmark/1"), [Table("t", WIDTH, True, ROWS)]
        )
        with pushed(folder, cluster) as record:
            fetched += [fetches(folder, url, cluster, record, n) for n in (10_000, 1000, 100)]
            lookups = list(by_hit_rate(folder, url))
        with (
            mock.patch.object(partitions, "BUCKET_ROWS", TINY_BUCKET_ROWS),
            pushed(folder, cluster) as record,
        ):
            fetched += [fetches(folder, url, cluster, record, n) for n in (10_000, 1000)]
    cpu = ("our CPU, µs a row", "the nodes' CPU, µs a row")
    print_markdown(("buckets", "rows a fetch", "rows/s", "valkey-py", "ratio", *cpu), fetched)
    timing = ("rows/s", "of local", "p50, ms", "p99, ms")
    print_markdown(("rows come from", "hit rate", "fetched a batch", *timing), lookups)


if __name__ == "__main__":
    main()
