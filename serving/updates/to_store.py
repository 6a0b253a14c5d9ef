"""Taking a delta that was published to a folder on to a store."""

from pathlib import Path

from embedding_backend.base.errors import StoreError
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import StoredVersion, version_of
from embedding_backend.remote.client.url import parse_url
from embedding_backend.remote.layout.catalog import complete_record, complete_versions
from embedding_backend.remote.layout.deltas import check_follows, push_deltas
from embedding_backend.store.manifest import read_manifest


class StorePublisher:
    """Sends a version's new deltas to a store.

    Make it before publishing. That checks the store, so what it would refuse is not published at
    all.
    """

    def __init__(self, url: str, version: Path) -> None:
        self.url = parse_url(url)
        self._cluster = Cluster(self.url)
        record = complete_record(self._cluster, version)
        check_follows(self._cluster, version, read_manifest(version).schema, behind=False)
        # Sending needs each primary, and the right to write. Removing an absent key tries both.
        slot_nodes = self._cluster.slot_nodes.tolist()
        for node in self._cluster.primaries:
            self._cluster.call("UNLINK", record.version.key_in(slot_nodes.index(node), "absent"))

    def send(self, version: Path, number: int) -> None:
        """Send delta `number`, with any earlier ones that the store lacks.

        `version` differs from the one that was checked if a compaction came in between.
        """
        try:
            complete_record(self._cluster, version)
            schema = read_manifest(version).schema
            push_deltas(self._cluster, version, schema, verify=False, published=number)
        except StoreError as error:
            raise StoreError(
                f"{error}. Delta {number} is in {version} but may not be in the store: do not "
                "repeat the update, but run `ctrserve push --quick`"
            ) from error

    def newer_version(self, version: Path) -> StoredVersion | None:
        """Return the model's newest version in the store, if its number is after this one's."""
        own = version_of(version)
        newest = max([own, *complete_versions(self._cluster, own.name)], key=lambda v: v.order)
        return None if newest is own else newest
