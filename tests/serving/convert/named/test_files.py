"""Graphs as users have them on disk, and the messages for those that cannot be converted."""

import shutil
import zipfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from embedding_backend import InputError
from serving import Engine
from tests.support.graphs import TABLE, make_graph, weights

LOOKUP = "y = Gather(item, ids)"


@pytest.fixture
def saved(tmp_path):
    """A model whose table is the file `item` beside it, with no offset or length."""
    (folder := tmp_path / "saved").mkdir()
    model = make_graph(LOOKUP)
    (table,) = model.graph.initializer
    (folder / "item").write_bytes(table.raw_data)
    onnx.external_data_helper.set_external_data(table, "item")
    table.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_external_data_may_be_linked_and_is_not_needed_again(tmp_path, saved, repo, run, link):
    (cache := tmp_path / "snapshot").mkdir()
    for number, name in enumerate(("model.onnx", "item")):
        getattr(cache / name, link)((saved / name).rename(saved / f"blob{number}"))
    run(cache / "model.onnx")
    shutil.rmtree(saved)
    shutil.rmtree(cache)
    assert_array_equal(Engine.load(repo / "m").infer({"ids": np.arange(50)})["y"], TABLE)


def test_external_data_may_be_beside_the_target_of_a_linked_model(tmp_path, saved, run):
    (tmp_path / "latest.onnx").symlink_to(saved / "model.onnx")
    assert "item: 50 rows" in run(tmp_path / "latest.onnx")


def test_external_data_that_is_not_whole_is_named(saved, repo, run):
    (saved / "item").write_bytes(b"short")
    with pytest.raises(InputError, match="saved/item, which is truncated: it needs 800 bytes"):
        run(saved / "model.onnx")
    (saved / "item").unlink()
    with pytest.raises(InputError, match="saved/item, which is missing; copy it with the model"):
        run(saved / "model.onnx")
    (saved / "item").symlink_to("gone")
    with pytest.raises(InputError, match="saved/item, which is a link that leads nowhere"):
        run(saved / "model.onnx")
    assert not repo.exists()


@pytest.mark.parametrize("name", ["model.zip", "model.onnx"])
def test_the_zip_of_tf2onnx_is_to_be_unzipped(tmp_path, saved, run, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.write(saved / "model.onnx", "__MODEL_PROTO.onnx")
        archive.write(saved / "item", "item")
    with pytest.raises(InputError, match=r"as tf2onnx writes with --large_model\. Unzip it"):
        run(tmp_path / name)
    shutil.unpack_archive(tmp_path / name, tmp_path / "unzipped", "zip")
    assert "item: 50 rows" in run(tmp_path / "unzipped/__MODEL_PROTO.onnx")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", None])
def test_a_file_that_is_no_graph_is_refused(tmp_path, run, content):
    cut_short = make_graph(LOOKUP).SerializeToString()[:300]
    (tmp_path / "model.onnx").write_bytes(cut_short if content is None else content)
    with pytest.raises(InputError, match="not an ONNX model"):
        run(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("nodes", "operator"),
    [
        ("i = StringToHashBucketFast(ids) y = Gather(item, i)", "StringToHashBucketFast"),
        ("r = Gather(item, ids) y = own.Dice(r)", "own:Dice"),
        ("t = own.Unpack(item) y = Gather(t, ids)", "own:Unpack"),
        ("r = Gather(item, ids) d = Cast<to=11>(r) e = Tan(d) y = Cast<to=1>(e)", "Tan"),
    ],
)
def test_an_operator_that_onnx_runtime_lacks_is_named(convert, nodes, operator):
    with pytest.raises(InputError, match=f"ONNX Runtime has no operator {operator} .* Export"):
        convert(nodes)


def test_a_graph_that_is_not_valid_is_refused(convert):
    with pytest.raises(InputError, match=r"ONNX Runtime cannot load the graph.*nowhere"):
        convert("r = Gather(item, ids) y = Add(r, nowhere)")


def test_a_graph_with_no_table_is_refused(convert):
    with pytest.raises(InputError, match=r"has no table.* --dense.* Triton's ONNX backend"):
        convert("y = MatMul(x, item)", "float[N,50] x")


@pytest.mark.parametrize("transform", ["log1p", "log3p"])
def test_a_dense_part_too_old_for_the_transform_is_refused(tmp_path, repo, run, transform):
    np.save(tmp_path / "item.npy", TABLE)
    spec = f'[dense]\noutput = "logit"\ntransform = "{transform}"'

    def convert(opset, spec):
        nodes = "s = Add(embeddings, dense) y = MatMul(s, head)"
        inputs = "float[N,4] dense, float[N,4] embeddings"
        graph = make_graph(nodes, inputs, "float[N,1] y", opset=opset, head=weights(4, 1))
        onnx.save(graph, tmp_path / "dense.onnx")
        return run(tmp_path / "item.npy", "--dense", tmp_path / "dense.onnx", spec=spec)

    with pytest.raises(InputError, match=f"opset 7.* {transform} needs opset 9.* Export"):
        convert(7, spec)
    assert not repo.exists()
    assert "Wrote" in convert(9, spec)
    shutil.rmtree(repo)
    assert "Wrote" in convert(7, spec.replace(transform, "none"))


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_an_old_graph_whose_weights_are_inputs_too(convert, opset):
    graph = make_graph(
        "h = Gather(item, history) s = ReduceSum<axes=[1], keepdims=0>(h) r = Gather(item, ids) "
        "y = Mul(s, r)",
        "int32[N] ids, int64[N,3] history, float[50,4] item",
        opset=opset,
    )
    graph.ir_version = 3
    model = convert(graph)
    assert "Inputs: ids INT32 [-1] history INT64 [-1, 3] Outputs: y FP32 [-1, 4]" in model.printed
    model.check(ids=np.int32([1, -1]), history=[[1, 2, 3], [49, 0, 0]])


def test_the_names_of_tf2onnx_are_kept_for_tensors_and_made_safe_for_tables(convert):
    graph = make_graph(
        'i = Cast<to=7>("serving/ids:0") "dense/out:0" = Gather("model/emb/lookup:0", i)',
        'float[unk__1] "serving/ids:0", float[unk__2,2] unused',
        'float[unk__3,4] "dense/out:0"',
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "model/emb/lookup:0"))
    model = convert(graph)
    assert model.batched
    assert list(model.tables) == ["model_emb_lookup"]
    model.check(**{"serving/ids:0": np.float32([3, 9.5]), "unused": weights(2, 2)})


def test_text_goes_through_the_graphs_own_vocabulary(convert):
    model = convert(
        'i = ai.onnx.ml.LabelEncoder<keys_strings=["a", "é"], values_int64s=[4, 5]>(site) '
        "y = Gather(item, i)",
        "string[N] site",
    )
    assert "site BYTES [-1]" in model.printed
    assert_allclose(model.infer(site=["é", "", "unseen", "a"]), TABLE[[5, -1, -1, 4]])
    assert model.unknown == 0


def test_an_input_or_a_constant_may_be_an_output(convert):
    model = convert(LOOKUP + " n = Neg(a2)", outputs="float[N,4] y, int64[N] ids, int64[1] n")
    model.check(ids=[1, 2, 3])
