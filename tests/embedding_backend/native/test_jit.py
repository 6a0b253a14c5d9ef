"""Cached machine code is used only for the source that it was compiled from."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import embedding_backend
from embedding_backend.base.files import source_digest

PACKAGE = Path(embedding_backend.__file__).parent
KERNEL = """
from embedding_backend.native.jit import kernel
from embedding_backend.new.folder.constant import VALUE

@kernel
def value():
    return VALUE
"""


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=ignored)


def test_the_digest_follows_an_edit_or_a_move_of_any_file(package):
    paths, digests = list(package.rglob("*.py")), {source_digest(package)}
    for path in paths:
        path.write_text(path.read_text() + "\n")
        digests.add(source_digest(package))
    paths[0].rename(paths[0].with_stem(paths[0].stem + "_"))
    digests.add(source_digest(package))
    assert len(digests) == len(paths) + 2


def test_a_kernel_is_compiled_again_when_a_constant_in_another_folder_changes(package):
    (package / "new/folder").mkdir(parents=True)
    (package / "new/kernel.py").write_text(KERNEL)
    script = (
        "from embedding_backend.new.kernel import value\n"
        "print(value(), len(value.stats.cache_hits))"
    )

    def value_and_cache_hits(constant):
        (package / "new/folder/constant.py").write_text(f"VALUE = {constant}\n")
        command = [sys.executable, "-B", "-c", script]
        return subprocess.check_output(command, cwd=package.parent, text=True).split()

    assert [value_and_cache_hits(n) for n in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
