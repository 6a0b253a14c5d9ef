"""The ONNX operators that the compiler knows. Each is defined in one of these modules."""

from serving.compiler.operators import elementwise, layers, movement
from serving.compiler.operators.node import OPERATORS, TAKE_CONSTANTS, Node

__all__ = ["OPERATORS", "TAKE_CONSTANTS", "Node", "elementwise", "layers", "movement"]
