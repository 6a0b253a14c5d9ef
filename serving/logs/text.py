"""A text file as blocks of numbered lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from embedding_backend.base.errors import InputError

BLOCK_CHARACTERS = 4 << 20  # about 17,000 Criteo rows

_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1"
_OTHER_FORMATS = {
    _PARQUET: "a Parquet file that is truncated, compressed or piped",
    b"PK\x03\x04": "a zip archive or a workbook",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def is_parquet(path: Path) -> bool:
    """Tell whether a path is a regular file that starts and ends as Parquet does."""
    if not path.is_file() or path.stat().st_size < 2 * len(_PARQUET):
        return False
    with path.open("rb") as file:
        start = file.read(len(_PARQUET))
        file.seek(-len(_PARQUET), io.SEEK_END)
        return start == file.read() == _PARQUET


def read_blocks(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield (number of the first line, lines). Every line but the file's last ends in a newline."""
    number = 1
    try:
        with path.open("rb") as file, _as_text(path, file) as text:
            while lines := text.readlines(BLOCK_CHARACTERS):
                yield number, lines
                number += len(lines)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is truncated or damaged ({error})") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


def _as_text(path: Path, file: io.BufferedReader) -> io.TextIOWrapper:
    # Peeking instead of seeking lets the file be a pipe.
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    start = stream.peek(512)[:512]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, encoding="utf-16", errors="replace")
    kind = next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None)
    if kind or b"\0" in start:
        raise InputError(
            f"{path} is {kind or 'binary data or a tar archive'}; "
            "it must be a text file, plain or gzipped, or a whole Parquet file"
        )
    # A replaced byte fails the check of its field, which names the line and the column.
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
