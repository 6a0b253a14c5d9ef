"""The scoring of a click log on a running server."""

import logging

import numpy as np

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import InputError
from serving.client import Client, ServerError
from serving.logs.criteo import Log
from serving.protocol import packed
from serving.tools.unknown_ids import UnknownIds

REQUEST_ROWS = 1024


def score_log(
    client: Client, log: Log, first_row: int = 0, unknown: UnknownIds | None = None
) -> Floats:
    """Ask a server for each row's score, [n].

    `first_row` is where `log` starts within a longer one, so that messages name the right row.
    If the server counts unknown ids, its counts are added to `unknown`.
    """
    extras = [packed.DEFAULTED] if unknown is None else [packed.DEFAULTED, packed.DELTA]
    parts: list[Floats] = []
    for batch in log.batches(REQUEST_ROWS):
        row = first_row + len(parts) * REQUEST_ROWS + 1
        try:
            given = packed.by_name(batch.dense, batch.ids, batch.lengths)
            scores, extra = client.predict_with(given, extras)
        except ServerError as error:
            if error.status != "INVALID_ARGUMENT":
                raise
            raise InputError(
                f"{error} (this request's row 0 is the log's data row {row})"
            ) from error
        if unknown is not None and packed.DELTA in extra:
            # The counts follow the delta's number. An older server sends none.
            counts = extra[packed.DELTA][:, 1:].sum(axis=0).reshape(-1, 2)
            # A config that names no columns is taken for Criteo's, whatever its features are.
            numbers = [f"feature {n + 1}" for n in range(len(counts))]
            unknown.add(log.features if len(log.features) == len(counts) else numbers, counts)
        if len(affected := np.flatnonzero(extra.get(packed.DEFAULTED, ()))):
            logging.getLogger(__name__).warning(
                "warning: %d scores, from data row %d on, used default vectors in a store outage",
                len(affected),
                row + affected[0],
            )
        parts.append(scores)
        if scores.shape[1] != 1:
            raise InputError("this model has no dense part: it returns embeddings, not scores")
    return np.concatenate(parts)[:, 0]
