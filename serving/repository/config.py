"""config.pbtxt: written once per model, and the user's to edit afterwards."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from embedding_backend.base.errors import FormatError
from embedding_backend.store.schema import Schema
from serving.protocol.options import ModelOptions
from serving.protocol.settings import DEFAULTED, MAX_ROWS
from serving.repository.layout import ModelInfo


def model_config(info: ModelInfo, schema: Schema) -> str:
    """The config's text. It holds only numbers and fixed words: no user's text, not even NAME."""
    features = len(schema.features)
    inputs = [_input("ids", "INT64", -1, optional=False), _input("lengths", "INT32", features)]
    if info.dense_features:
        inputs.insert(0, _input("dense", "FP32", info.dense_features, optional=info.shared_dense))
    if info.shared_dense:
        inputs.append(_input("shared_dense", "FP32", -1))
    if info.shared_features:
        inputs += [_input("shared_ids", "INT64", -1), _input("shared_lengths", "INT32", -1)]
        inputs.append(_input("own_lengths", "INT32", features - len(info.shared_features)))
    width = 1 if info.output == "score" else schema.width
    separator = ",\n  "
    return f"""\
backend: "python"
# The most rows in a request, and in a joined batch.
max_batch_size: {MAX_ROWS}
input [
  {separator.join(inputs)}
]
output [
  {{ name: "{info.output}" data_type: TYPE_FP32 dims: [ {width} ] }},
  {{ name: "delta" data_type: TYPE_INT32 dims: [ 1 ] }}
]
# Requests that queue while a batch runs are joined into the next one; none waits for company.
dynamic_batching {{ }}
parameters {{ key: "max_ids_per_row" value {{ string_value: "{ModelOptions.max_ids_per_row}" }} }}
"""


def _input(name: str, kind: str, columns: int, *, optional: bool = True) -> str:
    flags = " allow_ragged_batch: true" * (columns < 0) + " optional: true" * optional
    return f'{{ name: "{name}" data_type: TYPE_{kind} dims: [ {columns} ]{flags} }}'


def read_config(path: Path) -> str:
    """A config's text, checked to parse."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        parse_config(text)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise FormatError(f"{path} is not a valid Triton config: {error}") from error
    return text


def parse_config(text: str) -> Any:
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def signature(text: str) -> str:
    """A config's tensors, such as `dense FP32 [13], ids INT64 [-1]`."""
    config = parse_config(text)
    return ", ".join(
        f"{tensor.name} {model_config_pb2.DataType.Name(tensor.data_type)[5:]} {list(tensor.dims)}"
        for group in (config.input, config.output)
        for tensor in sorted(group, key=lambda tensor: tensor.name)
        if tensor.name != DEFAULTED  # the user's to add
    )
