"""The reader of torch.save files, which finds tensors at any depth and joins the ranks' files."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedding_backend.base.errors import InputError
from embedding_backend.formats.pytorch.archive import read_file, starts_as_torch_file
from embedding_backend.formats.pytorch.checkpoint import Checkpoint, Key
from embedding_backend.formats.pytorch.pickles import StandIn, mapping
from embedding_backend.formats.pytorch.rebuild import opaque, rebuild
from embedding_backend.formats.pytorch.tensor import Tensor
from embedding_backend.formats.source import natural_key

_DEEPEST = 100  # Linked bookkeeping can go on and on, and no weights lie this deep.
_OTHER_RANKS = (
    "has shards on other ranks, whose files were not found. Put every rank's file in one folder, "
    "with names that differ only in the rank's number, or save the model with "
    "torch.distributed.checkpoint.save"
)


def load_file(path: Path) -> Checkpoint:
    """List a file's tensors. If it is one rank's, the other ranks' files are joined to it."""
    checkpoint = _load_one(path)
    lacking = [key for key, tensor in checkpoint.tensors.items() if tensor.lacks_shards]
    if not lacking:
        return checkpoint
    damage = []
    for files in _numbered_like(path):
        joined, errors = _joined(checkpoint, files)
        if not any(joined.tensors[key].lacks_shards for key in lacking):
            return joined
        damage += errors  # It does no harm if the number is the step's, and not the rank's.
    if damage:
        raise damage[0]
    partial = {key: replace(checkpoint.tensors[key], fault=_OTHER_RANKS) for key in lacking}
    return replace(checkpoint, tensors={**checkpoint.tensors, **partial})


def _numbered_like(path: Path) -> Iterator[list[Path]]:
    """For each number in a file's name or its folder's, list the files that differ only in it."""
    root = path.absolute().parent.parent
    name = path.absolute().relative_to(root).as_posix()
    for number in reversed(list(re.finditer(r"\d+", name))):
        before, after = name[: number.start()], name[number.end() :]
        pattern = re.compile(rf"{re.escape(before)}\d+{re.escape(after)}")
        if "/" in before:
            near = path.absolute().parent.iterdir()
        else:
            near = (folder / path.name for folder in root.iterdir())
        files = (file for file in near if pattern.fullmatch(file.relative_to(root).as_posix()))
        yield sorted(filter(Path.is_file, files), key=natural_key)


def _joined(first: Checkpoint, files: list[Path]) -> tuple[Checkpoint, list[InputError]]:
    """Join the files that can be read, and return the errors from the others too."""
    tensors = dict(first.tensors)
    errors = []
    for file in files:
        if file == first.path.absolute() or not starts_as_torch_file(file):
            continue
        try:
            other = _load_one(file).tensors
        except InputError as error:
            errors.append(error)
            continue
        tensors |= {key: tensors[key].merged(other[key]) for key in tensors.keys() & other.keys()}
    return replace(first, tensors=tensors, files=tuple(files)), errors


def _load_one(path: Path) -> Checkpoint:
    content = read_file(path)
    tensors: dict[Key, Tensor] = {}
    modules: dict[Key, tuple[str, ...]] = {}
    optimisers: set[Key] = set()
    seen: set[int] = set()

    def visit(key: Key, value: Any) -> None:
        if tensor := rebuild(path, value):
            tensors[key] = tensor
            return
        if not isinstance(value, dict | list | tuple | StandIn) or len(key) > _DEEPEST:
            return
        children = _children(value)
        # A dict may be under two keys, or inside itself. Only its own tensors are listed again.
        is_repeat = id(value) in seen
        seen.add(id(value))
        if "state" in children and "param_groups" in children:
            optimisers.add(key)
        before = len(tensors)
        for name, child in children.items():
            if not is_repeat:
                visit((*key, name), child)
            elif tensor := rebuild(path, child):
                tensors[(*key, name)] = tensor
        if isinstance(value, StandIn):
            if listed := mapping(value.attributes.get("_metadata")):
                modules[key] = tuple(map(str, listed))
            if key and len(tensors) == before and not value.name.startswith("collections."):
                tensors[key] = opaque(path, value)

    visit((), content)
    return Checkpoint(
        path,
        tensors,
        files=(path.absolute(),),
        top_keys=tuple(map(_name, mapping(content))),
        optimisers=frozenset(optimisers),
        modules=modules,
    )


def _children(value: Any) -> dict[str, Any]:
    """Return what a container or an object holds, by name.

    The arguments of a function are left out, since it might have done anything with them.
    """
    if isinstance(value, list | tuple):
        return {str(place): item for place, item in enumerate(value)}
    items = mapping(value)
    if isinstance(value, StandIn) and not items:
        if "_modules" in value.attributes:
            return dict(_module_state(value, ()))
        fields = [] if value.is_result else value.arguments  # as a named tuple's are
        items = value.attributes or dict(enumerate(value.elements or fields))
    return {_name(key): item for key, item in items.items()}


def _module_state(module: StandIn, above: tuple[StandIn, ...]) -> Iterator[tuple[str, Any]]:
    """List a pickled torch module's parameters and buffers, as its state_dict() would."""
    attributes = module.attributes
    unsaved = attributes.get("_non_persistent_buffers_set")
    if isinstance(unsaved, StandIn) and unsaved.arguments:  # a set, before protocol 4
        unsaved = unsaved.arguments[0]
    for group in ("_parameters", "_buffers"):
        for name, value in mapping(attributes.get(group)).items():
            if not (isinstance(unsaved, set | list) and name in unsaved):
                yield _name(name), value
    for name, child in mapping(attributes.get("_modules")).items():
        if isinstance(child, StandIn) and child not in above and len(above) < _DEEPEST:
            inside = _module_state(child, (*above, module))
            yield from ((f"{_name(name)}.{key}", value) for key, value in inside)


def _name(key: Any) -> str:
    if isinstance(key, StandIn):  # such as an enum's member, or a tensor
        plain = [item for item in key.arguments if isinstance(item, str | int)]
        return str(plain[0]) if plain else key.short_name
    return str(key)
