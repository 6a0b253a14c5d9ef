"""Inputs that take strings, by the spec's vocabulary or hash, or by the graph's own vocabulary."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils import murmurhash3_32

from embedding_backend.base.errors import InputError
from serving import Engine, convert_module
from tests.support.graphs import TABLE, source_outputs, weights

LOOKUP = "y = Gather(item, ids)"
WORDS = ["<other>", "a", "é", "a b"]
VOCABULARY = '[inputs.ids]\nvocabulary = "v.txt"\n'
WITH_OOV = VOCABULARY + "oov = 0"
FROM_JSON = '[inputs.ids]\nvocabulary = "v.json"\n'


@pytest.fixture(autouse=True)
def _vocabulary(tmp_path):
    (tmp_path / "v.txt").write_text("\n".join(WORDS), encoding="utf-8")


def hashed(kind, buckets=None):
    return f'[inputs.ids]\nhash = "{kind}"\n' + (f"buckets = {buckets}" if buckets else "")


def counts(model):
    strings = model.engine.named.strings
    return strings.token_counts, strings.oov_counts


@pytest.mark.parametrize(
    ("graph_type", "shape"),
    [("int64[N]", (6,)), ("int32[N,L]", (2, 3)), ("int64[N,3,2]", (1, 3, 2)), ("int64", ())],
)
def test_a_vocabulary_takes_strings_of_any_rank(convert, graph_type, shape):
    model = convert(LOOKUP, f"{graph_type} ids", "float[] y", spec=WITH_OOV)
    assert "ids BYTES" in model.printed
    words = np.resize(np.array(["é", "a b", "", "A", "a", "e\u0301"], object), shape)
    expected = TABLE[np.resize([2, 3, 0, 0, 1, 0], shape)]
    text = words.astype(str)
    for given in (words, words.tolist(), text, np.char.encode(text), np.char.encode(text).tolist()):
        assert_array_equal(model.infer(ids=given), expected)
    assert counts(model) == ({"ids": 5 * words.size}, {"ids": 5 * (words.size // 2)})


def test_conversion_prints_what_it_took_the_file_to_mean(convert):
    printed = convert(LOOKUP, spec=WITH_OOV).printed
    assert "ids: 4 tokens from v.txt; any other has id 0" in printed
    assert "The ids in v.txt run from 0, for '<other>', to 3, for 'a b'." in printed
    assert "The oov of ids, 0, is also the id of '<other>'." in printed


@pytest.mark.parametrize("graph_type", ["int64", "int32", "float"])
def test_without_oov_a_token_is_an_unknown_id_and_no_padding(convert, graph_type):
    model = convert(
        "i = Cast<to=7>(ids) moved = Add(i, i3) rows = Gather(item, moved) real = Greater(i, i0) "
        "mask = Cast<to=1>(real) wide = Unsqueeze(mask, a1) y = Mul(rows, wide)",
        f"{graph_type}[N] ids",
        spec=VOCABULARY + "[tables.item]\ndefault = 0.5",
    )
    assert_array_equal(model.infer(ids=["a", "?", "<other>"]), [TABLE[4], [0.5] * 4, [0] * 4])
    assert (model.unknown, counts(model)[1]) == (1, {"ids": 1})


def test_farmhash64_gives_tensorflows_buckets(convert):
    """The ids are from `tf.strings.to_hash_bucket_fast(words, 1000003)`."""
    words = ["", "Hello", "TensorFlow", "2.x", "München", "com.example.app"]
    model = convert(
        "i = Mod(ids, rows) y = Gather(item, i)",
        outputs="float[N,4] y, int64[N] ids",
        spec=hashed("farmhash64", 1000003),
        rows=np.int64(50),
    )
    outputs = model.engine.infer({"ids": words})
    assert outputs["ids"].tolist() == [377723, 184354, 387482, 628455, 185642, 211262]
    assert_array_equal(outputs["y"], TABLE[outputs["ids"] % 50])


def test_murmur3_and_hex_with_buckets(convert):
    words = ["", "0", "68fd1e64", "F" * 16]
    model = convert(LOOKUP, spec=hashed("hex", 50))
    assert_array_equal(model.infer(ids=words), TABLE[[int(w or "0", 16) % 50 for w in words]])
    model = convert(LOOKUP, spec=hashed("murmur3", 50))
    assert "ids has murmur3 modulo 50, where it had hex modulo 50" in model.printed
    words.append("München")
    expected = [murmurhash3_32(word, positive=True) % 50 for word in words]
    assert_array_equal(model.infer(ids=words), TABLE[expected])
    with pytest.raises(InputError, match="ids takes only hexadecimal digits, and took any string"):
        convert(LOOKUP, spec=hashed("hex", 50))


def test_a_whole_hash_is_a_raw_id_and_never_counts_back(convert, tmp_path):
    model = convert(LOOKUP, spec=hashed("hex"))
    assert_array_equal(model.infer(ids=["31", "32", "f" * 16]), [TABLE[49], [0] * 4, [0] * 4])
    rows = weights(2, 4, seed=1)
    np.savez(tmp_path / "raw.npz", ids=np.int64([-1, 1 << 40]), vectors=rows)
    model = convert(LOOKUP, spec=hashed("hex") + '[tables.item]\nsource = "raw.npz"')
    assert_array_equal(model.infer(ids=["f" * 16, "10000000000", "1"]), [*rows, [0] * 4])


def test_inputs_share_a_vocabularys_file_and_an_example_may_hold_strings(convert, repo):
    model = convert(
        "a = Gather(item, ids) b = Gather(item, more) y = Sub(a, b)",
        "int64[N] ids, int64[N] more",
        spec=WITH_OOV + "\n" + WITH_OOV.replace("ids", "more").replace("0", "9"),
        example={"ids": np.array(["a", "?"]), "more": np.int64([1, 2])},
    )
    assert len(list((repo / "m/1/vocabularies").iterdir())) == 1
    assert_array_equal(model.infer(ids=["?"], more=["?"]), TABLE[[0]] - TABLE[[9]])


def test_a_module_takes_strings(tmp_path, repo):
    module = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 1))
    (tmp_path / "spec.toml").write_text(WITH_OOV.replace("ids", "input"))
    convert_module(module, {"input": ["a", "é", "?"]}, repo, "m", spec=tmp_path / "spec.toml")
    served = Engine.load(repo / "m").infer({"input": ["a b", "München"]})["output"]
    assert_allclose(served, module(torch.tensor([3, 0])).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("spec", "given", "message"),
    [
        (WITH_OOV, [1, 2], "ids: row 0 is 1"),
        (WITH_OOV, ["a", None], "ids: row 1 is None"),
        (WITH_OOV, ["a", "\ud800"], "ids: row 1"),
        (WITH_OOV, [b"a", b"M\xfcnchen"], "ids: row 1 is .*, not UTF-8 text"),
        (WITH_OOV, [["a"]], r"ids: expected shape \[-1\]"),
        (hashed("hex"), ["1", "g"], "ids: row 1 is 'g', not up to 16 hexadecimal digits"),
        (hashed("hex"), ["1", "100000001"], "row 1 is '100000001', an id that the model's INT32"),
    ],
)
def test_a_bad_string_is_named_and_not_counted(convert, spec, given, message):
    model = convert(LOOKUP, "int32[N] ids", spec=spec)
    with pytest.raises(InputError, match=message):
        model.infer(ids=given)
    assert counts(model) == ({"ids": 0}, {"ids": 0})


@pytest.mark.parametrize(
    ("nodes", "tokens", "spec", "message"),
    [
        (LOOKUP, {f"w{n}": n for n in range(51)}, FROM_JSON, "51 tokens .* outside table item"),
        (LOOKUP, {"a": 1, "b": 50, "c": 2}, FROM_JSON, "gives 'b' the id 50, which is outside"),
        (LOOKUP, {"a": -1, "b": 2}, FROM_JSON, "gives 'a' the id -1, which is outside"),
        ("i = Add(ids, i3) y = Gather(item, i)", {"a": 47}, FROM_JSON, "the graph makes that 50"),
        (LOOKUP, {}, VOCABULARY + "oov = 50", "oov is 50, which is outside table item"),
        (LOOKUP, {}, VOCABULARY + "oov = -1", "oov"),
        (LOOKUP, {}, hashed("murmur3", 51), "with 51 buckets, murmur3 can give the id 50"),
        (LOOKUP, {}, hashed("farmhash64"), "with no buckets"),
        ("i = Mod(ids, i3) y = Gather(item, i)", {}, VOCABULARY, "arithmetic .* give oov"),
        ("i = Min(ids, i3) y = Gather(item, i)", {}, VOCABULARY, "arithmetic .* give oov"),
        (LOOKUP, {}, VOCABULARY + "[tables.item]\nmodulo = true", r"\(modulo\); give oov"),
        (LOOKUP, {}, VOCABULARY.replace("ids", "id"), "no such input; did you mean ids"),
        (LOOKUP, {}, VOCABULARY.replace("v.txt", "absent.txt"), "absent.txt"),
        (LOOKUP, {}, VOCABULARY + 'hash = "hex"', "both a vocabulary and a hash"),
        (LOOKUP, {}, VOCABULARY + "buckets = 5", "buckets, which are for a hash"),
        (LOOKUP, {}, hashed("hex") + "oov = 0", "oov, which is for a vocabulary"),
        (LOOKUP, {}, hashed("md5"), "farmhash64"),
        (LOOKUP, {}, hashed("hex") + "buckets = 0", "a whole number above 0"),
    ],
)
def test_a_spec_that_does_not_suit_the_model_is_refused(
    convert, tmp_path, repo, nodes, tokens, spec, message
):
    (tmp_path / "v.json").write_text(json.dumps(tokens))
    with pytest.raises(InputError, match=message):
        convert(nodes, spec=spec)
    assert not repo.exists()


def test_ids_that_the_graphs_type_would_change_are_refused(convert):
    with pytest.raises(InputError, match="which the graph's FP32 cannot hold exactly"):
        convert(
            "i = Cast<to=7>(ids) j = Mod(i, i3) y = Gather(item, j)",
            "float[N] ids",
            spec=hashed("murmur3", 1 << 30),
        )


def test_a_next_version_may_change_its_vocabulary_but_not_lose_it(convert, tmp_path):
    convert(LOOKUP, spec=WITH_OOV)
    (tmp_path / "v.txt").write_text("<other>\nnew\na\n")
    assert_array_equal(convert(LOOKUP, spec=WITH_OOV).infer(ids=["a", "é"]), TABLE[[2, 0]])
    with pytest.raises(InputError, match="it may lack its --spec"):
        convert(LOOKUP)


def mapper(text, ids=(4, 5), default=7):
    return (
        f'ai.onnx.ml.CategoryMapper<cats_strings=["a", "é"], cats_int64s={list(ids)}, '
        f"default_int64={default}>({text})"
    )


SITES = np.array([["a", "é"], ["", "unseen"], ["A", "a"]], object)


@pytest.mark.parametrize(
    ("nodes", "absent"),
    [
        (f"i = {mapper('site')}", 3),
        (f"t = Transpose(site) m = {mapper('t')} i = Transpose(m)", 3),
        ('i = ai.onnx.ml.LabelEncoder<keys_strings=["", "a"], values_int64s=[2, 2]>(site)', 3),
        (f"m = {mapper('site')} masked = Equal(site, empty) i = Where(masked, i0, m)", 2),
    ],
)
def test_the_graphs_own_vocabulary_takes_the_same_path(convert, repo, nodes, absent):
    model = convert(
        nodes + " y = Gather(item, i)",
        "string[N,2] site",
        "float[N,2,4] y",
        opset=19,
        empty=np.array("", object),
    )
    model.check(site=SITES)
    assert counts(model) == ({"site": 6}, {"site": absent})
    assert "tokens from the graph's" in model.printed
    assert not any(b"_strings" in path.read_bytes() for path in repo.glob("m/1/*.onnx"))


@pytest.mark.parametrize(
    ("second", "outputs", "reason"),
    [
        (f"j = {mapper('site', (5, 4))}", "", "it goes through several vocabularies"),
        (f"j = {mapper('site', default=8)}", "", "it goes through several vocabularies"),
        ("j = Identity(i) same = Identity(site)", ", string[N,2] same", "its text is an output"),
    ],
)
def test_a_vocabulary_that_cannot_be_lifted_stays_and_says_why(convert, second, outputs, reason):
    model = convert(
        f"i = {mapper('site')} {second} a = Gather(item, i) b = Gather(item, j) y = Mul(a, b)",
        "string[N,2] site",
        "float[N,2,4] y" + outputs,
    )
    assert f"of site stays in the graph, with no metrics, since {reason}" in model.printed
    expected = source_outputs(model.model, {"site": SITES})["y"]
    assert_allclose(model.infer(site=SITES), expected, atol=1e-6)


def test_the_graphs_own_vocabulary_must_suit_its_table_and_takes_no_other(convert):
    with pytest.raises(InputError, match="gives 'é' the id 50, which is outside table item"):
        convert(f"i = {mapper('ids', (4, 50))} y = Gather(item, i)", "string[N] ids")
    with pytest.raises(InputError, match="the graph's takes text already"):
        convert(f"i = {mapper('ids')} y = Gather(item, i)", "string[N] ids", spec=WITH_OOV)
