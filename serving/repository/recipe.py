"""A version's recipe: what its conversion was told, and digests of all that it read but the rows.

`ctrserve update` reads the next checkpoint by the same recipe. What the manifest says, such as a
table's row type, is not repeated here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from embedding_backend.formats.source import SourceTable
from embedding_backend.store.schema import Table


@dataclass(frozen=True)
class Fingerprint:
    """Digests of a whole model but for its tables' rows. None depends on a node's name."""

    weights: str  # the dense part, with its weights' values
    layers: str  # the dense part, with only their shapes
    # For a graph, how each table's ids are computed, in the order that the outputs reach them.
    lookups: dict[str, str] = field(default_factory=dict)
    # Whatever else no update may change, each under the words that a message has for it.
    fixed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Origin:
    """Where a file that the spec names was: a table's own `source`, or a vocabulary."""

    path: str  # absolute
    beside: str | None  # the same from the checkpoint's folder, if it was in there
    inside: str | None = None  # the same from the checkpoint, if that is a folder and has it
    kind: str | None = None
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Recipe:
    """How a version was made from a whole model's files."""

    fingerprint: Fingerprint
    kind: str | None = None  # --from
    options: dict[str, str] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    own_defaults: tuple[str, ...] = ()  # the tables whose default vector is the model's to give
    min_count: int = 0
    direct_rows: dict[str, int] = field(default_factory=dict)  # Compaction may make a table hashed.
    vocabularies: dict[str, Origin] = field(default_factory=dict)  # the spec's, by input
    # The tables whose sizes go with an input's vocabulary or buckets in the spec, and that input.
    sized_by: dict[str, str] = field(default_factory=dict)

    def with_tables(self, sources: Sequence[SourceTable], written: Sequence[Table]) -> "Recipe":
        """Add what is known once the tables are written."""
        counts = [rule.min_count for source in sources for rule in source.rules]
        direct_rows = {table.name: table.rows for table in written if not table.hashed}
        return replace(self, min_count=max(counts, default=0), direct_rows=direct_rows)
