"""Where each value in a run of torch code came from.

Every operator that torch runs passes through `DataFlow`, which keeps an *origin* beside each
element of each storage. An element that is a copy of an input's element has that element's number.
Any other says only what kind of input it was computed from. Operators that move data are repeated
on the origins, and views need nothing because they share their storage. No origin depends on the
inputs' values, so a rule for one id shows on any example.

Python can look at a value too. A condition is recorded as a branch, which another run can take the
other way, and any other look as an escape.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# The origins of computed elements. One that has several sources takes the greatest.
CONSTANT = 0
FROM_VALUES = 1  # dense values, or the vectors that lookups return
FROM_WHOLE_NUMBERS = 2  # an input that could be ids, but that no table is known to read
FROM_IDS = 3
FIRST_COPY = 4  # the inputs' elements are numbered from here

_KEEP_WHOLE_NUMBERS = ("round", "floor", "ceil", "trunc", "nan_to_num")
# Operators that only move data, with the positions of the arguments that they move.
_MOVES = {
    **dict.fromkeys(("_to_copy", "clone", "cat", "stack", "repeat", "flip", "roll"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "take", "constant_pad_nd"), (0,)),
    **dict.fromkeys(("index_copy", "scatter"), (0, 3)),
    **dict.fromkeys(_KEEP_WHOLE_NUMBERS, (0,)),
    "narrow_copy": (0,),
    "copy_": (1,),
    "index_put_": (0, 2),
    "where": (1, 2),
}
# The operand with which each of these changes nothing.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floor_divide": 1}
_READ_ONLY_SHAPES = (
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "is_same_size"),
)
# These hand a tensor's values to Python with no operator that could be seen.
_ESCAPES = ("tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_")
_TO_NUMBERS = ("item", "__int__", "__float__", "__index__")
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor")


@dataclass(frozen=True)
class History:
    """What has been done to make a tensor."""

    recipe: int  # a hash of the operators and their arguments, which is equal for equal graphs
    computed_by: str | None = None  # an operator that did more than move data
    casts: frozenset[torch.dtype] = frozenset()  # types that it passed through, and may not fit
    weights: frozenset[object] = frozenset()  # the labels of watched weights that it depends on


@dataclass(frozen=True)
class Escape:
    """A look by Python at values that depend on the inputs."""

    how: str
    source: int  # FROM_VALUES, FROM_WHOLE_NUMBERS or FROM_IDS
    is_in_torch: bool  # whether an operator made it, perhaps for a check of its own


@dataclass
class _Storage:
    dtype: torch.dtype
    history: History
    origins: Tensor | None = None  # one for each element; None while all are CONSTANT


class Unfollowable(Exception):
    """The code does something to its tensors that cannot be followed or undone."""


class DataFlow(TorchDispatchMode):
    """The origins of all values in one run. Number the inputs, and run the code in `following`.

    `ids` are the numbers of the input elements that are known to be ids. The branches whose
    positions are in `inverted` go the other way. `admits_nan` is whether a request may hold NaN.
    """

    def __init__(
        self, ids: Tensor | None = None, inverted: Collection[int] = (), *, admits_nan: bool = False
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.branches: list[tuple[int, int]] = []  # each condition's recipe and source
        self.escapes: list[Escape] = []
        self.escaped_weights: set[object] = set()
        self.gave_item = False  # whether `item()` has returned something that can only be compared
        self._ids = torch.empty(0, dtype=torch.int64) if ids is None else ids
        self._inverted = inverted
        self._storages: dict[Any, _Storage] = {}
        self._source_of_origin = torch.arange(FIRST_COPY)
        self._is_paused = False
        self._admits_nan = admits_nan

    def number(self, tensor: Tensor) -> Tensor:
        """Give each element of an input a number of its own, and return the numbers."""
        first = len(self._source_of_origin)
        numbers = torch.arange(first, first + tensor.numel()).reshape(tensor.shape)
        sources = torch.where(torch.isin(numbers, self._ids), FROM_IDS, FROM_WHOLE_NUMBERS)
        self._source_of_origin = torch.cat([self._source_of_origin, sources.flatten()])
        self._write(tensor, numbers, History(first))
        return numbers

    def mark(self, tensor: Tensor, source: int, recipe: int) -> None:
        """Say that all of a tensor comes from one kind of input."""
        self._write(tensor, torch.tensor(source), History(recipe))

    def watch(self, weight: Tensor, label: object) -> None:
        """Put `label` in the history of whatever is computed from a weight."""
        labels = self.history(weight).weights | {label}
        self._write(weight, None, History(hash(labels), weights=labels))

    def origins(self, tensor: Tensor) -> Tensor:
        """Return the origin of each element, as a view that later operators may change."""
        storage = self._storages.get(_key(tensor))
        if storage is None or storage.origins is None:
            return torch.tensor(CONSTANT).expand(tensor.shape)
        if storage.dtype != tensor.dtype:  # The same bits, read as another type, are no copy.
            return self._sources(storage.origins).max().expand(tensor.shape)
        return storage.origins.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def source(self, tensor: Tensor) -> int:
        """Return the greatest kind of input that any element depends on."""
        storage = self._storages.get(_key(tensor))
        if storage is None or storage.origins is None or not tensor.numel():
            return CONSTANT
        return int(self._sources(self.origins(tensor)).max())

    def history(self, tensor: Tensor) -> History:
        storage = self._storages.get(_key(tensor))
        return History(tensor.untyped_storage().data_ptr()) if storage is None else storage.history

    def recipe(self, value: object) -> int:
        """Hash how a tensor was made, and which part of its storage it is; or any other value."""
        if not isinstance(value, Tensor):
            return hash(repr(value))
        place = (value.shape, value.stride(), value.storage_offset())
        return hash((self.history(value).recipe, place))

    def escape(self, how: str, tensor: Tensor, *, is_in_torch: bool = False) -> None:
        """Record that Python has seen a tensor's values."""
        with self.paused():
            self.escaped_weights |= self.history(tensor).weights
            if source := self.source(tensor):
                self.escapes.append(Escape(how, source, is_in_torch))

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with _PythonLooks(self), self:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return func(*args, **kwargs or {})
        if torch.is_inference_mode_enabled():
            # Composite operators arrive whole in this mode, and some, such as `to`, pass for views.
            with self:
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        with self.paused():
            return self._follow(func, args, kwargs or {})

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one operator, and work out the origins and the history of what it writes."""
        name = func.overloadpacket.__name__
        if name == "embedding_renorm_":  # Running it would change the weights.
            raise Unfollowable("it looks up rows with max_norm")
        if name == "lift_fresh":  # a tensor made from Python's values
            self._write(args[0], None, History(hash(repr(args[0].tolist()))))
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        operands = [] if name in _READ_ONLY_SHAPES else _tensors((args, _without_out(kwargs)))
        recipe = hash((str(func), *map(self.recipe, tree_leaves((args, kwargs)))))
        source = max(map(self.source, operands), default=CONSTANT)
        moved = self._moved(name, args, kwargs)
        result = func(*args, **kwargs)
        if name == "isnan" and not (
            self._admits_nan or self.history(args[0]).computed_by or result.any()
        ):
            source = CONSTANT  # The server lets no NaN into a packed model's dense part.
        weights = frozenset[object]().union(*(self.history(t).weights for t in operands))
        if isinstance(result, bool) and source:
            self.escaped_weights |= weights
            self.branches.append((recipe, source))
            return result != (len(self.branches) - 1 in self._inverted)
        outputs = _tensors(result)
        if isinstance(result, int | float):
            seen = operands
        elif name == "index":  # Only a mask makes the shape depend on values.
            seen = [t for t in operands[1:] if t.dtype in (torch.bool, torch.uint8)]
        else:
            seen = operands if torch.Tag.dynamic_output_shape in func.tags else []
        for tensor in seen:
            how = f"a shape made by {name}" if outputs else "item()"
            self.escape(how, tensor, is_in_torch=True)
        if result is None:  # It works in place, as _foreach_add_ does.
            written = (a.alias_info and a.alias_info.is_write for a in func._schema.arguments)
            outputs = _tensors([a for a, is_out in zip(args, written, strict=False) if is_out])
        for output in outputs:
            if moved is not None:
                origins = self._repeat(func, name, args, kwargs, moved) if source else None
                self._write(output, origins, self._moved_history(recipe, moved, output))
                continue
            origins = torch.tensor(source) if source else None
            if source and torch.Tag.pointwise in func.tags:
                sources = (self._sources(self.origins(tensor)) for tensor in operands)
                origins = functools.reduce(torch.maximum, sources)
            if origins is not None and output.dtype == torch.bool:  # A comparison makes no id.
                origins = torch.where(origins == FROM_WHOLE_NUMBERS, FROM_VALUES, origins)
            self._write(output, origins, History(recipe, name, weights=weights))
        return result

    def _moved(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor] | None:
        """Return the tensors whose elements an operator copies, or None if it does more."""
        if (neutral := _NEUTRAL.get(name.rstrip("_"))) is not None:
            kept, other = args[0], torch.as_tensor(args[1])
            if name.rstrip("_") in ("add", "mul") and self.source(other):
                kept, other = other, kept
            is_fixed = not self.source(other) and not self.history(other).weights
            is_neutral = is_fixed and not kwargs and bool((other == neutral).all())
            return [kept] if is_neutral else None
        if name not in _MOVES or "decimals" in kwargs or (name == "index_put_" and any(args[3:])):
            return None
        if name == "scatter" and (kwargs or not isinstance(args[3], Tensor)):  # a sum, or a number
            return None
        steering = _tensors([a for n, a in enumerate(args) if n not in _MOVES[name]])
        if name != "copy_" and any(self.source(t) or self.history(t).weights for t in steering):
            return None
        return _tensors([args[position] for position in _MOVES[name]])

    def _repeat(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any], moved: list[Tensor]
    ) -> Tensor:
        """Move the origins as an operator has moved the values."""
        if name not in _MOVES or name in ("_to_copy", "copy_", *_KEEP_WHOLE_NUMBERS):
            return self.origins(moved[0]).clone()

        def origins(value: object) -> Any:
            return tree_map_only(Tensor, lambda tensor: self.origins(tensor).clone(), value)

        arguments = [origins(a) if n in _MOVES[name] else a for n, a in enumerate(args)]
        if name == "constant_pad_nd":
            arguments[2:] = [CONSTANT]
        result: Tensor = func.overloadpacket(*arguments, **_without_out(kwargs))
        return result

    def _moved_history(self, recipe: int, moved: list[Tensor], output: Tensor) -> History:
        histories = [self.history(t) for t in sorted(moved, key=self.source, reverse=True)]
        casts = frozenset[torch.dtype]().union(*(history.casts for history in histories))
        if any(self.source(t) and not holds(output.dtype, whole_range(t.dtype)) for t in moved):
            casts |= {output.dtype}
        return History(
            recipe,
            next((history.computed_by for history in histories if history.computed_by), None),
            casts,
            frozenset[object]().union(*(history.weights for history in histories)),
        )

    def _sources(self, origins: Tensor) -> Tensor:
        """Replace each copy's number with the kind of input that it is."""
        return self._source_of_origin[origins]

    def _write(self, tensor: Tensor, origins: Tensor | None, history: History) -> None:
        """Record what a tensor holds. It may be a part of a storage, whose other parts remain."""
        storage = self._storages.setdefault(_key(tensor), _Storage(tensor.dtype, history))
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        before = storage.history
        if before is not history:
            history = History(
                hash((before.recipe, history.recipe, tensor.storage_offset())),
                history.computed_by or before.computed_by,
                history.casts | before.casts,
                history.weights | before.weights,
            )
        storage.history = history
        if storage.origins is None:
            if origins is None:
                return
            storage.dtype = tensor.dtype
            storage.origins = torch.full((size,), CONSTANT)
        if storage.dtype != tensor.dtype or len(storage.origins) != size:
            raise Unfollowable("it resizes a tensor in place, or writes to it as another type")
        self.origins(tensor).copy_(torch.tensor(CONSTANT) if origins is None else origins)


class _PythonLooks(TorchFunctionMode):
    """The part of a `DataFlow` that sees the looks at a tensor for which torch runs no operator."""

    def __init__(self, flow: DataFlow) -> None:
        super().__init__()
        self._flow = flow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        flow, name = self._flow, getattr(func, "__name__", "")
        if flow._is_paused:
            return func(*args, **kwargs or {})
        if name == "__bool__":
            return func(args[0].bool())
        if name in ("item", "__deepcopy__"):
            with flow.paused():
                source = flow.source(args[0])
            if name == "__deepcopy__" and source:  # It would copy the storage as bytes.
                return args[0].clone()
            if source == FROM_IDS and args[0].dtype != torch.bool:
                flow.gave_item = True
                return _ComparedOnly(args[0], flow)
        if name in _ESCAPES or (name in _TO_NUMBERS and args[0].dtype != torch.bool):
            for tensor in _tensors(args):
                flow.escape(f"{name.strip('_')}()", tensor)
        elif name in _FROM_LISTS:
            for tensor in _tensors([a for a in args if isinstance(a, list | tuple)]):
                flow.escape("a list", tensor)
        return func(*args, **kwargs or {})


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["_ComparedOnly", object], bool]:
    return lambda self, other: bool(compare(self.tensor, getattr(other, "tensor", other)))


class _ComparedOnly:
    """What `item()` returns for an id: comparing it is a branch, and arithmetic on it fails."""

    def __init__(self, tensor: Tensor, flow: DataFlow) -> None:
        self.tensor, self._flow = tensor, flow

    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        self._flow.escape("item()", self.tensor)
        return "an id"


def whole_range(dtype: torch.dtype) -> tuple[int, int]:
    """Return the least and greatest of the run of whole numbers that a type holds exactly."""
    if dtype == torch.bool:
        return 0, 1
    if dtype.is_floating_point or dtype.is_complex:
        greatest = round(2 / torch.finfo(dtype).eps)
        return -greatest, greatest
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def holds(dtype: torch.dtype, numbers: tuple[int, int]) -> bool:
    """Tell whether a type holds each whole number from one to another."""
    least, greatest = whole_range(dtype)
    return least <= numbers[0] and numbers[1] <= greatest


def _key(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided:
        raise Unfollowable("it computes with sparse or nested tensors")
    return tensor.untyped_storage()


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _without_out(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != "out"}
