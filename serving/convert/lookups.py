"""The trace that finds which inputs of a live module are ids, and which table each one reads.

The module runs twice with its lookups intercepted: on the example, and with every value that
could be an id replaced by a unique marker. A marker that reaches a table names its input.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from embedding_backend.base.errors import InputError

Embedding = nn.Embedding | nn.EmbeddingBag
_MARKERS = range(1 << 20, 1 << 24)  # exact in float32, and far from any small constant


@dataclass(frozen=True)
class LookupCall:
    """One call of a table during a run of the module."""

    table: Embedding
    ids: Tensor
    offsets: Tensor | None
    output: Tensor


@dataclass(frozen=True)
class FeatureRead:
    """One feature: some of the example's ids, looked up in one table."""

    place: tuple[int, ...]  # orders the features as the example is ordered
    name: str
    table: Embedding
    bag: int = 1


def unsupported_module(cause: str) -> InputError:
    return InputError(f"this module cannot be converted: {cause}")


def map_leaves(value: Any, function: Callable[[str, Any], Any], name: str = "") -> Any:
    """Copy nested dicts, lists and tuples, with `function(name, leaf)` in place of each leaf.

    A leaf is named by its key, or by its positions.
    """
    if isinstance(value, Mapping):
        return {key: map_leaves(item, function, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(item, function, f"{name}_{n}") for n, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return function(name, value)


class Example:
    """A module, its example input, and what one run of it looked up.

    `leaves` are the values in the input, flattened by `map_leaves`, and `names` their names.
    """

    def __init__(self, module: nn.Module, arguments: tuple[Any, ...], names: list[str]) -> None:
        self.module, self._arguments = module, arguments
        self.tables = {m: name for name, m in module.named_modules() if isinstance(m, Embedding)}
        if not self.tables:
            kinds = sorted({type(m).__name__ for m in module.modules()})
            raise unsupported_module(
                f"it has no nn.Embedding, nn.EmbeddingBag or EmbeddingBagCollection, only "
                f"{', '.join(kinds)}. Save its tables as safetensors, and the rest for --dense"
            )
        found: list[tuple[str, Any]] = []
        for name, argument in zip(names, arguments, strict=True):
            map_leaves(argument, lambda key, leaf: found.append((key, leaf)), name)
        self.names = [key for key, _ in found]
        self.leaves = [leaf for _, leaf in found]
        self.output, self.calls = self.run(self.leaves, lambda _: None)
        rows = len(self.output) if isinstance(self.output, Tensor) and self.output.ndim else 0
        if rows < 2 or self.output.numel() != rows:
            gives = (
                list(self.output.shape) if isinstance(self.output, Tensor) else type(self.output)
            )
            raise unsupported_module(
                f"it returns {gives}. It must return one number a row, for an example of two rows "
                "or more; wrap it in a module that does"
            )
        self.rows = rows

    def run(
        self, leaves: list[Any], answer: Callable[[int], Tensor | None]
    ) -> tuple[Any, list[LookupCall]]:
        """Run the module on other leaves; lookup n returns `answer(n)`, unless that is None."""
        calls: list[LookupCall] = []

        def forward(
            table: Embedding, input: Tensor, offsets: Any = None, per_sample_weights: Any = None
        ) -> Tensor:
            if per_sample_weights is not None:
                raise unsupported_module(f"{self.tables[table]} is given per-sample weights")
            if (output := answer(len(calls))) is None:
                arguments = [input] if offsets is None else [input, offsets]
                output = type(table).forward(table, *arguments)  # type: ignore[arg-type]
            calls.append(LookupCall(table, input, offsets, output.clone()))
            return output

        remaining = iter(leaves)
        with _intercepted(self.tables, forward):
            return self.module(*map_leaves(self._arguments, lambda *_: next(remaining))), calls


@contextlib.contextmanager
def _intercepted(tables: Mapping[Embedding, str], forward: Callable[..., Tensor]) -> Iterator[None]:
    """Send each table's calls to `forward(table, ...)` for the length of the block."""
    for table, name in tables.items():
        plain = type(table).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)
        if not plain or "forward" in vars(table):
            raise unsupported_module(
                f"{name} is a {type(table).__name__} with a forward of its own"
            )
        if table.max_norm is not None or getattr(table, "mode", "sum") == "max":
            raise unsupported_module(
                f"{name} uses max_norm or max pooling; only sum and mean are served"
            )
    try:
        for table in tables:
            vars(table)["forward"] = partial(forward, table)
        yield
    finally:
        for table in tables:
            vars(table).pop("forward", None)


class LookupTrace:
    """The features that a module reads, and the values of its example that are ids.

    `reads[n]` is the features of lookup n: none if its ids are constants of the model. `is_id[k]`
    marks the values of leaf k that are ids or offsets; it is None for a non-tensor.
    """

    def __init__(self, example: Example) -> None:
        self._example = example
        self._marked = _marked(example.leaves)
        try:
            _, calls = example.run(self._marked, lambda n: example.calls[n].output.clone())
        except Exception as error:
            raise unsupported_module(
                f"it uses its ids for more than lookups, and fails on other ids ({error!r})"
            ) from error
        if [call.table for call in calls] != [call.table for call in example.calls]:
            raise unsupported_module("which tables it reads depends on its input")
        self._columns = {
            tuple(column.long().tolist()): (leaf, position)
            for leaf, tensor in enumerate(self._marked)
            if self.is_batch(leaf)
            for position, column in enumerate(tensor.reshape(example.rows, -1).T)
        }
        self._collection_features = _collection_features(example.module)
        self.reads = [self._reads(*pair) for pair in zip(example.calls, calls, strict=True)]
        if not any(self.reads):
            raise unsupported_module("none of its tables is read with ids from the example")
        given = [t for call in calls for t in (call.ids, call.offsets) if t is not None]
        seen = torch.cat([tensor.flatten().long() for tensor in given])
        seen = seen[seen >= _MARKERS.start]
        self.is_id = [
            _id_mask(leaf, marked, seen)
            for leaf, marked in zip(example.leaves, self._marked, strict=True)
        ]

    def is_batch(self, leaf: int) -> bool:
        """Tell whether a leaf is a tensor with one entry for each of the example's rows."""
        tensor = self._example.leaves[leaf]
        return isinstance(tensor, Tensor) and tensor.shape[:1] == (self._example.rows,)

    def column_name(self, leaf: int, position: int) -> str:
        """Name a column after its leaf, with its position if the leaf has several."""
        single = self._example.leaves[leaf].numel() == self._example.rows
        return self._example.names[leaf] + ("" if single else f"_{position}")

    def _reads(self, real: LookupCall, marked: LookupCall) -> list[FeatureRead]:
        """Work out one lookup's features from its calls on the example and on the markers."""
        table = real.table
        rows = self._example.rows
        unmarked = torch.equal(real.ids, marked.ids)
        if self._collection_features.get(table):
            return [self._from_jagged_tensor(real)]
        if unmarked and all(torch.is_tensor(x) or _is_plain(x) for x in self._example.leaves):
            return []
        if marked.offsets is not None and len(real.output) == rows:
            leaf = self._leaf_of(marked.ids)
            fixed = torch.equal(marked.offsets, real.offsets)  # type: ignore[arg-type]
            if leaf is not None and (fixed or self._leaf_of(marked.offsets) is not None):
                flat = self._marked[leaf].flatten()
                first = int((flat == marked.ids[0]).nonzero()[0])
                part = f"_{first // len(marked.ids)}" if len(flat) > len(marked.ids) else ""
                return [FeatureRead((leaf, first), self._example.names[leaf] + part, table)]
        elif marked.offsets is None and marked.ids.numel() % rows == 0:
            columns = marked.ids.reshape(rows, -1).T.tolist()
            places = [p for column in columns if (p := self._columns.get(tuple(column)))]
            if len(places) == len(columns) and isinstance(table, nn.Embedding):
                return [FeatureRead(place, self.column_name(*place), table) for place in places]
            if len(places) == len(columns) and len(real.output) == rows:
                leaf = places[0][0]
                whole = self._marked[leaf].numel() == marked.ids.numel()
                name = self._example.names[leaf] if whole else self.column_name(*places[0])
                place = tuple(itertools.chain.from_iterable(places))
                return [FeatureRead(place, name, table, bag=len(places))]
        raise unsupported_module(
            f"the ids that reach {self._example.tables[table]} are not the example's own, one "
            "lookup a row: the model offsets, hashes or reorders them, or they come in an object "
            "that is not a tensor, list or dict. Move that step out, and pass the ids it gives"
        )

    def _leaf_of(self, values: Tensor) -> int | None:
        """Return the leaf whose markers these are, if there is one."""
        for leaf, marked in enumerate(self._marked):
            is_marked = marked is not self._example.leaves[leaf] and values.numel()
            if is_marked and torch.isin(values.long(), marked.long()).all():
                return leaf
        return None

    def _from_jagged_tensor(self, call: LookupCall) -> FeatureRead:
        name = self._collection_features[call.table].pop(0)
        self._collection_features[call.table].append(name)  # The next call is the next feature's.
        for leaf, value in enumerate(self._example.leaves):
            keys = list(value.keys()) if hasattr(value, "keys") else []
            if name in keys and torch.equal(value[name].values().long(), call.ids.long()):
                return FeatureRead((leaf, keys.index(name)), name, call.table)
        raise unsupported_module(
            f"the ids of feature {name} are not those of a KeyedJaggedTensor given"
        )


def _id_mask(leaf: Any, marked: Any, seen: Tensor) -> Tensor | None:
    """Mark the values of a leaf whose markers are among those `seen` by the tables."""
    if not torch.is_tensor(leaf):
        return None
    if marked is leaf:  # It cannot be ids, so it was given no markers.
        return torch.zeros_like(leaf, dtype=torch.bool)
    return torch.isin(marked.long(), seen)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _marked(leaves: list[Any]) -> list[Any]:
    """Replace each value that could be an id with a unique marker. Other leaves stay the same."""

    def may_be_ids(leaf: Any) -> bool:
        return torch.is_tensor(leaf) and leaf.dtype != torch.bool and bool((leaf % 1 == 0).all())

    total = sum(leaf.numel() for leaf in leaves if may_be_ids(leaf))
    if total > len(_MARKERS) // 16:
        raise InputError(f"the example has {total:,} values; a few rows are enough")
    # Random, so that no arithmetic on one input's markers gives another's.
    markers = iter(random.Random(0).sample(_MARKERS, total))

    def marked(leaf: Tensor) -> Tensor:
        wide = torch.float32 if leaf.is_floating_point() else torch.int64
        dtype = leaf.dtype if leaf.element_size() >= 4 else wide
        values = list(itertools.islice(markers, leaf.numel()))
        return torch.tensor(values, dtype=dtype).reshape(leaf.shape)

    return [marked(leaf) if may_be_ids(leaf) else leaf for leaf in leaves]


def _collection_features(module: nn.Module) -> dict[Embedding, list[str]]:
    """List the features of each bag in a TorchRec EmbeddingBagCollection.

    A collection calls each of its bags once per feature, in this order.
    """
    collections: list[Any] = [m for m in module.modules() if hasattr(m, "embedding_bag_configs")]
    return {
        collection.embedding_bags[config.name]: list(config.feature_names or [config.name])
        for collection in collections
        for config in collection.embedding_bag_configs()
        if hasattr(collection, "embedding_bags")
    }
