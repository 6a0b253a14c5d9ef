"""A namespace of the check's own, and kubectl and helm within it."""

import contextlib
import json
import secrets
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

TIMEOUT = "--timeout=10m"


class CheckFailed(Exception):
    """A step could not be done."""


class Namespace:
    def __init__(self, name: str) -> None:
        self.name = name

    def command(self, program: str, *arguments: str) -> list[str]:
        return [program, f"--namespace={self.name}", *arguments]

    def run(self, program: str, *arguments: str, given: object = None) -> str:
        """Run kubectl or helm, with `given` as JSON on its input, and return what it prints."""
        command = self.command(program, *arguments)
        done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
        if done.returncode:
            raise CheckFailed(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def create(self, kind: str, name: str, **fields: Any) -> None:
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
        self.run("kubectl", "create", "--filename=-", given=manifest)

    def pods(self, selector: str = "") -> dict[str, Any]:
        found = self.run("kubectl", "get", "pods", f"--selector={selector}", "--output=json")
        return {pod["metadata"]["name"]: pod for pod in json.loads(found)["items"]}

    def show_state(self) -> None:
        """Print the events and the pods' logs, which go with the namespace."""
        logs = (("logs", name, "--all-containers", "--prefix", "--tail=40") for name in self.pods())
        for arguments in (("get", "events", "--sort-by=lastTimestamp"), *logs):
            subprocess.run(self.command("kubectl", *arguments), stdout=sys.stderr)


@contextlib.contextmanager
def own_namespace() -> Iterator[Namespace]:
    """Make a namespace that admits only restricted pods, and delete it afterwards."""
    namespace = Namespace(f"ctrserve-check-{secrets.token_hex(3)}")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace.create(
        "Namespace", namespace.name, metadata={"name": namespace.name, "labels": labels}
    )
    try:
        namespace.run("kubectl", "wait", "--for=create", "serviceaccount/default", TIMEOUT)
        yield namespace
    except CheckFailed:
        namespace.show_state()
        raise
    finally:
        namespace.run("kubectl", "delete", "namespace", namespace.name, TIMEOUT)
