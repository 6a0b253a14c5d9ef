import numpy as np
import onnx
import pytest

from tests.support.graphs import Converted, make_graph


@pytest.fixture
def convert(tmp_path, repo, run):
    """Run `ctrserve convert` on a model, or on the one that `make_graph` makes of some text."""

    def convert(model, *arguments, flags=(), spec=None, example=None, **given):
        if isinstance(model, str):
            model = make_graph(model, *arguments, **given)
        onnx.save(model, tmp_path / "model.onnx")
        if example is not None:
            np.savez(tmp_path / "rows.npz", **example)
            flags = (*flags, "--example", tmp_path / "rows.npz")
        return Converted(model, run(tmp_path / "model.onnx", *flags, spec=spec), repo / "m")

    return convert
