"""Comparing a compacted version with the store's deltas of the version that it replaces."""

from functools import partial
from pathlib import Path

from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import version_of
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.delta_log import DeltaLog
from embedding_backend.store.lineage import Lineage, ancestors
from embedding_backend.store.schema import Schema
from embedding_backend.store.updates import Update, held_updates, lacking, update_of


def dropped_updates(cluster: Cluster, folder: Path, schema: Schema) -> list[Update]:
    """Return the store's deltas that servers would lose by changing to the version in `folder`.

    They come from the newest of its ancestors that the store has, since servers have left the rest.
    """
    for lineage, source in ancestors(folder):
        if log := _find_log(cluster, version_of(folder).name, lineage, source):
            held = held_updates(folder, schema)
            # A delta cannot have been repeated in a version before its own.
            start = [update.manifest_sha256 for update in held].index(lineage.manifest_sha256)
            return lacking(_stored_updates(log, lineage), held[start:])
    return []


def _find_log(
    cluster: Cluster, name: str, lineage: Lineage, source: Path | None
) -> DeltaLog | None:
    """Return the log of the version that `lineage` names, whose folder is `source` or is gone."""
    if source is not None:
        log = DeltaLog(cluster, version_of(source))
        return log if cluster.call("EXISTS", log.commits) or log.last_number() else None
    # Its id in the store needs its manifest, but its first delta names the manifest's digest.
    for version in catalog.complete_versions(cluster, name):
        if version.number == str(lineage.version):
            log = DeltaLog(cluster, version)
            first = log.markers()[0].get(1)
            if first and first.summary.previous.hex() == lineage.manifest_sha256:
                return log
    return None


def _stored_updates(log: DeltaLog, lineage: Lineage) -> list[Update]:
    """List every delta that was committed to a log, with those that it is known to have lost."""
    last_number = log.last_number()
    markers, _ = log.markers()
    version, manifest = log.version.number, lineage.manifest_sha256
    updates = []
    for number in range(1, max([last_number, *markers]) + 1):
        if marker := markers.get(number):
            read = partial(log.blobs.get, marker.file, f"delta {number}")
            updates.append(update_of(version, manifest, marker.summary, read))
        else:
            updates.append(Update(version, manifest, number))
    return updates
