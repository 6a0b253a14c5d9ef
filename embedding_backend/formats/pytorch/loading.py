"""The choice of a reader for a file or a folder that PyTorch or its libraries wrote."""

import re
from dataclasses import replace
from pathlib import Path

from embedding_backend.formats.pytorch import dcp, saved, snapshot
from embedding_backend.formats.pytorch.archive import starts_as_torch_file
from embedding_backend.formats.pytorch.checkpoint import Checkpoint, Key
from embedding_backend.formats.pytorch.tensor import File, Tensor, View, row_major, whole
from embedding_backend.formats.safetensors import read_layout, sibling_files

SUFFIXES = (".pt", ".pth")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_torch_file(path: Path) -> bool:
    """Tell whether a file is named or starts as torch.save's are. An .npz is a zip archive too."""
    if not path.is_file() or path.suffix in (".npz", ".distcp"):
        return False
    return path.suffix in SUFFIXES or starts_as_torch_file(path)


def is_checkpoint_folder(path: Path) -> bool:
    """Tell whether a folder is one checkpoint, even if a copy has lost its hidden metadata."""
    return path.is_dir() and (_is_dcp(path) or _is_snapshot(path))


def load(path: Path) -> Checkpoint:
    """List the tensors of a torch.save or safetensors file, or of a checkpoint's folder."""
    if path.is_dir():
        return snapshot.load_folder(path) if _is_snapshot(path) else dcp.load_folder(path)
    files = sibling_files(path)
    if path.suffix == ".safetensors":
        found = {key: tensor for file in files for key, tensor in _safetensors(file).items()}
        return Checkpoint(path, found, tuple(map(Path.absolute, files)), keeps_order=False)
    first, *others = map(saved.load_file, files)
    tensors = {key: tensor for part in (first, *others) for key, tensor in part.tensors.items()}
    every_file = tuple(file for part in (first, *others) for file in part.files)
    return replace(first, path=path, tensors=tensors, files=every_file)


def _safetensors(path: Path) -> dict[Key, Tensor]:
    file = File.at(path)
    return {
        (name,): whole(path, dtype, shape, View(file, span.offset, dtype, shape, row_major(shape)))
        for name, (dtype, shape, span) in read_layout(path).items()
    }


def _is_dcp(folder: Path) -> bool:
    return (folder / dcp.METADATA).is_file() or any(folder.glob("*.distcp"))


def _is_snapshot(folder: Path) -> bool:
    batches = (_UUID.fullmatch(file.name) for file in folder.glob("batched/*"))
    return (folder / snapshot.METADATA).is_file() or any(batches)
