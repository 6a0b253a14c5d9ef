"""One user against many candidates, beside ONNX Runtime on the whole graph with the user repeated.

The model is DIN, with target attention over the user's history. It is scored in process, and then
through Triton, where the peer is ONNX Runtime in the same Python backend.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from loadtests.bench.named import Din, export
from loadtests.bench.rounds import Seconds, interleave, print_markdown, processor, ratio
from loadtests.bench.triton_load import ClosedLoopClient, served
from serving.convert.named.pipeline import convert_graph, read_graph_source
from serving.convert.spec import InputSettings, Spec
from serving.protocol.named import NamedSignature, Tensors
from serving.protocol.packed import DELTA
from serving.repository.config import model_config
from serving.repository.layout import BACKEND_FILE, CONFIG
from serving.scoring.engine import Engine
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

CANDIDATES, REQUESTS, ROUNDS, BURST_SECONDS = 500, 64, 21, 0.25
SHARED = ("user", "items", "categories")
OURS, PEER, OUTPUT = "ours", "peer", "p"

_PEER_BACKEND = """\
import pathlib

import triton_python_backend_utils as pb_utils

from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session


class TritonPythonModel:
    def initialize(self, args):
        graph = pathlib.Path(__file__).with_name("model.onnx")
        self._session = open_session(graph, 1, [CPU_PROVIDER])

    def execute(self, requests):
        return [self._answer(request) for request in requests]

    def _answer(self, request):
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        arrays = {name: a[:, 0] if a.shape[1] == 1 else a for name, a in arrays.items()}
        (scores,) = self._session.run(["p"], arrays)
        return pb_utils.InferenceResponse([pb_utils.Tensor("p", scores)])
"""


def _in_process(graph: Path, engine: Engine, calls: list[Tensors]) -> dict[str, Seconds]:
    assert engine.named is not None
    session = open_session(graph, 1, [CPU_PROVIDER])
    repeated = list(map(engine.named.signature.repeated, calls))
    for call, request in zip(calls[:8], repeated, strict=False):
        (expected,) = session.run([OUTPUT], request)
        np.testing.assert_allclose(engine.infer(call)[OUTPUT], expected, atol=1e-5)
    contenders: dict[str, Callable[[int], object]] = {
        "shared": lambda number: engine.infer(calls[number % REQUESTS]),
        "repeated": lambda number: engine.infer(repeated[number % REQUESTS]),
        PEER: lambda number: session.run([OUTPUT], repeated[number % REQUESTS]),
    }
    return interleave(contenders, 8, ROUNDS)


def _publish_peer(graph: Path, signature: NamedSignature, model: Path) -> None:
    (model / "1").mkdir(parents=True)
    shutil.copyfile(graph, model / "1" / "model.onnx")
    (model / "1" / BACKEND_FILE).write_text(_PEER_BACKEND)
    batched = NamedSignature(signature.inputs, signature.outputs, batched=True)
    (model / CONFIG).write_text(model_config(batched.on_wire().without_output(DELTA)))


def _through_triton(
    repository: Path, signature: NamedSignature, calls: list[Tensors]
) -> tuple[dict[str, Seconds], dict[str, int]]:
    """Return the seconds and the bytes of a request, for one gRPC client."""
    calls = [{name: signature.to_wire(array) for name, array in call.items()} for call in calls]
    repeated = list(map(signature.repeated, calls))
    with served(repository) as (_, channel):
        clients = {
            "shared": ClosedLoopClient(channel, OURS, calls, OUTPUT),
            "repeated": ClosedLoopClient(channel, OURS, repeated, OUTPUT),
            PEER: ClosedLoopClient(channel, PEER, repeated, OUTPUT),
        }
        for client in clients.values():
            expected = clients[PEER].first_scores()
            np.testing.assert_allclose(client.first_scores(), expected, atol=1e-5)
        rounds = [
            [client.burst(1, BURST_SECONDS).seconds_per_request for client in clients.values()]
            for _ in range(ROUNDS + 1)
        ]
    seconds = dict(zip(clients, np.array(rounds[1:]).T, strict=True))
    return seconds, {name: client.request_bytes for name, client in clients.items()}


def _lines(place: str, seconds: dict[str, Seconds], sizes: dict[str, int]) -> Iterator[list[str]]:
    for name, label in (("shared", "user given once"), ("repeated", "user in every row")):
        size = f"{sizes[name]:,}" if sizes else ""
        milliseconds = f"{np.median(seconds[name]) * 1e3:.1f}"
        yield [f"{place}, {label}", size, milliseconds, ratio(seconds[name], seconds[PEER])]


def _compare(folder: Path) -> Iterator[list[str]]:
    graph, repository = folder / "din.onnx", folder / "repo"
    export(Din(), graph)
    spec = Spec(inputs={name: InputSettings(shared=True) for name in SHARED})
    converted = convert_graph(read_graph_source(graph, spec), spec, repository, OURS)
    signature, rng = converted.info.signature, np.random.default_rng(0)
    calls = [signature.as_shared_call(Din.request(rng, CANDIDATES)) for _ in range(REQUESTS)]
    yield from _lines("in process", _in_process(graph, Engine.load(converted.folder), calls), {})
    _publish_peer(graph, signature, repository / PEER)
    yield from _lines("through Triton", *_through_triton(repository, signature, calls))


def main() -> None:
    print(processor())
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="ctrserve-bench-") as name:
        headings = ["call", "bytes a request", "ms a request", "vs ONNX Runtime"]
        print_markdown(headings, _compare(Path(name)))


if __name__ == "__main__":
    main()
