"""Triton's requests to a named model, and their replies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embedding_backend.base.errors import Error, InputError
from serving.protocol.named import Tensors
from serving.protocol.options import ModelOptions
from serving.protocol.packed import DEFAULTED, DELTA
from serving.protocol.settings import MAX_ROWS
from serving.protocol.signature import ANY_SIZE
from serving.scoring.named_scorer import NamedReply, NamedScorer, Result
from serving.scoring.scorer import ScoredBatch
from serving.server.calls import Replies, check_reply_size, counts_ids


class NamedCalls:
    """The `Calls` of a named model."""

    def __init__(self, scorer: NamedScorer, options: ModelOptions) -> None:
        self._scorer, self._options = scorer, options
        self._signature = signature = scorer.signature
        self._inputs = {tensor.name: tensor for tensor in signature.inputs}
        by_row = (t for t in signature.inputs if signature.batched or t.name in signature.shared)
        self._sequences = [t.name for t in by_row if ANY_SIZE in t.shape[1:]]
        self._delta, self._defaulted = signature.own_output(DELTA), signature.own_output(DEFAULTED)
        self._row_bytes = signature.reply_row_bytes

    def check(self, _request: Any, tensors: Tensors) -> Tensors:
        signature = self._signature
        checked = self._scorer.check(
            {
                name: signature.from_wire(self._inputs[name], array)
                for name, array in tensors.items()
            }
        )
        limit = self._options.max_ids_per_row
        for name in self._sequences:
            if (size := checked[name][:1].size) > limit:
                raise InputError(
                    f"{name}: each row has {size} values, over the limit of {limit} "
                    "(max_ids_per_row in the model's config)"
                )
        if signature.shared and (rows := signature.rows(checked)) > MAX_ROWS:
            raise InputError(
                f"{signature.rows_input}: it has {rows} rows, over the limit of {MAX_ROWS}"
            )
        if signature.batched:
            subject = signature.rows_input or next(iter(checked))
            check_reply_size(subject, signature.rows(checked), self._row_bytes, self._options)
        return checked

    def score(self, checked: Sequence[Tensors]) -> tuple[ScoredBatch, Replies]:
        """Score requests. The batch's results, which the metrics read, are their first outputs."""
        may_default = self._options.on_outage == "default"
        scored = self._scorer.score(checked, default_lost_rows=may_default)
        results = list(map(self._within_limit, scored.results))
        firsts = [
            r if isinstance(r, Error) else np.atleast_1d(next(iter(r.outputs.values())))
            for r in results
        ]
        batch = ScoredBatch(firsts, [], [], scored.lookup_seconds, scored.compute_seconds)

        def reply(number: int, request: Any) -> Tensors:
            result = results[number]
            assert isinstance(result, NamedReply)
            return self._reply(request, checked[number], result)

        return batch, reply

    def _within_limit(self, result: Result) -> Result:
        """Refuse a reply that is too large. Only some outputs' sizes are known beforehand."""
        if isinstance(result, Error):
            return result
        size, limit = sum(o.nbytes for o in result.outputs.values()), self._options.max_reply_mib
        if size > limit << 20:
            return InputError(
                f"the reply would have {size:,} bytes, over the limit of {limit} MiB "
                "(max_reply_mib in the model's config); send a smaller request"
            )
        return result

    def _reply(self, request: Any, checked: Tensors, reply: NamedReply) -> Tensors:
        signature, wanted = self._signature, request.requested_output_names()
        tensors = {n: signature.to_wire(a) for n, a in reply.outputs.items() if n in wanted}
        shape = (signature.rows(checked), 1) if signature.batched else (1,)
        if self._delta in wanted:
            tensors[self._delta] = np.full(shape, reply.delta, np.int32)
            if counts_ids(request):
                counts = self._scorer.id_counts(checked).reshape(-1)
                tensors[self._delta] = np.array([reply.delta, *counts], np.int32).reshape(1, -1)
        if self._defaulted in wanted:
            lost = np.zeros(shape, np.int32) if reply.lost_ids is None else reply.lost_ids
            tensors[self._defaulted] = lost.reshape(shape)
        return tensors
