"""`ctrserve loadtest` against a real server, from a folder that is not the checkout."""

import base64
import json
import shlex
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from tritonclient import grpc, utils

from embedding_backend.base.errors import InputError
from loadtests.generator.workload import Workload
from loadtests.perf_input import write_input
from tests.support import small_graphs as graphs
from tests.support.dlrm import Dlrm
from tests.support.servers import ctrserve, serve

pytestmark = pytest.mark.server

LOGS = {
    "bags": "tags,history,item,user,x1,x2,x3\n"
    + "1 2,3|4|5,6,7,0.1,0.2,0.3\n,,8,9,1,2,3\n3,,1,2,0,0,0\n",
    "words": "words\n"
    + '"[[""Zürich"", """"], [""a b"", ""NA""]]"\n"[[""NA"", ""x""]]"\n"[[""a b"", ""a b""]]"\n',
    "flat": "values,ends\n4 5 6 7,0 3\n8,0\n",
}
BRIEFLY = ("--p99-ms=60000", "--seconds=0.25", "--rows=1-5")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    Dlrm().publish(root / "repo", "bags")
    graphs.WORDS.publish(root / "repo", "words")
    graphs.FLAT.publish(root / "repo", "flat")
    for model, text in LOGS.items():
        (root / f"{model}.csv").write_text(text, encoding="utf-8")
    (root / "loadtests").mkdir()  # a package of the user's own
    (root / "loadtests/__init__.py").touch()
    with serve(root / "repo", "--threads=1", "--device=cpu") as server:
        yield SimpleNamespace(root=root, server=server)


def test_capacity_replays_bags_from_a_pipe_and_says_how_it_read_them(site):
    flags = ("--model=bags", f"--url={site.server.grpc}", "--log=/dev/stdin", "--ids=hex")
    flags += ("--out=report", "--warm-up=0", "--start-rate=20", "--max-rate=20", *BRIEFLY)
    done = ctrserve("loadtest", "capacity", *flags, cwd=site.root, input=LOGS["bags"])
    assert done.stdout.count("as hexadecimal") == 1
    (step,) = json.loads((site.root / "report/report.json").read_text())["steps"]
    assert (step["verdict"], step["answered"]) == ("held", 5)


@pytest.mark.parametrize(("protocol", "log"), [("http", "words.csv"), ("grpc", "")])
def test_run_sends_strings(site, protocol, log):
    flags = ("--model=words", f"--url={site.server.url(protocol)}", f"--protocol={protocol}")
    flags += ("--headless", "--rate=40", f"--log={log}", *BRIEFLY)
    done = ctrserve("loadtest", "run", *flags, cwd=site.root, stdin=subprocess.DEVNULL)
    assert "held: " in done.stderr


def sent_as_perf_analyzer_does(site, command):
    """Return the first output of each request, in which consecutive entries are joined."""
    words = dict(zip(command[1::2], command[2::2], strict=False))
    model, batch = words["-m"], int(words["-b"])
    entries = json.loads((site.root / words["--input-data"]).read_text())["data"]
    with grpc.InferenceServerClient(words["-u"]) as client:
        joins = client.get_model_config(model).config.max_batch_size > 0
        metadata = client.get_model_metadata(model)
        datatypes = {tensor.name: tensor.datatype for tensor in metadata.inputs}
        if batch > 1:
            assert len({str([each["shape"] for each in e.values()]) for e in entries}) == 1
        outputs = []
        for start in range(0, len(entries), batch):
            inputs = []
            for name, first in entries[start].items():
                data = b"".join(base64.b64decode(e[name]["b64"]) for e in entries[start:][:batch])
                if datatypes[name] == "BYTES":
                    values = utils.deserialize_bytes_tensor(data)
                else:
                    values = np.frombuffer(data, utils.triton_to_np_dtype(datatypes[name]))
                shape = [batch] * joins + first["shape"]
                inputs.append(grpc.InferInput(name, shape, datatypes[name]))
                inputs[-1].set_data_from_numpy(values.reshape(shape))
            outputs.append(client.infer(model, inputs).as_numpy(metadata.outputs[0].name))
    return np.concatenate(outputs).ravel()


def perf_input(site, model, count, **options):
    workload = Workload(site.server.grpc, model, **options)
    return write_input(workload, count, site.root / f"{model}.json")


def test_perf_analyzers_file_scores_as_the_log_does(site):
    flags = ("--model=bags", f"--url={site.server.grpc}", "--log=bags.csv", "--rows=1-3")
    flags += ("--requests=3", "--out=my input.json")
    command = shlex.split(ctrserve("loadtest", "perf-input", *flags, cwd=site.root).stdout)
    dense = np.float32([[0.1, 0.2, 0.3], [1, 2, 3], [0, 0, 0]])
    ids = np.array([[7, 6, 3, 4, 5, 1, 2], [9, 8, 0, 0, 0, 0, 0], [2, 1, 3, 0, 0, 0, 0]])
    expected = Dlrm().scores(dense, ids, np.array([[1, 1, 3, 2], [1, 1, 0, 0], [1, 1, 0, 1]]))
    scores = sent_as_perf_analyzer_does(site, command)
    np.testing.assert_allclose(scores, np.tile(expected.ravel(), 2), atol=1e-5)


def test_perf_analyzers_file_holds_the_models_own_ids(site):
    command = perf_input(site, "bags", 2, rows="50", repository=str(site.root / "repo"))
    assert len(set(sent_as_perf_analyzer_does(site, command))) == 100
    twin = Dlrm().twin
    for entry in json.loads((site.root / "bags.json").read_text())["data"]:
        ids = np.frombuffer(base64.b64decode(entry["ids"]["b64"]), np.int64)
        assert twin.row("user", ids[0]) is not None


def test_perf_analyzer_gets_one_length_of_sequence_unless_it_joins_no_rows(site, caplog):
    def total(*pairs):
        return graphs.WORDS.outputs({"words": np.array([pairs], object)})["total"].item()

    short, long = [total(["NA", "x"]), total(["a b", "a b"])], total(["Zürich", ""], ["a b", "NA"])
    log = str(site.root / "words.csv")
    joined = sent_as_perf_analyzer_does(site, perf_input(site, "words", 2, rows="2", log=log))
    np.testing.assert_allclose(joined, short * 2, atol=1e-5)
    assert "the 2 of 3 rows that have words [1, 2]" in caplog.text
    single = sent_as_perf_analyzer_does(site, perf_input(site, "words", 30, rows="1", log=log))
    np.testing.assert_allclose(np.unique(single), sorted([*short, long]), atol=1e-5)


def test_an_unbatched_models_entries_are_whole_requests(site):
    command = perf_input(site, "flat", 2, log=str(site.root / "flat.csv"))
    requests = ({"values": [4, 5, 6, 7], "ends": [0, 3]}, {"values": [8], "ends": [0]})
    expected = np.concatenate([graphs.FLAT.outputs(request)["total"] for request in requests])
    np.testing.assert_allclose(sent_as_perf_analyzer_does(site, command), expected[:, 0], atol=1e-5)


def test_the_default_file_is_one_that_perf_analyzer_loads_quickly(site, caplog):
    perf_input(site, "bags", None, rows="1000")  # of three inputs, so 60 MB a request
    assert len(json.loads((site.root / "bags.json").read_text())["data"]) == 2000
    assert "slow to start" not in caplog.text
    perf_input(site, "bags", 3, rows="1000")
    assert "take about 171 MiB" in caplog.text


def test_the_log_is_never_overwritten(site):
    log = site.root / "bags.csv"
    with pytest.raises(InputError, match="is the log"):
        write_input(Workload(site.server.grpc, "bags", log=str(log)), 1, log)


@pytest.mark.parametrize("module", ["capacity", "run"])
def test_a_missing_locust_is_named(module):
    script = "import runpy, sys; sys.modules['locust'] = None; runpy.run_module(sys.argv[1])"
    command = [sys.executable, "-c", script, f"loadtests.{module}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2
    assert done.stderr.startswith("error: load tests need locust")
