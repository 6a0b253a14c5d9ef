"""An ONNX graph that can be edited, with its constants held apart as arrays."""

import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from embedding_backend.base.arrays import Array
from serving.convert.graph import standard_opset
from serving.scoring.onnx_edits import is_op, nested_graphs, reads

SMALL_BYTES = 1 << 10  # Only constants up to this size can be shapes, axes or bounds.

Shape = tuple[int | None, ...]  # None is a size that is not fixed

_RANDOM = ("Random", "Multinomial", "Bernoulli")  # how such operators' names start
_FIRST_IR_WITHOUT_WEIGHT_INPUTS = 4


@dataclass(frozen=True)
class ValueType:
    """What shape inference knows of a value."""

    element: int = onnx.TensorProto.UNDEFINED
    shape: Shape | None = None  # None if even the rank is unknown

    @property
    def tail(self) -> tuple[int, ...] | None:
        """The sizes after the first, if they are all fixed."""
        if not self.shape or not all(self.shape[1:]):
            return None
        return tuple(size or 0 for size in self.shape[1:])


@dataclass
class EditedGraph:
    """A model's top-level graph. `nodes` are in an order in which they can run."""

    shell: onnx.ModelProto  # its versions, opsets and sparse constants, and no node
    inputs: list[ValueInfoProto]
    outputs: list[ValueInfoProto]
    nodes: list[NodeProto]
    constants: dict[str, Array]
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def opset(self) -> int:
        return standard_opset(self.shell)

    def copy(self) -> "EditedGraph":
        nodes, constants = copy.deepcopy(self.nodes), dict(self.constants)
        return EditedGraph(self.shell, self.inputs, self.outputs, nodes, constants, self._numbers)

    def new_name(self, hint: str) -> str:
        return f"ctrserve/{hint}_{next(self._numbers)}"

    def new_constant(self, values: int | Sequence[int]) -> str:
        return self.new_array(np.array(values, np.int64))

    def new_array(self, array: Array) -> str:
        name = self.new_name("constant")
        self.constants[name] = array
        return name

    def new_node(self, into: list[NodeProto], op: str, *inputs: str, **attributes: Any) -> str:
        """Append a node with one output to a list, and return that output's new name."""
        name = self.new_name(op)
        into.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def makers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    def readers(self) -> dict[str, list[NodeProto]]:
        found: dict[str, list[NodeProto]] = {}
        for node in self.nodes:
            for name in reads(node):
                found.setdefault(name, []).append(node)
        return found

    def needed_for(self, values: Iterable[str], given: Collection[str] = ()) -> list[NodeProto]:
        """Return the nodes that compute some values, in order, when others are `given`."""
        wanted, nodes = set(values), []
        for node in reversed(self.nodes):
            if any(name in wanted and name not in given for name in node.output):
                nodes.append(node)
                wanted.update(reads(node))
        return nodes[::-1]

    def reached_from(self, values: Iterable[str]) -> set[str]:
        """Return some values, and all that are computed from them or from their shapes."""
        reached = set(values)
        for node in self.nodes:
            if reached.intersection(reads(node)):
                reached.update(filter(None, node.output))
        return reached

    def prune(self) -> None:
        self.nodes = self.needed_for(value.name for value in self.outputs)

    def part(
        self, outputs: Sequence[ValueInfoProto], inputs: Sequence[ValueInfoProto]
    ) -> onnx.ModelProto:
        """Make the model that computes `outputs`, with those of `inputs` that it reads."""
        names, given = [value.name for value in outputs], {value.name for value in inputs}
        nodes = self.needed_for(names, given)
        used = {*names, *(name for node in nodes for name in reads(node))}
        model = copy.deepcopy(self.shell)
        model.ir_version = max(model.ir_version, _FIRST_IR_WITHOUT_WEIGHT_INPUTS)
        model.graph.node.extend(nodes)
        model.graph.input.extend(value for value in inputs if value.name in used)
        model.graph.output.extend(outputs)
        for name, array in self.constants.items():
            if name in used and name not in given:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def constants_for(self, values: Iterable[str]) -> dict[str, Array]:
        """Return the constants from which some values are computed."""
        names = set(values)
        names.update(name for node in self.needed_for(names) for name in reads(node))
        return {name: array for name, array in self.constants.items() if name in names}

    def types(self) -> dict[str, ValueType]:
        """Infer what can be known of each value without running the graph."""
        large = [declared(n, a) for n, a in self.constants.items() if a.nbytes > SMALL_BYTES]
        model = self.part([ValueInfoProto(name=v.name) for v in self.outputs], self.inputs + large)
        del model.graph.output[:]
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        stored = (declared(name, array) for name, array in self.constants.items())
        return {v.name: value_type(v) for v in (*stored, *self.inputs, *graph.value_info)}

    def merge_repeats(self) -> None:
        """Make each node that repeats an earlier one an Identity of that one's result."""
        same: dict[str, str] = {}
        firsts: dict[object, Sequence[str]] = {}
        for name, array in self.constants.items():
            if array.nbytes <= SMALL_BYTES and array.dtype.kind in "iu":
                key = (array.dtype, array.shape, array.tobytes())
                same[name] = firsts.setdefault(key, [name])[0]
        nodes = []
        for node in self.nodes:
            inputs = tuple(same.get(name, name) for name in node.input)
            if is_op(node, "Identity"):
                same[node.output[0]] = inputs[0]
            elif is_repeatable(node) and all(node.output):
                attributes = tuple(a.SerializeToString() for a in node.attribute)
                what = (node.domain, node.op_type, inputs, attributes, len(node.output))
                if (first := firsts.setdefault(what, list(node.output))) != list(node.output):
                    same.update(zip(node.output, first, strict=True))
                    nodes += [helper.make_node("Identity", [same[n]], [n]) for n in node.output]
                    continue
            nodes.append(node)
        self.nodes = nodes


def is_repeatable(node: NodeProto) -> bool:
    """Tell whether a node surely gives the same result each time."""
    is_random = node.op_type.startswith(_RANDOM) or node.op_type == "Dropout"
    return not is_random and not any(nested_graphs(node))


def declared(name: str, array: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def value_type(value: ValueInfoProto) -> ValueType:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return ValueType(tensor.elem_type)
    return ValueType(tensor.elem_type, tuple(max(0, d.dim_value) or None for d in tensor.shape.dim))
