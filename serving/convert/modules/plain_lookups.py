"""torch's lookups, rewritten as a Gather and the steps that follow it.

torch exports an EmbeddingBag as a loop, fails on its `padding_idx`, and drops `max_norm`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from serving.scoring.onnx_cpu import OFFSETS_CHECK

_LOOKUPS: tuple[Callable[..., Any], ...] = (functional.embedding, functional.embedding_bag)
_RENORM_EPSILON = 1e-7  # as in torch
_OWN_DOMAIN = "ctrserve"  # of the operator that marks a check of offsets in an export


class WeightsKept(TorchFunctionMode):
    """A mode in which torch's own lookups apply `max_norm` to a copy of the rows that they read."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _LOOKUPS or (given := _bound(func, args, kwargs))["max_norm"] is None:
            return func(*args, **kwargs or {})
        weight, padding = given["weight"], given["padding_idx"]
        ids, given["input"] = given["input"].unique(return_inverse=True)
        given["weight"] = torch.embedding(weight, ids)
        if padding is not None:
            places = torch.where(ids == padding % len(weight))[0].tolist()
            given["padding_idx"] = places[0] if places else None
        return func(**given)


class PlainLookups(TorchFunctionMode):
    """A mode in which every lookup reads unpooled rows.

    `norms` lists the `max_norm` and `norm_type` of each lookup that had them, by weight.
    """

    def __init__(self) -> None:
        super().__init__()
        self.norms: dict[Tensor, list[tuple[float, float] | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _LOOKUPS:
            return func(*args, **kwargs or {})
        given = _bound(func, args, kwargs)
        ids, weight = given["input"], given["weight"]
        norm = None if given["max_norm"] is None else (given["max_norm"], given["norm_type"])
        self.norms.setdefault(weight, []).append(norm)
        rows = _AnyIdLookup.apply(weight, ids)  # type: ignore[no-untyped-call]
        if norm is not None:
            rows = _within_norm(rows, *norm)
        if func is functional.embedding:  # It reads its padding row like any other.
            return rows
        values = rows.float() if rows.dtype == torch.float16 else rows  # as torch sums them
        if given["per_sample_weights"] is not None:
            values = values * given["per_sample_weights"].unsqueeze(-1).to(values.dtype)
        counted = None
        if (padding := given["padding_idx"]) is not None:
            counted = (ids != padding % weight.size(0)).unsqueeze(-1)
        if ids.dim() == 2:
            return _pool_matrix(values, counted, given["mode"]).to(rows.dtype)
        offsets = given["offsets"].long()
        if not given["include_last_offset"]:
            offsets = torch.cat([offsets, offsets.new_ones(1) * ids.size(0)])
        return _pool_flat(values, counted, given["mode"], offsets).to(rows.dtype)


class _AnyIdLookup(torch.autograd.Function):
    """A lookup that is exported as a Gather, and that can be traced on a hashed table's raw ids."""

    @staticmethod
    def forward(_: Any, weight: Tensor, ids: Tensor) -> Tensor:
        return torch.embedding(weight, ids % weight.size(0))

    @staticmethod
    def symbolic(graph: Any, weight: Any, ids: Any) -> Any:
        return graph.op("Gather", weight, ids)


def checked_offsets(offsets: Tensor, count: Any) -> Tensor:
    """Return offsets that rise from 0 to `count`. On any others, the graph fails."""
    faults = (offsets[1:] < offsets[:-1]).sum() + (offsets[:1] != 0).sum()
    faults = faults + (offsets[-1:] != count).sum()
    zero = torch.zeros(1, dtype=offsets.dtype)
    checked: Tensor = offsets + _OffsetsCheck.apply(zero, faults.reshape(1))  # type: ignore[no-untyped-call]
    return checked


class _OffsetsCheck(torch.autograd.Function):
    """A read of one zero, which is out of bounds unless the number of faults is 0."""

    @staticmethod
    def forward(_: Any, zero: Tensor, faults: Tensor) -> Tensor:
        return zero.index_select(0, faults)

    @staticmethod
    def symbolic(graph: Any, zero: Any, faults: Any) -> Any:
        return graph.op(f"{_OWN_DOMAIN}::Gather", zero, faults).setType(zero.type())


def name_offsets_checks(model: onnx.ModelProto) -> None:
    """Make each check of offsets a plain Gather, whose name tells the scorer why it failed."""
    for number, node in enumerate(model.graph.node):
        if node.domain == _OWN_DOMAIN:
            node.domain, node.name = "", f"{OFFSETS_CHECK}_{number}"
    imports = [opset for opset in model.opset_import if opset.domain != _OWN_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(imports)


def _bound(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    arguments = inspect.signature(func).bind(*args, **kwargs or {})
    arguments.apply_defaults()
    return dict(arguments.arguments)


def _within_norm(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    values = rows.float()
    norms: Tensor = torch.linalg.vector_norm(values, norm_type, dim=-1, keepdim=True)
    scaled = values * (max_norm / (norms + _RENORM_EPSILON))
    return torch.where(norms > max_norm, scaled, values).to(rows.dtype)


def _pool_matrix(rows: Tensor, counted: Tensor | None, mode: str) -> Tensor:
    """Pool [bags, ids, width]. A bag in which no id is counted gives zeros."""
    if counted is None:
        return rows.amax(1) if mode == "max" else rows.mean(1) if mode == "mean" else rows.sum(1)
    counts = counted.to(rows.dtype).sum(1)
    if mode == "max":
        return rows.masked_fill(~counted, -torch.inf).amax(1).masked_fill(counts == 0, 0)
    sums = rows.masked_fill(~counted, 0).sum(1)
    return sums / counts.clamp(min=1) if mode == "mean" else sums


def _pool_flat(rows: Tensor, counted: Tensor | None, mode: str, offsets: Tensor) -> Tensor:
    """Pool [ids, width] into the bags between some offsets, of which the last is the end."""
    ends = checked_offsets(offsets, rows.size(0))[1:]
    ending_here = ends.new_zeros(rows.size(0) + 1).scatter_add(0, ends, torch.ones_like(ends))
    bags = ending_here.cumsum(0)[:-1].unsqueeze(1)  # of each id
    zeros = rows.new_zeros(ends.size(0), rows.size(1))
    if counted is not None:
        rows = rows.masked_fill(~counted, -torch.inf if mode == "max" else 0)
    if mode == "sum":
        return zeros.scatter_add(0, bags.expand_as(rows), rows)
    ones = torch.ones_like(bags) if counted is None else counted
    counts = zeros[:, :1].scatter_add(0, bags, ones.to(rows.dtype))
    if mode == "mean":
        return zeros.scatter_add(0, bags.expand_as(rows), rows) / counts.clamp(min=1)
    largest = (zeros - torch.inf).scatter_reduce(0, bags.expand_as(rows), rows, "amax")
    return largest.masked_fill(counts == 0, 0)
