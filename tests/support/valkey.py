"""Real Valkey on loopback: one server, or a cluster of three primaries with a replica each."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote

import valkey
import valkey.crc

from serving.supervisor.ports import free_ports
from tests.support.certificates import tls_files
from tests.support.servers import eventually
from tests.support.tools import conda_bin

HASH_SLOTS = 16384


def hash_slot(key):
    return valkey.crc.key_slot(key if isinstance(key, bytes) else key.encode())


class Node:
    """One Valkey server, as a child process. Calling it sends it a command."""

    def __init__(self, folder, *, clustered=False, password=None, certificates=None):
        self.port, self.bus_port = free_ports(2)
        self.folder, self.certificates, self.process = folder / str(self.port), certificates, None
        self.folder.mkdir(parents=True)
        settings = {"bind": "127.0.0.1", "port": self.port, "dir": self.folder, "save": ""}
        settings |= {"logfile": "log", "repl-diskless-sync-delay": 0}
        options, query = {}, ""
        if password:
            settings |= {"requirepass": password, "primaryauth": password}
        if certificates:
            settings |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "optional"}
            settings |= {"tls-cluster": "yes", "tls-replication": "yes"}
            for name, file in (("cert", "tls.crt"), ("key", "tls.key"), ("ca-cert", "ca.crt")):
                settings[f"tls-{name}-file"] = certificates / file
            options = {"ssl": True, "ssl_ca_certs": str(certificates / "ca.crt")}
            query = f"?ssl_ca_certs={quote(str(certificates / 'ca.crt'))}"
        if clustered:
            settings |= {"cluster-enabled": "yes", "cluster-port": self.bus_port}
            settings |= {"cluster-node-timeout": 1500, "cluster-require-full-coverage": "no"}
            settings |= {"cluster-allow-replica-migration": "no", "repl-ping-replica-period": 1}
        self._flags = [str(word) for key in settings for word in (f"--{key}", settings[key])]
        secret = f":{quote(password, safe='')}@" if password else ""
        scheme = "valkeys" if certificates else "valkey"
        self.url = f"{scheme}://{secret}127.0.0.1:{self.port}{query}"
        self.client = valkey.Valkey("127.0.0.1", self.port, password=password, **options)

    def __call__(self, *command):
        return self.client.execute_command(*command)

    def start(self):
        program = conda_bin("valkey-server") / "valkey-server"
        self.process = subprocess.Popen([program, *self._flags])
        eventually(self._answers)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.client.connection_pool.disconnect()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @property
    def id(self):
        return self("CLUSTER", "MYID")

    @property
    def is_primary(self):
        return self.process.poll() is None and self.client.info("replication")["role"] == "master"

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.client.ping()
        except valkey.ConnectionError:
            return False


class Cluster:
    """Nodes that `form` makes a cluster of. The first `primary_count` start as its primaries."""

    def __init__(self, nodes, primary_count):
        self.nodes, self._primary_count = nodes, primary_count
        ports = ",".join(f"127.0.0.1:{node.port}" for node in nodes)
        self.url = nodes[0].url.replace(f"127.0.0.1:{nodes[0].port}", ports)

    @property
    def primaries(self):
        return [node for node in self.nodes if node.is_primary]

    def primary_for(self, slot):
        ranges = self.primaries[0]("CLUSTER", "SLOTS")
        port = next(primary[1] for low, high, primary, *_ in ranges if low <= slot <= high)
        return next(node for node in self.nodes if node.port == port)

    def form(self):
        primaries, replicas = self.nodes[: self._primary_count], self.nodes[self._primary_count :]
        for number, node in enumerate(primaries):
            node("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            low, high = (edge * HASH_SLOTS // self._primary_count for edge in (number, number + 1))
            node("CLUSTER", "ADDSLOTSRANGE", low, high - 1)
        for number, node in enumerate(self.nodes):
            for other in self.nodes[:number]:
                node("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        for primary, replica in zip(primaries, replicas, strict=False):
            eventually(lambda p=primary, r=replica: p.id in r("CLUSTER", "NODES"))
            replica("CLUSTER", "REPLICATE", primary.id)
        self.settle()

    def settle(self):
        """Start what was killed, and wait until every node sees every other in its role."""
        for node in self.nodes:
            if node.process.poll() is not None:
                node.start()

        def settled(node):
            listed = node("CLUSTER", "NODES")
            return (
                b"cluster_state:ok" in node("CLUSTER", "INFO")
                and b"fail" not in listed
                and listed.count(b"slave") == len(self.nodes) - self._primary_count
                and node.client.info("replication").get("master_link_status", "up") == "up"
            )

        eventually(lambda: all(map(settled, self.nodes)), 60)

    def start_moving(self, slot, target):
        """Move a hash slot's keys, and leave it half handed over. Returns what finishes that."""
        source = self.primary_for(slot)
        target("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        password = source.client.get_connection_kwargs()["password"]
        for key in source("CLUSTER", "GETKEYSINSLOT", slot, 100_000):
            login = ("AUTH", password) if password else ()
            source("MIGRATE", "127.0.0.1", target.port, key, 0, 5000, *login)

        def finish():
            for node in (target, source):
                node("CLUSTER", "SETSLOT", slot, "NODE", target.id)

        return finish


@contextlib.contextmanager
def _nodes(folder, count, password, tls):
    certificates = folder / "certificates" if tls else None
    if tls:
        certificates.mkdir(parents=True)
        for name, text in tls_files().items():
            (certificates / name).write_text(text)
    with contextlib.ExitStack() as stack:
        nodes = []
        for _ in range(count):
            node = Node(folder, clustered=count > 1, password=password, certificates=certificates)
            stack.callback(node.kill)
            node.start()
            nodes.append(node)
        yield nodes


@contextlib.contextmanager
def single(folder, password=None, tls=False):
    with _nodes(folder, 1, password, tls) as nodes:
        yield nodes[0]


@contextlib.contextmanager
def cluster(folder, password=None, tls=False, replicas=True, primaries=3):
    with _nodes(folder, 2 * primaries if replicas else primaries, password, tls) as nodes:
        formed = Cluster(nodes, primaries)
        formed.form()
        yield formed


if __name__ == "__main__":
    # PRIMARIES COMMAND...: run a command beside a cluster, whose URL is in its CTRSERVE_STORE.
    count = int(sys.argv[1])
    with (
        tempfile.TemporaryDirectory() as scratch,
        cluster(Path(scratch), replicas=count <= 3, primaries=count) as started,
    ):
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | {"CTRSERVE_STORE": started.url}))
