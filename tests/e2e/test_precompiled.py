"""A server starts from the kernels of an image's build, and only where its processor runs them."""

import os
import shutil
import subprocess
import sys

import llvmlite.binding
import numpy as np
import pytest

from embedding_backend.native.precompiled import KERNELS, runs_target
from serving import Client
from tests.support import valkey
from tests.support.dlrm import WIDTH, Dlrm
from tests.support.kept import KEPT
from tests.support.servers import serve
from tests.support.stores import push

pytestmark = pytest.mark.skipif(
    not runs_target(llvmlite.binding.get_host_cpu_features()), reason="needs x86-64-v3"
)

# This hashes a token on a processor that has another name, and lacks the features in argv.
ON_ANOTHER_PROCESSOR = """
import sys
import llvmlite.binding as llvm

features = llvm.get_host_cpu_features()
features.update(dict.fromkeys(sys.argv[1:], False))
llvm.get_host_cpu_features, llvm.get_host_cpu_name = lambda: features, lambda: "nehalem"

from embedding_backend.strings.hashes import hash_tokens
from embedding_backend.strings.tokens import Tokens

assert hash_tokens(Tokens.of(["ff"]), "hex", None).tolist() == [255]
"""


def environment(kernels, cache):
    return os.environ | {KERNELS: str(kernels), "NUMBA_CACHE_DIR": str(cache)}


def compiled_anew(kernels, cache):
    """Name the kernels that the cache has machine code for, beyond the build's."""
    built, held = (
        {path.name for path in each.rglob("*") if path.suffix in (".nbc", ".kernels")}
        for each in (kernels, cache)
    )
    assert built <= held
    return {name.rsplit("_", 1)[0] for name in held - built}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image") / "kernels"
    script = f"from embedding_backend.precompile import precompile; precompile([{WIDTH}])"
    for arguments in (["-c", script], ["-m", "serving.compiler.library"]):
        subprocess.run([sys.executable, *arguments], env=environment(folder, folder), check=True)
    return folder


@pytest.mark.server
def test_a_server_compiles_nothing(kernels, tmp_path):
    # This model has every row type, counts, priorities and deltas.
    shutil.copytree(KEPT / "model", tmp_path / "repo/model")
    expected, variables = np.load(KEPT / "expected.npz"), environment(kernels, tmp_path / "cache")
    with (
        serve(tmp_path / "repo", "--device=cpu", "--cache=10%", env=variables) as server,
        Client(server.grpc, "model") as client,
    ):
        scores = client.predict(expected["dense"], expected["ids"], expected["lengths"])
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    assert compiled_anew(kernels, tmp_path / "cache") == set()


@pytest.mark.server
def test_a_remote_store_compiles_only_one_small_kernel(kernels, tmp_path):
    version = Dlrm().publish(tmp_path / "repo", "ads")
    script = "import sys, serving; serving.Engine.load(sys.argv[1], store=sys.argv[2])"
    with valkey.single(tmp_path / "valkey") as node:
        push(version, node.url, replicate="0")
        command = [sys.executable, "-c", script, version, node.url]
        subprocess.run(command, env=environment(kernels, tmp_path / "cache"), check=True)
    assert compiled_anew(kernels, tmp_path / "cache") == {"store._locate_locally"}


@pytest.mark.parametrize(
    ("lacking", "expected"), [("sha", set()), ("avx2", {"hashes._hex", "tokens._find_lines"})]
)
def test_another_processor_takes_the_kernels_only_if_it_can_run_them(
    kernels, tmp_path, lacking, expected
):
    command = [sys.executable, "-c", ON_ANOTHER_PROCESSOR, lacking]
    subprocess.run(command, env=environment(kernels, tmp_path / "cache"), check=True)
    assert compiled_anew(kernels, tmp_path / "cache") == expected
