"""The fp16 dense part. Only matrix products change: raw counts would overflow a float16."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper

from embedding_backend.errors import InputError


def with_fp16_products(graph: Path) -> bytes:
    """ONNX Runtime folds the casts of weights when it loads the result."""
    model = onnx.load(graph)
    nodes = []
    for number, node in enumerate(model.graph.node):
        if node.op_type not in ("Gemm", "MatMul"):
            nodes.append(node)
            continue
        for place, name in enumerate(node.input):
            if name:
                node.input[place] = f"ctrserve_fp16_{number}_{place}"
                nodes.append(
                    helper.make_node("Cast", [name], [node.input[place]], to=TensorProto.FLOAT16)
                )
        result, node.output[0] = node.output[0], f"ctrserve_fp16_{number}"
        nodes += [node, helper.make_node("Cast", [node.output[0]], [result], to=TensorProto.FLOAT)]
    if len(nodes) == len(model.graph.node):
        raise InputError(f"dense_fp16 was asked for, but {graph} has no float32 matrix product")
    rewritten = onnx.GraphProto(node=nodes)
    del model.graph.node[:]
    model.graph.node.extend(rewritten.node)
    return model.SerializeToString()
