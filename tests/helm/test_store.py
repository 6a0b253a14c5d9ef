"""The chart with a remote store: what it renders, and its push Job and server against Valkey."""

import contextlib
import json
import re
import shutil
import urllib.request

import numpy as np
import psutil
import pytest

from serving import Client
from serving.protocol.metrics_page import samples
from tests.helm.chart import CHART, IMAGE, PVC, STORE, helm, only, pod_spec, render
from tests.helm.pods import Release
from tests.support import prometheus, valkey
from tests.support.dlrm import Dlrm
from tests.support.servers import eventually

pytestmark = pytest.mark.server

PASSWORD = "hunter2"
PLAIN = "valkey://valkey.example:6379"
S3 = IMAGE | {"models": {"s3": {"url": "s3://bucket/repo", "diskSize": "1Gi"}}}


def variables(container):
    return {item["name"]: item.get("value") or item["valueFrom"] for item in container["env"]}


def test_no_store_leaves_no_trace():
    objects = render(S3)
    assert not re.search("store|tables|push", json.dumps(list(objects.values())), re.IGNORECASE)
    assert render(S3 | {"store": None}) == objects  # as --reuse-values may leave it


@pytest.mark.parametrize(
    ("store", "url", "files"),
    [
        ({"url": "redis://ads@[::1]/2"}, "redis://ads@[::1]/2", None),
        ({"url": "valkeys://$(USER)@a:1,b:2"}, "valkeys://$$(USER)@a:1,b:2", None),
        (
            {"url": "rediss://a:1?ssl_check_hostname=false", "tlsSecret": "123"},
            "rediss://a:1?ssl_check_hostname=false&ssl_ca_certs=/store-tls/ca.crt",
            ["ca.crt"],
        ),
        (
            STORE,
            f"{STORE['url']}?ssl_ca_certs=/store-tls/ca.crt"
            "&ssl_certfile=/store-tls/tls.crt&ssl_keyfile=/store-tls/tls.key",
            ["ca.crt", "tls.crt", "tls.key"],
        ),
    ],
)
def test_the_server_and_the_push_reach_the_store_alike(store, url, files):
    login = {"passwordSecret": "456", "passwordKey": "789"}
    objects = render(PVC | {"store": store | login | {"push": {"enabled": True}}})
    for kind in ("Deployment", "Job"):
        spec = pod_spec(objects, kind)
        (container,) = spec["containers"]
        assert container["args"][0] == "/models"
        assert f"--store={url}" in container["args"]
        reference = {"secretKeyRef": {"name": "456", "key": "789"}}
        assert variables(container)["CTRSERVE_STORE_PASSWORD"] == reference
        secrets = [volume["secret"] for volume in spec["volumes"] if "secret" in volume]
        items = [{"key": name, "path": name} for name in files or ()]
        assert secrets == ([{"secretName": store["tlsSecret"], "items": items}] if files else [])


@pytest.mark.parametrize("wait", [0, 1_000_000])
def test_kubernetes_waits_for_the_push_and_then_for_the_load(wait):
    store = {"url": PLAIN, "waitSeconds": wait, "onOutage": "default", "timeoutMs": 80}
    objects = render(PVC | {"store": store, "loadTest": {"enabled": True, "model": "ads"}})
    (server,) = pod_spec(objects)["containers"]
    assert server["args"][-2:] == ["--on-outage=default", "--set=store_timeout_ms=80"]
    given = variables(server)
    assert given.get("CTRSERVE_STORE_WAIT_SECONDS") == (str(wait) if wait else None)
    allowed = wait + int(given["CTRSERVE_START_SECONDS"])
    probe = server["startupProbe"]["periodSeconds"] * server["startupProbe"]["failureThreshold"]
    assert allowed < probe < only(objects, "Deployment")["spec"]["progressDeadlineSeconds"]
    assert f"--wait={allowed}" in pod_spec(objects, "Job")["initContainers"][0]["args"]


def test_only_the_jobs_copy_rows_from_s3():
    odd = "a: \"b\" #{{ .Release.Name }} 'c' $(HOME)"
    text = odd.replace("$", "$$")
    push = {"enabled": True, "models": [odd, "demo/2"], "diskSize": "200Gi", "extraArgs": [odd]}
    load = {"enabled": True, "model": "ads", "mountModels": True}
    placed = {"nodeSelector": {"disk": "true"}, "tolerations": [{"operator": "Exists"}]}
    objects = render(S3 | {"store": {"url": PLAIN, "push": push | placed}, "loadTest": load})
    pushing, loading = (
        objects["Job", f"ads-ctrserve-{name}-1"]["spec"]["template"]["spec"]
        for name in ("push", "load")
    )

    def copy(container):
        return container["args"][2:], container["resources"]["requests"].get("ephemeral-storage")

    assert list(map(copy, pod_spec(objects)["initContainers"])) == [
        (["--no-tables"], "1Gi"),
        (["--every=5", "--no-tables"], None),
    ]
    assert copy(loading["initContainers"][0]) == (["--keep=1", "--only=ads"], "200Gi")
    fetch, *pushes = pushing["initContainers"] + pushing["containers"]
    assert copy(fetch) == (["--keep=1", f"--only={text}", "--only=demo/2"], "200Gi")
    assert [container["args"] for container in pushes] == [
        [f"/models/{path}", f"--store={PLAIN}", odd] for path in (text, "demo/2")
    ]
    assert placed.items() <= pushing.items()
    assert pushing["restartPolicy"] == "OnFailure"  # a new pod would copy the rows again


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"store": {"url": f"valkey://:{PASSWORD}@a:1"}}, "store.url holds a password"),
        ({"store": {"url": f"rediss://me:/?#\n{PASSWORD}@@a:1"}}, "store.url holds a password"),
        ({"store": {"url": f"valkey://{PASSWORD}@a:1"}}, "is read as one"),
        ({"store": {"url": f"me:{PASSWORD}@a:1"}}, "store.url holds a password"),
        ({"store": {"url": f"{PLAIN}?password={PASSWORD}"}}, "store.url holds a password"),
        ({"store": {"url": f"{PLAIN}?auth={PASSWORD}"}}, "store.url must be valkey://"),
        ({"store": {"url": f"valkey://me:{PASSWORD}"}}, "store.url must be valkey://"),
        ({"extraArgs": ["--store", f"valkey://:{PASSWORD}@a:1"]}, "set store.url instead"),
        ({"store": {"push": {"extraArgs": [f"--store={PASSWORD}"]}}}, "set store.url instead"),
        ({"extraEnv": [{"name": "CTRSERVE_STORE", "value": PASSWORD}]}, "set store.url instead"),
        ({"extraEnv": [{"name": "CTRSERVE_STORE_PASSWORD", "value": PASSWORD}]}, "in a Secret"),
        ({"store": {"url": PLAIN, "password": PASSWORD}}, "'password' not allowed"),
        ({"store": {"push": {"enabled": True}}}, "store.push.enabled needs store.url"),
        ({"store": {"passwordSecret": "a"}}, "store.passwordSecret needs store.url"),
        ({"store": {"tlsSecret": "a"}}, "store.tlsSecret needs store.url"),
        ({"store": {"url": "redis://a:1", "tlsSecret": "a"}}, "begin store.url with valkeys://"),
        ({"store": STORE | {"tlsSecret": ""}}, "store.clientCertificate needs store.tlsSecret"),
        ({"store": STORE | {"url": "valkeys://a:1?ssl_ca_certs=/a"}}, "take their paths out"),
        ({"store": {"url": PLAIN, "timeoutMs": 2001}}, "/store/timeoutMs"),
        ({"store": {"url": PLAIN, "push": {"models": ["../etc"]}}}, "/store/push/models/0"),
    ],
)
def test_bad_values_are_refused_without_repeating_a_password(values, message):
    done = helm("template", "ads", CHART, values=PVC | values, check=False)
    assert done.returncode != 0
    assert message in done.stderr
    assert PASSWORD not in done.stdout + done.stderr


def test_the_notes_name_the_push_job():
    values = PVC | {"store": {"url": PLAIN, "push": {"enabled": True}}}
    notes = helm("install", "ads", CHART, "--dry-run=client", values=values).stdout
    (named,) = re.findall(r"logs --follow job/(\S+)", notes)
    assert named == only(render(values), "Job")["metadata"]["name"]


def test_a_pod_without_rows_waits_for_the_push_job_and_scores(bucket, tmp_path):
    """Version 1 is pushed, and two newer ones are not."""
    model, password = Dlrm(), f"{PASSWORD} @:/%2F#"
    model.publish(tmp_path / "repo", "ads")
    shutil.copytree(Dlrm(1).publish(tmp_path / "repo", "ads"), tmp_path / "repo/ads/3")
    bucket.upload(tmp_path / "repo", "repo")
    s3 = {"url": f"{bucket.url}/repo", "endpoint": bucket.endpoint, "secretName": "keys"}

    with valkey.single(tmp_path / "valkey", password=password, tls=True) as server:
        server("CONFIG", "SET", "tls-auth-clients", "yes")
        push = {"enabled": True, "models": ["ads/1"]}
        store = STORE | {"url": f"valkeys://127.0.0.1:{server.port}", "timeoutMs": 2000}
        objects = render(IMAGE | {"models": {"s3": s3}, "store": store | {"push": push}})
        secrets = {
            "keys": bucket.keys,
            "valkey": {"password": password},
            "valkey-tls": {path.name: path.read_text() for path in server.certificates.iterdir()},
        }
        release = Release(objects, tmp_path / "pods", secrets=secrets)
        release.initialize("Deployment")
        assert not list(release.volume("Deployment", "models").rglob("tables"))

        def push_once_the_server_has_asked():
            eventually(
                lambda: "waiting for" in release.log.read_text() or release.process.poll(), 120
            )
            assert release.process.poll() is None, release.log.read_text()
            assert release.probe("startup")
            done = release.run("Job")
            assert done.returncode == 0, done.stdout + done.stderr

        with release.serving(meanwhile=push_once_the_server_has_asked):
            request = model.request(np.random.default_rng(0), 64)
            with Client(release.address("grpc"), "ads") as client:
                scores = client.predict(*request)
            np.testing.assert_allclose(scores, model.scores(*request), atol=1e-5)

            shown = []
            for route in ("v2/models/ads/config", "metrics"):
                address = release.address("metrics" if route == "metrics" else "http")
                with urllib.request.urlopen(f"http://{address}/{route}", timeout=30) as reply:
                    shown.append(reply.read().decode())
            names = {s.name for s in samples(shown[-1]) if s.name.startswith(prometheus.STORE)}
            assert names == prometheus.documented_metrics(store=True)
            supervisor = psutil.Process(release.process.pid)
            for process in (supervisor, *supervisor.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    shown += process.cmdline()

    for text in (*shown, *release.outputs, release.log.read_text(), str(objects)):
        assert PASSWORD not in text
