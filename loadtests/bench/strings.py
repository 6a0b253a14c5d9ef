"""What strings cost a real Triton: the time for each, and a large vocabulary's part in a start."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import grpc
import numpy as np
import psutil
from onnx import TensorProto, helper

from embedding_backend.base.arrays import Array, Int64s
from loadtests.bench.rounds import Seconds, print_markdown, processor, ratio
from loadtests.bench.triton_load import ClosedLoopClient, served
from loadtests.fixtures.traces import raw_ids, zipf_rows
from serving.convert.graph import Builder
from serving.convert.named.pipeline import convert_graph, read_graph_source
from serving.convert.spec import InputSettings, Spec
from serving.protocol.packed import SCORE
from serving.repository.encodings import HashKind
from serving.repository.layout import CONFIG

ROUNDS, ROUND_REQUESTS, STARTS = 9, 256, 5
FIELDS, ROWS, REQUESTS, TOKENS, WIDTH = 26, 256, 64, 200_000, 4
SMALL_VOCABULARY, LARGE_VOCABULARY = 1000, 50_000_000
NAMES = [f"C{number}" for number in range(FIELDS)]
HASHES: tuple[HashKind, ...] = ("farmhash64", "murmur3", "hex")

_CHUNK_TOKENS = 1 << 20
# The peer, which only turns strings into ids. Sent ids, it only reads them.
_DICT_MODEL = """\
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.ids = {{
            path.stem: {{token: number for number, token in enumerate(path.read_bytes().split())}}
            for path in Path({folder!r}).glob("*.txt")
        }}

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        for tensor in request.inputs():
            ids = tensor.as_numpy()
            if ids.dtype == object:
                get = self.ids[tensor.name()].get
                ids = np.array([get(token, 0) for token in ids.ravel().tolist()])
        score = np.zeros((len(ids), 1), np.float32)
        return pb_utils.InferenceResponse([pb_utils.Tensor({score!r}, score)])
"""


def _tokens(numbers: Int64s) -> Array:
    """Give each number its own 16 hexadecimal digits."""
    return np.frombuffer(raw_ids(numbers).tobytes().hex().encode(), "S16").reshape(numbers.shape)


def _write_vocabulary(path: Path, count: int) -> InputSettings:
    with path.open("wb") as file:
        for first in range(0, count, _CHUNK_TOKENS):
            tokens = _tokens(np.arange(first, min(count, first + _CHUNK_TOKENS)))
            file.write(b"\n".join([*tokens.tolist(), b""]))
    return InputSettings(vocabulary=str(path), oov=0)


def _publish(repository: Path, name: str, inputs: Mapping[str, InputSettings]) -> None:
    """Convert a model that does little but look each input up, modulo its table's rows."""
    graph, rng = Builder(), np.random.default_rng(0)
    rows = [
        graph.op(
            "Gather", rng.random((TOKENS, WIDTH), np.float32), graph.op("Mod", n, np.array(TOKENS))
        )
        for n in inputs
    ]
    graph.op("ReduceSum", graph.concat(rows), np.array([1]), output=SCORE)
    declared = [helper.make_tensor_value_info(n, TensorProto.INT64, ["batch"]) for n in inputs]
    path, spec = repository.with_name("model.onnx"), Spec(inputs=dict(inputs))
    path.write_bytes(graph.model(declared).SerializeToString())
    convert_graph(read_graph_source(path, spec), spec, repository, name)


def _publish_peer(repository: Path, name: str, like: str) -> None:
    """Write the peer, with the inputs of the model `like`."""
    (repository / name / "1").mkdir(parents=True)
    (repository / name / CONFIG).write_text((repository / like / CONFIG).read_text())
    source = _DICT_MODEL.format(folder=str(repository.parent), score=SCORE)
    (repository / name / "1/model.py").write_text(source)


def _clients(channel: grpc.Channel) -> dict[str, ClosedLoopClient]:
    """Make a client for each model. They all send the same tokens, as strings or as ids."""
    drawn = zipf_rows(np.random.default_rng(0), TOKENS, (REQUESTS, FIELDS, ROWS, 1))
    ids, strings = (
        [dict(zip(NAMES, request, strict=True)) for request in values]
        for values in (drawn, _tokens(drawn).astype(object))
    )
    clients = {name: ClosedLoopClient(channel, name, ids) for name in ("ids", "peer-ids")}
    for name in ("vocabulary", *HASHES, "peer"):
        clients[name] = ClosedLoopClient(channel, name, strings)
    if not np.array_equal(clients["ids"].first_scores(), clients["vocabulary"].first_scores()):
        sys.exit("strings give other scores than their ids do")
    return clients


def _server_seconds(clients: Mapping[str, ClosedLoopClient]) -> dict[str, Seconds]:
    """Return the CPU time that Triton and its backends spend on a request, in every round."""
    processes = psutil.Process().children(recursive=True)

    def spent() -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in processes))

    seconds: dict[str, list[float]] = {name: [] for name in clients}
    for _ in range(ROUNDS + 1):  # The first warms up.
        for name, client in clients.items():
            before = spent()
            for _ in range(ROUND_REQUESTS):
                client.send()
            seconds[name].append((spent() - before) / ROUND_REQUESTS)
    return {name: np.array(own[1:]) for name, own in seconds.items()}


def time_per_string(folder: Path) -> Iterator[Sequence[object]]:
    """Yield what each encoding adds to the server's CPU time, over sending the ids."""
    repository = folder / "repository"
    _publish(repository, "ids", dict.fromkeys(NAMES, InputSettings()))
    _publish(
        repository, "vocabulary", {n: _write_vocabulary(folder / f"{n}.txt", TOKENS) for n in NAMES}
    )
    for kind in HASHES:
        _publish(repository, kind, dict.fromkeys(NAMES, InputSettings(hash=kind, buckets=TOKENS)))
    _publish_peer(repository, "peer-ids", like="ids")
    _publish_peer(repository, "peer", like="vocabulary")
    with served(repository) as (_, channel):
        seconds = _server_seconds(_clients(channel))
    added = {name: seconds[name] - seconds["ids"] for name in ("vocabulary", *HASHES)}
    peer = seconds["peer"] - seconds["peer-ids"]
    for name, own in (added | {"a Python model with dicts": peer}).items():
        low, middle, high = np.percentile(own, [25, 50, 75]) * 1e6 / (FIELDS * ROWS)
        yield name, f"{middle:.3f} ({low:.3f}-{high:.3f})", ratio(own, peer)


def _start_cold(repository: Path, request: dict[str, Array]) -> float:
    """Return the seconds from starting a server, its model on disk only, to its first reply."""
    for path in filter(Path.is_file, repository.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    with served(repository) as (_, channel):
        ClosedLoopClient(channel, "m", [request]).send()
        return time.perf_counter() - started


def time_to_start(folder: Path) -> Iterator[Sequence[object]]:
    """Yield the time to start a model with ids, with a small vocabulary and with a large one."""
    cases = {}
    for count in (0, SMALL_VOCABULARY, LARGE_VOCABULARY):
        settings = _write_vocabulary(folder / "tokens", count) if count else InputSettings()
        _publish(folder / str(count), "m", {NAMES[0]: settings})
        ids = np.random.default_rng(0).integers(count or TOKENS, size=(ROWS, 1))
        cases[count] = {NAMES[0]: _tokens(ids).astype(object) if count else ids}
    seconds = np.array(
        [
            [_start_cold(folder / str(count), request) for count, request in cases.items()]
            for _ in range(STARTS)
        ]
    )
    for count, own in zip(cases, seconds.T, strict=True):
        size = sum(path.stat().st_size for path in (folder / str(count)).rglob("*.tokens"))
        added = np.median(own - seconds[:, 0])
        yield f"{count:,}", f"{size / 1e6:,.0f}", f"{np.median(own):.2f}", f"{added:+.2f}"


def main() -> None:
    print(f"Strings on {processor()}: gRPC, one client, {ROWS} rows of {FIELDS} strings.")
    with tempfile.TemporaryDirectory(prefix="ctrserve-bench-") as name:
        print_markdown(("encoding", "CPU µs a string", "vs dicts"), time_per_string(Path(name)))
        headings = ("tokens", "file, MB", "first reply, s", "vs ids, s")
        print_markdown(headings, time_to_start(Path(name)))


if __name__ == "__main__":
    main()
