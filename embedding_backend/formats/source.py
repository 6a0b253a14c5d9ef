"""What a table reader takes and gives."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk


@dataclass
class Rule:
    """How many rows a feature-admission rule saw and kept, final once the chunks are read."""

    name: str
    seen: int = 0
    kept: int = 0


@dataclass(frozen=True)
class SourceTable:
    table: Table  # `rows` is an upper bound, or 0 where the files do not say
    chunks: Iterable[Chunk]  # read once
    origin: str = ""  # the files, for messages
    rules: tuple[Rule, ...] = ()


@dataclass(frozen=True)
class Found:
    """A table that a reader could open. A spare one, such as an optimiser slot, must be named."""

    name: str
    open: Callable[[], SourceTable]
    spare: bool = False


@dataclass(frozen=True)
class Format:
    """`recognises` and `find` get every file at or under the source's path."""

    title: str
    expects: str  # what to tell a user whose files hold no such table
    recognises: Callable[[Sequence[Path]], bool]
    find: Callable[[Sequence[Path], FormatOptions], Iterable[Found]]
    options: tuple[str, ...] = ()


def natural(text: object) -> list[tuple[int, str]]:
    """A sort key that puts table2 before table10."""
    return [(int(n or -1), rest) for n, rest in re.findall(r"([0-9]{0,18})([^0-9]*)", str(text))]


def some(names: Iterable[object], most: int = 3) -> str:
    listed = [str(name) for name in names]
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more or "none"


def in_order(shards: Mapping[int, object], where: object, noun: str) -> list[int]:
    """The numbers of some shards, which must run from 0 without a gap."""
    numbers = sorted(shards)
    for expected, number in enumerate(numbers):
        if number != expected:
            raise InputError(f"{where}: {noun} {expected} is missing, though {number} is there")
    return numbers
