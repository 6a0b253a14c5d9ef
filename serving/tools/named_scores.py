"""A named model's outputs for a log, from a server or from this process, and their comparison."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from serving.client import Client, ServerError
from serving.logs.criteo import joined_labels
from serving.logs.named import LoggedRequest, NamedChunk
from serving.logs.named_outputs import Outputs, RowValues
from serving.protocol.named import Tensors
from serving.protocol.packed import DEFAULTED, DELTA
from serving.tools.unknown_ids import UnknownIds

log = logging.getLogger(__name__)

Infer = Callable[[LoggedRequest], Tensors]


@dataclass(frozen=True)
class NamedScores:
    """The outputs for some rows of a log, in its order, and their labels if each has one."""

    outputs: Outputs
    labels: Array | None

    @classmethod
    def joined(cls, parts: Sequence["NamedScores"]) -> "NamedScores":
        outputs = {n: RowValues.joined([p.outputs[n] for p in parts]) for n in parts[0].outputs}
        return cls(outputs, joined_labels([part.labels for part in parts]))

    @property
    def rows(self) -> int:
        return len(next(iter(self.outputs.values())).sizes)


@dataclass(frozen=True)
class Difference:
    """How far one output is from its reference. Text that differs is infinitely far."""

    errors: Array  # for each value
    worst: int

    @classmethod
    def between(cls, own: Array, reference: Array) -> "Difference":
        if object in (own.dtype, reference.dtype):
            errors = np.where(own == reference, 0.0, np.inf)
        else:
            with np.errstate(invalid="ignore"):
                errors = np.abs(own.astype(np.float64) - reference)
            errors[np.isnan(errors)] = np.inf
            errors[(own == reference) | (np.isnan(own) & np.isnan(reference))] = 0
            if own.dtype.kind in "iu" and reference.dtype.kind in "iu":  # float64 rounds large ids
                errors = np.maximum(errors, own != reference)
        return cls(errors, int(errors.argmax()) if len(errors) else 0)


def score_chunks(path: Path, chunks: Iterable[NamedChunk], infer: Infer) -> Iterator[NamedScores]:
    """Yield the outputs for each chunk of the log at `path`."""
    for chunk in chunks:
        parts = []
        for request in chunk.requests:
            try:
                outputs = infer(request)
            except InputError as error:
                raise refusal(path, request, error, infer) from error
            rows = _rows_in(outputs) if request.rows is None else len(request.rows)
            parts.append(NamedScores({n: RowValues.of(a, rows) for n, a in outputs.items()}, None))
        scores = NamedScores.joined(parts)
        ordered = scores.outputs
        if numbers := [request.rows for request in chunk.requests if request.rows is not None]:
            ordered = {n: rows.sorted_by(np.concatenate(numbers)) for n, rows in ordered.items()}
        labelled = chunk.labels is not None and len(chunk.labels) == scores.rows
        yield NamedScores(ordered, chunk.labels if labelled else None)


def refusal(
    path: Path,
    request: LoggedRequest,
    error: InputError,
    attempt: Callable[[LoggedRequest], object],
) -> InputError:
    """Make the error for a request that `attempt` refused, which names its first bad row."""
    if request.rows is None:
        return InputError(f"{path}: {error}")
    tensors, rows = request.tensors, request.rows
    while len(rows) > 1:
        for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
            part = {name: array[half] for name, array in tensors.items()}
            try:
                attempt(LoggedRequest(part, rows[half]))
            except InputError as smaller:
                tensors, rows, error = part, rows[half], smaller
                break
        else:
            return InputError(f"{path}, in a request from data row {rows[0] + 1} on: {error}")
    return InputError(f"{path}, data row {rows[0] + 1}, sent alone: {error}")


def on_server(client: Client, unknown: UnknownIds) -> Infer:
    """Make a function that scores a request on a server, and adds its counts to `unknown`."""
    signature = client.named_signature()
    assert signature is not None

    def infer(request: LoggedRequest) -> Tensors:
        try:
            outputs = client.infer_with(request.tensors, [DEFAULTED, DELTA])
        except ServerError as error:
            if error.status != "INVALID_ARGUMENT":
                raise
            raise InputError(str(error)) from error
        if (delta := outputs.pop(signature.own_output(DELTA), None)) is not None:
            counts = delta[:, 1:].sum(axis=0).reshape(-1, 2)  # They follow the delta's number.
            # A config does not name the tables.
            unknown.add([f"table {n + 1}" for n in range(len(counts))], counts)
        if len(affected := np.flatnonzero(outputs.pop(signature.own_output(DEFAULTED), ()))):
            which = "a request"
            if request.rows is not None:
                which = f"{len(affected)} row(s), from data row {request.rows[affected[0]] + 1} on,"
            log.warning("warning: %s used default vectors in a store outage", which)
        return outputs

    return infer


def _rows_in(outputs: Tensors) -> int:
    """Count the rows of an unbatched reply: the size that leads all its outputs, or else one."""
    sizes = {array.shape[:1] or (1,) for array in outputs.values()}
    return sizes.pop()[0] if len(sizes) == 1 else 1
