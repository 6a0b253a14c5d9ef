"""What was pushed in format version 1 must always be served, with the scores it gave then."""

import shutil

import numpy as np
import pytest

from serving import Engine
from tests.support.kept import KEPT
from tests.support.models import assert_same_bits
from tests.support.stores import PATIENT, push, replica_of

pytestmark = pytest.mark.server


@pytest.mark.parametrize("options", [{"cache": "20%", "host_cache": 0}, {"host_cache": "100%"}])
def test_the_kept_store_is_served(server, tmp_path, options):
    server.kill()
    shutil.copy(KEPT / "store.rdb", server.folder / "dump.rdb")
    server.start()
    replica = replica_of(KEPT / "model/1", tmp_path)
    engine = Engine.load(replica, store=server.url, **PATIENT, **options)
    assert engine.tables.delta == 1
    with np.load(KEPT / "expected.npz") as kept:
        assert_same_bits(engine.tables.pool(kept["ids"], kept["lengths"]), kept["embeddings"])
        scores = engine.predict(kept["dense"], kept["ids"], kept["lengths"])
        np.testing.assert_allclose(scores, kept["scores"], atol=1e-5)
    assert push(KEPT / "model/1", server.url).written == 0
