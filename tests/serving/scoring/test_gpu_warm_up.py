"""No request within the limit makes a GPU record a graph, or allocate for a larger batch."""

import contextlib

import numpy as np
import pytest
import torch

from serving.protocol.settings import MAX_ROWS
from serving.scoring.gpu_warm_up import warm_every_size
from tests.support.devices import ON_GPU, engine_on, replays_counted
from tests.support.dlrm import shared_call
from tests.support.gpu_compiler import noting_launches
from tests.support.sharing import SHARES, model, publish


@pytest.mark.parametrize("options", [{}, {"dense_executor": "compiled"}], ids=["ort", "compiled"])
def test_every_size_is_ready_after_a_load(tmp_path, monkeypatch, options):
    dlrm, rng = model("dot", *SHARES[0]), np.random.default_rng(0)
    folder = publish(dlrm, "dot", tmp_path)
    (dense, ids, _), (_, own_ids, _), shared = shared_call(dlrm, rng, 1)
    if not ON_GPU:  # The interpreter would take an hour over these rows, so no kernel is run.
        for check in ("compare_with", "compare_shared_with", "compare_shared_graph"):
            monkeypatch.setattr(f"serving.scoring.load_checks.LoadChecks.{check}", lambda *_: None)
    with contextlib.nullcontext() if ON_GPU else noting_launches(), replays_counted() as counts:
        engine = engine_on("gpu", folder, "5%", check_at_load=True, warm_rows=MAX_ROWS, **options)
        counts.clear()
        for rows in (1, 3, 19, 257, 300, 1170, 1171, 2049, 4096, 5000, 6145, MAX_ROWS):
            engine.predict(dense.repeat(rows, 0), ids.repeat(rows, 0))
            engine.predict(None, own_ids.repeat(rows, 0), **shared)
    assert counts.keys() == {"replays"}


def test_a_size_that_does_not_fit_is_passed_over_with_a_warning(caplog):
    sizes = []

    def run(rows):
        if len(rows) > 4:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        sizes.append(len(rows))

    warm_every_size(6, 3, run)
    assert sizes == [4, 3, 2, 1]
    assert "a batch of 6 rows does not fit" in caplog.text
