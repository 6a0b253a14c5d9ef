"""The fingerprint of a whole graph, which tells whether another export differs only in its rows.

A value's digest is that of its operator, its attributes and its inputs' digests. So it depends on
neither the names nor the order of nodes and constants, which exporters change from run to run.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper, numpy_helper

from embedding_backend.base.arrays import Array
from serving.convert.kinds import GRAPH
from serving.convert.named.constants import Constants
from serving.convert.named.graph import EditedGraph, value_type
from serving.convert.named.graph_file import is_graph_file
from serving.convert.named.sites import GraphTable, Site, find_sites
from serving.convert.recipe import array_digest, digest, table_origins, vocabulary_origins
from serving.convert.spec import Spec
from serving.repository.recipe import Fingerprint, Recipe
from serving.scoring.onnx_edits import in_order, is_op, reads

_MAPPERS = ("CategoryMapper", "LabelEncoder")
_KEYS, _VALUES = ("keys_", "cats_strings"), ("values_", "cats_int64s")  # their attributes' starts


def graph_recipe(
    path: Path, spec: Spec, fingerprint: Fingerprint, feeders: Mapping[str, Collection[str]]
) -> Recipe:
    """Record how a graph's file is converted. The spec must be keyed by the tables' names.

    `feeders` has, for each table, the inputs that its ids come from.
    """
    own = (name for name in fingerprint.lookups if "default" not in spec.tables.get(name, {}))
    origins = table_origins(spec.sources, spec, path.parent, path)
    kind = None if is_graph_file(path) else GRAPH
    bounded = [name for name, given in spec.inputs.items() if given.vocabulary or given.buckets]
    return Recipe(
        fingerprint,
        kind,
        origins=origins,
        own_defaults=tuple(own),
        vocabularies=vocabulary_origins(spec, path),
        sized_by={table: name for table in feeders for name in bounded if name in feeders[table]},
    )


def examine(
    source: EditedGraph, release: Callable[[], None]
) -> tuple[Fingerprint, list[GraphTable]]:
    """Return the fingerprint and the tables of a graph, which must be as its file has it."""
    graph = source.copy()
    sites = find_sites(graph, Constants(graph, release))
    tables = _in_reading_order(graph, sites)
    exact = _digests(graph, sites, tables, array_digest)
    shaped = _digests(graph, sites, tables, _without_weights)
    outputs = sorted(value.name for value in graph.outputs)
    weights, layers = (digest([found[name] for name in outputs]) for found in (exact, shaped))
    lookups = {
        table.name: digest(sorted({exact[s.index] for s in sites if s.table.name == table.name}))
        for table in tables
    }
    inputs = sorted((value.name, value_type(value)) for value in source.inputs)
    fixed = {
        "the names, types or shapes of its inputs and outputs": digest(inputs, outputs),
        "its vocabularies": _vocabularies(source),
    }
    if any(table.values.dtype.kind in "iu" for table in tables):
        fixed["the weights that scale its quantised tables"] = weights
    return Fingerprint(weights, layers, lookups, fixed), tables


def _in_reading_order(graph: EditedGraph, sites: Sequence[Site]) -> list[GraphTable]:
    """List the tables as a walk back from the outputs meets them."""
    makers, tables = graph.makers(), {site.output: site.table for site in sites}
    pending = sorted((value.name for value in graph.outputs), reverse=True)
    visited, found = set[str](), dict[str, GraphTable]()
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        if name in tables:
            found.setdefault(tables[name].name, tables[name])
        elif name in makers:
            pending += reversed(reads(makers[name]))
    return list(found.values())


def _without_weights(array: Array) -> str:
    """Digest a constant, but only its shape if it may be weights, be they quantised."""
    is_structure = array.dtype.kind in "bO" or array.dtype == np.int64
    return array_digest(array) if is_structure else digest(array.dtype.name, array.shape)


def _digests(
    graph: EditedGraph,
    sites: Sequence[Site],
    tables: Sequence[GraphTable],
    of_constant: Callable[[Array], str],
) -> dict[str, str]:
    """Digest every value that the outputs or the indices need. No table's rows are read."""
    numbers = {table.name: number for number, table in enumerate(tables)}
    by_output = {site.output: site for site in sites}
    ends = [*(value.name for value in graph.outputs), *(site.index for site in sites)]
    nodes = graph.needed_for(ends, given=by_output)
    needed = {*ends, *(name for node in nodes for name in (*reads(node), *node.output))}
    known = {value.name: digest("input", value.name) for value in graph.inputs}
    known |= {name: of_constant(array) for name, array in graph.constants.items() if name in needed}
    for sparse in graph.shell.graph.sparse_initializer:
        parts = (of_constant(numpy_helper.to_array(t)) for t in (sparse.values, sparse.indices))
        known[sparse.values.name] = digest(*parts, *sparse.dims)
    opsets = {item.domain: item.version for item in graph.shell.opset_import}
    digester = _Digester(opsets, of_constant)
    for node in graph.nodes:
        if (site := by_output.get(node.output[0])) is not None:
            rows = (numbers[site.table.name], site.table.tail, site.table.values.dtype.name)
            known[site.output] = digest("lookup", *rows, known[site.index])
        elif needed.intersection(node.output):
            digester.add(node, known)
    return known


class _Digester:
    """The digests of nodes' outputs, with the graphs that are nested in them."""

    def __init__(self, opsets: Mapping[str, int], of_constant: Callable[[Array], str]) -> None:
        self._opsets, self._of_constant = opsets, of_constant

    def add(self, node: NodeProto, known: MutableMapping[str, str], depth: int = 0) -> None:
        inputs = [known.get(name, "") for name in node.input]
        if is_op(node, "Identity"):  # Exporters write these between constants that are equal.
            known[node.output[0]] = inputs[0]
            return
        if node.op_type in _MAPPERS:
            attributes: object = _mapping(node)
        else:
            attributes = sorted((a.name, self._attribute(a, known, depth)) for a in node.attribute)
        own = digest(node.domain, self._opsets.get(node.domain), node.op_type, attributes, inputs)
        known.update({name: digest(own, number) for number, name in enumerate(node.output)})

    def _attribute(self, item: AttributeProto, known: MutableMapping[str, str], depth: int) -> str:
        if item.HasField("t"):
            return self._of_constant(numpy_helper.to_array(item.t))
        if item.HasField("g"):
            return self._body(item.g, ChainMap({}, known), depth + 1)
        return digest(helper.get_attribute_value(item))

    def _body(self, body: GraphProto, known: MutableMapping[str, str], depth: int) -> str:
        for number, value in enumerate(body.input):
            known[value.name] = digest("parameter", depth, number)
        for tensor in body.initializer:
            known[tensor.name] = self._of_constant(numpy_helper.to_array(tensor))
        for node in in_order(list(body.node)):
            self.add(node, known, depth)
        return digest([known[value.name] for value in body.output])


def _vocabularies(graph: EditedGraph) -> str:
    """Digest each of a graph's mappers, with the inputs that it reads."""
    inputs, found = {value.name for value in graph.inputs}, set()
    for node in graph.needed_for(value.name for value in graph.outputs):
        if node.op_type in _MAPPERS:
            read = {name for each in graph.needed_for(node.output) for name in reads(each)}
            found.add(digest(sorted(read & inputs), _mapping(node)))
    return digest(sorted(found))


def _mapping(node: NodeProto) -> str:
    """Digest a mapper. Its keys may be in any order, as those of a hash table are."""
    items: dict[str, Any] = {
        item.name: numpy_helper.to_array(item.t).tolist()
        if item.HasField("t")
        else helper.get_attribute_value(item)
        for item in node.attribute
    }
    keys, values = (
        [each for name in list(items) if name.startswith(starts) for each in items.pop(name)]
        for starts in (_KEYS, _VALUES)
    )
    pairs = sorted(zip(keys, values, strict=False), key=lambda pair: pair[0])
    return digest(pairs, sorted(items.items()))
