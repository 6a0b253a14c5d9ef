"""What a manifest says of a named model: its signature, and the lookups between its two graphs.

    inputs ─► encodings ─► index.onnx ─► lookups ─► dense.onnx ─► outputs

The dense graph may also read the inputs. Both graphs take ids where an input has an encoding.

A shared call has two such stages of its own. The first reads only the shared inputs, and runs once.
The second gives the outputs, and its dense graph also reads what the first one gave.
"""

from dataclasses import dataclass, field
from typing import Literal

from embedding_backend.store.schema import Pooling
from serving.protocol.named import NamedSignature, StoredValues
from serving.repository.encodings import Encoding

INDEX_GRAPH = "index.onnx"

Form = Literal["rows", "sums", "columns"]


@dataclass(frozen=True)
class Columns:
    """Some columns of an index: `count` bags of `bag` ids each, from one table."""

    table: str
    count: int = 1
    bag: int = 1
    pooling: Pooling = "sum"


@dataclass(frozen=True)
class NamedLookup:
    """The step from one output of the index graph, in int64, to an input of the dense graph.

    | form | index | vectors, in float32 |
    | rows | any shape S | S + `tail`: the rows of one table, unpooled |
    | sums | S + [L] | S + `tail`: the sums of L rows of one table |
    | columns | [N, K] | [N, W]: the pooled bags of `columns`, side by side |
    """

    index: str
    vectors: str
    form: Form
    columns: tuple[Columns, ...]
    tail: tuple[int, ...] = ()


@dataclass(frozen=True)
class StageInfo:
    """The files of a stage's two graphs, and the lookups between them."""

    index: str | None  # None if there are no lookups
    lookups: tuple[NamedLookup, ...]
    dense: str | None  # None if it has nothing to compute


@dataclass(frozen=True)
class SharedInfo:
    """How a shared call is scored."""

    once: StageInfo
    rows: StageInfo


@dataclass(frozen=True)
class NamedInfo:
    """The part of a manifest's `model` section that only a named model has."""

    signature: NamedSignature  # as callers see it
    lookups: tuple[NamedLookup, ...]
    # For each table, the rows that a negative index counts back from. With 0, it is an id as it is.
    wrap_rows: dict[str, int]
    # A small request that the graphs accept, so with ids for strings.
    example: dict[str, StoredValues]
    unbatched_because: str = ""
    # Whether the graph fails on a batch of one row, or loses the batch's axis. It then gets two.
    needs_two_rows: bool = False
    encodings: dict[str, Encoding] = field(default_factory=dict)  # by input
    shared: SharedInfo | None = None  # Without it, shared inputs are repeated on arrival.

    @property
    def graph_signature(self) -> NamedSignature:
        """The signature of a request whose strings have become ids."""
        return self.signature.retyped({name: e.datatype for name, e in self.encodings.items()})

    @property
    def fewest_rows(self) -> int:
        """The fewest rows that its graphs are ever given."""
        return 2 if self.needs_two_rows else 1

    def encoding_lines(self) -> list[str]:
        """Say how each input's strings become ids, under a heading."""
        lines = [f"  {name}: {encoding}" for name, encoding in self.encodings.items()]
        return ["Strings:", *lines] if lines else []

    def sharing_lines(self) -> list[str]:
        """Say which inputs may be given as one row, if any."""
        if not self.signature.shared:
            return []
        return [
            f"Shared inputs, which may be given as one row: {', '.join(self.signature.shared)}."
        ]

    @property
    def batching_sentence(self) -> str:
        if self.signature.joins_requests:
            return "Batched: requests are joined, if their other sizes agree."
        if self.signature.batched:
            return "Batched: rows are independent, but with shared inputs no requests are joined."
        return f"Unbatched: requests are never joined, since {self.unbatched_because}."
