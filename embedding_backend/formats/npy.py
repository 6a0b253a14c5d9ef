"""NumPy's .npy files, alone or in a folder, and .npz archives. Nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats import named
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.source import Format, Found
from embedding_backend.formats.stored import DType, Stored, file_size, raw, sliced

_DAMAGED_ARCHIVE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[Found]:
    folders: dict[Path, dict[str, Stored]] = {}
    for path in files:
        if path.suffix == ".npz":
            yield from named.find(_archive(path), path.stem, options)
        elif path.suffix == ".npy" or len(files) == 1:
            folders.setdefault(path.parent, {})[path.stem] = _file(path)
    for folder, arrays in folders.items():
        if len(files) == 1:
            if not (array := arrays[files[0].stem]).is_matrix:
                raise InputError(f"{files[0]} is {array}, not floating-point [rows, width]")
            arrays |= _beside(files[0], array, options)
        yield from named.find(arrays, folder.absolute().name, options)


def _beside(path: Path, rows: Stored, options: FormatOptions) -> dict[str, Stored]:
    """The ids and counts that go with a file: without them its ids would be row numbers."""
    owner = named.stem(path.stem, named.ROW_NAMES)
    found = {
        other.stem: _file(other)
        for other in path.parent.glob("*.npy")
        if named.stem(other.stem, named.ID_NAMES + named.COUNT_NAMES) in {path.stem, owner} - {None}
    }
    if not found and options.text("ids") is None:
        for other in filter(Path.is_file, (path.with_name(f"{n}.npy") for n in named.ID_NAMES)):
            if _file(other).shape[:1] == rows.shape[:1]:
                raise InputError(
                    f"{other} may hold the ids of {path.name}. Give --option ids={other.name}, "
                    f"or --option ids={named.NONE} if an id is a row number"
                )
    for given in map(options.text, named.OPTIONS):
        if given and given.endswith(".npy"):
            found[given] = _file(Path(given) if Path(given).exists() else path.parent / given)
    return found


def _header(file: IO[bytes], where: object) -> tuple[tuple[int, ...], bool, DType]:
    try:
        if npy_format.read_magic(file) == (1, 0):  # type: ignore[no-untyped-call]
            shape, by_column, dtype = npy_format.read_array_header_1_0(file)  # type: ignore[no-untyped-call]
        else:
            shape, by_column, dtype = npy_format.read_array_header_2_0(file)  # type: ignore[no-untyped-call]
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise InputError(f"{where} is truncated, or not a NumPy array: {error}") from error
    if dtype.hasobject:
        raise InputError(f"{where} holds pickled objects, which are never loaded; save numbers")
    return shape, by_column and len(shape) > 1, dtype


def _file(path: Path) -> Stored:
    size = file_size(path)
    with path.open("rb") as file:
        shape, by_column, dtype = _header(file, path)
        start = file.tell()
    stored = raw(path, dtype, shape, [(start, size - start)])
    if by_column and size > start:
        return sliced(path, np.memmap(path, dtype, "r", start, shape, order="F"))
    return stored


def _archive(path: Path) -> dict[str, Stored]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = (item for item in archive.infolist() if item.filename.endswith(".npy"))
            return {item.filename[:-4]: _member(path, archive, item) for item in members}
    except _DAMAGED_ARCHIVE as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def _member(path: Path, archive: zipfile.ZipFile, item: zipfile.ZipInfo) -> Stored:
    where = f"{path}, array {item.filename[:-4]},"
    with archive.open(item) as file:
        shape, by_column, dtype = _header(file, where)
        start = file.tell()
    if start + math.prod(shape) * dtype.itemsize != item.file_size:
        raise InputError(f"{where} is damaged: its size does not fit its shape {list(shape)}")

    def blocks(step: int) -> Iterator[Array]:
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        try:
            with zipfile.ZipFile(path) as again, again.open(item.filename) as file:
                file.seek(start)
                if by_column:  # no row is whole until the last column, so this one is not streamed
                    whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                    yield from sliced(path, whole).blocks(step)
                    return
                for first in range(0, shape[0], step):
                    rows = min(step, shape[0] - first)
                    data = file.read(rows * row_bytes)
                    yield np.frombuffer(data, dtype).reshape(rows, *shape[1:])
        except (*_DAMAGED_ARCHIVE, ValueError) as error:
            raise InputError(f"{where} is truncated or damaged: {error}") from error

    return Stored(path, dtype, shape, blocks)


FORMAT = Format(
    "NumPy",
    "a floating-point [rows, width] array in a .npy or .npz file",
    lambda files: any(file.suffix in (".npy", ".npz") for file in files),
    _find,
    named.OPTIONS,
)
