"""A shared call scores exactly as the same rows broadcast."""

import numpy as np
import onnx
import pytest

from embedding_backend import InputError
from serving import Engine
from serving.convert.spec import read_spec
from tests.support.batches import checked, score_together
from tests.support.dlrm import FEATURES, shared_call
from tests.support.sharing import SHARES, model, publish


@pytest.mark.parametrize(("features", "dense"), SHARES)
@pytest.mark.parametrize("kind", ["dot", "dot_itself", "cat", "cross", "own graph"])
def test_shared_calls_alone_joined_and_mixed(tmp_path, kind, features, dense):
    dlrm, rng = model(kind, features, dense), np.random.default_rng(0)
    engine = Engine.load(publish(dlrm, kind, tmp_path))
    calls = [shared_call(dlrm, rng, rows, ragged=rows == 9) for rows in (1, 9, 600, 500)]
    expected = [dlrm.scores(*rows) for rows, _, _ in calls]
    for (rows, own, shared), scores in zip(calls, expected, strict=True):
        np.testing.assert_allclose(engine.predict(*own, **shared), scores, atol=2e-6)
        np.testing.assert_allclose(engine.predict(*rows), scores, atol=2e-6)
    prepared = [checked(engine, *own, shared) for _, own, shared in calls]
    for requests in (prepared, [checked(engine, *calls[0][0]), *prepared[1:]]):
        joined = np.concatenate(score_together(engine, requests))
        np.testing.assert_allclose(joined, np.concatenate(expected), atol=2e-6)


@pytest.mark.parametrize("kind", ["dot", "own graph"])
def test_shared_features_are_looked_up_once_and_the_bottom_mlp_runs_once(tmp_path, kind):
    dlrm = model(kind, *SHARES[0])
    folder = publish(dlrm, kind, tmp_path)
    engine, (_, own, shared) = Engine.load(folder), shared_call(dlrm, np.random.default_rng(0), 50)
    engine.predict(*own, **shared)
    looked_up = {name: s["misses"] + s["unknown"] for name, s in engine.tables.stats().items()}
    assert looked_up == {"user": 1, "item": 50 + 3, "tags": 100}

    graph = onnx.load(folder / "dense_shared.onnx").graph
    per_row = {"embeddings", "owners"}
    for node in graph.node:
        if per_row & set(node.input):
            per_row.update(node.output)
    once = [n for n in graph.node if n.op_type == "Gemm" and n.output[0] not in per_row]
    assert len(once) >= len(dlrm.weights.bottom)


def test_the_spec_marks_what_is_shared(tmp_path):
    path = tmp_path / "spec.toml"
    path.write_text('features = [{name="a", shared=true}, {name="b"}]\n[dense]\nshared = true')
    spec = read_spec(path)
    assert (spec.shared_features, spec.shared_dense) == (("a",), True)
    path.write_text('features = [{name="a", shared="yes"}]')
    with pytest.raises(InputError, match="shared must be true or false"):
        read_spec(path)
    with pytest.raises(InputError, match="every feature is shared"):
        publish(model("dot", tuple(f.name for f in FEATURES), False), "dot", tmp_path)


def test_a_version_cannot_change_what_is_shared_and_padding_must_be_zeros(tmp_path):
    engine = Engine.load(publish(model("dot", ("user",), False), "dot", tmp_path))
    with pytest.raises(InputError, match="shares user, and callers rely on that"):
        publish(model("dot", ("item",), False), "dot", tmp_path)
    assert engine.inputs.shared.without_padding({"shared_ids": np.array([[5], [0]])}, {})[
        "shared_ids"
    ] == [5]
    with pytest.raises(InputError, match="and then only zeros"):
        engine.inputs.shared.without_padding({"shared_ids": np.array([[5], [6]])}, {})
    for count, message in (("1", "must be a whole number"), (3, "expected its 3 values once")):
        with pytest.raises(InputError, match=message):
            engine.inputs.shared.without_padding(
                {"shared_ids": np.array([[5], [0]])}, {"shared_ids_count": count}
            )
