"""Tables as the source: alone, under the user's own graph, filtered and quantised."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from embedding_backend import open_tables
from embedding_backend.base.errors import InputError
from embedding_backend.store import index, writer
from embedding_backend.store.reader import LocalStore
from serving import Engine
from serving.logs.columns import from_parameters
from serving.repository.config import parse_config
from tests.support import writers

IDS, ROWS = writers.random_rows(40, 3)
LOGIT = '[dense]\noutput = "logit"\n'
TOTAL = "total = ReduceSum<keepdims=1>(embeddings, one)"


@pytest.fixture
def table(tmp_path):
    np.savez(tmp_path / "item.npz", ids=IDS, rows=ROWS, counts=np.arange(40))
    return tmp_path / "item.npz"


@pytest.fixture
def graph(tmp_path):
    def save(body=f"{TOTAL} y = Identity(total)", inputs="float[N,3] embeddings", out="[N,1] y"):
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["" : 13]> g ({inputs}) => (float{out}) '
            f"<int64[1] one = {{1}}> {{ {body} }}"
        )
        onnx.save(model, tmp_path / "own.onnx")
        return "--dense", tmp_path / "own.onnx"

    return save


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits.reshape(-1, 1)))


def test_tables_alone_are_a_lookup_service(repo, run, table):
    printed = run(table)
    assert "table item, 40 rows 3 wide" in printed
    assert "returns `embeddings`" in printed
    assert '"embeddings"' in (repo / "m/config.pbtxt").read_text()
    served = Engine.load(repo / "m").predict(None, [[IDS[0]], [12345]])
    assert_array_equal(served, [ROWS[0], [0, 0, 0]])


def test_tables_from_several_files_and_formats(tmp_path, repo, run, table):
    (dump := tmp_path / "dump").mkdir()
    _, options = writers.paddle(dump, IDS, ROWS[:, :2])
    spec = f"""
        [tables.user]
        source = "dump/000"
        options = {{ accessor = "sparse", embedx_dim = 1, rule = "{options["rule"]}" }}
        [tables.thing]
        source = "item.npz"
        dtype = "fp16"
    """
    run(tmp_path, spec=spec)
    expected = np.hstack([ROWS[:5, :2], ROWS[5:10].astype(np.float16)])
    assert_array_equal(open_tables(repo / "m/1").pool(IDS[:10].reshape(2, 5).T), expected)


def test_a_spec_names_a_lone_table_and_chooses_among_several(tmp_path, repo, run, table):
    spec = '[[features]]\nname = "b"\n'
    run(table, spec=spec)
    np.savez(tmp_path / "two.npz", a=ROWS + 1, b=ROWS)
    assert "no feature reads them: a" in run(tmp_path / "two.npz", spec=spec)
    assert_array_equal(open_tables(repo / "m/1").rows("b", IDS), ROWS)
    assert_array_equal(open_tables(repo / "m/2").rows("b", range(40)), ROWS)


def test_min_count_drops_rare_ids_and_the_counts_are_kept(repo, run, table):
    assert "count >= 30: kept 10 of 40 rows" in run(table, "--min-count", 30)
    served = open_tables(repo / "m/1").rows("item", IDS)
    assert_array_equal(served, np.vstack([0 * ROWS[:30], ROWS[30:]]))
    assert LocalStore(repo / "m/1").tables[0].counts.tolist() == list(range(30, 40))
    assert "kept 0 of 40 rows" in run(table, "--min-count", 99)


@pytest.mark.parametrize(("dtype", "size", "error"), [("fp16", 128, 2**-9), ("int8", 72, 8 / 510)])
def test_quantised_rows_are_compact_and_close(tmp_path, repo, run, dtype, size, error):
    rows = np.random.default_rng(0).uniform(-4, 4, (50, 64)).astype(np.float32)
    np.save(tmp_path / "t.npy", rows)
    assert "Rounding moved" in run(tmp_path / "t.npy", "--dtype", dtype)
    assert (repo / "m/1/tables/0.rows").stat().st_size == 50 * size
    assert_allclose(open_tables(repo / "m/1").rows("t", range(50)), rows, atol=error, rtol=0)


def test_a_value_too_large_for_fp16_is_refused(tmp_path, run):
    np.save(tmp_path / "t.npy", np.float32([[1], [1e5]]))
    with pytest.raises(InputError, match=r"t\.npy: table 't': the row of id 1 .* finite fp16"):
        run(tmp_path / "t.npy", "--dtype", "fp16")


def test_repeated_ids_are_merged_if_equal_and_refused_if_not(tmp_path, repo, run, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 100)
    monkeypatch.setattr(index, "WINDOW_BUCKETS", 8)
    picks = np.random.default_rng(0).permutation(np.arange(100) % 40)
    rows = ROWS[picks]
    np.savez(tmp_path / "t.npz", ids=IDS[picks], rows=rows, counts=picks)
    assert "40 rows" in run(tmp_path / "t.npz")
    assert_array_equal(open_tables(repo / "m/1").rows("t", IDS), ROWS)
    assert LocalStore(repo / "m/1").tables[0].counts.tolist() == list(dict.fromkeys(picks))
    rows[-1, 2] += 1
    np.savez(tmp_path / "t.npz", ids=IDS[picks], rows=rows)
    with pytest.raises(InputError, match=rf"t\.npz: .* id {IDS[picks[-1]]} has more than one row"):
        run(tmp_path / "t.npz")
    assert not (repo / "m/2").exists()


def test_a_graph_gets_the_transform_and_the_sigmoid(repo, run, table, graph):
    body = f"{TOTAL} extra = ReduceSum<keepdims=1>(dense, one) score = Sub(total, extra)"
    flags = graph(body, "float[N,2] dense, float[N,3] embeddings", "[N,1] score")
    run(table, *flags, spec=LOGIT + 'transform = "log1p"')
    scores = Engine.load(repo / "m").predict([[np.nan, 3], [-2, 0]], IDS[:2, None])
    assert_allclose(scores, sigmoid(ROWS[:2].sum(axis=1) - np.log([4, 1])), rtol=1e-5)


@pytest.mark.parametrize("dense", ["", "float[N,0] dense, "])
def test_a_graph_of_probabilities_with_no_dense_values(repo, run, table, graph, dense):
    body = "total = ReduceSum<keepdims=0>(embeddings, one) y = Sigmoid(total)"
    flags = graph(body, f"{dense}float[N,E] embeddings", "[N] y")
    run(table, *flags, spec='[dense]\noutput = "probability"')
    scores = Engine.load(repo / "m").predict(None, IDS[:, None])
    assert_allclose(scores, sigmoid(ROWS.sum(axis=1)), atol=1e-6)


@pytest.mark.parametrize(
    ("form", "spec", "cause"),
    [
        ({}, "", 'output = "logit" or output = "probability"'),
        ({}, '[dense]\noutput = "probability"', 'not a "probability"'),
        ({"body": f"{TOTAL} y = Sigmoid(total)"}, LOGIT, "ends in a sigmoid"),
        ({"inputs": "float[N,5] embeddings"}, LOGIT, "takes 5 embedding values .* give 3"),
        ({"inputs": "float[1,3] embeddings"}, LOGIT, "fixed batch of 1"),
        ({"inputs": "float[N,3] x", "body": "y = Neg(x)"}, LOGIT, "takes x and has 1 output"),
        ({"body": "y = Neg(embeddings)", "out": "[N,3] y"}, LOGIT, "one floating-point number"),
        ({"body": f"{TOTAL} y = Softmax<axis=0>(total)"}, LOGIT, "alone and in a batch"),
        ({"body": f"{TOTAL} y = Sqrt(total)"}, LOGIT, "gives NaN"),
        ({"body": "y = Unheard(embeddings)"}, LOGIT, "ONNX Runtime cannot load"),
    ],
)
def test_graphs_that_are_refused(repo, run, table, graph, form, spec, cause):
    with pytest.raises(InputError, match=rf"own\.onnx.*{cause}"):
        run(table, *graph(**form), spec=spec)
    assert not repo.exists()


def test_a_truncated_graph_is_refused(run, table, graph):
    flag, path = graph()
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InputError, match=r"own\.onnx is truncated"):
        run(table, flag, path, spec=LOGIT)


def test_a_graph_over_several_tables_needs_their_order(tmp_path, repo, run, graph):
    np.savez(tmp_path / "two.npz", a=ROWS[:, :1], b=ROWS[:, 1:])
    with pytest.raises(InputError, match="do not record the order"):
        run(tmp_path / "two.npz", *graph(), spec=LOGIT)
    run(tmp_path / "two.npz", *graph(), "--option", "tables=b,a", spec=LOGIT)
    assert open_tables(repo / "m/1").names == ["b", "a"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--from", "keras"), "--from must be one of ctrserve, torchrec, dlrm, hugectr"),
        (("--from", "sok"), "has no SOK table: expected NAME-key"),
        (("--dtype", "int4"), "--dtype must be fp32, fp16 or int8"),
        (("--option", "ids"), "takes KEY=VALUE"),
        (("--option", "ids=a", "--option", "ids=b"), "given twice"),
        (("--option", "tables=user"), "has no table 'user', only item"),
    ],
)
def test_bad_flags(run, table, flags, cause):
    with pytest.raises(InputError, match=cause):
        run(table, *flags)


def test_any_names_reach_a_client_through_the_config(tmp_path, repo, run):
    np.save(tmp_path / "t.npy", np.ones((2, 2)))
    names = ['a "b" }', "é;%20\\"]
    for name in names * 2:
        run(tmp_path / "t.npy", spec=f"[[features]]\nname = '{name}'\ntable = 't'")
    parameters = parse_config((repo / "m/config.pbtxt").read_text()).parameters
    found = from_parameters({key: value.string_value for key, value in parameters.items()})
    assert sorted(columns.features for columns in found) == [(name,) for name in names]
