"""Small torch modules, converted as named models and compared with themselves."""

import copy

from numpy.testing import assert_allclose
from torch import nn

import serving


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in (parts or {"e": nn.Embedding(20, 3)}).items():
            setattr(self, name, part)

    def forward(self, x, y=None, z=None):
        return self.function(self, *(value for value in (x, y, z) if value is not None))


def named(module, example, repo, **options):
    converted = serving.convert_module(module, example, repo, "m", signature="named", **options)
    return serving.Engine.load(converted.folder)


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def assert_serves(engine, net, *arguments):
    outputs = engine.infer(arrays(dict(zip("xyz", arguments, strict=False))))
    expected = copy.deepcopy(net).eval()(*arguments).detach().numpy()
    assert outputs["output"].shape == expected.shape
    assert_allclose(outputs["output"], expected, atol=1e-5, rtol=0)
