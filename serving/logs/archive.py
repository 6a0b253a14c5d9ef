"""An .npz file, which holds an array for each of a named model's tensors."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def array_names(path: Path) -> list[str]:
    with _opened(path) as arrays:
        return arrays.files


def read_array(path: Path, name: str) -> Array:
    with _opened(path) as arrays:
        try:
            return np.asarray(arrays[name])
        except ValueError as error:
            raise InputError(
                f"{path}: {name} must be an array of numbers or of str, not of objects: {error}"
            ) from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged, or is not an .npz file: {error}") from error
