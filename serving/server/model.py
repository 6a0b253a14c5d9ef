"""The class that Triton's Python backend runs: one for each model instance, in its own process.

Every stored model folder imports it from this module, so neither may be renamed.
"""

from serving.server.loading import end_loading

# isort: split

import json
import logging
import sys
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error, FormatError, InputError, StoreError
from serving.protocol.heartbeat import Heartbeat
from serving.protocol.named import defaulted_output
from serving.protocol.settings import LOG_PREFIX, config_parameters
from serving.protocol.signature import Signature
from serving.protocol.status import reporting_load_failure, status_folder
from serving.scoring.dense import is_out_of_memory
from serving.server.abandoned import AbandonedRequests
from serving.server.calls import Calls
from serving.server.instance import Instance, model_options
from serving.server.metrics import Metrics
from serving.server.named_calls import NamedCalls
from serving.server.packed_calls import PackedCalls
from serving.server.raw_text import take_text_raw, unwrapped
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
        end_loading()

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
        self._options = model_options(args, config)
        if self._options.on_outage == "default":
            _require_defaulted_output(config)
        self._instance = Instance(args, self._options)
        engine = self._instance.engine
        self._calls: Calls = (
            PackedCalls(engine, self._options)
            if engine.named is None
            else NamedCalls(engine.named, self._options)
        )
        if engine.named is not None and engine.named.strings is not None:
            take_text_raw()
        self._damaged_requests = 0
        self._reshaped = [tensor["name"] for tensor in config["input"] if tensor.get("reshape")]
        self._metrics = Metrics(engine, args)
        self._abandoned = AbandonedRequests(args)
        self._shedder = open_shedder(args, config)
        self._heartbeat = Heartbeat(status_folder(), args["model_name"], int(args["model_version"]))
        for note in engine.executor_notes:
            log.info("version %s: %s", args["model_version"], note)
        log.info("version %s is warm on %s", args["model_version"], engine.tables.device)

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
        accepted: dict[int, Any] = {}  # by place in `requests`
        for place, request in enumerate(requests):
            try:
                accepted[place] = self._prepare(request)
            except InputError as error:
                responses[place] = _refusal(error)
            except FormatError as error:
                responses[place] = self._refuse_for_damage(error)
        validated = time.perf_counter()
        batch, reply = self._calls.score(list(accepted.values()))
        scored = time.perf_counter()
        for number, (place, result) in enumerate(zip(accepted, batch.results, strict=True)):
            if isinstance(result, Error):
                responses[place] = _refusal(result)
            else:
                outputs = reply(number, requests[place]).items()
                tensors = [pb_utils.Tensor(name, array) for name, array in outputs]
                responses[place] = pb_utils.InferenceResponse(tensors)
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

    def _refuse_for_damage(self, error: FormatError) -> Any:
        """Fail a request that needs a damaged part of a vocabulary. Others may not need it."""
        self._damaged_requests += 1
        if self._damaged_requests.bit_count() == 1:  # ever more rarely
            log.warning("warning: %s", error)
        return error_response(str(error), pb_utils.TritonError.INTERNAL)

    def _prepare(self, request: Any) -> Any:
        tensors = {tensor.name(): unwrapped(tensor.as_numpy()) for tensor in request.inputs()}
        for name in self._reshaped:
            if name in tensors:
                tensors[name] = _without_added_axis(name, tensors[name])
        return self._calls.check(request, tensors)


def _require_defaulted_output(config: dict[str, Any]) -> None:
    name, spec = defaulted_output(config_parameters(config))
    if name not in Signature.from_config(config).outputs:
        raise InputError(
            f"on_outage=default needs the output {spec.config_entry(name)} in the model's config"
        )


def _without_added_axis(name: str, tensor: Array) -> Array:
    """Undo the `reshape` that the supervisor puts in the config, which makes [B, L] into [B, 1, L].

    When B is 0, Triton leaves that axis out.
    """
    if len(tensor.shape) < 3:
        raise InputError(f"{name}: the request has no rows")
    return tensor.reshape(tensor.shape[:1] + tensor.shape[2:])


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
