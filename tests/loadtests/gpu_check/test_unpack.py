"""The venv that a bundle is unpacked into, with a bundle of one module."""

import subprocess
import sys
import sysconfig
import tarfile

import pytest

from loadtests.gpu_check.unpack import archive_name


def unpack(folder, python):
    (module := folder / "msgspec.py").write_text("ORIGIN = 'the bundle'")
    with tarfile.open(folder / archive_name(python), "w:xz") as tar:
        tar.add(module, module.name)
    command = [sys.executable, "-m", "loadtests.gpu_check.unpack", folder, folder / "venv"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_bundles_packages_come_before_those_of_the_venv_that_unpacked_it(tmp_path):
    assert unpack(tmp_path, sysconfig.get_python_version()).returncode == 0
    code = "import loadtests, msgspec, pytest; print(msgspec.ORIGIN, pytest.__file__)"
    # It is isolated, as Triton's stub is from PYTHONPATH.
    printed = subprocess.check_output([tmp_path / "venv/bin/python3", "-Ic", code], text=True)
    assert printed == f"the bundle {pytest.__file__}\n"


def test_a_bundle_for_another_python_is_refused(tmp_path):
    done = unpack(tmp_path, "3.99")
    assert done.returncode == 1
    assert f"was not made for Python {sysconfig.get_python_version()}" in done.stderr
