"""Copying a repository from S3, against a real S3 server on loopback."""

import shutil
import socket
import subprocess
import sys

import pytest

from embedding_backend.base.errors import Error
from serving.deploy.mirror import Mirror
from tests.support.dlrm import Dlrm

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The model `ads`, in versions 8, 9 and 10."""
    repository = tmp_path_factory.mktemp("source")
    Dlrm(0).publish(repository, "ads").rename(repository / "ads/9")
    shutil.copytree(repository / "ads/9", repository / "ads/8")
    Dlrm(1).publish(repository, "ads")
    return repository


@pytest.fixture
def copy(bucket, source, tmp_path):
    bucket.upload(source, "repo")

    def run(prefix="/repo", **options):
        mirror = Mirror(bucket.url + prefix, tmp_path / "models", bucket.endpoint, **options)
        for fault in mirror.update():
            raise fault
        return tmp_path / "models"

    return run


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def names(folder):
    return sorted(entry.name for entry in folder.iterdir() if entry.name != ".fetched")


def test_the_two_newest_versions_are_copied_once(bucket, copy, source, capsys):
    bucket.write("repo/ads/10/__pycache__/model.pyc", b"stale")
    bucket.write("repo/.staging/1/manifest.json", b"{}")
    bucket.write("repo/notes/todo.txt", b"")
    bucket.write("repository/other/1/manifest.json", b"{}")
    models = copy("/repo/")
    assert names(models) == ["ads"]
    assert names(models / "ads") == ["10", "9", "config.pbtxt"]
    assert contents(models / "ads/10") == contents(source / "ads/10")
    assert (models / "ads/config.pbtxt").read_text() == (source / "ads/config.pbtxt").read_text()
    assert f"skipped {bucket.url}/repo/notes" in capsys.readouterr().out
    copy()
    assert "fetched" not in capsys.readouterr().out


def test_a_version_policy_brings_every_version(bucket, copy, source):
    config = (source / "ads/config.pbtxt").read_bytes()
    bucket.write("repo/ads/config.pbtxt", config + b"# version_policy { all {} }\n")
    assert names(copy() / "ads") == ["10", "9", "config.pbtxt"]
    bucket.write("repo/ads/config.pbtxt", config + b"version_policy { all {} }\n")
    assert names(copy() / "ads") == ["10", "8", "9", "config.pbtxt"]


@pytest.mark.parametrize("path", ["manifest.json", "model.py", "dense.onnx"])
def test_an_upload_in_progress_gives_way_to_the_version_before(bucket, copy, capsys, path):
    bucket.filesystem.rm(f"{bucket.url}/repo/ads/10/{path}")
    assert names(copy() / "ads") == ["8", "9", "config.pbtxt"]
    assert f"ads/10/{path} is missing" in capsys.readouterr().out


def test_a_model_with_no_complete_version_is_an_error(bucket, copy):
    for version in (8, 9, 10):
        bucket.write(f"repo/ads/{version}/dense.onnx", b"short")
    with pytest.raises(Error, match="model ads has no complete version"):
        copy()


def test_a_damaged_version_is_left_out_until_it_is_mended(bucket, copy, source, tmp_path, capsys):
    graph = (source / "ads/10/dense.onnx").read_bytes()
    bucket.write("repo/ads/10/dense.onnx", graph[::-1])
    assert names(copy() / "ads") == ["8", "9", "config.pbtxt"]
    assert "ads/10/dense.onnx is damaged: its checksum is wrong" in capsys.readouterr().out
    bucket.write("repo/ads/10/dense.onnx", graph)
    shutil.copytree(source / "ads", tmp_path / "models/ads/.10.partial")  # from a killed run
    assert contents(copy() / "ads/10") == contents(source / "ads/10")


def test_pins_and_deltas_follow_and_a_served_version_is_kept(bucket, copy, tmp_path, monkeypatch):
    def copied(served):
        (tmp_path / "models.json").write_text(f'{{"ads": [{served}]}}')
        return names(copy() / "ads")[:3]

    monkeypatch.setenv("CTRSERVE_STATUS_DIR", str(tmp_path))
    model = copy() / "ads"
    bucket.write("repo/ads/pinned", b"8\n")
    bucket.write("repo/ads/10/deltas/1.delta", b"one")
    assert copied(served=10) == ["10", "8", "config.pbtxt"]
    assert (model / "10/deltas/1.delta").read_bytes() == b"one"
    bucket.write("repo/ads/10/deltas/1.delta", b"mended")
    copied(served=10)
    assert (model / "10/deltas/1.delta").read_bytes() == b"mended"
    (tmp_path / "models.json").write_text("{}")  # The model is down.
    assert "10" in names(copy() / "ads")
    assert copied(served=8) == ["8", "config.pbtxt", "pinned"]
    bucket.filesystem.rm(f"{bucket.url}/repo/ads/pinned")
    assert copied(served=8) == ["10", "8", "9"]
    assert not (model / "pinned").exists()


def test_a_copy_without_tables_has_the_rest_and_older_versions(bucket, copy, source, capsys):
    whole = contents(source / "ads/10")
    rest = {path: content for path, content in whole.items() if path.parts[0] != "tables"}
    assert rest != whole
    # The S3 bucket need not have the tables either.
    bucket.filesystem.rm(f"{bucket.url}/repo/ads/9/tables", recursive=True)
    model = copy(tables=False) / "ads"
    assert names(model) == ["10", "8", "9", "config.pbtxt"]
    assert contents(model / "10") == rest
    capsys.readouterr()
    bucket.write("repo/ads/10/deltas/1.delta", b"one")
    bucket.write("repo/ads/8/dense.onnx", b"short")
    copy(tables=False)
    assert capsys.readouterr().out.splitlines() == [
        f"fetched {bucket.url}/repo/ads/10/deltas/1.delta",
        f"skipped a version: {bucket.url}/repo/ads/8/dense.onnx has 5 bytes and should have "
        f"{(source / 'ads/8/dense.onnx').stat().st_size:,}",
    ]
    assert whole.items() < contents(copy() / "ads/10").items()  # a whole copy fills the gaps


def test_only_the_named_models_and_versions_are_copied(bucket, copy, tmp_path):
    bucket.write("repo/broken/1/manifest.json", b"{}")
    assert names(copy(keep=1, only=["ads/8"]) / "ads") == ["8", "config.pbtxt"]
    assert names(copy(keep=1, only=["ads", "ads/8"]) / "ads") == ["10", "8", "config.pbtxt"]
    assert names(tmp_path / "models") == ["ads"]
    with pytest.raises(Error, match="holds no model 'add', only ads, broken"):
        copy(only=["add"])
    with pytest.raises(Error, match="ads has no version '7'"):
        copy(only=["ads/7"])


def test_a_model_that_was_not_copied_is_never_changed(copy, source, tmp_path):
    for name in ("ads", "mine"):
        shutil.copytree(source / "ads/8", tmp_path / "models" / name / "1")
    before = contents(tmp_path / "models")
    with pytest.raises(Error, match="was not copied from a bucket"):
        copy()
    assert contents(tmp_path / "models") == before


def test_a_wrong_address_says_what_is_there(bucket, copy, tmp_path):
    for prefix, message in [
        ("/repo/ads", "is a model; name its repository"),
        ("/rep", "no such bucket or folder"),
        ("-absent/repo", "no such bucket or folder"),
        ("", "holds no model"),
    ]:
        with pytest.raises(Error, match=message):
            copy(prefix)
    with pytest.raises(Error, match="must be s3://BUCKET"):
        Mirror("models/repo", tmp_path, bucket.endpoint)


def test_missing_credentials_are_named(bucket, copy, monkeypatch):
    for name in bucket.keys:
        monkeypatch.delenv(name)
    with pytest.raises(Error, match="Unable to locate credentials"):
        copy()


def test_an_unreachable_endpoint_is_one_line(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        command = ["-m", "serving.deploy.fetch", bucket.url, tmp_path, f"--endpoint={endpoint}"]
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"error: cannot copy {bucket.url}")
    assert endpoint in line
