"""What a version with no recipe shows of its conversion. What it does not show, the user gives."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable
from embedding_backend.native.mapped_file import read_in_windows
from embedding_backend.store import codecs
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.difference import ServedTable
from embedding_backend.store.index import ABSENT
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.writer import Chunk
from serving.convert.recipe import layers_fingerprint
from serving.repository.layout import DENSE_GRAPH
from serving.repository.recipe import Fingerprint
from serving.updates.records import Candidate, Served

_SAMPLED_ROWS = 1024
_LEAST_SIMILARITY = 0.5  # the cosine of rows before and after more training; others' is near 0


def stored_fingerprint(served: Served, candidate: Candidate) -> Fingerprint | None:
    """Read a DLRM's weights back from its graph, unless that is quantised or another model's."""
    if served.info.description != candidate.info.description or served.info.dense_dtype != "fp32":
        return None
    constants = onnx.load(served.folder / DENSE_GRAPH).graph.initializer
    weights = (item for item in constants if item.data_type == TensorProto.FLOAT and item.dims)
    return layers_fingerprint(map(numpy_helper.to_array, weights))


def highest_min_count(store: LocalStore) -> float:
    """Return the highest --min-count that could have left a version's rows."""
    least = np.inf
    for table in store.tables:
        if table.index is None or (table.counts is None and len(table.rows)):
            return 0  # The filter needs counts, and makes every table hashed.
        for counts in () if table.counts is None else read_in_windows(table.counts):
            counts = counts[counts > 0]  # An id that a delta added has 0.
            least = min(least, counts.min()) if len(counts) else least
    return least


def surely_admitted(served: Served, source: SourceTable, highest: float) -> SourceTable:
    """Pass on a table's rows, but refuse one that a --min-count up to `highest` would drop."""

    def chunks() -> Iterator[Chunk]:
        for chunk in source.chunks:
            if highest and chunk.counts is not None and (chunk.counts < highest).any():
                raise InputError(
                    f"{served.folder} does not record its --min-count, and table "
                    f"{source.table.name} has an id that is rarer than any that it kept. Give "
                    "--min-count as at its conversion, or --min-count 0 if that had none"
                )
            yield chunk

    return replace(source, chunks=chunks())


def require_related(served: Served, old: ServedTable, changes: Changes) -> None:
    """Refuse changes to all of a table's rows, unless the new ones are near the old.

    The old ones may have come from a spec's `source`, for which the checkpoint has a stand-in.
    """
    sample = slice(None, None, len(changes.ids) // _SAMPLED_ROWS + 1)
    places = old.find(changes.ids[sample].copy())
    known, table = places != ABSENT, old.table
    before, after = (
        codecs.decode(table.dtype, rows, table.width).astype(np.float64).ravel()
        for rows in (old.rows(places[known]), changes.rows[sample][known])
    )
    if before @ after <= _LEAST_SIMILARITY * np.linalg.norm(before) * np.linalg.norm(after):
        raise InputError(
            f"the checkpoint's rows of table {table.name} are unlike all the served ones, and "
            f"{served.folder} does not record whether those came from another `source`. Give "
            "--spec as at its conversion, or an empty file if that had none"
        )
