"""Running a plan on a GPU, or in the interpreter, with no lookup before it."""

import numpy as np
import torch

from embedding_backend.gpu.arena import for_rows
from embedding_backend.gpu.batch import header_words, padded_size
from serving.compiler.gpu.program import GpuProgram
from tests.support.devices import gpu

UNWRITTEN = 0x55  # Every byte of the padding starts so, and must stay so.


def run_on_gpu(plan, inputs, padded_rows=None, once=()):
    """Return a plan's outputs by name. Of the inputs in `once`, it may read only the first row."""
    rows, device = len(next(iter(inputs.values()))), gpu()
    inputs = inputs | {name: inputs[name][:1] for name in once}
    padded_rows = padded_rows or padded_size(rows + 1)

    def padded(value, given=None):
        dtype, shape = for_rows(padded_rows, (value.dtype, value.shape))
        array = np.empty(shape, dtype)
        array.view(np.uint8).fill(UNWRITTEN)
        if given is not None:
            array[: len(given)] = given
        return (
            torch.from_numpy(array.view(np.uint8))
            .to(device.device, copy=True)
            .view(getattr(torch, dtype.name))
        )

    with device.active():
        given = {name: padded(value, inputs[name]) for name, value in plan.inputs.items()}
        outputs = {name: padded(value) for name, value in plan.outputs.items()}
        header = torch.tensor(header_words(0, rows, 1), device=device.device)
        GpuProgram(plan, device, once).bind(header, padded_rows, given, outputs)()
        results = {}
        for name, tensor in outputs.items():
            live = rows * plan.outputs[name].shape[0]
            array = tensor.view(torch.uint8).cpu().numpy()
            assert (array[live:] == UNWRITTEN).all(), f"{name} was written past the batch's rows"
            results[name] = array[:live].view(plan.outputs[name].dtype)
    return results
