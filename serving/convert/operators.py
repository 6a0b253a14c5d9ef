"""What a dense graph's operators show without running it, in its subgraphs and functions too."""

from collections.abc import Iterator

import onnx
from onnx import inliner

from serving.scoring.onnx_edits import nested_graphs

# These take one scale from all the rows of their input.
_DYNAMIC_QUANTISERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
# After any of these, a probability is still a probability.
_KEEP_PROBABILITIES = (
    *("Identity", "Dropout", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand"),
    *("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Clip"),
)
_SELECTORS = ("Slice", "Split", "Gather", "GatherElements")
_SIGMOIDS = ("Sigmoid", "QLinearSigmoid")
_SOFTMAXES = ("Softmax", "QLinearSoftmax")


def dynamic_quantiser(model: onnx.ModelProto) -> str | None:
    """Return an operator that quantises a batch's values by their own range, if there is one."""
    graph = _inlined(model)
    varying = {value.name for inner in nested_graphs(graph) for value in inner.input}
    varying -= {tensor.name for tensor in graph.initializer}
    for node in _nodes(graph):
        has_body = any(nested_graphs(node))
        if has_body or varying.intersection(node.input):
            if node.op_type in _DYNAMIC_QUANTISERS:
                return str(node.op_type)
            varying.update(node.output)
    return None


def is_in_training_mode(model: onnx.ModelProto) -> bool:
    """Tell whether a batch normalisation takes its statistics from the batch."""
    return any(
        node.op_type == "BatchNormalization" and len(node.output) > 1
        for node in _nodes(_inlined(model))
    )


def ends_in_sigmoid(model: onnx.ModelProto, output: str = "") -> bool:
    """Tell whether an output, by default the first, is a sigmoid's, or one class of a softmax.

    Changes of shape, type and precision may follow it.
    """
    graph = _inlined(model)
    makers = {name: node for node in _nodes(graph) for name in node.output}

    def is_probability(name: str, selected: bool) -> bool:
        node = makers.pop(name, None)  # Removing it ends the walk even in a graph with a cycle.
        if node is None:
            return False
        if node.op_type == "If":
            place = list(node.output).index(name)
            branches = (attribute.g for attribute in node.attribute)
            found = all(is_probability(g.output[place].name, selected) for g in branches)
        elif node.op_type in (*_KEEP_PROBABILITIES, *_SELECTORS):
            found = is_probability(node.input[0], selected or node.op_type in _SELECTORS)
        else:
            fused = any(a.name == "activation" and a.s == b"Sigmoid" for a in node.attribute)
            found = fused or node.op_type in _SIGMOIDS or (selected and node.op_type in _SOFTMAXES)
        makers[name] = node
        return found

    return is_probability(output or graph.output[0].name, selected=False)


def _inlined(model: onnx.ModelProto) -> onnx.GraphProto:
    return (inliner.inline_local_functions(model) if model.functions else model).graph


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield a graph's nodes, and then those of the graphs within it."""
    return (node for inner in nested_graphs(graph) for node in inner.node)
