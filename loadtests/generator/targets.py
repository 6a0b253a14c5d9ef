"""The model under load: what is sent to it, and what it must answer, for either signature."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from embedding_backend.base.errors import InputError
from loadtests.generator.named_traffic import check_workload, open_named_traffic
from loadtests.generator.replay import Replay
from loadtests.generator.replies import InferenceReply, check_named_reply, check_reply
from loadtests.generator.traffic import made_up_traffic
from loadtests.generator.wire import Tensors, Traffic
from loadtests.generator.workload import Kind, Workload
from serving.protocol import packed
from serving.protocol.named import NamedSignature, NamedTensor
from serving.protocol.settings import config_parameters
from serving.protocol.signature import Signature, TensorSpec


class Target(Protocol):
    """A model that is known to take a workload."""

    kind: Kind
    outputs: list[str]  # to ask for

    def open_traffic(self, worker: int, workers: int) -> Traffic: ...

    def check(
        self, tensors: Tensors, request_id: str, reply: Sequence[InferenceReply]
    ) -> tuple[int, int]:
        """Raise `WrongReply`, or return the request's rows, and its ids or 0 if that is unknown."""


def open_target(config: dict[str, Any], workload: Workload) -> Target:
    """Tell a model's signature by its config's parameters, since tensors may have any names."""
    signature = NamedSignature.from_parameters(config_parameters(config))
    target = _Packed(config, workload) if signature is None else _Named(signature, config, workload)
    max_rows = int(config.get("max_batch_size", 0))
    if signature is not None:
        max_rows = signature.max_rows(max_rows)
    if 0 < max_rows < workload.row_range[1]:
        raise InputError(f"--rows {workload.rows}: {workload.model} takes at most {max_rows} rows")
    return target


class _Packed:
    kind: Kind = "packed"

    def __init__(self, config: dict[str, Any], workload: Workload) -> None:
        self._workload, self._parameters = workload, config_parameters(config)
        self._signature = signature = Signature.from_config(config)
        if not packed.is_packed(signature):
            names = ", ".join([*signature.inputs, *signature.outputs])
            raise InputError(f"{workload.model} is not a ctrserve model: its tensors are {names}")
        self.outputs = [packed.main_output(signature)]

    def open_traffic(self, worker: int, workers: int) -> Traffic:
        if self._workload.log:
            return Replay(self._workload, self._signature, self._parameters, worker / workers)
        return made_up_traffic(self._workload, self._signature, worker)

    def check(
        self, tensors: Tensors, request_id: str, reply: Sequence[InferenceReply]
    ) -> tuple[int, int]:
        ids, lengths = tensors[packed.IDS], tensors.get(packed.LENGTHS)
        check_reply(self._signature, reply[0], request_id, len(ids))
        return len(ids), ids.size if lengths is None else int(lengths.sum())


class _Named:
    def __init__(
        self, signature: NamedSignature, config: dict[str, Any], workload: Workload
    ) -> None:
        check_workload(signature, workload)
        self._signature, self._workload = signature, workload
        self._parameters = config_parameters(config)
        self._specs = {tensor.name: self._spec_of(tensor) for tensor in signature.outputs}
        self.kind: Kind = "batched" if signature.batched else "unbatched"
        self.outputs = list(self._specs)

    def open_traffic(self, worker: int, workers: int) -> Traffic:
        start_share = worker / workers
        return open_named_traffic(self._workload, self._signature, self._parameters, start_share)

    def check(
        self, tensors: Tensors, request_id: str, reply: Sequence[InferenceReply]
    ) -> tuple[int, int]:
        batch = (max(map(len, tensors.values())),) if self._signature.batched else ()
        check_named_reply(self._specs, reply, request_id, batch)
        return batch[0] if batch else 1, 0

    def _spec_of(self, output: NamedTensor) -> TensorSpec:
        """Return an output's type and shape on the wire, without the batch if it has one."""
        rank = len(output.shape)
        added = self._signature.to_wire(np.empty((0,) * rank)).shape[rank:]
        return TensorSpec(output.datatype, output.shape[self._signature.batched :] + added)
