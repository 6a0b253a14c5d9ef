"""TorchRec's sharded collections, and its managed collisions, which make a table hashed."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from embedding_backend.formats.source import SourceTable
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk, chunk_rows
from serving.convert.example import unsupported_module
from serving.convert.modules import jagged

_FREE_SLOT = torch.iinfo(torch.int64).max  # in a managed collision module's list of raw ids


def unwrapped(module: nn.Module) -> nn.Module:
    """Take off the wrappers that only spread a module over devices, or compile it."""
    wrapper = ("torchrec.distributed.model_parallel", "DistributedModelParallel")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    if _is_a(module, *wrapper):
        return unwrapped(module.module)  # type: ignore[arg-type]
    if _is_a(module, "torch._dynamo.eval_frame", "OptimizedModule"):
        return unwrapped(module._orig_mod)  # type: ignore[arg-type]
    return module


def is_sharded(module: nn.Module) -> bool:
    return _is_a(module, "torchrec.distributed.types", "ShardedModule")


@contextlib.contextmanager
def unsharded(module: nn.Module) -> Iterator[None]:
    """Put a plain collection with the same rows in place of each sharded one, for the block."""
    with contextlib.ExitStack() as stack:
        for name, part in module.named_children():
            if is_sharded(part):
                stack.enter_context(mock.patch.dict(module._modules, {name: _plain(name, part)}))
            else:
                stack.enter_context(unsharded(part))
        yield


def hashed_tables(module: nn.Module) -> dict[Tensor, SourceTable]:
    """Return the rows of each weight that is under managed collision, by their raw ids."""
    tables = {}
    for managed in _managed(module):
        collection = managed._embedding_module
        parts = getattr(collection, "embedding_bags", None) or collection.embeddings
        for name, mapper in _mappers(managed).items():
            if not _is_a(mapper, "torchrec.modules.mc_modules", "MCHManagedCollisionModule"):
                raise unsupported_module(
                    f"table {name} maps its ids with a {type(mapper).__name__}, and only "
                    "MCHManagedCollisionModule is served"
                )
            tables[parts[name].weight] = _hashed_table(name, parts[name].weight.detach(), mapper)
    return tables


@contextlib.contextmanager
def reading_raw_ids(module: nn.Module) -> Iterator[None]:
    """Make managed collections look up their ids unmapped, as `hashed_tables` are keyed."""
    with contextlib.ExitStack() as stack:
        for managed in _managed(module):
            stack.enter_context(mock.patch.dict(vars(managed), forward=partial(_unmapped, managed)))
        yield


def _is_a(value: object, library: str, kind: str) -> bool:
    """Test a value's class without importing it. No value has a class that is not loaded."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _managed(module: nn.Module) -> list[Any]:
    kind = ("torchrec.modules.mc_embedding_modules", "BaseManagedCollisionEmbeddingCollection")
    return [part for part in module.modules() if _is_a(part, *kind)]


def _mappers(managed: Any) -> Any:
    return managed._managed_collision_collection._managed_collision_modules


def _unmapped(managed: Any, features: Any, *_: Any, **__: Any) -> tuple[Any, None]:
    by_key = features.to_dict()
    hashed: dict[str, Any] = {}
    for config in managed._managed_collision_collection.embedding_configs():
        own = {name: by_key[name] for name in config.feature_names}
        hashed |= _mappers(managed)[config.name].preprocess(own)
    return managed._embedding_module(jagged.joined(hashed)), None


def _hashed_table(name: str, weight: Tensor, mapper: Any) -> SourceTable:
    """Join the raw ids to their rows. Any other id reads the last row, which is the default."""
    used = mapper._mch_sorted_raw_ids != _FREE_SLOT
    ids, slots = mapper._mch_sorted_raw_ids[used], mapper._mch_remapped_ids_mapping[used]
    width, default = weight.shape[1], tuple(weight[-1].tolist())
    step = chunk_rows(width)
    chunks = (
        Chunk(weight[slots[n : n + step]].float().numpy(), ids[n : n + step].numpy())
        for n in range(0, len(ids), step)
    )
    return SourceTable(Table(name, width, True, len(ids), default=default), chunks, name)


def _plain(name: str, sharded: Any) -> nn.Module:
    """Build the collection that was sharded. A table in one shard is not copied."""
    import torchrec

    plain: nn.Module
    meta = torch.device("meta")
    if _is_a(sharded, "torchrec.distributed.embeddingbag", "ShardedEmbeddingBagCollection"):
        configs, is_weighted = sharded._embedding_bag_configs, sharded._is_weighted
        plain = torchrec.EmbeddingBagCollection(configs, is_weighted, meta)
    elif _is_a(sharded, "torchrec.distributed.embedding", "ShardedEmbeddingCollection"):
        plain = torchrec.EmbeddingCollection(
            sharded._embedding_configs, meta, sharded._need_indices
        )
    else:
        raise unsupported_module(f"{name} is a {type(sharded).__name__}. {_LOAD_UNSHARDED}")
    state = {key: _whole(f"{name}.{key}", value) for key, value in sharded.state_dict().items()}
    plain.load_state_dict(state, assign=True)
    return plain.eval()


_LOAD_UNSHARDED = "Load its checkpoint into the unsharded module on the CPU, and convert that"


def _whole(name: str, weight: Any) -> Tensor:
    if not hasattr(weight, "local_shards"):
        return torch.as_tensor(weight).detach().cpu()
    shards = weight.local_shards()
    if sum(shard.tensor.numel() for shard in shards) != weight.size().numel():
        raise unsupported_module(f"other ranks hold parts of {name}. {_LOAD_UNSHARDED}")
    if len(shards) == 1:
        return torch.as_tensor(shards[0].tensor).detach().cpu()
    whole = torch.empty(weight.size(), dtype=weight.dtype)
    for shard in shards:
        (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.tensor.shape
        whole[row : row + rows, column : column + columns] = shard.tensor
    return whole
