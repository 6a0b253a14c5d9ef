"""The reader of HugeCTR's sparse model folders and embedding_collection dumps."""

import logging
import re
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.parts import TablePart, headerless_part, require_wide_keys, table_of
from embedding_backend.formats.source import Format, FoundTable, SourceTable
from embedding_backend.formats.stored import DType, Span, StoredArray, file_size, from_spans
from embedding_backend.store.schema import MAX_WIDTH

log = logging.getLogger(__name__)

_VALUES = np.dtype("<f4")  # whatever type the model trained in
_META_BYTES, _META_BYTES_PER_TABLE = 20, 16
_HEADER_BYTES = 128
_KEY_KIND, _WEIGHT_KIND = 1, 2


def _model_folders(files: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(f.parent for f in files if f.name in ("key", "emb_vector")))


def _collection_folders(files: Sequence[Path]) -> list[Path]:
    members = (file for file in files if re.fullmatch(r"meta_data|(key|weight)\d+", file.name))
    return list(dict.fromkeys(file.parent for file in members))


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    if _model_folders(files) and not (options.text("key_dtype") or options.text("dim")):
        log.info(
            "HugeCTR's sparse models do not record their keys' type: keys are read as int64 "
            "(--option key_dtype=uint32 for 32 bits)."
        )
    for folder in _model_folders(files):
        name = re.sub(r"(?<=.)(_sparse_\d+)?\.model$", "", folder.absolute().name)
        yield FoundTable(name, partial(_sparse_model, name, folder, options))
    collections = _collection_folders(files)
    for folder in collections:
        yield from _find_in_collection(folder, f"{folder.name}." if len(collections) > 1 else "")


def _sparse_model(name: str, folder: Path, options: FormatOptions) -> SourceTable:
    key_dtype = np.dtype(options.choice("key_dtype", ("int64", "uint32")) or "int64")
    width = options.integer("dim", 1, MAX_WIDTH)
    part = headerless_part(folder / "key", folder / "emb_vector", key_dtype, _VALUES, width)
    if part is None:
        raise InputError(f"{folder / 'key'} is empty; if it should be, give --option dim=N")
    slot_id_file = folder / "slot_id"
    count = part.rows.shape[0]
    if slot_id_file.exists() and file_size(slot_id_file) != 8 * count:
        raise InputError(
            f"{slot_id_file} has {file_size(slot_id_file):,} bytes, not 8 for each of the "
            f"{count:,} keys; one of the folder's files is truncated, or --option key_dtype is "
            "wrong"
        )
    if not (options.text("key_dtype") or width or slot_id_file.exists()):
        require_wide_keys(part, "uint32")
    return table_of(name, [part])


def _find_in_collection(folder: Path, prefix: str) -> Iterator[FoundTable]:
    """Find the tables that a dump's meta_data lists, and name each `<prefix>table<number>`."""
    path = folder / "meta_data"
    size = file_size(path)
    with path.open("rb") as file:
        count, key_type = struct.unpack("<2i12x", file.read(_META_BYTES).ljust(_META_BYTES))
        expected_size = _META_BYTES + count * _META_BYTES_PER_TABLE
        if count < 1 or size != expected_size or key_type not in (0, 1):
            raise InputError(f"{path} is truncated or damaged: its header does not fit its size")
        numbers = np.fromfile(file, "<i4", count).tolist()
        rows = np.fromfile(file, "<u8", count).tolist()
        widths = np.fromfile(file, "<i4", count).tolist()
    # A dump of chosen tables records their numbers, but writes the model's first tables.
    if numbers != list(range(count)) and not (folder / f"key{numbers[-1]}").exists():
        raise InputError(
            f"{path} lists the tables {numbers}, but key{numbers[-1]} is missing. HugeCTR writes "
            "the wrong tables when asked for only some: dump all of them"
        )
    key_dtype = np.dtype("<i8" if key_type else "<u4")
    for number, *shape in zip(numbers, rows, widths, strict=True):
        name = f"{prefix}table{number}"
        yield FoundTable(name, partial(_collection_table, name, folder, number, key_dtype, shape))


def _collection_table(
    name: str, folder: Path, number: int, key_dtype: DType, shape: list[int]
) -> SourceTable:
    def array(stem: str, kind: int, dtype: DType, dims: list[int]) -> StoredArray:
        path = folder / f"{stem}{number}"
        size = max(0, file_size(path) - _HEADER_BYTES)
        stored = from_spans(path, dtype, dims, [Span(_HEADER_BYTES, size)])
        with path.open("rb") as file:
            if file.read(8) != struct.pack("<2i", kind, number):
                raise InputError(f"{path} does not start as the {stem} file of table {number} does")
        return stored

    rows = array("weight", _WEIGHT_KIND, _VALUES, shape)
    ids = array("key", _KEY_KIND, key_dtype, shape[:1])
    return table_of(name, [TablePart(rows, ids)])


FORMAT = Format(
    title="HugeCTR",
    expects="a folder with `key` and `emb_vector`, or one with `meta_data`, `key0` and `weight0`",
    recognises=lambda files: bool(_model_folders(files) or _collection_folders(files)),
    find=_find,
    options=("dim", "key_dtype"),
)
