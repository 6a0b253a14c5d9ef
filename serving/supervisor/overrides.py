"""What the supervisor changes in its own copy of a model's config."""

import contextlib
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from embedding_backend.base.errors import FormatError, InputError
from serving.protocol.named import NamedSignature, defaulted_output
from serving.protocol.options import reply_rows
from serving.protocol.packed import EMBEDDINGS
from serving.protocol.settings import Settings
from serving.protocol.signature import ANY_SIZE
from serving.repository.config import config_signature, parameters_in, parse_config


def with_overrides(text: str, versions: list[int], settings: Settings, *, gpu: bool) -> str:
    """Apply the supervisor's choices to a config's text."""
    config = parse_config(text)
    config.version_policy.specific.versions[:] = sorted(versions)
    for key, value in settings.parameters.items():
        config.parameters[key].string_value = value
    parameters = parameters_in(config)
    outputs = config_signature(text).outputs
    _place_instances(config, settings, gpu=gpu)
    with contextlib.suppress(InputError, FormatError):  # The backend reports a bad parameter.
        named = NamedSignature.from_parameters(parameters)
        defaulted, spec = defaulted_output(parameters)
        if parameters.get("on_outage") == "default" and defaulted not in outputs:
            text_format.Merge(f"output {spec.config_entry(defaulted)}", config)
        if named is not None:
            _limit_joining(config, reply_rows(named.reply_row_bytes, parameters))
        elif EMBEDDINGS in outputs:
            _limit_joining(config, reply_rows(outputs[EMBEDDINGS].row_bytes, parameters))
    if config.max_batch_size:
        _let_empty_requests_through(config)
    return text_format.MessageToString(config)


def _place_instances(config: Any, settings: Settings, *, gpu: bool) -> None:
    """Put the instances on the CPU or on GPUs. On GPUs, their number is per GPU.

    A group that lists no GPU runs on every one.
    """
    kinds, instances = model_config_pb2.ModelInstanceGroup, settings.instances
    _, _, only_gpu = settings.device.partition(":")
    if instances is not None:
        del config.instance_group[1:]
    for group in config.instance_group or [config.instance_group.add()]:
        group.kind = kinds.KIND_GPU if gpu else kinds.KIND_CPU
        group.count = instances or group.count or 1
        if not gpu:
            del group.gpus[:]
        elif only_gpu:
            group.gpus[:] = [int(only_gpu)]


def _let_empty_requests_through(config: Any) -> None:
    """Make a request with no rows reach the backend, which refuses it.

    Triton leaves out a batch axis of 0, so [0, 0] becomes [0]. Its Python backend takes the first
    size of an input for the number of rows, and never answers if that is 0. A `reshape` puts an
    axis of 1 there instead, which callers do not see and the backend removes.
    """
    for tensor in config.input:
        if tensor.dims[:1] == [ANY_SIZE]:
            tensor.reshape.shape[:] = [1, *tensor.dims]


def _limit_joining(config: Any, rows: int) -> None:
    """Bound a joined batch, since all its replies are in shared memory at once.

    Triton adds at most one request to a batch beyond so many rows.
    """
    if rows < config.max_batch_size and config.HasField("dynamic_batching"):
        preferred = config.dynamic_batching.preferred_batch_size
        preferred[:] = [size for size in preferred if size <= rows] or [rows]
