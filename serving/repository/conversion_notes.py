"""conversion.json: what conversion knew of a version, and later commands cannot see in its files.

No server reads it. It is a file of its own so that any reader of format 1 loads the version, and a
version may lack it.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from embedding_backend.base.errors import FormatError
from serving.repository.recipe import Recipe

NOTES = "conversion.json"


@dataclass(frozen=True)
class ConversionNotes:
    dense_columns: tuple[str, ...] = ()  # empty if the dense values have no names
    tied_tables: tuple[str, ...] = ()  # whose weights are also in the dense graph
    weighted_tables: tuple[str, ...] = ()  # whose rows are multiplied by their pooling weights
    recipe: Recipe | None = None  # if it was converted from a whole model's files


def write_notes(folder: Path, notes: ConversionNotes) -> None:
    (folder / NOTES).write_text(json.dumps(asdict(notes), indent=1) + "\n")


def read_notes(folder: Path) -> ConversionNotes | None:
    """Return a version's notes, or None if it has none."""
    try:
        return msgspec.json.decode((folder / NOTES).read_bytes(), type=ConversionNotes)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise FormatError(f"{folder / NOTES} is damaged: {error}") from error
