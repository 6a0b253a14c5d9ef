"""Closed-loop gRPC clients for benchmarks. Requests are encoded beforehand, to spare the cores."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from embedding_backend.base.arrays import Array, Floats
from loadtests.bench.rounds import Seconds
from serving.protocol.access import ADMIN_HEADER, key_headers
from serving.protocol.packed import IDS, SCORE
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


def _encode(model: str, tensors: dict[str, Array], output: str) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model, outputs=[{"name": output}])
    for name, array in tensors.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        raw = serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()
        request.raw_input_contents.append(raw)
    encoded: bytes = request.SerializeToString()
    return encoded


class ClosedLoopClient:
    """A client that sends one model a list of requests, over and over."""

    def __init__(
        self,
        channel: grpc.Channel,
        model: str,
        requests: Sequence[dict[str, Array]],
        output: str = SCORE,
        encode: Callable[[str, dict[str, Array], str], bytes] = _encode,
    ) -> None:
        self._call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        self._encoded = [encode(model, tensors, output) for tensors in requests]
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


class SharedRegion:
    """System shared memory that holds a packed model's requests, and has room for their scores."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._used_bytes = 0
        self._score_slices: list[slice] = []

    def encode(self, model: str, tensors: dict[str, Array], output: str) -> bytes:
        """Copy a request's tensors into the region, and encode a request that points to them."""
        request = service_pb2.ModelInferRequest(model_name=model)
        for name, array in tensors.items():
            datatype = np_to_triton_dtype(array.dtype)
            self._place(request.inputs.add(name=name, datatype=datatype, shape=array.shape), array)
        scores = self._place(request.outputs.add(name=output), _no_scores(tensors))
        self._score_slices.append(scores)
        encoded: bytes = request.SerializeToString()
        return encoded

    def scores(self) -> list[Floats]:
        """Return each request's latest scores [B, 1], which are NaN until it has been answered."""
        assert self._memory.buf is not None
        copies = [bytes(self._memory.buf[place]) for place in self._score_slices]
        return [np.frombuffer(copy, np.float32).reshape(-1, 1) for copy in copies]

    def _place(self, tensor: Any, array: Array) -> slice:
        """Append an array to the region, and point one of a request's tensors to it."""
        assert self._memory.buf is not None
        place = slice(self._used_bytes, self._used_bytes + array.nbytes)
        self._memory.buf[place] = array.tobytes()
        self._used_bytes = place.stop
        tensor.parameters["shared_memory_region"].string_param = self._memory.name
        tensor.parameters["shared_memory_offset"].int64_param = place.start
        tensor.parameters["shared_memory_byte_size"].int64_param = array.nbytes
        return place


@contextlib.contextmanager
def shared_region(
    channel: grpc.Channel, admin_key: str | None, requests: Sequence[dict[str, Array]]
) -> Iterator[SharedRegion]:
    """Make a region that is large enough for `requests`, and register it with the server.

    It stays registered, since Triton refuses to let go of it for a moment after the last reply.
    """
    size = sum(array.nbytes for own in requests for array in (*own.values(), _no_scores(own)))
    server = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    headers = tuple(key_headers(ADMIN_HEADER, admin_key, "grpc").items())
    with contextlib.ExitStack() as stack:
        memory = stack.enter_context(contextlib.closing(SharedMemory(create=True, size=size)))
        stack.callback(memory.unlink)
        register = service_pb2.SystemSharedMemoryRegisterRequest(
            name=memory.name, key=f"/{memory.name}", byte_size=size
        )
        server.SystemSharedMemoryRegister(register, metadata=headers)
        yield SharedRegion(memory)


def _no_scores(request: dict[str, Array]) -> Floats:
    return np.full(len(request[IDS]), np.nan, np.float32)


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
