"""Sending a click log to a server."""

import numpy as np

from embedding_backend.arrays import Floats
from embedding_backend.errors import InputError
from serving.client import Client, ServerError
from serving.training.criteo import Log

REQUEST_ROWS = 1024


def score_log(client: Client, log: Log, first_row: int = 0) -> Floats:
    """A score for each row, [n]. `first_row` places a refused request within the whole log."""
    scores = np.empty(len(log), np.float32)
    step = min(REQUEST_ROWS, client.max_rows())
    for start in range(0, len(log), step):
        part = slice(start, start + step)
        try:
            reply = client.predict(log.dense[part], log.ids[part])
        except ServerError as error:
            if error.status != "INVALID_ARGUMENT":
                raise
            raise InputError(
                f"{error} (this request's row 0 is the log's data row {first_row + start + 1})"
            ) from error
        if reply.shape[1] != 1:
            raise InputError("this model has no dense part: it returns embeddings, not scores")
        scores[part] = reply[:, 0]
    return scores
