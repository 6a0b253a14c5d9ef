"""The reader of SparseOperationKit's `sok.dump`: a key file and a weight file per variable."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.parts import headerless_part, table_of
from embedding_backend.formats.source import Format, FoundTable, SourceTable
from embedding_backend.formats.stored import DType, file_size
from embedding_backend.store.schema import MAX_WIDTH

# A stem has no hyphen, which tells these from the optimiser's <stem>-<Optimizer>-<slot>.
_FILE = re.compile(r"([^-]+)-(key|weight)")
_HEADER_BYTES = 296  # big-endian, though the array after it is little-endian
_KIND, _DTYPE = slice(256, 260), slice(292, 296)  # fields of the header
_KEY_KIND, _WEIGHT_KIND = 0, 1
_DTYPES = ("<i4", "<i8", "<u4", "<u8", "<f2", "<f4", "<f8")


def _stems(files: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(f.with_name(m[1]) for f in files if (m := _FILE.fullmatch(f.name))))


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    for stem in _stems(files):
        yield FoundTable(stem.name, partial(_table, stem, options.integer("dim", 1, MAX_WIDTH)))


def _table(stem: Path, width: int | None) -> SourceTable:
    keys, values = Path(f"{stem}-key"), Path(f"{stem}-weight")
    key_dtype, value_dtype = _dtype(keys, _KEY_KIND), _dtype(values, _WEIGHT_KIND)
    part = headerless_part(keys, values, key_dtype, value_dtype, width, skip=_HEADER_BYTES)
    if part is None:
        raise InputError(f"{keys} has no keys; if it should have none, give --option dim=N")
    return table_of(stem.name, [part])


def _dtype(path: Path, kind: int) -> DType:
    """Read the type of a file's array from its header, which must be of the given kind."""
    if file_size(path) < _HEADER_BYTES:
        raise InputError(f"{path} is truncated: it ends inside its {_HEADER_BYTES}-byte header")
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    code = int.from_bytes(header[_DTYPE], "big")
    if int.from_bytes(header[_KIND], "big") != kind or code >= len(_DTYPES):
        contents = "keys" if kind == _KEY_KIND else "weights"
        raise InputError(f"{path} does not have the header of SOK's {contents}")
    return np.dtype(_DTYPES[code])


FORMAT = Format(
    title="SOK",
    expects="NAME-key and NAME-weight files",
    recognises=lambda files: bool(_stems(files)),
    find=_find,
    options=("dim",),
)
