"""A trained DLRM, and the one safetensors file that holds it."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.base.files import atomic_write
from serving.training.dlrm import DenseNet, log1p_transform

FORMAT = "ctrserve-dlrm"
FORMAT_VERSION = 1

# One metadata entry holds everything: safetensors orders several at random, and the same seed
# should give the same bytes.
_METADATA_KEY = "ctrserve"
_SNIFF_BYTES = 4096


@dataclass(frozen=True)
class TrainedTable:
    """The admitted ids of one feature, in any order."""

    name: str
    ids: Int64s  # [n]
    rows: Floats  # [n, W]
    counts: Int64s  # [n] occurrences in the training log

    def lookup(self, ids: Int64s) -> Floats:
        """Return the rows [B, W] of ids [B], with zeros for an id that has no row."""
        if not len(self.ids):
            return np.zeros((len(ids), self.rows.shape[1]), np.float32)
        nearest = self._order.take(np.searchsorted(self.ids, ids, sorter=self._order), mode="clip")
        return np.where((self.ids[nearest] == ids)[:, None], self.rows[nearest], np.float32(0))

    @cached_property
    def _order(self) -> Int64s:
        return np.argsort(self.ids)


@dataclass(frozen=True)
class Checkpoint:
    """A trained DLRM: a table per feature, in order, and a net that takes log1p of the counts."""

    tables: tuple[TrainedTable, ...]
    net: DenseNet

    def predict(self, dense: Floats, ids: Int64s) -> Floats:
        """Compute click probabilities [B, 1] from raw dense values [B, D] and ids [B, F]."""
        columns = zip(self.tables, np.asarray(ids).T, strict=True)
        embeddings = np.concatenate([table.lookup(column) for table, column in columns], axis=1)
        with torch.no_grad():
            counts = log1p_transform(torch.from_numpy(np.array(dense, np.float32)))
            return torch.sigmoid(self.net(counts, torch.from_numpy(embeddings))).numpy()


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write `path` whole or not at all."""
    net = checkpoint.net
    tensors: dict[str, Array] = {f"net.{key}": w.numpy() for key, w in net.state_dict().items()}
    for table in checkpoint.tables:
        for part in ("ids", "rows", "counts"):
            tensors[f"tables.{table.name}.{part}"] = getattr(table, part)
    description = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "tables": [table.name for table in checkpoint.tables],
        "dense_features": net.dense_features,
        "bottom": net.bottom_sizes,
        "top": net.top_sizes,
    }
    data = safetensors.numpy.save(
        {key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()},
        {_METADATA_KEY: json.dumps(description)},
    )
    with atomic_write(path) as temporary:
        temporary.write_bytes(data)


def is_checkpoint(path: Path) -> bool:
    """Tell whether a file starts as a checkpoint does. It may still be truncated or too new."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SNIFF_BYTES)
    return start[8:9] == b"{" and FORMAT.encode() in start


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint into memory, refusing a foreign, newer or damaged file."""
    net, names = load_net(path)
    with safetensors.safe_open(path, framework="numpy") as file:
        tables = tuple(
            TrainedTable(name, *(file.get_tensor(key) for key in table_keys(name)))
            for name in names
        )
    return Checkpoint(tables, net)


def table_keys(name: str) -> tuple[str, ...]:
    """Name the tensors that hold a table's ids, rows and counts."""
    return tuple(f"tables.{name}.{part}" for part in ("ids", "rows", "counts"))


def load_net(path: Path) -> tuple[DenseNet, list[str]]:
    """Check a checkpoint, and read only its net and its tables' names."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not is_checkpoint(path):
        raise InputError(f"{path} is not a checkpoint written by `ctrserve train`")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            description = json.loads(file.metadata()[_METADATA_KEY])
            if (version := description["format_version"]) != FORMAT_VERSION:
                raise InputError(
                    f"{path} has checkpoint format version {version}, but this release reads "
                    f"version {FORMAT_VERSION}; upgrade ctrserve"
                )
            names = description["tables"]
            tensors = {key: file.get_tensor(key) for key in file.keys() if key.startswith("net.")}  # noqa: SIM118
            parts = {name: [file.get_slice(key) for key in table_keys(name)] for name in names}
        net = DenseNet(
            description["dense_features"], len(names), description["bottom"], description["top"]
        )
        net.load_state_dict(
            {key: torch.from_numpy(tensors[f"net.{key}"]) for key in net.state_dict()}
        )
        for name in names:
            _check_table(name, parts[name], net.width)
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is a truncated or damaged checkpoint ({cause})") from error
    return net.eval(), names


def _check_table(name: str, parts: list[Any], width: int) -> None:
    shapes = tuple(tuple(part.get_shape()) for part in parts)
    count = shapes[0][:1]
    if shapes != (count, (*count, width), count) or not count:
        raise ValueError(f"the ids, rows and counts of table {name} have shapes {shapes}")
    if [part.get_dtype() for part in parts] != ["I64", "F32", "I64"]:
        raise ValueError(f"table {name} is not int64 ids, float32 rows and int64 counts")
