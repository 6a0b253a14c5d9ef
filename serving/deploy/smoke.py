"""Score one row on every model of a server, over HTTP and gRPC, and print the request."""

import argparse
import json
import shlex
import sys
import time

import numpy as np

from embedding_backend.base.errors import Error
from serving.client import TIMEOUT_SECONDS, Client
from serving.deploy.calls import call, model_route
from serving.protocol import access, packed
from serving.protocol.signature import Signature, json_inputs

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


def model_signature(http: str, model: str) -> Signature:
    config = call(http, model_route(model, "config"), timeout=TIMEOUT_SECONDS)
    return Signature.from_config(json.loads(config))


def score(http: str, grpc: str, model: str, signature: Signature) -> None:
    """Score one row over both protocols, check that they agree, and print a `curl` for it."""
    row = packed.example_row(signature)
    name = packed.main_output(signature)
    route = model_route(model, "infer")
    body = json.dumps({"inputs": json_inputs(row)}, separators=(",", ":"))
    reply = json.loads(call(http, route, body, timeout=TIMEOUT_SECONDS))
    over_http = next(output["data"] for output in reply["outputs"] if output["name"] == name)
    with Client(grpc, model) as client:
        (over_grpc,) = client.predict(row.get(packed.DENSE), row[packed.IDS], row[packed.LENGTHS])
    if not np.allclose(over_http, over_grpc, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise Error(f"{model} gave {over_http} over HTTP, but {over_grpc} over gRPC")
    result = f"{over_grpc[0]:.6f}" if name == packed.SCORE else f"of width {len(over_grpc)}"
    print(f"{model} version {reply['model_version']}: {name} {result}, on HTTP and gRPC")
    key = f' -H "{access.API_HEADER}: ${access.API_KEY}"' if access.read_key(access.API_KEY) else ""
    print(f"  {shlex.join(['curl', f'http://{http}{route}', '-d', body])}{key}")


def check(http: str, grpc: str, wait_seconds: int) -> None:
    """Score a row on each ctrserve model of a server, and fail if it has none."""
    signatures = {
        model: model_signature(http, model) for model in served_models(http, wait_seconds)
    }
    for model, signature in signatures.items():
        if packed.is_packed(signature):
            score(http, grpc, model, signature)
        else:
            print(f"{model}: skipped, as it is not a ctrserve model")
    if not any(map(packed.is_packed, signatures.values())):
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
