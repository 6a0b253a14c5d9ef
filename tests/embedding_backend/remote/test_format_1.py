"""What was pushed in format version 1 must always be served, with the scores it gave then."""

import shutil

import numpy as np
import pytest

from embedding_backend.remote.client.keys import CATALOG, version_of
from embedding_backend.remote.layout import catalog
from serving import Engine
from tests.support.kept import KEPT
from tests.support.models import assert_same_bits
from tests.support.stores import PATIENT, connect, push, replica_of

pytestmark = pytest.mark.server


def load_the_kept_store(server):
    server.kill()
    shutil.copy(KEPT / "store.rdb", server.folder / "dump.rdb")
    server.start()


def test_a_record_is_written_as_the_kept_store_has_it(server):
    load_the_kept_store(server)
    cluster, version = connect(server.url), version_of(KEPT / "model/1")
    kept = server("HGET", CATALOG, version.id)
    assert b'"placement":{"buckets":[' in kept
    record = catalog.read_record(cluster, version)
    server("DEL", CATALOG)
    catalog.write_record(cluster, record)
    assert server("HGET", CATALOG, version.id) == kept


@pytest.mark.parametrize("options", [{"cache": "20%", "host_cache": 0}, {"host_cache": "100%"}])
def test_the_kept_store_is_served(server, tmp_path, options):
    load_the_kept_store(server)
    replica = replica_of(KEPT / "model/1", tmp_path)
    engine = Engine.load(replica, store=server.url, **PATIENT, **options)
    assert engine.tables.delta == 1
    with np.load(KEPT / "expected.npz") as kept:
        assert_same_bits(engine.tables.pool(kept["ids"], kept["lengths"]), kept["embeddings"])
        scores = engine.predict(kept["dense"], kept["ids"], kept["lengths"])
        np.testing.assert_allclose(scores, kept["scores"], atol=1e-5)
    assert push(KEPT / "model/1", server.url).written == 0
