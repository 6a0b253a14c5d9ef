"""Closed-loop gRPC clients for benchmarks. Requests are encoded beforehand, to spare the cores."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from embedding_backend.base.arrays import Array, Floats
from loadtests.bench.rounds import Seconds
from serving.protocol.packed import SCORE
from serving.protocol.settings import Settings
from serving.repository.layout import CONFIG
from serving.supervisor.ports import on_free_ports
from serving.supervisor.server import Server

_UNLIMITED_QUEUE = "dynamic_batching { default_queue_policy { } }"  # no limit, and no load shedding


@dataclass(frozen=True)
class Burst:
    """The result of a short spell of closed-loop load."""

    seconds_per_request: float  # of the whole server, so its inverse is the throughput
    latencies: Seconds


class ClosedLoopClient:
    """A client that sends one model a list of requests, over and over."""

    def __init__(
        self,
        channel: grpc.Channel,
        model: str,
        requests: Sequence[dict[str, Array]],
        output: str = SCORE,
    ) -> None:
        self._call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        self._encoded = [_encode(model, tensors, output) for tensors in requests]
        self._next = itertools.cycle(self._encoded)
        self.request_bytes = len(self._encoded[0])

    def first_scores(self) -> Floats:
        """Send the first request, and return its scores."""
        reply = service_pb2.ModelInferResponse.FromString(self._call(self._encoded[0]))
        return np.frombuffer(reply.raw_output_contents[0], np.float32)

    def send(self) -> None:
        """Send the next request, and wait for its reply."""
        self._call(next(self._next))

    def burst(self, clients: int, seconds: float) -> Burst:
        """Send from `clients` threads for `seconds`, each waiting for one reply at a time."""

        def client(_: int) -> list[float]:
            latencies: list[float] = []
            while (sent := time.perf_counter()) < start + seconds or not latencies:
                self.send()
                latencies.append(time.perf_counter() - sent)
            return latencies

        with ThreadPoolExecutor(clients) as threads:
            start = time.perf_counter()
            latencies = np.concatenate(list(threads.map(client, range(clients))))
            return Burst((time.perf_counter() - start) / len(latencies), latencies)


@contextlib.contextmanager
def served(
    repository: Path, instances: int = 1, *, unlimited_queue: bool = False
) -> Iterator[tuple[Settings, grpc.Channel]]:
    """Serve a repository on the CPU with one thread an instance, and open a channel to it.

    With `unlimited_queue`, the server queues seconds of work as the peers do, and sheds none.
    """
    if unlimited_queue:
        for config in repository.glob(f"*/{CONFIG}"):
            config.write_text(config.read_text().replace("dynamic_batching { }", _UNLIMITED_QUEUE))
    parameters = {"threads": "1"}
    settings = on_free_ports(Settings(device="cpu", instances=instances, parameters=parameters))
    address = settings.address(settings.grpc_port)
    with Server(repository, settings), grpc.insecure_channel(address) as channel:
        yield settings, channel


def _encode(model: str, tensors: dict[str, Array], output: str) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model, outputs=[{"name": output}])
    for name, array in tensors.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        raw = serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()
        request.raw_input_contents.append(raw)
    encoded: bytes = request.SerializeToString()
    return encoded
