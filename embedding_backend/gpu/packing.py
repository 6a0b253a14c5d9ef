"""Everything that a batch sends to the GPU, in one buffer, and all that it gets back, in another.

A large batch is cut into *chunks* of rows. Each has its own headers, ids and inputs in the buffer,
and its own vectors. The ids of all of a chunk's lookups are joined, so that one probe finds them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.base.arrays import Array, TensorType
from embedding_backend.gpu.arena import Arena, for_rows
from embedding_backend.gpu.batch import DeviceBags, DeviceIds, Scratch, header_words
from embedding_backend.gpu.common import HEADER_WORDS, N_ROWS
from embedding_backend.gpu.device import Gpu

_INT32, _INT64, _FLOAT = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)
# A chunk has a header for its ids and rows, one for the requests, and then one for each lookup.
_OF_ROWS, _OF_REQUESTS, _FIRST_OF_LOOKUPS = range(3)
_JOINED = ("headers", "ids", "tables")  # A chunk has one of each, for all its lookups.


@dataclass(frozen=True)
class Ports:
    """What a dense part takes and gives, by name. A type is that of one row's part of a tensor.

    The inputs and lookups in `per_request` have such a part for each request instead. A batch's
    requests are padded to `fewest_requests` or more.
    """

    inputs: Mapping[str, TensorType]  # from the host
    lookups: Mapping[str, tuple[FeatureLayout, int]]  # each one's rows of bags, for a row
    outputs: Mapping[str, TensorType]
    per_request: Collection[str]
    fewest_requests: int


@dataclass(slots=True)
class HostBatch:
    """A batch's values, which agree with its dense part's `Ports`."""

    rows: int
    requests: int  # 1 unless shared calls were joined
    inputs: Mapping[str, Array]
    bags: Mapping[str, Bags]


class PaddedSizes(NamedTuple):
    """All that a batch's buffers and grids depend on."""

    chunks: int
    rows: int  # in each chunk
    ids: int  # in each chunk
    requests: int


@dataclass(frozen=True)
class Chunk:
    """A chunk on the device. Only the first has the inputs and lookups that are per request."""

    ids: DeviceIds
    bags: list[DeviceBags]
    requests_header: Tensor  # Its N_ROWS counts the requests.
    inputs: dict[str, Tensor]  # including each lookup's vectors
    outputs: dict[str, Tensor]


class Arenas:
    """The memory of all the packings of one dense part."""

    def __init__(self, gpu: Gpu) -> None:
        self.host_in, self.host_out = Arena(gpu.pinned), Arena(gpu.pinned)
        self.device_in, self.device_out, self.vectors = (Arena(gpu.zeros) for _ in range(3))
        # The sizes of the batch in `host_in`, and the rows and requests of its regular chunks.
        self.packed_sizes: PaddedSizes | None = None
        self.regular: dict[int, tuple[int, int]] = {}


class Packing:
    """The place of every tensor of the batches that have the same padded sizes."""

    def __init__(self, ports: Ports, sizes: PaddedSizes, arenas: Arenas, scratch: Scratch) -> None:
        self._ports, self._sizes, self._arenas = ports, sizes, arenas
        sent, vectors = _types(ports, sizes)
        self._host_in, on_host = arenas.host_in.lay_out(sent)
        self._device_in, self._sent = arenas.device_in.lay_out(sent)
        self._arrays = {key: tensor.numpy() for key, tensor in on_host.items()}
        self._vectors = arenas.vectors.lay_out(vectors)[1]

        rows = sizes.chunks * sizes.rows
        results = {name: for_rows(rows, part) for name, part in ports.outputs.items()}
        self._host_out, on_return = arenas.host_out.lay_out(results)
        self._device_out, self._results = arenas.device_out.lay_out(results)
        self._returned = {name: tensor.numpy() for name, tensor in on_return.items()}
        self.chunks = [self._chunk(number, scratch) for number in range(sizes.chunks)]

    def pack(self, batch: HostBatch) -> None:
        """Write a batch to pinned memory. The last batch's upload must have finished."""
        if self._arenas.packed_sizes != self._sizes:
            self._arenas.packed_sizes, self._arenas.regular = self._sizes, {}
        for number in range(self._sizes.chunks):
            start = number * self._sizes.rows
            rows = range(start, min(start + self._sizes.rows, batch.rows))
            self._pack_ids(number, rows, batch)
            for name, (_, shape) in self._ports.inputs.items():
                values = batch.inputs[name]
                if name not in self._ports.per_request:
                    values = values[rows.start * shape[0] : rows.stop * shape[0]]
                elif number:
                    continue
                self._arrays[number, "input", name][: len(values)] = values

    def upload(self) -> None:
        self._device_in.copy_(self._host_in, non_blocking=True)

    def download(self) -> None:
        self._host_out.copy_(self._device_out, non_blocking=True)

    def unpack(self, rows: int) -> dict[str, Array]:
        """Return a copy of the outputs, once they have been downloaded."""
        return {
            name: self._returned[name][: rows * shape[0]].copy()
            for name, (_, shape) in self._ports.outputs.items()
        }

    def _pack_ids(self, number: int, rows: range, batch: HostBatch) -> None:
        headers, ids, tables = (self._arrays[number, kind, ""] for kind in _JOINED)
        # Regular bags have the same tables and offsets whenever they have the same rows.
        bags_are_regular = all(bags.regular for bags in batch.bags.values())
        form = (len(rows), batch.requests)
        is_packed = self._arenas.regular.pop(number, None) == form and bags_are_regular
        count = 0
        for place, name in enumerate(_lookups_of(self._ports, number), _FIRST_OF_LOOKUPS):
            bags, offsets = batch.bags[name], offsets_within(self._ports, name, batch, rows)
            first, stop = int(offsets[0]), int(offsets[-1])
            joined = slice(count, count + stop - first)
            ids[joined] = bags.ids[first:stop]
            if not is_packed:
                tables[joined] = bags.tables[first:stop]
                own_offsets = self._arrays[number, "offsets", name][: len(offsets)]
                np.add(offsets, np.int32(count - first), out=own_offsets)
                headers[place, N_ROWS.value] = (len(offsets) - 1) // len(bags.layout.names)
            count = joined.stop
        headers[_OF_ROWS, :4] = header_words(count, len(rows), self._sizes.ids)
        headers[_OF_REQUESTS, N_ROWS.value] = batch.requests
        if bags_are_regular:
            self._arenas.regular[number] = form

    def _chunk(self, number: int, scratch: Scratch) -> Chunk:
        headers, ids, tables = (self._sent[number, kind, ""] for kind in _JOINED)
        inputs = {
            name: tensor
            for (own, kind, name), tensor in self._sent.items()
            if (own, kind) == (number, "input")
        }
        bags = []
        for place, name in enumerate(_lookups_of(self._ports, number), _FIRST_OF_LOOKUPS):
            layout, offsets = self._ports.lookups[name][0], self._sent[number, "offsets", name]
            inputs[name] = out = self._vectors[number, name]
            bags.append(DeviceBags(layout, headers[place], offsets, out, len(out)))
        return Chunk(
            DeviceIds(headers[_OF_ROWS], ids, tables, self._sizes.ids, scratch),
            bags,
            headers[_OF_REQUESTS],
            inputs,
            {name: t.chunk(self._sizes.chunks)[number] for name, t in self._results.items()},
        )


def offsets_within(ports: Ports, name: str, batch: HostBatch, rows: range) -> Array:
    """Return the offsets of the bags that one lookup has in a chunk with these rows."""
    offsets = batch.bags[name].offsets
    if name in ports.per_request:
        return offsets[:1] if rows.start else offsets
    layout, rows_of_bags = ports.lookups[name]
    bags = rows_of_bags * len(layout.names)
    return offsets[rows.start * bags : rows.stop * bags + 1]


def _lookups_of(ports: Ports, chunk: int) -> list[str]:
    return [name for name in ports.lookups if not (chunk and name in ports.per_request)]


def _types(
    ports: Ports, sizes: PaddedSizes
) -> tuple[dict[tuple[int, str, str], TensorType], dict[tuple[int, str], TensorType]]:
    """Return the types of what is sent, by chunk, kind and name, and those of the vectors."""
    sent: dict[tuple[int, str, str], TensorType] = {}
    vectors: dict[tuple[int, str], TensorType] = {}

    def count(name: str) -> int:
        return sizes.requests if name in ports.per_request else sizes.rows

    for chunk in range(sizes.chunks):
        sent[chunk, "headers", ""] = _INT64, (_FIRST_OF_LOOKUPS + len(ports.lookups), HEADER_WORDS)
        sent[chunk, "ids", ""] = _INT64, (sizes.ids,)
        sent[chunk, "tables", ""] = _INT32, (sizes.ids,)
        for name in _lookups_of(ports, chunk):
            layout, rows_of_bags = ports.lookups[name]
            rows = count(name) * rows_of_bags
            sent[chunk, "offsets", name] = _INT32, (rows * len(layout.names) + 1,)
            vectors[chunk, name] = _FLOAT, (rows, layout.width)
        for name, part in ports.inputs.items():
            if not (chunk and name in ports.per_request):
                sent[chunk, "input", name] = for_rows(count(name), part)
    return sent, vectors
