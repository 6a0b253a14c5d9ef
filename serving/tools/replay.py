"""The lookups that a log would cause, batch by batch, for a model of either signature."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.base.errors import InputError
from embedding_backend.store.manifest import read_manifest
from serving.logs.for_version import named_info, read_for_version
from serving.logs.ids import IdFormat
from serving.logs.named import LoggedRequest, read_named
from serving.tools.named_scores import refusal

MAX_IDS = 50_000_000  # replayed from the start of a log; they are held in memory


@dataclass(frozen=True)
class Batch:
    """The ids that some rows look up together. An unbatched model's request counts as one row."""

    rows: int
    bags: Bags


def read_batches(
    path: Path, folder: Path, rows: int, id_format: IdFormat | None = None
) -> list[Batch]:
    """Read the start of a log, up to about MAX_IDS ids, in batches of at most `rows` rows."""
    read = _packed_batches if named_info(folder) is None else _named_batches
    batches, ids = [], 0
    for batch in read(path, folder, rows, id_format):
        batches.append(batch)
        ids += len(batch.bags.ids)
        if ids >= MAX_IDS:
            logging.getLogger(__name__).info("Replaying only the log's first %s ids.", f"{ids:,}")
            break
    return batches


def _packed_batches(
    path: Path, folder: Path, rows: int, id_format: IdFormat | None
) -> Iterator[Batch]:
    layout = FeatureLayout(read_manifest(folder).schema)
    for chunk in read_for_version(path, folder, id_format):
        for part in chunk.batches(rows):
            yield Batch(len(part), layout.bags(part.ids, part.lengths))


def _named_batches(
    path: Path, folder: Path, rows: int, id_format: IdFormat | None
) -> Iterator[Batch]:
    """Run the model's index graph on the log, since only that tells what its rows look up."""
    from serving.scoring.engine import Engine  # ONNX Runtime is slow to import.

    engine = Engine.load(folder, device="cpu", cache=0)
    scorer, layout = engine.named, engine.tables.layout
    assert scorer is not None

    def bags(request: LoggedRequest) -> list[Bags]:
        return scorer.bags(scorer.check(request.tensors))

    def lookups(request: LoggedRequest) -> list[Bags]:
        try:
            return bags(request)
        except InputError as error:
            raise refusal(path, request, error, bags) from error

    for chunk in read_named(path, scorer.signature, id_format, rows):
        if scorer.signature.batched:
            count = sum(len(request.rows) for request in chunk.requests if request.rows is not None)
            yield Batch(count, _merged(layout, [b for r in chunk.requests for b in lookups(r)]))
        else:
            yield from (Batch(1, _merged(layout, lookups(request))) for request in chunk.requests)


def _merged(layout: FeatureLayout, lookups: Sequence[Bags]) -> Bags:
    """Return all the ids as one bag for each table, which are a named model's features."""
    tables = np.concatenate([bags.tables for bags in lookups])
    ids = np.concatenate([bags.ids for bags in lookups])[np.argsort(tables, kind="stable")]
    return layout.bags(ids[None], np.bincount(tables, minlength=len(layout.names))[None])
