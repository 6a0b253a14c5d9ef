"""Whether the ids that strings become read the rows that they should.

Arithmetic may lie between an input and a table, so the index graph is run on a sample of each
input's ids, its lowest and highest among them. A token's id must then lie in the table. The id that
stands in for a token with none must be unknown, where a modulo or a clamp would give it a real row.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.store.base import UNKNOWN
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Table
from serving.convert.named.analysis import Analysis
from serving.convert.named.graph import EditedGraph
from serving.convert.named.sessions import open_graph
from serving.convert.named.sites import Site, tables_of
from serving.convert.named.strings import TextInput
from serving.protocol.named import Tensors
from serving.repository.named_info import NamedLookup
from serving.scoring.named_graphs import GraphFailure
from serving.scoring.onnx_edits import attribute, is_op, reads

# These keep nothing of an id but whether it is padding, or its tensor's shape.
_MASKS = (
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign", "NonZero"),
    *("Shape", "Size"),
)
_FAR = 1 << 24  # A stand-in that comes out smaller has been reduced, and is unknown only by luck.


@dataclass(frozen=True)
class _Trial:
    """What came of an input's ids, with certain values in the other inputs."""

    others: str  # which ids the other text inputs had
    failures: dict[int, str]  # by id
    indices: dict[str, dict[int, Int64s]]  # by table and id, where they depend on this input


class IdChecks:
    """The trials of a graph's text inputs. Making it refuses what is wrong whatever the tables."""

    def __init__(
        self,
        inputs: Mapping[str, TextInput],
        graph: EditedGraph,
        sites: Sequence[Site],
        analysis: Analysis,
    ) -> None:
        self._inputs, self._example, self._lookups = inputs, analysis.example, analysis.cut.lookups
        self._id_counts = {table.name: table.id_count for table in tables_of(sites)}
        self._trials: dict[str, list[_Trial]] = {}
        self._feeders: dict[str, set[str]] = defaultdict(set)  # the inputs in a table's ids
        if not inputs:
            return
        self._index = open_graph(analysis.cut.index)
        vectors, outputs = {site.output for site in sites}, {v.name for v in graph.outputs}
        for name in self._example:
            values = _computed_from({name}, graph.nodes, vectors)
            tables = [site.table.name for site in sites if site.index in values]
            for table in tables:
                self._feeders[table].add(name)
            if name in inputs and inputs[name].stand_in and (values & outputs or not tables):
                raise _needs_oov(name, "the graph uses its ids other than to look up rows")
        for each in inputs.values():
            self._trials[each.name] = list(self._try(each))
            self._check_failures(each)

    @property
    def feeders(self) -> Mapping[str, Collection[str]]:
        """For each table, the inputs in its ids. It is empty if no input takes strings."""
        return self._feeders

    @property
    def text_tables(self) -> set[str]:
        """The tables whose ids all come from strings, so that no caller knows them."""
        return {table for table, names in self._feeders.items() if names <= self._inputs.keys()}

    def unwrapped_tables(self) -> Iterator[str]:
        """Name the tables that take whole hashes as they are. Those only look negative."""
        for table in self.text_tables:
            feeders = [self._inputs[name] for name in self._feeders[table]]
            found = [
                trial.indices.get(table, {}).get(1 << 63, np.zeros(1))
                for each in feeders
                if each.hash and not each.buckets
                for trial in self._trials[each.name]
            ]
            is_whole = found and all((index == -(1 << 63)).all() for index in found)
            if is_whole and not any(each.lifted for each in feeders):
                yield table

    def check_own(self, tables: Iterable[Table], wrap_rows: Mapping[str, int]) -> None:
        """Check the ids for tables that have the graph's own rows."""
        for table in tables:
            self._check(table, self._id_counts[table.name], wrap_rows[table.name])

    def check_replaced(
        self, store: LocalStore, names: Collection[str], wrap_rows: Mapping[str, int]
    ) -> None:
        """Check the ids for tables from elsewhere, whose rows are known once they are written."""
        for number, table in enumerate(store.schema.tables):
            if table.name not in names:
                continue
            self._check(table, None if table.hashed else table.rows, wrap_rows[table.name])
            for each in self._inputs.values():
                for ids in self._stand_ins(each, table.name):
                    if (store.locate(np.full(len(ids), number, np.int32), ids) != UNKNOWN).any():
                        raise _needs_oov(each.name, f"it would read a row of table {table.name}")

    def _check(self, table: Table, id_count: int | None, wrap_rows: int) -> None:
        """`id_count` is None for a table that takes any id, and may lack a row for it."""
        for each in self._inputs.values():
            for ids in self._stand_ins(each, table.name):
                if table.modulo:
                    raise _needs_oov(each.name, f"table {table.name} has a row for any id (modulo)")
                least = max(id_count or 0, min(_FAR, (each.stand_in or 0) // 2))
                if ((ids < least) & (ids >= -least)).any():
                    cause = f"the graph's arithmetic turns any id into one of table {table.name}"
                    raise _needs_oov(each.name, cause)
            if id_count is None or table.modulo:
                continue
            for trials in self._alike(each):
                reached = (t.indices[table.name] for t in trials if table.name in t.indices)
                strays = [_stray(each, indices, id_count, wrap_rows) for indices in reached]
                # The other inputs' made-up numbers may be to blame, unless it happens with all.
                if strays and all(strays) and (stray := strays[-1]):
                    raise _outside(each, *stray, table.name, id_count)

    def _check_failures(self, each: TextInput) -> None:
        for trial in self._trials[each.name]:
            if each.stand_in in trial.failures:
                raise _needs_oov(each.name, "the graph fails on an id that it does not know")
        for trials in self._alike(each):
            for value in reversed(_required_ids(each)):
                if trials and all(value in trial.failures for trial in trials):
                    raise InputError(
                        f"{_subject(each, value)}, on which the graph fails, in "
                        + trials[0].failures[value]
                    )

    def _alike(self, each: TextInput) -> list[list[_Trial]]:
        """Group an input's trials in which the other text inputs had the same, real ids."""
        trials = self._trials[each.name]
        return [[t for t in trials if t.others == others] for others in ("lowest", "highest")]

    def _stand_ins(self, each: TextInput, table: str) -> Iterator[Int64s]:
        """Yield what a table is asked for when an input's token has no id."""
        if each.stand_in and each.name in self._feeders.get(table, ()):
            for trial in self._trials[each.name]:
                if table in trial.indices:
                    yield trial.indices[table][each.stand_in]

    def _try(self, each: TextInput) -> Iterator[_Trial]:
        # 0, 1 and 2 show which indices depend on the input, even if its own ids all give one.
        values = {0, 1, 2, *each.sample_ids, each.oov or each.stand_in or 0}
        for others, request in self._contexts(each.name):
            found, failures = {}, {}
            for value in sorted(values):
                try:
                    filled = _filled(request[each.name], value)
                    found[value] = self._index.run(request | {each.name: filled})
                except GraphFailure as failure:
                    failures[value] = str(failure)
            if found:  # Otherwise the other inputs are at fault.
                yield _Trial(others, failures, _by_table(self._lookups, found))

    def _contexts(self, name: str) -> Iterator[tuple[str, Tensors]]:
        """Yield requests that differ in the inputs which share a table with this one."""
        partners = set[str]().union(*(n for n in self._feeders.values() if name in n)) - {name}
        choices = {
            "lowest": {n: each.sample_ids[0] for n, each in self._inputs.items()},
            "highest": {n: each.sample_ids[-1] for n, each in self._inputs.items()},
            "unknown": {n: each.stand_in or each.sample_ids[0] for n, each in self._inputs.items()},
        }
        integers = [n for n, array in self._example.items() if array.dtype.kind in "biu"]
        numbers = [n for n in integers if n not in self._inputs]
        for others in choices if partners & self._inputs.keys() else ["lowest"]:
            for fills in ({}, *(dict.fromkeys(numbers, value) for value in (1, 0) if numbers)):
                changed = choices[others] | fills
                filled = {n: _filled(self._example[n], value) for n, value in changed.items()}
                yield others, self._example | filled


def _computed_from(names: set[str], nodes: Iterable[NodeProto], vectors: set[str]) -> set[str]:
    """Return the values that some ids go into as numbers, other than through a lookup."""
    reached = set(names)
    for node in nodes:
        is_mask = is_op(node, *_MASKS) or (
            is_op(node, "Cast") and attribute(node, "to") == TensorProto.BOOL
        )
        if is_mask or vectors.intersection(node.output) or reached.isdisjoint(reads(node)):
            continue
        bodies = (item.g for item in node.attribute if item.HasField("g"))
        if reached.intersection(node.input) or any(
            _computed_from(reached, body.node, vectors).intersection(v.name for v in body.output)
            for body in bodies
        ):
            reached.update(node.output)
    return reached


def _filled(like: Array, value: int) -> Array:
    """Fill an array's shape with an id. One of 2^63 or more keeps its bits."""
    return np.full(like.shape, np.array(value).astype(like.dtype))


def _by_table(
    lookups: Sequence[NamedLookup], runs: Mapping[int, Tensors]
) -> dict[str, dict[int, Int64s]]:
    """Return each table's ids in each run, from the places at which the runs differ."""
    parts: dict[str, dict[int, list[Array]]] = defaultdict(lambda: defaultdict(list))
    for lookup in lookups:
        indices = [run[lookup.index] for run in runs.values()]
        same_shape = len({index.shape for index in indices}) == 1
        varies = (np.stack(indices) != indices[0]).any(axis=0) if same_shape else np.True_
        tables = np.array([c.table for c in lookup.columns for _ in range(c.count * c.bag)])
        for table in set(tables[varies.any(axis=0)] if varies.ndim and len(tables) > 1 else tables):
            for value, index in zip(runs, indices, strict=True):
                chosen = varies & (tables == table if len(tables) > 1 else True)
                if chosen.any():
                    parts[table][value].append(index[np.broadcast_to(chosen, index.shape)])
    return {
        table: {value: np.concatenate(arrays) for value, arrays in by_value.items()}
        for table, by_value in parts.items()
    }


def _required_ids(each: TextInput) -> list[int]:
    """Return the ids that must have a row. A caller's own hexadecimal ones may be unknown."""
    if each.hash == "hex" and not each.buckets:
        return []
    return [*([] if each.oov is None or each.lifted else [each.oov]), *each.sample_ids]


def _stray(
    each: TextInput, indices: Mapping[int, Int64s], id_count: int, wrap_rows: int
) -> tuple[int, int] | None:
    """Find an id that is outside a table, and return it with its index."""
    for value in reversed(_required_ids(each)):
        # In a spec, -1 more often means "none" than "the last row".
        lowest = 0 if value < 0 and not each.lifted else -wrap_rows
        with contextlib.suppress(KeyError):
            if (outside := (indices[value] < lowest) | (indices[value] >= id_count)).any():
                return value, int(indices[value][outside][0])
    return None


def _subject(each: TextInput, value: int) -> str:
    if each.vocabulary is None:
        size = f"{each.buckets:,} buckets" if each.buckets else "no buckets"
        return f"[inputs.{each.name}]: with {size}, {each.hash} can give the id {value}"
    if value not in each.sample_ids:
        return f"[inputs.{each.name}]: oov is {value}"
    token = next(token for token, own in each.vocabulary.sample.items() if own == value)
    return (
        f"the vocabulary of {each.name}, {each.vocabulary.built.tokens:,} tokens from "
        f"{each.vocabulary.origin}, gives {token!r:.50} the id {value}"
    )


def _outside(each: TextInput, value: int, index: int, table: str, id_count: int) -> InputError:
    moved = "" if (index - value) % (1 << 64) == 0 else f", and the graph makes that {index}"
    what = "vocabulary and oov" if each.vocabulary else "buckets"
    return InputError(
        f"{_subject(each, value)}{moved}, which is outside table {table}, with its "
        f"{id_count:,} rows. Give the {what} that the model was trained with"
    )


def _needs_oov(name: str, cause: str) -> InputError:
    return InputError(
        f"[inputs.{name}]: a token that the vocabulary lacks cannot be unknown, since {cause}; "
        "give oov, the id that training gave such tokens"
    )
