"""A real Kubernetes control plane on loopback. With no kubelet, Pods are made but never run."""

import contextlib
import json
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from serving.supervisor.ports import free_ports
from tests.support.servers import eventually
from tests.support.tools import conda_bin

CONTROLLERS = "deployment,replicaset,job,serviceaccount,garbagecollector,disruption,endpointslice"


@dataclass(frozen=True)
class Cluster:
    """A running control plane, reached through kubectl."""

    programs: Path
    kubeconfig: Path

    def kubectl(self, *arguments, given=None, check=True):
        done = subprocess.run(
            [self.programs / "kubectl", "--request-timeout=30s", *arguments],
            input=json.dumps(given),
            env={"HOME": str(self.kubeconfig.parent), "KUBECONFIG": str(self.kubeconfig)},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def create(self, item):
        self.kubectl("create", "--filename=-", given=item)

    def get(self, namespace, kinds, *options):
        done = self.kubectl("get", kinds, f"--namespace={namespace}", "--output=json", *options)
        return json.loads(done.stdout)["items"]


@contextlib.contextmanager
def control_plane(folder):
    """Run etcd, the API server and the controller manager, with their files in `folder`."""
    programs = conda_bin("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd")
    client, peer, api = free_ports(3)
    etcd, server = f"http://127.0.0.1:{client}", f"https://127.0.0.1:{api}"
    cluster = Cluster(programs, _write_credentials(folder, server))
    with contextlib.ExitStack() as stack:
        started = {}

        def start(program, *flags):
            with (folder / f"{program}.log").open("w") as log:
                process = subprocess.Popen(
                    [programs / program, *flags], cwd=folder, env={}, stdout=log, stderr=log
                )
            started[program] = process
            stack.callback(process.wait)
            stack.callback(process.kill)  # the data is thrown away, and an orderly stop is slow

        def answers(*arguments):
            for program, process in started.items():
                assert process.poll() is None, (folder / f"{program}.log").read_text()[-3000:]
            return cluster.kubectl(*arguments, check=False).returncode == 0

        start(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
            f"--initial-advertise-peer-urls=http://127.0.0.1:{peer}",
            f"--initial-cluster=default=http://127.0.0.1:{peer}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={api}",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            f"--service-account-issuer={server}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/24",  # only numbers in objects
        )
        eventually(lambda: answers("get", "--raw=/readyz"), 180)
        start(
            "kube-controller-manager",
            f"--kubeconfig={cluster.kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            "--flex-volume-plugin-dir=flex",
            f"--controllers={CONTROLLERS}",
        )
        eventually(lambda: answers("get", "serviceaccount", "default"), 180)
        yield cluster


def _write_credentials(folder, server):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "accounts.key").write_bytes(key)
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    trusted = {"server": server, "certificate-authority": str(folder / "certs/apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": trusted}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path = folder / "kubeconfig"
    path.touch(0o600)
    path.write_text(json.dumps(config))
    return path
