"""What the report says of the machine. As a script, this prints it as JSON.

The driver runs it as a script, since a question to a faulty GPU may never be answered.
"""

import platform
import sys
from dataclasses import dataclass
from importlib import import_module, metadata

import msgspec

from embedding_backend.base.devices import choose_device
from embedding_backend.base.errors import DeviceError
from loadtests.bench.rounds import processor

_MODULES = ("torch", "triton", "numpy", "numba", "onnx", "onnxruntime")
_DISTRIBUTIONS = ("nvidia-pytriton", "tritonclient")


@dataclass(frozen=True)
class Machine:
    """The hardware and the software that a check ran on."""

    card: str | None  # None in a rehearsal
    processor: str
    versions: dict[str, str]
    has_cuda_provider: bool  # whether ONNX Runtime was built with it


def describe(device: str) -> Machine:
    """Describe this machine, or raise `DeviceError` if it cannot use the device."""
    # Only now, so that the driver's own process never loads them.
    import onnxruntime
    import torch

    card = None if choose_device(device) == "cpu" else torch.cuda.get_device_name(0)
    versions = {"Python": platform.python_version(), "torch's CUDA": torch.version.cuda or "none"}
    versions |= {name: str(import_module(name).__version__) for name in _MODULES}
    versions |= {name: metadata.version(name) for name in _DISTRIBUTIONS}
    has_provider = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    return Machine(card, processor(), versions, has_provider)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(msgspec.json.encode(describe(sys.argv[1])))
    except DeviceError as error:
        sys.exit(f"gpu-check needs a CUDA GPU that torch can use: {error}")
