"""What a kubelet would do with a rendered pod, done with local processes.

Commands, arguments and variables are the chart's and the Dockerfile's. Only places change: a mount
becomes a folder, a container port a free port, and 0.0.0.0 and each Service become loopback.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

from serving.supervisor.binary import find_triton
from serving.supervisor.ports import free_ports
from tests.helm.chart import dockerfile, pod_spec
from tests.support.servers import eventually, interrupt


class Release:
    """The pods of one rendered release. `claims` are folders, and `secrets` map keys to text."""

    def __init__(self, objects, folder, claims=None, secrets=None):
        self.objects, self.folder = objects, folder
        self.claims, self.secrets = claims or {}, secrets or {}
        (self.server,) = pod_spec(objects)["containers"]
        self.ports = {
            port["name"]: free
            for port, free in zip(self.server["ports"], free_ports(3), strict=True)
        }
        self.tritonserver = _install_tritonserver(folder / "image")
        self.process = None
        self.log = folder / "server.log"
        self.outputs = []  # the output of every container and probe that has ended

    def address(self, port):
        return f"127.0.0.1:{self.ports[port]}"

    def run(self, kind):
        """Run a pod whose containers all end, and return the last one's result."""
        self.initialize(kind)
        (container,) = pod_spec(self.objects, kind)["containers"]
        return self.execute(kind, container, _command(container))

    def initialize(self, kind):
        for container in pod_spec(self.objects, kind).get("initContainers", []):
            if "restartPolicy" not in container:
                done = self.execute(kind, container, _command(container))
                assert done.returncode == 0, done.stdout + done.stderr

    @contextlib.contextmanager
    def sidecar(self):
        containers = pod_spec(self.objects)["initContainers"]
        (container,) = (item for item in containers if item.get("restartPolicy") == "Always")
        with subprocess.Popen(**self._launch("Deployment", container, _command(container))) as run:
            try:
                yield
            finally:
                run.terminate()
        assert run.returncode == 0

    def execute(self, kind, container, command):
        done = subprocess.run(
            **self._launch(kind, container, command), capture_output=True, text=True, timeout=300
        )
        self.outputs.append(done.stdout + done.stderr)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def probe(self, name):
        """Run a probe, and return None if it passes, or else what it said."""
        probe = self.server[f"{name}Probe"]
        if "exec" in probe:
            done = self.execute("Deployment", self.server, probe["exec"]["command"])
            return (done.stderr or "failed") if done.returncode else None
        url = f"http://{self.address(probe['httpGet']['port'])}{probe['httpGet']['path']}"
        try:
            urllib.request.urlopen(url, timeout=30).close()
        except OSError as error:
            return str(error)
        return None

    @contextlib.contextmanager
    def serving(self, meanwhile=lambda: None):
        """Start the server's container. Starting it again keeps its volumes, as a restart does."""
        log = self.log
        with log.open("w") as file:
            launch = self._launch("Deployment", self.server, _command(self.server))
            self.process = process = subprocess.Popen(**launch, stdout=file, stderr=file)
        try:
            meanwhile()
            eventually(lambda: process.poll() is not None or not self.probe("startup"), 300)
            assert process.poll() is None, log.read_text()
            eventually(lambda: not self.probe("readiness"))
            yield self
        finally:
            interrupt(process)

    def volume(self, kind, name):
        (volume,) = (v for v in pod_spec(self.objects, kind)["volumes"] if v["name"] == name)
        if "persistentVolumeClaim" in volume:
            return self.claims[volume["persistentVolumeClaim"]["claimName"]]
        folder = self.folder / kind / name
        folder.mkdir(parents=True, exist_ok=True)
        if secret := volume.get("secret"):
            content = self.secrets[secret["secretName"]]
            for item in secret.get("items", [{"key": key, "path": key} for key in content]):
                (folder / item["path"]).write_text(content[item["key"]])
        return folder

    def _launch(self, kind, container, command):
        """Return the `subprocess` arguments that run a container's command on this machine."""
        places = {"0.0.0.0": "127.0.0.1"}
        for mount in container["volumeMounts"]:
            folder = self.volume(kind, mount["name"]) / mount.get("subPath", "")
            places[mount["mountPath"]] = str(folder)
        for (object_kind, name), item in self.objects.items():
            if object_kind == "Service":
                for port in item["spec"]["ports"]:
                    places[f"{name}:{port['port']}"] = self.address(port["targetPort"])
        for port in container.get("ports", ()):
            places[str(port["containerPort"])] = str(self.ports[port["name"]])
            places[f"127.0.0.1:{port['containerPort']}"] = self.address(port["name"])
        pattern = re.compile(rf"(?:^|(?<==))({'|'.join(map(re.escape, places))})(?=/|$)")

        def local(text):
            return pattern.sub(lambda found: places[found[1]], text).replace("$$", "$")

        variables = dict(line.split("=", 1) for line in dockerfile("ENV"))
        del variables["NUMBA_CACHE_DIR"]  # an empty one would recompile every kernel
        for source in container.get("envFrom", ()):
            variables |= self.secrets[source["secretRef"]["name"]]
        for item in container.get("env", ()):
            key = item.get("valueFrom", {}).get("secretKeyRef")
            variables[item["name"]] = (
                self.secrets[key["name"]][key["key"]] if key else item["value"]
            )
        variables = {name: local(value) for name, value in variables.items()}
        variables["PATH"] = os.pathsep.join(
            [str(Path(sys.executable).parent), str(self.tritonserver.parent), os.defpath]
        )
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
        (workdir,) = dockerfile("WORKDIR")
        return {"args": list(map(local, command)), "env": variables, "cwd": places[workdir]}


def _command(container):
    (entrypoint,) = dockerfile("ENTRYPOINT")
    return container.get("command", json.loads(entrypoint)) + container["args"]


def _install_tritonserver(image):
    """Write a `tritonserver` that finds its own libraries and backends, as the image's does."""
    triton = find_triton(image / "backends")
    image.mkdir(parents=True, exist_ok=True)
    script = image / "tritonserver"
    script.write_text(
        f"""#!{sys.executable} -I
import os, sys
os.environ["LD_LIBRARY_PATH"] = {triton.environment.get("LD_LIBRARY_PATH", "")!r}
open(__file__ + ".ran", "w").close()
command = {triton.command!r} + sys.argv[1:]
os.execv(command[0], command)
"""
    )
    script.chmod(0o755)
    return script
