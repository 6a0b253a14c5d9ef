"""The two sides of an update from a whole checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from embedding_backend.formats.source import SourceTable
from embedding_backend.store.schema import Feature, Schema
from serving.convert.spec import Spec
from serving.repository.layout import ModelInfo
from serving.repository.recipe import Fingerprint, Recipe


@dataclass(frozen=True)
class Served:
    """The version that a checkpoint is compared with."""

    folder: Path
    schema: Schema
    info: ModelInfo
    recipe: Recipe | None


@dataclass(frozen=True)
class Checkpoint:
    """A whole model's files, and whatever the command says of them over the version's recipe."""

    path: Path
    kind: str | None = None
    options: Mapping[str, object] = field(default_factory=dict)
    spec: Spec | None = None
    min_count: int | None = None


@dataclass(frozen=True)
class Candidate:
    """What a conversion of the checkpoint would store, under the served tables' names."""

    path: Path
    tables: dict[str, SourceTable]  # each described as it would be stored
    features: tuple[Feature, ...]
    info: ModelInfo
    fingerprint: Fingerprint
    # For each of a graph's tables, how many ids it accepts, or 0 if it has its own `source`.
    wrap_rows: dict[str, int] = field(default_factory=dict)
    # The tables that are read from the first checkpoint's `source`, and where this one's would be.
    missing_sources: dict[str, Path] = field(default_factory=dict)
