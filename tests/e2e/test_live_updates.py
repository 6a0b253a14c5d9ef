"""A real server under steady load, while deltas and versions arrive."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from serving.protocol.metrics_page import samples
from serving.updates.compact import compact
from tests.support.deltas import Model
from tests.support.links import copy_of, repoint
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.server

SWAPS, DELTAS_A_SWAP, CLIENTS = 5, 10, 2
TOLERANCE = 1e-5


def ask(client, request):
    """The version and the delta that the reply names, and its scores."""
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in zip(("dense", "ids", "lengths"), request, strict=True)
    ]
    outputs = [triton.InferRequestedOutput(name) for name in ("score", "delta")]
    reply = client.infer("m", inputs, outputs=outputs, client_timeout=60)
    (delta,) = np.unique(reply.as_numpy("delta"))
    return (int(reply.get_response().model_version), int(delta)), reply.as_numpy("score")


def test_50_deltas_and_5_version_swaps_give_no_failed_request_and_no_wrong_score(model):
    ids, lengths = model.request()
    request = (model.rng.random((len(ids), 3), np.float32), ids, lengths)
    expected, stop = {(1, 0): model.dlrm.scores(*request)}, threading.Event()
    replies = [[] for _ in range(CLIENTS)]

    def send(own):
        with triton.InferenceServerClient(server.grpc) as client:
            while not stop.wait(0.02):
                own.append(ask(client, request))

    def served(state):
        for sender in senders:
            assert not sender.done(), sender.exception()
        return all(own and own[-1][0] == state for own in replies)

    def update():
        done = model.update()
        state = (int(done.version.name), done.number)
        expected[state] = model.dlrm.scores(*request)
        return state

    def gauges():
        return {s.name: s.value for s in samples(server.scrape()) if s.labels.get("version") == "6"}

    with serve(model.path.parent, "--cache=20%", "--threads=1") as server:
        with ThreadPoolExecutor(CLIENTS) as pool:
            senders = [pool.submit(send, own) for own in replies]
            try:
                for swap in range(SWAPS):
                    # The first comes while the version loads; some others come in a burst.
                    for turn in range(DELTAS_A_SWAP):
                        state = update()
                        if turn % 3 == 0:
                            eventually(lambda state=state: served(state), 200)
                    if swap % 2:
                        model = Model(model.path, seed=swap)
                        model.dlrm.publish(model.path.parent, "m")
                    else:
                        compact(model.path)
                    expected[swap + 2, 0] = model.dlrm.scores(*request)
                state = update()
                eventually(lambda: served(state), 200)

                (model.path / "6/deltas/2.delta").write_bytes(b"torn")
                eventually(lambda: gauges().get("ctrserve_delta_fault"))
                assert gauges()["ctrserve_delta"] == 1
                assert gauges()["ctrserve_overlay_bytes"] > 0
                assert "2.delta is truncated" in server.log.read_text()
                (model.path / "6/deltas/2.delta").unlink()
                state = update()
                eventually(lambda: served(state))
                eventually(lambda: gauges()["ctrserve_delta_fault"] == 0)
            finally:
                stop.set()
        for sender in senders:
            sender.result()

    for own in replies:
        states = [state for state, _ in own]
        assert states == sorted(states)
        for state, scores in own:
            np.testing.assert_allclose(scores, expected[state], atol=TOLERANCE, rtol=0)
    for (version, delta), scores in expected.items():  # or a stale reply would have passed
        assert not delta or np.abs(scores - expected[version, delta - 1]).max() > 10 * TOLERANCE


def test_a_server_follows_the_deltas_wherever_links_lead(model, tmp_path):
    ids, lengths = model.request()
    request = (model.rng.random((len(ids), 3), np.float32), ids, lengths)
    (model.path / "1/manifest.json").rename(tmp_path / "blob")
    (model.path / "1/manifest.json").symlink_to(tmp_path / "blob")
    model.update()
    forked = copy_of(model, tmp_path / "forked", "cp -rs")
    fewer = copy_of(model, tmp_path / "fewer", "cp -al")
    (link := tmp_path / "cur").symlink_to(model.path.parent)

    def expect(source, delta, fault=0):
        def holds():
            state, scores = ask(client, request)
            faults = [s.value for s in samples(server.scrape()) if s.name == "ctrserve_delta_fault"]
            right = np.allclose(scores, source.dlrm.scores(*request), atol=TOLERANCE, rtol=0)
            return (state, faults) == ((1, delta), [fault]) and right

        eventually(holds)

    with serve(link, "--threads=1") as server, triton.InferenceServerClient(server.grpc) as client:
        forked.update()
        model.update()
        expect(model, 2)
        repoint(link, forked.path.parent)
        expect(forked, 2)
        forked.path = link / "m"
        forked.update()
        expect(forked, 3)

        repoint(link, fewer.path.parent)
        expect(forked, 3, fault=1)
        fewer.update()
        fewer.update()
        expect(fewer, 3)

        (deltas := fewer.path / "1/deltas").rename(tmp_path / "unmounted")
        deltas.symlink_to(tmp_path / "volume")
        expect(fewer, 3, fault=1)
        (tmp_path / "unmounted").rename(tmp_path / "volume")
        fewer.update()
        expect(fewer, 4)
    model.check()
