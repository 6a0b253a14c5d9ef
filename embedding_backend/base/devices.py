"""Which device to use. Asks the CUDA driver itself, so that a CPU server never imports torch."""

import ctypes
import importlib.util
import logging
import re

from embedding_backend.base.errors import DeviceError, InputError

log = logging.getLogger(__name__)


def gpu_count() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return 0
    return count.value


def choose_device(device: str) -> str:
    """Resolve auto, cpu, cuda or cuda:N to "cpu" or "cuda:N"; only `auto` may fall back."""
    if device == "cpu":
        return device
    parsed = re.fullmatch(r"auto|cuda(?::(\d{1,4}))?", str(device))
    if not parsed:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    number = int(parsed[1] or 0)
    obstacle = _obstacle(number)
    if device == "auto":
        log.info("device auto: using %s", f"cpu, because {obstacle}" if obstacle else "cuda")
    elif obstacle:
        raise DeviceError(f"device {device} was asked for, but {obstacle}")
    return "cpu" if obstacle else f"cuda:{number}"


def _obstacle(number: int) -> str | None:
    count = gpu_count()
    if count == 0:
        return "no CUDA GPU was found"
    if number >= count:
        return f"the GPUs are numbered 0 to {count - 1}"
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    import torch

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use the CUDA GPU"
    return None
