"""The time from ids on the host to scores on the host, for `Engine.predict` on a GPU."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.recording import Recording
from loadtests.bench.rounds import interleave, rate, ratio
from loadtests.bench.workloads import DENSE, TABLES, BenchModel
from serving import Engine
from serving.protocol import packed
from serving.protocol.options import DENSE_MODES
from serving.scoring.load_checks import TOLERANCE
from serving.scoring.onnx_cuda import CUDA_PROVIDER
from serving.training.dlrm import DenseNet, log1p_transform

HEADINGS = ("rows", "ctrserve", "p50", "p99", "rows/s", "torch's p50", "vs torch")
# For each size of request, how many are sent in a round. None is sent twice.
REQUESTS_A_ROUND = {256: 100, 8192: 8}
ROUNDS = 9
THREADS = 8  # of a staged gather

Predict = Callable[[Floats, Array], Floats]


class TorchPeer:
    """The whole DLRM in float32 torch, with every row on the GPU, as one CUDA graph."""

    def __init__(self, gpu: Gpu, model: BenchModel, rows: int) -> None:
        self._gpu, weights = gpu, model.weights()
        net = DenseNet(DENSE, TABLES, model.bottom, model.top).requires_grad_(False)
        for own, layer in zip(
            (*net.bottom, *net.top), (*weights.bottom, *weights.top), strict=True
        ):
            own.load_state_dict(
                {"weight": torch.tensor(layer.weight), "bias": torch.tensor(layer.bias)}
            )
        joined = np.concatenate([chunk.rows for n in range(TABLES) for chunk in model.chunks(n)])
        with gpu.active():
            self._dense = gpu.pinned(rows * DENSE, torch.float32).view(rows, DENSE)
            self._ids = gpu.pinned(rows * TABLES, torch.int64).view(rows, TABLES)
            self._scores = gpu.pinned(rows, torch.float32).view(rows, 1)
            self._net, self._table = net.to(gpu.device), torch.from_numpy(joined).to(gpu.device)
            self._first_rows = model.rows * torch.arange(TABLES, device=gpu.device)
        self._graph = Recording(gpu, self._launch, graphs=True)

    def predict(self, dense: Floats, ids: Array) -> Floats:
        self._dense.numpy()[:], self._ids.numpy()[:] = dense, ids
        with self._gpu.active():
            self._graph.run()
            self._gpu.synchronize()
        return self._scores.numpy().copy()

    def _launch(self) -> None:
        dense, ids = (t.to(self._gpu.device, non_blocking=True) for t in (self._dense, self._ids))
        vectors = torch.nn.functional.embedding(ids + self._first_rows, self._table)
        logits = self._net(log1p_transform(dense), vectors.flatten(1))
        self._scores.copy_(logits.sigmoid(), non_blocking=True)


def configurations() -> dict[str, dict[str, Any]]:
    """Name the options of `Engine.load` with which this machine can serve the model."""
    compiled = {"cache": "10%", "dense_executor": "compiled"}
    options: dict[str, dict[str, Any]] = {
        "compiled, 10% cached": compiled,
        "the same, with large pages": compiled | {"large_pages": True},
        "the same, staged": compiled | {"misses": "staged", "threads": THREADS},
        "compiled, every row cached": compiled | {"cache": "100%"},
    }
    if CUDA_PROVIDER in onnxruntime.get_available_providers():
        for mode in DENSE_MODES:
            options[f"ONNX Runtime, {mode}, 10% cached"] = {"cache": "10%", "dense_mode": mode}
    return options


def latency(model: BenchModel, repository: Path) -> Iterator[Sequence[object]]:
    """Yield the report's rows, one for each configuration and size of request."""
    folder = model.publish(repository, "model")
    # The first half of each size's requests warms the cache.
    requests = {
        rows: model.requests(2 * count * (ROUNDS + 1), rows, seed=rows)
        for rows, count in REQUESTS_A_ROUND.items()
    }
    peers: dict[int, TorchPeer] = {}
    for label, options in configurations().items():
        engine = Engine.load(folder, "cuda", **options)
        assert engine.tables.gpu is not None
        for rows, own in requests.items():
            peer = peers[rows] = peers.get(rows) or TorchPeer(engine.tables.gpu, model, rows)
            for request in own[: len(own) // 2]:
                scores = _send(engine.predict, request)
            np.testing.assert_allclose(scores, _send(peer.predict, request), atol=TOLERANCE)
            yield f"{rows:,}", label, *_race(engine.predict, peer.predict, own[len(own) // 2 :])


def _race(ours: Predict, peer: Predict, requests: Sequence[Mapping[str, Array]]) -> list[str]:
    """Time both in interleaved rounds, and return the figures under `HEADINGS`."""
    rows, count = len(requests[0][packed.IDS]), len(requests) // (ROUNDS + 1)
    latencies: dict[str, list[float]] = {"ours": [], "peer": []}

    def timed(name: str, predict: Predict) -> Callable[[int], None]:
        def send(number: int) -> None:
            start = time.perf_counter()
            _send(predict, requests[number])
            latencies[name].append(time.perf_counter() - start)

        return send

    seconds = interleave({"ours": timed("ours", ours), "peer": timed("peer", peer)}, count, ROUNDS)
    p50, p99 = np.percentile(latencies["ours"][count:], [50, 99]) * 1e6
    return [
        f"{p50:,.0f} µs",
        f"{p99:,.0f} µs",
        rate(rows, seconds["ours"]),
        f"{np.median(latencies['peer'][count:]) * 1e6:,.0f} µs",
        ratio(seconds["ours"], seconds["peer"]),
    ]


def _send(predict: Predict, request: Mapping[str, Array]) -> Floats:
    return predict(request[packed.DENSE], request[packed.IDS])
