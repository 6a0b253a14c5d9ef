"""Checkpoints of facebookresearch/dlrm."""

import argparse

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from embedding_backend.base.errors import InputError
from serving import Engine
from tests.support.states import SIZES, facebook_scores, facebook_state, request, saved


def assert_scores(repo, state, interaction, scales=None):
    dense, ids, pooled = request(state, lambda number, _: f"emb_l.{number}.weight")
    if scales:
        pooled = [rows * scales[n].numpy()[ids[:, n], None] for n, rows in enumerate(pooled)]
    expected = facebook_scores(state, dense, pooled, interaction)
    assert_allclose(Engine.load(repo / "m").predict(dense, ids), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("interaction", "inputs"), [("dot", 10), ("dot_itself", 14), ("cat", 16)])
def test_each_interaction_is_told_from_the_shapes(tmp_path, repo, run, interaction, inputs):
    state = facebook_state(inputs)
    metrics = {"train_loss": np.array(0.5), "test_acc": np.float64(0.7)}
    run(saved(tmp_path, {"state_dict": state, "args": argparse.Namespace(lr=1), **metrics}))
    assert_scores(repo, state, interaction)


@pytest.mark.parametrize("interaction", ["dot", "cat"])
def test_shapes_that_fit_two_interactions_need_an_option(tmp_path, repo, run, interaction):
    state = facebook_state(8, width=2)
    with pytest.raises(InputError, match=r"--option interaction=dot\|cat"):
        run(saved(tmp_path, state))
    run(tmp_path / "model.pt", "--from", "dlrm", "--option", f"interaction={interaction}")
    assert_scores(repo, state, interaction)


def test_learned_pooling_weights_fold_into_the_rows(tmp_path, repo, run):
    state, scales = facebook_state(10), [torch.linspace(0, 2, rows) for rows in SIZES.values()]
    run(saved(tmp_path, state | {f"v_W_l.{n}": scale for n, scale in enumerate(scales)}))
    assert_scores(repo, state, "dot", scales)


@pytest.mark.parametrize(
    ("lost", "flags", "cause"),
    [
        ("emb_l.1.weight", (), r"emb_l\.1\.weight is missing"),
        ("emb_l.2.weight", (), "does not fit 2 tables"),
        ("", ("--from", "torchrec"), "has the tensors of --from dlrm"),
    ],
)
def test_refusals(tmp_path, run, lost, flags, cause):
    state = {key: tensor for key, tensor in facebook_state(14).items() if key != lost}
    with pytest.raises(InputError, match=cause):
        run(saved(tmp_path, state), *flags)


def test_the_real_reference(reference_data, tmp_path, repo, run):
    with h5py.File(reference_data / "checkpoints/fb_dlrm_reference_multi.hdf5") as file:
        arrays = {name: file[name][()] for name in file}
    state = {f"emb_l.{n}.weight": arrays[f"emb_{n}"] for n in range(7)}
    for name in arrays:
        if name.startswith(("bot_l", "top_l")):
            stem, number, part = name.split(".")
            state[f"{stem}.{2 * int(number)}.{part}"] = arrays[name]
    run(saved(tmp_path, {"state_dict": {key: torch.tensor(a) for key, a in state.items()}}))
    ids = np.hstack([arrays[f"input_emb_{n}"].reshape(128, 10) for n in range(7)])
    scores = Engine.load(repo / "m").predict(arrays["input_bot"], ids, np.full((128, 7), 10))
    assert_allclose(scores, arrays["mlp_top"], atol=1e-6, rtol=0)
