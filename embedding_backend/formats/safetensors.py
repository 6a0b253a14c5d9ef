"""The reader of safetensors files.

The header is parsed here, because the library's NumPy reader lacks bfloat16.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from embedding_backend.base.errors import InputError
from embedding_backend.formats import named
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.source import Format, FoundTable
from embedding_backend.formats.stored import (
    BFLOAT16,
    DType,
    Span,
    StoredArray,
    file_size,
    from_spans,
)

_NUMBERS = re.compile(r"([FIU])(8|16|32|64)")
_SHARD = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.(safetensors|bin))")


def read_arrays(path: Path) -> dict[str, StoredArray]:
    """Return a file's tensors by name, without reading their values."""
    return {
        name: from_spans(path, dtype, shape, [span])
        for name, (dtype, shape, span) in read_layout(path).items()
    }


def read_layout(path: Path) -> dict[str, tuple[DType, tuple[int, ...], Span]]:
    """Return the type, the shape and the place of each of a file's tensors."""
    try:
        with safe_open(path, framework="numpy"):  # checks every size against the file
            pass
    except SafetensorError as error:
        raise InputError(f"{path} is truncated, or not a safetensors file: {error}") from error
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    layout = {}
    for name, entry in header.items():
        kind = entry["dtype"]
        start, stop = entry["data_offsets"]
        if match := _NUMBERS.fullmatch(kind):
            dtype = np.dtype(f"<{match[1].lower()}{int(match[2]) // 8}")
        elif kind in ("BF16", "BOOL"):
            dtype = BFLOAT16 if kind == "BF16" else np.dtype(bool)
        else:
            raise InputError(f"{path}: {name} has the type {kind}; save it as F32, F16 or BF16")
        layout[name] = (dtype, tuple(entry["shape"]), Span(8 + size + start, stop - start))
    return layout


def sibling_files(path: Path) -> list[Path]:
    """List the files over which Hugging Face spread one model's tensors, or else just this one."""
    shard = _SHARD.fullmatch(path.name)
    if not shard:
        return [path]
    files = [path.with_name(f"{shard[1]}{n:05}{shard[2]}") for n in range(1, int(shard[3]) + 1)]
    for file in files:
        file_size(file)  # which raises for a missing one
    return files or [path]


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    groups: dict[Path, dict[str, StoredArray]] = {}
    for path in files:
        if path.suffix == ".safetensors" and (shard := _SHARD.fullmatch(path.name)):
            sibling_files(path)  # which checks that all are there
            groups.setdefault(path.with_name(shard[1] + shard[2]), {}).update(read_arrays(path))
        elif path.suffix == ".safetensors" or len(files) == 1:
            groups[path] = read_arrays(path)
    for path, arrays in groups.items():
        yield from named.find(arrays, path.stem, options)


FORMAT = Format(
    title="safetensors",
    expects="a floating-point [rows, width] tensor in a .safetensors file",
    recognises=lambda files: any(file.suffix == ".safetensors" for file in files),
    find=_find,
    options=named.OPTIONS,
)
