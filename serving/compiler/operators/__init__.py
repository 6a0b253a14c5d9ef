"""The ONNX operators that the compiler knows. Each is defined in one of these modules."""

from serving.compiler.operators import elementwise, layers, movement
from serving.compiler.operators.node import OPERATORS, Node

__all__ = ["OPERATORS", "Node", "elementwise", "layers", "movement"]
