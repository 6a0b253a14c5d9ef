"""Running a dense graph in compiled kernels on a GPU, in one pipeline with its lookups."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import cast

from torch import Tensor

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.base.arrays import Array, TensorType
from embedding_backend.base.errors import DeviceError
from embedding_backend.gpu.arena import Arena, for_rows
from embedding_backend.gpu.device import Gpu, Launch, in_turn
from embedding_backend.gpu.lookup import GpuLookup
from embedding_backend.gpu.packing import Chunk, HostBatch, PaddedSizes, Ports
from embedding_backend.gpu.pipeline import MIN_PADDED_ROWS, Pipeline
from embedding_backend.tables import BatchResult, Tables
from serving.compiler.gpu.launches import take_rows
from serving.compiler.gpu.program import GpuProgram
from serving.compiler.values import INT64, PerRow
from serving.scoring.compiled import Plans
from serving.scoring.dense import REQUEST_OF_ROW, PipelineExecutor

_TF32_CAPABILITY = (8, 0)


class CompiledGpuExecutor(PipelineExecutor):
    """The plans of one graph, after the `lookups` that give it vectors.

    Each lookup has a layout, and so many rows of bags for each row. The inputs and lookups in
    `per_request` have a row for each request. Unless the plans have one for requests, a batch is
    then one request.
    """

    def __init__(
        self,
        plans: Plans,
        tables: Tables,
        lookups: Mapping[str, tuple[FeatureLayout, int]],
        per_request: Collection[str] = (),
    ) -> None:
        self._tables, lookup = tables, cast(GpuLookup, tables.lookup)
        if lookup.gpu.capability < _TF32_CAPABILITY:
            raise DeviceError(
                f"dense_executor is compiled, but {lookup.gpu.name} has no tensor cores for TF32; "
                "that needs compute capability 8.0, as an A100 has"
            )
        read = _types(plans.rows.inputs) | _types(plans.requests.inputs if plans.requests else {})
        self._read = {name: part for name, part in read.items() if name not in plans.broadcasts}
        inputs = {name: part for name, part in self._read.items() if name not in lookups}
        if plans.requests:
            inputs[REQUEST_OF_ROW] = (INT64, (1,))
        outputs, fewest_requests = (
            _types(plans.rows.outputs),
            MIN_PADDED_ROWS if plans.requests else 1,
        )
        self._ports = Ports(inputs, lookups, outputs, per_request, fewest_requests)
        self._fewest_rows, self._joins_requests = plans.rows.fewest_rows, bool(plans.requests)
        with lookup.gpu.active():
            self._pipeline = Pipeline(
                lookup, self._ports, _DensePart(plans, lookup.gpu, per_request)
            )

    def takes(self, rows: int, types: Mapping[str, TensorType], bags: Mapping[str, Bags]) -> bool:
        def count(name: str) -> int:
            return 1 if name in self._ports.per_request else rows

        lookups = self._ports.lookups
        return (
            rows >= self._fewest_rows
            and all(types[name] == for_rows(count(name), part) for name, part in self._read.items())
            and all(bags[name].rows == count(name) * own for name, (_, own) in lookups.items())
        )

    def run(
        self,
        rows: int,
        inputs: Mapping[str, Array],
        bags: Mapping[str, Bags],
        *,
        dry_run: bool = False,
        default_lost_rows: bool = False,
    ) -> BatchResult[dict[str, Array]]:
        requests = 1
        if self._joins_requests:
            name = next(iter(self._ports.per_request))
            requests = bags[name].rows if name in bags else len(inputs[name])
        return self._tables.run_pipeline(
            self._pipeline,
            HostBatch(rows, requests, inputs, bags),
            dry_run=dry_run,
            default_lost_rows=default_lost_rows,
        )


class _DensePart:
    """A pipeline's `DensePart`. In shared calls, the first chunk also runs the requests' plan."""

    def __init__(self, plans: Plans, gpu: Gpu, per_request: Collection[str]) -> None:
        self._gpu, self._broadcasts = gpu, plans.broadcasts
        self._rows = GpuProgram(plans.rows, gpu, once=per_request)
        self._requests = plans.requests and GpuProgram(plans.requests, gpu)
        self._once = _types(plans.requests.outputs if plans.requests else {})
        self._once_arena, self._broadcast_arena = Arena(gpu.zeros), Arena(gpu.zeros)

    def bind(self, chunks: Sequence[Chunk], sizes: PaddedSizes) -> list[Launch]:
        once = _tensors(self._once_arena, sizes.requests, self._once)
        repeated = _tensors(
            self._broadcast_arena,
            sizes.rows,
            {name: self._once[source] for name, source in self._broadcasts.items()},
        )
        launches: list[Launch] = []
        for chunk in chunks:
            header, work = chunk.ids.header, []
            if self._requests and chunk is chunks[0]:
                own_header = chunk.requests_header
                work.append(self._requests.bind(own_header, sizes.requests, chunk.inputs, once))
            for name, source in self._broadcasts.items():
                request_of_row = chunk.inputs[REQUEST_OF_ROW]
                work.append(
                    take_rows(self._gpu, header, once[source], request_of_row, repeated[name])
                )
            inputs = chunks[0].inputs | chunk.inputs | repeated
            work.append(self._rows.bind(header, sizes.rows, inputs, chunk.outputs))
            launches.append(partial(in_turn, work))
        return launches


def _types(values: Mapping[str, PerRow]) -> dict[str, TensorType]:
    return {name: (value.dtype, value.shape) for name, value in values.items()}


def _tensors(arena: Arena, rows: int, parts: Mapping[str, TensorType]) -> dict[str, Tensor]:
    return arena.lay_out({name: for_rows(rows, part) for name, part in parts.items()})[1]
