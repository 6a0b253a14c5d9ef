"""The reader of .npy files, alone or in a folder, and .npz archives. Nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats import named
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.source import Format, FoundTable
from embedding_backend.formats.stored import (
    DType,
    Span,
    StoredArray,
    file_size,
    from_array,
    from_spans,
)
from embedding_backend.native.mapped_file import map_file

_DAMAGED_ARCHIVE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)


@dataclass(frozen=True)
class _NpyHeader:
    shape: tuple[int, ...]
    dtype: DType
    by_column: bool  # whether the values are in Fortran's order


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    folders: dict[Path, dict[str, StoredArray]] = {}
    for path in files:
        if path.suffix == ".npz":
            yield from named.find(_archive_arrays(path), path.stem, options)
        elif path.suffix == ".npy" or len(files) == 1:
            folders.setdefault(path.parent, {})[path.stem] = _file_array(path)
    for folder, arrays in folders.items():
        if len(files) == 1:
            if not (array := arrays[files[0].stem]).is_matrix:
                raise InputError(f"{files[0]} is {array}, not floating-point [rows, width]")
            arrays |= _companion_files(files[0], array, options)
        yield from named.find(arrays, folder.absolute().name, options)


def _companion_files(
    path: Path, rows: StoredArray, options: FormatOptions
) -> dict[str, StoredArray]:
    """Find the files of ids and counts that go with one file of rows.

    Without them, its ids would be taken for row numbers.
    """
    prefixes = {path.stem, named.stem(path.stem, named.ROW_NAMES)} - {None}
    found = {
        other.stem: _file_array(other)
        for other in path.parent.glob("*.npy")
        if named.stem(other.stem, named.ID_NAMES + named.COUNT_NAMES) in prefixes
    }
    if not found and options.text("ids") is None:
        for other in filter(Path.is_file, (path.with_name(f"{n}.npy") for n in named.ID_NAMES)):
            if _file_array(other).shape[:1] == rows.shape[:1]:
                raise InputError(
                    f"{other} may hold the ids of {path.name}. Give --option ids={other.name}, "
                    f"or --option ids={named.NONE} if an id is a row number"
                )
    for given in map(options.text, named.OPTIONS):
        if given and given.endswith(".npy"):
            found[given] = _file_array(Path(given) if Path(given).exists() else path.parent / given)
    return found


def _read_header(file: IO[bytes], where: object) -> _NpyHeader:
    try:
        if npy_format.read_magic(file) == (1, 0):  # type: ignore[no-untyped-call]
            shape, by_column, dtype = npy_format.read_array_header_1_0(file)  # type: ignore[no-untyped-call]
        else:
            shape, by_column, dtype = npy_format.read_array_header_2_0(file)  # type: ignore[no-untyped-call]
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise InputError(f"{where} is truncated, or not a NumPy array: {error}") from error
    if dtype.hasobject:
        raise InputError(f"{where} holds pickled objects, which are never loaded; save numbers")
    return _NpyHeader(shape, dtype, by_column and len(shape) > 1)


def _file_array(path: Path) -> StoredArray:
    size = file_size(path)
    with path.open("rb") as file:
        header = _read_header(file, path)
        start = file.tell()
    stored = from_spans(path, header.dtype, header.shape, [Span(start, size - start)])
    if header.by_column and size > start:
        values = np.frombuffer(map_file(path).data, header.dtype, offset=start)
        return from_array(path, values.reshape(header.shape, order="F"))
    return stored


def _archive_arrays(path: Path) -> dict[str, StoredArray]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = (item for item in archive.infolist() if item.filename.endswith(".npy"))
            return {item.filename[:-4]: _member_array(path, archive, item) for item in members}
    except _DAMAGED_ARCHIVE as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def _member_array(path: Path, archive: zipfile.ZipFile, item: zipfile.ZipInfo) -> StoredArray:
    where = f"{path}, array {item.filename[:-4]},"
    with archive.open(item) as file:
        header = _read_header(file, where)
        start = file.tell()
    shape, dtype = header.shape, header.dtype
    if start + math.prod(shape) * dtype.itemsize != item.file_size:
        raise InputError(f"{where} is damaged: its size does not fit its shape {list(shape)}")

    def blocks(step: int) -> Iterator[Array]:
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        try:
            with zipfile.ZipFile(path) as again, again.open(item.filename) as file:
                file.seek(start)
                if header.by_column:  # No row is whole until the last column, so read them all.
                    whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                    yield from from_array(path, whole).blocks(step)
                    return
                for first in range(0, shape[0], step):
                    rows = min(step, shape[0] - first)
                    data = file.read(rows * row_bytes)
                    yield np.frombuffer(data, dtype).reshape(rows, *shape[1:])
        except (*_DAMAGED_ARCHIVE, ValueError) as error:
            raise InputError(f"{where} is truncated or damaged: {error}") from error

    return StoredArray(path, dtype, shape, blocks)


FORMAT = Format(
    title="NumPy",
    expects="a floating-point [rows, width] array in a .npy or .npz file",
    recognises=lambda files: any(file.suffix in (".npy", ".npz") for file in files),
    find=_find,
    options=named.OPTIONS,
)
