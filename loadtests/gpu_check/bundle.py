"""Write the packages that `make gpu-check` needs on a machine that has torch but no network."""

import argparse
import lzma
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePath

from loadtests.gpu_check.unpack import ANY_ARCHIVE, archive_name

MAX_BYTES = 60 << 20  # of the bundle and the source tree together

PACKAGES = (
    # Triton's Python backend needs NumPy 1. The newest ml-dtypes and pyarrow do not load under it.
    "numpy==1.26.4",
    "ml-dtypes==0.5.4",
    "pyarrow==16.1.0",  # Release 25, the last for NumPy 1, is too large.
    "nvidia-pytriton==0.7.0",
    "tritonclient==2.51.0",  # Later ones ask more of the machine's grpcio and protobuf.
    "python-rapidjson==1.26",
    "msgspec==0.23.0",
    "google-crc32c==1.9.1",
    "xopen==2.1.0",
    "backports-zstd==1.9.0",
)
# The machine's own copies of these may need NumPy 2, and are too large to replace. numba and
# pyarrow import them if they are there, and do without them otherwise.
HIDDEN = ("pandas", "scipy", "sklearn")

_PLATFORMS = ("manylinux_2_35_x86_64", "manylinux_2_28_x86_64", "manylinux2014_x86_64")
_UNUSED = (
    "site/bin",
    "site/numpy/tests",
    "site/numpy/*/tests",
    "site/nvidia_pytriton.libs/libpython3*",  # Only the stub for Python 3.13 links to it.
    "site/pyarrow/*flight*",
    "site/pyarrow/include",
    "site/pyarrow/tests",
)
# Nearly all of the bundle is machine code, which these make about a tenth smaller than plain xz.
_FILTERS = ({"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 64 << 20})


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtests.gpu_check.bundle", description=__doc__
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", choices=("3.11", "3.12"), required=True, help="the machine's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ctrserve-bundle-") as scratch:
        site, archive = Path(scratch, "site"), Path(scratch, archive_name(arguments.python))
        _download(site, arguments.python)
        _hide(site)
        print("Compressing the packages, which takes a few minutes.", flush=True)
        _compress(site, archive, arguments.python)
        size, source = archive.stat().st_size, _source_bytes()
        sizes = f"{size / 2**20:.1f} MiB, and {(size + source) / 2**20:.1f} MiB with the source"
        if size + source > MAX_BYTES:
            sys.exit(f"error: the bundle would take {sizes}; the limit is {MAX_BYTES >> 20} MiB")
        arguments.folder.mkdir(parents=True, exist_ok=True)
        for older in arguments.folder.glob(ANY_ARCHIVE):
            older.unlink()
        (arguments.folder / archive.name).write_bytes(archive.read_bytes())
    print(f"{arguments.folder} takes {sizes}.")


def _download(site: Path, python: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--target={site}"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    subprocess.run([*command, *PACKAGES], check=True)


def _hide(site: Path) -> None:
    """Write modules that make the machine's own `HIDDEN` packages seem not to be installed."""
    for name in HIDDEN:
        message = f"the bundle hides {name}, since the machine's copy may need NumPy 2"
        (site / f"{name}.py").write_text(f"raise ModuleNotFoundError({message!r}, name={name!r})\n")


def _compress(site: Path, archive: Path, python: str) -> None:
    def if_used(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = PurePath("site", member.name)
        is_other_stub = path.parent.name == "python_backend_stubs" and path.name != python
        return None if is_other_stub or any(map(path.match, _UNUSED)) else member

    with (
        lzma.open(archive, "wb", filters=_FILTERS) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        tar.add(site, ".", filter=if_used)


def _source_bytes() -> int:
    """Add up the files of this checkout that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, text=True).split("\0")
    return sum(path.stat().st_size for path in map(Path, names) if path.is_file())


if __name__ == "__main__":
    main()
