"""The table formats by name: detecting one, and reading the tables at a path."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats.kinds import CONTAINERS, FRAMEWORKS, PYTORCH, TABLE_FORMATS
from embedding_backend.formats.options import TABLES, FormatOptions
from embedding_backend.formats.source import (
    Format,
    FoundTable,
    SourceTable,
    natural_key,
    short_list,
)

log = logging.getLogger(__name__)

FORMATS: dict[str, Format] = {
    kind: import_module(f"embedding_backend.formats.{kind}").FORMAT for kind in TABLE_FORMATS
}
_DEPTH = 3  # of folders; a SavedModel keeps its tables two down


def read_tables(
    path: Path,
    kind: str | None = None,
    options: Mapping[str, object] | None = None,
    also: Collection[str] = (),
) -> list[SourceTable]:
    """Open the tables at `path`, sorted by name unless the option `tables` chooses and orders them.

    Sizes are checked now and rows as they stream; any fault is an InputError that names the file.
    `also` names tables to read even if they look like an optimiser's state or a layer's weights.
    """
    kind = kind or detect(path)
    if kind not in FORMATS:
        cause = f"{kind!r} is not a table format" if kind else f"{path} is in no known format"
        raise InputError(f"{cause}; --from takes {', '.join(FORMATS)}")
    parsed = FormatOptions(options or {}, FORMATS[kind].options, kind)
    found = sorted(
        FORMATS[kind].find(_files(path), parsed), key=lambda item: natural_key(item.name)
    )
    auxiliary = [item.name for item in found if item.auxiliary and item.name not in also]
    names = parsed.names(TABLES) or [item.name for item in found if item.name not in auxiliary]
    if not names:
        hint = ""
        if auxiliary:
            hint = f". To read one of {short_list(auxiliary)}, give --option {TABLES}=NAME"
        raise InputError(
            f"{path} has no {FORMATS[kind].title} table: expected {FORMATS[kind].expects}{hint}"
        )
    if auxiliary and not parsed.names(TABLES):
        log.info(
            "Left out, as not embeddings (--option %s can name one): %s",
            TABLES,
            short_list(auxiliary),
        )
    return [item.open() for item in _chosen(path, found, names)]


def detect(path: Path) -> str | None:
    """Return the name of the format of the files at `path`, or None if none recognises them.

    A framework's own files outrank general containers, and those outrank PyTorch's.
    """
    files = _files(path)
    for group in (FRAMEWORKS, CONTAINERS, (PYTORCH,)):
        kinds = [kind for kind in group if FORMATS[kind].recognises(files)]
        if len(kinds) > 1:
            raise InputError(f"{path} has {' and '.join(kinds)} files; choose one with --from")
        if kinds:
            return kinds[0]
    return None


def _chosen(path: Path, found: Sequence[FoundTable], names: Sequence[str]) -> Iterator[FoundTable]:
    copies = Counter(item.name for item in found)
    by_name = {item.name: item for item in found}
    aliases = {array: item.name for item in found for array in item.arrays}
    for given in names:
        name = given if given in by_name else aliases.get(given, given)
        if name not in by_name:
            raise InputError(f"{path} has no table {name!r}, only {short_list(by_name, 30)}")
        if copies[name] > 1:
            raise InputError(
                f"{path} has {copies[name]} saves of table {name!r}; name the file or folder of "
                "one, or give each table its own `source` in a --spec file"
            )
        yield by_name[name]


def _files(path: Path) -> list[Path]:
    """List the files that a path means: a file, all under a folder, or a checkpoint's."""
    if path.is_dir():
        return sorted(_walk(path, _DEPTH), key=natural_key)
    if path.is_file():
        return [path]
    # TensorFlow names a checkpoint by what its files' names start with.
    beside = path.parent.iterdir() if path.parent.is_dir() else ()
    pattern = re.compile(re.escape(path.name) + r"\.(index|data-\d+-of-\d+)")
    if files := [file for file in beside if pattern.fullmatch(file.name)]:
        return files
    raise InputError(f"{path} {'is not a file or a folder' if path.exists() else 'does not exist'}")


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.name.startswith(".") or entry.name == "lost+found":
            continue
        if not entry.is_dir():
            yield entry
        elif depth:
            yield from _walk(entry, depth - 1)
