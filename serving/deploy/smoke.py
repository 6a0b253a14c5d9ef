"""Score one row on every model of a server, over HTTP and gRPC, and print the request."""

import argparse
import json
import sys
import time
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error
from serving.client import TIMEOUT_SECONDS, Client
from serving.deploy.calls import call, model_route
from serving.deploy.curl import HttpRequest
from serving.protocol import packed
from serving.protocol.named import NamedSignature, Tensors, take_rows
from serving.protocol.settings import config_parameters
from serving.protocol.signature import Signature

_TOLERANCE = 1e-3  # the two requests may reach different pods, and so different hardware
_RETRY_SECONDS = 1


def served_models(http: str, wait_seconds: int) -> list[str]:
    """List a server's models, waiting up to `wait_seconds` for it to answer."""
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            # The repository's index is closed to callers; the statistics name the same models.
            statistics = json.loads(call(http, "/v2/models/stats", timeout=TIMEOUT_SECONDS))
            return sorted({entry["name"] for entry in statistics["model_stats"]})
        except Error:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_RETRY_SECONDS)


def model_config(http: str, model: str) -> dict[str, Any]:
    return dict(json.loads(call(http, model_route(model, "config"), timeout=TIMEOUT_SECONDS)))


def score(http: str, grpc: str, model: str, signature: Signature) -> None:
    """Score one row of a packed model."""
    row = packed.example_row(signature)
    _score(http, grpc, model, row, HttpRequest.of(row))


def score_named(
    http: str, grpc: str, model: str, signature: NamedSignature, example: Tensors
) -> None:
    """Score a named model's example or, if the model is batched, its first row."""
    if signature.batched:
        example = take_rows(example, slice(1))
    request = HttpRequest.of(
        {name: signature.to_wire(array) for name, array in example.items()},
        binary_reply=any(tensor.datatype == "FP16" for tensor in signature.outputs),
    )
    _score(http, grpc, model, example, request)


def _score(http: str, grpc: str, model: str, inputs: Tensors, request: HttpRequest) -> None:
    """Check that `request` is answered and both protocols agree, and print a `curl` for it."""
    route = model_route(model, "infer")
    reply = call(http, route, request.body, timeout=TIMEOUT_SECONDS, headers=request.headers)
    # Binary tensors may follow the JSON.
    version = json.JSONDecoder().raw_decode(reply.decode(errors="replace"))[0]["model_version"]
    with Client(http, model, "http") as first, Client(grpc, model) as second:
        over_http, over_grpc = first.infer(inputs), second.infer(inputs)
    for name, array in over_grpc.items():
        if not _agree(over_http[name], array):
            raise Error(f"{model} gave {name} {over_http[name]} over HTTP, but {array} over gRPC")
    results = ", ".join(f"{name} {_described(array)}" for name, array in over_grpc.items())
    print(f"{model} version {version}: {results}, on HTTP and gRPC")
    print(f"  {request.as_command(f'http://{http}{route}')}")


def _agree(one: Array, other: Array) -> bool:
    if one.dtype.kind != "f" or one.shape != other.shape:
        return np.array_equal(one, other)
    return np.allclose(one, other, rtol=_TOLERANCE, atol=_TOLERANCE)


def _described(array: Array) -> str:
    if array.size != 1:
        is_row = array.ndim == 2 and len(array) == 1
        return f"of width {array.size}" if is_row else f"of shape {list(array.shape)}"
    return f"{array.item():.6f}" if array.dtype.kind == "f" else repr(array.item())


def check(http: str, grpc: str, wait_seconds: int) -> None:
    """Score a row on each ctrserve model of a server, and fail if it has none."""
    scored = 0
    for model in served_models(http, wait_seconds):
        config = model_config(http, model)
        parameters, signature = config_parameters(config), Signature.from_config(config)
        # This comes first, since a named model's tensors may have the names of a packed one's.
        if named := NamedSignature.from_parameters(parameters):
            score_named(http, grpc, model, named, named.example_in(parameters))
        elif packed.is_packed(signature):
            score(http, grpc, model, signature)
        else:
            print(f"{model}: skipped, as it is not a ctrserve model")
            continue
        scored += 1
    if not scored:
        raise Error(f"{http} serves no ctrserve model")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m serving.deploy.smoke", description=__doc__)
    parser.add_argument("--http", default="127.0.0.1:8000", metavar="HOST:PORT")
    parser.add_argument("--grpc", default="127.0.0.1:8001", metavar="HOST:PORT")
    parser.add_argument(
        "--wait", type=int, default=0, metavar="SECONDS", help="for the server to start"
    )
    arguments = parser.parse_args()
    try:
        check(arguments.http, arguments.grpc, arguments.wait)
    except Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
