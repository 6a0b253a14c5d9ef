"""The requests on which a graph's shared calls are traced and checked."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import short_list
from serving.convert.named.analysis import Analysis
from serving.convert.named.examples import RequestMaker, Run, runs
from serving.convert.named.graph import EditedGraph
from serving.protocol.named import Tensors, rows_of, take_rows

_TRACED_ROWS = (2, 3, 7)
_MANY_ROWS, _SMALL_ROW_BYTES = 300, 8192  # A large call is checked too, unless its rows are large.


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
        next((request for request in maker.independent(length=length) if runs(run, request)), None)
        for length in (4, 9)  # A size that can vary must not look fixed.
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
