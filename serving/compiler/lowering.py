"""From an ONNX graph to a plan, node by node."""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from embedding_backend.base.arrays import TensorType
from serving.compiler.operators import OPERATORS, Node
from serving.compiler.plan import Plan
from serving.compiler.targets import Target
from serving.compiler.values import INT64, PerRow, Rows, Unsupported, Value

# Before this one, broadcasting had other rules. An operator's meaning may change after the last.
OPSETS = range(9, 25)
_STANDARD = ("", "ai.onnx")
# What NumPy raises on shapes that do not fit one row, and on arithmetic that `Rows` lacks.
_REFUSALS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# Random values differ in each run. ONNX Runtime may multiply by quantised weights as they are.
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "DequantizeLinear")
_FIRST_IR_WITH_CONSTANTS = 4  # Earlier, each had to be an input too.


def lower(
    model: onnx.ModelProto,
    target: Target,
    outputs: Sequence[str] | None = None,
    inputs: Mapping[str, TensorType] | None = None,
    *,
    fewest_rows: int = 1,
) -> Plan:
    """Plan a graph for batches of at least `fewest_rows`, or raise `Unsupported`.

    To plan a part of it, name other `outputs`, or values within it that will be given as `inputs`.
    The type of such a value is that of one row's part.
    """
    graph, plan, inner = model.graph, Plan(target, fewest_rows), inputs or {}
    outputs = [value.name for value in graph.output] if outputs is None else outputs
    opset = next((o.version for o in model.opset_import if o.domain in _STANDARD), OPSETS[0])
    if opset not in OPSETS:
        raise Unsupported(f"it has opset {opset}")
    nodes = _needed(graph.node, outputs, inner)
    readers = collections.Counter([*outputs, *(name for node in nodes for name in _reads(node))])
    lowering = _Lowering(model, opset, plan, readers)
    lowering.add_constants(graph)
    declared = {v.name: v for v in graph.input if v.name not in lowering.values}
    for name in filter(readers.__contains__, [*declared, *inner]):
        try:
            part = inner.get(name) or _row_part(declared[name])
            lowering.values[name] = plan.add_input(name, *part)
        except Unsupported as cause:
            raise Unsupported(f"its input {name} {cause}") from None
    lowering.add_nodes(nodes)
    for name in outputs:
        value = lowering.values.get(name)
        if not isinstance(value, PerRow) or value.batch_axis or not value.slots.size:
            raise Unsupported(f"its output {name} does not start with the rows")
        plan.add_output(name, value)
    if not plan.inputs:
        raise Unsupported("it reads no input")
    return plan


@dataclass
class _Lowering:
    """The values so far, and the operator that made each. `readers` counts each value's uses."""

    model: onnx.ModelProto
    opset: int
    plan: Plan
    readers: collections.Counter[str]
    values: dict[str, Value] = field(default_factory=dict)
    makers: dict[str, str] = field(default_factory=dict)

    def add_constants(self, graph: onnx.GraphProto) -> None:
        used = (tensor for tensor in graph.initializer if tensor.name in self.readers)
        self.values.update((tensor.name, numpy_helper.to_array(tensor)) for tensor in used)

    def add_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            try:
                results = self._branch(node) if node.op_type == "If" else self._results(node)
                self.values.update(zip(node.output, map(_settled, results), strict=False))
                if any(name and name in self.readers for name in node.output[len(results) :]):
                    raise Unsupported("has a second output")
            except Unsupported as cause:
                raise Unsupported(f"its {_label(node)} {cause}") from None
            except _REFUSALS as error:
                raise Unsupported(f"its {_label(node)} fails on one row of each input") from error
            self.makers.update(dict.fromkeys(node.output, node.op_type))

    def _branch(self, node: onnx.NodeProto) -> list[Value]:
        """Lower the branch that an If takes. torch writes one for `squeeze`, on a size."""
        if isinstance(condition := self.values[node.input[0]], PerRow):
            raise Unsupported("has a condition that is not constant")
        body = _attributes(node)["then_branch" if condition else "else_branch"]
        own = [*(t.name for t in body.initializer), *(o for n in body.node for o in n.output)]
        if not self.values.keys().isdisjoint(own):
            raise Unsupported("has a branch that reuses a value's name")
        self.add_constants(body)
        try:
            self.add_nodes(body.node)
        except Unsupported as cause:
            raise Unsupported(f"has a branch, and {cause}") from None
        results = [self.values[value.name] for value in body.output]
        for name in own:  # Another branch may have the same names.
            self.values.pop(name, None)
        return results

    def _results(self, node: onnx.NodeProto) -> list[Value]:
        given = [self.values[name] if name else None for name in node.input]
        operator = OPERATORS.get(node.op_type) if node.domain in _STANDARD else None
        if not (operator and operator.takes_constants) and _is_constant(node, given):
            return _fold(self.model, node, self.values)
        if operator is None:
            raise Unsupported("is not among the compiler's operators")
        is_moved = any(isinstance(value, PerRow) and value.batch_axis for value in given)
        if is_moved and not operator.takes_any_batch_axis:
            raise Unsupported("takes a tensor that does not start with the rows")
        first = node.input[0] if node.input else ""
        result = operator.lower(
            Node(
                self.plan,
                given,
                _attributes(node),
                self.opset,
                len(node.output),
                maker=self.makers.get(first, ""),
                is_only_reader=self.readers[first] == 1,
            )
        )
        return result if isinstance(result, list) else [result]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Name a value for each use that a node makes of it, in the graphs that it holds too."""
    yield from node.input
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (value.name for value in body.output)
        for inner in body.node:
            yield from _reads(inner)


def _needed(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], given: Collection[str]
) -> list[onnx.NodeProto]:
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if any(name and name in wanted and name not in given for name in node.output):
            needed.append(node)
            wanted.update(_reads(node))
    return needed[::-1]


def _is_constant(node: onnx.NodeProto, given: Sequence[Value | None]) -> bool:
    """Tell whether to fold a node. One that holds a graph may read more than its inputs."""
    if node.op_type.startswith(_NEVER_FOLDED):
        return False
    if any(attribute.HasField("g") for attribute in node.attribute):
        return False
    return not any(isinstance(v, PerRow) or v.dtype == object for v in given if v is not None)


def _fold(model: onnx.ModelProto, node: onnx.NodeProto, values: Mapping[str, Any]) -> list[Value]:
    """Compute a node of constants in ONNX Runtime, so that the result has the reference's bits."""
    constants = [numpy_helper.from_array(values[name], name) for name in set(node.input) if name]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    alone = helper.make_model(
        helper.make_graph([node], "constant", [], outputs, constants),
        opset_imports=model.opset_import,
        ir_version=max(model.ir_version, _FIRST_IR_WITH_CONSTANTS),
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(
            alone.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        results: list[Value] = session.run(None, {})
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise Unsupported("cannot be computed alone") from error
    if not all(isinstance(result, np.ndarray) for result in results):
        raise Unsupported("gives no tensor")
    return results


def _row_part(value: Any) -> TensorType:
    tensor = value.type.tensor_type
    if not tensor.shape.dim:
        raise Unsupported("has no declared axes")
    batch, *others = tensor.shape.dim
    if batch.dim_value > 0:
        raise Unsupported("has a fixed number of rows")
    if not all(size.dim_value > 0 for size in others):
        raise Unsupported("has a size that is not fixed, besides its rows")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return dtype, (1, *(size.dim_value for size in others))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {
        a.name: numpy_helper.to_array(a.t) if a.HasField("t") else helper.get_attribute_value(a)
        for a in node.attribute
    }


def _settled(value: Value) -> Value:
    """Turn a shape that holds only numbers into an ordinary constant."""
    if value.dtype != object or isinstance(value, PerRow):
        return value
    if any(isinstance(size, str | bytes) for size in value.flat):
        raise Unsupported("has strings")
    return value if any(isinstance(size, Rows) for size in value.flat) else np.array(value, INT64)


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name!r}" if node.name else node.op_type
