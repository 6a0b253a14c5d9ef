"""What Paddle's two text formats share: lines of numbers that start with an id, in shards."""

import gzip
import io
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import InputError

BLOCK_CHARACTERS = 8 << 20
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)$"
_ENOUGH_IDS = 32  # So many ids are very unlikely to share a factor by chance.


@dataclass(frozen=True)
class Lines:
    """A block of a file's lines that are not blank."""

    path: Path
    numbers: Int64s  # [n]: each line's number in the file
    ids: Int64s  # [n]
    starts: Array  # [n]: where in `values` each line starts, at its id
    sizes: Array  # [n]: how many values each line has, its id among them
    values: Floats
    first_columns: int  # how many the first line has, by white space alone

    def columns(self, first: int, count: int, lines: Array | slice = slice(None)) -> Floats:
        """Return `count` values of each chosen line, from position `first` on. The id is at 0."""
        positions: Int64s = self.starts[lines, None] + np.arange(first, first + count)
        return self.values[positions]

    def refuse(self, line: int, cause: str) -> NoReturn:
        """Raise an error about the line at index `line` of this block."""
        raise InputError(f"{self.path}, line {self.numbers[line]}: {cause}")


def read_lines(path: Path, *, commas: bool = False) -> Iterator[Lines]:
    """Yield a plain or gzipped file's lines, a block at a time.

    Values are separated by white space, and also by commas if `commas` is set.
    """
    number = 1
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b") or path.suffix == ".gz"
            if zipped and not file.peek(1):
                raise EOFError("the file is empty")
            stream = gzip.GzipFile(fileobj=file) if zipped else file
            text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
            while block := text.readlines(BLOCK_CHARACTERS):
                # A cut inside the last number would otherwise pass for a shorter number.
                if not zipped and block[-1].strip() and not block[-1].endswith("\n"):
                    raise InputError(
                        f"{path} is truncated: line {number + len(block) - 1} does not end with "
                        "a newline, as each of Paddle's does"
                    )
                lines = _parse(path, number, block, commas)
                if len(lines.ids):
                    yield lines
                number += len(block)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is truncated or damaged ({error})") from error


def _parse(path: Path, first_number: int, block: list[str], commas: bool) -> Lines:
    text = pa.array(block, pa.large_string())
    text = pc.ascii_trim_whitespace(pc.replace_substring(text, ",", " ") if commas else text)
    filled = pc.binary_length(text).to_numpy() > 0
    numbers = first_number + np.flatnonzero(filled)
    rows = pc.ascii_split_whitespace(text.filter(filled))
    tokens, offsets = rows.flatten(), rows.offsets.to_numpy()
    keys = tokens.take(offsets[:-1])
    try:
        ids = keys.cast(pa.uint64()).to_numpy()
        values = tokens.cast(pa.float32()).to_numpy()
    except pa.ArrowInvalid as error:
        for number, key in zip(numbers, keys.to_pylist(), strict=True):
            if not (key.isascii() and key.isdigit() and len(key) <= 20 and int(key) < 1 << 64):
                cause = f"{key[:40]!r} is not an unsigned 64-bit id"
                raise InputError(f"{path}, line {number}: {cause}") from error
        bad = max(0, pc.index(pc.match_substring_regex(tokens, _NUMBER), False).as_py())
        number = numbers[np.searchsorted(offsets, bad, side="right") - 1]
        cause = f"{tokens[bad].as_py()[:40]!r} is not a number"
        raise InputError(f"{path}, line {number}: {cause}") from error
    return Lines(
        path=path,
        numbers=numbers,
        ids=ids.view(np.int64),
        starts=offsets[:-1],
        sizes=np.diff(offsets),
        values=values,
        first_columns=len(block[filled.argmax()].split()),
    )


class ShardCountCheck:
    """A check for missing last shards, which the files' names cannot show.

    Paddle puts an id in shard `id % shards`, so the true number of shards divides every
    `id - shard`. If those share a factor above the number of files, there were more files.
    """

    def __init__(self, folder: Path, files: int, expected: int | None) -> None:
        if expected not in (None, files):
            raise InputError(f"{folder} has {files} shards, but --option shards says {expected}")
        self._folder, self._files = folder, files
        self._count_was_given = expected is not None
        self._factor = 0  # the greatest common divisor of every `id - shard` so far
        self._ids_seen = 0

    def observe(self, shard: int, ids: Int64s) -> None:
        """Take some of a shard's ids into account."""
        self._ids_seen += len(ids)
        if self._factor != 1:
            spread = ids.view(np.uint64) - np.uint64(shard)
            self._factor = math.gcd(self._factor, int(np.gcd.reduce(spread)))

    def finish(self) -> None:
        """Raise if there was no id, or if the ids were spread over more shards than were found."""
        if not self._ids_seen:
            raise InputError(f"{self._folder}: every shard is empty, as after a failed save")
        sure = self._ids_seen >= _ENOUGH_IDS or self._factor % self._files != 0
        if self._factor > self._files and sure and not self._count_was_given:
            raise InputError(
                f"{self._folder}: shard {self._files} is missing. The ids are spread as over "
                f"{self._factor} shards; if there really are {self._files}, give "
                f"--option shards={self._files}"
            )
