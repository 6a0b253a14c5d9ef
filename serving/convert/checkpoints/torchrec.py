"""The reader of state dicts of TorchRec's DLRM and DLRM_DCN. It does not need TorchRec."""

import re
from collections.abc import Iterator, Set

from embedding_backend.formats.pytorch.quantised import SCALE_SUFFIXES, is_quantised
from embedding_backend.formats.source import SourceTable
from serving.convert.checkpoints.finding import FIRST_LAYERS, Weights
from serving.convert.checkpoints.tensors import Tensors
from serving.convert.source import Source
from serving.convert.weights import Cross, DenseWeights, Linear

_TABLE = re.compile(r"sparse_arch\.embedding_bag_collection\.embedding_bags\.(.+)\.weight")
_TABLE_MODULE = re.compile(r".*embedding_bag_collection\..*embedding_bags\.([^.]+)")
_KERNEL = re.compile(r".*embedding_bag_collection\.tbes\.(\d+)\..*")
# What a quantised collection keeps for its kernels. The tables say all of it.
_KERNEL_STATE = re.compile(r".*embedding_bag_collection\.(tbes\..*|_features_order_tensor)")


def read_torchrec(state: Weights, keeps_order: bool, quantised: str | None) -> Source:
    """Read a state dict. `quantised` is its tables' type, where their bytes do not tell."""
    tensors = Tensors(state.tensors, "a TorchRec DLRM or DLRM_DCN")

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

    def table(name: str, key: str) -> SourceTable:
        if is_quantised(tensors.remaining[key]):
            return tensors.quantised_table(name, key, len(bottom[-1].bias), quantised)
        return tensors.table(name, key)

    keys = {match[1]: match[0] for match in map(_TABLE.fullmatch, state.tensors) if match}
    listed = _listed_order(state, keys.keys())
    tables = tuple(table(name, keys[name]) for name in listed or keys)
    tensors.drop(_KERNEL_STATE)
    tensors.finish()
    ordered = bool(listed) or (keeps_order and not _may_be_sorted(state))
    if _may_be_grouped(state, tensors.quantised_types, bool(listed)):
        ordered = False
    kind = "DLRM_DCN" if cross else "DLRM"
    return Source(f"TorchRec {kind}", tables, DenseWeights(bottom, cross, top), ordered=ordered)


def _listed_order(state: Weights, names: Set[str]) -> list[str]:
    """Return the tables in the order of the model's modules, if the state dict lists them all.

    That list survives the sorting of the keys.
    """
    matches = map(_TABLE_MODULE.fullmatch, state.modules)
    listed = [match[1] for match in matches if match]
    return listed if sorted(listed) == sorted(names) else []


def _may_be_sorted(state: Weights) -> bool:
    """Tell whether a state dict's keys look sorted as text, as DistributedModelParallel's are.

    That loses the order in which the model reads its tables. The model's own state dict lists the
    tables, and then each layer's weight before its bias. So does that of a model in which only the
    tables' collection is wrapped and sorted, but then the tables are sharded.
    """
    keys = list(state.tensors)
    tables = [key for key in keys if _TABLE.fullmatch(key)]
    weight = FIRST_LAYERS["torchrec"]
    landmarks = [*tables[:1], weight, weight.removesuffix("weight") + "bias"]
    is_as_built = not state.is_split and landmarks == sorted(landmarks, key=keys.index)
    is_sharded = any(state.tensors[key].is_sharded for key in tables)
    return (is_sharded or not is_as_built) and tables == sorted(tables)


def _may_be_grouped(state: Weights, row_types: Set[str], is_listed: bool) -> bool:
    """Tell whether quantised tables may be in several kernels, which loses their order.

    TorchRec saves them one kernel after another. Each device has its own kernels, as does each
    kind of pooling, and in older releases each type of row.
    """
    if kernels := {match[1] for match in map(_KERNEL.fullmatch, state.tensors) if match}:
        return len(kernels) > 1
    # A sharded collection keeps its scales apart, and has no module for each table.
    may_be_sharded = not is_listed and any(key.endswith(SCALE_SUFFIXES) for key in state.tensors)
    return may_be_sharded or len(row_types) > 1
