"""manifest.json: a version folder's table of contents, written last."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.base.files import atomic_write
from embedding_backend.base.validation import Section, parse_keys, parse_record
from embedding_backend.store.schema import Feature, Schema, Table

# Format 2 differs only in the `model` section. A version is written in the oldest that holds it.
FORMAT_VERSIONS = (1, 2)
MANIFEST = "manifest.json"
TABLES = "tables/"
# The kinds of table file that hold a uint32 for each row. Each is also its files' extension.
COUNTS = "counts"  # occurrences in training, which warm the cache
PRIORITIES = "scores"  # for the custom eviction strategy

_BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class FileEntry:
    """A file's size and checksum."""

    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """What a version's manifest.json says."""

    schema: Schema
    files: dict[str, FileEntry]  # by path within the folder
    model: dict[str, Any]  # kept for the layer above, and not interpreted here
    format_version: int = 1


@dataclass(frozen=True)
class _Content:
    """The top level of manifest.json."""

    format_version: int
    model: Section
    tables: Annotated[list[Any], Meta(description="a list")]
    features: Annotated[list[Any], Meta(description="a list")]
    files: Section


def table_file(number: int, kind: str) -> str:
    """Return the path of one of a table's files, within the version's folder.

    Files go by number, so that a table's name never becomes a path.
    """
    return f"{TABLES}{number}.{kind}"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {
        "format_version": manifest.format_version,
        "model": manifest.model,
        **asdict(manifest.schema),
        "files": {name: asdict(entry) for name, entry in manifest.files.items()},
    }
    with atomic_write(folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n")


def read_manifest(folder: Path, *, tables: bool = True) -> Manifest:
    """Read a folder's manifest, and check that every file it lists is there at its full size.

    Without `tables` their files may be absent, as they are when a remote store has the rows.
    """
    path = folder / MANIFEST
    if not path.is_file():
        reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise FormatError(f"{folder} is not a model version (REPO/NAME/<number>): {reason}")
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        manifest = _parse(content) if version in FORMAT_VERSIONS else None
    except KeyError as error:
        raise FormatError(f"{path} is damaged: it lacks {error}") from error
    except InputError as error:
        raise FormatError(f"{path} is damaged: {error}") from error
    except (ValueError, TypeError) as error:
        raise FormatError(f"{path} is damaged or truncated: {error}") from error
    if manifest is None:
        raise FormatError(
            f"{path} has format version {version!r}, and this ctrserve reads up to version "
            f"{FORMAT_VERSIONS[-1]}; a folder from a newer release needs that release"
        )
    if tables and not (folder / TABLES).exists():
        raise FormatError(f"{folder / TABLES} is missing; only a server with --store does without")
    for name, entry in manifest.files.items():
        if tables or not name.startswith(TABLES):
            require_size(folder / name, entry.bytes)
    return manifest


def check_files(
    folder: Path,
    progress: Callable[[int, int], None] | None = None,
    *,
    under: tuple[str, ...] = ("",),
) -> int:
    """Compare a version's files with their checksums, and return how many bytes that was.

    With `under`, only the files in those folders, such as TABLES, are read or need be there.
    """
    listed = read_manifest(folder, tables=TABLES.startswith(under)).files
    files = {name: entry for name, entry in listed.items() if name.startswith(under)}
    total = sum(entry.bytes for entry in files.values())
    done = 0
    damaged = []
    for name, entry in files.items():
        digest = hashlib.sha256()
        with (folder / name).open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                done += len(block)
                if progress:
                    progress(done, total)
        if digest.hexdigest() != entry.sha256:
            damaged.append(str(folder / name))
    if damaged:
        raise FormatError(
            f"{', '.join(damaged)}: the checksum differs from the manifest's, so the contents "
            "changed after conversion; copy or convert this version again"
        )
    return total


def require_size(path: Path, expected: int) -> None:
    """Raise a FormatError unless the file exists and has `expected` bytes."""
    if not path.is_file():
        raise FormatError(f"{path} is missing")
    size = path.stat().st_size
    if size != expected:
        state = "truncated" if size < expected else "damaged"
        raise FormatError(f"{path} is {state}: it has {size:,} bytes and should have {expected:,}")


def _parse(given: dict[str, Any]) -> Manifest:
    known = {field.name: given[field.name] for field in fields(_Content)}
    content = parse_record(_Content, known, "its top level")
    tables = []
    for item in content.tables:  # A `Table` and a `Feature` check their own values.
        entry = parse_keys(Table, item, "a table's entry")
        tables.append(Table(**{**entry, "default": tuple(entry["default"])}))
    features = [
        Feature(**parse_keys(Feature, item, "a feature's entry")) for item in content.features
    ]
    files = {
        name: parse_record(FileEntry, entry, f"the entry of {name}")
        for name, entry in content.files.items()
    }
    return Manifest(
        Schema(tuple(tables), tuple(features)), files, content.model, content.format_version
    )
