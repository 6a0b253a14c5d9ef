"""The sidecar's memory while it copies a large table, and downloads that are cut off."""

import contextlib
import filecmp
import hashlib
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from serving.deploy.mirror import Mirror
from tests.support.dlrm import Dlrm
from tests.support.folder_s3 import BUCKET, serve_folder
from tests.support.s3 import use_dummy_keys

pytestmark = pytest.mark.server

MIB = 1 << 20
SIDECAR_LIMIT = 512 * MIB  # in the chart
ROWS = "ads/1/tables/0.rows"


@pytest.fixture
def source(tmp_path, monkeypatch):
    use_dummy_keys(monkeypatch, tmp_path)
    Dlrm().publish(tmp_path / "source", "ads")
    yield tmp_path / "source"
    shutil.rmtree(tmp_path / "copy", ignore_errors=True)


def enlarge_rows(source, size):
    """Make the first table's file a sparse one of about `size` bytes, in which each MiB differs."""
    with (source / ROWS).open("w+b") as file:
        for start in range(0, size + 1, MIB):
            file.seek(start)
            file.write(b"%d" % start)
        size = file.tell()
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    manifest = source / "ads/1/manifest.json"
    content = json.loads(manifest.read_text())
    content["files"]["tables/0.rows"] = {"bytes": size, "sha256": digest}
    manifest.write_text(json.dumps(content))


@contextlib.contextmanager
def sidecar(endpoint, folder):
    command = ["-m", "serving.deploy.fetch", f"s3://{BUCKET}", folder, "--every=1"]
    with subprocess.Popen(
        [sys.executable, *command, f"--endpoint={endpoint}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
    assert process.returncode == 0


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10


def test_a_table_above_the_memory_limit_is_copied_through_cuts_in_half_of_it(source, tmp_path):
    enlarge_rows(source, SIDECAR_LIMIT + 64 * MIB)
    tries = Counter()

    def cut(key, start):
        tries[key, start] += 1
        if key == ROWS and start % (64 * MIB) == 0:
            return {1: "close", 2: "reset"}.get(tries[key, start])
        return None

    with serve_folder(source, cut) as endpoint, sidecar(endpoint, tmp_path / "copy") as process:
        assert process.stdout.readline().startswith(f"fetched s3://{BUCKET}/ads/1: ")
        assert peak_memory(process) < SIDECAR_LIMIT / 2
    assert filecmp.cmp(source / ROWS, tmp_path / "copy" / ROWS, shallow=False)
    # Only the parts that were cut off were read again.
    assert Counter(count for (key, _), count in tries.items() if key == ROWS) == {3: 10, 1: 63}


@pytest.mark.parametrize("ending", ["close", "reset"])
def test_the_sidecar_outlives_a_download_that_keeps_being_cut_off(source, tmp_path, ending):
    cuts = {ROWS: ending}
    with (
        serve_folder(source, lambda key, _: cuts.get(key)) as endpoint,
        sidecar(endpoint, tmp_path / "copy") as process,
    ):
        assert process.stdout.readline().startswith(f"warning: cannot copy s3://{BUCKET} to ")
        assert not (tmp_path / "copy/ads/1").exists()
        cuts.clear()
        assert process.stdout.readline().startswith(f"fetched s3://{BUCKET}/ads/1: ")
    assert filecmp.cmp(source / ROWS, tmp_path / "copy" / ROWS, shallow=False)


def test_a_delta_that_shrinks_after_the_listing_is_copied_on_the_next_pass(source, tmp_path):
    delta = "ads/1/deltas/1.delta"

    def shrink(key, _):
        if key == "ads/config.pbtxt" and (source / delta).exists():
            (source / delta).write_bytes(b"short")

    with serve_folder(source, shrink) as endpoint:
        mirror = Mirror(f"s3://{BUCKET}", tmp_path / "copy", endpoint)
        assert mirror.update() == []
        (source / delta).parent.mkdir(exist_ok=True)
        (source / delta).write_bytes(b"a longer delta")
        (fault,) = mirror.update()
        assert str(fault) == f"s3://{BUCKET}/{delta} changed while it was being copied"
        assert not (tmp_path / "copy" / delta).exists()
        assert mirror.update() == []
    assert (tmp_path / "copy" / delta).read_bytes() == b"short"
