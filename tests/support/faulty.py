"""The real backend, which misbehaves while a file of the right name is in a folder."""

import contextlib
import hashlib

from embedding_backend.store.manifest import FileEntry, read_manifest, write_manifest

BACKEND = """
import pathlib, time
from serving.server import model

GATE = pathlib.Path({gate!r})

class TritonPythonModel(model.TritonPythonModel):
    def _load(self, args):
        while (GATE / "shut load").exists():
            (GATE / "reached").touch()
            time.sleep(0.02)
        super()._load(args)

    def _prepare(self, request):
        if (GATE / "slow").exists():
            time.sleep(0.02)
        while (GATE / "shut").exists():
            (GATE / "reached").touch()
            time.sleep(0.02)
        if (GATE / "raise").exists():
            raise RuntimeError((GATE / "raise").read_text())
        return super()._prepare(request)
"""


def make_faulty(version, gate):
    """Replace a version's backend with one that looks for faults in the folder `gate`."""
    manifest, backend = read_manifest(version), BACKEND.format(gate=str(gate)).encode()
    (version / "model.py").write_bytes(backend)
    manifest.files["model.py"] = FileEntry(len(backend), hashlib.sha256(backend).hexdigest())
    write_manifest(version, manifest)


@contextlib.contextmanager
def fault(gate, name, text=""):
    """Make the backend misbehave within the block.

    "slow" delays each request, "shut" holds it until the block ends, and "raise" raises `text`.
    "shut load" holds a backend that is loading.
    """
    (gate / "reached").unlink(missing_ok=True)
    (gate / name).write_text(text)
    try:
        yield
    finally:
        (gate / name).unlink()
