"""A model's tensors, taken one by one, so that any left over can be refused."""

import re
from pathlib import Path

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import InputError
from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.source import SourceTable, some
from embedding_backend.formats.stored import as_float32
from serving.convert.state_dict import State
from serving.convert.weights import Linear

# Saved beside a model, and no part of it.
_TRAINING_STATE = re.compile(
    r"(\w+\.)?(opt|optim\w*|\w*scheduler|\w*step|epoch|iter\w*|rng\w*|\w*loss|metrics?)(\.|$)"
)


def prefixes(state: State, key: str) -> list[str]:
    """What precedes `key`: DLRMTrain, DistributedDataParallel and torch.compile each add some."""
    return [name.removesuffix(key) for name in state if f".{name}".endswith(f".{key}")]


def unsupported(state: State, path: Path, wanted: str) -> InputError:
    matrices = sorted((n for n in state if state[n].is_matrix), key=lambda n: -state[n].shape[0])
    largest = some(f"{name} {list(state[name].shape)}" for name in matrices)
    return InputError(
        f"{path} is not {wanted}. It has {len(state)} tensors; the tallest matrices are {largest}. "
        "Weights alone do not say how a model computes: build the model in Python and pass it to "
        "serving.convert_module, or save its tables as safetensors and the rest as ONNX for --dense"
    )


class Tensors:
    def __init__(self, state: State, path: Path, first_layer: str, model: str) -> None:
        found = prefixes(state, first_layer)
        if len(found) > 1:
            raise InputError(f"{path} holds {len(found)} models, under {some(found)}; save one")
        if not found:
            raise unsupported(state, path, model)
        self._model = model
        self.left = {key.removeprefix(found[0]): array for key, array in state.items()}

    def take(self, key: str) -> Floats:
        if key not in self.left:
            raise InputError(f"the tensor {key} is missing")
        array = self.left.pop(key)
        if not array.is_float or not array.shape:
            raise InputError(f"{key} should be floating-point weights, but is {array}")
        return as_float32(array.whole())

    def linear(self, stem: str) -> Linear:
        return Linear(self.take(stem + "weight"), self.take(stem + "bias"))

    def table(self, name: str, key: str) -> SourceTable:
        return table_of(name, [TablePart(self.left.pop(key))])

    def finish(self) -> None:
        if extra := [key for key in self.left if not _TRAINING_STATE.match(key)]:
            raise InputError(
                f"it has more tensors than {self._model}, and leaving them out would change "
                f"its scores: {some(extra)}. Pass the model to serving.convert_module instead"
            )
