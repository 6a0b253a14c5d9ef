"""A running server follows its repository."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from embedding_backend.base.errors import Error
from embedding_backend.store.manifest import check_files, read_manifest, write_manifest
from embedding_backend.store.writer import sync_and_describe
from serving import Client, Engine, ServerError
from serving.cli.rollback import rollback
from serving.protocol.settings import Settings
from serving.repository.layout import PIN
from serving.supervisor import table_checks
from serving.supervisor.ports import free_ports, on_free_ports
from serving.supervisor.server import POLL_SECONDS, Server
from serving.supervisor.version_choice import choose
from tests.support.dlrm import Dlrm
from tests.support.servers import ctrserve, eventually, port_flags, serve

pytestmark = pytest.mark.server

MODELS = [Dlrm(0), Dlrm(1)]
REQUEST = MODELS[0].request(np.random.default_rng(0), 8)
SCORES = [model.scores(*REQUEST) for model in MODELS]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    return [model.publish(folder, "ads") for model in MODELS]


@pytest.fixture
def model(originals, tmp_path):
    """A model whose version 1 is MODELS[0]."""
    folder = tmp_path / "repo/ads"
    shutil.copytree(originals[0].parent, folder, ignore=shutil.ignore_patterns("2"))
    return folder


def add(original, target, *, loads=True):
    """Copy a folder into place by one rename. Unless it `loads`, its graph is spoiled."""
    temporary = shutil.copytree(original, target.with_name(".temporary"))
    if not loads:  # with the right checksum, so that only a load finds out
        graph, manifest = temporary / "dense.onnx", read_manifest(temporary)
        graph.write_bytes(graph.read_bytes()[::-1])
        write_manifest(
            temporary,
            replace(manifest, files=manifest.files | {graph.name: sync_and_describe(graph)}),
        )
    temporary.rename(target)


def which(scorer):
    """Return the number of the model whose scores the scorer gives; any other scores fail."""
    scores = scorer.predict(*REQUEST)
    (number,) = (n for n, own in enumerate(SCORES) if np.allclose(scores, own, atol=1e-5))
    return number


def test_swaps_a_bad_version_and_a_rollback_fail_no_request(model, originals):
    finished = threading.Event()

    def steady(protocol):
        with Client(server.url(protocol), "ads", protocol, retries=0) as own:
            while not finished.wait(0.01):
                which(own)

    with (
        serve(model.parent) as server,
        Client(server.grpc, "ads", retries=0) as client,
        ThreadPoolExecutor() as pool,
    ):
        loads = [pool.submit(steady, protocol) for protocol in ("http", "grpc")]
        try:
            # A copy in progress is passed over until it is whole.
            shutil.copytree(originals[1], model / "2", ignore=shutil.ignore_patterns("*.onnx"))
            server.wait_for("2/dense.onnx is missing")
            shutil.copy(originals[1] / "dense.onnx", model / "2")
            server.wait_for("model ads serves version 2 in place of version 1\n")
            assert which(client) == 1

            add(originals[0], model / "3", loads=False)
            server.wait_for("model ads version 3 did not load: ONNX Runtime cannot load")
            assert which(client) == 1
            assert server.is_ready()

            assert "to version 1" in ctrserve("rollback", model, "--to=1").stdout
            server.wait_for("ads serves version 1 in place of version 2, since it is pinned")
            assert which(client) == 0

            add(model, model.with_name("other"))
            server.wait_for("model other serves version 1")
            with Client(server.grpc, "other", retries=0) as other:
                assert which(other) == 0
                shutil.rmtree(model.with_name("other"))
                server.wait_for("model other is retired")
                with pytest.raises(ServerError, match="other"):
                    which(other)
            assert server.is_ready()
        finally:
            finished.set()
        for load in loads:
            load.result()
        eventually(lambda: len(server.backends()) == 1)
        assert server.log.read_text().count("did not load") == 1
        assert "restarting" not in server.log.read_text()
        (model / PIN).unlink()
        server.wait_for("version 2 in place of version 1, since the pin was released")


def test_a_start_falls_back_from_a_bad_version_and_a_pin_outlasts_it(model, originals):
    add(originals[1], model / "2")
    add(originals[0], model / "3", loads=False)
    shutil.copytree(model, model.with_name("pinned"))
    rollback(model.with_name("pinned"), to=1)
    with serve(model.parent) as server:
        assert server.is_ready()
        assert "model ads version 3 did not load" in server.log.read_text()
        with Client(server.grpc, "ads") as ads, Client(server.grpc, "pinned") as pinned:
            assert (which(ads), which(pinned)) == (1, 0)
            rollback(model.with_name("pinned"), release=True)
            server.wait_for("model pinned serves version 2")
            assert which(pinned) == 1


def test_a_version_whose_backend_leaves_no_record_is_passed_over_too(model, originals):
    def add_unimportable(number):
        temporary = shutil.copytree(originals[1], model / ".temporary")
        backend = temporary / "model.py"
        backend.write_text(backend.read_text().replace("serving", "absent_"))
        temporary.rename(model / str(number))

    add_unimportable(2)
    with serve(model.parent) as server, Client(server.grpc, "ads") as client:
        assert "version 2 did not load: No module named 'absent_'" in server.log.read_text()
        add_unimportable(3)
        server.wait_for("version 3 did not load: No module named 'absent_'")
        assert which(client) == 0


def flip_a_bit(path):
    with path.open("r+b") as file:
        (byte,) = file.read(1)
        file.seek(0)
        file.write(bytes([byte ^ 1]))


def test_damaged_tables_are_never_served(model, originals):
    def add_damaged(number, damage):
        temporary = shutil.copytree(originals[1], model / ".temporary")
        damage(temporary / "tables/1.rows")
        temporary.rename(model / str(number))

    add_damaged(2, flip_a_bit)
    with serve(model.parent) as server, Client(server.grpc, "ads") as client:
        assert "2/tables/1.rows: the checksum differs" in server.log.read_text()
        add_damaged(3, lambda path: path.write_bytes(bytes(path.stat().st_size)))
        server.wait_for("3/tables/1.rows: the checksum differs")
        assert which(client) == 0
        assert server.metric("version_passed_over", "ads") == 1

        shutil.copyfile(originals[1] / "tables/1.rows", model / "3/tables/1.rows")
        server.wait_for("model ads serves version 3")
        assert which(client) == 1
        eventually(lambda: server.metric("version_passed_over", "ads") == 0)


def test_large_tables_are_checked_before_a_swap_and_after_a_start(model, originals, monkeypatch):
    """Every table counts as large here, and its check waits until the test lets it go on."""
    waiting, may_check = threading.Semaphore(0), threading.Semaphore(0)

    def slowly(folder, **options):
        waiting.release()
        assert may_check.acquire(timeout=120)
        check_files(folder, **options)

    monkeypatch.setattr(table_checks, "PROMPT_BYTES", 0)
    monkeypatch.setattr(table_checks, "check_files", slowly)
    add(originals[1], model / "2")
    flip_a_bit(model / "2/tables/0.rows")
    with Server(model.parent, on_free_ports(Settings(device="cpu"))) as server:
        assert server.models == {"ads": [2]}
        may_check.release(2)
        eventually(lambda: server.models == {"ads": [1]}, 120)

        add(originals[1], model / "3")
        for _ in range(3):
            assert waiting.acquire(timeout=120)
        time.sleep(3 * POLL_SECONDS)
        assert not list(server._scratch.glob("models/ads/3"))  # Its load has not begun.
        may_check.release()
        eventually(lambda: server.models == {"ads": [3]}, 120)


def test_a_model_with_no_good_version_is_one_error(model, originals):
    shutil.rmtree(model / "1")
    add(originals[0], model / "1", loads=False)
    done = ctrserve("serve", model.parent, "--device=cpu", *port_flags(free_ports(3)), check=False)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: model ads version 1 did not load: ONNX Runtime")


def test_rollback_steps_back_and_the_engine_follows_the_pin(model, originals):
    for number in (2, 10):
        add(originals[1], model / str(number))
    for expected in ("2\n", "1\n"):
        rollback(model)
        assert (model / "pinned").read_text() == expected
    add(originals[1], model / "11")
    assert which(Engine.load(model)) == 0

    (model / "2/dense.onnx").unlink()
    for path, options, message in [
        (model, {}, "has no version before 1"),
        (model, {"to": 7}, "has no version 7; it has 1, 2, 10, 11"),
        (model, {"to": 2}, "dense.onnx is missing"),
        (model, {"to": 1, "release": True}, "not both"),
        (model / "1", {}, "is a version; name its model"),
        (model.parent, {}, "is a repository"),
    ]:
        with pytest.raises(Error, match=message):
            rollback(path, **options)
    shutil.rmtree(model / "1")
    with pytest.raises(Error, match="names version '1', which is not there"):
        Engine.load(model)
    rollback(model, release=True)
    assert which(Engine.load(model)) == 1


@pytest.mark.parametrize(
    ("policy", "numbers"),
    [
        ("latest { num_versions: 2 }", [4, 2]),
        ("all { }", [4, 2, 1]),
        ("specific { versions: [1, 3] }", [1]),
    ],
)
def test_a_version_policy_chooses_among_the_sound_versions(model, policy, numbers):
    def check(version, _ours):
        if version.number == 3:
            raise Error("unsound")

    for number in "234":
        (model / number).mkdir()
    with (model / "config.pbtxt").open("a") as config:
        config.write(f"version_policy {{ {policy} }}\n")
    choice, reasons = choose(model, check)
    assert [version.number for version in choice.versions] == numbers
    assert list(map(str, reasons)) == ["unsound"]
