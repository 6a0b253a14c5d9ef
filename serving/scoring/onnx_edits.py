"""Reading an ONNX graph and its nodes, changing their precision or order, and walking subgraphs."""

import graphlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto, helper

from embedding_backend.base.errors import FormatError, InputError
from serving.protocol.packed import DENSE
from serving.scoring.dense import REQUEST_OF_ROW


def load_graph(graph: Path) -> onnx.ModelProto:
    try:
        return onnx.load(graph)
    except DecodeError as error:
        raise FormatError(f"{graph} is no ONNX model: {error}") from error


def use_fp16_products(model: onnx.ModelProto) -> int:
    """Make a graph compute its matrix products in float16, and return how many changed.

    A product of the raw `dense` input stays as it is, since that could overflow a float16.
    """
    return compute_in(model, ("Gemm", "MatMul"), TensorProto.FLOAT16)


def compute_in(model: onnx.ModelProto, kinds: Sequence[str], precision: int) -> int:
    """Make float32 operators of some kinds compute in `precision`, and return how many changed.

    Casts are put around each one that does not read the raw `dense` input, or its broadcast in a
    shared call. ONNX Runtime folds the casts of weights when it loads the result.
    """
    edited = onnx.GraphProto()
    count, raw = 0, {DENSE}
    for node in model.graph.node:
        if list(node.input) == [DENSE, REQUEST_OF_ROW]:
            raw.update(node.output)
        if node.op_type not in kinds or raw.intersection(node.input):
            edited.node.append(node)
            continue
        count += 1
        result = node.output[0]
        node.output[0] = f"{result}_recast"
        for position, name in enumerate(node.input):
            if name:
                node.input[position] = f"{result}_recast_{position}"
                edited.node.append(
                    helper.make_node("Cast", [name], [node.input[position]], to=precision)
                )
        edited.node.extend(
            [node, helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT)]
        )
    del model.graph.node[:]
    model.graph.node.extend(edited.node)
    return count


def is_op(node: NodeProto | None, *ops: str) -> bool:
    """Tell whether a node is one of some standard operators."""
    return node is not None and node.op_type in ops and node.domain in ("", "ai.onnx")


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def nested_graphs(outer: onnx.GraphProto | onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph and all the graphs within it; for a node, just the latter."""
    if isinstance(outer, onnx.GraphProto):
        yield outer
        for node in outer.node:
            yield from nested_graphs(node)
        return
    for own in outer.attribute:
        for inner in own.graphs:
            yield from nested_graphs(inner)
        if own.HasField("g"):
            yield from nested_graphs(own.g)


def reads(node: NodeProto) -> list[str]:
    """Return the values that a node reads, including those that its subgraphs take from outside."""
    inner = list(nested_graphs(node))
    if not inner:
        return [name for name in node.input if name]
    own = {value.name for graph in inner for value in graph.input}
    own.update(tensor.name for graph in inner for tensor in graph.initializer)
    own.update(name for graph in inner for n in graph.node for name in n.output)
    used = [name for graph in inner for n in graph.node for name in n.input]
    used += [value.name for graph in inner for value in graph.output]
    return [name for name in node.input if name] + [n for n in used if n and n not in own]


def in_order(nodes: list[NodeProto]) -> list[NodeProto]:
    """Sort nodes so that each follows those it reads. ONNX Runtime accepts any order."""
    maker = {name: number for number, node in enumerate(nodes) for name in node.output}
    before = {
        n: [maker[name] for name in reads(node) if name in maker] for n, node in enumerate(nodes)
    }
    if all(earlier < number for number, listed in before.items() for earlier in listed):
        return nodes
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise InputError("the graph has a cycle, so it cannot run") from error
