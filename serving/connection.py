"""The transport of `Client`: one connection to one model, with its retries and its errors."""

import math
import os
import random
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import InferenceServerException

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error, InputError
from serving.protocol import access
from serving.protocol.signature import datatype_of

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_HTTP_STATUSES = {"400": "INVALID_ARGUMENT", "404": "NOT_FOUND", "503": "UNAVAILABLE"}
_NO_KEY = "is restricted, expecting header"  # over gRPC, Triton gives this a retryable status
# Triton says this when a backend has died, and while its model is loaded again.
_MODEL_DOWN = re.compile(r"Stub process .* is not healthy|has no available versions")
# It says this of a version that was asked for, whether that is gone or only its model is down.
_NO_VERSION = re.compile(r"Request for unknown model: .* version \d+ is not (found|at ready state)")
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),  # by default it grows to two minutes
]


class ServerError(Error):
    """The server refused a request or could not be reached. `status` is a gRPC status name."""

    def __init__(self, message: str, status: str) -> None:
        super().__init__(message)
        self.status = status


class VersionNotServed(ServerError):
    """The server has the model, but not the version that was asked for."""


@dataclass(slots=True)
class Reply:
    """The answer to one request."""

    outputs: list[Array]  # in the order in which they were asked for
    version: int  # the one that answered


class Connection:
    """Triton's client for one protocol and one model. `Client` describes the arguments.

    Every failure is a `ServerError`. A `version` of None leaves the choice to the server.
    """

    def __init__(
        self,
        url: str,
        model: str,
        protocol: str,
        *,
        timeout: float,
        retries: int,
        api_key: str | None,
        tls_ca: str | os.PathLike[str] | None,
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
        key = access.read_key(access.API_KEY) if api_key is None else api_key
        key = None if key is None else access.checked_key(key, "api_key")
        self._headers = access.key_headers(access.API_HEADER, key, protocol)
        self._options: dict[str, Any] = {}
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

    def config(self, version: int | None) -> dict[str, Any]:
        """Return the model's config, as Triton's JSON."""
        if self._protocol == "grpc":
            return dict(self._call("get_model_config", version, as_json=True)["config"])
        return dict(self._call("get_model_config", version))

    def infer(
        self,
        tensors: Mapping[str, Array],
        outputs: Sequence[str],
        parameters: Mapping[str, object],
        version: int | None,
    ) -> Reply:
        """Send one request, as binary tensors."""
        inputs = []
        for name, array in tensors.items():
            tensor = self._api.InferInput(name, list(array.shape), datatype_of(array))
            tensor.set_data_from_numpy(array)
            inputs.append(tensor)
        wanted = list(map(self._api.InferRequestedOutput, outputs))
        result = self._call(
            "infer", version, inputs=inputs, outputs=wanted, parameters=parameters or None
        )
        arrays = [np.array(result.as_numpy(name)) for name in outputs]
        return Reply(arrays, int(self._field(result.get_response(), "model_version")))

    def close(self) -> None:
        self._client.close()

    def _field(self, message: Any, name: str) -> Any:
        """Read a field of a reply, which is a protobuf message over gRPC and JSON over HTTP."""
        return getattr(message, name) if self._protocol == "grpc" else message[name]

    def _call(self, method: str, version: int | None, **arguments: Any) -> Any:
        """Call a method of Triton's client, and try again while the server is UNAVAILABLE."""
        pause = _FIRST_PAUSE_SECONDS
        for _ in range(self._retries):
            try:
                return self._attempt(method, version, arguments)
            except ServerError as error:
                if error.status != "UNAVAILABLE":
                    raise
            # The pause is random, so that clients refused together do not come back together.
            time.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return self._attempt(method, version, arguments)

    def _attempt(self, method: str, version: int | None, arguments: Mapping[str, Any]) -> Any:
        """Call a method of Triton's client once, and turn any failure into a `ServerError`."""
        try:
            return getattr(self._client, method)(
                self._model,
                model_version="" if version is None else str(version),
                headers=dict(self._headers),  # a copy, since Triton's client adds its own
                **arguments,
                **self._options,
            )
        except InferenceServerException as error:
            if version is not None and _NO_VERSION.match(error.message()):
                raise self._why_no_version(version) from error
            raise self._refusal(error) from error
        except TimeoutError as error:
            raise ServerError(f"{self._url}: no reply in time", "DEADLINE_EXCEEDED") from error
        except (OSError, HTTPException) as error:
            raise ServerError(
                f"no {self._protocol} server answers at {self._url}: {error}", "UNAVAILABLE"
            ) from error

    def _why_no_version(self, version: int) -> ServerError:
        """Ask which versions are served. If the whole model is down, that raises UNAVAILABLE."""
        served = self._field(self._attempt("get_model_metadata", None, {}), "versions")
        subject = f"{self._url}: version {version} of model {self._model}"
        if str(version) in served:  # It has come back since, or another replica has it.
            return ServerError(f"{subject} was not ready", "UNAVAILABLE")
        return VersionNotServed(
            f"{subject} is not served; the server has version {', '.join(served)}", "NOT_FOUND"
        )

    def _refusal(self, error: InferenceServerException) -> ServerError:
        """Give one of Triton's errors the same status over both protocols."""
        if _NO_KEY in error.message():
            return ServerError(
                f"{self._url}: the API key is missing or wrong; set {access.API_KEY}",
                "UNAUTHENTICATED",
            )
        status = str(error.status()).removeprefix("StatusCode.")
        if status.isdigit():
            status = _HTTP_STATUSES.get(status, "INTERNAL")
        if _MODEL_DOWN.search(error.message()):
            status = "UNAVAILABLE"
        return ServerError(f"{self._url}: {error.message()}", status)
