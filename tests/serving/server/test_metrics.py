"""The metrics of a real Triton, read directly and through a real Prometheus."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.request
from dataclasses import replace

import numpy as np
import pytest
import tritonclient.grpc
import yaml

from embedding_backend.base.errors import Error, InputError
from serving import Client, ServerError
from serving.protocol.environment import METRICS_ADDRESS
from serving.protocol.metrics_page import lookup_totals, samples
from serving.supervisor.binary import find_triton
from serving.supervisor.ports import free_ports
from tests.support.dlrm import Dlrm
from tests.support.models import Twin
from tests.support.prometheus import (
    ALERTS,
    DASHBOARD,
    DOCS,
    STORE,
    SUPERVISORS,
    documented_metrics,
    scraping,
)
from tests.support.servers import eventually, port_flags
from tests.support.string_graphs import publish_sites

pytestmark = pytest.mark.server

ODD = 'a"b\\n} 7,model="other" é'
SELECTOR = re.compile(r"\b(?:ctrserve|nv)_\w+(?:\{[^}]*\})?")
SETTINGS = """
instance_group { kind: KIND_CPU count: %d }
parameters { key: "cache" value { string_value: "%s" } }
parameters { key: "threads" value { string_value: "1" } }
"""


def odd_model():
    """The test model, with its table `tags` named ODD."""
    model = Dlrm()
    user, item, tags = model.twin.tables.values()
    features = (*model.spec.features[:-1], replace(model.spec.features[-1], table=ODD))
    model.twin = Twin([user, item, replace(tags, table=replace(tags.table, name=ODD))], features)
    model.spec = replace(model.spec, features=features)
    return model


class Triton:
    """`pair` has two instances and a cache; `other` has one and none; `text` takes strings."""

    def __init__(self, repository, ports):
        self.repository, self.model = repository, odd_model()
        self.http, self.grpc, self.metrics = (f"127.0.0.1:{port}" for port in ports)
        self.rng = np.random.default_rng(0)

    def page(self):
        with urllib.request.urlopen(f"http://{self.metrics}/metrics", timeout=30) as reply:
            return reply.read().decode()

    def series(self, name, **labels):
        page = samples(self.page())
        return [s for s in page if s.name == name and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.series(f"ctrserve_{name}", **labels))

    def pids(self, model):
        return {sample.labels["pid"] for sample in self.series("ctrserve_cache_bytes", model=model)}

    def send(self, name, sizes):
        requests = [self.model.request(self.rng, rows) for rows in sizes]
        with Client(self.grpc, name) as client:
            scores = [client.predict(*request) for request in requests]
        return np.concatenate([ids for _, ids, _ in requests]), np.concatenate(scores)

    def control(self, action, name):
        with tritonclient.grpc.InferenceServerClient(self.grpc) as client:
            getattr(client, action)(name)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """Started directly, since only then can a test unload a model."""
    folder, ports = tmp_path_factory.mktemp("metrics"), free_ports(3)
    server = Triton(folder / "models", ports)
    server.model.publish(server.repository, "pair")
    shutil.copytree(server.repository / "pair", server.repository / "other")
    publish_sites(server.repository, "text")
    for name, settings in (("pair", (2, "10%")), ("other", (1, "0")), ("text", (1, "0"))):
        with (server.repository / name / "config.pbtxt").open("a") as config:
            config.write(SETTINGS % settings)
    # `pair` sheds load as under `ctrserve serve`; `other` has a queue policy instead.
    config = server.repository / "other/config.pbtxt"
    policy = "dynamic_batching { default_queue_policy { } }"
    config.write_text(config.read_text().replace("dynamic_batching { }", policy))
    found = find_triton(folder / "backends")
    command = [
        *found.command,
        *port_flags(ports),
        *(f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")),
        f"--model-repository={server.repository}",
        "--model-control-mode=explicit",
        "--load-model=*",
        "--disable-auto-complete-config",
        "--log-info=false",
    ]

    def ready():
        assert process.poll() is None, "Triton stopped"
        with contextlib.suppress(OSError):
            return server.page()

    process = subprocess.Popen(command, env=found.environment | {METRICS_ADDRESS: server.metrics})
    try:
        eventually(ready, 300)
        yield server
        process.terminate()
        assert process.wait(120) == 0
    finally:
        process.kill()


def test_every_figure_is_exact_over_two_instances(triton):
    sizes = [1, 3, 100, 300] * 6
    ids, scores = triton.send("pair", sizes)
    with Client(triton.grpc, "pair") as client, pytest.raises(ServerError, match="ids"):
        client.predict(np.zeros((1, 3)), [[1]])

    def total(names, **labels):
        return sum(triton.total(name, model="pair", **labels) for name in names.split())

    def settles(name, value, **labels):
        eventually(lambda: total(name, **labels) == pytest.approx(value, rel=1e-9))

    settles("requests_total", len(sizes), outcome="answered")
    settles("requests_total", 1, outcome="refused")
    assert len(triton.pids("pair")) == 2
    twin = triton.model.twin
    for table in twin.tables:
        keys = [key for _, f, bag in twin.bags(ids) if f.table == table for key in bag]
        unknown = sum(twin.row(table, key) is None for key in keys)
        settles("unknown_ids_total", unknown, table=table)
        settles("cache_hits_total cache_misses_total", len(keys) - unknown, table=table)
    assert sum(lookup_totals(triton.metrics, "pair").values()) == ids.size
    for name in ("hits_total", "admissions_total", "evictions_total", "rows", "bytes"):
        eventually(lambda name=name: total(f"cache_{name}") > 0)

    for name, values in (("batch_rows", np.array(sizes)), ("score", scores)):
        settles(f"{name}_sum", values.sum(dtype=np.float64))
        settles(f"{name}_count", values.size)
        for limit in {s.labels["le"] for s in triton.series(f"ctrserve_{name}_bucket")}:
            settles(f"{name}_bucket", np.count_nonzero(values <= float(limit)), le=limit)
    settles("batch_seconds_bucket", len(sizes), le="+Inf")
    for stage in ("validate", "lookup", "dense", "reply"):
        assert total("stage_seconds_total", stage=stage) > 0
    # Only the refused request's time is in the stages but in no batch.
    eventually(lambda: 0 < total("batch_seconds_sum") < total("stage_seconds_total"))
    # ODD holds the text `model="other"`, which is not a label.
    assert lookup_totals(triton.metrics, "other") == {"hits": 0, "misses": 0, "unknown": 0}


def test_the_docs_define_every_metric_and_alert(triton):
    """With no store, the store's metrics must be absent. tests/helm finds them with one."""
    names = {re.sub("_(bucket|sum|count)$", "", sample.name) for sample in samples(triton.page())}
    defined = documented_metrics(store=False)
    assert defined - set(SUPERVISORS) == {name for name in names if name.startswith("ctrserve_")}
    alerts = set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    assert alerts == set(re.findall(r"^\| `(Ctrserve\w+)`", DOCS.read_text(), re.MULTILINE))


def test_prometheus_answers_every_dashboard_and_alert_query(triton, tmp_path):
    dashboard = json.loads(DASHBOARD.read_text())
    panels = [target["expr"] for p in dashboard["panels"] for target in p.get("targets", ())]
    variables = [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
    alerts = [rule["expr"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]]

    def result(query):
        for name, value in (("$job", "ctr"), ("$model", "pair|text"), ("$__rate_interval", "5m")):
            query = query.replace(name, value)
        return api("query", query=query)["result"]

    def has_numbers(query):
        triton.send("pair", [5])
        with Client(triton.grpc, "text") as client:
            client.infer({"site": ["München", "Paris"]})
        return any(item["value"][1] != "NaN" for item in result(query))

    with scraping(triton.metrics, tmp_path) as api:
        for query in panels:
            if STORE not in query:  # test_alerts.py has figures for those
                eventually(lambda query=query: has_numbers(query), 120)
        for query in (*panels, *variables, *alerts):
            selectors = SELECTOR.findall(query)
            assert selectors, query
            if selectors[0] in SUPERVISORS:  # test_containment.py reads those
                continue
            remote = {s for s in selectors if s.startswith(STORE)}
            assert {s.partition("{")[0] for s in remote} <= documented_metrics(store=True), query
            found = [result(selector) for selector in selectors if selector not in remote]
            assert all(found), query
            grouped = {n for by in re.findall(r"by \((.*?)\)", query) for n in by.split(", ")}
            labels = {label for items in found for label in items[0]["metric"]}
            labels |= {"job", "model", "version", "pid"} if remote else set()
            assert grouped - {"namespace"} <= labels, query  # Kubernetes adds that one
        assert ODD in api("label/table/values")
        healthy = ["ok"] * len(alerts)
        eventually(lambda: [r["health"] for r in api("rules")["groups"][0]["rules"]] == healthy)


def test_a_queue_policy_takes_the_place_of_shedding(triton):
    shedding = {s.labels["model"] for s in triton.series("ctrserve_shed_requests_total")}
    assert shedding == {"pair", "text"}


def test_unloading_takes_only_its_own_series(triton):
    # A changed file reloads the same version, whose new process overlaps the old one.
    old = triton.pids("other")
    (triton.repository / "other/1/model.py").touch()
    triton.control("load_model", "other")
    eventually(lambda: not triton.pids("other") & old, 120)
    for name in ("pair", "text"):
        triton.control("unload_model", name)

    def models_with_series():
        return {s.labels["model"] for s in samples(triton.page()) if "pid" in s.labels}

    eventually(lambda: models_with_series() == {"other"}, 120)
    ids, _ = triton.send("other", [4])
    eventually(lambda: sum(lookup_totals(triton.metrics, "other").values()) == ids.size)


def test_a_wrong_metrics_address_is_named(triton):
    with pytest.raises(InputError, match="must be HOST:PORT"):
        lookup_totals("nowhere", "pair")
    with pytest.raises(Error, match="has no metrics page"):
        lookup_totals(triton.http, "pair")
    with pytest.raises(Error, match="no metrics page answers"):
        lookup_totals(f"127.0.0.1:{free_ports(1)[0]}", "pair")
