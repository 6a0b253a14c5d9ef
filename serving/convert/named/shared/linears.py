"""Splitting each linear layer that reads shared and own columns into a sum of smaller ones.

Target attention reads [q, h, q - h, q * h] for each candidate q and each item h of the history. Its
first three parts fold into a layer on q and a shared one on h. The last part is a layer on q too,
whose weights are scaled by each h, once. So one product of matrices gives every pair's result.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, helper

from embedding_backend.base.arrays import Array
from serving.convert.named.shared.traces import SharingGraph, Traces
from serving.scoring.onnx_edits import attribute, is_op

_LARGEST_FOLD = 32  # how many times a value's own weights those folded into them may be


@dataclass(frozen=True)
class _Linear:
    """`output` = `x` @ `weight` + `bias`, in the shape of `x`."""

    x: str
    weight: Array
    bias: Array | None
    output: str


def split_linears(sharing: SharingGraph, traces: Traces) -> SharingGraph:
    return _Splitter(sharing, traces).run()


class _Splitter:
    """One pass over a graph's nodes."""

    def __init__(self, sharing: SharingGraph, traces: Traces) -> None:
        self._sharing, self._graph, self._traces = sharing, sharing.graph, traces
        self._constants, self._own = sharing.constants(), sharing.own_values()
        self._makers, self._readers = self._graph.makers(), self._graph.readers()
        self._nodes: list[NodeProto] = []

    def run(self) -> SharingGraph:
        replaced: set[str] = set()
        for node in self._graph.nodes:
            if node.output[0] in replaced:
                continue
            if (layer := self._linear(node)) and self._split(layer):
                replaced.add(layer.output)
            if node.output[0] not in replaced:
                self._nodes.append(node)
        return self._sharing.with_nodes(self._nodes, self._sharing.sites)

    def _linear(self, node: NodeProto) -> _Linear | None:
        """Read a Gemm or a MatMul by constant weights, together with the Add of its bias."""
        if not is_op(node, "Gemm", "MatMul") or attribute(node, "transA"):
            return None
        x, *others = filter(None, node.input)
        if x not in self._own or not all(name in self._constants for name in others):
            return None
        weight, *biases = (self._constants[name].whole() for name in others)
        if weight.ndim != 2 or weight.dtype.kind != "f" or any(b.shape[:-1] > (1,) for b in biases):
            return None
        weight = (weight.T if attribute(node, "transB") else weight) * attribute(node, "alpha", 1)
        if biases:
            bias = biases[0].reshape(-1) * attribute(node, "beta", 1)
            return _Linear(x, weight, bias, node.output[0])
        reader, *more = self._readers.get(node.output[0], [node])
        for name in reader.input if is_op(reader, "Add") and not more else ():
            if name in self._constants and self._constants[name].shape == weight.shape[1:]:
                return _Linear(x, weight, self._constants[name].whole(), reader.output[0])
        return _Linear(x, weight, None, node.output[0])

    def _split(self, layer: _Linear) -> bool:
        """Add the nodes of a layer's terms, if it has a shared one."""
        whole = self._before_reshape(layer.x)
        parts = self._by_part(whole, layer.weight.astype(np.float64))
        if all(name in self._own and not self._factors(name) for name, _ in parts):
            return False
        terms = self._terms(parts)
        shapes = zip(*map(self._traces.shapes, terms), strict=True)
        leading = [np.broadcast_shapes(*(shape[:-1] for shape in each)) for each in shapes]
        if leading != [shape[:-1] for shape in self._traces.shapes(whole)]:
            return False
        total = self._sum(terms, layer)
        if whole == layer.x:
            self._nodes.append(helper.make_node("Identity", [total], [layer.output]))
        else:
            shape = self._graph.new_constant([-1, layer.weight.shape[1]])
            self._nodes.append(helper.make_node("Reshape", [total, shape], [layer.output]))
        return True

    def _before_reshape(self, name: str) -> str:
        """Return the value that a matrix is the rows of, if a Reshape only merged leading axes."""
        node, size = self._makers.get(name), self._traces.size
        if node is None or not is_op(node, "Reshape", "Flatten") or self._traces.rank(name) != 2:
            return name
        return node.input[0] if size(node.input[0], -1) == size(name, -1) else name

    def _parts(self, name: str) -> list[str]:
        """Return the values that lie side by side along a value's last axis, before any repeat."""
        name = self._before_repeat(name)
        node, rank = self._makers.get(name), self._traces.rank(name)
        if node is None or not is_op(node, "Concat") or not rank:
            return [name]
        if attribute(node, "axis", 1) % rank != rank - 1:
            return [name]
        return [part for inner in node.input for part in self._parts(inner)]

    def _terms(self, parts: list[tuple[str, Array]]) -> dict[str, Array]:
        """Return the values that the layer is a sum over, each with its weights.

        A sum or a difference is folded only into values that are parts too, with weights of a like
        size. Others may be far larger than their difference, as timestamps are, which rounding
        would then swamp.
        """
        known = dict(parts)

        def can_take(name: str, weight: Array) -> bool:
            if name not in known:
                return False
            added, own = (np.abs(each).max(axis=1) for each in (weight, known[name]))
            return bool(np.all(added <= _LARGEST_FOLD * own))

        terms: dict[str, Array] = {}
        for part, weight in parts:
            signed = [(part, weight)]
            if (node := self._makers.get(part)) is not None and is_op(node, "Add", "Sub"):
                first, second = node.input
                signed = [(first, weight), (second, -weight if is_op(node, "Sub") else weight)]
            found = [self._by_part(name, own) for name, own in signed]
            if not all(each and all(can_take(*term) for term in each) for each in found):
                found = [self._by_part(part, weight)]
            for name, own in itertools.chain(*found):
                terms[name] = terms.get(name, 0) + own
        return terms

    def _by_part(self, name: str, weight: Array) -> list[tuple[str, Array]]:
        """Give each part of a value its rows of some weights, if those are one for each column."""
        parts = self._parts(name)
        widths = [self._traces.size(part, -1) or 0 for part in parts]
        if not all(widths) or sum(widths) != len(weight):
            return []
        weights = np.split(weight, np.cumsum(widths)[:-1])
        return list(zip(parts, weights, strict=True))

    def _before_repeat(self, name: str) -> str:
        """Return the value that another is a copy of, repeated along axes of size 1."""
        node = self._makers.get(name)
        if node is None or not is_op(node, "Identity", "Expand", "Tile"):
            return name
        source = node.input[0]
        pairs = list(zip(self._traces.shapes(source), self._traces.shapes(name), strict=False))
        is_broadcast = pairs and all(
            len(small) == len(large)
            and small[-1:] == large[-1:]
            and all(a in (1, b) for a, b in zip(small, large, strict=True))
            for small, large in pairs
        )
        return self._before_repeat(source) if is_broadcast else name

    def _sum(self, terms: dict[str, Array], layer: _Linear) -> str:
        """Add a product for each kind and shape of term, and return their sum with the bias."""
        graph, nodes, terms = self._graph, self._nodes, dict(terms)
        pairwise = [
            self._pairwise(name, *factors, terms, layer)
            for name in list(terms)
            if name in terms and (factors := self._factors(name))
        ]
        groups: dict[tuple[bool, tuple[tuple[int, ...], ...]], list[str]] = {}
        for name in terms:
            leading = tuple(shape[:-1] for shape in self._traces.shapes(name))
            groups.setdefault((name in self._own, leading), []).append(name)
        addends = [] if layer.bias is None else [graph.new_array(layer.bias)]
        for _, names in sorted(groups.items()):  # The shared terms come first.
            weight = np.concatenate([terms[name] for name in names]).astype(layer.weight.dtype)
            x = graph.new_node(nodes, "Concat", *names, axis=-1) if len(names) > 1 else names[0]
            addends.append(graph.new_node(nodes, "MatMul", x, graph.new_array(weight)))
        return functools.reduce(lambda a, b: graph.new_node(nodes, "Add", b, a), addends + pairwise)

    def _factors(self, name: str) -> tuple[str, str] | None:
        """Return the own [B, 1, D] and the shared [B, L, D] of which a value is the product."""
        node = self._makers.get(name)
        if node is None or not is_op(node, "Mul") or self._traces.rank(name) != 3:
            return None
        sequence, query = sorted(node.input, key=self._own.__contains__)
        query, shapes = self._before_repeat(query), self._traces.shapes(name)
        if sequence in self._own or query not in self._own:
            return None
        one_each = [(rows, 1, s[2]) for rows, s in zip(self._traces.rows, shapes, strict=True)]
        is_query = self._traces.shapes(query) == one_each
        return (query, sequence) if is_query and self._traces.shapes(sequence) == shapes else None

    def _pairwise(
        self, name: str, query: str, sequence: str, terms: dict[str, Array], layer: _Linear
    ) -> str:
        """Add a product's term as a layer on its query. What that covers leaves `terms`."""
        graph, nodes, outputs = self._graph, self._nodes, layer.weight.shape[1]

        def for_each_item(weight: Array) -> str:
            return graph.new_array(weight[:, None].astype(layer.weight.dtype))

        def reshaped(value: str, *shape: int) -> str:  # A size of 0 stays as it was.
            return graph.new_node(nodes, "Reshape", value, graph.new_constant(shape))

        items = reshaped(graph.new_node(nodes, "Transpose", sequence, perm=[0, 2, 1]), 0, 0, 0, 1)
        weights = graph.new_node(nodes, "Mul", items, for_each_item(terms.pop(name)))
        parts = self._parts(query)
        if len(set(parts)) == len(parts) and terms.keys() >= set(parts):
            on_query = np.concatenate([terms.pop(part) for part in parts])
            weights = graph.new_node(nodes, "Add", weights, for_each_item(on_query))
        side_by_side = graph.new_node(nodes, "MatMul", query, reshaped(weights, 0, 0, -1))
        return reshaped(side_by_side, 0, -1, outputs)
