"""HugeCTR's sparse model folders and embedding_collection dumps."""

import re
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.source import Format, Found, SourceTable
from embedding_backend.formats.stored import DType, Part, file_size, headerless, raw, table_of
from embedding_backend.store.schema import MAX_WIDTH

_VALUES = np.dtype("<f4")  # whatever type the model trained in
_META_BYTES, _META_BYTES_PER_TABLE = 20, 16
_HEADER_BYTES = 128
_KEY_KIND, _WEIGHT_KIND = 1, 2


def _models(files: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(f.parent for f in files if f.name in ("key", "emb_vector")))


def _collections(files: Sequence[Path]) -> list[Path]:
    members = (file for file in files if re.fullmatch(r"meta_data|(key|weight)\d+", file.name))
    return list(dict.fromkeys(file.parent for file in members))


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[Found]:
    for folder in _models(files):
        name = re.sub(r"(?<=.)(_sparse_\d+)?\.model$", "", folder.absolute().name)
        yield Found(name, partial(_sparse_model, name, folder, options))
    collections = _collections(files)
    for folder in collections:
        yield from _collection(folder, f"{folder.name}." if len(collections) > 1 else "")


def _sparse_model(name: str, folder: Path, options: FormatOptions) -> SourceTable:
    keys = np.dtype(options.choice("key_dtype", ("int64", "uint32")) or "int64")
    width = options.whole("dim", 1, MAX_WIDTH)
    part = headerless(folder / "key", folder / "emb_vector", (keys, _VALUES), width)
    if part is None:
        raise InputError(f"{folder / 'key'} is empty; if it should be, give --option dim=N")
    slots, count = folder / "slot_id", part.rows.shape[0]
    if slots.exists() and file_size(slots) != 8 * count:
        raise InputError(
            f"{slots} has {file_size(slots):,} bytes, not 8 for each of the {count:,} keys; "
            "one of the folder's files is truncated"
        )
    return table_of(name, [part])


def _collection(folder: Path, prefix: str) -> Iterator[Found]:
    path = folder / "meta_data"
    size = file_size(path)
    with path.open("rb") as file:
        count, key_type = struct.unpack("<2i12x", file.read(_META_BYTES).ljust(_META_BYTES))
        if count < 1 or size != _META_BYTES + count * _META_BYTES_PER_TABLE or key_type >> 1:
            raise InputError(f"{path} is truncated or damaged: its header does not fit its size")
        numbers, rows, widths = (
            np.fromfile(file, t, count).tolist() for t in ("<i4", "<u8", "<i4")
        )
    # A dump of chosen tables records their numbers, but writes the model's first tables.
    if numbers != list(range(count)) and not (folder / f"key{numbers[-1]}").exists():
        raise InputError(
            f"{path} lists the tables {numbers}, but key{numbers[-1]} is missing. HugeCTR writes "
            "the wrong tables when asked for only some: dump all of them"
        )
    keys = np.dtype("<i8" if key_type else "<u4")
    for number, *shape in zip(numbers, rows, widths, strict=True):
        name = f"{prefix}table{number}"
        yield Found(name, partial(_dumped, name, folder, number, keys, shape))


def _dumped(name: str, folder: Path, number: int, keys: DType, shape: list[int]) -> SourceTable:
    arrays = []
    for stem, kind, dtype, dims in (
        ("weight", _WEIGHT_KIND, _VALUES, shape),
        ("key", _KEY_KIND, keys, shape[:1]),
    ):
        path = folder / f"{stem}{number}"
        size = max(0, file_size(path) - _HEADER_BYTES)
        arrays.append(raw(path, dtype, dims, [(_HEADER_BYTES, size)]))
        with path.open("rb") as file:
            if file.read(8) != struct.pack("<2i", kind, number):
                raise InputError(f"{path} does not start as the {stem} file of table {number} does")
    return table_of(name, [Part(*arrays)])


FORMAT = Format(
    "HugeCTR",
    "a folder with `key` and `emb_vector`, or one with `meta_data`, `key0` and `weight0`",
    lambda files: bool(_models(files) or _collections(files)),
    _find,
    ("dim", "key_dtype"),
)
