"""The layout of a row in bytes, which is the same in the files and in every cache.

fp32  width float32s
fp16  width float16s, padded to 4 bytes
int8  width uint8s, padded to 4 bytes, then a float32 scale and a float32 offset;
      value = uint8 * scale + offset
"""

from typing import Literal

import numpy as np

from embedding_backend.base.arrays import Array, Floats

RowType = Literal["fp32", "fp16", "int8"]

FP32, FP16, INT8 = 0, 1, 2
CODECS: dict[RowType, int] = {"fp32": FP32, "fp16": FP16, "int8": INT8}
INT8_TRAILER = 8  # bytes of scale and offset

# The largest magnitude that survives encoding; for int8, a row's range must fit a float32.
LARGEST = {
    "fp32": float(np.finfo(np.float32).max),
    "fp16": float(np.finfo(np.float16).max),
    "int8": float(np.finfo(np.float32).max) / 4,
}


def row_bytes(dtype: str, width: int) -> int:
    """Return how many bytes an encoded row takes."""
    values = width * {"fp32": 4, "fp16": 2, "int8": 1}[dtype]
    return (values + 3) // 4 * 4 + (INT8_TRAILER if dtype == "int8" else 0)


def encode(dtype: str, rows: Floats) -> Array:
    """Encode float32 [n, width] as uint8 [n, row_bytes]."""
    count, width = rows.shape
    if dtype == "fp32":
        return np.ascontiguousarray(rows).view(np.uint8)
    encoded = np.zeros((count, row_bytes(dtype, width)), np.uint8)
    if dtype == "fp16":
        encoded.view(np.float16)[:, :width] = rows
        return encoded
    offset = rows.min(axis=1, keepdims=True)
    scale = (rows.max(axis=1, keepdims=True) - offset) / np.float32(255)
    steps = np.rint((rows - offset) / np.where(scale > 0, scale, np.float32(1)))
    encoded[:, :width] = np.clip(steps, 0, 255)
    encoded.view(np.float32)[:, -2:] = np.hstack([scale, offset])
    return encoded


def decode(dtype: str, encoded: Array, width: int) -> Floats:
    """Decode uint8 [n, row_bytes] to float32 [n, width], bit for bit as the kernels do."""
    if dtype == "fp32":
        return encoded.view(np.float32)
    if dtype == "fp16":
        return encoded.view(np.float16)[:, :width].astype(np.float32)
    trailer = encoded.view(np.float32)[:, -2:]
    rows: Floats = encoded[:, :width].astype(np.float32) * trailer[:, :1] + trailer[:, 1:]
    return rows
