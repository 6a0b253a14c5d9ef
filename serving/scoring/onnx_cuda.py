"""The dense executor for GPUs: ONNX Runtime's CUDA provider, bound to buffers on the GPU.

There are three modes. `synchronised` waits for the lookup, and runs on the provider's own stream.
`stream` puts the provider on the lookup's stream instead, and `graph` also replays it as a CUDA
graph. Those two run the padded size, since a graph gives stale results if a shape or an address
changes. For shared calls that is a pair of sizes: the rows, and the requests.
"""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from embedding_backend.base.errors import DeviceError, InputError
from embedding_backend.gpu.device import Gpu
from serving.protocol.options import DenseMode, EngineOptions
from serving.protocol.packed import SCORE
from serving.scoring.dense import REQUEST_OF_ROW, DenseExecutor, GraphError
from serving.scoring.gpu_executor import GpuExecutor
from serving.scoring.onnx_cpu import RUN_ERRORS, OnnxCpuExecutor, failure_on_values, open_session
from serving.scoring.onnx_edits import load_graph, use_fp16_products
from serving.scoring.value_checks import with_value_checks

log = logging.getLogger(__name__)

CUDA_PROVIDER = "CUDAExecutionProvider"


class OnnxCudaExecutor(GpuExecutor):
    """A `DenseExecutor` that runs an ONNX Runtime session on the lookup's own vectors.

    The inputs in `per_request` have a row for each request. They always run at their padded size,
    which changes no score, since no row belongs to a request in the padding.

    If the graph fails on a batch's values, a `reference` on the CPU names the row and the cause.
    """

    def __init__(
        self,
        session: Any,
        gpu: Gpu,
        mode: DenseMode,
        per_request: Collection[str] = (),
        reference: DenseExecutor | None = None,
    ) -> None:
        super().__init__(gpu)
        self._session, self._mode, self._per_request = session, mode, per_request
        self._reference = reference
        # A binding and its run options, for each set of the inputs' padded sizes and addresses.
        self._bindings: dict[tuple[tuple[int, int], ...], tuple[Any, Any]] = {}

    def launch(self, rows: int, inputs: Mapping[str, Tensor], scores: Tensor) -> None:
        try:
            self._run(rows, inputs, scores)
        except (*RUN_ERRORS, RuntimeError) as error:  # A run on a binding raises the last.
            if (cause := failure_on_values(error)) is None:
                raise
            if self._reference is None:
                raise GraphError(cause) from error
            on_host = {
                name: tensor[: None if name in self._per_request else rows].cpu().numpy()
                for name, tensor in inputs.items()
            }
            # It has scores only if the failure was in the requests' padding.
            scores[:rows] = torch.from_numpy(self._reference.run(rows, on_host, {}))

    def _run(self, rows: int, inputs: Mapping[str, Tensor], scores: Tensor) -> None:
        if self._mode == "synchronised":
            binding = self._bind(rows, inputs, scores)
            self.gpu.synchronize()
            self._session.run_with_iobinding(binding)  # This waits for the provider's stream.
            return
        key = tuple((len(tensor), tensor.data_ptr()) for tensor in inputs.values())
        if key not in self._bindings:
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
            if self._mode == "graph":
                options.add_run_config_entry("gpu_graph_id", str(len(self._bindings) + 1))
            self._bindings[key] = (self._bind(len(scores), inputs, scores), options)
        self._session.run_with_iobinding(*self._bindings[key])

    def _bind(self, rows: int, inputs: Mapping[str, Tensor], scores: Tensor) -> Any:
        """Bind the first `rows` of each tensor to the session, but not a tensor with no columns."""
        binding = self._session.io_binding()
        device = (self.gpu.device.type, self.gpu.device.index or 0)
        for name, tensor in inputs.items():
            if tensor.numel():
                dtype = np.int64 if name == REQUEST_OF_ROW else np.float32
                shape = [len(tensor) if name in self._per_request else rows, *tensor.shape[1:]]
                binding.bind_input(name, *device, dtype, shape, tensor.data_ptr())
        binding.bind_output(SCORE, *device, np.float32, [rows, 1], scores.data_ptr())
        return binding


def open_cuda_executor(
    graph: Path, gpu: Gpu, options: EngineOptions, per_request: Collection[str] = ()
) -> OnnxCudaExecutor:
    """Load a dense graph on a GPU, in the mode and precision that the options ask for."""
    model, mode, reference = load_graph(graph), options.dense_mode, None
    trusted = [REQUEST_OF_ROW] if per_request else []
    if checked := with_value_checks(model, fixed_sizes=True, trusted=trusted):
        # A check waits for the GPU, which a CUDA graph cannot do.
        if mode != "synchronised":
            log.warning("warning: %s runs synchronised, since it has values to check", graph.name)
        model, mode, reference = checked, "synchronised", OnnxCpuExecutor(graph, 1, per_request)
    if options.dense_fp16 and not use_fp16_products(model):
        raise InputError(f"dense_fp16 was asked for, but {graph} has no matrix product")
    is_edited = checked or options.dense_fp16
    session = cuda_session(model.SerializeToString() if is_edited else graph, gpu, mode)
    return OnnxCudaExecutor(session, gpu, mode, per_request, reference)


def cuda_session(graph: Path | bytes, gpu: Gpu, mode: DenseMode) -> Any:
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError(
            "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in place of "
            "onnxruntime, or use --device cpu"
        )
    onnxruntime.preload_dlls()  # CUDA and cuDNN from the wheels that came with torch
    # TF32, the provider's default, would move scores by about 1e-3.
    settings = {"device_id": str(gpu.device.index), "use_tf32": "0"}
    if mode != "synchronised":
        settings["user_compute_stream"] = str(gpu.stream.cuda_stream)
    if mode == "graph":
        settings["enable_cuda_graph"] = "1"
    session = open_session(graph, 1, [(CUDA_PROVIDER, settings)])
    # Without its libraries, the provider only logs a warning and leaves the work to the CPU.
    if CUDA_PROVIDER not in session.get_providers():
        raise DeviceError(
            "ONNX Runtime could not start its CUDA provider, which needs CUDA 13 and cuDNN 9; "
            "install them, or use --device cpu"
        )
    return session
