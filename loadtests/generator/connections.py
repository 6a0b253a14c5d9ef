"""Connections over Triton's two protocols, with binary tensors, for many greenlets at once.

They use raw stubs rather than tritonclient's clients, whose gRPC one can hang locust's exit.
"""

import json
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from typing import Any, Protocol
from urllib.parse import quote

import gevent
import grpc
from geventhttpclient import HTTPClient
from google.protobuf.json_format import MessageToDict
from grpc.experimental.gevent import init_gevent
from tritonclient.grpc import service_pb2, service_pb2_grpc

from embedding_backend.base.errors import Error
from loadtests.generator.replies import InferenceReply, WrongReply
from loadtests.generator.wire import Tensors, as_bytes
from serving.protocol import access
from serving.protocol.signature import datatype_of

MAX_IN_FLIGHT = 900  # per worker; over HTTP each has a socket, and 1,024 is a common limit

_CONFIG_SECONDS = 30
_HEADER_LENGTH = "Inference-Header-Content-Length"
_NOT_AS_ASKED = "the reply is not one binary tensor for each output"


class TritonConnection(Protocol):
    """A connection to one model. A refusal, a timeout or a lost connection raises `Error`."""

    def __init__(self, url: str, model: str) -> None: ...

    def config(self) -> dict[str, Any]: ...

    def infer(
        self, request_id: str, tensors: Tensors, outputs: Sequence[str], timeout: float
    ) -> list[InferenceReply]: ...

    def close(self) -> None: ...


class HttpConnection:
    """A `TritonConnection` over HTTP, with a socket for each request in flight."""

    def __init__(self, url: str, model: str) -> None:
        self._url = url
        self._path = f"/v2/models/{quote(model, safe='')}"
        self._key_headers = _key_headers("http")
        host, _, port = url.rpartition(":")
        self._client = HTTPClient(
            host.strip("[]"),
            int(port),
            concurrency=MAX_IN_FLIGHT,
            connection_timeout=None,
            network_timeout=None,
        )

    def config(self) -> dict[str, Any]:
        body, _ = self._call("GET", "config", b"", {}, _CONFIG_SECONDS)
        try:
            return dict(json.loads(body))
        except (TypeError, ValueError) as error:
            raise Error(f"what answers at {self._url} is not Triton") from error

    def infer(
        self, request_id: str, tensors: Tensors, outputs: Sequence[str], timeout: float
    ) -> list[InferenceReply]:
        contents = {name: as_bytes(values) for name, values in tensors.items()}
        inputs = [
            {
                "name": name,
                "shape": values.shape,
                "datatype": datatype_of(values),
                "parameters": {"binary_data_size": len(contents[name])},
            }
            for name, values in tensors.items()
        ]
        wanted = [{"name": name, "parameters": {"binary_data": True}} for name in outputs]
        header = json.dumps({"id": request_id, "inputs": inputs, "outputs": wanted}).encode()
        sent = b"".join([header, *contents.values()])
        body, length = self._call("POST", "infer", sent, {_HEADER_LENGTH: len(header)}, timeout)
        parts = []
        try:
            start = int(length or len(body))  # Empty tensors need no header.
            reply = json.loads(body[:start])
            for got, _ in zip(reply["outputs"], outputs, strict=True):
                data = body[start : start + got["parameters"]["binary_data_size"]]
                start += len(data)
                shape = tuple(got["shape"])
                parts.append(InferenceReply(reply["id"], got["name"], got["datatype"], shape, data))
        except (KeyError, TypeError, ValueError) as error:
            raise WrongReply(_NOT_AS_ASKED) from error
        return parts

    def close(self) -> None:
        self._client.close()

    def _call(
        self, method: str, action: str, body: bytes, headers: dict[str, int], timeout: float
    ) -> tuple[bytes, Any]:
        """Make one request, and return the reply's body and the length of its JSON header."""
        sent = {**headers, **self._key_headers}
        try:
            with (
                gevent.Timeout(timeout, Error(f"no reply in {timeout:g} s")),
                self._client.request(method, f"{self._path}/{action}", body, sent) as reply,
            ):
                content = bytes(reply.read())
        except (OSError, HTTPException) as error:
            raise Error(f"no http server answers at {self._url}: {error}") from error
        if reply.status_code != HTTPStatus.OK:
            raise Error(f"HTTP {reply.status_code}: {content[:300].decode(errors='replace')}")
        return content, reply.get(_HEADER_LENGTH)


class GrpcConnection:
    """A `TritonConnection` over one gRPC channel."""

    def __init__(self, url: str, model: str) -> None:
        init_gevent()  # or each call would block every greenlet
        self._url, self._model = url, model
        options = {
            "grpc.max_send_message_length": -1,
            "grpc.max_receive_message_length": -1,
            "grpc.lb_policy_name": "round_robin",  # over every address of a headless Service
        }
        self._key_headers = tuple(_key_headers("grpc").items())
        if (roots := access.trusted_roots()) is None:
            self._channel = grpc.insecure_channel(url, list(options.items()))
        else:
            credentials = grpc.ssl_channel_credentials(roots)
            self._channel = grpc.secure_channel(url, credentials, list(options.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def config(self) -> dict[str, Any]:
        request = service_pb2.ModelConfigRequest(name=self._model)
        reply = self._call(self._stub.ModelConfig, request, _CONFIG_SECONDS)
        return MessageToDict(reply.config, preserving_proto_field_name=True)

    def infer(
        self, request_id: str, tensors: Tensors, outputs: Sequence[str], timeout: float
    ) -> list[InferenceReply]:
        request = service_pb2.ModelInferRequest(model_name=self._model, id=request_id)
        for name, values in tensors.items():
            request.inputs.add(name=name, datatype=datatype_of(values), shape=values.shape)
            request.raw_input_contents.append(as_bytes(values))
        for name in outputs:
            request.outputs.add(name=name)
        reply = self._call(self._stub.ModelInfer, request, timeout)
        if not len(reply.outputs) == len(reply.raw_output_contents) == len(outputs):
            raise WrongReply(_NOT_AS_ASKED)
        return [
            InferenceReply(reply.id, got.name, got.datatype, tuple(got.shape), data)
            for got, data in zip(reply.outputs, reply.raw_output_contents, strict=True)
        ]

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, request: Any, timeout: float) -> Any:
        try:
            return method(request, timeout=timeout, metadata=self._key_headers)
        except grpc.RpcError as error:
            raise Error(f"gRPC {error.code().name} at {self._url}: {error.details()}") from error


def _key_headers(protocol: str) -> dict[str, str]:
    return access.key_headers(access.API_HEADER, access.read_key(access.API_KEY), protocol)
