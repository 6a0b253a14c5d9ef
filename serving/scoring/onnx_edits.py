"""Edits within an ONNX graph."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from embedding_backend.base.errors import InputError
from serving.protocol.packed import DENSE


def with_fp16_products(graph: Path) -> bytes:
    """Only matrix products change, and none of raw `dense`, which could overflow a float16."""
    model = onnx.load(graph)
    if not compute_in(model, ("Gemm", "MatMul"), TensorProto.FLOAT16):
        raise InputError(f"dense_fp16 was asked for, but {graph} has no matrix product")
    return model.SerializeToString()


def compute_in(model: onnx.ModelProto, kinds: Sequence[str], precision: int) -> int:
    """Put casts around float32 operators of some kinds; returns how many there were.

    ONNX Runtime folds the casts of weights when it loads the result.
    """
    edited = onnx.GraphProto()
    count = 0
    for node in model.graph.node:
        if node.op_type not in kinds or DENSE in node.input:
            edited.node.append(node)
            continue
        count += 1
        result, node.output[0] = node.output[0], f"{node.output[0]}_recast"
        for place, name in enumerate(node.input):
            if name:
                node.input[place] = f"{result}_recast_{place}"
                edited.node.append(
                    helper.make_node("Cast", [name], [node.input[place]], to=precision)
                )
        edited.node.extend(
            [node, helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT)]
        )
    del model.graph.node[:]
    model.graph.node.extend(edited.node)
    return count


def nested_graphs(outer: onnx.GraphProto | onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """A graph and all the graphs within it; for a node, just the latter."""
    if isinstance(outer, onnx.GraphProto):
        yield outer
        for node in outer.node:
            yield from nested_graphs(node)
        return
    for attribute in outer.attribute:
        for inner in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
            yield from nested_graphs(inner)
