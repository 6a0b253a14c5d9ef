"""A client for a ctrserve model, over gRPC or HTTP. It always sends binary tensors."""

import math
import os
import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from tritonclient.utils import InferenceServerException

from embedding_backend.base.arrays import Array, Floats, Int32s
from embedding_backend.base.errors import Error, InputError
from serving.protocol import access, packed
from serving.protocol.named import NamedSignature, rows_of
from serving.protocol.options import reply_rows
from serving.protocol.settings import config_parameters
from serving.protocol.signature import Signature, datatype_of
from serving.protocol.values import as_datatype

TIMEOUT_SECONDS = 60.0
RETRIES = 3
REQUEST_BYTES = 48 << 20  # newer Tritons refuse an HTTP request of 64 MiB

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_HTTP_STATUSES = {"400": "INVALID_ARGUMENT", "404": "NOT_FOUND", "503": "UNAVAILABLE"}
_NO_KEY = "is restricted, expecting header"  # over gRPC, Triton gives this a retryable status
# Triton says this when a backend has died, and while its model is loaded again.
_MODEL_DOWN = re.compile(r"Stub process .* is not healthy|has no available versions")
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),  # by default it grows to two minutes
]

_Tensors = dict[str, Array]


class ServerError(Error):
    """The server refused a request or could not be reached. `status` is a gRPC status name."""

    def __init__(self, message: str, status: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class _Description:
    """What the server says about the model."""

    config: dict[str, Any]  # Triton's, as JSON
    signature: Signature
    named: NamedSignature | None  # None for a packed model


class Client:
    """A connection to one model on the server at HOST:PORT. Over HTTP, use one client per thread.

    Each attempt may take `timeout` seconds. Only UNAVAILABLE, which an overloaded or restarting
    server or model gives, is tried again: `retries` times, after growing random pauses. `api_key`
    and `tls_ca` default to CTRSERVE_API_KEY and CTRSERVE_TLS_CA; the latter turns on TLS for gRPC.
    With a `version`, only that one answers, and it must be served.
    """

    def __init__(
        self,
        url: str,
        model: str,
        protocol: str = "grpc",
        *,
        version: int | str | None = None,
        timeout: float = TIMEOUT_SECONDS,
        retries: int = RETRIES,
        api_key: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
    ) -> None:
        self._url = url.removeprefix("http://").rstrip("/")
        self._model, self._protocol = model, protocol
        self._retries = retries
        host, _, port = self._url.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
            raise InputError(f"the server's address must be HOST:PORT, not {url!r}")
        if not model or "/" in model:
            raise InputError(f"{model!r} cannot name a model")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        if type(retries) is not int or retries < 0:
            raise InputError(f"retries must be a whole number from 0 up, not {retries!r}")
        if version is not None and not (str(version).isascii() and str(version).isdecimal()):
            raise InputError(f"version must be a whole number or None, not {version!r}")
        key = access.read_key(access.API_KEY) if api_key is None else api_key
        key = None if key is None else access.checked_key(key, "api_key")
        self._options: dict[str, Any] = {
            "headers": access.key_headers(access.API_HEADER, key, protocol),
            "model_version": "" if version is None else str(int(version)),
        }
        self._api: Any
        if protocol == "grpc":
            import grpc
            import tritonclient.grpc

            roots = access.trusted_roots(None if tls_ca is None else Path(tls_ca))
            credentials = None if roots is None else grpc.ssl_channel_credentials(roots)
            self._api = tritonclient.grpc
            self._client = self._api.InferenceServerClient(
                self._url, creds=credentials, channel_args=_CHANNEL_OPTIONS
            )
            self._options["client_timeout"] = timeout
        elif protocol == "http":
            import tritonclient.http

            if tls_ca is not None:
                raise InputError("tls_ca needs the grpc protocol: the server has no TLS for HTTP")
            self._api = tritonclient.http
            self._client = self._api.InferenceServerClient(
                self._url, connection_timeout=timeout, network_timeout=timeout
            )
        else:
            raise InputError(f'protocol must be "grpc" or "http", not {protocol!r}')
        self._description: _Description | None = None

    def infer(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return the model's outputs by name, for the same inputs as `Engine.infer`.

        A batch that is too large for one request is sent as several, unless the model is unbatched.
        """
        description = self._describe()
        if description.named is None:
            output = self.predict_with(packed.from_mapping(inputs), ())[0]
            return {packed.main_output(description.signature): output}
        return self.infer_with(inputs, ())

    def infer_with(self, inputs: Mapping[str, ArrayLike], extras: Sequence[str]) -> _Tensors:
        """Return what `infer` does for a named model, and those of our outputs in `extras`.

        This is internal. DELTA has a row for each request that was sent, with the counts that
        `packed.COUNT_IDS` describes. Our outputs are under the names that `own_output` gives them.
        """
        named, declared = self.named_signature(), self._describe().signature.outputs
        assert named is not None
        tensors = {name: named.to_wire(array) for name, array in named.check(inputs).items()}
        ours = [name for name in map(named.own_output, extras) if name in declared]
        wanted = [*(tensor.name for tensor in named.outputs), *ours]
        parameters = {packed.COUNT_IDS: True} if packed.DELTA in extras else {}

        def send(part: _Tensors) -> list[Array]:
            return self._send(part, wanted, parameters)

        arrays = self._in_parts(tensors, rows_of(tensors), send) if named.batched else send(tensors)
        outputs = dict(zip(wanted, arrays, strict=True))
        for tensor in named.outputs:
            array = named.from_wire(tensor, outputs[tensor.name])
            outputs[tensor.name] = as_datatype(array, tensor.datatype, tensor.name)
        return outputs

    def named_signature(self) -> NamedSignature | None:
        """Return a named model's signature, or None for a packed model. This is internal."""
        return self._describe().named

    def predict(
        self,
        dense: ArrayLike | None,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        shared_dense: ArrayLike | None = None,
        shared_ids: ArrayLike | None = None,
        shared_lengths: ArrayLike | None = None,
    ) -> Floats:
        """Return click probabilities [B, 1], for the same arguments as `Engine.predict`.

        A model with no dense part returns its pooled vectors, [B, sum of widths]. A batch that is
        too large for one request is sent as several, between which the model may be updated.
        """
        given = packed.by_name(dense, ids, lengths, shared_dense, shared_ids, shared_lengths)
        return self.predict_with(given, ())[0]

    def predict_flagged(
        self,
        dense: ArrayLike | None,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        shared_dense: ArrayLike | None = None,
        shared_ids: ArrayLike | None = None,
        shared_lengths: ArrayLike | None = None,
    ) -> tuple[Floats, Int32s]:
        """Return what `predict` does, and how many of each row's ids were defaulted, int32 [B, 1].

        An id is defaulted when the store cannot give its row, and only with --on-outage default.
        """
        given = packed.by_name(dense, ids, lengths, shared_dense, shared_ids, shared_lengths)
        scores, extras = self.predict_with(given, [packed.DEFAULTED])
        return scores, extras.get(packed.DEFAULTED, np.zeros((len(scores), 1), np.int32))

    def predict_with(
        self, given: Mapping[str, ArrayLike], extras: Sequence[str]
    ) -> tuple[Floats, _Tensors]:
        """Return what `predict` does, and by name those outputs in `extras` that the model has.

        This is internal. `given` comes from `packed.by_name`, and DELTA comes with the counts that
        `packed.COUNT_IDS` describes.
        """
        if self._describe().named is not None:
            raise InputError(packed.NOT_PACKED)
        signature = self._describe().signature
        per_row, shared = packed.to_wire(given, signature)
        declared = [name for name in extras if name in signature.outputs]
        wanted = [packed.main_output(signature), *declared]
        if all(array.shape[:1] == (0,) for array in per_row.values()):
            outputs = self._infer_no_rows(per_row, shared, wanted)
        else:
            outputs = self._infer_in_parts(per_row, shared, wanted)
        return outputs[0], dict(zip(declared, outputs[1:], strict=True))

    def max_rows(self) -> int:
        """Return the most rows that the model takes in one request."""
        description = self._describe()
        if description.named is None:
            signature = description.signature
            row_bytes = signature.outputs[packed.main_output(signature)].row_bytes
        else:
            row_bytes = description.named.reply_row_bytes
        most = int(description.config.get("max_batch_size", 0))  # 0 if the model is unbatched
        return min(most, reply_rows(row_bytes, self.parameters()))

    def dense_features(self) -> int:
        """Return how many dense values a row has."""
        return packed.dense_features(self._describe().signature)

    def parameters(self) -> dict[str, str]:
        """Return the parameters in the model's config."""
        return config_parameters(self._describe().config)

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()

    def _describe(self) -> _Description:
        """Return the model's description, which is asked of the server only once."""
        if self._description is None:
            if self._protocol == "grpc":
                config = self._call("get_model_config", as_json=True)["config"]
            else:
                config = self._call("get_model_config")
            named = NamedSignature.from_parameters(config_parameters(config))
            self._description = _Description(config, Signature.from_config(config), named)
        return self._description

    def _infer_no_rows(
        self, per_row: _Tensors, shared: _Tensors, outputs: Sequence[str]
    ) -> list[Array]:
        """Return empty outputs. Triton takes no empty batch, so it checks a row of zeros."""
        zeros = {name: np.zeros((1, *a.shape[1:]), a.dtype) for name, a in per_row.items()}
        return [output[:0] for output in self._infer(zeros, shared, outputs)]

    def _infer_in_parts(
        self, per_row: _Tensors, shared: _Tensors, outputs: Sequence[str]
    ) -> list[Array]:
        ids = per_row[packed.IDS]
        rows = len(ids) if ids.ndim == 2 else 0
        return self._in_parts(per_row, rows, lambda part: self._infer(part, shared, outputs))

    def _in_parts(
        self, per_row: _Tensors, rows: int, send: Callable[[_Tensors], list[Array]]
    ) -> list[Array]:
        """Send a batch in as many requests as it needs, and return the outputs in order."""
        size = sum(map(_wire_bytes, per_row.values()))
        step = max(1, min(self.max_rows(), REQUEST_BYTES * rows // max(1, size)))
        if rows <= step:
            return send(per_row)
        for name, array in per_row.items():
            if array.shape[:1] != (rows,):
                raise InputError(f"{name}: its shape is {list(array.shape)}; ids has {rows} rows")
        parts = []
        for start in range(0, rows, step):
            try:
                part = {name: array[start : start + step] for name, array in per_row.items()}
                parts.append(send(part))
            except ServerError as error:
                if not start or error.status != "INVALID_ARGUMENT":
                    raise
                raise ServerError(f"{error} (counting from row {start})", error.status) from error
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _infer(self, per_row: _Tensors, shared: _Tensors, outputs: Sequence[str]) -> list[Array]:
        """Send one request to a packed model, and return the outputs in order."""
        ids = per_row[packed.IDS]
        rows = max(1, len(ids)) if ids.ndim else 1  # The server refuses the other shapes.
        padded = {name: packed.padded_to_rows(array, rows) for name, array in shared.items()}
        parameters = {packed.count_parameter(name): array.size for name, array in shared.items()}
        if packed.DELTA in outputs:
            parameters[packed.COUNT_IDS] = True
        return self._send(per_row | padded, outputs, parameters)

    def _send(
        self, tensors: _Tensors, outputs: Sequence[str], parameters: Mapping[str, object]
    ) -> list[Array]:
        inputs = []
        for name, array in tensors.items():
            tensor = self._api.InferInput(name, list(array.shape), datatype_of(array))
            tensor.set_data_from_numpy(array)
            inputs.append(tensor)
        wanted = list(map(self._api.InferRequestedOutput, outputs))
        reply = self._call("infer", inputs=inputs, outputs=wanted, parameters=parameters or None)
        return [np.array(reply.as_numpy(name)) for name in outputs]

    def _call(self, method: str, **arguments: Any) -> Any:
        """Call a method of Triton's client, and try again while the server is UNAVAILABLE."""
        pause = _FIRST_PAUSE_SECONDS
        for _ in range(self._retries):
            try:
                return self._attempt(method, arguments)
            except ServerError as error:
                if error.status != "UNAVAILABLE":
                    raise
            # The pause is random, so that clients refused together do not come back together.
            time.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return self._attempt(method, arguments)

    def _attempt(self, method: str, arguments: dict[str, Any]) -> Any:
        """Call a method of Triton's client once, and turn any failure into a `ServerError`."""
        # The headers are copied, since Triton's client adds its own to them.
        options = self._options | {"headers": dict(self._options["headers"])}
        try:
            return getattr(self._client, method)(self._model, **arguments, **options)
        except InferenceServerException as error:
            if _NO_KEY in error.message():
                raise ServerError(
                    f"{self._url}: the API key is missing or wrong; set {access.API_KEY}",
                    "UNAUTHENTICATED",
                ) from error
            status = str(error.status()).removeprefix("StatusCode.")
            if status.isdigit():
                status = _HTTP_STATUSES.get(status, "INTERNAL")
            if _MODEL_DOWN.search(error.message()):
                status = "UNAVAILABLE"
            raise ServerError(f"{self._url}: {error.message()}", status) from error
        except TimeoutError as error:
            raise ServerError(f"{self._url}: no reply in time", "DEADLINE_EXCEEDED") from error
        except (OSError, HTTPException) as error:
            raise ServerError(
                f"no {self._protocol} server answers at {self._url}: {error}", "UNAVAILABLE"
            ) from error


def _wire_bytes(array: Array) -> int:
    """Return an array's size in a request, in which each string follows its length."""
    if array.dtype != object:
        return array.nbytes
    return sum(4 + len(text.encode()) for text in array.flat)
