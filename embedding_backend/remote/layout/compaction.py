"""Comparing a compacted version with the store's deltas of the versions that it replaces."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from embedding_backend.base.errors import FormatError
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import StoredVersion, version_of
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.delta_log import DeltaLog
from embedding_backend.store.lineage import Lineage, ancestors
from embedding_backend.store.schema import Schema
from embedding_backend.store.updates import Update, held_updates, lacking, own_updates, update_of


def dropped_updates(cluster: Cluster, folder: Path, schema: Schema) -> list[Update]:
    """Return the store's deltas that servers would lose by changing to the version in `folder`.

    They come from the newest of its ancestors that the store has, since servers have left the rest,
    and from the versions that another copy of the model has put in between.
    """
    own = version_of(folder)
    if not (sources := list(ancestors(folder))):
        return []
    complete = catalog.complete_versions(cluster, own.name)
    histories = []
    for lineage, source in sources:
        if log := _find_log(cluster, complete, lineage, source):
            at_hand = {} if source is None else _readable_updates(source, schema)
            name = str(lineage.version)
            histories.append(list(_stored_updates(log, name, lineage.manifest_sha256, at_hand)))
            break
    oldest = replace(own, number=str(lineage.version))
    for other in complete:
        if oldest.order < other.order <= own.order and other != own:
            log = DeltaLog(cluster, other)
            name = f"{other.number} (id {other.id})"
            histories.append(list(_stored_updates(log, name, _manifest_of(log), {})))
    held = held_updates(folder, schema)
    # A delta cannot have been repeated in a version before its own.
    start = [update.manifest_sha256 for update in held].index(lineage.manifest_sha256)
    return [update for history in histories for update in lacking(history, held[start:])]


def _find_log(
    cluster: Cluster, complete: list[StoredVersion], lineage: Lineage, source: Path | None
) -> DeltaLog | None:
    """Return the log of the version that `lineage` names, if servers can have had that version.

    Its folder is `source`, or is gone.
    """
    if source is not None:
        log = DeltaLog(cluster, version_of(source))
        if record := catalog.read_record(cluster, log.version):
            return log if record.complete else None
        return log if cluster.call("EXISTS", log.commits) or log.last_number() else None
    # Its id in the store needs its manifest, but its first delta names the manifest's digest.
    logs = (DeltaLog(cluster, v) for v in complete if v.number == str(lineage.version))
    return next((log for log in logs if _manifest_of(log) == lineage.manifest_sha256), None)


def _manifest_of(log: DeltaLog) -> str:
    """Return the manifest's digest as a log's first delta names it, or "" if there is none."""
    first = log.markers()[0].get(1)
    return first.summary.previous.hex() if first else ""


def _readable_updates(version: Path, schema: Schema) -> dict[int, Update]:
    """Return a folder's deltas by number, up to the first that is damaged."""
    found = {}
    with contextlib.suppress(FormatError):
        for update in own_updates(version, schema):
            found[update.number] = update
    return found


def _stored_updates(
    log: DeltaLog, name: str, manifest_sha256: str, at_hand: dict[int, Update]
) -> Iterator[Update]:
    """Yield every delta that was committed to a log, with those that it is known to have lost.

    One that is `at_hand` in a folder is read from there, since the store may have lost its bytes.
    """
    last_number = log.last_number()
    markers, _ = log.markers()
    for number in range(1, max([last_number, *markers]) + 1):
        marker, local = markers.get(number), at_hand.get(number)
        if marker is None:
            yield local or Update(name, manifest_sha256, number)
        elif local and local.checksum == marker.summary.mark.checksum.hex():
            yield local
        else:
            read = partial(log.blobs.get, marker.file, f"delta {number}")
            yield update_of(name, manifest_sha256, marker.summary, read)
