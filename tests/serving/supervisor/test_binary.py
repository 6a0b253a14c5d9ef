"""Flags that only a newer Triton knows."""

import subprocess

from serving.supervisor.binary import TritonCommand, find_triton, newer_flags

NEWER_HELP = """\
  --http-max-input-size <integer>
\tMaximum allowed HTTP request input size in bytes.
  --allow-client-shm <boolean>
"""


def test_a_newer_triton_gets_shared_memory_only_if_someone_may_use_it():
    newer = TritonCommand(["/bin/sh", "-c", f"echo '{NEWER_HELP}' >&2; exit 1"], {}, bundled=False)
    size = "--http-max-input-size=2147483647"
    assert newer_flags(newer, client_shared_memory=False) == [size]
    assert newer_flags(newer, client_shared_memory=True) == [size, "--allow-client-shm=true"]


def test_the_wheels_triton_lists_its_flags_in_that_form_and_gets_neither(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    triton = find_triton(tmp_path)
    done = subprocess.run([*triton.command, "--help"], env=triton.environment, capture_output=True)
    assert b"\n  --http-thread-count <integer>\n" in done.stderr
    assert newer_flags(triton, client_shared_memory=True) == []
