"""Finding a real `tritonserver`: the one on PATH, else the one in the nvidia-pytriton wheel."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.errors import Error

_MAX_REQUEST_BYTES = (1 << 31) - 1  # the limit that Triton has for gRPC
_HELP_SECONDS = 60


@dataclass(frozen=True)
class TritonCommand:
    """How to start a `tritonserver`, before any flags of ours."""

    command: list[str]
    environment: dict[str, str]
    bundled: bool  # whether it is the wheel's


def find_triton(scratch: Path) -> TritonCommand:
    """Find Triton, and give the wheel's a backend folder in `scratch`, which must outlive it."""
    environment = dict(os.environ)
    # The backend's stub takes its packages from the first python3 on PATH, and ignores PYTHONPATH.
    _prepend(environment, "PATH", Path(sys.executable).parent)
    if on_path := shutil.which("tritonserver"):
        return TritonCommand([on_path], environment, bundled=False)

    found = importlib.util.find_spec("pytriton")
    if found is None or found.origin is None:
        raise Error("there is no tritonserver on PATH, and nvidia-pytriton is not installed")
    package = Path(found.origin).parent
    root = package / "tritonserver"
    version = sysconfig.get_python_version()
    backend = scratch / "python"
    backend.mkdir(parents=True)
    for source in (
        root / "backends/python/libtriton_python.so",
        root / "backends/python/triton_python_backend_utils.py",
        root / f"python_backend_stubs/{version}/triton_python_backend_stub",
    ):
        if not source.exists():
            raise Error(f"the nvidia-pytriton wheel lacks {source}")
        (backend / source.name).symlink_to(source)
    (backend / f"libpython{version}.so.1.0").symlink_to(_libpython(version))
    _prepend(environment, "LD_LIBRARY_PATH", package.parent / "nvidia_pytriton.libs", backend)
    command = [str(root / "bin/tritonserver"), f"--backend-directory={scratch}"]
    return TritonCommand(command, environment, bundled=True)


def newer_flags(triton: TritonCommand, *, client_shared_memory: bool) -> list[str]:
    """Return the flags that make a newer Triton take the requests that 2.51 does.

    From 2.59 it refuses an HTTP request over 64 MiB, and from 2.68 a client's shared memory. Any
    Triton exits on a flag that it does not know, so only those that its help lists are returned.
    """
    wanted = {"--http-max-input-size": str(_MAX_REQUEST_BYTES)}
    if client_shared_memory:
        wanted["--allow-client-shm"] = "true"
    try:
        usage = subprocess.run(
            [*triton.command, "--help"],
            env=triton.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_HELP_SECONDS,
        ).stdout.split()
    except subprocess.TimeoutExpired as error:
        raise Error(f"{triton.command[0]} --help did not end in {_HELP_SECONDS} s") from error
    return [f"{flag}={value}" for flag, value in wanted.items() if flag in usage]


def _libpython(version: str) -> Path:
    """Find the shared Python library, which the backend's stub is linked against."""
    name = f"libpython{version}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")):
        if folder and Path(folder, name).exists():
            return Path(folder, name)
    raise Error(
        f"Triton's Python backend needs {name}, which this Python lacks. Install it (Debian and "
        f"Ubuntu: apt install libpython{version}) or use a Python built with --enable-shared"
    )


def _prepend(environment: dict[str, str], variable: str, *folders: Path) -> None:
    parts = [*map(str, folders), environment.get(variable, "")]
    environment[variable] = os.pathsep.join(filter(None, parts))
