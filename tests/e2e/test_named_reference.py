"""The reference graphs give their libraries' outputs, in process and through plain tritonclient."""

import os
from dataclasses import dataclass

import numpy as np
import pytest

from embedding_backend import InputError
from serving import Client, Engine
from serving.convert.named.pipeline import convert_graph, read_graph_source
from serving.convert.spec import Spec
from tests.support.plain import plain_infer
from tests.support.servers import serve

REFUSED = {"max_norm": "writes into a copy of its table item.1"}
UNBATCHED = ("false_batch_label", "fixed_batch", "quantised_dynamic", "EmbeddingBag", "EBC")
TOLERANCES = {"fp16": 2e-3}
SERVED = (
    *("awkward_names", "dynamic_sequence", "false_batch_label", "int32_ids", "string_ids"),
    *("tied_table", "fuxictr_DeepFM", "rechub_DIN", "torchrec_EBC_weighted"),
)


@dataclass(frozen=True)
class Case:
    inputs: dict
    expected: np.ndarray
    batched: bool
    tolerance: float

    def check(self, outputs):
        (output,) = outputs.values()
        assert output.shape == self.expected.shape
        np.testing.assert_allclose(output, self.expected, atol=self.tolerance, rtol=0)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("reference")


@pytest.fixture(scope="module")
def cases(reference_data, repository):
    found = {}
    for path in sorted(reference_data.glob("*/*/model*.onnx")):
        name = path.parent.name + path.stem.removeprefix("model")
        source = read_graph_source(path, Spec())
        if name in REFUSED:
            with pytest.raises(InputError, match=REFUSED[name]):
                convert_graph(source, Spec(), repository, name)
            continue
        converted = convert_graph(source, Spec(), repository, name)
        batched = not any(word in name for word in UNBATCHED)
        assert converted.info.signature.batched == batched, name
        assert converted.tied == (("item",) if name == "tied_table" else ()), name
        inputs = dict(np.load(path.with_name("io.npz")))
        found[name] = Case(inputs, inputs.pop("y"), batched, TOLERANCES.get(name, 1e-5))
    assert len(found) >= 50
    return found


def test_each_graph_matches_in_process(cases, repository):
    for name, case in cases.items():
        engine = Engine.load(repository / name, cache="10%")
        for _ in range(3):  # The cache fills meanwhile.
            case.check(engine.infer(case.inputs))
        assert not any(table["unknown"] for table in engine.tables.stats().values()) or (
            name == "key_to_row_map"
        )


@pytest.mark.server
def test_each_export_matches_through_triton(cases, repository, tmp_path):
    """A backend takes seconds to start, so of the libraries' graphs only some are served."""
    every = "CTRSERVE_TEST_EVERY_GRAPH" in os.environ
    for name in cases:
        if every or name in SERVED:
            (tmp_path / name).symlink_to(repository / name)
    with serve(tmp_path, "--cache=10%", "--threads=1") as server:
        for name in sorted(path.name for path in tmp_path.iterdir()):
            case = cases[name]
            wire = {
                key: (array[:, None] if case.batched and array.ndim == 1 else array)
                for key, array in case.inputs.items()
            }
            wire = {k: a.astype(object) if a.dtype.kind == "U" else a for k, a in wire.items()}
            for protocol in ("http", "grpc"):
                with Client(server.url(protocol), name, protocol) as client:
                    outputs = client.infer(case.inputs)
                case.check(outputs)
                (output,) = outputs
                plain = plain_infer(server, protocol, name, **wire).as_numpy(output)
                case.check({output: plain.reshape(case.expected.shape)})
