"""The record that a checkpoint reader returns, and that conversion writes as a version."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import TABLES
from embedding_backend.formats.source import SourceTable
from embedding_backend.store.codecs import RowType
from serving.convert.own_graph import OwnGraph
from serving.convert.weights import DenseWeights
from serving.repository.layout import Transform
from serving.repository.recipe import Recipe


@dataclass(frozen=True)
class Source:
    """A model to convert: its tables, and as its dense part a DLRM's weights, a graph or none."""

    description: str
    tables: tuple[SourceTable, ...]
    weights: DenseWeights | None = None
    # Set when the checkpoint records its transform, and that each table is one summed feature.
    transform: Transform | None = None
    graph: OwnGraph | None = None
    ordered: bool = True  # whether the tables come in the order that the model was trained with
    tied: tuple[str, ...] = ()  # tables whose weights are known to be in `graph` too
    weighted: tuple[str, ...] = ()  # tables whose rows are multiplied by their pooling weights
    recipe: Recipe | None = None  # if it was read from a whole model's files

    @property
    def outputs(self) -> str:
        """What the model returns, as messages say it: "embeddings" or "scores"."""
        return "embeddings" if self.weights is None and self.graph is None else "scores"

    @property
    def reference(self) -> str:
        """Whose output the result is checked against, as messages say it."""
        if self.weights is not None:
            return "torch's"
        return "the source's" if self.graph is None else "the original graph's"

    def in_order(self, names: Sequence[str]) -> "Source":
        """Put the tables in the order that the option `tables` gives, if it is set."""
        if not names:
            return self
        tables = {item.table.name: item for item in self.tables}
        if sorted(names) != sorted(tables):
            raise InputError(f"--option {TABLES} must name each table once: {', '.join(tables)}")
        return replace(self, tables=tuple(tables[name] for name in names), ordered=True)

    def with_graph(self, graph: OwnGraph) -> "Source":
        """Return the same tables under another dense part."""
        description = f"tables of {self.description} with {graph.name}"
        return replace(self, description=description, weights=None, transform=None, graph=graph)

    def with_dtype(self, dtype: RowType) -> "Source":
        """Return the same source, with every table to be stored as `dtype`."""
        tables = (replace(item, table=replace(item.table, dtype=dtype)) for item in self.tables)
        return replace(self, tables=tuple(tables))
