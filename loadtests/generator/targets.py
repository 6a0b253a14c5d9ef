"""The model under load: what is sent to it, and what it must answer, for either signature."""

from collections.abc import Sequence
from typing import Any, Protocol

from loadtests.generator.named_traffic import check_workload, open_named_traffic
from loadtests.generator.replies import InferenceReply, check_named_reply, check_reply
from loadtests.generator.traffic import Tensors, Traffic, checked_signature, open_traffic
from loadtests.generator.workload import Kind, Workload
from serving.protocol import packed
from serving.protocol.named import NamedSignature, rows_of
from serving.protocol.settings import config_parameters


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
    return _Packed(config, workload) if signature is None else _Named(signature, config, workload)


class _Packed:
    kind: Kind = "packed"

    def __init__(self, config: dict[str, Any], workload: Workload) -> None:
        self._workload, self._signature = workload, checked_signature(config, workload)
        self.outputs = [packed.main_output(self._signature)]

    def open_traffic(self, worker: int, workers: int) -> Traffic:
        return open_traffic(self._workload, self._signature, worker, workers)

    def check(
        self, tensors: Tensors, request_id: str, reply: Sequence[InferenceReply]
    ) -> tuple[int, int]:
        ids = tensors[packed.IDS]
        check_reply(self._signature, reply[0], request_id, len(ids))
        return len(ids), ids.size


class _Named:
    def __init__(
        self, signature: NamedSignature, config: dict[str, Any], workload: Workload
    ) -> None:
        check_workload(signature, config, workload)
        self._signature, self._config, self._workload = signature, config, workload
        self._specs = signature.on_wire().outputs
        self.kind: Kind = "batched" if signature.batched else "unbatched"
        self.outputs = [tensor.name for tensor in signature.outputs]

    def open_traffic(self, worker: int, workers: int) -> Traffic:
        return open_named_traffic(self._workload, self._signature, self._config, worker / workers)

    def check(
        self, tensors: Tensors, request_id: str, reply: Sequence[InferenceReply]
    ) -> tuple[int, int]:
        batch = (rows_of(tensors),) if self._signature.batched else ()
        check_named_reply({n: self._specs[n] for n in self.outputs}, reply, request_id, batch)
        return batch[0] if batch else 1, 0
