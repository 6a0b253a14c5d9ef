"""Named models that a test writes in ONNX's text form."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

from serving.convert.named.pipeline import convert_graph, read_graph_source
from tests.support.shared_calls import sharing

TABLE = np.arange(400, dtype=np.float32).reshape(100, 4)


def publish_graph(text, repository, name="small", renamed=None, shared=()):
    """Convert a graph that reads TABLE as `table`. `renamed` gives tensors any other names."""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]>\n{text}')
    graph, renamed = model.graph, renamed or {}
    graph.initializer.append(numpy_helper.from_array(TABLE, "table"))
    for value in (*graph.input, *graph.output):
        value.name = renamed.get(value.name, value.name)
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    onnx.save(model, path := repository.with_name(f"{name}.onnx"))
    spec = sharing(*shared)
    return convert_graph(read_graph_source(path, spec), spec, repository, name).folder
