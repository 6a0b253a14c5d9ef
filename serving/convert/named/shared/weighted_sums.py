"""Writing each sum of a shared sequence, under a row's own weights, as a product of matrices.

That is the last step of target attention. As a Mul and a ReduceSum, it makes a weighted copy of the
sequence for every row.
"""

from onnx import NodeProto, helper

from serving.convert.named.fold import reduced_axes
from serving.convert.named.shared.traces import SharingGraph, Traces
from serving.scoring.onnx_edits import attribute, is_op


def multiply_weighted_sums(sharing: SharingGraph, traces: Traces) -> SharingGraph:
    graph, constants, own = sharing.graph, sharing.constants(), sharing.own_values()
    makers = graph.makers()

    def factors(node: NodeProto) -> tuple[str, str] | None:
        """Return the own [B, L, 1] and the shared [B, L, D] whose product a node sums along L."""
        if not is_op(node, "ReduceSum") or reduced_axes(node, constants) not in ([1], [-2]):
            return None
        product = makers.get(node.input[0])
        if product is None or not is_op(product, "Mul"):
            return None
        sequence, weights = sorted(product.input, key=own.__contains__)
        if sequence in own or weights not in own or traces.rank(sequence) != 3:
            return None
        one_each = [(*shape[:2], 1) for shape in traces.shapes(sequence)]
        is_float = traces.runs[0][sequence].dtype.kind == "f"
        return (weights, sequence) if is_float and traces.shapes(weights) == one_each else None

    nodes: list[NodeProto] = []
    for node in graph.nodes:
        if (found := factors(node)) is None:
            nodes.append(node)
            continue
        weights = graph.new_node(nodes, "Transpose", found[0], perm=[0, 2, 1])
        sums = graph.new_node(nodes, "MatMul", weights, found[1])
        last = "Identity" if attribute(node, "keepdims", 1) else "Flatten"
        nodes.append(helper.make_node(last, [sums], node.output))
    return sharing.with_nodes(nodes, sharing.sites)
