"""The class that Triton's Python backend runs: one for each model instance, in its own process.

Every stored model folder imports it from this module, so neither may be renamed.
"""

import json
import logging
import os
import sys
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error, InputError, StoreError
from serving.protocol.heartbeat import Heartbeat
from serving.protocol.packed import COUNT_SPEC, DEFAULTED, DELTA
from serving.protocol.settings import LOG_PREFIX
from serving.protocol.signature import Signature
from serving.protocol.status import reporting_load_failure, status_folder
from serving.scoring.request import Request
from serving.server.instance import Instance, model_options
from serving.server.metrics import Metrics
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
            return self._answer(requests)
        return self._shedder.answer_or_refuse(requests, self._answer)

    def finalize(self) -> None:
        if self._shedder is not None:
            self._shedder.close()
        self._heartbeat.close()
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
        self._metrics = Metrics(self._engine, args)
        self._shedder = open_shedder(args, config)
        name = f"model {args['model_name']} version {args['model_version']} (process {os.getpid()})"
        self._heartbeat = Heartbeat(status_folder(), name)
        log.info("version %s is warm on %s", args["model_version"], self._engine.tables.device)

    def _answer(self, requests: list[Any]) -> list[Any]:
        with self._heartbeat:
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
            for number, (place, result) in enumerate(zip(accepted, batch.results, strict=True)):
                if isinstance(result, Error):
                    responses[place] = _refusal(result)
                else:
                    lost_ids = batch.lost_ids[number] if batch.lost_ids else None
                    responses[place] = self._reply(
                        requests[place], result, batch.run.delta, lost_ids
                    )
            self._metrics.record(
                batch, len(requests), validated - started, time.perf_counter() - scored
            )
            return responses

    def _prepare(self, request: Any) -> Request:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        inputs = self._engine.inputs
        parameters = json.loads(request.parameters()) if inputs.shared else {}
        return inputs.check_from_wire(tensors, parameters, self._options.max_ids_per_row)

    def _reply(self, request: Any, output: Array, delta: int, lost_ids: Array | None) -> Any:
        tensors = [pb_utils.Tensor(self._engine.info.output, output)]
        wanted = request.requested_output_names()
        if DELTA in wanted:
            tensors.append(pb_utils.Tensor(DELTA, np.full((len(output), 1), delta, np.int32)))
        if DEFAULTED in wanted:
            counts = np.zeros(len(output), np.int32) if lost_ids is None else lost_ids
            tensors.append(pb_utils.Tensor(DEFAULTED, counts.reshape(-1, 1)))
        return pb_utils.InferenceResponse(tensors)


def _refusal(error: Error) -> Any:
    kind = pb_utils.TritonError
    code = kind.UNAVAILABLE if isinstance(error, StoreError) else kind.INVALID_ARG
    return pb_utils.InferenceResponse([], kind(str(error), code))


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
