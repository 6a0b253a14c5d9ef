"""The buffers that one batch passes through. They never move, so graphs can be replayed."""

import torch
from torch import Tensor

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.gpu.common import HEADER_WORDS
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.fetch_kernels import REGIONS

SMALLEST_BUCKET = 128  # ids
COPY_STEP = 1024  # values
CLAIMS_PER_ID = 2  # the table of distinct misses is at most half full


def bucket(count: int, smallest: int = 1) -> int:
    """Batch sizes are rounded up to a power of two, which bounds the number of graphs."""
    return max(smallest, 1 << (count - 1).bit_length())


def needs(layout: FeatureLayout, bags: Bags) -> tuple[int, int, int]:
    """Room for ids, bags and output values."""
    rows = bucket(bags.rows)
    return bucket(len(bags.ids), SMALLEST_BUCKET), rows * len(layout.names), rows * layout.width


class Workspace:
    def __init__(self, gpu: Gpu, room: tuple[int, ...], *, staged: bool) -> None:
        self.room = room
        ids, bags, values = room
        self.request = gpu.zeros(HEADER_WORDS + ids, torch.int64)  # one copy brings both parts
        self.header, self.ids = self.request[:HEADER_WORDS], self.request[HEADER_WORDS:]
        self.tables = gpu.zeros(ids, torch.int32)
        self.offsets = gpu.zeros(bags + 1, torch.int32)
        self._host = [
            gpu.pinned(len(t), t.dtype) for t in (self.request, self.tables, self.offsets)
        ]
        self._host_arrays = [tensor.numpy() for tensor in self._host]
        self._regular: tuple[FeatureLayout | None, int] = (None, 0)  # what tables and offsets hold

        self.locations = gpu.zeros(ids, torch.int64)
        self.id_slots = gpu.zeros(ids, torch.int32)  # the slot an id hit or won, or -1
        # Distinct misses. `numbers` takes an entry of `claims` to a place in the other three.
        self._cleared = gpu.zeros(REGIONS + 2 * CLAIMS_PER_ID * ids, torch.int32)
        self.regions, self.claims = self._cleared[:REGIONS], self._cleared[REGIONS:]
        self.numbers = gpu.zeros(CLAIMS_PER_ID * ids, torch.int32)
        self.entries = gpu.zeros(ids, torch.int32)
        self.wanted = (gpu.pinned if staged else gpu.zeros)(2 * ids, torch.int64)  # table, id
        self.found = gpu.zeros(2 * ids, torch.int64)  # location, custom score
        self.turns, self.order = gpu.zeros(ids, torch.int32), gpu.zeros(ids, torch.int32)
        self.out = gpu.zeros(values, torch.float32)
        # Slicing a tensor costs as much as a small copy, so slices are kept.
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._outputs: dict[tuple[int, int], Tensor] = {}

    def clear(self, ids: int) -> None:
        self._cleared[: REGIONS + 2 * CLAIMS_PER_ID * ids].zero_()

    def output(self, rows: int, width: int) -> Tensor:
        if (rows, width) not in self._outputs:
            self._outputs[rows, width] = self.out[: rows * width].view(rows, width)
        return self._outputs[rows, width]

    def upload(self, layout: FeatureLayout, bags: Bags) -> None:
        """Start copying a batch in. The last batch's copies must have finished."""
        count = len(bags.ids)
        request, tables, offsets = self._host_arrays
        request[:4] = (count, bags.rows, CLAIMS_PER_ID * bucket(count, SMALLEST_BUCKET) - 1, 0)
        request[HEADER_WORDS : HEADER_WORDS + count] = bags.ids
        self._send(0, self.request, HEADER_WORDS + count)
        if not (bags.regular and self._regular[0] is layout and bags.rows <= self._regular[1]):
            tables[:count], offsets[: len(bags.offsets)] = bags.tables, bags.offsets
            self._send(1, self.tables, count)
            self._send(2, self.offsets, len(bags.offsets))
            self._regular = (layout if bags.regular else None, bags.rows)

    def _send(self, buffer: int, device: Tensor, count: int) -> None:
        count += -count % COPY_STEP
        if (buffer, count) not in self._copies:
            self._copies[buffer, count] = (device[:count], self._host[buffer][:count])
        target, source = self._copies[buffer, count]
        target.copy_(source, non_blocking=True)
