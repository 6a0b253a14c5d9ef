"""A model's config.pbtxt, which is written once and is the user's to edit afterwards."""

from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from embedding_backend.base.errors import FormatError
from serving.protocol.options import ModelOptions
from serving.protocol.settings import MAX_ROWS
from serving.protocol.signature import ANY_SIZE, Signature


def model_config(signature: Signature) -> str:
    """Write a new model's config."""
    inputs = [
        spec.config_entry(name, ragged=signature.batched and ANY_SIZE in spec.shape)
        for name, spec in signature.inputs.items()
    ]
    outputs = [spec.config_entry(name) for name, spec in signature.outputs.items()]
    separator = ",\n  "
    tensors = f"""\
input [
  {separator.join(inputs)}
]
output [
  {separator.join(outputs)}
]"""
    if not signature.batched:
        return f"""\
backend: "python"
# This model takes exactly these shapes, and its requests are never joined.
max_batch_size: 0
{tensors}
"""
    return f"""\
backend: "python"
# The most rows in a request, and in a joined batch.
max_batch_size: {MAX_ROWS}
{tensors}
# Requests that queue while a batch runs are joined into the next one, with no added delay.
dynamic_batching {{ }}
parameters {{ key: "max_ids_per_row" value {{ string_value: "{ModelOptions.max_ids_per_row}" }} }}
"""


def read_config(path: Path) -> str:
    """Read a config's text, and check that it parses."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        parse_config(text)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise FormatError(f"{path} is not a valid Triton config: {error}") from error
    return text


def parse_config(text: str) -> Any:
    """Parse a config's text into Triton's `ModelConfig` message."""
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def parameters_in(config: Any) -> dict[str, str]:
    """Return the parameters of a parsed config."""
    return {key: value.string_value for key, value in config.parameters.items()}


def read_parameters(path: Path) -> dict[str, str]:
    """Read a config's parameters. There are none if the file is absent."""
    return parameters_in(parse_config(read_config(path))) if path.is_file() else {}


def config_signature(text: str) -> Signature:
    """Read the signature that a config's text declares."""
    config = json_format.MessageToDict(parse_config(text), preserving_proto_field_name=True)
    return Signature.from_config(config)
