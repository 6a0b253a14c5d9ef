"""What a manifest says of a named model: its signature, and the lookups between its two graphs.

    inputs ─► encodings ─► index.onnx ─► lookups ─► dense.onnx ─► outputs

The dense graph may also read the inputs. Both graphs take ids where an input has an encoding.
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
class NamedInfo:
    """The part of a manifest's `model` section that only a named model has."""

    signature: NamedSignature  # as callers see it
    lookups: tuple[NamedLookup, ...]
    # For each table, the rows that a negative index counts back from. With 0, it is an id as it is.
    wrap_rows: dict[str, int]
    example: dict[
        str, StoredValues
    ]  # a small request that the graphs accept, so with ids for strings
    unbatched_because: str = ""
    # Whether the graph fails on a batch of one row, or loses the batch's axis. It then gets two.
    needs_two_rows: bool = False
    encodings: dict[str, Encoding] = field(default_factory=dict)  # by input

    @property
    def graph_signature(self) -> NamedSignature:
        """The signature of a request whose strings have become ids."""
        return self.signature.retyped({name: e.datatype for name, e in self.encodings.items()})

    def encoding_lines(self) -> list[str]:
        """Say how each input's strings become ids, under a heading."""
        lines = [f"  {name}: {encoding}" for name, encoding in self.encodings.items()]
        return ["Strings:", *lines] if lines else []

    @property
    def batching_sentence(self) -> str:
        if self.signature.batched:
            return "Batched: requests are joined, if their other sizes agree."
        return f"Unbatched: requests are never joined, since {self.unbatched_because}."
