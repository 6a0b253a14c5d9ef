"""A client for a ctrserve model, over gRPC or HTTP. It always sends binary tensors."""

from http.client import HTTPException
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from embedding_backend.arrays import Array, Floats
from embedding_backend.errors import Error, InputError
from embedding_backend.inputs import as_floats, as_ids, as_integers

TIMEOUT_SECONDS = 60.0

_HTTP_STATUSES = {"400": "INVALID_ARGUMENT", "404": "NOT_FOUND", "503": "UNAVAILABLE"}


class ServerError(Error):
    """The server refused a request or could not be reached. `status` is a gRPC status name."""

    def __init__(self, message: str, status: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Scores rows on the server at HOST:PORT. Over HTTP, use one client per thread."""

    def __init__(self, url: str, model: str, protocol: str = "grpc") -> None:
        self._url = url.removeprefix("http://").rstrip("/")
        self._model, self._protocol = model, protocol
        host, _, port = self._url.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
            raise InputError(f"the server's address must be HOST:PORT, not {url!r}")
        self._api: Any
        if protocol == "grpc":
            import tritonclient.grpc

            self._api = tritonclient.grpc
            self._client = self._api.InferenceServerClient(self._url)
            self._deadline = {"client_timeout": TIMEOUT_SECONDS}
        elif protocol == "http":
            import tritonclient.http

            self._api = tritonclient.http
            self._client = self._api.InferenceServerClient(
                self._url, network_timeout=TIMEOUT_SECONDS
            )
            self._deadline = {}
        else:
            raise InputError(f'protocol must be "grpc" or "http", not {protocol!r}')
        self._config: dict[str, Any] = {}

    def predict(
        self, dense: ArrayLike | None, ids: ArrayLike, lengths: ArrayLike | None = None
    ) -> Floats:
        """Click probabilities [B, 1] for dense [B, D], ids [B, L] and bag sizes [B, F].

        A model with no dense part returns its pooled vectors, [B, sum of widths].
        """
        tensors: dict[str, Array] = {"ids": as_ids(ids)}
        if dense is not None and (values := as_floats(dense, "dense")).shape[-1:] != (0,):
            tensors["dense"] = values
        if lengths is not None:
            # Saturated, not wrapped, so that the server refuses a length that int32 cannot hold.
            sizes = np.clip(as_integers(lengths, "lengths"), -(1 << 31), (1 << 31) - 1)
            tensors["lengths"] = sizes.astype(np.int32)
        inputs = []
        for name, array in tensors.items():
            tensor = self._api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
            tensor.set_data_from_numpy(array)
            inputs.append(tensor)
        scored = any(output["name"] == "score" for output in self._model_config()["output"])
        name = "score" if scored else "embeddings"
        reply = self._call("infer", inputs=inputs, outputs=[self._api.InferRequestedOutput(name)])
        return np.array(reply.as_numpy(name), np.float32)

    def max_rows(self) -> int:
        """The most rows that the model takes in one request."""
        return int(self._model_config()["max_batch_size"])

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

    def _model_config(self) -> dict[str, Any]:
        if not self._config and self._protocol == "grpc":
            self._config = self._call("get_model_config", as_json=True)["config"]
        elif not self._config:
            self._config = self._call("get_model_config")
        return self._config

    def _call(self, method: str, **arguments: Any) -> Any:
        try:
            return getattr(self._client, method)(self._model, **arguments, **self._deadline)
        except InferenceServerException as error:
            status = str(error.status()).removeprefix("StatusCode.")
            status = _HTTP_STATUSES.get(status, "INTERNAL") if status.isdigit() else status
            raise ServerError(f"{self._url}: {error.message()}", status) from error
        except (OSError, HTTPException) as error:
            raise ServerError(
                f"no {self._protocol} server answers at {self._url}: {error}", "UNAVAILABLE"
            ) from error
