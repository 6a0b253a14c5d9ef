"""A text file as blocks of whole lines, whatever its compression, encoding and line ends."""

import codecs
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from embedding_backend.base.errors import InputError

BLOCK_CHARACTERS = 4 << 20  # about 17,000 Criteo rows

_PARQUET = b"PAR1"
_OTHER_FORMATS = {
    _PARQUET: "a Parquet file that is truncated, compressed or piped",
    b"PK\x03\x04": "a zip archive or a workbook",
}


def is_parquet(path: Path) -> bool:
    """Tell whether a path is a regular file that starts and ends as Parquet does."""
    if not path.is_file() or path.stat().st_size < 2 * len(_PARQUET):
        return False
    with path.open("rb") as file:
        start = file.read(len(_PARQUET))
        file.seek(-len(_PARQUET), io.SEEK_END)
        return start == file.read() == _PARQUET


def read_text(path: Path) -> Iterator[str]:
    """Yield a file's text in blocks. Every line but the file's last ends in a newline."""
    try:
        # Given a file with no name, xopen goes by the content rather than by the suffix.
        with (
            os.fdopen(os.open(path, os.O_RDONLY), "rb") as file,
            xopen(file, "rb", threads=0) as stream,
            _as_text(path, stream) as text,
        ):
            while block := text.read(BLOCK_CHARACTERS):
                yield block + text.readline()
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}") from error
        raise InputError(
            f"{path}: the bzip2, xz, zstd or gzip data is truncated or damaged ({error})"
        ) from error


def read_blocks(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield (number of the first line, lines) for each of `read_text`'s blocks."""
    number = 1
    for block in read_text(path):
        lines = io.StringIO(block).readlines()
        yield number, lines
        number += len(lines)


def _as_text(path: Path, stream: Any) -> io.TextIOWrapper:
    start = stream.peek(512)[:512]  # Peeking instead of seeking lets the file be a pipe.
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, encoding="utf-16", errors="replace")
    kind = next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None)
    if kind or b"\0" in start:
        raise InputError(
            f"{path} is {kind or 'binary data or a tar archive'}; "
            "it must be a text file, plain or compressed, or a whole Parquet file"
        )
    # A replaced byte fails the check of its field, which names the line and the column.
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
