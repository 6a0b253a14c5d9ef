"""Pushing from within a test, and a replica's view of a folder."""

import shutil

import numpy as np

from embedding_backend.cache.size import Size, parse_size
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import version_of
from embedding_backend.remote.client.url import parse_url
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.partitions import partition_routes, partitions_of
from embedding_backend.remote.push import push as push_version
from embedding_backend.store.reader import LocalStore
from serving.tools.store_sizing import ExpectedTraffic, cluster_nodes, plan_version

PATIENT = {"store_timeout_ms": 2000}  # where no fault is meant to happen, on a busy machine


def connect(url):
    return Cluster(parse_url(url))


def push(folder, url, replicate=None, **options):
    store, cluster = LocalStore(folder), connect(url)
    record = catalog.earlier_plan(cluster, version_of(folder))
    if record is None:
        nodes, traffic = cluster_nodes(cluster, None), ExpectedTraffic(None, 256, Size())
        record = plan_version(store, nodes, traffic, parse_size(replicate, "replicate"))[0]
    return push_version(store, cluster, record, **options)


def without_rows(source, target):
    """A copy of a repository or a version with neither rows nor deltas: they must be fetched."""
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("tables", "deltas"))


def replica_of(version, root):
    return without_rows(version, root / "replica" / version.parent.name / version.name)


def locate(folder, url, table, ids):
    """The key and the hash slot of each id's partition."""
    record = catalog.complete_record(connect(url), folder)
    placement, schema = record.placement, LocalStore(folder).schema
    tables = np.full(len(ids), table, np.int32)
    partitions = partitions_of(
        partition_routes(schema, placement.partition_counts), tables, np.ascontiguousarray(ids)
    )
    prefix = placement.prefix(record.version)
    return [placement.key(prefix, n) for n in partitions.tolist()], placement.hash_slots[partitions]


def held_by(node, folder, url, table, ids):
    """bool [n]: the ids whose rows that node has."""
    cluster = connect(url)
    ports = np.array([address.port for address in cluster.addresses])
    return ports[cluster.slot_nodes[locate(folder, url, table, ids)[1]]] == node.port
