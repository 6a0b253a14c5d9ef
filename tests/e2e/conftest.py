from tests.serving.updates.conftest import model, pristine
from tests.support.valkey_fixtures import running_cluster, server

__all__ = ["model", "pristine", "running_cluster", "server"]
