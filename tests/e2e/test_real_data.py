"""Real Criteo rows and real TorchRec checkpoints, from the command line to the server's replies."""

import numpy as np
import pytest

from serving.logs.criteo import read_log
from serving.quality import auc
from serving.training.checkpoint import load_checkpoint
from tests.support.checkpoints import ctrserve as in_process
from tests.support.plain import plain_infer
from tests.support.servers import ctrserve, serve

pytestmark = pytest.mark.server

TORCHREC = ("dlrm_criteo_onehot", "dlrm_multihot_shared", "dcn_onehot")
SHARED_SPEC = """
features = [
    { name = "user_id", table = "user" },
    { name = "item_id", table = "item" },
    { name = "click_history", table = "item" },
    { name = "tags", table = "tags", pooling = "mean" },
    { name = "country", table = "country" },
]
"""


@pytest.fixture(scope="module")
def work(reference_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    lines = (reference_data / "criteo/kaggle_labelled.tsv").read_text().splitlines(keepends=True)
    (folder / "held.tsv").write_text("".join(lines[4::5]))
    del lines[4::5]
    (folder / "train.tsv").write_text("".join(lines))
    (folder / "spec.toml").write_text(SHARED_SPEC)
    ctrserve("train", "train.tsv", "--out", "checkpoint", cwd=folder)
    ctrserve("convert", "checkpoint", "--out", "repo", "--name", "criteo", cwd=folder)
    for name in TORCHREC:
        source = reference_data / "checkpoints/torchrec" / name / "model.pt"
        flags = ["--from", "torchrec", *(["--spec", folder / "spec.toml"] * ("shared" in name))]
        in_process("convert", source, "--out", folder / "repo", "--name", name, *flags)
    return folder


@pytest.fixture(scope="module")
def server(work):
    with serve(work / "repo", "--cache", "10%") as running:
        yield running


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_held_out_criteo_rows_score_as_in_torch(work, server, protocol):
    log = read_log(work / "held.tsv")
    scores = plain_infer(server, protocol, "criteo", dense=log.dense, ids=log.ids).as_numpy("score")
    expected = load_checkpoint(work / "checkpoint").predict(log.dense, log.ids)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)
    assert auc(log.labels, scores[:, 0]) >= 0.73


def test_predict_writes_scores_in_the_logs_order(work, server):
    flags = ("--model", "criteo", "--url", server.http, "--out", "scores.csv")
    assert "Scored 4,906 rows" in ctrserve("predict", "held.tsv", *flags, cwd=work).stdout
    log, written = read_log(work / "held.tsv"), np.genfromtxt(work / "scores.csv", names=True)
    expected = load_checkpoint(work / "checkpoint").predict(log.dense, log.ids)
    np.testing.assert_allclose(written["score"], expected[:, 0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", TORCHREC)
def test_torchrec_checkpoints_give_torchrecs_outputs(reference_data, server, name):
    saved = np.load(reference_data / "checkpoints/torchrec" / name / "io.npz")
    rows = len(saved["dense"])
    bags = np.split(saved["ids"], saved["lengths"].cumsum()[:-1])  # feature by feature
    lengths = np.ascontiguousarray(saved["lengths"].reshape(-1, rows).T)
    ids = np.zeros((rows, lengths.sum(axis=1).max()), np.int64)
    for row in range(rows):
        ids[row, : lengths[row].sum()] = np.concatenate(bags[row::rows])
    reply = plain_infer(server, "grpc", name, dense=saved["dense"], ids=ids, lengths=lengths)
    expected = 1 / (1 + np.exp(-saved["logits"].astype(np.float64)))
    np.testing.assert_allclose(reply.as_numpy("score"), expected, rtol=0, atol=1e-5)
