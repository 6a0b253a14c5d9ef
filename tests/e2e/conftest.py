from tests.serving.updates.conftest import model, pristine
from tests.support.s3 import bucket, s3_endpoint
from tests.support.valkey_fixtures import running_cluster, server

__all__ = ["bucket", "model", "pristine", "running_cluster", "s3_endpoint", "server"]
