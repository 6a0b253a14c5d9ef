"""What a graph's values can depend on, as its wiring shows. A trial sees only what it provokes."""

from onnx import NodeProto

from serving.convert.named.graph import EditedGraph
from serving.scoring.onnx_edits import is_op, nested_graphs, reads

_SIZE_INPUTS = {
    "ConstantOfShape": slice(1),
    "Range": slice(1, 2),
    "Slice": slice(2, 3),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), slice(1, 2)),
}
_FILTERS = ("Compress", "NonZero", "Unique", "Range", "SplitToSequence")


def varying_values(graph: EditedGraph) -> set[str]:
    """Return the values that depend on the inputs' values, and not only on their shapes."""
    varying = {value.name for value in graph.inputs}
    for node in graph.nodes:
        if not is_op(node, "Shape", "Size") and varying.intersection(reads(node)):
            varying.update(node.output)
    return varying


def sized_by_values(graph: EditedGraph) -> set[str]:
    """Return the values whose shapes may depend on the inputs' values."""
    varying, sized = varying_values(graph), set[str]()
    for node in graph.nodes:
        if is_op(node, *_FILTERS) or any(nested_graphs(node)):
            deciding = reads(node)
        else:
            deciding = node.input[1:] if is_op(node, "Slice") else size_inputs(node)
        if varying.intersection(deciding) or sized.intersection(reads(node)):
            sized.update(node.output)
    return sized


def outputs_computed_from(graph: EditedGraph, value: str) -> list[str]:
    """Return the outputs that a value goes into, other than as the size of a tensor."""
    reached = {value}
    for node in graph.nodes:
        operands = set(reads(node)).difference(size_inputs(node))
        if not is_op(node, "Shape", "Size") and reached & operands:
            reached.update(node.output)
    return [output.name for output in graph.outputs if output.name in reached]


def size_inputs(node: NodeProto) -> list[str]:
    """Return those of a node's inputs that only decide which sizes its output has."""
    return node.input[_SIZE_INPUTS[node.op_type]] if is_op(node, *_SIZE_INPUTS) else []
