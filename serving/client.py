"""A client for a ctrserve model, over gRPC or HTTP. It always sends binary tensors."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array, Floats, Int32s
from embedding_backend.base.errors import InputError
from serving.connection import Connection, Reply, ServerError, VersionNotServed
from serving.protocol import packed
from serving.protocol.named import NamedSignature
from serving.protocol.options import reply_rows
from serving.protocol.settings import config_parameters
from serving.protocol.signature import Signature
from serving.protocol.values import as_datatype

__all__ = ["Client", "ServerError"]

TIMEOUT_SECONDS = 60.0
RETRIES = 3
REQUEST_BYTES = 48 << 20  # newer Tritons refuse an HTTP request of 64 MiB

_Tensors = dict[str, Array]
_Send = Callable[[_Tensors, int | None], Reply]  # sends some rows to a version, in one request


@dataclass(frozen=True)
class _Description:
    """What the server says about the model."""

    parameters: dict[str, str]
    signature: Signature
    named: NamedSignature | None  # None for a packed model
    max_batch_size: int  # 0 if Triton does not join the model's requests

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        parameters, signature = config_parameters(config), Signature.from_config(config)
        named = NamedSignature.from_parameters(parameters)
        return cls(parameters, signature, named, int(config.get("max_batch_size", 0)))

    @cached_property
    def max_rows(self) -> int:
        most = self.max_batch_size
        if self.named is None:
            row_bytes = self.signature.outputs[packed.main_output(self.signature)].row_bytes
        else:
            most, row_bytes = self.named.max_rows(most), self.named.reply_row_bytes
        return min(most, reply_rows(row_bytes, self.parameters))


class Client:
    """A connection to one model on the server at HOST:PORT. Over HTTP, use one client per thread.

    Each attempt may take `timeout` seconds. Only UNAVAILABLE, which an overloaded or restarting
    server or model gives, is tried again: `retries` times, after growing random pauses. `api_key`
    and `tls_ca` default to CTRSERVE_API_KEY and CTRSERVE_TLS_CA; the latter turns on TLS for gRPC.

    With a `version`, only that one answers; if the server has only others, a call fails at once
    with NOT_FOUND. With or without, all the rows of one call are scored by one version.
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
        if version is not None and not (str(version).isascii() and str(version).isdecimal()):
            raise InputError(f"version must be a whole number or None, not {version!r}")
        self._version = None if version is None else int(version)
        self._retries = retries
        self._connection = Connection(
            url, model, protocol, timeout=timeout, retries=retries, api_key=api_key, tls_ca=tls_ca
        )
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
        once = {name: tensors.pop(name) for name in named.given_once(tensors)}

        def send(part: _Tensors, version: int | None) -> Reply:
            return self._connection.infer(part | once, wanted, parameters, version)

        if named.batched:
            arrays = self._in_parts(tensors, named.rows(tensors), send)
        else:
            arrays = send(tensors, self._version).outputs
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
        too large for one request is sent as several, which one version scores.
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

        def send(part: _Tensors, version: int | None) -> Reply:
            return self._send_packed(part, shared, wanted, version)

        if all(array.shape[:1] == (0,) for array in per_row.values()):
            # Triton takes no empty batch, so it checks a row of zeros.
            zeros = {name: np.zeros((1, *a.shape[1:]), a.dtype) for name, a in per_row.items()}
            outputs = [output[:0] for output in send(zeros, self._version).outputs]
        else:
            ids = per_row[packed.IDS]
            outputs = self._in_parts(per_row, len(ids) if ids.ndim == 2 else 0, send)
        return outputs[0], dict(zip(declared, outputs[1:], strict=True))

    def max_rows(self) -> int:
        """Return the most rows that the model takes in one request."""
        return self._describe().max_rows

    def dense_features(self) -> int:
        """Return how many dense values a row has."""
        return packed.dense_features(self._describe().signature)

    def parameters(self) -> dict[str, str]:
        """Return the parameters in the model's config."""
        return dict(self._describe().parameters)

    def close(self) -> None:
        self._connection.close()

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
            self._description = _Description.from_config(self._connection.config(self._version))
        return self._description

    def _in_parts(self, per_row: _Tensors, rows: int, send: _Send) -> list[Array]:
        """Send a batch in as many requests as it needs, and return the outputs in order.

        Unless the caller chose the version, the batch starts again if its version is replaced.
        """
        size = sum(map(_wire_bytes, per_row.values()))
        step = max(1, min(self.max_rows(), REQUEST_BYTES * rows // max(1, size)))
        if rows <= step:
            return send(per_row, self._version).outputs
        for name, array in per_row.items():
            if array.shape[:1] != (rows,):
                raise InputError(f"{name}: its shape is {list(array.shape)}; ids has {rows} rows")
        retries = self._retries
        while True:
            try:
                return self._on_one_version(per_row, rows, step, send)
            except VersionNotServed as error:
                if self._version is not None:
                    raise
                if not retries:
                    raise ServerError(
                        f"{error}. It was replaced between the parts of a batch of {rows} rows, "
                        "and no retry is left; call again",
                        "UNAVAILABLE",
                    ) from error
                retries -= 1

    def _on_one_version(self, per_row: _Tensors, rows: int, step: int, send: _Send) -> list[Array]:
        """Send `step` rows at a time, all to the version that answers first."""
        parts, version = [], self._version
        for start in range(0, rows, step):
            part = {name: array[start : start + step] for name, array in per_row.items()}
            try:
                reply = send(part, version)
            except ServerError as error:
                if not start or error.status != "INVALID_ARGUMENT":
                    raise
                raise ServerError(f"{error} (counting from row {start})", error.status) from error
            parts.append(reply.outputs)
            version = reply.version
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _send_packed(
        self, per_row: _Tensors, shared: _Tensors, outputs: Sequence[str], version: int | None
    ) -> Reply:
        """Send one request to a packed model."""
        ids = per_row[packed.IDS]
        rows = max(1, len(ids)) if ids.ndim else 1  # The server refuses the other shapes.
        padded = {name: packed.padded_to_rows(array, rows) for name, array in shared.items()}
        parameters = {packed.count_parameter(name): array.size for name, array in shared.items()}
        if packed.DELTA in outputs:
            parameters[packed.COUNT_IDS] = True
        return self._connection.infer(per_row | padded, outputs, parameters, version)


def _wire_bytes(array: Array) -> int:
    """Return an array's size in a request, in which each string follows its length."""
    if array.dtype != object:
        return array.nbytes
    return sum(4 + len(text.encode()) for text in array.flat)
