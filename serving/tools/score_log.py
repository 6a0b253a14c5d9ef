"""The scoring of a click log on a running server."""

import logging

import numpy as np

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import InputError
from serving.client import Client, ServerError
from serving.logs.criteo import Log

REQUEST_ROWS = 1024


def score_log(client: Client, log: Log, first_row: int = 0) -> Floats:
    """Ask a server for each row's score, [n].

    `first_row` is where `log` starts within a longer one, so that messages name the right row.
    """
    parts: list[Floats] = []
    for batch in log.batches(REQUEST_ROWS):
        row = first_row + len(parts) * REQUEST_ROWS + 1
        try:
            scores, defaulted = client.predict_flagged(batch.dense, batch.ids, batch.lengths)
        except ServerError as error:
            if error.status != "INVALID_ARGUMENT":
                raise
            raise InputError(
                f"{error} (this request's row 0 is the log's data row {row})"
            ) from error
        if len(affected := np.flatnonzero(defaulted)):
            logging.getLogger(__name__).warning(
                "warning: %d scores, from data row %d on, used default vectors in a store outage",
                len(affected),
                row + affected[0],
            )
        parts.append(scores)
        if scores.shape[1] != 1:
            raise InputError("this model has no dense part: it returns embeddings, not scores")
    return np.concatenate(parts)[:, 0]
