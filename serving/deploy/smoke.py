"""Score one row on every model of a server, over HTTP and gRPC, and print the request."""

import argparse
import json
import shlex
import sys
import time

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error
from serving.client import TIMEOUT_SECONDS, Client
from serving.deploy.calls import call, model_route
from serving.protocol import access

_DATATYPES = {"dense": "FP32", "ids": "INT64", "lengths": "INT32"}
_TOLERANCE = 1e-3  # the two requests may reach different pods, and so different hardware
_RETRY_SECONDS = 1


def served_models(http: str, wait_seconds: int) -> list[str]:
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


def one_row(http: str, model: str) -> dict[str, Array] | None:
    """Inputs that any ctrserve model accepts, whatever its bags; None for another kind of model."""
    metadata = json.loads(call(http, model_route(model), timeout=TIMEOUT_SECONDS))
    shapes = {tensor["name"]: tensor["shape"] for tensor in metadata["inputs"]}
    if not shapes.keys() >= {"ids", "lengths"}:
        return None
    features = (1, shapes["lengths"][-1])
    row: dict[str, Array] = {}
    if "dense" in shapes:
        row["dense"] = np.zeros((1, shapes["dense"][-1]), np.float32)
    return row | {"ids": np.ones(features, np.int64), "lengths": np.ones(features, np.int32)}


def score(http: str, grpc: str, model: str, row: dict[str, Array]) -> None:
    inputs = [
        {"name": name, "datatype": _DATATYPES[name], "shape": array.shape, "data": array.tolist()}
        for name, array in row.items()
    ]
    route, body = model_route(model, "infer"), json.dumps({"inputs": inputs}, separators=(",", ":"))
    reply = json.loads(call(http, route, body, timeout=TIMEOUT_SECONDS))
    output = next(t for t in reply["outputs"] if t["name"] in ("score", "embeddings"))
    with Client(grpc, model) as client:
        over_grpc = client.predict(row.get("dense"), row["ids"], row["lengths"])[0]
    if not np.allclose(output["data"], over_grpc, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise Error(f"{model} gave {output['data']} over HTTP, but {over_grpc} over gRPC")
    result = f"{over_grpc[0]:.6f}" if output["name"] == "score" else f"of width {len(over_grpc)}"
    print(f"{model} version {reply['model_version']}: {output['name']} {result}, on HTTP and gRPC")
    key = f' -H "{access.API_HEADER}: ${access.API_KEY}"' if access.read_key(access.API_KEY) else ""
    print(f"  {shlex.join(['curl', f'http://{http}{route}', '-d', body])}{key}")


def check(http: str, grpc: str, wait_seconds: int) -> None:
    rows = {model: one_row(http, model) for model in served_models(http, wait_seconds)}
    for model, row in rows.items():
        if row is None:
            print(f"{model}: skipped, as it is not a ctrserve model")
        else:
            score(http, grpc, model, row)
    if not any(rows.values()):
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
