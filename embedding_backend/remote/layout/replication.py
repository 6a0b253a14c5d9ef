"""Waiting for replicas, since a failover loses whatever they have not been sent."""

import logging
from functools import cache

from embedding_backend.remote.client.cluster import Cluster, Refusal
from embedding_backend.remote.client.keys import StoredVersion

log = logging.getLogger(__name__)

WAIT_MS = 5000


def wait_for_replicas(cluster: Cluster, version: StoredVersion) -> bool:
    """Wait until the connected replicas have all that was written.

    Returns False, with a warning, if one does not catch up in time, or if a node will not tell.
    """
    slot_nodes = cluster.slot_nodes.tolist()
    in_step = True
    for node in cluster.primaries:
        caught_up = _catch_up(cluster, node, version.key_in(slot_nodes.index(node), "written"))
        if caught_up is None:
            cause = "it does not say what its replicas have; after a failover, run `ctrserve push`"
            _warn_once(cluster.describe(cause))
        elif not caught_up:
            cause = "a replica is behind; if it takes over now, run `ctrserve push` again"
            log.warning("warning: %s", cluster.describe(cause, node))
        in_step = in_step and bool(caught_up)
    return in_step


def _catch_up(cluster: Cluster, node: int, scratch_key: bytes) -> bool | None:
    """Say whether a primary's replicas catch up in time, or None if it will not tell."""
    connected = cluster.info(node, "replication").get("connected_slaves")
    if connected is None:
        return None
    if not (replicas := int(connected)):
        return True
    # WAIT covers what came before this connection's last write, so there must be one.
    cluster.call("SET", scratch_key, "", "PX", WAIT_MS)
    try:
        return bool(cluster.ask(node, ("WAIT", replicas, WAIT_MS))[0] >= replicas)
    except Refusal:
        return None


@cache
def _warn_once(message: str) -> None:
    log.warning("warning: %s", message)
