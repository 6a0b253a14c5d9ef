"""The reader of state dicts of TorchRec's DLRM and DLRM_DCN. It does not need TorchRec."""

import re
from collections.abc import Iterator
from pathlib import Path

from serving.convert.source import Source
from serving.convert.state_dict import State
from serving.convert.tensors import Tensors
from serving.convert.weights import Cross, DenseWeights, Linear

FIRST_LAYER = "dense_arch.model._mlp.0._linear.weight"
_TABLE = re.compile(r"sparse_arch\.embedding_bag_collection\.embedding_bags\.(.+)\.weight")


def read_torchrec(state: State, path: Path) -> Source:
    tensors = Tensors(state, path, FIRST_LAYER, "a TorchRec DLRM or DLRM_DCN")

    def numbers(pattern: str) -> Iterator[int]:
        number = 0
        while pattern.format(number) in tensors.remaining:
            yield number
            number += 1

    def mlp(stem: str) -> tuple[Linear, ...]:
        layer = stem + "._mlp.{}._linear."
        return tuple(tensors.linear(layer.format(number)) for number in numbers(layer + "weight"))

    def cross_layer(number: int) -> Cross:
        parts = ("V_kernels", "W_kernels", "bias")
        down, up, bias = (tensors.take(f"inter_arch.crossnet.{part}.{number}") for part in parts)
        return Cross(down, Linear(up, bias))

    cross = tuple(map(cross_layer, numbers("inter_arch.crossnet.V_kernels.{}")))
    bottom = mlp("dense_arch.model")
    top = (*mlp("over_arch.model.0"), tensors.linear("over_arch.model.1."))
    matches = filter(None, map(_TABLE.fullmatch, list(tensors.remaining)))
    tables = tuple(tensors.table(match[1], match[0]) for match in matches)
    tensors.finish()
    kind = "DLRM_DCN" if cross else "DLRM"
    return Source(f"TorchRec {kind}", tables, DenseWeights(bottom, cross, top))


def tables_come_first(state: State) -> bool:
    """Tell whether a state dict lists its tables before its layers, as the module does."""
    first = next((key for key in state if key.endswith(FIRST_LAYER) or _TABLE.search(key)), "")
    return not first.endswith(FIRST_LAYER)


def may_be_sorted(state: State) -> bool:
    """Tell whether a state dict's keys look sorted as text, as DistributedModelParallel's are.

    Sorting puts the tables last, and loses the order in which the model reads them.
    """
    keys = [key for key in state if _TABLE.search(key)]
    return not tables_come_first(state) and keys == sorted(keys)
