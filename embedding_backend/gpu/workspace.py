"""The buffers that one batch passes through. They never move, so graphs can be replayed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.gpu.batch import (
    MIN_PADDED_IDS,
    DeviceBags,
    DeviceIds,
    Scratch,
    header_words,
    padded_size,
)
from embedding_backend.gpu.common import HEADER_WORDS
from embedding_backend.gpu.device import Gpu

COPY_STEP = 1024  # values; copies are rounded up to a multiple, so few slices are needed


@dataclass(frozen=True)
class Capacity:
    """The largest batch that a workspace can take."""

    ids: int = MIN_PADDED_IDS
    bags: int = 0
    values: int = 0  # of the pooled output

    def grown_for(self, batch: Bags) -> "Capacity":
        """Return this same object if the padded batch fits, or else a capacity that it fits."""
        rows = padded_size(batch.rows)
        ids = padded_size(len(batch.ids), MIN_PADDED_IDS)
        bags = rows * len(batch.layout.names)
        values = rows * batch.layout.width
        if ids <= self.ids and bags <= self.bags and values <= self.values:
            return self
        return Capacity(max(self.ids, ids), max(self.bags, bags), max(self.values, values))


class Workspace:
    """One batch's inputs, intermediate results and output. A larger batch needs a new workspace."""

    def __init__(self, gpu: Gpu, capacity: Capacity, *, staged: bool) -> None:
        self.capacity = capacity
        ids = capacity.ids
        self.request = gpu.zeros(HEADER_WORDS + ids, torch.int64)  # one copy brings both parts
        self.header, self.ids = self.request[:HEADER_WORDS], self.request[HEADER_WORDS:]
        self.tables = gpu.zeros(ids, torch.int32)
        self.offsets = gpu.zeros(capacity.bags + 1, torch.int32)
        self._host = [
            gpu.pinned(len(t), t.dtype) for t in (self.request, self.tables, self.offsets)
        ]
        self._host_arrays = [tensor.numpy() for tensor in self._host]
        # If `tables` and `offsets` are those of regular bags: of which layout, and how many rows.
        self._regular_layout: FeatureLayout | None = None
        self._regular_rows = 0

        self._scratch = Scratch(gpu, ids, staged=staged)
        self.out = gpu.zeros(capacity.values, torch.float32)
        # Slicing a tensor costs as much as a small copy, so slices are kept.
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._outputs: dict[tuple[int, int], Tensor] = {}

    def device_ids(self, padded_ids: int) -> DeviceIds:
        return DeviceIds(self.header, self.ids, self.tables, padded_ids, self._scratch)

    def device_bags(self, layout: FeatureLayout, padded_rows: int) -> DeviceBags:
        return DeviceBags(layout, self.header, self.offsets, self.out, padded_rows)

    def output(self, rows: int, width: int) -> Tensor:
        """Return the output buffer as float32 [rows, width]."""
        if (rows, width) not in self._outputs:
            self._outputs[rows, width] = self.out[: rows * width].view(rows, width)
        return self._outputs[rows, width]

    def upload(self, bags: Bags) -> None:
        """Start copying a batch in. The last batch's copies must have finished."""
        layout, count = bags.layout, len(bags.ids)
        request, tables, offsets = self._host_arrays
        request[:4] = header_words(count, bags.rows, padded_size(count, MIN_PADDED_IDS))
        request[HEADER_WORDS : HEADER_WORDS + count] = bags.ids
        self._send(0, self.request, HEADER_WORDS + count)
        if bags.regular and self._regular_layout is layout and bags.rows <= self._regular_rows:
            return  # The tables and offsets on the device already start with this batch's.
        tables[:count] = bags.tables
        offsets[: len(bags.offsets)] = bags.offsets
        self._send(1, self.tables, count)
        self._send(2, self.offsets, len(bags.offsets))
        self._regular_layout = layout if bags.regular else None
        self._regular_rows = bags.rows

    def _send(self, buffer: int, device: Tensor, count: int) -> None:
        """Start copying at least `count` values from pinned buffer number `buffer` to `device`."""
        count += -count % COPY_STEP
        if (buffer, count) not in self._copies:
            self._copies[buffer, count] = (device[:count], self._host[buffer][:count])
        target, source = self._copies[buffer, count]
        target.copy_(source, non_blocking=True)
