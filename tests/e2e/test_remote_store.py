"""The command line and two real servers, on a cluster of three primaries with replicas."""

import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from embedding_backend.remote.client.keys import version_of
from serving import Client, Engine
from serving.client import ServerError
from serving.deploy import smoke
from serving.protocol.metrics_page import samples
from serving.supervisor.ports import free_ports
from tests.support import valkey
from tests.support.dlrm import WIDTH, Dlrm
from tests.support.servers import ctrserve, eventually, port_flags, serve
from tests.support.stores import PATIENT, held_by, push, without_rows
from tests.support.valkey_fixtures import PASSWORD

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def fleet(running_cluster, tmp_path_factory):
    """`strict` has no cache. `lenient` has one, and serves default vectors in an outage."""
    root, dlrm, url = tmp_path_factory.mktemp("fleet"), Dlrm(), running_cluster.url
    folder = dlrm.publish(root / "repo", "m")
    pushing = ctrserve("push", folder.parent, "--store", url)
    replica = without_rows(root / "repo", root / "replica")
    flags = ("--threads=1", "--set=store_timeout_ms=2000")
    hidden = {"CTRSERVE_STORE": re.sub("//.*@", "//", url), "CTRSERVE_STORE_PASSWORD": PASSWORD}
    lenient = ("--cache=5%", "--host-cache=10%", "--on-outage=default")
    with (
        serve(replica, "--store", url, "--host-cache=0", *flags) as strict,
        serve(replica, *lenient, *flags, env=os.environ | hidden) as lenient,
    ):
        yield SimpleNamespace(**locals(), servers=(strict, lenient))


def ask(server, request):
    outputs = ("score", "delta")
    inputs = [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in zip(("dense", "ids"), request, strict=False)
    ]
    wanted = list(map(triton.InferRequestedOutput, outputs))
    with triton.InferenceServerClient(server.grpc) as client:
        reply = client.infer("m", inputs, outputs=wanted, client_timeout=60)
    return int(reply.get_response().model_version), *map(reply.as_numpy, outputs)


def metric(server, name):
    return sum(s.value for s in samples(server.scrape()) if s.name == f"ctrserve_store_{name}")


def expect_the_local_scores(fleet, version, delta):
    """Returns them."""
    request = fleet.dlrm.request(np.random.default_rng(0), 300)
    local = Engine.load(fleet.folder.parent).predict(*request)
    for server in fleet.servers:
        eventually(lambda s=server: ask(s, request)[0] == version, 120)
        eventually(lambda s=server: (ask(s, request)[2] == delta).all())
        np.testing.assert_array_equal(ask(server, request)[1], local)
    return local


def update(fleet, seed, *flags):
    ids = fleet.dlrm.twin.tables["user"].ids
    rows = np.random.default_rng(seed).random((500, WIDTH), np.float32)
    np.savez(fleet.root / "changed.npz", ids=ids[:500], user=rows)
    np.save(fleet.root / "gone.npy", ids[500 : 510 + seed])
    sources = (fleet.root / "changed.npz", "--delete", f"user={fleet.root / 'gone.npy'}")
    return ctrserve("update", fleet.folder.parent, *sources, *flags, check=False)


def test_both_give_the_local_scores_before_and_after_updates(fleet):
    assert "m/1 is complete" in fleet.pushing.stdout
    assert "Pushing rows: 100%" in fleet.pushing.stderr
    before = expect_the_local_scores(fleet, 1, 0)
    assert "It is in valkey://" in update(fleet, 1, "--store", fleet.url).stdout
    assert np.abs(expect_the_local_scores(fleet, 1, 1) - before).max() > 1e-3
    assert update(fleet, 2).returncode == 0
    assert "at delta 2" in ctrserve("push", fleet.folder, "--store", fleet.url, "--quick").stdout
    expect_the_local_scores(fleet, 1, 2)
    for name in ("rows_total", "fetches_total", "seconds_total"):
        eventually(lambda name=name: metric(fleet.strict, name) > 0)


def test_only_a_model_that_may_default_has_the_output_that_says_so(fleet):
    for server, expected in zip(fleet.servers, (False, True), strict=True):
        with triton.InferenceServerClient(server.grpc) as client:
            config = client.get_model_config("m").config
        assert ("defaulted" in [output.name for output in config.output]) == expected
        assert "valkey" not in str(config)
        smoke.check(server.http, server.grpc, 0)


def test_killing_a_primary_under_load_gives_no_wrong_score_and_needs_no_restart(fleet):
    cluster, local = fleet.running_cluster, Engine.load(fleet.folder.parent)
    victim = cluster.primary_for(
        valkey.hash_slot(version_of(fleet.folder).id)
    )  # it has the deltas' log too
    users = fleet.dlrm.twin.tables["user"].ids[600:]
    needed = users[held_by(victim, fleet.folder, fleet.url, 0, users)]
    processes, stop, outcomes = [s.backends() for s in fleet.servers], threading.Event(), ([], [])

    def request(rng):
        dense, ids, _ = fleet.dlrm.request(rng, 1)
        if needs := rng.random() < 0.5:
            ids[0, 0] = rng.choice(needed)
        return (dense, ids), needs

    def strictly(protocol):
        rng = np.random.default_rng(len(protocol) + (protocol == "http"))
        with Client(fleet.strict.url(protocol), "m", protocol, retries=0) as client:
            while not stop.wait(0.005):
                inputs, needs = request(rng)
                try:
                    scores = client.predict(*inputs)
                except ServerError as error:
                    assert error.status == "UNAVAILABLE", error  # noqa: PT017
                    outcomes[0].append("failed")
                else:
                    np.testing.assert_allclose(scores, local.predict(*inputs), atol=1e-6)
                    outcomes[0].append("needed" if needs else "other")

    def leniently():
        rng = np.random.default_rng(1)
        with Client(fleet.lenient.grpc, "m", retries=0) as client:
            while not stop.wait(0.005):
                inputs, _ = request(rng)
                scores, defaulted = client.predict_flagged(*inputs)
                if not defaulted.any():
                    np.testing.assert_allclose(scores, local.predict(*inputs), atol=1e-6)
                outcomes[1].append(int(defaulted.sum()))

    def until(condition):
        eventually(lambda: [job.result() for job in jobs if job.done()] or condition(), 90)

    with ThreadPoolExecutor(3) as pool:
        jobs = [
            pool.submit(strictly, "grpc"),
            pool.submit(strictly, "http"),
            pool.submit(leniently),
        ]
        try:
            until(lambda: "needed" in outcomes[0] and outcomes[1])
            assert "failed" not in outcomes[0]
            victim.kill()
            until(lambda: "failed" in outcomes[0] and "failed" not in outcomes[0][-100:])
            until(lambda: not any(outcomes[1][-50:]))
        finally:
            stop.set()
    for job in jobs:
        job.result()
    first, last = outcomes[0].index("failed"), -outcomes[0][::-1].index("failed")
    assert "other" in outcomes[0][first:last]
    assert "needed" in outcomes[0][last:]
    assert sum(outcomes[1]) > 0
    eventually(lambda: metric(fleet.strict, "failed_requests_total") == outcomes[0].count("failed"))
    eventually(lambda: metric(fleet.lenient, "defaulted_ids_total") == sum(outcomes[1]))
    assert metric(fleet.strict, "open_breakers") == 0
    assert [server.backends() for server in fleet.servers] == processes

    delta = local.tables.delta + 1
    assert update(fleet, 3, "--store", fleet.url).returncode == 0
    expect_the_local_scores(fleet, 1, delta)


def test_a_version_is_served_once_it_is_pushed_and_the_old_one_can_then_go(fleet):
    newer = Dlrm(seed=1).publish(fleet.root / "repo", "m")
    without_rows(newer, fleet.replica / "m/.2").rename(fleet.replica / "m/2")
    for server in fleet.servers:
        server.wait_for("does not have m/2; run `ctrserve push`; passing over that version")
    assert "does not have m/2" in update(fleet, 4, "--store", fleet.url).stderr
    assert not (newer / "deltas").exists()
    refusal = ctrserve("drop", "m/1", "--store", fleet.url, check=False)
    assert "2 model instance(s) serve m/1" in refusal.stderr

    push(newer, fleet.url)
    expect_the_local_scores(fleet, 2, 0)
    eventually(lambda: not ctrserve("drop", "m/1", "--store", fleet.url, check=False).returncode)
    listing = ctrserve("pushed", "--store", fleet.url).stdout
    assert re.search(r"has 1 version\.\n.*\n.*\nm/2 .* complete +2", listing)
    expect_the_local_scores(fleet, 2, 0)


def test_a_restart_in_an_outage_waits_and_never_goes_back_to_older_weights(fleet, server, tmp_path):
    versions = [Dlrm(seed).publish(tmp_path / "repo", "m") for seed in (0, 1)]
    push(versions[1], server.url)
    partitions = server("KEYS", "*}0000000?")
    push(versions[0], server.url)
    request = fleet.dlrm.request(np.random.default_rng(0), 5)
    with serve(tmp_path / "repo", "--store", server.url, "--threads=1") as running:
        server("DEL", *partitions)
        (backend,) = running.backends()
        triton = backend.parent()
        backend.kill()
        running.wait_for("run `ctrserve push`; model m is not served")
        triton.kill()
        running.wait_for("waiting for another try: model m version 2 did not load")
        server("HDEL", "ctrserve:versions", version_of(versions[1]).id)
        running.wait_for("does not have m/2")
        push(versions[1], server.url)
        running.wait_for("serving again")
        assert ask(running, request)[0] == 2
        assert "version 1 is warm" not in running.log.read_text()


def test_no_server_starts_behind_one_that_has_a_delta_which_the_store_lost(server, model, tmp_path):
    folder = model.path / "1"
    model.update()
    push(folder, server.url)
    server("SAVE")
    model.update()
    push(folder, server.url, quick=True)
    replica = without_rows(model.path.parent, tmp_path / "replica")
    with serve(replica, "--store", server.url, "--threads=1") as running:
        server.kill()
        server.start()
        running.wait_for("has lost delta 2 of m/1")
        second = ctrserve(
            "serve", replica, "--store", server.url, *port_flags(free_ports(3)), check=False
        )
        assert second.returncode == 1
        assert "has lost delta 2 of m/1; run `ctrserve push`" in second.stderr
        repair = ctrserve("push", folder, "--store", server.url, "--quick")
        assert "it lacked delta 2 of m/1" in repair.stderr
        eventually(lambda: b"ctrserve-lost" not in server("CLIENT", "LIST"))
        model.check(Engine.load(replica / "m", store=server.url, **PATIENT).tables)


def test_no_password_is_in_any_output(fleet):
    texts = [fleet.pushing.stdout, fleet.pushing.stderr]
    for server in fleet.servers:
        texts += [server.log.read_text(), server.scrape()]
        texts += [" ".join(backend.parent().cmdline()) for backend in server.backends()]
    texts.append(ctrserve("push", fleet.folder, fleet.url, check=False).stderr)
    assert "goes after --store" in texts[-1]
    assert "rows: in valkey://127.0.0.1" in texts[2]
    assert not [t for t in texts if PASSWORD in t or quote(PASSWORD, safe="") in t]


def test_a_server_with_no_store_to_reach_says_so(fleet, server, tmp_path):
    repository = shutil.copytree(fleet.replica, tmp_path / "repo")
    assert (
        "does not have m/"
        in ctrserve("serve", repository, "--store", server.url, check=False).stderr
    )
    server.kill()
    done = ctrserve("serve", repository, "--store", server.url, check=False)
    assert done.returncode == 1
    assert re.search(f"error: the store {server.url}.*refused", done.stderr)


def test_plan_shows_each_node_and_what_is_lacking(fleet):
    shown = ctrserve("plan", fleet.folder, "--nodes=3", "--node-memory=1MiB").stdout
    assert len(re.findall(r"^[123] .* kB +1\.0 MB .* 3\d\.\d%", shown, re.MULTILINE)) == 3
    assert "Replicated into each server (384 bytes): tags" in shown
    done = ctrserve("plan", fleet.folder, "--nodes=3", "--node-memory=100kB", check=False)
    assert done.returncode == 1
    needed, lacking = re.search(r"needs (\S+) kB.* and (\S+) kB is lacking", done.stderr).groups()
    assert float(needed) - float(lacking) == pytest.approx(300, abs=0.2)
