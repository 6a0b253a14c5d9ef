"""Waiting for replicas, since a failover loses whatever they have not been sent."""

import logging

from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import StoredVersion

log = logging.getLogger(__name__)

WAIT_MS = 5000


def wait_for_replicas(cluster: Cluster, version: StoredVersion) -> bool:
    """Wait until the connected replicas have all that was written.

    Returns False, with a warning, if one does not catch up in time.
    """
    slot_nodes = cluster.slot_nodes.tolist()
    in_step = True
    for node in cluster.primaries:
        replicas = int(cluster.info(node, "replication").get("connected_slaves", 0))
        if not replicas:
            continue
        # WAIT covers what came before this connection's last write, so there must be one.
        cluster.call("SET", version.key_in(slot_nodes.index(node), "written"), "", "PX", WAIT_MS)
        if cluster.ask(node, ("WAIT", replicas, WAIT_MS))[0] < replicas:
            cause = "a replica is behind; if it takes over now, run `ctrserve push` again"
            log.warning("warning: %s", cluster.describe(cause, node))
            in_step = False
    return in_step
