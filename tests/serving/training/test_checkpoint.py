"""Saving and loading the trainer's checkpoint."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose, assert_array_equal

from embedding_backend.base.errors import InputError
from serving.training.checkpoint import (
    Checkpoint,
    TrainedTable,
    is_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from serving.training.dlrm import DenseNet

DENSE = np.float32([[np.nan, 3], [-2, 0], [1, 1], [7, 2]])
IDS = np.int64([[0, 0], [-1, 5], [9, 9], [10, 0]])


@pytest.fixture
def checkpoint():
    torch.manual_seed(0)
    rows = np.float32([[1, 2], [3, 4], [5, 6]])
    full = TrainedTable("C1", np.int64([9, -1, 0]), rows, np.int64([2, 3, 4]))
    empty = TrainedTable("C2", np.int64([]), np.zeros((0, 2), np.float32), np.int64([]))
    net = DenseNet(2, 2, [4, 2], [1])
    net.state_dict()["bottom.1.bias"].fill_(1)  # keeps the dot products away from a dead ReLU
    return Checkpoint((full, empty), net)


@pytest.fixture
def path(checkpoint, tmp_path):
    save_checkpoint(checkpoint, tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


def test_predict_transforms_counts_and_reads_zeros_for_unknown_ids(checkpoint):
    dense = torch.tensor([[1.0, 4], [1, 1], [2, 2], [8, 3]]).log()
    embeddings = torch.tensor([[5.0, 6, 0, 0], [3, 4, 0, 0], [1, 2, 0, 0], [0, 0, 0, 0]])
    expected = checkpoint.net(dense, embeddings).sigmoid().detach().numpy()
    assert_allclose(checkpoint.predict(DENSE, IDS), expected, atol=1e-6)
    assert checkpoint.predict(DENSE[:0], IDS[:0]).shape == (0, 1)


def test_round_trip(checkpoint, path):
    assert list(path.parent.iterdir()) == [path]
    assert is_checkpoint(path)
    loaded = load_checkpoint(path)
    assert [(table.name, table.counts.tolist(), table.rows.shape) for table in loaded.tables] == [
        ("C1", [2, 3, 4], (3, 2)),
        ("C2", [], (0, 2)),
    ]
    assert_array_equal(loaded.predict(DENSE, IDS), checkpoint.predict(DENSE, IDS))


@pytest.mark.parametrize("kept", [200, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"model\.ckpt is a truncated or damaged"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (rb"format_version\": 1", rb"format_version\": 2", "has checkpoint format version 2"),
        (b"tables.C1.rows", b"tables.C1.ro_s", r"damaged.*tables\.C1\.rows"),
        (b'"shape":[3,2]', b'"shape":[2,3]', "damaged.*table C1"),
    ],
)
def test_a_changed_header_is_refused(path, old, new, message):
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=rf"model\.ckpt.*{message}"):
        load_checkpoint(path)


def test_foreign_files_are_refused(tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(2)}, tmp_path / "other.safetensors")
    torch.save({"weight": torch.ones(2)}, tmp_path / "other.pt")
    (tmp_path / "empty").touch()
    for path in [tmp_path, *tmp_path.iterdir()]:
        assert not is_checkpoint(path)
        with pytest.raises(InputError, match=f"{path.name} is not a checkpoint"):
            load_checkpoint(path)
