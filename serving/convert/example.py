"""A live module with its example input, and runs of it in which its lookups are intercepted."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from embedding_backend.base.errors import InputError

Embedding = nn.Embedding | nn.EmbeddingBag
Lookup = Callable[[Embedding, Tensor, Tensor | None], Tensor]  # of a table, ids and offsets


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
    """A module and its example input.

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
        self.collection_features = _collection_features(module)

    def run(self, leaves: list[Any], lookup: Lookup) -> Any:
        """Run the module on other leaves, with `lookup` in place of each call of a table."""

        def forward(
            table: Embedding, input: Tensor, offsets: Any = None, per_sample_weights: Any = None
        ) -> Tensor:
            if per_sample_weights is not None:
                raise unsupported_module(f"{self.tables[table]} is given per-sample weights")
            return lookup(table, input, offsets)

        remaining = iter(leaves)
        with _intercepted(self.tables, forward):
            return self.module(*map_leaves(self._arguments, lambda *_: next(remaining)))


def look_up(table: Embedding, ids: Tensor, offsets: Tensor | None) -> Tensor:
    """Do a table's own lookup, even while its calls are intercepted."""
    arguments = [ids] if offsets is None else [ids, offsets]
    return type(table).forward(table, *arguments)  # type: ignore[arg-type]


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
