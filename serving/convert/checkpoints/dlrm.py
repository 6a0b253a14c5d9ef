"""The reader of a DLRM from any checkpoint that PyTorch or its libraries wrote."""

import logging
from collections.abc import Mapping

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import TABLES, FormatOptions
from embedding_backend.formats.pytorch import quantised
from embedding_backend.formats.pytorch.checkpoint import WEIGHTS, Checkpoint, flat
from embedding_backend.formats.source import short_list
from serving.convert.checkpoints.facebook import INTERACTIONS, read_facebook
from serving.convert.checkpoints.finding import find_weights, holds_dlrm
from serving.convert.checkpoints.torchrec import read_torchrec
from serving.convert.checkpoints.unsupported import refuse_unsupported, unknown_model
from serving.convert.source import Source

log = logging.getLogger(__name__)

_OPTIONS = {"torchrec": (WEIGHTS, quantised.OPTION), "dlrm": (WEIGHTS, "interaction")}


def read_dlrm(checkpoint: Checkpoint, kind: str | None, options: Mapping[str, object]) -> Source:
    """Read the model in a checkpoint. `kind` and `options` are --from and --option."""
    try:
        return _read(checkpoint, kind, options)
    except InputError as error:
        if str(checkpoint.path) in str(error):
            raise
        raise InputError(f"{checkpoint.path}: {error}") from None


def _read(checkpoint: Checkpoint, kind: str | None, options: Mapping[str, object]) -> Source:
    if not holds_dlrm(checkpoint):
        refuse_unsupported({flat(key): tensor for key, tensor in checkpoint.tensors.items()})
        raise InputError(unknown_model(checkpoint))
    if len(checkpoint.files) > 1:
        log.info("Joined the shards in %s.", short_list(checkpoint.files, 8))
    # A misspelt option is reported before the choice that it may have been meant to make.
    known = sorted({key for keys in _OPTIONS.values() for key in keys})
    state = find_weights(checkpoint, FormatOptions(options, known, kind or "DLRM").text(WEIGHTS))
    if kind not in (None, state.kind):
        raise InputError(f"it has the tensors of --from {state.kind}, not of --from {kind}")
    parsed = FormatOptions(options, _OPTIONS[state.kind], state.kind)
    refuse_unsupported(state.tensors)
    if state.kind == "dlrm":
        source = read_facebook(state, parsed.choice("interaction", INTERACTIONS))
    else:
        row_type = parsed.choice(quantised.OPTION, quantised.BITS)
        source = read_torchrec(state, checkpoint.keeps_order, row_type)
    return source.in_order(parsed.names(TABLES))
