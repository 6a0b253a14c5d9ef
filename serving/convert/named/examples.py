"""Requests to try a graph on: the user's example, and made-up ones."""

import itertools
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from serving.convert.named.graph import EditedGraph
from serving.protocol.named import NamedTensor, Tensors
from serving.protocol.signature import ANY_SIZE, NUMPY_TYPES, TEXT
from serving.scoring.named_graphs import GraphFailure
from serving.scoring.onnx_edits import nested_graphs

ROWS = 12
_LENGTH = 5  # of any other axis whose size is not fixed
# Integers are drawn from each of these in turn. Some graphs take no length of 0.
_RANGES = (range(40), range(8), range(1, 5), range(3), range(1, 3), range(2), range(1))
_LARGEST_FLOAT = 3
_MOST_FEATURES = 128  # whose flat ids or lengths may lie end to end in one input

Run = Callable[[Tensors], Tensors]


def read_example(path: Path, names: Sequence[str]) -> Tensors:
    """Read the arrays for some inputs from an .npz file. Its other arrays are ignored."""
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            if missing := [name for name in names if name not in arrays]:
                raise InputError(f"it has no array {missing[0]!r}, only {', '.join(arrays.files)}")
            return {name: arrays[name] for name in names}
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(
            f"{path} must be an .npz file with an array of numbers or str for each input: {error}"
        ) from error


class RequestMaker:
    """Made-up requests for a graph's inputs. Text is drawn from the graph's own vocabularies."""

    def __init__(self, graph: EditedGraph, inputs: Sequence[NamedTensor]) -> None:
        self._inputs = inputs
        self._rng = np.random.default_rng(0)
        inner = [n for node in graph.nodes for body in nested_graphs(node) for n in body.node]
        lists = (a.strings[:20] for node in (*graph.nodes, *inner) for a in node.attribute)
        self._words = ["0", *(word.decode(errors="replace") for words in lists for word in words)]

    def independent(
        self, rows: int = ROWS, like: Tensors | None = None, length: int = _LENGTH
    ) -> Iterator[Tensors]:
        """Yield requests of random values, from ever narrower ranges, all with so many rows.

        The integers of the last one are all 0. Sizes that are not fixed are those of `like`, if
        it is given, or else `length`.
        """
        for integers in _RANGES:
            request = {}
            for tensor in self._inputs:
                shape = _sized(tensor, rows, length)
                shape = shape if like is None else shape[:1] + like[tensor.name].shape[1:]
                request[tensor.name] = self._random(tensor, shape, integers)
            yield request

    def structured(self) -> Iterator[Tensors]:
        """Yield requests for graphs that take flat ids, with offsets or with lengths."""
        for features, fill in itertools.product(range(1, _MOST_FEATURES + 1), ("ones", "counting")):
            request = {}
            for tensor in self._inputs:
                is_flat = len(tensor.shape) == 1
                shape = _sized(tensor, 2 * features if is_flat else 2, 2)
                values = np.ones(shape, NUMPY_TYPES[tensor.datatype])
                if tensor.datatype == TEXT:
                    values = self._random(tensor, shape, range(1))
                elif fill == "counting" and values.dtype.kind == "i" and shape:
                    values *= np.arange(shape[-1], dtype=values.dtype)
                request[tensor.name] = values
            yield request

    def _random(self, tensor: NamedTensor, shape: tuple[int, ...], integers: range) -> Array:
        dtype = NUMPY_TYPES[tensor.datatype]
        if tensor.datatype == TEXT:
            return np.array(self._rng.choice(self._words, shape).tolist(), dtype)
        if dtype.kind == "f":  # These may be ids too, which a Cast rounds down.
            largest = min(integers.stop, _LARGEST_FLOAT) - 0.01
            return np.array(self._rng.uniform(integers.start, largest, shape), dtype)
        return np.array(self._rng.choice(range(2) if dtype.kind == "b" else integers, shape), dtype)


def runs(run: Run, request: Tensors) -> bool:
    try:
        run(request)
    except GraphFailure:
        return False
    return True


def _sized(tensor: NamedTensor, first: int, others: int) -> tuple[int, ...]:
    sizes = itertools.chain([first], itertools.repeat(others))
    return tuple(
        size if own == ANY_SIZE else own for own, size in zip(tensor.shape, sizes, strict=False)
    )
