"""A module as a packed model: the tables are lifted out, and the rest is exported."""

import io
import logging
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from embedding_backend.base.errors import InputError
from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.source import short_list
from embedding_backend.store.schema import Feature, Pooling, Schema
from serving.convert.example import Embedding, Example, look_up, unsupported_module
from serving.convert.graph import OPSET
from serving.convert.lookups import FeatureRead, LookupTrace
from serving.convert.modules.call import argument_names, first_line
from serving.convert.modules.export import short_names
from serving.convert.modules.live_tensor import stored_tensor
from serving.convert.operators import ends_in_sigmoid
from serving.convert.own_graph import OwnGraph
from serving.convert.source import Source
from serving.convert.spec import GraphOutput, Spec
from serving.protocol.packed import DENSE, EMBEDDINGS
from serving.repository.layout import Transform

log = logging.getLogger(__name__)

TOLERANCE = 1e-5
# Rows in the batches that check an export: a size that the example is unlikely to have, then ones.
_OTHER_BATCHES = (67, 1, 1, 1, 1, 1, 1, 1, 1)


@dataclass(frozen=True)
class PackedModule:
    source: Source
    spec: Spec
    reads_values: bool  # whether its Python code takes values out of tensors


def read_packed(
    module: nn.Module, example: Any, output: GraphOutput | None, transform: Transform
) -> PackedModule:
    """Read a module that is in evaluation mode, or refuse one that cannot be packed."""
    arguments = example if type(example) is tuple else (example,)
    given = Example(module, arguments, argument_names(module, len(arguments)))
    if any(isinstance(leaf, np.ndarray) for leaf in given.leaves) and not any(
        map(torch.is_tensor, given.leaves)
    ):
        raise unsupported_module("its example is NumPy arrays. A packed model needs torch tensors")
    trace = LookupTrace(given)
    dense_part = _DensePart(trace)
    dense_part.require_same_output()
    graph = _export(dense_part, type(module).__name__, output)
    _check_export(dense_part, graph)
    names = short_names({read.table: given.tables[read.table] for read in dense_part.features})
    _warn_of_shared_weights(names)
    tables = tuple(
        table_of(label, [TablePart(stored_tensor(Path(graph.name), label, table.weight))])
        for table, label in names.items()
    )
    settings = {
        label: {"padding_id": table.padding_idx % table.num_embeddings}
        for table, label in names.items()
        # nn.Embedding reads its padding row like any other.
        if isinstance(table, nn.EmbeddingBag) and table.padding_idx is not None
    }
    features = _features(dense_part.features, names)
    spec = Spec(
        transform=transform,
        tables=settings,
        features=features,
        dense_columns=tuple(dense_part.dense_names),
    )
    tied = tuple(label for table, label in names.items() if table in trace.tied)
    source = Source(graph.name, tables, graph=graph, tied=tied)
    graph.check_against(Schema(tuple(table.table for table in tables), features))
    return PackedModule(source, spec, trace.reads_values)


class _DensePart(nn.Module):
    """The module as a function of `dense` and `embeddings`: its lookups return parts of those."""

    def __init__(self, lookups: LookupTrace) -> None:
        super().__init__()
        example = lookups.example
        self.inner, self.example, self.lookups = example.module, example, lookups
        reads = dict.fromkeys(read for call in lookups.reads for read in call)
        self.features = sorted(reads, key=lambda read: read.place)
        ends = np.cumsum([read.table.embedding_dim for read in self.features]).tolist()
        self._ends = dict(zip(self.features, ends, strict=True))  # columns of `embeddings`
        self._dense: dict[tuple[int, int], int] = {}  # (leaf, its column) to a column of `dense`
        for leaf, is_id in enumerate(lookups.is_id):
            if is_id is not None and lookups.is_batch(leaf):
                for column in torch.where(~is_id.reshape(lookups.rows, -1).any(dim=0))[0].tolist():
                    self._dense[leaf, column] = len(self._dense)
            elif is_id is not None and not is_id.all():
                raise unsupported_module(
                    f"the input {example.names[leaf]} {list(is_id.shape)} is neither ids nor "
                    f"values for each of the {lookups.rows} rows"
                )
        self.dense_names = [lookups.column_name(*place) for place in self._dense]
        kinds = [example.leaves[leaf].dtype for leaf, _ in self._dense]
        pairs = zip(self.dense_names, kinds, strict=True)
        if integers := [name for name, kind in pairs if kind in (torch.int32, torch.int64)]:
            log.warning(
                "warning: no table reads %s, so requests give that in `dense`, whose float32 "
                "rounds whole numbers above 16,777,216.",
                short_list(integers),
            )

    def inputs(self) -> tuple[Tensor, Tensor]:
        """Return the example as `dense` and `embeddings`."""
        rows, leaves = self.lookups.rows, self.example.leaves
        dense = torch.zeros(rows, len(self._dense))
        for (leaf, column), target in self._dense.items():
            dense[:, target] = leaves[leaf].reshape(rows, -1)[:, column]
        vectors = {
            read: call.output.reshape(rows, len(reads), -1)[:, position]
            for call, reads in zip(self.lookups.calls, self.lookups.reads, strict=True)
            for position, read in enumerate(reads)
        }
        return dense, torch.cat([vectors[read] for read in self.features], dim=1).float()

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        calls = zip(self.lookups.calls, self.lookups.reads, strict=True)

        def lookup(table: Embedding, ids: Tensor, offsets: Tensor | None) -> Tensor:
            call, reads = next(calls, (None, None))
            if call is None or call.table is not table:
                raise unsupported_module("which tables it reads depends on its input")
            if not reads:
                return look_up(table, ids, offsets)
            width = table.embedding_dim
            parts = [embeddings[:, self._ends[r] - width : self._ends[r]] for r in reads]
            return torch.cat(parts, dim=1).reshape(-1, *call.output.shape[1:]).to(call.output.dtype)

        leaves = [self._leaf(n, dense, embeddings) for n in range(len(self.example.leaves))]
        output: Tensor = self.example.run(leaves, lookup)
        return output.reshape(-1, 1)

    def require_same_output(self) -> None:
        """Refuse a module that gives the example another output on this run."""
        output = self(*self.inputs()).flatten()
        if not torch.allclose(output, self.lookups.output.flatten(), TOLERANCE, TOLERANCE):
            raise unsupported_module(
                "its output is random, or changes when its dense values are rounded to float32"
            )

    def _leaf(self, leaf: int, dense: Tensor, embeddings: Tensor) -> Any:
        """Rebuild one of the module's inputs: values from `dense`, and ids from the example."""
        value, is_id = self.example.leaves[leaf], self.lookups.is_id[leaf]
        if is_id is None:
            return value
        if not self.lookups.is_batch(leaf):
            return value
        first = value.reshape(self.lookups.rows, -1)[:1]
        targets = [self._dense.get((leaf, column)) for column in range(first.shape[1])]
        if None not in targets:
            joined = dense[:, targets[0] : (targets[-1] or 0) + 1].to(value.dtype)
        else:
            ids = first.expand(embeddings.shape[0], -1)
            columns = (
                ids[:, column] if target is None else dense[:, target].to(value.dtype)
                for column, target in enumerate(targets)
            )
            joined = torch.stack(list(columns), dim=1)
        return joined.reshape(-1, *value.shape[1:])


def _export(dense_part: _DensePart, name: str, output: str | None) -> OwnGraph:
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):  # what they warn of is checked afterwards
            torch.onnx.export(
                dense_part.eval(),
                dense_part.inputs(),
                file,  # type: ignore[arg-type]
                input_names=[DENSE, EMBEDDINGS],
                dynamic_axes={DENSE: {0: "batch"}, EMBEDDINGS: {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,
            )
    except Exception as error:
        cause = first_line(error)
        raise unsupported_module(f"torch cannot export its dense part to ONNX: {cause}") from error
    model = onnx.load_from_string(file.getvalue())
    if dense_part.dense_names and all(value.name != DENSE for value in model.graph.input):
        raise unsupported_module(
            f"it ignores {', '.join(dense_part.dense_names)}; leave that out of the example"
        )
    if output is None and not ends_in_sigmoid(model):
        raise InputError(f'say what {name} returns: output="logit" or output="probability"')
    return OwnGraph(model, name, output or "probability")


def _check_export(dense_part: _DensePart, graph: OwnGraph) -> None:
    """Compare the exported graph with the module, on the example and on other input.

    A trace keeps one path through the code, and can fix the batch size.
    """
    example = dense_part.inputs()
    rng = np.random.default_rng(0)

    def shuffled(values: Tensor, rows: int) -> Tensor:
        picks = torch.from_numpy(rng.integers(len(values), size=(rows, values.shape[1])))
        return values.gather(0, picks)

    others = [(shuffled(example[0], rows), shuffled(example[1], rows)) for rows in _OTHER_BATCHES]
    for dense, embeddings in (example, *others):
        try:
            expected = dense_part(dense, embeddings).double()
        except RuntimeError as error:
            raise unsupported_module(
                f"it works only at the example's batch size ({error})"
            ) from error
        expected = expected.sigmoid() if graph.gives_logit else expected
        scores = graph.scores(dense.numpy(), embeddings.numpy())
        difference = np.abs(scores - expected.numpy()).max()
        if not difference <= TOLERANCE:
            raise unsupported_module(
                f"its export differs from it by {difference:.1e}. Does its code branch on its "
                "input's values? Write the branch with torch.where"
            )


def _warn_of_shared_weights(names: dict[Embedding, str]) -> None:
    """Say which tables are one weight in the module, since a delta changes each on its own."""
    by_weight = defaultdict(list)
    for table, name in names.items():
        by_weight[table.weight.data_ptr()].append(name)
    for sharing in by_weight.values():
        if len(sharing) > 1:
            log.warning(
                "warning: the tables %s share their weights in the module, and are stored apart; "
                "give `ctrserve update` the changed rows for each.",
                " and ".join(sharing),
            )


def _features(reads: list[FeatureRead], tables: dict[Embedding, str]) -> tuple[Feature, ...]:
    """Name the features. A column's later reads are called `column@table`."""
    features = []
    seen = Counter[str]()
    for read in reads:
        name = f"{read.name}@{tables[read.table]}" if seen[read.name] else read.name
        seen[read.name] += 1
        pooling: Pooling = getattr(read.table, "mode", "sum")
        features.append(Feature(name, tables[read.table], pooling, read.bag))
    return tuple(features)
