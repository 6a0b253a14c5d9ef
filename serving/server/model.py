"""The class that Triton's Python backend runs: one for each model instance, in its own process.

Every stored model folder imports it from this module, so neither may be renamed.
"""

import json
import logging
import sys
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error, InputError, StoreError
from serving.protocol.heartbeat import Heartbeat
from serving.protocol.options import reply_rows
from serving.protocol.packed import COUNT_IDS, COUNT_SPEC, DEFAULTED, DELTA
from serving.protocol.settings import LOG_PREFIX, config_parameters
from serving.protocol.signature import Signature
from serving.protocol.status import reporting_load_failure, status_folder
from serving.scoring.dense import is_out_of_memory
from serving.scoring.request import Request
from serving.server.abandoned import AbandonedRequests
from serving.server.instance import Instance, model_options
from serving.server.metrics import Metrics
from serving.server.responses import error_response
from serving.server.shedding import open_shedder

log = logging.getLogger(__name__)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        """Load and warm the version. Triton reports it ready only after this returns."""
        _log_to_stderr(args["model_name"])
        with reporting_load_failure(
            status_folder(), args["model_name"], int(args["model_version"])
        ):
            self._load(args)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Answer a dynamic batch with one lookup and one dense call. A bad request fails alone."""
        if self._shedder is None:
            return self._answer_if_wanted(requests)
        return self._shedder.answer_or_refuse(requests, self._answer_if_wanted)

    def finalize(self) -> None:
        self._heartbeat.close()
        if self._shedder is not None:
            self._shedder.close()
        self._abandoned.close()
        self._metrics.close()
        self._instance.close()

    def _load(self, args: dict[str, str]) -> None:
        _check_tensor_round_trip()
        config = json.loads(args["model_config"])
        self._options = model_options(args["model_name"], config)
        self._may_default = self._options.on_outage == "default"
        if self._may_default and DEFAULTED not in Signature.from_config(config).outputs:
            raise InputError(
                f"on_outage=default needs the output {COUNT_SPEC.config_entry(DEFAULTED)} in the "
                "model's config"
            )
        self._instance = Instance(args, self._options)
        self._engine = self._instance.engine
        self._reshaped = [tensor["name"] for tensor in config["input"] if tensor.get("reshape")]
        self._output = self._engine.inputs.signature.outputs[self._engine.info.output]
        self._reply_rows = reply_rows(self._output, config_parameters(config))
        self._metrics = Metrics(self._engine, args)
        self._abandoned = AbandonedRequests(args)
        self._shedder = open_shedder(args, config)
        self._heartbeat = Heartbeat(status_folder(), args["model_name"], int(args["model_version"]))
        log.info("version %s is warm on %s", args["model_version"], self._engine.tables.device)

    def _answer_if_wanted(self, requests: list[Any]) -> list[Any]:
        with self._heartbeat:
            try:
                return self._abandoned.skip_or_answer(requests, self._answer)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                return self._refuse_for_memory(len(requests), error)

    def _answer(self, requests: list[Any]) -> list[Any]:
        started = time.perf_counter()
        responses: list[Any] = [None] * len(requests)
        accepted: dict[int, Request] = {}  # by place in `requests`
        for place, request in enumerate(requests):
            try:
                accepted[place] = self._prepare(request)
            except InputError as error:
                responses[place] = _refusal(error)
        validated = time.perf_counter()
        batch = self._engine.scorer.score(
            list(accepted.values()), default_lost_rows=self._may_default
        )
        scored = time.perf_counter()
        for place, result, delta, lost_ids in zip(
            accepted, batch.results, batch.deltas, batch.lost_ids, strict=True
        ):
            if isinstance(result, Error):
                responses[place] = _refusal(result)
            else:
                responses[place] = self._reply(
                    requests[place], accepted[place], result, delta, lost_ids
                )
        self._metrics.record(
            batch, len(requests), validated - started, time.perf_counter() - scored
        )
        return responses

    def _refuse_for_memory(self, requests: int, error: Exception) -> list[Any]:
        """Fail a batch that did not fit in memory. A later or a smaller one may fit."""
        cause = str(error).partition("\n")[0] or type(error).__name__
        message = f"the batch ran out of memory; try again, or send fewer rows: {cause}"
        self._metrics.out_of_memory_batches += 1
        if self._metrics.out_of_memory_batches.bit_count() == 1:  # ever more rarely
            log.warning("warning: %s", message)
        code = pb_utils.TritonError.UNAVAILABLE
        return [error_response(message, code) for _ in range(requests)]

    def _prepare(self, request: Any) -> Request:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        for name in self._reshaped:
            if name in tensors:
                tensors[name] = _without_added_axis(name, tensors[name])
        inputs = self._engine.inputs
        parameters = json.loads(request.parameters()) if inputs.shared else {}
        checked = inputs.check_from_wire(tensors, parameters, self._options.max_ids_per_row)
        if (rows := checked.bags.rows) > self._reply_rows:
            size = rows * self._output.row_bytes
            raise InputError(
                f"ids: the reply to {rows} rows would have {size:,} bytes, over the limit of "
                f"{self._options.max_reply_mib} MiB (max_reply_mib in the model's config); send at "
                f"most {self._reply_rows} rows a request"
            )
        return checked

    def _reply(
        self, request: Any, checked: Request, output: Array, delta: int, lost_ids: Array | None
    ) -> Any:
        tensors = [pb_utils.Tensor(self._engine.info.output, output)]
        wanted = request.requested_output_names()
        if DELTA in wanted:
            columns = np.full((len(output), 1), delta, np.int32)
            # Parsing the parameters of every request would slow the smallest ones.
            if f'"{COUNT_IDS}":true' in request.parameters():
                id_counts = self._engine.tables.id_counts(self._engine.inputs.join([checked]).bags)
                columns = np.hstack([columns, id_counts.reshape(len(output), -1)])
            tensors.append(pb_utils.Tensor(DELTA, columns))
        if DEFAULTED in wanted:
            counts = np.zeros(len(output), np.int32) if lost_ids is None else lost_ids
            tensors.append(pb_utils.Tensor(DEFAULTED, counts.reshape(-1, 1)))
        return pb_utils.InferenceResponse(tensors)


def _without_added_axis(name: str, tensor: Array) -> Array:
    """Undo the `reshape` that the supervisor puts in the config, which makes [B, L] into [B, 1, L].

    When B is 0, Triton leaves that axis out.
    """
    if tensor.ndim < 3:
        raise InputError(f"{name}: the request has no rows")
    return tensor[:, 0]


def _refusal(error: Error) -> Any:
    kind = pb_utils.TritonError
    code = kind.UNAVAILABLE if isinstance(error, StoreError) else kind.INVALID_ARG
    return error_response(str(error), code)


def _check_tensor_round_trip() -> None:
    """Refuse to run under NumPy 2, where Triton's stub garbles tensors without any error."""
    sent = np.arange(6, dtype=np.int64).reshape(2, 3)
    tensor = pb_utils.Tensor("probe", sent)
    if np.__version__.split(".")[0] != "1" or not np.array_equal(tensor.as_numpy(), sent):
        raise Error(
            f"Triton's Python backend garbles tensors under NumPy {np.__version__}; "
            "install 'numpy<2'"
        )


def _log_to_stderr(model: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    layout = LOG_PREFIX + "%(model)s: %(message)s"
    handler.setFormatter(logging.Formatter(layout, defaults={"model": model}))
    for package in ("embedding_backend", "serving"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
