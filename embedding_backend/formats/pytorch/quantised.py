"""The rows of TorchRec's quantised inference tables, which FBGEMM keeps as bytes.

A row is its values as fp16 or fp32, or else an fp16 scale and bias and then codes of 8, 4 or 2
bits, lowest first. Zeros pad it to an alignment. A state dict records neither the width nor, for
most types, the type, so the width must be given and the type is told from the bytes.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import InputError
from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.pytorch.tensor import Tensor
from embedding_backend.formats.source import SourceTable
from embedding_backend.formats.stored import StoredArray

log = logging.getLogger(__name__)

OPTION = "quantised"
BITS = {"int8": 8, "int4": 4, "int2": 2, "fp16": 16, "fp32": 32}
SCALE_SUFFIXES = ("_qscale", "_qbias")  # of the tensors that hold these, if they are kept apart
_SCALE_BYTES = 4
_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64, 128)
_SAMPLED_ROWS = 4096


@dataclass(frozen=True)
class _Layout:
    """One way to read a table's bytes."""

    kind: str
    width: int

    @property
    def has_codes(self) -> bool:
        return BITS[self.kind] <= 8

    @property
    def size(self) -> int:
        """The bytes of a row, without its padding."""
        return -(-self.width * BITS[self.kind] // 8) + _SCALE_BYTES * self.has_codes

    def fits(self, row_bytes: int) -> bool:
        return any(-(-self.size // step) * step == row_bytes for step in _ALIGNMENTS)

    def codes(self, rows: Array) -> Array:
        bits = BITS[self.kind]
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        spread = (rows[:, _SCALE_BYTES : self.size, None] >> shifts) & np.uint8(2**bits - 1)
        return np.reshape(spread, (len(rows), -1))[:, : self.width]

    def values(self, rows: Array) -> Floats:
        if not self.has_codes:
            return _floats(rows[:, : self.size], BITS[self.kind])
        scale, bias = _floats(rows[:, :_SCALE_BYTES], 16).T[:, :, None]
        with np.errstate(invalid="ignore"):  # `require_finite` names the row
            return np.asarray(self.codes(rows) * scale + bias, np.float32)

    def is_possible(self, rows: Array) -> bool:
        """Tell whether the padding is zeros, and each scale is one that quantising could give."""
        scales_fit = not self.has_codes or (_floats(rows[:, :2], 16) >= 0).all()
        return bool(scales_fit and not rows[:, self.size :].any())

    def spans_its_codes(self, rows: Array) -> bool:
        """Tell whether most rows have the lowest code and the highest, as quantising makes them."""
        if not self.has_codes:
            return False
        codes = self.codes(rows)
        codes = codes[codes.any(axis=1)]
        spanning = (codes.min(axis=1) == 0) & (codes.max(axis=1) == 2 ** BITS[self.kind] - 1)
        return bool(2 * spanning.sum() > len(codes))

    def uses_its_end(self, rows: Array) -> bool:
        """Tell whether the last value is ever other than zero, and so is not padding."""
        return bool(rows[:, self.size - max(1, BITS[self.kind] // 8) : self.size].any())


def is_quantised(tensor: Tensor) -> bool:
    return tensor.dtype == np.uint8 and len(tensor.shape) == 2


def table(
    table_name: str, name: str, tensors: Mapping[str, Tensor], width: int, kind: str | None
) -> tuple[SourceTable, str]:
    """Open the quantised tensor `name` as a table, and return that with the type of its rows.

    `kind` is that type, if the user gave it.
    """
    tensor = tensors[name]
    stored = _with_scales(name, tensors)
    layouts = [_Layout(each, width) for each in BITS if tensor.bits in (None, BITS[each])]
    if name + SCALE_SUFFIXES[0] in tensors:
        layouts = [layout for layout in layouts if layout.has_codes]
    layouts = [layout for layout in layouts if layout.fits(stored.shape[1])]
    if kind and len(layouts) > 1:  # A model's tables may differ in type.
        layouts = [layout for layout in layouts if layout.kind == kind]
    # Rows of zeros read the same under every type, and so say nothing.
    sample = next((block for block in stored.blocks(_SAMPLED_ROWS) if block.any()), None)
    if sample is None:
        layouts = layouts[:1]
    else:
        layouts = [layout for layout in layouts if layout.is_possible(sample)]
        for evidence in (_Layout.spans_its_codes, _Layout.uses_its_end):
            layouts = [layout for layout in layouts if evidence(layout, sample)] or layouts
    subject = f"{tensor.path}: {name} is quantised (uint8 {list(tensor.shape)})"
    if not layouts:
        raise InputError(
            f"{subject}, but its bytes are not FBGEMM's {kind or ', '.join(BITS)} rows {width} "
            "wide. Save the model before quantising it, and quantise here with --dtype"
        )
    if len(layouts) > 1:
        kinds = "|".join(layout.kind for layout in layouts)
        raise InputError(
            f"{subject}, and its bytes fit several types; give --option {OPTION}={kinds}"
        )
    (layout,) = layouts

    def blocks(step: int) -> Iterator[Array]:
        return map(layout.values, stored.blocks(step))

    log.info(
        "Table %s is quantised, and is read as %s rows %d wide.", table_name, layout.kind, width
    )
    rows = StoredArray(tensor.path, np.dtype(np.float32), (tensor.shape[0], width), blocks)
    return table_of(table_name, [TablePart(rows)]), layout.kind


def _with_scales(name: str, tensors: Mapping[str, Tensor]) -> StoredArray:
    """Return a table's bytes, with each row's scale and bias first if they were kept apart."""
    tensors[name].check(name)
    codes = tensors[name].array(name)
    names = [name + suffix for suffix in SCALE_SUFFIXES if name + suffix in tensors]
    if not names:
        return codes
    parts = [tensors[each].array(each) for each in names]
    # Each is one fp16 value a row, or its two bytes.
    forms = [("float16", (codes.shape[0], 1)), ("uint8", (codes.shape[0], 2))]
    if len(parts) != 2 or any((part.dtype.name, part.shape) not in forms for part in parts):
        raise InputError(
            f"{codes.path}: {name} does not have one fp16 scale and bias for each row, as happens "
            "when a quantised table is sharded by columns. Save the model before sharding it"
        )

    def blocks(step: int) -> Iterator[Array]:
        for columns in zip(*(part.blocks(step) for part in (*parts, codes)), strict=True):
            yield np.hstack([column.view(np.uint8) for column in columns])

    return replace(codes, shape=(codes.shape[0], _SCALE_BYTES + codes.shape[1]), blocks=blocks)


def _floats(data: Array, bits: int) -> Floats:
    return np.ascontiguousarray(data).view(f"<f{bits // 8}").astype(np.float32)
