"""Asking the store whether a version can be served from it."""

from pathlib import Path

from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.url import parse_url
from embedding_backend.remote.layout.catalog import complete_record

_SECONDS = 2  # for one command


class StoreCheck:
    """The supervisor's client of the store. It connects when it is first used."""

    def __init__(self, url: str) -> None:
        self.url = parse_url(url)
        self._cluster: Cluster | None = None

    def check(self, version: Path) -> None:
        """Raise a StoreError unless the store answers and has a complete push of the version."""
        self._cluster = self._cluster or Cluster(self.url, _SECONDS)
        complete_record(self._cluster, version)
