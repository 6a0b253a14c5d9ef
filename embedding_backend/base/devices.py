"""The choice of a device.

It asks the CUDA driver itself, so that a CPU server never imports torch.
"""

import ctypes
import importlib.util
import logging
import os
import re

from embedding_backend.base.errors import DeviceError, InputError

log = logging.getLogger(__name__)

DRIVER = "libcuda.so.1"
_RTLD_DI_ORIGIN = 6  # asks dlinfo for the folder that a library was loaded from
_PATH_MAX = 4096


def gpu_count() -> int:
    """Return how many GPUs the CUDA driver sees, which is 0 if there is no driver."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return 0
    return count.value


def show_driver_to_compiler() -> None:
    """Tell the GPU kernels' compiler where the CUDA driver is, unless the user has.

    It links a launcher against the driver, and looks only in the linker's cache and on
    LD_LIBRARY_PATH. A container's driver is mounted after the cache was made, so may be in neither.
    """
    driver = ctypes.c_void_p(ctypes.CDLL(DRIVER)._handle)
    folder = ctypes.create_string_buffer(_PATH_MAX)
    if ctypes.CDLL(None).dlinfo(driver, _RTLD_DI_ORIGIN, folder) == 0:
        os.environ.setdefault("TRITON_LIBCUDA_PATH", os.fsdecode(folder.value))


def choose_device(device: str) -> str:
    """Resolve auto, cpu, cuda or cuda:N to "cpu" or "cuda:N"; only `auto` may fall back."""
    if device == "cpu":
        return device
    parsed = re.fullmatch(r"auto|cuda(?::(\d{1,4}))?", str(device))
    if not parsed:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    number = int(parsed[1] or 0)
    reason = _why_unusable(number)
    if device == "auto":
        log.info("device auto: using %s", f"cpu, because {reason}" if reason else "cuda")
    elif reason:
        raise DeviceError(f"device {device} was asked for, but {reason}")
    return "cpu" if reason else f"cuda:{number}"


def _why_unusable(number: int) -> str | None:
    """Return why the GPU of this number cannot be used, or None if it can."""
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
