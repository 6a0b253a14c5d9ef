"""What values render to. test_cluster.py installs the result, and test_pod.py runs it."""

import json
import re

import pytest
import yaml

from serving.supervisor.server import DRAIN_SECONDS, INTERRUPT_SECONDS
from tests.helm.chart import CHART, IMAGE, PVC, STORE, helm, only, pod_spec, render

pytestmark = pytest.mark.server

EVERYTHING = IMAGE | {
    "models": {"s3": {"url": "s3://bucket/repo", "secretName": "keys", "diskSize": "20Gi"}},
    "device": "cuda",
    "cache": "10%",
    "hostCache": 3_000_000_000,
    "autoscaling": {"enabled": True},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True},
    "loadTest": {"enabled": True, "model": "ads", "mountModels": True},
}
PUSHED = {"store": STORE | {"push": {"enabled": True, "models": ["ads", "demo/2"]}}}


def server(values):
    return pod_spec(render(PVC | values))["containers"][0]


def test_helm_3_and_4_agree_and_find_no_fault():
    for values in (EVERYTHING, EVERYTHING | PUSHED):
        for major in (3, 4):
            helm("lint", "--strict", CHART, values=values, major=major)
        assert render(values, major=3) == render(values, major=4)


@pytest.mark.parametrize(
    ("values", "threads"),
    [
        ({"resources": {"requests": {"cpu": "6500m"}}}, 6),
        ({"resources": {"requests": {"cpu": 0.25}}}, 1),
        ({"resources": {"limits": {"cpu": "16"}}, "instances": 3}, 5),
        ({"device": "cuda", "gpu": {"count": 2}}, 2),
    ],
)
def test_threads_follow_the_pods_cpus(values, threads):
    assert f"--threads={threads}" in server(values)["args"]


@pytest.mark.parametrize("size", [0, 2_000_000_000, "1.5GiB", "2Gi", "10%", ""])
def test_a_cache_size_reaches_the_server_as_written(size):
    arguments = server({"cache": size, "hostCache": size})["args"]
    expected = [] if size == "" else [f"--cache={size}", f"--host-cache={size}"]
    assert [argument for argument in arguments if "cache" in argument] == expected


def test_a_gpu_cache_does_not_count_against_host_memory():
    assert "--cache=60GiB" in server({"device": "cuda", "cache": "60GiB"})["args"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "set image.repository"),
        ({"models": {}}, "exactly one of models.pvc.claimName and models.s3.url"),
        ({"models": {"pvc": {"claimName": "a"}, "s3": {"url": "s3://b"}}}, "exactly one of"),
        ({"models": {"s3": {"url": "bucket/repo"}}}, "models/s3/url"),
        ({"replica": 3}, "'replica' not allowed"),
        ({"device": "gpu"}, "'cpu', 'cuda'"),
        ({"cache": "lots"}, "/cache"),
        ({"cache": "150%"}, "/cache"),
        ({"cache": "4GiB", "instances": 2}, "cache would take 8.0 GiB of host memory over 2"),
        ({"device": "cuda", "hostCache": "9GB"}, "resources.limits.memory (8Gi)"),
        ({"resources": {"limits": {"memory": None}}}, "missing property 'memory'"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "minReplicas is above"),
        ({"loadTest": {"enabled": True}}, "set loadTest.model"),
    ],
)
def test_bad_values_are_refused_by_name(values, message):
    done = helm("template", "ads", CHART, values=PVC | values, check=False)
    assert done.returncode != 0
    assert message in done.stderr


def test_a_users_text_stays_text():
    text = "a: \"b\" #{{ .Release.Name }} 'c'\n- $(HOME)"
    line = text.replace("\n", " ")
    values = IMAGE | {
        "models": {"s3": {"url": f"s3://bucket/{line}"}},
        "extraArgs": [text],
        "podAnnotations": {"note": text},
        "serviceAccountName": "123",
        "loadTest": {"enabled": True, "model": text},
    }
    objects = render(values)
    spec = pod_spec(objects)
    assert spec["initContainers"][0]["args"][0] == f"s3://bucket/{line}".replace("$", "$$")
    assert spec["containers"][0]["args"][-1] == text
    assert spec["serviceAccountName"] == "123"
    assert only(objects, "Deployment")["spec"]["template"]["metadata"]["annotations"] == {
        "note": text
    }
    assert pod_spec(objects, "Job")["containers"][0]["args"][0].endswith(text.replace("$", "$$"))


def test_any_release_name_gives_valid_names_of_its_own():
    releases = ["1.ads", "1-ads", "x" * 52 + "a", "x" * 52 + "b"]
    names = [{name for _, name in render(EVERYTHING | PUSHED, release)} for release in releases]
    joined = set().union(*names)
    assert len(joined) == sum(map(len, names))
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", name) for name in joined)


def test_alerts_and_the_dashboard_ship_unchanged():
    objects = render(EVERYTHING)
    alerts = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert only(objects, "PrometheusRule")["spec"] == alerts
    (dashboard,) = only(objects, "ConfigMap")["data"].values()
    assert json.loads(dashboard) == json.loads((CHART / "files/dashboard.json").read_text())


def test_the_service_monitor_finds_each_pods_metrics_once():
    objects = render(EVERYTHING)
    monitor = only(objects, "ServiceMonitor")["spec"]
    (endpoint,) = monitor["endpoints"]
    scraped = [
        port["targetPort"]
        for (kind, _), item in objects.items()
        if kind == "Service"
        and monitor["selector"]["matchLabels"].items() <= item["metadata"]["labels"].items()
        for port in item["spec"]["ports"]
        if port["name"] == endpoint["port"]
    ]
    assert scraped == ["metrics"]


def test_no_clients_means_only_the_releases_own_pods():
    objects = render(EVERYTHING | {"networkPolicy": {"clients": [], "scrapers": []}})
    test_pod = only(objects, "Pod")["metadata"]["labels"]
    load_pod = only(objects, "Job")["spec"]["template"]["metadata"]["labels"]
    for rule in only(objects, "NetworkPolicy")["spec"]["ingress"]:
        (peer,) = rule["from"]
        wanted = peer["podSelector"]["matchLabels"]
        assert wanted["app.kubernetes.io/instance"] == "ads"
        assert wanted.items() <= test_pod.items() & load_pod.items()


def test_kubernetes_waits_longer_than_the_server_does():
    spec = pod_spec(render(PVC | {"probes": {"startupSeconds": 7200, "stallSeconds": 100}}))
    (container,) = spec["containers"]
    sleep = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert spec["terminationGracePeriodSeconds"] > sleep + DRAIN_SECONDS + INTERRUPT_SECONDS
    startup = container["startupProbe"]
    assert {"name": "CTRSERVE_START_SECONDS", "value": "7200"} in container["env"]
    assert startup["periodSeconds"] * startup["failureThreshold"] > 7200
    assert min(container[f"{n}Probe"]["timeoutSeconds"] for n in ("liveness", "readiness")) > 100
