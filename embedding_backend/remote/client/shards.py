"""Reading the reply to CLUSTER SHARDS, for a cluster that refuses CLUSTER SLOTS."""

from typing import Any


def as_slot_ranges(shards: list[Any], *, tls: bool) -> list[list[Any]]:
    """Return what CLUSTER SLOTS would: each range's first and last hash slot, and its nodes.

    A node is its host and port, and the primary comes first.
    """
    ranges = []
    for shard in map(_fields, shards):
        nodes = [_fields(node) for node in shard[b"nodes"]]
        # After a failover, the node that failed is still listed as a primary of its shard.
        nodes.sort(key=lambda node: (node[b"role"] != b"master", node[b"health"] != b"online"))
        holders = [(node[b"endpoint"], _port(node, tls)) for node in nodes]
        edges = shard[b"slots"]
        for first, last in zip(edges[::2], edges[1::2], strict=True):
            ranges.append([int(first), int(last), *holders])
    return ranges


def _fields(flat: list[Any]) -> dict[bytes, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _port(node: dict[bytes, Any], tls: bool) -> int:
    """Return a node's port. Behind a proxy that ends TLS, it knows only of its plain one."""
    plain, secure = node.get(b"port", 0), node.get(b"tls-port", 0)
    return int((secure or plain) if tls else (plain or secure))
