"""A model folder of format version 1 must always load, and give the scores it gave then."""

from pathlib import Path

import numpy as np
import pytest

from embedding_backend.store.manifest import check_files
from serving import Engine
from serving.updates.status import check_deltas
from tests.support.models import assert_same_bits

KEPT = Path(__file__).parents[2] / "data/format-1"


@pytest.mark.parametrize("options", [{}, {"cache": "20%", "eviction": "custom"}])
def test_the_kept_folder_loads_and_scores(options):
    check_files(KEPT / "model/1")
    engine = Engine.load(KEPT / "model", **options)
    assert engine.tables.delta == check_deltas(KEPT / "model/1") == 1
    with np.load(KEPT / "expected.npz") as kept:
        assert_same_bits(engine.tables.pool(kept["ids"], kept["lengths"]), kept["embeddings"])
        scores = engine.predict(kept["dense"], kept["ids"], kept["lengths"])
        np.testing.assert_allclose(scores, kept["scores"], atol=1e-5)
