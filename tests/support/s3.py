"""Fixtures for an S3 server on loopback."""

import itertools
import os
from dataclasses import dataclass

import pytest
import s3fs
from moto.server import ThreadedMotoServer

KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}
_numbers = itertools.count()


@dataclass(frozen=True)
class S3Bucket:
    """A bucket on the local S3 server, and the credentials that reach it."""

    filesystem: s3fs.S3FileSystem
    endpoint: str
    url: str
    keys: dict

    def upload(self, folder, prefix):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.filesystem.pipe(
            {f"{self.url}/{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in files}
        )

    def write(self, path, content):
        self.filesystem.pipe_file(f"{self.url}/{path}", content)


def use_dummy_keys(monkeypatch, tmp_path):
    """Put the developer's own AWS settings, and any metadata service, out of reach."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    nowhere = str(tmp_path / "absent")
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": nowhere,
        "AWS_SHARED_CREDENTIALS_FILE": nowhere,
    }
    for name, value in (KEYS | settings).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch, tmp_path):
    """An empty bucket on a local S3 server."""
    use_dummy_keys(monkeypatch, tmp_path)
    filesystem = s3fs.S3FileSystem(endpoint_url=s3_endpoint, skip_instance_cache=True)
    url = f"s3://bucket-{next(_numbers)}"
    filesystem.mkdir(url)
    return S3Bucket(filesystem, s3_endpoint, url, KEYS)
