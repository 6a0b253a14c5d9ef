"""Asking a running Triton to load or unload a model."""

import contextlib
import json
import time
from collections.abc import Collection
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import quote

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from embedding_backend.base.errors import Error
from serving.protocol import heartbeat
from serving.protocol.access import ADMIN_HEADER, key_headers
from serving.protocol.settings import Settings
from serving.protocol.status import take_load_failures
from serving.supervisor import own_tls
from serving.supervisor.load_errors import LoadError, failure_in_reply

_ENDING_SECONDS = 1
_CONNECT_SECONDS = 10
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class Interrupted(Error):
    """Triton went away before it answered."""


class Control:
    """A caller of Triton's routes for loading and unloading models.

    Calls go over gRPC, since a load over HTTP holds up every model's HTTP clients. They go over
    HTTP only if gRPC cannot accept Triton's certificate, as when it has expired.
    """

    def __init__(
        self, settings: Settings, admin_key: str, timeout: int, status_folder: Path
    ) -> None:
        self._settings, self._admin_key = settings, admin_key
        self._grpc_address = settings.address(settings.grpc_port)
        self._timeout = timeout
        self._status_folder = status_folder

    def load(self, model: str) -> None:
        """Load the versions in a model's config, and wait until they have replaced any others."""
        take_load_failures(self._status_folder, model)  # These would be from an earlier load.
        if refusal := self._call("load", model):
            recorded = take_load_failures(self._status_folder, model)
            raise LoadError(recorded[0] if recorded else failure_in_reply(model, refusal))

    def unload(self, model: str) -> None:
        """Make Triton refuse a model's requests. Its backends end once they have answered."""
        if refusal := self._call("unload", model):
            raise Error(f"model {model} was not unloaded: {refusal}")

    def end_backends(self, model: str, keep: Collection[int] = ()) -> None:
        """Kill a model's backends unless they end soon, except those of the versions to `keep`.

        Triton never ends a version's other backends once a request has reached a dead one.
        """

        def remaining() -> list[heartbeat.Backend]:
            running = heartbeat.backends(self._status_folder)
            return [b for b in running if b.model == model and b.version not in keep]

        deadline = time.monotonic() + _ENDING_SECONDS
        while remaining() and time.monotonic() < deadline:
            time.sleep(0.05)
        for backend in remaining():
            heartbeat.kill(backend)

    def _call(self, action: str, model: str) -> str | None:
        """Ask for a load or an unload, and return Triton's reason if it refuses."""
        if self._settings.tls:
            channel = self._tls_channel()
        else:
            channel = grpc.insecure_channel(self._grpc_address, _CHANNEL_OPTIONS)
        if channel is None:
            return self._over_http(action, model)
        return self._over_grpc(channel, action, model)

    def _tls_channel(self) -> grpc.Channel | None:
        """Open a channel that trusts Triton's certificate, or return None if gRPC cannot."""
        try:
            certificate, name = own_tls.presented_certificate(self._settings, _CONNECT_SECONDS)
        except OSError:
            return None
        credentials = grpc.ssl_channel_credentials(certificate.encode())
        options = [*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", name)]
        channel = grpc.secure_channel(self._grpc_address, credentials, options)
        try:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=_CONNECT_SECONDS)
        except grpc.RpcError:
            channel.close()
            return None
        return channel

    def _over_grpc(self, channel: grpc.Channel, action: str, model: str) -> str | None:
        name = f"RepositoryModel{action.title()}"
        request = getattr(service_pb2, f"{name}Request")(model_name=model)
        metadata = tuple(key_headers(ADMIN_HEADER, self._admin_key, "grpc").items())
        with channel:
            method = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), name)
            try:
                method(request, metadata=metadata, timeout=self._timeout)
            except grpc.RpcError as error:
                if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    raise Interrupted(error.details()) from error
                return str(error.details() or error.code().name)
        return None

    def _over_http(self, action: str, model: str) -> str | None:
        address = self._settings.address(self._settings.http_port)
        route = f"/v2/repository/models/{quote(model, safe='')}/{action}"
        headers = key_headers(ADMIN_HEADER, self._admin_key, "http")
        with contextlib.closing(HTTPConnection(address, timeout=self._timeout)) as connection:
            try:
                connection.request("POST", route, "{}", headers)
                reply = connection.getresponse()
                return None if reply.status == 200 else str(json.load(reply)["error"])
            except TimeoutError:
                return f"no answer in {self._timeout} s"
            except (OSError, HTTPException) as error:
                raise Interrupted(str(error)) from error
