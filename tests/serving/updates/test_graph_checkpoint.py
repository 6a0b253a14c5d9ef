"""`ctrserve update` from a named model's next export."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import serving
from serving import Engine
from serving.convert.graph import rename
from serving.updates.compact import compact
from tests.support.checkpoints import Job
from tests.support.exports import EXPORTERS, export
from tests.support.small_graphs import LOOKALIKE, TEXT_AND_HALVES, TIED, SmallGraph
from tests.support.states import saved, torchrec_state

WEIGHTS = SmallGraph.weights()
REQUEST = {
    "ids": np.arange(50).reshape(10, 5),
    "lengths": np.arange(10, dtype=np.int32),
    "dense": np.ones((10, 4), np.float32),
}
WRAPPED = """
g (int64[B] x, int64[B] y) => (float[B, 1] score) {
  size = Constant<value = int64[1] {50}>()
  index = Mod(x, size)
  left = Gather(user, index)
  right = Gather(item, y)
  both = Sub(left, right)
  score = MatMul(both, head)
}"""
MAPPED = """
g (int64[B] key) => (float[B, 1] score) {
  index = Gather(keys, key)
  rows = Gather(user, index)
  score = MatMul(rows, head)
}"""


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def save(tmp_path):
    def save(graph, name="model.onnx", **changed):
        graph = SmallGraph(graph) if isinstance(graph, str) else graph
        model = graph.model(**changed) if isinstance(graph, SmallGraph) else graph
        (tmp_path / name).write_bytes(model.SerializeToString())
        return tmp_path / name

    return save


def moved(name, rows):
    array = WEIGHTS[name].copy()
    array[rows] += 0.25
    return {name: array}


def renamed(model):
    """The same model, as an exporter might write it another time."""
    graph = model.graph
    names = [t.name for t in graph.initializer] + [name for n in graph.node for name in n.output]
    for number, name in enumerate(set(names) - {value.name for value in graph.output}):
        rename(graph, name, f"onnx::value_{number}")
    for number, node in enumerate(graph.node):
        node.name = f"node_{number}"
    graph.node.reverse()
    graph.initializer.reverse()
    return model


@pytest.mark.parametrize("flags", [(), ("--dtype", "int8", "--unbatched")])
def test_another_export_with_other_names_gives_only_its_changed_rows(job, save, flags):
    job.convert(save(LOOKALIKE), *flags, *job.spec("[tables.item]\ndefault = 2"))
    assert job.update(save(renamed(LOOKALIKE.model()))) == {}
    changed = moved("user", [1, 9]) | moved("item", [49])
    path = save(renamed(LOOKALIKE.model(**changed)))
    assert job.update(path) == {"user": ([1, 9], []), "item": ([49], [])}
    compact(job.model)
    assert job.update(path) == {}
    fresh = Engine.load(job.fresh(save(LOOKALIKE, **changed))).infer(REQUEST)
    np.testing.assert_array_equal(Engine.load(job.model).infer(REQUEST)["score"], fresh["score"])
    path = save(renamed(LOOKALIKE.model(**moved("head", [0]))))
    job.refuses("dense weights of .* differ", path)
    assert job.update(path, "--tables-only") == {"user": ([1, 9], []), "item": ([49], [])}


def test_tables_that_swap_their_names_keep_their_places(job, save):
    job.convert(save(WRAPPED, "model.bin"), "--from", "onnx")
    text = WRAPPED.replace("user", "other").replace("item", "user").replace("other", "item")
    path = save(text, "model.bin", item=moved("user", [3])["user"], user=WEIGHTS["item"])
    assert job.update(path) == {"user": ([3], [])}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{50}", "{49}", "index arithmetic that gives the ids of user"),
        ("Gather(item, y)", "Gather(item, x)", "index arithmetic that gives the ids of item"),
        ("Sub(left, right)", "Add(left, right)", "layers of its dense part"),
        ("Gather(item, y)", "Gather(user, y)", "set of tables, as it lacks item"),
        ("score", "logit", "inputs and outputs"),
    ],
)
def test_another_graph_is_refused_even_with_tables_only(job, save, old, new, message):
    job.convert(save(WRAPPED))
    job.refuses(message, save(WRAPPED.replace(old, new)), "--tables-only")


def test_a_table_may_grow_but_not_shrink(job, save, caplog):
    job.convert(save(WRAPPED))
    job.refuses("item, which shrank", save(WRAPPED, item=WEIGHTS["item"][:49]))
    grown = np.vstack([WEIGHTS["item"], WEIGHTS["user"][:1]])
    assert job.update(save(WRAPPED, item=grown)) == {"item": ([50], [])}
    assert "still counts back from the 50 rows" in caplog.text


def test_a_vocabulary_may_be_listed_in_any_order_but_not_changed(job, save):
    job.convert(save(TEXT_AND_HALVES))
    swapped = TEXT_AND_HALVES.text.replace('"Zürich", "NA"', '"NA", "Zürich"')
    job.refuses("its vocabularies", save(swapped), "--tables-only")
    path = save(swapped.replace("[1, 2, 3]", "[2, 1, 3]"), **moved("user", [2]))
    assert job.update(path) == {"user": ([2], [])}


def test_a_vocabulary_file_is_read_again_and_may_not_change(job, save, tmp_path):
    first, later = tmp_path / "13/items.txt", tmp_path / "14/items.txt"
    for path in (first, later):
        path.parent.mkdir()
    first.write_text("a\nb\nc\n")
    section = '[inputs.y]\nvocabulary = "{}"\n'
    job.convert(save(WRAPPED, "13/model.onnx"), *job.spec(section.format(first)))
    path = save(WRAPPED, "14/model.onnx", **moved("item", [1]))
    for tokens in ("b\na\nc\n", "a\nb\nc\nd\n", "a\nb\n"):
        later.write_text(tokens)
        job.refuses("the vocabulary of y, as .*14/items.txt", path, "--tables-only")
    later.unlink()
    first.write_text("a\nc\nb\n")
    job.refuses("the vocabulary of y, as .*13/items.txt", path)
    first.unlink()
    job.refuses("vocabulary of y is neither beside", path)
    (tmp_path / "moved.json").write_text('{"c": 2, "a": 0, "b": 1}')
    job.refuses("the oov of y", path, *job.spec(section.format("moved.json") + "oov = 0"))
    assert job.update(path, *job.spec(section.format("moved.json"))) == {"item": ([1], [])}
    compact(job.model)
    later.write_bytes(b"a\r\nb\r\nc")
    assert job.update(path) == {}
    request = {"x": np.arange(3), "y": np.array(["b", "c", "other"])}
    served, fresh = (Engine.load(each).infer(request) for each in (job.model, job.fresh(path)))
    np.testing.assert_array_equal(served["score"], fresh["score"])


def test_a_hash_may_not_change_nor_its_table_grow(job, save):
    section = '[inputs.{}]\nhash = "{}"\nbuckets = {}'
    job.convert(path := save(WRAPPED), *job.spec(section.format("y", "murmur3", 50)))
    for changed, message in [
        (("y", "murmur3", 49), "hash or the buckets of y"),
        (("y", "farmhash64", 50), "hash or the buckets of y"),
        (("x", "murmur3", 50), "whether x takes strings"),
    ]:
        job.refuses(message, path, *job.spec(section.format(*changed)))
    grown = np.vstack([WEIGHTS["item"], WEIGHTS["user"][:1]])
    job.refuses("from 50 to 51 ids, .* buckets of y", save(WRAPPED, item=grown))
    path = save(WRAPPED, **moved("item", [7]))
    assert job.update(path, *job.spec(section.format("y", "murmur3", 50))) == {"item": ([7], [])}


def test_shared_calls_get_the_new_rows(job, save):
    job.convert(save(WRAPPED), *job.spec("[inputs.x]\nshared = true"))
    job.refuses("dense weights", save(WRAPPED, **moved("head", [0])))
    path = save(WRAPPED, **moved("user", [3]))
    assert job.update(path) == {"user": ([3], [])}
    compact(job.model)
    assert job.update(path) == {}
    scores = Engine.load(job.model).infer({"x": np.array([3]), "y": np.arange(50)})["score"]
    expected = (moved("user", [3])["user"][3] - WEIGHTS["item"]) @ WEIGHTS["head"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_key_map_gains_and_loses_keys_but_keeps_its_default_vector(job, save):
    keys = np.zeros(200, np.int64)
    keys[100:149] = np.arange(1, 50)
    job.convert(save(MAPPED, keys=keys))
    job.refuses("default vector", save(MAPPED, keys=keys, **moved("user", [0])), "--tables-only")
    keys[[100, 7]] = 0, 1
    path = save(MAPPED, keys=keys, **moved("user", [2]))
    assert job.update(path) == {"user": ([7, 101], [100])}
    job.assert_rows_match(path)


def test_a_key_map_over_a_hashs_buckets_keeps_its_length(job, save):
    keys = np.zeros(300, np.int64)
    keys[100:149] = np.arange(1, 50)
    spec = job.spec('[inputs.key]\nhash = "murmur3"\nbuckets = 200')
    job.convert(save(MAPPED, keys=keys[:200]), *spec)
    for count in (150, 300):
        job.refuses(f"from 200 to {count} ids, .* buckets of key", save(MAPPED, keys=keys[:count]))
    assert job.update(save(MAPPED, keys=keys[:200], **moved("user", [2]))) == {"user": ([101], [])}


def test_a_tied_table_may_not_change_but_its_neighbour_may(job, save):
    job.convert(save(TIED))
    assert job.update(save(TIED, **moved("user", [4]))) == {"user": ([4], [])}
    job.refuses("dense weights", path := save(TIED, **moved("item", [4])))
    job.refuses("'item' is tied", path, "--tables-only")


def test_a_source_gives_the_rows_and_its_stand_in_is_ignored(job, save, tmp_path):
    rows, dump = WEIGHTS["user"][:3], tmp_path / "dump.npz"
    np.savez(dump, rows=rows, ids=[1 << 50, -4, 9], counts=[5, 5, 1])
    np.savez(tmp_path / "user.npz", rows=rows, counts=[5, 5, 5])
    text = '[tables.item]\nsource = "dump.npz"\n[tables.user]\nsource = "user.npz"'
    job.convert(save(WRAPPED), *job.spec(text), "--min-count", "2")
    np.savez(dump, rows=rows, ids=[1 << 50, 8, 9], counts=[5, 1, 2])
    path = save(WRAPPED, **moved("item", [0]))
    assert job.update(path) == {"item": ([9], [-4])}
    job.assert_rows_match(path)


def test_the_scale_of_a_table_of_bytes_is_not_waived(job, save):
    text = """
    g (int64[B, 2] ids) => (float[B, 8] vectors) {
      rows = Gather(user, ids)
      flat = Flatten(rows)
      vectors = DequantizeLinear(flat, scale)
    }"""
    table = np.arange(200, dtype=np.uint8).reshape(50, 4)
    job.convert(save(text, user=table, scale=np.float32(0.5)))
    table[3] = 0
    job.refuses("scale its quantised", save(text, user=table, scale=np.float32(2)), "--tables-only")
    assert job.update(save(text, user=table, scale=np.float32(0.5))) == {"user": ([3], [])}


def test_weights_in_a_branch_are_compared(job, save):
    model = SmallGraph(
        WRAPPED.replace("score = MatMul(both, head)", "")[:-1]
        + """flag = Constant<value = bool {1}>()
        score = If(flag) <
          then_branch = a () => (float[B, 1] p) { k = Constant<value = float {2}>()
                                                  m = MatMul(both, head) p = Mul(m, k) },
          else_branch = b () => (float[B, 1] q) { q = MatMul(both, head) }>
        }"""
    ).model()
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS["head"], "head"))
    job.convert(save(model))
    assert job.update(save(renamed(model))) == {}
    (branch,) = (node.attribute[0].g for node in model.graph.node if node.op_type == "If")
    branch.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32(3)))
    job.refuses("dense weights", save(model))


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.user, self.item = nn.Embedding(30, 4), nn.Embedding(40, 4)
        self.head = nn.Linear(8, 1)

    def forward(self, user, history):
        both = torch.cat([self.user(user % 30), self.item(history).mean(1)], 1)
        return self.head(both).sigmoid()


INPUTS = {"user": np.array([1, 2, 33]), "history": np.array([[4, 5], [5, 6], [4, 4]])}


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_module_that_is_trained_on_and_exported_again(job, tmp_path, exporter):
    module, path = Ranker(), tmp_path / "model.onnx"
    export(module, INPUTS, ["score"], path, exporter)
    job.convert(path)
    module(*map(torch.from_numpy, INPUTS.values())).sum().backward()
    torch.optim.SGD([module.user.weight, module.item.weight], lr=1).step()
    export(module, INPUTS, ["score"], path, exporter)
    assert job.update(path) == {"user": ([1, 2, 3], []), "item": ([4, 5, 6], [])}
    expected = module(*map(torch.from_numpy, INPUTS.values())).detach()
    np.testing.assert_allclose(Engine.load(job.model).infer(INPUTS)["score"], expected, atol=1e-6)


def test_another_kind_of_model_is_refused(save, tmp_path):
    packed, named, module = (Job(tmp_path / name) for name in "abc")
    packed.convert(saved(tmp_path, torchrec_state()))
    named.convert(save(WRAPPED))
    example = tuple(map(torch.from_numpy, INPUTS.values()))
    serving.convert_module(Ranker(), example, module.model.parent, "m", "named")
    packed.refuses("is a whole ONNX model, and .* is packed", tmp_path / "model.onnx")
    named.refuses("was converted from an ONNX model", tmp_path / "model.pt")
    module.refuses("was converted from a live module", tmp_path / "model.onnx")


def test_real_exports_are_unchanged_under_other_names(reference_data, tmp_path):
    paths = sorted(reference_data.glob("exports/*/model.onnx"))
    assert paths
    for path in (path for path in paths if path.parent.name != "max_norm"):
        job = Job(tmp_path / path.parent.name)
        job.convert(path)
        onnx.save(renamed(onnx.load(path)), tmp_path / "next.onnx")
        assert job.update(tmp_path / "next.onnx") == {}, path
