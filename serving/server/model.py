"""The class that Triton's Python backend runs: one per model instance, in a process of its own."""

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
from serving.protocol.environment import status_folder
from serving.protocol.heartbeat import Heartbeat
from serving.protocol.settings import DEFAULTED, LOG_PREFIX
from serving.scoring.shared_inputs import Request
from serving.server.instance import Instance, model_options
from serving.server.metrics import Metrics

log = logging.getLogger(__name__)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        """Load and warm the version; Triton reports it ready only after this returns."""
        _log_to_stderr(args["model_name"])
        _check_tensor_round_trip()
        config = json.loads(args["model_config"])
        self._options = model_options(args["model_name"], config)
        if self._options.on_outage == "default" and DEFAULTED not in {
            o["name"] for o in config["output"]
        }:
            raise InputError(
                f'on_outage=default needs the output {{ name: "{DEFAULTED}" data_type: TYPE_INT32 '
                "dims: [ 1 ] } in the model's config"
            )
        self._instance = Instance(args, self._options)
        self._engine, self._max_ids = self._instance.engine, self._options.max_ids_per_row
        self._metrics = Metrics(self._engine, args)
        name = f"model {args['model_name']} version {args['model_version']} (process {os.getpid()})"
        self._heartbeat = Heartbeat(status_folder(), name)
        log.info("version %s is warm on %s", args["model_version"], self._engine.tables.device)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Answer a dynamic batch with one lookup and one dense call; a bad request fails alone."""
        with self._heartbeat:
            return self._answer(requests)

    def finalize(self) -> None:
        self._heartbeat.close()
        self._metrics.close()
        self._instance.close()

    def _answer(self, requests: list[Any]) -> list[Any]:
        started = time.perf_counter()
        responses: list[Any] = [None] * len(requests)
        accepted: dict[int, Request] = {}
        for number, request in enumerate(requests):
            try:
                accepted[number] = self._prepare(request)
            except InputError as error:
                responses[number] = _refusal(error)
        validated = time.perf_counter()
        if self._options.on_outage == "default":
            results, defaulted = self._engine.score_with_defaults(list(accepted.values()))
        else:
            results, defaulted = self._engine.score(list(accepted.values())), None
        scored = time.perf_counter()
        outputs, unavailable = [], 0
        for place, (number, result) in enumerate(zip(accepted, results, strict=True)):
            if isinstance(result, Error):
                responses[number] = _refusal(result)
                unavailable += isinstance(result, StoreError)
            else:
                flags = defaulted[place] if defaulted else None
                responses[number] = self._reply(requests[number], result, flags)
                outputs.append(result)
        self._metrics.unavailable += unavailable
        self._metrics.record(
            len(requests) - unavailable, outputs, validated - started, time.perf_counter() - scored
        )
        return responses

    def _prepare(self, request: Any) -> Request:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        # Once a model has an optional input, Triton only counts the inputs it is sent.
        if "ids" not in tensors:
            raise InputError("ids: missing")
        ids = tensors["ids"]
        if not len(ids):
            raise InputError("ids: the request has no rows")
        self._check_length(ids.shape[-1])
        shared = self._engine.sharing.unfolded(tensors) if self._engine.sharing else {}
        if "own_lengths" in tensors and ("lengths" in tensors or not shared):
            raise InputError("own_lengths: it takes the place of lengths, in a shared call only")
        lengths = tensors.get("lengths", tensors.get("own_lengths"))
        prepared = self._engine.prepare(tensors.get("dense"), ids, lengths, shared)
        if prepared.shared is not None:
            self._check_length(ids.shape[-1] + len(prepared.shared.ids))
        return prepared

    def _check_length(self, ids: int) -> None:
        if ids > self._max_ids:
            raise InputError(
                f"ids: each row has {ids} ids, over the limit of {self._max_ids} "
                "(max_ids_per_row in the model's config)"
            )

    def _reply(self, request: Any, output: Array, defaulted: Array | None) -> Any:
        tensors = [pb_utils.Tensor(self._engine.info.output, output)]
        wanted = request.requested_output_names()
        if "delta" in wanted:
            delta = np.full((len(output), 1), self._engine.scorer.delta, np.int32)
            tensors.append(pb_utils.Tensor("delta", delta))
        if DEFAULTED in wanted:
            counts = np.zeros(len(output), np.int32) if defaulted is None else defaulted
            tensors.append(pb_utils.Tensor(DEFAULTED, counts.reshape(-1, 1)))
        return pb_utils.InferenceResponse(tensors)


def _refusal(error: Error) -> Any:
    kind = pb_utils.TritonError
    code = kind.UNAVAILABLE if isinstance(error, StoreError) else kind.INVALID_ARG
    return pb_utils.InferenceResponse([], kind(str(error), code))


def _check_tensor_round_trip() -> None:
    """Under NumPy 2 the backend's stub garbles tensors without any error."""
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
