"""A batch as the kernels see it: tensors on the device, which never move."""

from dataclasses import dataclass

import torch
from torch import Tensor

from embedding_backend.bags import FeatureLayout
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.fetch_kernels import MOST_REGIONS

MIN_PADDED_IDS = 128
CLAIMS_PER_ID = 2  # the table of distinct misses is at most half full


def padded_size(count: int, smallest: int = 1) -> int:
    """Round a batch's size up to a power of two, which bounds the number of CUDA graphs."""
    return max(smallest, 1 << (count - 1).bit_length())


def header_words(ids: int, rows: int, padded_ids: int) -> tuple[int, int, int, int]:
    """Return a header's N_IDS, N_ROWS, CLAIM_MASK and DISTINCT, as the host sends them."""
    return ids, rows, CLAIMS_PER_ID * padded_ids - 1, 0


class Scratch:
    """What the kernels hand to each other, for up to `ids` ids.

    With `staged`, the list of distinct misses is in pinned host memory, where the CPU reads it.
    """

    def __init__(self, gpu: Gpu, ids: int, *, staged: bool) -> None:
        self.capacity = ids
        self.locations = gpu.zeros(ids, torch.int64)
        self.id_slots = gpu.zeros(ids, torch.int32)  # the slot an id hit or won, or -1
        # Distinct misses. `numbers` takes an entry of `claims` to a place in `entries`, `wanted`
        # and `found`.
        self._cleared = gpu.zeros(MOST_REGIONS + 2 * CLAIMS_PER_ID * ids, torch.int32)
        self.regions, self.claims = self._cleared[:MOST_REGIONS], self._cleared[MOST_REGIONS:]
        self.numbers = gpu.zeros(CLAIMS_PER_ID * ids, torch.int32)
        self.entries = gpu.zeros(ids, torch.int32)
        allocate_wanted = gpu.pinned if staged else gpu.zeros
        self.wanted = allocate_wanted(2 * ids, torch.int64)  # table, id
        self.found = gpu.zeros(2 * ids, torch.int64)  # location, priority
        self.turns = gpu.zeros(ids, torch.int32)  # a zero-copy miss's place within its region
        self.order = gpu.zeros(ids, torch.int32)  # the zero-copy misses, region by region

    def clear(self, ids: int) -> None:
        """Zero the regions' counts, and the claims of a batch with this padded number of ids."""
        self._cleared[: MOST_REGIONS + 2 * CLAIMS_PER_ID * ids].zero_()


@dataclass(frozen=True)
class DeviceIds:
    """The ids of one probe, each with its table. The header says how many there are."""

    header: Tensor
    ids: Tensor
    tables: Tensor
    padded_ids: int
    scratch: Scratch


@dataclass(frozen=True)
class DeviceBags:
    """Bags of a probe's ids, and where their vectors go. The header counts their rows."""

    layout: FeatureLayout
    header: Tensor
    offsets: Tensor
    out: Tensor
    padded_rows: int
