"""The trace that finds which inputs of a live module are ids, and which table each one reads.

The server looks up a request's ids as they are, and the dense part never sees them. So a module is
refused unless its ids reach its tables unchanged, and reach its output in no other way. A first run
finds the ids, and a second follows what depends on them.
"""

import itertools
import logging
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from embedding_backend.base.errors import InputError
from serving.convert.dataflow import CONSTANT, FIRST_COPY, FROM_IDS, FROM_VALUES, holds
from serving.convert.example import Embedding, Example, unsupported_module
from serving.convert.traced_run import Argument, LookupCall, TracedRun, require_one_graph

log = logging.getLogger(__name__)

_MOST_VALUES = 1_000_000
_WAY_OUT = "Move that step out, and pass the ids it gives"


@dataclass(frozen=True)
class FeatureRead:
    """One feature: some of the example's ids, looked up in one table."""

    place: tuple[int, ...]  # orders the features as the example is ordered
    name: str
    table: Embedding
    bag: int = 1


class LookupTrace:
    """The features that a module reads, and the values of its example that are ids.

    `reads[n]` is the features of `calls[n]`: none if that lookup stays in the graph. `is_id[k]`
    marks the values of leaf k that are ids or offsets; it is None for a non-tensor. `tied` are the
    tables whose weights also reach the output in another way than through a feature.
    """

    def __init__(self, example: Example) -> None:
        self.example = example
        if (total := sum(x.numel() for x in example.leaves if torch.is_tensor(x))) > _MOST_VALUES:
            raise InputError(f"the example has {total:,} values; a few rows are enough")
        self._run = run = TracedRun(example)
        self.output: Tensor = run.run()
        self.calls, self.rows = run.calls, _rows(self.output)
        self._columns = {
            tuple(column): (leaf, position)
            for leaf, numbers in run.numbers.items()
            if self.is_batch(leaf)
            for position, column in enumerate(numbers.reshape(self.rows, -1).T.tolist())
        }
        self._collection_calls = Counter[Embedding]()
        self.reads = [self._reads(call) for call in self.calls]
        if not any(self.reads):
            raise unsupported_module(
                "none of its tables is read with ids from the example. Ids must be whole numbers "
                "in tensors, lists or dicts, and must not pass through NumPy or Python on the way"
            )
        features = [call for call in self.calls if call.is_feature]
        given = [part for call in features for part in (call.ids, call.offsets) if part is not None]
        ids = torch.cat([part.origins.flatten() for part in given])
        ids = ids[ids >= FIRST_COPY]
        self.is_id = [
            torch.isin(run.numbers.get(number, torch.zeros_like(leaf, dtype=torch.int64)), ids)
            if torch.is_tensor(leaf)
            else None
            for number, leaf in enumerate(example.leaves)
        ]
        self._require_ids_unused(ids)
        self.tied = run.flow.history(self.output).weights | run.flow.escaped_weights
        self._check_casts(features)

    def is_batch(self, leaf: int) -> bool:
        """Tell whether a leaf is a tensor with one entry for each of the example's rows."""
        tensor = self.example.leaves[leaf]
        return isinstance(tensor, Tensor) and tensor.shape[:1] == (self.rows,)

    def column_name(self, leaf: int, position: int) -> str:
        """Name a column after its leaf, with its position if the leaf has several."""
        single = self.example.leaves[leaf].numel() == self.rows
        return self.example.names[leaf] + ("" if single else f"_{position}")

    def _reads(self, call: LookupCall) -> list[FeatureRead]:
        """Work out one lookup's features from the origins of its ids."""
        table, ids, rows = call.table, call.ids.origins, self.rows
        if not call.is_feature:
            if call.ids.source > FROM_VALUES:
                raise self._not_the_examples(call)
            return []
        if table in self.example.collection_features:
            return [self._from_jagged_tensor(call)]
        if not ids.numel():
            raise unsupported_module(f"the example has no id for {self.example.tables[table]}")
        if call.offsets is not None and len(call.output) == rows:
            leaf = self._leaf_of(ids)
            fixed = call.offsets.source == CONSTANT
            if leaf is not None and (fixed or self._leaf_of(call.offsets.origins) is not None):
                if one_column := self._columns.get(tuple(ids.tolist())):
                    return [FeatureRead(one_column, self.column_name(*one_column), table)]
                numbers = self._run.numbers[leaf].flatten()
                first = int(ids[0] - numbers[0])
                part = f"_{first // len(ids)}" if len(numbers) > len(ids) else ""
                return [FeatureRead((leaf, first), self.example.names[leaf] + part, table)]
        elif call.offsets is None and ids.numel() % rows == 0:
            columns = ids.reshape(rows, -1).T.tolist()
            places = [p for column in columns if (p := self._columns.get(tuple(column)))]
            if len(places) == len(columns) and isinstance(table, nn.Embedding):
                return [FeatureRead(place, self.column_name(*place), table) for place in places]
            if len(places) == len(columns) and len(call.output) == rows:
                leaf = places[0][0]
                whole = self._run.numbers[leaf].numel() == ids.numel()
                name = self.example.names[leaf] if whole else self.column_name(*places[0])
                place = tuple(itertools.chain.from_iterable(places))
                return [FeatureRead(place, name, table, bag=len(places))]
        raise self._not_the_examples(call)

    def _leaf_of(self, origins: Tensor) -> int | None:
        """Return the leaf that a vector is copied from in order, if there is one."""
        for leaf, numbers in self._run.numbers.items():
            if torch.isin(origins, numbers).all() and (origins.diff() > 0).all():
                return leaf
        return None

    def _from_jagged_tensor(self, call: LookupCall) -> FeatureRead:
        names = self.example.collection_features[call.table]
        name = names[self._collection_calls[call.table] % len(names)]
        self._collection_calls[call.table] += 1
        for (leaf, key), numbers in self._run.jagged.items():
            jagged = self.example.leaves[leaf]
            if key == name and _is_feature_of(call, jagged[key], numbers):
                return FeatureRead((leaf, list(jagged.keys()).index(name)), name, call.table)
        if call.ids.history.computed_by:
            raise self._not_the_examples(call)
        raise unsupported_module(
            f"the ids of feature {name} are not those of a KeyedJaggedTensor given"
        )

    def _not_the_examples(self, call: LookupCall) -> InputError:
        cause = "the model reorders them, or adds ids of its own"
        if call.offsets is not None and call.offsets.source and call.offsets.history.computed_by:
            cause = f"the model computes their offsets ({call.offsets.history.computed_by})"
        if call.ids.history.computed_by:
            cause = f"the model computes them ({call.ids.history.computed_by})"
        return unsupported_module(
            f"the ids that reach {self.example.tables[call.table]} are not the example's own, one "
            f"lookup a row: {cause}. {_WAY_OUT}"
        )

    def _require_ids_unused(self, ids: Tensor) -> None:
        """Refuse a module whose output may depend on its ids other than through their vectors."""
        run = TracedRun(self.example, ids)
        try:
            output = run.run()
        except Exception as error:  # Only what `item()` returns differs from the first run.
            raise _read_in_python("item()") from error
        for escape in run.flow.escapes:
            if escape.source == FROM_IDS:
                raise _read_in_python(escape.how)
        for call in run.calls:
            if (
                call.offsets
                and call.offsets.source == FROM_IDS
                and call.offsets.history.computed_by
            ):
                raise self._not_the_examples(call)
        if run.flow.source(output) == FROM_IDS:
            raise unsupported_module(
                "its output depends on its ids other than through their vectors, as with a padding "
                "mask. Pool with nn.EmbeddingBag(padding_idx=...), or pass what it needs of them "
                "as another input"
            )
        require_one_graph(run)
        looks = [escape.how for escape in run.flow.escapes if not escape.is_in_torch]
        self.reads_values = bool(looks)
        if looks:
            log.warning(
                "warning: the module reads values in Python, through %s. If they steer its code, "
                "only the example's path is served.",
                looks[0],
            )

    def _check_casts(self, features: list[LookupCall]) -> None:
        """Refuse a cast that can change a row number, and warn of one that wraps larger ids."""
        wrapped = set()
        for call in features:
            name, last = self.example.tables[call.table], call.table.num_embeddings - 1
            for dtype in call.ids.history.casts:
                # A floating-point type rounds a larger id to another that is out of range.
                is_wide = dtype.is_floating_point or dtype in (torch.int32, torch.int64)
                if not is_wide or not holds(dtype, (0, last + 1)):
                    raise unsupported_module(
                        f"the ids that reach {name} are cast to {dtype}, which changes some ids. "
                        "Keep them as torch.int64"
                    )
                if dtype == torch.int32:
                    wrapped.add(name)
        if wrapped:
            log.warning(
                "warning: the module casts the ids of %s to int32. The server does not wrap an id "
                "that is too large for that: it is unknown.",
                ", ".join(sorted(wrapped)),
            )


def _rows(output: object) -> int:
    """Return how many rows the example has, or refuse an output that is not one number a row."""
    if isinstance(output, Tensor) and output.ndim and 2 <= len(output) == output.numel():
        return len(output)
    gives = list(output.shape) if isinstance(output, Tensor) else type(output)
    raise unsupported_module(
        f"it returns {gives}. It must return one number a row, for an example of two rows or "
        "more; wrap it in a module that does"
    )


def _is_feature_of(call: LookupCall, jagged: object, numbers: Tensor) -> bool:
    """Tell whether a lookup was given one feature of a KeyedJaggedTensor, unchanged."""

    def equals(given: Argument | None, method: str) -> bool:
        expected = getattr(jagged, method)().long()
        return given is not None and torch.equal(given.values.long(), expected)

    ids = call.ids
    # An object that makes new tensors at each call gives ids that have no origin.
    is_copy = torch.equal(ids.origins, numbers) or ids.source == CONSTANT
    is_unchanged = is_copy and not ids.history.computed_by
    return is_unchanged and equals(ids, "values") and equals(call.offsets, "offsets")


def _read_in_python(how: str) -> InputError:
    return unsupported_module(
        f"its code reads the values of its ids, through {how}, and what it does with them cannot "
        f"be traced. {_WAY_OUT}; write a check of the ids as `assert (ids >= 0).all()`"
    )
