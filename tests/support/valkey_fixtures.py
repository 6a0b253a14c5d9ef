"""Fixtures for real Valkey on loopback."""

import pytest

from tests.support import valkey

PASSWORD = "s3cret/p@ss word"


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    with valkey.cluster(tmp_path_factory.mktemp("cluster"), PASSWORD) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """Three primaries and their replicas: empty, and healthy whatever the last test did."""
    running_cluster.settle()
    for node in running_cluster.primaries:
        node("FLUSHALL")
    return running_cluster


@pytest.fixture
def server(tmp_path):
    with valkey.single(tmp_path / "valkey") as node:
        yield node
