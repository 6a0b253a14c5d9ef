"""Changes of precision within an ONNX graph."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from embedding_backend.errors import InputError


def with_fp16_products(graph: Path) -> bytes:
    """Only matrix products change, since raw counts would overflow a float16."""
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
        if node.op_type not in kinds:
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
