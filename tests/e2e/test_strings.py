"""A model that was trained on string columns, from its conversion to its callers."""

import csv
import json
import subprocess
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils import murmurhash3_32
from torch import nn
from tritonclient.utils import InferenceServerException
from typer.testing import CliRunner

from embedding_backend.store.manifest import read_manifest, write_manifest
from embedding_backend.store.writer import sync_and_describe
from serving import Client
from serving.cli.main import app
from serving.protocol.metrics_page import samples
from tests.support.graphs import TABLE, make_graph
from tests.support.plain import plain_infer
from tests.support.servers import eventually, serve
from tests.support.string_graphs import SITES, publish_sites

pytestmark = pytest.mark.server

PROTOCOLS = ("grpc", "http")
WORDS = ["com.example.app", "München", "東京", "a b", '"q\\', "\U0001f600", "x" * 300, "07"]
BUCKETS = 101
SPEC = f"""
[inputs.site]
vocabulary = "sites.txt"
oov = 1
[inputs.history]
vocabulary = "sites.txt"
oov = 1
[inputs.device]
hash = "murmur3"
buckets = {BUCKETS}
"""
# In a backend's model.py, this stands in for a Triton that lacks the function.
NO_RAW_BYTES = "from serving.server import raw_text\nraw_text._HOOK = 'absent'\n"


def columns(rng, rows, length=3):
    def words(*shape):
        return rng.choice(np.array([*WORDS, "", "unseen", "a\0b"], object), shape)

    price = rng.random((rows, 1), np.float32)
    return {"site": words(rows), "history": words(rows, length), "device": words(rows), "x": price}


class Trained(nn.Module):
    """A trainer's whole pipeline, from strings to scores. Id 0 is padding, and 1 any other."""

    def __init__(self, words):
        super().__init__()
        self.ids = {word: number for number, word in enumerate(["", "[UNK]", *words])}
        torch.manual_seed(len(words))
        self.sites, self.devices = nn.Embedding(len(self.ids), 4), nn.Embedding(BUCKETS, 4)
        self.top = nn.Sequential(nn.Linear(13, 8), nn.ReLU(), nn.Linear(8, 1))
        log = columns(np.random.default_rng(0), 200)
        clicks = torch.tensor([[float(site in WORDS[::2])] for site in log["site"]])
        optimiser = torch.optim.SGD(self.parameters(), 0.5)
        for _ in range(20):
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy(self(*self.encode(log)), clicks).backward()
            optimiser.step()

    def encode(self, log):
        look_up = np.vectorize(lambda word: self.ids.get(word, 1), [np.int64])
        device = [murmurhash3_32(word, positive=True) % BUCKETS for word in log["device"]]
        arrays = (look_up(log["site"]), look_up(log["history"]), device, log["x"])
        return tuple(map(torch.tensor, arrays))

    def forward(self, site, history, device, x):
        seen = (self.sites(history) * (history > 0)[..., None]).sum(1)
        return self.top(torch.cat([self.sites(site), seen, self.devices(device), x], 1)).sigmoid()

    def scores(self, log):
        return self(*self.encode(log)).detach().numpy()

    def publish(self, repository):
        folder, example = repository.parent, columns(np.random.default_rng(0), 2)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self,
                self.encode(example),
                folder / "model.onnx",
                input_names=list(example),
                output_names=["p"],
                dynamic_axes={n: {0: "B"} for n in (*example, "p")} | {"history": {0: "B", 1: "L"}},
                dynamo=False,
            )
        (folder / "sites.txt").write_text("\r\n".join(self.ids), encoding="utf-8-sig")
        convert(folder / "model.onnx", SPEC, repository, "ads")


def convert(graph, spec, repository, name):
    (path := graph.with_name("spec.toml")).write_text(spec)
    arguments = ["convert", graph, "--spec", path, "--out", repository, "--name", name]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0


@pytest.fixture(scope="module")
def trained():
    """Version 2 gives the same words other ids, and lacks two of them."""
    return {"1": Trained(WORDS), "2": Trained(["unseen", *WORDS[:1:-1]])}


@pytest.fixture(scope="module")
def repository(trained, tmp_path_factory):
    """Beside `ads`, `mixed` has text that stays text, `ranked` shares a string, and `slow` takes
    the slow way."""
    repository = tmp_path_factory.mktemp("strings") / "repo"
    trained["1"].publish(repository)
    graph = make_graph(
        "y = Gather(item, id) same = Identity(note)",
        "int64 id, string[N] note",
        "float[4] y, string[N] same",
    )
    (path := repository.with_name("mixed.onnx")).write_bytes(graph.SerializeToString())
    convert(path, '[inputs.id]\nhash = "hex"', repository, "mixed")
    graph = make_graph(
        "u = Gather(item, site) v = Gather(item, ad) y = Add(u, v)", "int64[N] site, int64[N] ad"
    )
    path.write_bytes(graph.SerializeToString())
    path.with_name("shared.txt").write_text("\n".join(SITES), encoding="utf-8")
    convert(path, '[inputs.site]\nvocabulary = "shared.txt"\nshared = true', repository, "ranked")
    slow = publish_sites(repository, "slow")
    manifest = read_manifest(slow)
    (slow / "model.py").write_text(NO_RAW_BYTES + (slow / "model.py").read_text())
    manifest.files["model.py"] = sync_and_describe(slow / "model.py")
    write_manifest(slow, manifest)
    return repository


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, "--device=cpu", "--threads=1") as running:
        yield running


def on_wire(log):
    return {name: array.reshape(len(array), -1) for name, array in log.items()}


def by_curl(server, log):
    inputs = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": "BYTES" if array.dtype == object else "FP32",
            "data": array.tolist(),
        }
        for name, array in on_wire(log).items()
    ]
    url = f"http://{server.http}/v2/models/ads/infer"
    done = subprocess.run(
        ["curl", "-sS", "--noproxy", "*", "--max-time", "60", "--data-binary", "@-", url],
        input=json.dumps({"inputs": inputs}, ensure_ascii=False).encode(),
        capture_output=True,
        check=True,
    )
    reply = json.loads(done.stdout)
    (output,) = (output for output in reply["outputs"] if output["name"] == "p")
    return reply["model_version"], np.reshape(output["data"], output["shape"])


def call(server, way, log):
    """Return the version that answered, and its scores."""
    if way == "curl":
        return by_curl(server, log)
    reply = plain_infer(server, way, "ads", **on_wire(log))
    head = reply.get_response()
    return head.model_version if way == "grpc" else head["model_version"], reply.as_numpy("p")


def test_tokens_are_counted_by_input(server):
    log = {
        "site": ["München", "münchen"],
        "history": [["", "?", "??"], ["東京", "", "???"]],
        "device": ["a", "b"],
        "x": [[0], [1]],
    }
    with Client(server.grpc, "ads") as client:
        client.infer(log)

    def counts(name):
        series = samples(server.scrape(), f"ctrserve_{name}{{")
        return {s.labels["input"]: s.value for s in series if s.labels["model"] == "ads"}

    eventually(lambda: counts("tokens_total") == {"site": 2, "history": 6, "device": 2})
    eventually(lambda: counts("oov_tokens_total") == {"site": 1, "history": 3, "device": 0})


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_client_sends_any_number_of_strings(server, trained, protocol):
    with Client(server.url(protocol), "ads", protocol) as client:
        for rows, length in [(1, 1), (3, 0), (300, 40)]:
            log = columns(np.random.default_rng(rows), rows, length)
            assert_allclose(client.infer(log)["p"], trained["1"].scores(log), atol=1e-5)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_scalar_beside_text_that_stays_text_and_a_bad_string(server, protocol):
    with Client(server.url(protocol), "mixed", protocol) as client:
        for notes in ([], ["é\0", ""]):
            outputs = client.infer({"id": "1f", "note": notes})
            assert (outputs["y"].tolist(), outputs["same"].tolist()) == (TABLE[31].tolist(), notes)
    log = on_wire(columns(np.random.default_rng(0), 2))
    log["history"][1, 2] = b"M\xfcnchen"
    with pytest.raises(InferenceServerException, match=r"history: row 1, column 2 is .* not UTF-8"):
        plain_infer(server, protocol, "ads", **log)


def predict(server, model, log, folder):
    """Run `ctrserve predict` on some columns. Returns what it prints, and the outputs."""
    with (folder / "log.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([log, *zip(*log.values(), strict=True)])
    arguments = ["predict", folder / "log.csv", "--model", model, "--url", server.http]
    result = CliRunner().invoke(app, [*map(str, arguments), "--out", str(folder / "out.csv")])
    assert result.exit_code == 0, result.output
    return result.output, np.loadtxt(folder / "out.csv", delimiter=",", skiprows=1, ndmin=2)


def test_predict_gives_the_trainers_scores_for_string_columns(server, trained, tmp_path):
    log = columns(np.random.default_rng(0), 40)
    log["site"][0] = log["device"][0] = "x" * 300  # A NUL near the start would mark a binary file.
    lists = {name: map(json.dumps, log[name].tolist()) for name in ("history", "x")}
    printed, scores = predict(server, "ads", log | lists, tmp_path)
    assert_allclose(scores, trained["1"].scores(log), atol=1e-5)
    assert "0 of 200 ids are unknown" in printed


@pytest.mark.parametrize("rows", [1, 1025])
def test_predict_gives_each_row_its_own_shared_input(server, tmp_path, rows):
    sites, ads = np.random.default_rng(0).integers(len(SITES), size=(2, rows))
    log = {"site": np.array(SITES)[sites], "ad": ads}
    printed, scores = predict(server, "ranked", log, tmp_path)
    assert_allclose(scores, TABLE[sites] + TABLE[ads], atol=1e-5)
    assert f"0 of {2 * rows:,} ids are unknown" in printed


def test_the_slow_way_gives_the_same_ids_and_is_said_at_load(server):
    assert "slow: warning: this Triton does not call absent" in server.log.read_text()
    with Client(server.grpc, "slow") as client:
        assert_array_equal(client.infer({"site": [*SITES, ""]})["y"], TABLE[[0, 1, 2, 3, 4, 0]])
    assert server.log.read_text().count("strings take the slow way") == 1


def test_scores_are_the_trainers_while_a_swap_changes_the_vocabulary(server, repository, trained):
    ways, stop = ("curl", *PROTOCOLS), threading.Event()
    answered = set()

    def keep_calling(way):
        rng = np.random.default_rng(len(way))
        while not stop.wait(0.02):
            log = columns(rng, 16)
            version, scores = call(server, way, log)
            assert_allclose(scores, trained[version].scores(log), atol=1e-5, rtol=0)
            answered.add((way, version))

    def all_got(version):
        for caller in filter(Future.done, callers):
            caller.result()
        return answered >= {(way, version) for way in ways}

    trained["2"].publish(
        aside := repository.with_name("aside")
    )  # Torch's export is not threadsafe.
    with ThreadPoolExecutor(len(ways)) as threads:
        callers = [threads.submit(keep_calling, way) for way in ways]
        try:
            eventually(lambda: all_got("1"))
            (aside / "ads/1").rename(repository / "ads/2")
            eventually(lambda: all_got("2") and len(server.backends("ads")) == 1, 120)
        finally:
            stop.set()
    assert all_got("2")
    assert server.log.read_text().count("strings take the slow way") == 1  # that of `slow`
