"""Make a venv that has the bundle's packages, then this checkout, then this Python's packages.

It must be a venv, since Triton's stub ignores PYTHONPATH. The machine's own Python runs this
module, which therefore uses the standard library only, and writes nothing outside the venv.
"""

import argparse
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

_CHECKOUT = Path(__file__).resolve().parents[2]


def archive_name(python: str) -> str:
    """Name the bundle's one file, for a version of Python such as 3.12."""
    return f"packages-{python}.tar.xz"


ANY_ARCHIVE = archive_name("*")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtests.gpu_check.unpack", description=__doc__
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("venv", type=Path, help="it is emptied first")
    arguments = parser.parse_args()
    python = sysconfig.get_python_version()
    archive = arguments.bundle / archive_name(python)
    if not archive.is_file():
        sys.exit(
            f"error: {arguments.bundle} was not made for Python {python} ({sys.executable}). Name "
            "another with PYTHON=, make the bundle again with BUNDLE_PYTHON=, or remove it"
        )
    venv.create(arguments.venv, clear=True, symlinks=True)
    packages = arguments.venv / f"lib/python{python}/site-packages"
    with tarfile.open(archive, "r|xz") as tar:
        tar.extractall(packages, filter="data")
    # A venv's system packages are those of the base interpreter, but this Python may be a venv too.
    folders = [_CHECKOUT, *sys.path]
    (packages / "machine.pth").write_text("".join(f"{folder}\n" for folder in folders))


if __name__ == "__main__":
    main()
