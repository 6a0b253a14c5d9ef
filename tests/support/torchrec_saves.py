"""Files as TorchRec and torchsnapshot save them, made with torch alone."""

import json
import sys
import types
import uuid
from collections import OrderedDict
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.states import SIZES, TABLE

TABLES = [TABLE.format(name) for name in SIZES]
# For each table, each shard's rank, corner and shape: by rows, by columns, and whole on one rank.
TWO_RANKS = {
    TABLE.format("user"): [(0, (0, 0), (17, 4)), (1, (17, 0), (13, 4))],
    TABLE.format("item"): [(1, (0, 0), (50, 2)), (0, (0, 2), (50, 2))],
    TABLE.format("country"): [(1, (0, 0), (5, 4))],
}
ONE_RANK = {TABLE.format(name): [(0, (0, 0), (rows, 4))] for name, rows in SIZES.items()}


def _piece(tensor, corner, shape):
    return tensor[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))].clone()


@contextmanager
def as_rank(rank, ranks):
    """Act as one rank of a job that has no other process, and no socket."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def sorted_state(state):
    """Sort a state dict as DistributedModelParallel does, which keeps its list of modules."""
    result = OrderedDict(sorted(state.items()))
    result._metadata = OrderedDict((key.rpartition(".")[0], {"version": 1}) for key in state)
    return result


def save_sharded(path, state, plan, rank):
    """Save what DistributedModelParallel's state_dict() is on one rank."""
    ranks = 1 + max(owner for shards in plan.values() for owner, *_ in shards)
    with as_rank(rank, ranks):
        sharded = {key: _sharded_tensor(state[key], plan[key], rank) for key in plan}
        torch.save(sorted_state(state | sharded), path)
    return path


def _sharded_tensor(tensor, shards, rank):
    places = [
        sharded_tensor.ShardMetadata(list(corner), list(shape), f"rank:{owner}/cpu")
        for owner, corner, shape in shards
    ]
    local = [
        sharded_tensor.Shard(_piece(tensor, corner, shape), place)
        for (owner, corner, shape), place in zip(shards, places, strict=True)
        if owner == rank
    ]
    properties = sharded_tensor.TensorProperties(tensor.dtype)
    whole = sharded_tensor.ShardedTensorMetadata(places, tensor.shape, properties)
    return sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(local, whole)


def save_snapshot(folder, state, plan=None):
    """Write what torchsnapshot.Snapshot.take(folder, {"model": model}) does."""
    plan = plan or {}
    ranks = 1 + max((owner for shards in plan.values() for owner, *_ in shards), default=0)
    (folder / "batched").mkdir(parents=True)
    manifest = {}

    def entry(rank, tensor):
        location = f"batched/{uuid.UUID(int=rank)}"
        with (folder / location).open("ab") as file:
            start = file.tell()
            size = file.write(tensor.contiguous().view(torch.uint8).numpy().tobytes())
        return {
            "type": "Tensor",
            "location": location,
            "serializer": "buffer_protocol",
            "dtype": str(tensor.dtype),
            "shape": list(tensor.shape),
            "replicated": False,
            "byte_range": [start, start + size],
        }

    for rank in range(ranks):
        manifest[f"{rank}/model"] = {"type": "OrderedDict", "keys": list(state)}
        for key, tensor in state.items():
            if key not in plan:
                manifest[f"{rank}/model/{key}"] = entry(rank, tensor)
                continue
            shards = [
                {"offsets": at, "sizes": shape, "tensor": entry(rank, _piece(tensor, at, shape))}
                for owner, at, shape in plan[key]
                if owner == rank
            ]
            manifest[f"{rank}/model/{key}"] = {"type": "ShardedTensor", "shards": shards}
    metadata = {"version": "0.1.0", "world_size": ranks, "manifest": manifest}
    (folder / ".snapshot_metadata").write_text(json.dumps(metadata))
    return folder


def quantise(rows, kind, alignment=16):
    """Return FBGEMM's bytes for some rows, and the values that those stand for."""
    rows, bits = rows.numpy(), int(kind.lstrip("intfp"))
    if kind.startswith("fp"):
        values = rows.astype(f"f{bits // 8}")
        data = values.view(np.uint8)
    else:
        bias = rows.min(axis=1, keepdims=True).astype(np.float16)
        scale = ((rows.max(axis=1, keepdims=True) - bias) / (2**bits - 1)).astype(np.float16)
        codes = np.rint((rows - bias) / scale).clip(0, 2**bits - 1).astype(np.uint8)
        values = codes * np.float32(scale) + np.float32(bias)
        shifted = codes.reshape(len(rows), -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
        data = np.hstack([scale.view(np.uint8), bias.view(np.uint8), shifted.sum(2, np.uint8)])
    padded = np.pad(data, ((0, 0), (0, -data.shape[1] % alignment)))
    return torch.tensor(padded), torch.tensor(values).float()


@contextmanager
def packed_tensors():
    """Give a function that wraps bytes as TorchRec's UInt4Tensor or UInt2Tensor, for torch.save."""
    module = types.ModuleType("torchrec.tensor_types")

    def wrap(data, bits):
        name = f"UInt{bits}Tensor"
        if name not in vars(module):
            members = {
                "__module__": module.__name__,
                "__torch_function__": torch._C._disabled_torch_function_impl,
                "__torch_dispatch__": classmethod(lambda *_: NotImplemented),
            }
            setattr(module, name, type(name, (torch.Tensor,), members))
        shape = (len(data), data.shape[1] * 8 // bits)
        tensor = torch.Tensor._make_wrapper_subclass(vars(module)[name], shape, dtype=torch.uint8)
        tensor.elem = data
        return tensor

    modules = {"torchrec": types.ModuleType("torchrec"), module.__name__: module}
    with mock.patch.dict(sys.modules, modules):
        yield wrap
