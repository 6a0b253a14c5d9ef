"""The errors for models that a checkpoint's weights cannot rebuild, each with its way out."""

import re
from collections.abc import Mapping

from embedding_backend.base.errors import InputError
from embedding_backend.formats.pytorch.checkpoint import Checkpoint, flat
from embedding_backend.formats.pytorch.tensor import Tensor
from embedding_backend.formats.source import short_list

_LIVE = "Build the model in Python and pass it to serving.convert_module"
# A pattern in a tensor's name, what has such tensors, and what to do about it.
_UNSUPPORTED = (
    (
        r"emb_l\.\d+\.weight_[qr]$",
        "quotient-remainder tables (--qr-flag: weight_q, weight_r)",
        "Save each as a plain emb_l.N.weight, whose rows are what the table returns for each id",
    ),
    (
        r"emb_l\.\d+\.(embs|proj)\.weight$",
        "mixed-dimension tables (--md-flag)",
        "Save each as a plain emb_l.N.weight, which is embs.weight @ proj.weight.T",
    ),
    (
        r"_managed_collision_(collection|modules)\.",
        "TorchRec's managed-collision (ZCH) tables",
        "Build the unsharded model in Python and pass it to serving.convert_module",
    ),
    (
        r"_feature_processors?\.",
        "TorchRec's feature processors, such as position weights,",
        "Pass serving.convert_module the model with only its weighted EmbeddingBagCollection, "
        "and send the weights in each request",
    ),
    (r"inter_arch\.interaction_branch", "the projections of TorchRec's DLRM_Projection", _LIVE),
    (
        r"\.index_remapping(s_array|_hash_table)$",
        "quantised tables whose rows were pruned",
        "Save the model before quantising it, and quantise here with --dtype",
    ),
    (
        r"\._packed_params\.",
        "layers that torch.ao has quantised",
        "Save the model before that, and quantise here with --dtype and --dense-dtype",
    ),
    (
        r"\.(parametrizations\.|weight_(orig|g)$)",
        "pruned or parametrised weights",
        "Make them plain first, with torch's prune.remove or remove_parametrizations",
    ),
    (
        r"(^|\.)_?flat_param(_\d+)?$",
        "FSDP's flat parameters",
        "Save the model with torch.distributed.checkpoint.save, or as a full state dict",
    ),
)


def refuse_unsupported(tensors: Mapping[str, Tensor]) -> None:
    """Raise if any tensor's name shows a kind of model that is known, but is not read."""
    for name, tensor in tensors.items():
        for pattern, what, way_out in _UNSUPPORTED:
            if re.search(pattern, name) and 0 not in tensor.shape:
                raise InputError(
                    f"{what} are not supported in a checkpoint, and it has {name}. {way_out}"
                )


def holds_only_tables(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint has weights, and none of them is a network's layer."""
    names = _weights(checkpoint).keys()
    return bool(names) and not any(
        re.search(r"(^|\.)(_packed_params\.|_?flat_param)", name)
        or (name.endswith("bias") and name.removesuffix("bias") + "weight" in names)
        for name in names
    )


def unknown_model(checkpoint: Checkpoint) -> str:
    """Say what a checkpoint holds in place of a DLRM."""
    tensors = _weights(checkpoint)
    if not tensors:
        keys = short_list(checkpoint.top_keys, 10)
        return f"it holds no weights (its keys: {keys}). Save the model's state_dict() too"
    matrices = [name for name in tensors if tensors[name].is_matrix]
    matrices.sort(key=lambda name: -tensors[name].shape[0])
    tallest = short_list(f"{name} {list(tensors[name].shape)}".strip() for name in matrices)
    return (
        "it is not a TorchRec DLRM or DLRM_DCN, or a facebookresearch/dlrm. It has "
        f"{len(tensors)} tensors; the tallest matrices are {tallest}. Weights alone do not say how "
        f"a model computes. {_LIVE}, or export it to ONNX. To take only its tables, "
        "give --from pytorch or --option tables=A,B"
    )


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {
        flat(key): tensor
        for key, tensor in checkpoint.tensors.items()
        if tensor.is_weights and not checkpoint.is_optimiser_state(key)
    }
