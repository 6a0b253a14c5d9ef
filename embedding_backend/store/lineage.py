"""compacted.json: which version, and how many of its deltas, a compacted version was made from."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from embedding_backend.base.errors import FormatError
from embedding_backend.store.manifest import MANIFEST

LINEAGE = "compacted.json"


@dataclass(frozen=True)
class Lineage:
    """The version that a compaction read, and the deltas that it folded in."""

    version: int
    manifest_sha256: str
    deltas: int
    delta_sha256: str | None = None  # the last one's checksum, which older folders do not record


def write_lineage(folder: Path, lineage: Lineage) -> None:
    (folder / LINEAGE).write_text(json.dumps(asdict(lineage), indent=1) + "\n")


def read_lineage(folder: Path) -> Lineage | None:
    """Return what a version was compacted from, or None if it was converted."""
    path = folder / LINEAGE
    try:
        return msgspec.json.decode(path.read_bytes(), type=Lineage)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise FormatError(f"{path} is damaged: {error}") from error


def ancestors(folder: Path) -> Iterator[tuple[Lineage, Path | None]]:
    """Yield the versions that a version was compacted from, newest first, with their folders.

    A version that has been removed or replaced has no folder, and is the last.
    """
    model = Path(os.path.normpath(folder.absolute())).parent  # The folder may be named as `.`.
    while lineage := read_lineage(folder):
        folder = model / str(lineage.version)
        manifest = folder / MANIFEST
        digest = hashlib.sha256(manifest.read_bytes()).hexdigest() if manifest.is_file() else None
        if digest != lineage.manifest_sha256:
            yield lineage, None
            return
        yield lineage, folder
