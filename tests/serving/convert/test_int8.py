"""The int8 dense part: close to fp32, and blind to the rest of a batch."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from embedding_backend import DeviceError, InputError
from embedding_backend.store.manifest import check_files
from embedding_backend.store.schema import Feature
from serving import Engine
from serving.convert.pipeline import convert, read_source
from serving.convert.spec import Spec
from serving.logs.criteo import read_log
from serving.logs.layout import ID_COLUMNS
from serving.quality import auc
from serving.training.checkpoint import save_checkpoint
from serving.training.synthetic import write_synthetic_log
from serving.training.trainer import train
from tests.support.devices import engine_on


def trained(folder, lines):
    (folder / "held.tsv").write_text("".join(lines[4::5]))
    (folder / "train.tsv").write_text("".join(x for n, x in enumerate(lines) if n % 5 != 4))
    save_checkpoint(train(read_log(folder / "train.tsv")).checkpoint, folder / "checkpoint")
    return folder


def published(folder, spec=None, calibration="train.tsv"):
    source, log = read_source(folder / "checkpoint"), calibration and folder / calibration
    return convert(source, spec or Spec(), folder / "repo", "shared" if spec else "m", None, log)


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    write_synthetic_log(folder / "log.tsv", 5000, seed=0)
    return trained(folder, (folder / "log.tsv").read_text().splitlines(keepends=True))


def test_scores_are_close_and_do_not_depend_on_the_batch(synthetic):
    converted, log = published(synthetic), read_log(synthetic / "held.tsv")
    engine = Engine.load(converted.folder)
    scores = engine.predict(log.dense, log.ids)
    exact = Engine.load(published(synthetic, calibration=None).folder).predict(log.dense, log.ids)
    assert 0 < np.abs(scores - exact).mean() < 0.005
    assert converted.quantised.mean_change == pytest.approx(np.abs(scores - exact).mean(), rel=0.3)
    alone = [engine.predict(part.dense, part.ids) for part in log.batches(1)]
    np.testing.assert_allclose(np.concatenate(alone), scores, rtol=0, atol=2e-7)
    kinds = {node.op_type for node in onnx.load(converted.folder / "dense.onnx").graph.node}
    assert "QGemm" in kinds
    assert "DynamicQuantizeLinear" not in kinds
    assert check_files(converted.folder) > 0
    with pytest.raises(DeviceError, match="runs only on a CPU"):
        engine_on("gpu", converted.folder, dense_executor="compiled")


def test_a_shared_call_gets_the_same_int8_scores(synthetic):
    features = tuple(Feature(name, name) for name in ID_COLUMNS)
    spec = replace(Spec(features=features), shared_features=ID_COLUMNS[:13], shared_dense=True)
    engine, log = Engine.load(published(synthetic, spec).folder), read_log(synthetic / "held.tsv")
    log.dense[:], log.ids[:, :13] = log.dense[0], log.ids[0, :13]
    shared = {"shared_dense": log.dense[0], "shared_ids": log.ids[0, :13]}
    scores = engine.predict(None, log.ids[:, 13:], **shared)
    np.testing.assert_allclose(scores, engine.predict(log.dense, log.ids), rtol=0, atol=2e-7)


def test_too_few_calibration_rows_publish_nothing(synthetic):
    lines = (synthetic / "held.tsv").read_text().splitlines(keepends=True)
    (synthetic / "few.tsv").write_text("".join(lines[:20]))
    before = sorted(synthetic.rglob("*"))
    with pytest.raises(InputError, match="--calibrate has 20 rows"):
        published(synthetic, calibration="few.tsv")
    assert sorted(synthetic.rglob("*")) == before


def test_auc_on_real_rows_stays_within_a_thousandth(reference_data, tmp_path):
    lines = (reference_data / "criteo/kaggle_labelled.tsv").read_text().splitlines(keepends=True)
    log = read_log(trained(tmp_path, lines) / "held.tsv")
    engines = (Engine.load(published(tmp_path, calibration=c).folder) for c in (None, "train.tsv"))
    exact, int8 = (auc(log.labels, e.predict(log.dense, log.ids)[:, 0]) for e in engines)
    assert int8 == pytest.approx(exact, abs=0.001)
