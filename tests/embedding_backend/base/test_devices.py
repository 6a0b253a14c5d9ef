"""The GPU kernels' compiler finds a driver that the linker's cache does not list."""

import os
import subprocess
import sys

import pytest

from embedding_backend.base.devices import gpu_count

# The loader gives a library that is already loaded to whoever asks for its name.
SCRIPT = """
import ctypes, sys
from triton.backends.nvidia.driver import libcuda_dirs
from embedding_backend.base.devices import show_driver_to_compiler

ctypes.CDLL(sys.argv[1])
show_driver_to_compiler()
print(*libcuda_dirs())
"""


@pytest.mark.skipif(gpu_count() > 0, reason="the real driver may be loaded first")
@pytest.mark.parametrize("chosen", [None, "/chosen/by/the/user"])
def test_the_compiler_links_against_the_driver_that_is_loaded(tmp_path, chosen):
    driver = tmp_path / "libcuda.so.1"
    empty_library = ["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.devnull]
    subprocess.run([*empty_library, "-o", driver], check=True)
    variables = os.environ | ({"TRITON_LIBCUDA_PATH": chosen} if chosen else {})
    found = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, driver], env=variables, text=True
    )
    assert found.strip() == (chosen or str(tmp_path))
