"""A list of ids to delete: a .npy array, or text with one id a line."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.named import ID_NAMES
from serving.logs.text import read_blocks

# No leading zeros: 00012345 is more likely hexadecimal, as Criteo's ids are.
_ID = re.compile(r"0|[-+]?[1-9][0-9]{0,19}|0[xX][0-9a-fA-F]{1,16}")
_AROUND = " \t\r\n\"',;\ufeff\x1a\xa0"  # what editors and spreadsheets leave around an id


def read_ids(path: Path) -> Int64s:
    """Read a list of ids as int64. Unsigned ids keep their bit pattern."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.suffix != ".npy":
        return np.fromiter(_listed(path), np.uint64).view(np.int64)
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated, or not an array of numbers: {error}") from error
    if not isinstance(array, np.ndarray):
        raise InputError(f"{path} is an archive, not one array")
    if array.size and (array.dtype.kind not in "iu" or array.shape[1:] not in ((), (1,))):
        raise InputError(f"{path} is {array.dtype} {list(array.shape)}, not a list of integer ids")
    return np.array(array, np.int64).reshape(-1)


def _listed(path: Path) -> Iterator[int]:
    """Yield the ids in a text file as unsigned numbers, skipping comments and a heading."""
    if path.is_file() and not path.stat().st_size:
        return
    lines = (line for _, block in read_blocks(path) for line in block)
    for number, line in enumerate(lines, 1):
        text = line.strip(_AROUND)
        if not text or text.startswith("#") or text.lower() in ID_NAMES:
            continue
        key = int(text, 0) if _ID.fullmatch(text) else None
        if key is None or not -(1 << 63) <= key < 1 << 64:
            raise InputError(
                f"{path}, line {number}: {text[:40]!r} is not an id; write one 64-bit integer a "
                "line, in decimal without leading zeros or as 0x..."
            )
        yield key % (1 << 64)
