"""Exporting torch modules to ONNX, and comparing their conversions with them."""

import contextlib
import io
import warnings

import numpy as np
import torch

from serving import Engine
from serving.convert.named.pipeline import convert_graph, read_graph_source
from tests.support.shared_calls import infer_unrepeated, sharing

EXPORTERS = ("torchscript", "dynamo")


def export(module, inputs, outputs, path, exporter, sequences=()):
    """Export with a dynamic batch. The inputs in `sequences` have a dynamic length too."""
    axes = {name: {0: "batch"} | ({1: "length"} if name in sequences else {}) for name in inputs}
    if exporter == "dynamo":
        shapes = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values()]
        options = {"dynamo": True, "dynamic_shapes": shapes, "verbose": False}
    else:
        axes |= {name: {0: "batch"} for name in outputs}
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), arguments, path, input_names=[*inputs], output_names=outputs, **options
        )


def check_conversion(module, make_request, outputs, folder, exporter, sequences=(), shared=()):
    """Convert a module's export, with no example, and compare on requests of several shapes.

    `make_request(rows, length)` gives new random inputs. Each request is also made as a shared
    call, if some inputs are `shared`. Returns what was converted.
    """
    path = folder / "model.onnx"
    export(module, make_request(4, 6), outputs, path, exporter, sequences)
    spec = sharing(*shared)
    converted = convert_graph(read_graph_source(path, spec), spec, folder / "repo", "m")
    assert converted.tied == ()
    engine = Engine.load(converted.folder, device="cpu", cache="10%")
    signature = engine.named.signature
    sizes = ((1, 6), (2, 1), (5, 9), (67, 3), (1, 1), (300, 6))
    requests = [make_request(rows, length if sequences else 6) for rows, length in sizes]
    for request in requests + (list(map(signature.as_shared_call, requests)) if shared else []):
        with torch.no_grad():
            expected = module(*map(torch.from_numpy, signature.repeated(request).values()))
        served = (
            infer_unrepeated(engine, request)
            if signature.given_once(request)
            else engine.infer(request)
        )
        assert list(served) == outputs
        for name, values in zip(outputs, expected, strict=True):
            assert served[name].shape == values.shape
            np.testing.assert_allclose(served[name], values, rtol=1e-5, atol=1e-5)
    assert not any(table["unknown"] for table in engine.tables.stats().values())
    return converted
