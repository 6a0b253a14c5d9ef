from tests.support.valkey_fixtures import cluster, running_cluster, server

__all__ = ["cluster", "running_cluster", "server"]
