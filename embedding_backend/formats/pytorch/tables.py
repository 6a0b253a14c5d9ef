"""The tables in PyTorch's checkpoints, which are found by name as they are in safetensors."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats import named
from embedding_backend.formats.options import TABLES, FormatOptions
from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.pytorch import quantised
from embedding_backend.formats.pytorch.checkpoint import (
    WEIGHTS,
    Checkpoint,
    Key,
    choose,
    flat,
    unwrapped,
)
from embedding_backend.formats.pytorch.loading import (
    SUFFIXES,
    is_checkpoint_folder,
    is_torch_file,
    load,
)
from embedding_backend.formats.pytorch.tensor import Tensor
from embedding_backend.formats.source import Format, FoundTable, SourceTable
from embedding_backend.store.schema import MAX_WIDTH

_IN_COLLECTION = re.compile(r"(.+\.)?(embedding_bags|embeddings)\.[^.]+\.weight")
_SNAPSHOT_FOLDER = re.compile(r"\d+|batched|replicated|sharded|replicated_sharded")
_FOLDERS_ABOVE = 3  # A snapshot's files lie up to this far inside one of those.


def _checkpoint_paths(files: Sequence[Path]) -> list[Path]:
    """List the checkpoints among some files, where a sharded one is its folder."""
    if len(files) == 1 and files[0].suffix in SUFFIXES:
        return list(files)
    owners = {file.parent for file in files if file.suffix == ".distcp"} | {
        folder.parent
        for file in files
        for folder in file.parents[:_FOLDERS_ABOVE]
        if _SNAPSHOT_FOLDER.fullmatch(folder.name)
    }
    folders = sorted(filter(is_checkpoint_folder, owners))
    outside = (
        file
        for file in files
        if file.suffix in SUFFIXES or not any(map(file.is_relative_to, folders))
    )
    return [*folders, *filter(is_torch_file, outside)]


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    done: set[Path] = set()
    bare: dict[Path, dict[str, Tensor]] = {}  # by folder, the files that are one tensor each
    for path in _checkpoint_paths(files) or (files if len(files) == 1 else ()):
        if path.absolute() in done:
            continue
        checkpoint = load(path)
        done.update(checkpoint.files)
        if () in checkpoint.tensors:
            bare.setdefault(path.parent, {})[path.stem] = checkpoint.tensors[()]
        else:
            yield from _in_checkpoint(checkpoint, options)
    for folder, tensors in bare.items():
        companions = _companion_files(files[0]) if len(files) == 1 else {}
        yield from _among(tensors | companions, folder.absolute().name, options)


def _companion_files(path: Path) -> dict[str, Tensor]:
    """Find the files of ids and counts that go with a file of rows."""
    prefixes = {"", path.stem, named.stem(path.stem, named.ROW_NAMES)} - {None}
    return {
        other.stem: tensor
        for other in path.parent.glob(f"*{path.suffix}")
        if named.stem(other.stem, named.ID_NAMES + named.COUNT_NAMES) in prefixes
        and (tensor := load(other).tensors.get(()))
    }


def _in_checkpoint(checkpoint: Checkpoint, options: FormatOptions) -> Iterator[FoundTable]:
    default_name = checkpoint.path.absolute().stem
    tensors = dict(checkpoint.tensors)
    slots = {
        flat(key): tensors.pop(key) for key in filter(checkpoint.is_optimiser_state, [*tensors])
    }
    for name, tensor in slots.items():
        if tensor.is_matrix:
            yield FoundTable(name, partial(_direct_table, name, tensor), auxiliary=True)
    names = _short_names(checkpoint.path, tensors, options)
    saved_as = {name: flat(key) for key, name in names.items()}
    for table in _among({names[key]: tensors[key] for key in names}, default_name, options):
        yield replace(table, arrays=(*table.arrays, saved_as[table.arrays[0]]))


def _short_names(
    path: Path, tensors: Mapping[Key, Tensor], options: FormatOptions
) -> dict[Key, str]:
    """Name tensors as their own state dict does, and leave out the copies that were not chosen."""

    def short(key: Key) -> str:
        name = unwrapped(key[-1])
        return flat(key) if name.isdecimal() or named.stem(name, named.ROLES) == "" else name

    def repeated(keys: Sequence[Key]) -> list[Key]:
        uses = Counter(map(short, keys))
        return [key for key in keys if uses[short(key)] > 1]

    keys = list(tensors)
    matrices = [key for key in keys if _is_table(short(key), tensors[key])]
    given = options.text(WEIGHTS)
    copies = repeated(matrices)
    named_in_full = options.names(TABLES) and not {*options.names(TABLES)} - {*map(flat, matrices)}
    if given or (copies and not named_in_full):
        holders = list(dict.fromkeys(flat(key[:-1]) for key in (matrices if given else copies)))
        others = set(holders) - {choose(path, holders, given)}
        kept = {key for key in keys if flat(key[:-1]) not in others}
        # An average holds only parameters, so its tables' ids are beside the other copy.
        names = set(map(short, kept))
        kept |= {key for key in keys if len(tensors[key].shape) == 1 and short(key) not in names}
        keys = [key for key in keys if key in kept]
    ambiguous = set(repeated(keys))
    return {key: flat(key) if key in ambiguous else short(key) for key in keys}


def _is_table(name: str, tensor: Tensor) -> bool:
    """Tell whether a tensor is a table's rows, or would be if it could be read."""
    if tensor.fault and not tensor.shape:
        return name.endswith(("weight", "weights"))
    return tensor.is_matrix or (
        quantised.is_quantised(tensor) and bool(_IN_COLLECTION.fullmatch(name))
    )


def _among(
    tensors: Mapping[str, Tensor], default_name: str, options: FormatOptions
) -> Iterator[FoundTable]:
    # A quantised model's scales and its kernels' buffers are neither tables nor ids.
    arrays = {
        name: tensor.array(name)
        for name, tensor in tensors.items()
        if not name.endswith(quantised.SCALE_SUFFIXES) and ".tbes." not in name
    }
    for name, tensor in tensors.items():
        if _is_table(name, tensor) and not tensor.is_matrix:
            table = named.stem(name, named.ROW_NAMES) or default_name
            opener = partial(_quantised_table, table, name, tensors, options)
            yield FoundTable(table, opener, arrays=(name,))
    yield from named.find(arrays, default_name, options)


def _direct_table(name: str, tensor: Tensor) -> SourceTable:
    return table_of(name, [TablePart(tensor.array(name))])


def _quantised_table(
    table: str, name: str, tensors: Mapping[str, Tensor], options: FormatOptions
) -> SourceTable:
    tensor = tensors[name]
    tensor.check(name)
    width = options.integer("dim", 1, MAX_WIDTH)
    if width is None:
        raise InputError(
            f"{tensor.path}: {name} is quantised, and its padded rows do not record their width; "
            "give --option dim=N"
        )
    given = options.choice(quantised.OPTION, quantised.BITS)
    opened, _ = quantised.table(table, name, tensors, width, given)
    return opened


FORMAT = Format(
    title="PyTorch",
    expects="a floating-point [rows, width] tensor",
    recognises=lambda files: bool(_checkpoint_paths(files)),
    find=_find,
    options=(*named.OPTIONS, WEIGHTS, quantised.OPTION, "dim"),
)
