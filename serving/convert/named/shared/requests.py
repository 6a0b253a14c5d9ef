"""The requests on which a graph's shared calls are traced and checked."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import short_list
from serving.convert.named.analysis import Analysis
from serving.convert.named.examples import RequestMaker, Run, runs
from serving.convert.named.graph import EditedGraph
from serving.protocol.named import NamedSignature, Tensors, rows_of, take_rows
from serving.protocol.signature import ANY_SIZE

_TRACED_ROWS = (2, 3, 7)
_MANY_ROWS, _SMALL_ROW_BYTES = 300, 8192  # A large call is checked too, unless its rows are large.
_LONG = 70  # a length


def with_every_row(example: Mapping[str, Any], shared: Collection[str]) -> dict[str, Any]:
    """Repeat the shared inputs that an example gives as one row, if the others have as many."""
    sizes = {np.shape(v)[0] for name, v in example.items() if name not in shared and np.ndim(v)}
    if len(sizes) != 1:
        return dict(example)
    once = [name for name in shared if np.shape(example.get(name, 0))[:1] == (1,)]
    return {**example, **{name: np.repeat(example[name], max(sizes), axis=0) for name in once}}


def accepted_requests(graph: EditedGraph, analysis: Analysis, run: Run) -> list[Tensors]:
    """Return the user's example and made-up requests, with every row of every input."""
    maker = RequestMaker(graph, analysis.signature.inputs)
    made_up = (
        next((each for each in maker.independent(rows, length=length) if runs(run, each)), None)
        for rows, length in ((12, 4), (7, 9))  # A size that can vary must not look fixed.
    )
    return [analysis.example, *(c.inputs for c in analysis.checked), *filter(None, made_up)]


def traced_requests(
    sources: Sequence[Tensors], run: Run, shared: Sequence[str], *, batched: bool
) -> list[Tensors]:
    """Return requests of two or more rows that the graph accepts, whose shared inputs repeat."""
    if batched:
        sources = [
            take_rows(source, (np.arange(rows) + rows) % rows_of(source))
            for source, rows in itertools.product(sources, _TRACED_ROWS)
        ]
    requests = []
    for source in sources:
        rows = len(source[shared[0]])
        request = source | {name: source[name][[-1] * rows] for name in shared}
        if rows > 1 and runs(run, request):
            requests.append(request)
    if not requests:
        raise InputError(
            f"sharing {short_list(shared)} needs an example of two or more rows that the graph "
            "accepts, and in which those inputs are the same in every row"
        )
    return requests


def large_requests(analysis: Analysis, request: Tensors) -> list[Tensors]:
    """Return a request again with many more rows, if it can have those."""
    row_bytes = sum(array[:1].nbytes for array in request.values() if array.ndim)
    if not analysis.signature.batched or row_bytes > _SMALL_ROW_BYTES:
        return []
    return [take_rows(request, np.arange(_MANY_ROWS) % rows_of(request))]


def other_lengths(signature: NamedSignature, request: Tensors) -> Iterator[Tensors]:
    """Yield a request again with lengths that the traces lack. The graph need not accept them.

    A length of 1 is broadcast against any other, so each input is given it alone too.
    """
    sequences = [tensor for tensor in signature.inputs if ANY_SIZE in tensor.shape[1:]]
    choices = [(sequences, 1), (sequences, _LONG), *(([tensor], 1) for tensor in sequences)]
    for tensors, length in choices if sequences else ():
        resized = dict(request)
        for tensor in (tensor for tensor in tensors if request[tensor.name].size):
            for axis in (
                axis for axis, size in enumerate(tensor.shape) if size == ANY_SIZE and axis
            ):
                resized[tensor.name] = resized[tensor.name].take(range(length), axis, mode="wrap")
        yield resized
