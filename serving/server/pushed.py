"""Asking the store whether a version can be served from it."""

from pathlib import Path

from embedding_backend.store.remote.catalog import complete_record
from embedding_backend.store.remote.cluster import Cluster
from embedding_backend.store.remote.url import parse_url

_SECONDS = 2  # for one command


class Pushed:
    def __init__(self, url: str) -> None:
        self.url = parse_url(url)
        self._cluster: Cluster | None = None

    def check(self, version: Path) -> None:
        """Raises StoreError, unless the version is there whole."""
        self._cluster = self._cluster or Cluster(self.url, _SECONDS)
        complete_record(self._cluster, version)
