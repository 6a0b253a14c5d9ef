"""The dense weights of a DLRM, in one form for every source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import InputError
from embedding_backend.store.schema import Schema


@dataclass(frozen=True)
class Linear:
    weight: Floats  # [out, in]
    bias: Floats  # [out]


@dataclass(frozen=True)
class Cross:
    """A low-rank cross layer: x0 * (up(down(x))) + x."""

    down: Floats  # [rank, width]
    up: Linear  # [width, rank]


@dataclass(frozen=True)
class DenseWeights:
    """A DLRM's layers. ReLU follows each MLP layer but the top's last, which gives the logit.

    The bottom's output goes before the embeddings. With no cross layers, the interaction is `dot`
    (each pair's product, in TorchRec's order: (0,1), (0,2) ... (1,2) ...), `dot_itself` (the same
    with the diagonal: (0,0), (0,1) ...) or `cat` (the vectors as they are).
    """

    bottom: tuple[Linear, ...]
    cross: tuple[Cross, ...]
    top: tuple[Linear, ...]
    interaction: str = "dot"

    def __post_init__(self) -> None:
        _check_chain("bottom MLP", self.bottom)
        _check_chain("top MLP", self.top)
        if len(self.top[-1].bias) != 1:
            raise InputError(f"the top MLP has {len(self.top[-1].bias)} outputs; a score needs 1")
        joined = self.top[0].weight.shape[1]
        for number, layer in enumerate(self.cross):
            down = Linear(layer.down, np.zeros(len(layer.down), np.float32))
            _check_chain(f"cross layer {number}", (down, layer.up))
            if not layer.down.shape[1] == len(layer.up.bias) == joined:
                raise InputError(f"cross layer {number} is not {joined} wide, as the top MLP is")

    @property
    def dense_features(self) -> int:
        return int(self.bottom[0].weight.shape[1])

    @property
    def width(self) -> int:
        """The width of the bottom MLP's output, and so of every table."""
        return len(self.bottom[-1].bias)

    @property
    def has_products(self) -> bool:
        """Whether the interaction takes dot products of pairs of vectors."""
        return not self.cross and self.interaction != "cat"

    @property
    def first_diagonal(self) -> int:
        """Where the triangle of products starts: 0 on the diagonal, 1 above it."""
        return 0 if self.interaction == "dot_itself" else 1

    def check_against(self, schema: Schema) -> None:
        """Refuse features that contradict the layers' shapes."""
        for table in schema.tables:
            if table.width != self.width:
                raise InputError(
                    f"table {table.name!r} is {table.width} wide, but the bottom MLP ends in "
                    f"{self.width}; a DLRM needs them equal"
                )
        inputs = self.top[0].weight.shape[1]
        given = len(schema.features)
        if inputs != self._top_inputs(given):
            guess = inputs // self.width - 1
            if self.has_products:
                guess = math.isqrt(2 * max(0, inputs - self.width)) - 1 + self.first_diagonal
            implied = f"{guess}" if self._top_inputs(guess) == inputs else "no whole number of"
            raise InputError(
                f"the top MLP takes {inputs} inputs, which means {implied} sparse features, not "
                f"{given}. List each feature and its table in a --spec file; features may share "
                f"a table. The tables are {schema.listing}"
            )

    def _top_inputs(self, features: int) -> int:
        """Count the inputs that the top MLP would take with this many sparse features."""
        products = math.comb(max(0, features + 2 - self.first_diagonal), 2)
        return self.width + (products if self.has_products else features * self.width)


def _check_chain(name: str, layers: Sequence[Linear]) -> None:
    """Refuse layers that are absent, do not fit one after another, or are not finite."""
    if not layers:
        raise InputError(f"the {name} has no layers")
    for number, layer in enumerate(layers):
        shape = layer.weight.shape
        follows = number == 0 or shape[1:] == layers[number - 1].bias.shape
        if len(shape) != 2 or 0 in shape or layer.bias.shape != shape[:1] or not follows:
            raise InputError(
                f"layer {number} of the {name} has weight {list(shape)} and bias "
                f"{list(layer.bias.shape)}, which do not fit each other or the layer before"
            )
        if not (np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all()):
            raise InputError(f"layer {number} of the {name} holds NaN or an infinity")
