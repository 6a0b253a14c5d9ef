"""A kernel for each kind of operation. All read the number of rows from a header on the device.

A kernel finds a slot through `places`, which has two words for each buffer: its address, and the
bytes from one row to the next. A constant has 0 for those. Each output is written in order.
"""

import triton.language as tl

from embedding_backend.gpu.common import N_ROWS, jit
from serving.compiler.gpu.functions import apply, cast, with_epilogue
from serving.compiler.gpu.operations import NO_SLOT
from serving.compiler.kernels.step import SLOTS_PER_BUFFER

_NO_SLOT, _SLOTS_PER_BUFFER = tl.constexpr(NO_SLOT), tl.constexpr(SLOTS_PER_BUFFER)


@jit
def linear(
    header: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    constants: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute a tile of a layer. `weight` [columns, inputs] and `bias` are padded with zeros.

    In tf32x3, tensor cores multiply the upper and the lower halves of floats apart. Three such
    products are nearly as accurate as one in float32.
    """
    rows = tl.load(header + N_ROWS) * HEIGHT
    first = tl.program_id(0).to(tl.int64) * TILE_ROWS
    if first < rows:
        row = first + tl.arange(0, TILE_ROWS)[:, None]
        column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        weights_of_column = weight + column.to(tl.int64) * PADDED_INPUTS
        total = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            k = tl.arange(0, DEPTH) + start
            x = tl.load(source + row * STRIDE + k[None, :], (row < rows) & (k < INPUTS)[None, :], 0)
            total = tl.dot(
                x, tl.load(weights_of_column + k[:, None]), total, input_precision="tf32x3"
            )
        result = with_epilogue(total + tl.load(bias + column), constants, EPILOGUE)
        tl.store(out + row * COLUMNS + column, result, (row < rows) & (column < COLUMNS))


@jit
def interact(
    header: tl.tensor,
    places: tl.tensor,
    lefts: tl.tensor,
    rights: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    LENGTH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute dot products in float32, and copy the elements that stand between them."""
    position, row, element, live = _lanes(header, SIZE, BLOCK)
    right_slot = tl.load(rights + element)
    is_product = right_slot != _NO_SLOT
    left = _address(places, tl.load(lefts + element), row, 4)
    right = _address(places, tl.where(is_product, right_slot, 0), row, 4)
    x = tl.multiple_of(tl.where(is_product, left, 0).to(tl.pointer_type(tl.float32)), ALIGN)
    y = tl.multiple_of(tl.where(is_product, right, 0).to(tl.pointer_type(tl.float32)), ALIGN)
    total = tl.zeros([BLOCK, DEPTH], tl.float32)
    for start in range(0, LENGTH, DEPTH):
        k = tl.arange(0, DEPTH)[None, :] + start
        mask = (live & is_product)[:, None] & (k < LENGTH)
        total += tl.load(x[:, None] + k, mask, 0) * tl.load(y[:, None] + k, mask, 0)
    copied = tl.load(left.to(tl.pointer_type(tl.float32)), live & (right_slot == _NO_SLOT), 0)
    tl.store(out + position, tl.where(is_product, tl.sum(total, 1), copied), live)


@jit
def elementwise(
    header: tl.tensor,
    places: tl.tensor,
    operands: tl.tensor,
    constants: tl.tensor,
    out: tl.tensor,
    FUNCTION: tl.constexpr,
    TYPES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply a function, or "cast", to operands of these types. Their slots are [types, SIZE]."""
    position, row, element, live = _lanes(header, SIZE, BLOCK)
    x = _read(places, operands + element, row, live, TYPES[0])
    y, z = x, x
    if len(TYPES) > 1:
        y = _read(places, operands + SIZE + element, row, live, TYPES[1])
    if len(TYPES) > 2:
        z = _read(places, operands + 2 * SIZE + element, row, live, TYPES[2])
    result = cast(x, out.dtype.element_ty) if FUNCTION == "cast" else apply(FUNCTION, x, y, z)
    tl.store(out + position, with_epilogue(result, constants, EPILOGUE), live)


@jit
def reduce(
    header: tl.tensor,
    source: tl.tensor,
    out: tl.tensor,
    FUNCTION: tl.constexpr,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    INNER: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Take the "Add" or the "maximum" along the middle axis of each row's [outer, COUNT, INNER].

    A maximum may pass over a NaN. Only a Softmax takes one, and its sum is then NaN all the same.
    """
    position, row, element, live = _lanes(header, SIZE, BLOCK)
    first = source + row * STRIDE + element // INNER * (COUNT * INNER) + element % INNER
    neutral = 0 if FUNCTION == "Add" else float("-inf")
    total = tl.full([BLOCK, DEPTH], neutral, out.dtype.element_ty)
    for start in range(0, COUNT, DEPTH):
        k = tl.arange(0, DEPTH)[None, :] + start
        terms = tl.load(first[:, None] + k * INNER, live[:, None] & (k < COUNT), neutral)
        total = apply(FUNCTION, total, terms, terms)
    tl.store(out + position, tl.sum(total, 1) if FUNCTION == "Add" else tl.max(total, 1), live)


@jit
def take_rows(
    header: tl.tensor,
    source: tl.tensor,
    source_rows: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give each row the row of `source` that `source_rows` names."""
    position, row, element, live = _lanes(header, SIZE, BLOCK)
    values = tl.load(source + tl.load(source_rows + row, live, 0) * SIZE + element, live)
    tl.store(out + position, values, live)


@jit
def _lanes(
    header: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Give each lane an output: its position, its row, its element, and whether it exists."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = position // SIZE
    return position, row, position % SIZE, row < tl.load(header + N_ROWS)


@jit
def _address(places: tl.tensor, slot: tl.tensor, row: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    place = places + slot // _SLOTS_PER_BUFFER * 2
    return tl.load(place) + row * tl.load(place + 1) + slot % _SLOTS_PER_BUFFER * BYTES


@jit
def _read(
    places: tl.tensor, slots: tl.tensor, row: tl.tensor, live: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    address = _address(places, tl.load(slots), row, TYPE.primitive_bitwidth // 8)
    values = tl.load(address.to(tl.pointer_type(TYPE)), live, 1)
    return cast(values, TYPE) if tl.uint8 == TYPE else values  # Any byte but 0 is true.
