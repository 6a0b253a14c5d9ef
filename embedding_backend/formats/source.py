"""The records that every table reader takes and gives, and helpers for the names in them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk


@dataclass
class AdmissionRule:
    """How many rows a feature-admission rule saw and kept, final once the chunks are read."""

    name: str
    seen: int = 0
    kept: int = 0
    min_count: int = 0  # if the rule is --min-count


@dataclass(frozen=True)
class SourceTable:
    """A table in a user's files: its description, and a stream of its rows."""

    table: Table  # `rows` is an upper bound, or 0 where the files do not say
    chunks: Iterable[Chunk]  # read once
    origin: str = ""  # the files, for messages
    rules: tuple[AdmissionRule, ...] = ()


@dataclass(frozen=True)
class FoundTable:
    """A table that a reader has found, and can open.

    An *auxiliary* one looks like an optimiser's state or a layer's weights, and is read only if the
    user names it.
    """

    name: str
    open: Callable[[], SourceTable]
    auxiliary: bool = False
    arrays: tuple[str, ...] = ()  # its names in the file, which the option `tables` takes too


@dataclass(frozen=True)
class Format:
    """A table format: how to recognise its files, and how to find the tables in them.

    `recognises` and `find` get every file at or under the source's path.
    """

    title: str
    expects: str  # what to tell a user whose files hold no such table
    recognises: Callable[[Sequence[Path]], bool]
    find: Callable[[Sequence[Path], FormatOptions], Iterable[FoundTable]]
    options: tuple[str, ...] = ()  # the keys that it takes in --option


def natural_key(text: object) -> list[tuple[int, str]]:
    """Return a sort key that puts table2 before table10."""
    return [(int(n or -1), rest) for n, rest in re.findall(r"([0-9]{0,18})([^0-9]*)", str(text))]


def short_list(names: Iterable[object], most: int = 3) -> str:
    """List the first few names for a message, as in "a, b, c and 4 more", or say "none"."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    text = ", ".join(listed[:most]) + more
    return text or "none"


def shard_numbers(shards: Mapping[int, object], where: object, noun: str) -> list[int]:
    """Return the sorted numbers of some shards, which must run from 0 without a gap."""
    numbers = sorted(shards)
    for expected, number in enumerate(numbers):
        if number != expected:
            raise InputError(f"{where}: {noun} {expected} is missing, though {number} is there")
    return numbers
