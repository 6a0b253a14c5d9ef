"""One call of `Client` is scored by one version, while the server swaps them."""

import itertools

import numpy as np
import pytest

from serving import Client, ServerError
from serving.cli.rollback import rollback
from serving.connection import Connection
from tests.support.dlrm import Dlrm
from tests.support.servers import eventually, serve
from tests.support.small_graphs import SmallGraph

pytestmark = pytest.mark.server

PROTOCOLS = ("grpc", "http")
GRAPH = SmallGraph("""
g (int64[B] id) => (float[B, 1] score) {
  rows = Gather(item, id)
  score = MatMul(rows, head)
}""")


class Model:
    """A served model with versions 1 and 2, a batch for it, and each version's scores."""

    def __init__(self, repository, name):
        self.name, self.folder, self.version, self.scores = name, repository / name, 2, {}
        if name == "packed":
            dense, ids, _ = Dlrm().request(np.random.default_rng(0), 6)
            self.batch = {"dense": dense, "ids": ids}
            for version in (1, 2):
                Dlrm(version).publish(repository, name)
                self.scores[version] = Dlrm(version).scores(dense, ids)
        else:
            self.batch = {"id": np.arange(6)}
            for version in (1, 2):
                changed = {"head": GRAPH.weights()["head"] * version}
                GRAPH.publish(repository, name, changed=changed)
                self.scores[version] = GRAPH.outputs(self.batch, **changed)["score"]

    def swap(self, server):
        """Have the server replace the version that it serves with the other."""
        self.version = 3 - self.version
        said = f"model {self.name} serves version {self.version}"
        times = server.log.read_text().count(said)
        rollback(self.folder, to=self.version)
        server.wait_for(said, times + 1)

    def assert_served_by(self, client):
        scores = client.infer(self.batch)["score"]
        np.testing.assert_allclose(scores, self.scores[self.version], atol=1e-5)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    repository = tmp_path_factory.mktemp("versions") / "repo"
    return {name: Model(repository, name) for name in ("packed", "named")}


@pytest.fixture(scope="module")
def server(models):
    with serve(models["packed"].folder.parent, "--device=cpu", "--threads=1") as running:
        yield running


@pytest.fixture(autouse=True)
def parts_of_two_rows(monkeypatch):
    monkeypatch.setattr(Client, "max_rows", lambda _: 2)


@pytest.mark.parametrize("name", ["packed", "named"])
def test_a_swap_between_the_parts_of_a_batch(server, models, name, monkeypatch):
    """Each call is begun between the parts of the one before, so one swap interrupts them all."""
    model, infer, old = models[name], Connection.infer, models[name].version

    def scored_again(protocol):
        with Client(server.url(protocol), name, protocol, retries=1) as client:
            model.assert_served_by(client)

    def out_of_retries(protocol):
        with Client(server.url(protocol), name, protocol, retries=0) as client:
            with pytest.raises(ServerError, match="replaced between the parts") as refusal:
                client.infer(model.batch)
            assert refusal.value.status == "UNAVAILABLE"
            model.assert_served_by(client)

    def pinned(protocol):
        message = f"version {old} of model {name} is not served; the server has version {3 - old}$"
        with Client(server.url(protocol), name, protocol, version=old) as client:
            with pytest.raises(ServerError, match=message) as refusal:
                client.infer(model.batch)
            assert refusal.value.status == "NOT_FOUND"

    calls = list(itertools.product((scored_again, out_of_retries, pinned), PROTOCOLS))

    def next_call():
        call, protocol = calls.pop()
        call(protocol)

    def interrupted(*arguments):
        reply = infer(*arguments)
        if calls:
            next_call()
        elif model.version == old:
            model.swap(server)
        return reply

    monkeypatch.setattr(Connection, "infer", interrupted)
    next_call()
    assert model.version != old


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("name", ["packed", "named"])
def test_a_version_that_is_not_served_fails_with_no_retry(
    server, models, name, protocol, monkeypatch
):
    model, url = models[name], server.url(protocol)
    monkeypatch.setattr("serving.connection.random.uniform", lambda *_: pytest.fail("it paused"))
    with Client(url, name, protocol, version=model.version) as client:
        model.assert_served_by(client)
    for version in (3 - model.version, 9, 0):
        with Client(url, name, protocol, version=version) as client:
            with pytest.raises(ServerError, match=f"version {version} .* is not served") as refusal:
                client.infer(model.batch)
            assert refusal.value.status == "NOT_FOUND"


def test_a_pinned_version_is_waited_for_while_its_model_is_down(server, models):
    model = models["packed"]
    clients = [
        Client(server.url(protocol), model.name, protocol, version=model.version, retries=0)
        for protocol in PROTOCOLS
    ]

    def is_back(client):
        try:
            model.assert_served_by(client)
        except ServerError as error:
            statuses.add(error.status)
            return False
        return True

    statuses = set()
    eventually(lambda: len(server.backends(model.name)) == 1)
    server.backends(model.name)[0].kill()
    server.wait_for(f"unloading model {model.name}")
    eventually(lambda: sum(map(is_back, clients)) == len(clients), 120)
    assert statuses == {"UNAVAILABLE"}
    for client in clients:
        client.close()
