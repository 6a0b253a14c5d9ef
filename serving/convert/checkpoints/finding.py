"""The search for one DLRM's weights in a checkpoint, under any nesting and beside anything else."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from embedding_backend.base.errors import InputError
from embedding_backend.formats.pytorch.checkpoint import (
    TOP_LEVEL,
    WEIGHTS,
    Checkpoint,
    Key,
    choose,
    flat,
    unwrapped,
)
from embedding_backend.formats.pytorch.tensor import Tensor
from embedding_backend.formats.source import short_list

log = logging.getLogger(__name__)

# The name of each kind's first layer, and the modules directly under the model.
FIRST_LAYERS = {"torchrec": "dense_arch.model._mlp.0._linear.weight", "dlrm": "bot_l.0.weight"}
_MODULES = (
    *("sparse_arch", "dense_arch", "inter_arch", "over_arch"),
    *("emb_l", "v_W_l", "bot_l", "top_l"),
)
# Among several models, users' scripts rely on getting the one under these keys.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_ABOVE = "the wrapper's "  # before the name of a tensor of a module that wraps the model
# What training keeps in a state dict, and is no part of the model.
_TRAINING_STATE = re.compile(
    r"(\w+\.)?(opt|optim\w*|\w*scheduler|\w*step|epoch|iter\w*|(\w+_)?rng\w*|\w*loss(_fn)?"
    r"|criterion|metrics?)(\.|$)"
)
_TRAINING_SCALAR = re.compile(r"best_\w+|(\w+_)?(auc|auroc|acc|accuracy|lr|decay|steps|epochs?)")


@dataclass(frozen=True)
class Weights:
    """One model's tensors, named as its own state dict would name them."""

    kind: str  # as --from names it
    tensors: dict[str, Tensor]  # in the order in which they were saved
    modules: tuple[str, ...]  # the model's, in its own order, if the checkpoint lists them
    is_split: bool  # whether they were in several dicts


def holds_dlrm(checkpoint: Checkpoint) -> bool:
    return bool(_models(checkpoint))


def find_weights(checkpoint: Checkpoint, chosen: str | None) -> Weights:
    """Take the only model's weights, or the `chosen` one's, and say what that leaves out.

    Other tensors in the model's state dict come too, since its scores may depend on them.
    """
    models = _models(checkpoint)
    parts = _parts(checkpoint, models)
    contents = [_named(checkpoint, parts[prefix]) for prefix in models]
    if chosen is None and all(content == contents[0] for content in contents):
        prefix = next(iter(models))  # Any others are the same tensors under another name.
    elif chosen is None and (usual := _under_usual_keys(models)) is not None:
        prefix = usual
        log.warning(
            "warning: %s holds %d sets of weights: %s. Reading %s; --option %s=NAME chooses.",
            checkpoint.path,
            len(models),
            short_list((name or TOP_LEVEL for name in models), 30),
            prefix or "the top level",
            WEIGHTS,
        )
    else:
        prefix = choose(checkpoint.path, list(models), chosen)
    kind, first_layer = models[prefix]
    names = parts[prefix] | _saved_apart(parts, models)
    holders = {key[:-1] for key in names}
    in_torch = checkpoint.tensors[first_layer].is_torch
    left_out = []
    for key, tensor in checkpoint.tensors.items():
        owner = max((each for each in models if _is_under(key, each)), key=len, default=prefix)
        # Beside tensors, NumPy's arrays and other objects are bookkeeping.
        is_weights = tensor.is_torch if in_torch else tensor.is_weights
        if key in names or owner != prefix or not is_weights:
            continue
        name = _name_within(key, prefix)
        if key[:-1] in holders and not _is_training_state(name, tensor):
            names[key] = name
        elif not checkpoint.is_optimiser_state(key):
            left_out.append(flat(key))
    if prefix:
        log.info("Reading the weights under %s.", prefix)
    if left_out:
        log.info("Left out, as no part of the model: %s", short_list(left_out, 10))
    modules = (name for holder in holders for name in checkpoint.modules.get(holder, ()))
    return Weights(kind, _named(checkpoint, names), tuple(modules), len(holders) > 1)


def _split(key: Key) -> tuple[str, str] | None:
    """Divide a name into a prefix and the name within a DLRM, if it has one of a DLRM's modules."""
    parts = flat(key).split(".")
    place = next((place for place, part in enumerate(parts) if part in _MODULES), None)
    if place is None:
        return None
    return ".".join(parts[:place]), unwrapped(".".join(parts[place:]))


def _models(checkpoint: Checkpoint) -> dict[str, tuple[str, Key]]:
    """Return each model's kind and first layer, by its prefix."""
    kinds = {name: kind for kind, name in FIRST_LAYERS.items()}
    found = {
        split[0]: (kinds[split[1]], key)
        for key in checkpoint.tensors
        if (split := _split(key)) and split[1] in kinds
    }
    # Some optimisers keep their averages under the weights' own names.
    models = {p: model for p, model in found.items() if not checkpoint.is_optimiser_state(model[1])}
    return models or found


def _under_usual_keys(models: Mapping[str, tuple[str, Key]]) -> str | None:
    """Return the one model that is under the first of the usual keys, or else under no key."""
    holders = {prefix: first_layer[:-1] for prefix, (_, first_layer) in models.items()}
    for usual in _USUAL_KEYS:
        if inner := {prefix: keys[1:] for prefix, keys in holders.items() if keys[:1] == (usual,)}:
            holders = inner
    found = [prefix for prefix, keys in holders.items() if not keys]
    return found[0] if len(found) == 1 else None


def _parts(checkpoint: Checkpoint, models: Collection[str]) -> dict[str, dict[Key, str]]:
    """Group the tensors of a DLRM's modules by prefix, each with its name within the model."""
    parts: dict[str, dict[Key, str]] = {}
    for key, tensor in checkpoint.tensors.items():
        if not (split := _split(key)):
            continue
        prefix, name = split
        # A setting may have a module's name, as the list of sizes `args.dense_arch` does.
        is_weights = tensor.is_weights or name.endswith((".weight", ".bias"))
        if is_weights and (prefix in models or not checkpoint.is_optimiser_state(key)):
            parts.setdefault(prefix, {})[key] = name
    return parts


def _saved_apart(parts: Mapping[str, Mapping[Key, str]], models: Collection[str]) -> dict[Key, str]:
    """Find the dicts of modules that no other dict has, as when the tables are saved apart."""
    modules = {
        prefix: {name.partition(".")[0] for name in names.values()}
        for prefix, names in parts.items()
    }
    copies = Counter(module for held in modules.values() for module in held)
    found: dict[Key, str] = {}
    for prefix, held in modules.items():
        if prefix not in models and all(copies[module] == 1 for module in held):
            log.info("Reading %s from under %s.", short_list(sorted(held)), prefix or "no key")
            found |= parts[prefix]
    return found


def _named(checkpoint: Checkpoint, names: Mapping[Key, str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, tensor in checkpoint.tensors.items():
        if key in names and tensors.setdefault(names[key], tensor) != tensor:
            raise InputError(f"it holds {names[key]} twice, the second time as {flat(key)}")
    return tensors


def _name_within(key: Key, prefix: str) -> str:
    """Name a tensor as the model under `prefix` would."""
    if _is_under(key, prefix):
        return unwrapped(flat(key)[len(prefix) :].lstrip("."))
    return _ABOVE + unwrapped(key[-1])


def _is_under(key: Key, prefix: str) -> bool:
    return not prefix or flat(key).startswith(f"{prefix}.")


def _is_training_state(name: str, tensor: Tensor) -> bool:
    name = name.removeprefix(_ABOVE)
    is_counter = tensor.dtype.kind in "biu"
    if math.prod(tensor.shape) == 1 and (is_counter or _TRAINING_SCALAR.fullmatch(name)):
        return True
    return bool(_TRAINING_STATE.match(name))
