"""A module as a function from named tensors to named tensors."""

import contextlib
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import short_list
from serving.convert.example import map_leaves, unsupported_module
from serving.convert.modules import jagged
from serving.convert.modules.plain_lookups import WeightsKept
from serving.convert.named.shared.requests import with_every_row
from serving.protocol.named import Tensors

log = logging.getLogger(__name__)

_LARGEST_RESTORED = 1 << 20  # bytes of a weight or a buffer

Encoders = Mapping[str, Callable[[Any], Any]]


class ModuleCall:
    """A module, and the places of its inputs among `forward`'s arguments.

    `example` holds an array for each input. Any other value in the user's example is a constant.
    `encoders` turn the strings that the example has for some inputs into ids. It may have only
    one row of the inputs that are `shared`.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Any,
        encoders: Encoders | None = None,
        shared: Collection[str] = (),
    ) -> None:
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise unsupported_module(
                "it holds TorchScript. Pass the module as it was before torch.jit, or export it "
                "to ONNX for `ctrserve convert`"
            )
        self.module = module
        arguments, self._by_keyword = _arguments(module, example)
        self._arguments = _with_ids(arguments, encoders) if encoders else arguments
        found: list[tuple[str, Any]] = []
        constants: list[str] = []

        def collect(name: str, leaf: Any) -> None:
            if jagged.is_jagged(leaf):
                found.extend(jagged.tensors_of(name, leaf).items())
            elif isinstance(leaf, Tensor | np.ndarray):
                found.append((name, leaf))
            elif isinstance(leaf, int | float | str | np.generic):
                constants.append(name)
            elif leaf is not None:
                raise InputError(
                    f"the example's {name} is a {type(leaf).__name__}. Give tensors or NumPy "
                    "arrays, in dicts, lists or tuples, and wrap the module if it needs more"
                )

        map_leaves(self._arguments, collect)
        if not found:
            raise InputError("the example has no input; give torch tensors or NumPy arrays")
        if constants:
            log.warning(
                "warning: only arrays are inputs, so these are fixed: %s.", short_list(constants)
            )
        _require_distinct(name for name, _ in found)
        self.example = with_every_row({n: _as_array(n, value) for n, value in found}, shared)
        try:
            self.output_names = list(self._first_outputs(dict(found)))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the module fails on the example: {first_line(error)}") from error
        _require_distinct([*self.example, *self.output_names])

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def given(name: str, leaf: Any) -> Any:
            if jagged.is_jagged(leaf):
                return jagged.from_tensors(name, leaf, inputs)
            return inputs[name] if isinstance(leaf, Tensor | np.ndarray) else leaf

        arguments = map_leaves(self._arguments, given)
        result = self.module(**arguments) if self._by_keyword else self.module(*arguments.values())
        return _named_outputs(result)

    def outputs(self, request: Tensors) -> Tensors:
        """Return what the module itself gives for a request."""
        with WeightsKept():
            outputs = self(as_tensors(request))
        return {name: _as_array(name, output) for name, output in outputs.items()}

    def _first_outputs(self, given: Mapping[str, Any]) -> Tensors:
        """Run the example. If it fails, its NumPy floats are given the type of the weights."""
        floats = [n for n, v in given.items() if isinstance(v, np.ndarray) and v.dtype.kind == "f"]
        weight = next((p for p in self.module.parameters() if p.is_floating_point()), None)
        try:
            return self.outputs(self.example)
        except RuntimeError:
            if not floats or weight is None:
                raise
        dtype = _as_array("a weight", weight.new_empty(0)).dtype
        self.example |= {name: self.example[name].astype(dtype) for name in floats}
        outputs = self.outputs(self.example)
        log.warning("The module takes %s as %s, and so does the model.", ", ".join(floats), dtype)
        return outputs


def as_tensors(request: Tensors) -> dict[str, Tensor]:
    """Copy a request, so that a module may change its inputs in place."""
    return {name: torch.from_numpy(np.array(array, order="C")) for name, array in request.items()}


def argument_names(module: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{number}" for number in range(len(names), count))][:count]


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and afterwards undo that and what `forward` changed."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        # In inference mode, torch would hide the operators that a trace knows inside larger ones.
        with torch.inference_mode(False), torch.no_grad(), _restored(module):
            yield
    finally:
        # A part's own `train` may have more to undo, as where LoRA has merged its weights.
        for part, mode in modes.items():
            if part.training != mode:
                part.train(mode)
            part.training = mode


@contextlib.contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    """Give a module's parts their attributes back after the block, and small tensors their values.

    `forward` may count calls, keep statistics or clip a weight.
    """
    parts = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
    states: list[dict[str, Any]] = [
        state for part in parts for state in (vars(part), part._parameters, part._buffers)
    ]
    saved = [(state, dict(state)) for state in states]
    tensors = {
        tensor: (tensor.data, tensor.data.clone() if tensor.nbytes <= _LARGEST_RESTORED else None)
        for state in states
        for tensor in state.values()
        if type(tensor) in (Tensor, nn.Parameter)
        if tensor.layout == torch.strided and not tensor.is_meta
    }
    try:
        yield
    finally:
        for state, before in saved:
            state.clear()
            state.update(before)
        for tensor, (data, values) in tensors.items():
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            if values is not None and not torch.equal(data, values):
                data.copy_(values)


def _arguments(module: nn.Module, example: Any) -> tuple[dict[str, Any], bool]:
    """Name `forward`'s arguments, and tell whether they are passed by keyword."""
    signature = inspect.signature(module.forward)
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    if isinstance(example, Mapping) and not takes_any:
        with contextlib.suppress(TypeError):
            signature.bind(**example)
            return dict(example), True
    arguments = example if type(example) is tuple else (example,)
    return dict(zip(argument_names(module, len(arguments)), arguments, strict=True)), False


def _with_ids(value: Any, encoders: Encoders, name: str = "") -> Any:
    """Encode inputs, named as by `map_leaves`, which would take a list of strings apart."""
    if isinstance(value, Mapping):
        return {key: _with_ids(item, encoders, str(key)) for key, item in value.items()}
    if name in encoders:
        return encoders[name](value)
    if isinstance(value, list | tuple):
        items = [_with_ids(item, encoders, f"{name}_{n}") for n, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def _named_outputs(result: Any) -> dict[str, Tensor]:
    found: list[tuple[str, Any]] = []
    map_leaves(result, lambda name, leaf: found.append((name, leaf)), "output")
    found = [(name, leaf) for name, leaf in found if leaf is not None]
    for name, leaf in found or [("output", None)]:
        if not isinstance(leaf, Tensor):
            raise unsupported_module(
                f"its {name} is a {type(leaf).__name__}. It must return a tensor, or a dict or a "
                "tuple of them; wrap it in a module that does"
            )
    _require_distinct(name for name, _ in found)
    return dict(found)


def _require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise unsupported_module(
                f"two of its inputs and outputs would be called {name}; rename one"
            )


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.dtype == torch.bfloat16:
            raise unsupported_module(f"{name} is bfloat16; call .float() or .half() first")
        value = value.numpy(force=True)
    if value.dtype.kind not in "biuf":
        raise InputError(
            f"the example's {name} holds {value.dtype}; give the module's numbers or, for strings, "
            f"a spec with a vocabulary or a hash under [inputs.{name}]"
        )
    return np.array(value, order="C")
