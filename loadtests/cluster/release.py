"""The release under test, and the pod that drives it."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadtests.cluster.namespace import TIMEOUT, CheckFailed, Namespace

RELEASE, SERVICE, DRIVER, MODELS = "check", "check-ctrserve", "driver", "models"
SERVERS = "app.kubernetes.io/component=server"

_CHART = str(Path(__file__).parents[2] / "helm")
_AWS_VARIABLES = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "DEFAULT_REGION")
_RESOURCES = {"requests": {"cpu": "200m"}, "limits": {"memory": "1Gi"}}


@dataclass(frozen=True)
class Options:
    image: str  # REPOSITORY:TAG
    s3_url: str  # if empty, the models are on a volume
    s3_endpoint: str
    storage_class: str  # if empty, the cluster's default


class Driver:
    """The running `loadtests.cluster.driver`."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin
        assert process.stdout
        self._steps, self._answers = process.stdin, process.stdout
        self._answer()  # The first version is published.

    def ask(self, step: str) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):
            print(step, file=self._steps, flush=True)
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        if not (line := self._answers.readline()):
            raise CheckFailed("the driver's pod has given up, for the reason above")
        return dict(json.loads(line))


class Release:
    """Two servers in a namespace, with their models on a volume or in S3."""

    def __init__(self, namespace: Namespace, options: Options) -> None:
        self._namespace, self._options = namespace, options
        self._s3_url = options.s3_url and f"{options.s3_url.rstrip('/')}/{namespace.name}"

    @contextlib.contextmanager
    def driver(self) -> Iterator[Driver]:
        """Start the driver's pod, and have it publish the first version."""
        self._create_driver_pod()
        self._namespace.run("kubectl", "wait", "--for=condition=Ready", f"pod/{DRIVER}", TIMEOUT)
        module = ["python3", "-m", "loadtests.cluster.driver", "/models/repo", SERVICE]
        s3 = [f"--s3-url={self._s3_url}", f"--s3-endpoint={self._options.s3_endpoint}"]
        command = self._namespace.command("kubectl", "exec", "--stdin", DRIVER, "--", *module, *s3)
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
            yield Driver(process)
        if process.returncode:
            raise CheckFailed("the driver's pod could not clear up, for the reason above")

    def install(self) -> None:
        repository, _, tag = self._options.image.rpartition(":")
        values: dict[str, Any] = {"image": {"repository": repository, "tag": tag}}
        values["resources"] = _RESOURCES
        if self._s3_url:
            s3 = {"url": self._s3_url, "endpoint": self._options.s3_endpoint, "secretName": MODELS}
            values["models"] = {"s3": s3}
        else:  # The volume may be one that only one node can mount.
            node = self._namespace.pods()[DRIVER]["spec"]["nodeName"]
            term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
            rule = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
            values["models"] = {"pvc": {"claimName": MODELS, "subPath": "repo"}}
            values["affinity"] = {"nodeAffinity": rule}
        self._helm("install", RELEASE, _CHART, "--values=-", "--wait", values=values)

    def test(self) -> None:
        self._helm("test", RELEASE)

    def upgrade(self) -> None:
        with self._replacing_every_server():
            self._helm("upgrade", RELEASE, _CHART, "--reuse-values", "--set=cache=50%", "--wait")

    def roll_back(self) -> None:
        with self._replacing_every_server():
            self._helm("rollback", RELEASE, "--wait")

    def delete_each_pod(self) -> None:
        """Delete the servers one by one, so that every caller loses its connection."""
        with self._replacing_every_server():
            for name in self._namespace.pods(SERVERS):
                self._namespace.run("kubectl", "delete", "pod", name, TIMEOUT)
                self._namespace.run("kubectl", "rollout", "status", f"deploy/{SERVICE}", TIMEOUT)

    def uninstall(self) -> None:
        with self._replacing_every_server():
            self._helm("uninstall", RELEASE, "--wait")
        self._namespace.run("kubectl", "delete", "pod", f"{SERVICE}-test", TIMEOUT)
        if left := self._namespace.pods().keys() - {DRIVER}:
            raise CheckFailed(f"the release has left the pods {', '.join(left)}")

    @contextlib.contextmanager
    def _replacing_every_server(self) -> Iterator[None]:
        """Check that no container has restarted so far, and wait for the servers to go."""
        servers = self._namespace.pods(SERVERS)
        for name, pod in servers.items():
            state = pod["status"]
            for each in state["containerStatuses"] + state.get("initContainerStatuses", []):
                if each["restartCount"]:
                    raise CheckFailed(f"the container {each['name']} of {name} has restarted")
        yield
        self._namespace.run("kubectl", "wait", "--for=delete", "pod", *servers, TIMEOUT)

    def _helm(self, *arguments: str, values: object = None) -> None:
        self._namespace.run("helm", *arguments, TIMEOUT, given=values)

    def _create_driver_pod(self) -> None:
        names = [f"AWS_{name}" for name in _AWS_VARIABLES] if self._s3_url else []
        keys = {name: os.environ[name] for name in names if name in os.environ}
        self._namespace.create("Secret", MODELS, stringData=keys)
        volume: dict[str, Any] = {"emptyDir": {}}
        if not self._s3_url:
            claim = {
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "1Gi"}},
                "storageClassName": self._options.storage_class or None,
            }
            self._namespace.create("PersistentVolumeClaim", MODELS, spec=claim)
            volume = {"persistentVolumeClaim": {"claimName": MODELS}}
        container = {
            "name": DRIVER,
            "image": self._options.image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["sleep", "infinity"],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "envFrom": [{"secretRef": {"name": MODELS}}],
            "resources": _RESOURCES,
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [{"name": MODELS, "mountPath": "/models"}],
        }
        security = {
            "runAsNonRoot": True,
            "fsGroup": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        spec = {
            "containers": [container],
            "securityContext": security,
            "terminationGracePeriodSeconds": 1,
            "volumes": [{"name": MODELS, **volume}],
        }
        self._namespace.create("Pod", DRIVER, spec=spec)
