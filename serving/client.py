"""A client for a ctrserve model, over gRPC or HTTP. It always sends binary tensors."""

import math
import os
import random
import time
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from embedding_backend.base.arrays import Array, Floats, Int32s
from embedding_backend.base.errors import Error, InputError
from embedding_backend.base.inputs import as_floats, as_integers, folded, one_row
from serving.protocol import access
from serving.protocol.settings import DEFAULTED

TIMEOUT_SECONDS = 60.0
RETRIES = 3
REQUEST_BYTES = 48 << 20  # newer Tritons refuse an HTTP request of 64 MiB

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_HTTP_STATUSES = {"400": "INVALID_ARGUMENT", "404": "NOT_FOUND", "503": "UNAVAILABLE"}
_NO_KEY = "is restricted, expecting header"  # over gRPC, Triton gives this a retryable status
_CHANNEL = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),  # by default it grows to two minutes
]

_Given = dict[str, ArrayLike | None]


class ServerError(Error):
    """The server refused a request or could not be reached. `status` is a gRPC status name."""

    def __init__(self, message: str, status: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Scores rows on the server at HOST:PORT. Over HTTP, use one client per thread.

    Each attempt may take `timeout` seconds. Only UNAVAILABLE, which an overloaded or restarting
    server gives, is tried again: `retries` times, after growing random pauses. `api_key` and
    `tls_ca` default to CTRSERVE_API_KEY and CTRSERVE_TLS_CA; the latter turns on TLS for gRPC.
    """

    def __init__(
        self,
        url: str,
        model: str,
        protocol: str = "grpc",
        *,
        timeout: float = TIMEOUT_SECONDS,
        retries: int = RETRIES,
        api_key: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
    ) -> None:
        self._url = url.removeprefix("http://").rstrip("/")
        self._model, self._protocol, self._retries = model, protocol, retries
        host, _, port = self._url.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
            raise InputError(f"the server's address must be HOST:PORT, not {url!r}")
        if not model or "/" in model:
            raise InputError(f"{model!r} cannot name a model")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        if type(retries) is not int or retries < 0:
            raise InputError(f"retries must be a whole number from 0 up, not {retries!r}")
        key = access.read_key(access.API_KEY) if api_key is None else api_key
        key = None if key is None else access.checked_key(key, "api_key")
        self._options: dict[str, Any] = {
            "headers": access.key_headers(access.API_HEADER, key, protocol)
        }
        self._api: Any
        if protocol == "grpc":
            import grpc
            import tritonclient.grpc

            roots = access.trusted_roots(None if tls_ca is None else Path(tls_ca))
            credentials = None if roots is None else grpc.ssl_channel_credentials(roots)
            self._api = tritonclient.grpc
            self._client = self._api.InferenceServerClient(
                self._url, creds=credentials, channel_args=_CHANNEL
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
        self._config: dict[str, Any] = {}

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
        """Click probabilities [B, 1], for the same arguments as `Engine.predict`.

        A model with no dense part returns its pooled vectors, [B, sum of widths]. A batch that is
        too large for one request is sent as several, between which the model may be updated.
        """
        shared = {"dense": shared_dense, "ids": shared_ids, "lengths": shared_lengths}
        return self._predict({"ids": ids, "dense": dense, "lengths": lengths}, shared, ())[0]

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
        """What `predict` gives, and int32 [B, 1]: how many of each row's ids read a default vector
        because the store could not give their rows. Only --on-outage default allows any to."""
        shared = {"dense": shared_dense, "ids": shared_ids, "lengths": shared_lengths}
        flag = [DEFAULTED] * (DEFAULTED in self._outputs())
        scores, *flags = self._predict(
            {"ids": ids, "dense": dense, "lengths": lengths}, shared, flag
        )
        return scores, flags[0] if flags else np.zeros((len(scores), 1), np.int32)

    def max_rows(self) -> int:
        """The most rows that the model takes in one request."""
        return int(self._model_config()["max_batch_size"])

    def dense_features(self) -> int:
        """How many dense values a row has."""
        inputs = self._model_config()["input"]
        return next((int(item["dims"][0]) for item in inputs if item["name"] == "dense"), 0)

    def parameters(self) -> dict[str, str]:
        """The parameters in the model's config."""
        listed = self._model_config().get("parameters", {})
        return {key: value.get("string_value", "") for key, value in listed.items()}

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

    def _predict(self, own: _Given, given: _Given, extra: Sequence[str]) -> list[Array]:
        """The main output, and then those named in `extra`."""
        tensors = _typed(own)
        shared = {name: one_row(name, array) for name, array in _typed(given, "shared_").items()}
        if shared and "lengths" in tensors:
            tensors["own_lengths"] = tensors.pop("lengths")
        rows = len(tensors["ids"]) if tensors["ids"].ndim == 2 else 0
        size = sum(array.nbytes for array in tensors.values())
        step = max(1, min(self.max_rows(), REQUEST_BYTES * rows // max(1, size)))
        if rows <= step:
            return self._infer(tensors, shared, extra)
        for name, array in tensors.items():
            if array.shape[:1] != (rows,):
                raise InputError(f"{name}: its shape is {list(array.shape)}; ids has {rows} rows")
        parts = []
        for start in range(0, rows, step):
            try:
                part = {name: array[start : start + step] for name, array in tensors.items()}
                parts.append(self._infer(part, shared, extra))
            except ServerError as error:
                if not start or error.status != "INVALID_ARGUMENT":
                    raise
                raise ServerError(f"{error} (counting from row {start})", error.status) from error
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _infer(
        self, tensors: dict[str, Array], shared: dict[str, Array], extra: Sequence[str]
    ) -> list[Array]:
        inputs, rows = [], max((1, *tensors["ids"].shape[:1]))
        for name, array in (tensors | {n: folded(a, rows) for n, a in shared.items()}).items():
            tensor = self._api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
            tensor.set_data_from_numpy(array)
            inputs.append(tensor)
        names = ["score" if "score" in self._outputs() else "embeddings", *extra]
        outputs = list(map(self._api.InferRequestedOutput, names))
        reply = self._call("infer", inputs=inputs, outputs=outputs)
        return [np.array(reply.as_numpy(name)) for name in names]

    def _outputs(self) -> list[str]:
        return [output["name"] for output in self._model_config()["output"]]

    def _model_config(self) -> dict[str, Any]:
        if not self._config and self._protocol == "grpc":
            self._config = self._call("get_model_config", as_json=True)["config"]
        elif not self._config:
            self._config = self._call("get_model_config")
        return self._config

    def _call(self, method: str, **arguments: Any) -> Any:
        pause = _FIRST_PAUSE_SECONDS
        for _ in range(self._retries):
            try:
                return self._attempt(method, arguments)
            except ServerError as error:
                if error.status != "UNAVAILABLE":
                    raise
            # Random, so that clients that were refused together do not come back together.
            time.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return self._attempt(method, arguments)

    def _attempt(self, method: str, arguments: dict[str, Any]) -> Any:
        options = self._options | {"headers": dict(self._options["headers"])}  # it adds its own
        try:
            return getattr(self._client, method)(self._model, **arguments, **options)
        except InferenceServerException as error:
            if _NO_KEY in error.message():
                raise ServerError(
                    f"{self._url}: the API key is missing or wrong; set {access.API_KEY}",
                    "UNAUTHENTICATED",
                ) from error
            status = str(error.status()).removeprefix("StatusCode.")
            status = _HTTP_STATUSES.get(status, "INTERNAL") if status.isdigit() else status
            raise ServerError(f"{self._url}: {error.message()}", status) from error
        except TimeoutError as error:
            raise ServerError(f"{self._url}: no reply in time", "DEADLINE_EXCEEDED") from error
        except (OSError, HTTPException) as error:
            raise ServerError(
                f"no {self._protocol} server answers at {self._url}: {error}", "UNAVAILABLE"
            ) from error


def _typed(given: _Given, prefix: str = "") -> dict[str, Array]:
    """Tensors by name, in the types that the server takes."""
    tensors: dict[str, Array] = {}
    for kind, values in given.items():
        name = prefix + kind
        if values is None and name != "ids":
            continue
        array: Array = (as_floats if kind == "dense" else as_integers)(
            cast(ArrayLike, values), name
        )
        if kind == "lengths":
            # Saturated, not wrapped, so that the server refuses a length that int32 cannot hold.
            array = np.clip(array, -(1 << 31), (1 << 31) - 1).astype(np.int32)
        if kind != "dense" or array.shape[-1:] != (0,):
            tensors[name] = array
    return tensors
