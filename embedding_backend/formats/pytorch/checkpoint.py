"""A checkpoint's tensors by where they are nested, and the rules for reading those names."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats import named
from embedding_backend.formats.pytorch.quantised import SCALE_SUFFIXES
from embedding_backend.formats.pytorch.tensor import Tensor
from embedding_backend.formats.source import short_list

WEIGHTS = "weights"  # the option that chooses among several sets of weights
TOP_LEVEL = "."  # as that option's value: the weights that are under no key

# The keys of the containers around a tensor, and then its own. The last may have dots in it.
Key = tuple[str, ...]

# What DDP, torch.compile, AveragedModel, FSDP, TorchRec and Lightning call the module they wrap.
_WRAPPER = re.compile(r"module|_orig_mod|_(\w+_wrapped|forward|original|fpw)_module")
_OPTIMISER = re.compile(
    r"(?i)(\w+_)?(opt|optims?|optimi[sz]ers?)(_?states?(_dicts?)?|_?\d+|_dense|_sparse)?"
)
_OPTIMISER_SLOT = re.compile(r"(max_)?exp_avg(_sq)?|momentum(\d|_buffer)|square_avg")
_TABLE_PARTS = {*named.ROLES, *(f"weight{suffix}" for suffix in SCALE_SUFFIXES)}


@dataclass(frozen=True)
class Checkpoint:
    """What a file or a folder holds, in the order in which it was saved."""

    path: Path
    tensors: Mapping[Key, Tensor]
    files: tuple[Path, ...] = ()  # each rank's, if they saved one each
    keeps_order: bool = True  # false if the format loses the order of a state dict's keys
    top_keys: tuple[str, ...] = ()  # for messages
    optimisers: frozenset[Key] = frozenset()  # the containers that are shaped as their state is
    # The modules that each state dict lists in its `_metadata`, in the model's order.
    modules: Mapping[Key, tuple[str, ...]] = field(default_factory=dict)

    def is_optimiser_state(self, key: Key) -> bool:
        *parts, last = flat(key).split(".")
        if last in _TABLE_PARTS and "." in key[-1]:
            parts.pop()  # A table may be called `email_opt`.
        return (
            any(map(_OPTIMISER.fullmatch, parts))
            or bool(_OPTIMISER_SLOT.fullmatch(last))
            or any(key[:length] in self.optimisers for length in range(len(key)))
        )


def flat(key: Key) -> str:
    return ".".join(key)


def unwrapped(name: str) -> str:
    """Take the wrappers out of a tensor's name, unless a table itself is called `module`."""
    parts = name.split(".")

    def is_table(place: int) -> bool:
        in_collection = place == 0 or parts[place - 1] in ("embedding_bags", "embeddings")
        return parts[place] == "module" and place == len(parts) - 2 and in_collection

    kept = (part for n, part in enumerate(parts) if not _WRAPPER.fullmatch(part) or is_table(n))
    return ".".join(kept) or name


def choose(path: Path, candidates: Sequence[str], given: str | None) -> str:
    """Return the one set of weights that the option `weights` means.

    A candidate is the start of its tensors' names. The option may give any telling part of it.
    """
    matches: Collection[str] = candidates
    if given is not None:
        wanted = given.strip(".")
        exact = [name for name in candidates if name == wanted]
        matches = exact or [name for name in candidates if f".{wanted}." in f".{name}."]
    if len(matches) == 1:
        return next(iter(matches))
    listing = short_list((name or f"{TOP_LEVEL} (the top level)" for name in candidates), 30)
    if given is None:
        raise InputError(
            f"{path} holds {len(candidates)} sets of weights: {listing}. Choose one with "
            f"--option {WEIGHTS}=NAME"
        )
    fits = "fits several" if matches else "fits none"
    raise InputError(f"--option {WEIGHTS}={given} {fits} of the weights in {path}: {listing}")
