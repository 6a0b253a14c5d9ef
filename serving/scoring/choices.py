"""Which of a version's graphs are compiled, and why ONNX Runtime runs the others."""

import logging
from collections.abc import Collection
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from embedding_backend.base.errors import InputError
from serving.compiler.lowering import lower
from serving.compiler.targets import GPU, host_targets
from serving.compiler.values import Unsupported
from serving.protocol.options import ExecutorChoice
from serving.repository.layout import DENSE_GRAPH, SHARED_GRAPH, ModelInfo
from serving.repository.named_info import INDEX_GRAPH
from serving.scoring.compiled import Plans, plan_shared_graph
from serving.scoring.dense import per_request_inputs

log = logging.getLogger(__name__)


class Choices:
    """By file name, the `plans` of the graphs that can be compiled, and `notes` on all graphs.

    A named model's graphs for shared calls have one note, under the name of a packed model's.
    """

    def __init__(
        self, folder: Path, info: ModelInfo, wanted: ExecutorChoice = "auto", *, gpu: bool = False
    ) -> None:
        self._folder, self._info, self._wanted, self._gpu = folder, info, wanted, gpu
        self.plans: dict[str, Plans] = {}
        self.notes: dict[str, str] = {}
        if info.named is not None:
            self._choose(INDEX_GRAPH)
            self._choose(DENSE_GRAPH)
            if info.named.shared:
                self.notes[SHARED_GRAPH] = (
                    f"shared calls run in the kernels of {DENSE_GRAPH}"
                    if gpu and DENSE_GRAPH in self.plans
                    else "the graphs for shared calls run in ONNX Runtime"
                )
        elif info.has_dense_part:
            self._choose(DENSE_GRAPH)
            if info.shares:
                self._choose(SHARED_GRAPH, per_request_inputs(info))

    def reject(self, name: str, cause: str) -> None:
        """Leave to ONNX Runtime a graph that was compiled, and that failed its check."""
        del self.plans[name]
        self._pass_over(name, cause)
        log.warning("warning: %s is not compiled, since %s", name, cause)

    def _choose(self, name: str, per_request: Collection[str] = ()) -> None:
        if cause := self._why_not_to_try(name):
            self._pass_over(name, cause)
            return
        target, named = GPU if self._is_on_gpu(name) else host_targets()[0], self._info.named
        fewest_rows = named.fewest_rows if named else 1
        try:
            model = onnx.load(self._folder / name)
            self.plans[name] = (
                plan_shared_graph(model, target, per_request)
                if per_request
                else Plans(lower(model, target, fewest_rows=fewest_rows))
            )
            self.notes[name] = f"{name} runs in compiled kernels, with {target.name}"
        except (Unsupported, DecodeError) as error:
            self._pass_over(name, str(error))

    def _why_not_to_try(self, name: str) -> str | None:
        named, on_gpu = self._info.named, self._is_on_gpu(name)
        causes = {
            "dense_executor says so": self._wanted == "onnxruntime",
            "a GPU compiles only with dense_executor=compiled": on_gpu and self._wanted == "auto",
            "this processor lacks AVX2": not on_gpu and not host_targets(),
            "it is int8": self._info.dense_dtype == "int8",
            "the model is unbatched": named is not None and not named.signature.batched,
        }
        return next((cause for cause, holds in causes.items() if holds), None)

    def _is_on_gpu(self, name: str) -> bool:
        return self._gpu and name != INDEX_GRAPH

    def _pass_over(self, name: str, cause: str) -> None:
        if self._wanted == "compiled" and name != INDEX_GRAPH:
            raise InputError(f"dense_executor is compiled, but {name} cannot be, since {cause}")
        self.notes[name] = f"{name} runs in ONNX Runtime, since {cause}"
