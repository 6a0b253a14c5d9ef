"""The image's lock files agree with pyproject.toml. When they do not, run `make locks`."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helm.chart import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
CHART_EXTRAS = ("loadtest", "s3", "valkey")

each_python = pytest.mark.parametrize("python", ["3.11", "3.12"])


def lines(name):
    text = (ROOT / "locks" / name).read_text()
    return [line for line in text.splitlines() if not line.startswith("#")]


def pins(lock, python):
    """Return the version of each package that a lock installs in an image with this Python."""
    image = {
        "sys_platform": "linux",
        "python_version": python,
        "python_full_version": f"{python}.3",
    }
    found = {}
    for pin in map(Requirement, lines(f"{lock}.txt")):
        if pin.marker is None or pin.marker.evaluate(image):
            (exact,) = pin.specifier
            found[pin.name] = exact.version
    return found


def unmet(requirements, versions):
    """Name the requirements that these versions lack, or do not satisfy."""
    wanted = [(canonicalize_name(each.name), each) for each in map(Requirement, requirements)]
    return {
        name
        for name, each in wanted
        if name not in versions or versions[name] not in each.specifier
    }


@each_python
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_image_has_every_dependency_that_it_does_not_exclude(device, python):
    extras = [each for name in CHART_EXTRAS for each in PROJECT["optional-dependencies"][name]]
    versions, excluded = pins(device, python), set(lines(f"{device}.excludes"))
    assert unmet(PROJECT["dependencies"] + extras, versions) == excluded
    assert not excluded & versions.keys()


@each_python
def test_the_build_backend_is_locked(python):
    assert not unmet(PYPROJECT["build-system"]["requires"], pins("build", python))


@each_python
def test_the_cpu_image_is_the_other_without_cuda(python):
    cpu, cuda = pins("cpu", python), pins("cuda", python)
    assert cpu.pop("onnxruntime") == cuda["onnxruntime-gpu"]
    assert cpu.items() <= cuda.items()
    assert not [name for name in cpu if re.search("torch|nvidia|cuda|gpu|^triton$", name)]


def test_the_image_has_the_torch_that_the_tests_run_on():
    assert f"TORCH := torch=={pins('cuda', '3.12')['torch']}\n" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("lock", ["build", "cpu", "cuda"])
def test_a_lock_holds_exact_versions_and_no_path_or_index(lock):
    assert "/" not in (ROOT / "locks" / f"{lock}.txt").read_text()
    for line in lines(f"{lock}.txt"):
        assert re.fullmatch(r"[a-z0-9-]+==[0-9][0-9a-z.]*( ; .+)?", line)
