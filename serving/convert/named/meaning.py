"""The check that a named model's new version is called as its earlier ones are, to the same end.

Tensors have names, but the columns within one do not, and nothing says what an id stands for.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from embedding_backend.base.arrays import Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import short_list
from embedding_backend.store.schema import Table
from serving.convert.meaning import Difference, judge, served_version
from serving.convert.named.sessions import open_graph
from serving.convert.named.trial import lookup_parts
from serving.convert.operators import ends_in_sigmoid
from serving.protocol.named import NamedSignature, NamedTensor, Tensors
from serving.protocol.signature import TEXT
from serving.repository.config import read_parameters
from serving.repository.layout import CONFIG, DENSE_GRAPH
from serving.repository.named_info import INDEX_GRAPH, NamedInfo
from serving.scoring.named_graphs import Graph, GraphFailure

_NUDGES = (1, 1000, -1000)  # added to a column, to see which tables' ids move


@dataclass(frozen=True)
class NamedMeaning:
    """All that decides how a version reads a request."""

    info: NamedInfo
    tables: dict[str, Table]
    index: onnx.ModelProto
    dense: onnx.ModelProto
    text_tables: Collection[str] = ()  # whose ids all come from strings, so that callers see none


def _check_signature(model: Path, info: NamedInfo) -> None:
    """Refuse a version that callers would have to call in another way than the earlier ones."""
    if not (model / CONFIG).exists():
        return
    new, parameters = info.signature, read_parameters(model / CONFIG)
    old = NamedSignature.from_parameters(parameters)
    if old is None:
        difference = "is packed, but this version has its graph's own tensors"
    elif old.batched and not new.batched:
        difference = f"is batched, but this version is unbatched, since {info.unbatched_because}"
    elif new.batched and not old.batched:
        difference = "is unbatched, but this version is batched, unless you give --unbatched"
    elif old.shared != new.shared:
        was, now = (
            short_list(each.shared, 10) if each.shared else "no input" for each in (old, new)
        )
        difference = f"shares {was}, but this version's spec shares {now}"
    else:
        before, after = (each.inputs + each.outputs for each in (old, new))
        if set(before) == set(after):
            return
        difference = (
            f"has {short_list((t for t in before if t not in after), 10)} where this version has "
            f"{short_list((t for t in after if t not in before), 10)}"
        )
        if any(t.datatype == TEXT and t not in new.inputs for t in old.inputs):
            difference += "; it may lack its --spec"
    raise InputError(f"{model} {difference}. Versions share one config, so give it another --name")


def check_meaning(model: Path, new: NamedMeaning, *, allow_changes: bool) -> list[str]:
    """Refuse a version that changes what tensors mean, and return warnings of other differences."""
    _check_signature(model, new.info)
    folder, served = served_version(model) or (model, None)
    if served is None or served.info.named is None:
        return []
    tables = {table.name: table for table in served.schema.tables}
    index, dense = (onnx.load(folder / name) for name in (INDEX_GRAPH, DENSE_GRAPH))
    old = NamedMeaning(served.info.named, tables, index, dense)
    differences = [*_ids(old, new), *_encodings(old, new), *_columns(old, new), *_outputs(old, new)]
    return judge(folder, differences, allow_changes=allow_changes)


def _ids(old: NamedMeaning, new: NamedMeaning) -> Iterator[Difference]:
    for name in filter(old.tables.__contains__, new.tables):
        is_seen = name not in new.text_tables
        before, after = old.tables[name], new.tables[name]
        was_own, is_own = (bool(each.info.wrap_rows[name]) for each in (old, new))
        if before.hashed != after.hashed and was_own != is_own:
            kinds = ["its source's ids", "row numbers"][:: 1 if after.hashed else -1]
            yield Difference(f"table {name} takes {kinds[0]}, not {kinds[1]}", is_seen)
        elif before.hashed != after.hashed:  # as after a compaction, which keeps the ids
            kind = "hashed, not direct" if after.hashed else "direct, not hashed"
            yield Difference(f"table {name} is {kind}; check that its ids are the same", False)
        elif was_own and not is_own:
            yield Difference(f"negative ids do not count back from the end of table {name}", False)
        if before.modulo != after.modulo:  # Ids that were in range read the same rows with modulo.
            wraps = "wraps" if after.modulo else "does not wrap"
            yield Difference(f"table {name} {wraps} its ids (modulo)", before.modulo and is_seen)


def _encodings(old: NamedMeaning, new: NamedMeaning) -> Iterator[Difference]:
    """Compare how strings become ids. That is each version's own affair, if it takes any string."""
    for name, after in new.info.encodings.items():
        before = old.info.encodings.get(name)
        if after.hash == "hex" and (before is None or before.hash != "hex"):
            yield Difference(f"{name} takes only hexadecimal digits, and took any string")
        elif before is not None and (before.hash, before.buckets) != (after.hash, after.buckets):
            yield Difference(f"{name} has {after}, where it had {before}", False)


def _columns(old: NamedMeaning, new: NamedMeaning) -> Iterator[Difference]:
    """Find inputs that hold several features, and hold them in another order."""
    # One version may take ids where the other's graph holds a vocabulary.
    alike = set(old.info.graph_signature.inputs) == set(new.info.graph_signature.inputs)
    infos = (old.info, old.info if alike else new.info)
    requests = [info.graph_signature.restore(info.example) for info in infos]
    trials = [(v, open_graph(v.index), r) for v, r in zip((old, new), requests, strict=True)]
    for tensor in old.info.signature.inputs:
        before, after = (_tables_by_column(*trial, tensor) for trial in trials)
        if not before or not after:
            continue
        pairs = list(zip(before, after, strict=False))
        stayed = {name for was, now in pairs for name in was & now}
        moved = sorted((set().union(*before) & set().union(*after)) - stayed)
        # Some exporters name tables by position. Their sizes still tell them apart.
        sizes_before, sizes_after = (
            [sorted(each.tables[name].rows for name in names) for names in columns]
            for each, columns in ((old, before), (new, after))
        )
        if moved or (sizes_before != sizes_after and sorted(sizes_before) == sorted(sizes_after)):
            names = short_list(moved) if moved else "tables of the same sizes"
            yield Difference(f"the columns of {tensor.name} have changed places (for {names})")


def _tables_by_column(
    version: NamedMeaning, index: Graph, request: Tensors, tensor: NamedTensor
) -> list[set[str]]:
    """Return the tables that each place along an input's first fixed axis gives ids to."""
    axis = next((axis for axis, size in enumerate(tensor.shape) if size > 1), None)
    if axis is None or request[tensor.name].dtype in (object, bool):
        return []
    try:
        usual = _ids_by_table(version, index, request)
    except GraphFailure:
        return []
    columns: list[set[str]] = [set() for _ in range(tensor.shape[axis])]
    for (column, tables), nudge in itertools.product(enumerate(columns), _NUDGES):
        values = request[tensor.name].copy()
        np.moveaxis(values, axis, 0)[column] += np.array(nudge).astype(values.dtype)
        with contextlib.suppress(GraphFailure):
            found = _ids_by_table(version, index, request | {tensor.name: values})
            pairs = zip(usual, found, strict=True)
            tables.update(name for (name, a), (_, b) in pairs if not np.array_equal(a, b))
    return columns


def _ids_by_table(
    version: NamedMeaning, index: Graph, request: Tensors
) -> list[tuple[str, Int64s]]:
    indices, found = index.run(request), list[tuple[str, Int64s]]()
    for lookup in version.info.lookups:
        parts = lookup_parts(lookup, indices[lookup.index])
        found += [(columns.table, ids) for columns, ids in parts]
    return found


def _outputs(old: NamedMeaning, new: NamedMeaning) -> Iterator[Difference]:
    for tensor in new.info.signature.outputs:
        was, now = (ends_in_sigmoid(each.dense, tensor.name) for each in (old, new))
        if was != now:
            change = "ends in a sigmoid, and did not" if now else "has lost its final sigmoid"
            yield Difference(f"the output {tensor.name} {change}")
