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
from embedding_backend.remote.client.url import STORE, parse_url
from embedding_backend.remote.layout import catalog, partitions
from embedding_backend.remote.layout.partitions import partitions_of
from embedding_backend.remote.push import push
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Table
from loadtests.bench.rounds import interleave, print_markdown, processor, rate, ratio
from loadtests.fixtures.models import write_tables
from loadtests.fixtures.traces import raw_ids, zipf_rows
from serving.tools.store_sizing import ExpectedTraffic, cluster_nodes, plan_version

ROWS, WIDTH = 1_000_000, 64
ROUNDS, IDS_A_ROUND = 15, 50_000
TINY_PARTITION_ROWS = 16  # hardly any two ids of a batch share a partition, as with terabytes
BATCH_IDS, WARMING, MEASURED = 256 * 26, 600, 1000
HOST_CACHES = ("0", "1%", "10%", "30%", "100%")
PATIENCE_MS = 2000

Row = tuple[object, ...]


@contextlib.contextmanager
def pushed(folder: Path, cluster: Cluster) -> Iterator[catalog.Record]:
    """Push a version for the length of the block, and print the push's rate and memory."""
    store, nodes = LocalStore(folder), cluster_nodes(cluster, None)
    record = plan_version(store, nodes, ExpectedTraffic(None, 256, Size()), None)[0]
    try:
        memory, start = _total(cluster, "memory", "used_memory"), time.perf_counter()
        push(store, cluster, record)
        seconds = time.perf_counter() - start
        each = (_total(cluster, "memory", "used_memory") - memory) / ROWS
        print(
            f"{sum(record.placement.partition_counts):,} partitions: pushed and verified "
            f"{ROWS / seconds:,.0f} rows/s; {each:.0f} bytes a row, "
            f"planned {record.bytes / ROWS:.0f}",
            file=sys.stderr,
        )
        yield record
    finally:
        catalog.drop(cluster, record.version)


def valkey_py(folder: Path, cluster: Cluster, record: catalog.Record) -> Callable[[Int64s], Floats]:
    """Return the peer: a function that fetches rows through valkey-py and libvalkey.

    It reads the same keys, with a pipeline of HMGETs to every node at once.
    """
    placement, prefix = record.placement, record.placement.prefix(record.version)
    routes = partitions.partition_routes(LocalStore(folder).schema, placement.partition_counts)
    keys = [placement.key(prefix, number) for number in range(len(placement.hash_slots))]
    node_of_partition = cluster.slot_nodes[placement.hash_slots].tolist()
    connections = {node: cluster.connect(node) for node in cluster.primaries}

    def fetch(ids: Int64s) -> Floats:
        partition_of_id = partitions_of(routes, np.zeros(len(ids), np.int32), ids)
        order = partition_of_id.argsort()
        runs = np.unique(partition_of_id[order], return_index=True)
        numbers, starts = runs[0].tolist(), runs[1].tolist()
        fields = ids[order].view("V8").tolist()
        commands: dict[int, list[tuple[bytes, ...]]] = {node: [] for node in connections}
        for number, start, stop in zip(numbers, starts, [*starts[1:], len(ids)], strict=True):
            commands[node_of_partition[number]].append(
                (b"HMGET", keys[number], *fields[start:stop])
            )
        for node, connection in connections.items():
            connection.send_packed_command(connection.pack_commands(commands[node]))
        data = b"".join(
            [b"".join(connections[node_of_partition[n]].read_response()) for n in numbers]
        )
        rows = np.empty((len(ids), WIDTH), np.float32)
        rows[order] = np.frombuffer(data, np.float32).reshape(-1, WIDTH)
        return rows

    return fetch


def fetches(folder: Path, url: str, cluster: Cluster, record: catalog.Record, size: int) -> Row:
    """Time fetches of `size` distinct ids, drawn evenly and with no cache, beside the peer's."""
    rng = np.random.default_rng(size)
    count = IDS_A_ROUND // size
    batches = [raw_ids(rng.choice(ROWS, size, False)) for _ in range((ROUNDS + 2) * count)]
    tables = open_tables(folder, store=url, host_cache=0, store_timeout_ms=PATIENCE_MS)
    peer = valkey_py(folder, cluster, record)
    expected = open_tables(folder).rows("t", batches[0])
    assert (
        tables.rows("t", batches[0]).tobytes() == peer(batches[0]).tobytes() == expected.tobytes()
    )
    seconds = interleave(
        # The peer takes them backwards, so that neither finds rows in the processor's cache.
        {"ours": lambda n: tables.rows("t", batches[n]), "peer": lambda n: peer(batches[-1 - n])},
        count,
        ROUNDS,
    )
    cpu = ("used_cpu_user", "used_cpu_sys")
    ours, theirs = time.process_time(), _total(cluster, "cpu", *cpu)
    for batch in batches:
        tables.rows("t", batch)
    ours, theirs = time.process_time() - ours, _total(cluster, "cpu", *cpu) - theirs
    return (
        f"{sum(record.placement.partition_counts):,}",
        f"{size:,}",
        rate(size, seconds["ours"]),
        rate(size, seconds["peer"]),
        ratio(seconds["ours"], seconds["peer"]),
        f"{1e6 * ours / size / len(batches):.2f}",
        f"{1e6 * theirs / size / len(batches):.2f}",
    )


def by_hit_rate(folder: Path, url: str) -> Iterator[Row]:
    """Time Zipf lookups through each size of host cache, beside local tables.

    Every contender gets each batch in turn, and must return the local rows.
    """
    shape = (WARMING + MEASURED, BATCH_IDS)
    batches = raw_ids(zipf_rows(np.random.default_rng(0), ROWS, shape))
    contenders: dict[str, Tables] = {"local tables": open_tables(folder)}
    for size in HOST_CACHES:
        contenders[f"store, host cache {size}"] = open_tables(
            folder, store=url, host_cache=size, store_timeout_ms=PATIENCE_MS
        )
    seconds = {name: np.zeros(len(batches)) for name in contenders}
    hits_before, fetched_before = {}, {}
    for number, ids in enumerate(batches):
        results = set()
        for name, tables in contenders.items():
            if number == WARMING:
                traffic = tables.store.fetch_totals
                hits_before[name] = tables.stats()["t"]["hits"]
                fetched_before[name] = traffic.rows if traffic else 0
            start = time.perf_counter()
            rows = tables.rows("t", ids)
            seconds[name][number] = time.perf_counter() - start
            results.add(hash(rows.tobytes()))
        assert len(results) == 1
    for name, tables in contenders.items():
        measured = seconds[name][WARMING:]
        traffic = tables.store.fetch_totals
        hits = (tables.stats()["t"]["hits"] - hits_before[name]) / MEASURED / BATCH_IDS
        fetched = f"{(traffic.rows - fetched_before[name]) / MEASURED:,.0f}" if traffic else ""
        yield (
            name,
            f"{hits:.1%}" if traffic else "",
            fetched,
            rate(BATCH_IDS, measured),
            ratio(measured, seconds["local tables"][WARMING:]),
            f"{1000 * np.percentile(measured, 50):.2f}",
            f"{1000 * np.percentile(measured, 99):.2f}",
        )


def _total(cluster: Cluster, section: str, *names: str) -> float:
    """Add up some figures of an INFO section over all primaries."""
    pages = [cluster.info(node, section) for node in cluster.primaries]
    return sum(float(page[name]) for page in pages for name in names)


def main() -> None:
    url = os.environ.get(STORE) or sys.exit(f"set {STORE}, or run `make bench-store`")
    cluster = Cluster(parse_url(url))
    fetched = []
    print(f"{processor()}; {len(cluster.primaries)} primaries; rows of {4 * WIDTH} bytes")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_tables(
            Path(scratch, "ctrserve-benchmark/1"), [Table("t", WIDTH, True, ROWS)]
        )
        with pushed(folder, cluster) as record:
            fetched += [fetches(folder, url, cluster, record, n) for n in (10_000, 1000, 100)]
            lookups = list(by_hit_rate(folder, url))
        with (
            mock.patch.object(partitions, "PARTITION_ROWS", TINY_PARTITION_ROWS),
            pushed(folder, cluster) as record,
        ):
            fetched += [fetches(folder, url, cluster, record, n) for n in (10_000, 1000)]
    cpu = ("our CPU, µs a row", "the nodes' CPU, µs a row")
    print_markdown(("partitions", "rows a fetch", "rows/s", "valkey-py", "ratio", *cpu), fetched)
    timing = ("rows/s", "of local", "p50, ms", "p99, ms")
    print_markdown(("rows come from", "hit rate", "fetched a batch", *timing), lookups)


if __name__ == "__main__":
    main()
