"""An HTTP request for scores, which can be both sent and printed as a `curl` command."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from embedding_backend.base.arrays import Array
from serving.protocol import access
from serving.protocol.signature import json_inputs

_JSON_LENGTH = "Inference-Header-Content-Length"


@dataclass(frozen=True)
class HttpRequest:
    """A request in plain JSON, but for what JSON cannot carry: float16, NaN and infinity."""

    text: str
    binary: bytes  # follows the text
    binary_reply: bool

    @classmethod
    def of(cls, tensors: Mapping[str, Array], *, binary_reply: bool = False) -> Self:
        inputs, binary = json_inputs(tensors), b""
        for entry, array in zip(inputs, tensors.values(), strict=True):
            if array.dtype == np.float16 or (
                array.dtype.kind == "f" and not np.isfinite(array).all()
            ):
                del entry["data"]
                entry["parameters"] = {"binary_data_size": array.nbytes}
                binary += array.tobytes()
        request: dict[str, Any] = {"inputs": inputs}
        if binary_reply:
            request["parameters"] = {"binary_data_output": True}
        return cls(json.dumps(request, separators=(",", ":")), binary, binary_reply)

    @property
    def body(self) -> bytes:
        return self.text.encode() + self.binary

    @property
    def headers(self) -> dict[str, str]:
        return {_JSON_LENGTH: str(len(self.text))} if self.binary else {}

    def as_command(self, url: str) -> str:
        """Write it for a POSIX shell. An API key is named by its variable, and never shown."""
        if self.binary:
            octal = "".join(f"\\{byte:03o}" for byte in self.binary)
            header = f"{_JSON_LENGTH}: {len(self.text)}"
            command = shlex.join(["printf", f"%s{octal}", self.text]) + " | "
            command += shlex.join(["curl", url, "-H", header, "--data-binary", "@-"])
        else:
            command = shlex.join(["curl", url, "-d", self.text])
        if self.binary_reply:
            command += " --output -"
        if access.read_key(access.API_KEY):
            command += f' -H "{access.API_HEADER}: ${access.API_KEY}"'
        return command
