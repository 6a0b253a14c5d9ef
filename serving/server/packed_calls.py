"""Triton's requests to a packed model, and their replies."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from serving.protocol.named import Tensors
from serving.protocol.options import ModelOptions
from serving.protocol.packed import DEFAULTED, DELTA, IDS
from serving.scoring.engine import Engine
from serving.scoring.request import Request
from serving.scoring.scorer import ScoredBatch
from serving.server.calls import Replies, check_reply_size, counts_ids


class PackedCalls:
    """The `Calls` of a packed model."""

    def __init__(self, engine: Engine, options: ModelOptions) -> None:
        self._engine, self._options = engine, options
        self._row_bytes = engine.inputs.signature.outputs[engine.info.output].row_bytes

    def check(self, request: Any, tensors: Tensors) -> Request:
        inputs = self._engine.inputs
        parameters = json.loads(request.parameters()) if inputs.shared else {}
        checked = inputs.check_from_wire(tensors, parameters, self._options.max_ids_per_row)
        check_reply_size(IDS, checked.bags.rows, self._row_bytes, self._options)
        return checked

    def score(self, checked: Sequence[Request]) -> tuple[ScoredBatch, Replies]:
        engine = self._engine
        batch = engine.scorer.score(checked, default_lost_rows=self._options.on_outage == "default")

        def reply(number: int, request: Any) -> Tensors:
            output, wanted = batch.results[number], request.requested_output_names()
            assert isinstance(output, np.ndarray)
            tensors: Tensors = {engine.info.output: output}
            if DELTA in wanted:
                tensors[DELTA] = np.full((len(output), 1), batch.deltas[number], np.int32)
                if counts_ids(request):
                    counts = engine.tables.id_counts(engine.inputs.join([checked[number]]).bags)
                    tensors[DELTA] = np.hstack([tensors[DELTA], counts.reshape(len(output), -1)])
            if DEFAULTED in wanted:
                lost = batch.lost_ids[number]
                lost = np.zeros(len(output), np.int32) if lost is None else lost
                tensors[DEFAULTED] = lost.reshape(-1, 1)
            return tensors

        return batch, reply
