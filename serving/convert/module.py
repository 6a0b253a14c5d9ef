"""`convert_module`, which publishes a live torch module as a packed model or a named one."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import nn

from embedding_backend.base.errors import InputError
from embedding_backend.base.validation import checked
from embedding_backend.store.codecs import RowType
from serving.convert import pipeline
from serving.convert.modules.branches import Branch
from serving.convert.modules.call import ModuleCall, evaluating, first_line
from serving.convert.modules.named import convert_named, require_traceable
from serving.convert.modules.packed import PackedModule, read_packed
from serving.convert.modules.torchrec_tables import is_sharded, unwrapped
from serving.convert.named.summary import summary
from serving.convert.spec import GraphOutput, Spec, read_spec
from serving.repository.layout import Transform

log = logging.getLogger(__name__)

SignatureKind = Literal["named", "packed"]


@dataclass(frozen=True)
class ConvertedModule:
    """The version that `convert_module` published, and how to lay out a request for it."""

    folder: Path
    dense: tuple[str, ...] = ()  # the example's columns that make up a packed model's `dense`
    features: tuple[str, ...] = ()  # those that make up its `ids`
    signature: SignatureKind = "packed"


def convert_module(
    module: nn.Module,
    example: Any,
    repository: str | os.PathLike[str],
    name: str,
    signature: SignatureKind | None = None,
    spec: str | os.PathLike[str] | Spec | None = None,
    *,
    output: GraphOutput | None = None,
    transform: Transform = "none",
    dtype: str | None = None,
    allow_changed_inputs: bool = False,
) -> ConvertedModule:
    """Publish a module as the next version of REPO/NAME. The module is left as it was.

    `example` is a few rows of input: forward's one argument, or a tuple or dict of its arguments.
    A "named" model has the module's own inputs and outputs, and may have a `spec` file. With no
    `signature`, a module is "packed" if it can be. `dtype` is how rows are stored.

    The other options are for packed models:
    `output` is "logit" or "probability"; a module that ends in a sigmoid need not say.
    `transform` is applied to a request's dense values before they reach the module.
    `allow_changed_inputs` publishes even if requests would mean something else than they do now.
    """
    checked(signature, SignatureKind | None, "signature")
    checked(output, GraphOutput | None, "output")
    checked(transform, Transform, "transform")
    row_type: RowType | None = checked(dtype, RowType | None, "dtype")
    if not isinstance(module, nn.Module) or any(not p.is_cpu for p in module.parameters()):
        raise InputError("convert_module takes a torch.nn.Module on the CPU; call .cpu() first")
    if signature == "packed" and spec is not None:
        raise InputError('a spec is for signature="named"')
    reason = "that was asked for"
    if signature != "named":
        with evaluating(module):  # The tables are the module's own, until they are written.
            packed: PackedModule | None
            if signature == "packed":
                packed = read_packed(module, example, output, transform)
            else:
                packed, reason = _packed_if_right(module, example, spec, output, transform)
            if packed is not None:
                if signature is None:
                    log.warning(
                        '%s is packed, since it can be; signature="named" keeps its inputs.', name
                    )
                folder = pipeline.convert(
                    packed.source.with_dtype(row_type or "fp32"),
                    packed.spec,
                    Path(repository),
                    name,
                    allow_changed_inputs=allow_changed_inputs,
                ).folder
                features = tuple(feature.name for feature in packed.spec.features)
                return ConvertedModule(folder, packed.spec.dense_columns, features)

    if transform != "none":
        raise InputError(
            f"transform is for packed models, and {name} would be named, since {reason}. Apply "
            "the transform in the module"
        )
    if signature is None:
        log.warning("%s is named, since %s.", name, reason)
    if output == "logit":
        log.warning("warning: a named model returns what the module does, with no sigmoid added.")
    parsed = spec if isinstance(spec, Spec) else Spec() if spec is None else read_spec(Path(spec))
    with evaluating(module):
        named = convert_named(
            unwrapped(module),
            example,
            parsed,
            Path(repository),
            name,
            row_type,
            allow_changed_inputs=allow_changed_inputs,
        )
    log.warning("%s", "\n".join(summary(named)))
    return ConvertedModule(named.folder, signature="named")


def _packed_if_right(
    module: nn.Module, example: Any, spec: object, output: GraphOutput | None, transform: Transform
) -> tuple[PackedModule | None, str]:
    """Read a module as a packed model, or say why it must be named."""
    if spec is not None:
        return None, "it has a spec"
    if any(map(is_sharded, module.modules())):
        return None, "its tables are sharded"
    try:
        packed = read_packed(module, example, output, transform)
    except Exception as error:  # The module's own code may fail, as on NumPy arrays.
        cause = first_line(error).removeprefix("this module cannot be converted: ")
        return None, f"it cannot be packed: {cause.partition('. ')[0]}"
    if packed.reads_values:
        _refuse_a_branch(module, example)
    return packed, ""


def _refuse_a_branch(module: nn.Module, example: Any) -> None:
    """Refuse a branch on a number that `item()` gave, of which packing only warns."""
    try:
        call = ModuleCall(module, example if type(example) is tuple else (example,))
        require_traceable(call, call.example)
    except Branch:
        raise
    except InputError:
        return  # The values may only be logged.
