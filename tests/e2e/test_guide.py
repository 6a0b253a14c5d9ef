"""The guide's commands, run as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.support.servers import serve

pytestmark = pytest.mark.server

GUIDE = Path(__file__).parents[2] / "docs/guide.md"


def test_the_guide_ends_in_the_graphs_own_scores(tmp_path):
    def shell(commands):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | {"PATH": path, "no_proxy": "*"}
        done = subprocess.run(
            ["bash", "-ec", commands], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    script, convert, start, call = re.findall(r"```\w+\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    summary = shell(convert)
    for text in ("history INT64 [-1, -1]", "buy FP32 [-1]", "item: 200 rows", "Batched"):
        assert text in summary

    command, action, repository, *flags = start.split()
    assert (command, action) == ("ctrserve", "serve")
    with serve(tmp_path / repository, *flags) as server:
        reply = json.loads(shell(call.replace("127.0.0.1:8000", server.http)))
    sent = {item["name"]: item["data"] for item in json.loads(call.split("'")[1])["inputs"]}
    sent |= {"history": np.reshape(sent["history"], (2, 3)), "price": np.float32(sent["price"])}
    session = onnxruntime.InferenceSession(
        tmp_path / "ranker.onnx", providers=["CPUExecutionProvider"]
    )
    expected = session.run(["click", "buy"], {name: np.array(v) for name, v in sent.items()})
    outputs = {item["name"]: item["data"] for item in reply["outputs"]}
    np.testing.assert_allclose([outputs["click"], outputs["buy"]], expected, atol=1e-5)
    assert outputs["delta"] == [0, 0]
