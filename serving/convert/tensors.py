"""A model's tensors, taken one by one, so that any left over can be refused."""

import re
from pathlib import Path

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import InputError
from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.source import SourceTable, short_list
from embedding_backend.formats.stored import as_float32
from serving.convert.state_dict import State
from serving.convert.weights import Linear

# Saved beside a model, and no part of it.
_TRAINING_STATE = re.compile(
    r"(\w+\.)?(opt|optim\w*|\w*scheduler|\w*step|epoch|iter\w*|rng\w*|\w*loss|metrics?)(\.|$)"
)


def prefixes(state: State, key: str) -> list[str]:
    """List what precedes `key` in the names that end in it.

    DLRMTrain, DistributedDataParallel and torch.compile each add a prefix.
    """
    return [name.removesuffix(key) for name in state if f".{name}".endswith(f".{key}")]


def unknown_model(state: State, path: Path, wanted: str) -> InputError:
    """Make the error for a state dict that is not of the `wanted` model."""
    matrices = sorted((n for n in state if state[n].is_matrix), key=lambda n: -state[n].shape[0])
    largest = short_list(f"{name} {list(state[name].shape)}" for name in matrices)
    return InputError(
        f"{path} is not {wanted}. It has {len(state)} tensors; the tallest matrices are {largest}. "
        "Weights alone do not say how a model computes: build the model in Python and pass it to "
        "serving.convert_module, or save its tables as safetensors and the rest as ONNX for --dense"
    )


class Tensors:
    """The tensors of one model that have not been taken yet, named without their prefix."""

    def __init__(self, state: State, path: Path, first_layer: str, model: str) -> None:
        found = prefixes(state, first_layer)
        if len(found) > 1:
            raise InputError(
                f"{path} holds {len(found)} models, under {short_list(found)}; save one"
            )
        if not found:
            raise unknown_model(state, path, model)
        self._model = model
        self.remaining = {key.removeprefix(found[0]): array for key, array in state.items()}

    def take(self, key: str) -> Floats:
        """Take a floating-point tensor, and read it into memory."""
        if key not in self.remaining:
            raise InputError(f"the tensor {key} is missing")
        array = self.remaining.pop(key)
        if not array.is_float or not array.shape:
            raise InputError(f"{key} should be floating-point weights, but is {array}")
        return as_float32(array.whole())

    def linear(self, stem: str) -> Linear:
        return Linear(self.take(stem + "weight"), self.take(stem + "bias"))

    def table(self, name: str, key: str) -> SourceTable:
        """Take a tensor as a direct table, which streams when it is written."""
        return table_of(name, [TablePart(self.remaining.pop(key))])

    def finish(self) -> None:
        """Refuse the model if any tensor is left, other than training's own state."""
        if extra := [key for key in self.remaining if not _TRAINING_STATE.match(key)]:
            raise InputError(
                f"it has more tensors than {self._model}, and leaving them out would change "
                f"its scores: {short_list(extra)}. Pass the model to serving.convert_module instead"
            )
