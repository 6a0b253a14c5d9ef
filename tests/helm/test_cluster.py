"""The chart on a real control plane, in namespaces that enforce the `restricted` level."""

import json

import pytest

from tests.helm.chart import CHART, IMAGE, PVC, STORE, helm, only, render
from tests.helm.cluster import control_plane
from tests.support.servers import eventually

pytestmark = pytest.mark.server

SERVERS = "--selector=app.kubernetes.io/component=server"
MODES = {
    "cpu": PVC,
    "gpu": PVC
    | {
        "device": "cuda",
        "cache": "20GiB",
        "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True},
    },
    "s3": IMAGE
    | {
        "models": {"s3": {"url": "s3://bucket/repo", "secretName": "keys", "diskSize": "20Gi"}},
        "access": {"apiKeySecret": "key", "tlsSecret": "tls"},
        "loadTest": {"enabled": True, "model": "ads", "mountModels": True},
    },
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as running:
        for kind in ("ServiceMonitor", "PrometheusRule"):
            running.create(operator_resource(kind))
        running.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield running


def operator_resource(kind):
    """A stand-in for one of the Prometheus Operator's definitions, which accepts any fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": name, "labels": labels}
        cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        eventually(lambda: self.get("serviceaccounts"))

    def helm(self, *arguments, **options):
        scope = f"--namespace={self.name}"
        return helm(*arguments, scope, kubeconfig=self.cluster.kubeconfig, **options)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(*arguments, f"--namespace={self.name}", **options)

    def get(self, kinds, *options):
        return self.cluster.get(self.name, kinds, *options)

    def tags(self):
        """The image tag of each server pod."""
        pods = self.get("pods", SERVERS)
        return sorted(pod["spec"]["containers"][0]["image"].split(":")[1] for pod in pods)

    def roll_out(self, tag):
        """Report pods ready, as their kubelets would, until only two of this tag are left."""

        def step():
            for pod in self.get("pods", SERVERS):
                if pod["status"]["phase"] == "Pending":
                    status = {
                        "phase": "Running",
                        "conditions": [{"type": "Ready", "status": "True"}],
                    }
                    patch = f"--patch={json.dumps({'status': status})}"
                    self.kubectl(
                        "patch", "pod", pod["metadata"]["name"], "--subresource=status", patch
                    )
            (deployment,) = self.get("deployments")
            return deployment["status"].get("readyReplicas") == 2 and self.tags() == [tag, tag]

        eventually(step, 120)


@pytest.mark.parametrize(("mode", "major"), [("cpu", 4), ("gpu", 4), ("s3", 3)])
def test_install_upgrade_roll_back_and_uninstall(cluster, mode, major):
    space, values = Namespace(cluster, mode), MODES[mode]
    objects = list(render(values).values())  # with the test pod, which installing leaves out
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    space.kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", given=listed)

    installed = space.helm("install", "ads", CHART, "--set=image.tag=a", values=values, major=major)
    assert installed.stderr == ""
    space.roll_out("a")
    spec = space.get("pods", SERVERS)[0]["spec"]
    gpus = spec["containers"][0]["resources"]["requests"].get("nvidia.com/gpu")
    assert gpus == ("1" if mode == "gpu" else None)
    policies = [item.get("restartPolicy") for item in spec.get("initContainers", [])]
    assert policies == ([None, "Always"] if mode == "s3" else [])
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in spec["volumes"]
    if mode == "s3":
        eventually(lambda: space.get("pods", "--selector=app.kubernetes.io/component=load-test"))
    budget = {"expectedPods": 2, "disruptionsAllowed": 1}
    eventually(lambda: budget.items() <= space.get("pdb")[0]["status"].items())

    space.helm("upgrade", "ads", CHART, "--set=image.tag=b", values=values, major=major)
    # The old pods stay until a new one is ready.
    eventually(lambda: space.tags() == ["a", "a", "b"])
    space.roll_out("b")

    space.helm("rollback", "ads", "1", major=major)
    space.roll_out("a")

    space.helm("uninstall", "ads", major=major)
    assert space.get("deployments,services,jobs,pdb,networkpolicies,prometheusrules") == []


def test_each_revision_pushes_while_its_servers_wait(cluster):
    store = STORE | {"push": {"enabled": True, "models": ["ads", "demo/2"], "diskSize": "200Gi"}}
    space, values = Namespace(cluster, "store"), MODES["s3"] | {"store": store}
    listed = {"apiVersion": "v1", "kind": "List", "items": list(render(values).values())}
    space.kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", given=listed)

    def pushes():
        pods = space.get("pods", "--selector=app.kubernetes.io/component=push")
        return [pod["metadata"]["labels"]["job-name"] for pod in pods]

    # No pod ever runs here, so both exist only if neither waits for the other.
    assert space.helm("install", "ads", CHART, values=values).stderr == ""
    eventually(lambda: "ads-ctrserve-push-1" in pushes() and space.get("pods", SERVERS))
    assert "push" not in space.helm("get", "hooks", "ads").stdout
    space.helm("upgrade", "ads", CHART, values=PVC | {"store": store})
    eventually(lambda: "ads-ctrserve-push-2" in pushes())
    assert space.get("jobs", "--field-selector=metadata.name=ads-ctrserve-push-1") == []


def test_an_upgrade_leaves_the_autoscalers_count_alone(cluster):
    space, values = Namespace(cluster, "scaled"), PVC | {"autoscaling": {"enabled": True}}
    space.helm("install", "ads", CHART, values=values)
    target = space.get("hpa")[0]["spec"]["scaleTargetRef"]
    space.kubectl("scale", target["kind"], target["name"], "--replicas=5")
    space.helm("upgrade", "ads", CHART, "--set=cache=1GiB", values=values)
    assert space.get("deployments")[0]["spec"]["replicas"] == 5


def test_the_namespaces_do_refuse_a_pod_that_is_not_restricted(cluster):
    pod = only(render(PVC | {"podSecurityContext": {"runAsUser": 0}}), "Pod")
    done = Namespace(cluster, "root").kubectl("create", "--filename=-", given=pod, check=False)
    assert 'violates PodSecurity "restricted' in done.stderr
