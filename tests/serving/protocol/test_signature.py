"""A signature survives Triton's config, and describes the config that the last format had."""

import itertools

import numpy as np
import pytest

from embedding_backend.store.manifest import read_manifest
from serving.protocol import packed
from serving.repository.config import config_signature, model_config
from serving.repository.layout import model_info, version_signature
from tests.support.kept import KEPT


@pytest.mark.parametrize(
    ("dense", "shared_features", "shared_dense"),
    [(0, 0, False), (0, 2, False), *itertools.product([3], [0, 2], [False, True])],
)
def test_a_signature_comes_back_from_its_config(dense, shared_features, shared_dense):
    signature = packed.packed_signature(
        dense_features=dense,
        features=5,
        shared_features=shared_features,
        shared_dense=shared_dense,
        output=packed.SCORE,
        output_width=1,
    )
    read = config_signature(model_config(signature))
    assert read == signature
    assert (packed.dense_features(read), packed.feature_count(read)) == (dense, 5)
    assert set(read.required_inputs) <= packed.example_row(read).keys() <= read.inputs.keys()


def test_a_stored_manifest_gives_the_signature_in_its_stored_config():
    folder = KEPT / "model/1"
    manifest = read_manifest(folder)
    stored = config_signature((KEPT / "model/config.pbtxt").read_text())
    assert version_signature(model_info(folder, manifest), manifest.schema) == stored


@pytest.mark.parametrize("count", [1, 6, 7])
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_padding_a_shared_input_can_be_undone(count, rows):
    values = np.arange(1, count + 1)
    padded = packed.padded_to_rows(values, rows)
    assert len(padded) == rows
    np.testing.assert_array_equal(packed.without_padding("x", padded, count), values)
