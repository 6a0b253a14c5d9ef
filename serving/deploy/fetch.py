"""Copy a model repository from S3-compatible storage, checking it against its manifests.

A bucket has no rename, so its newest version may be an upload in progress. A version counts only
once every file that its manifest lists is there at full size.
"""

import argparse
import hashlib
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from embedding_backend.errors import Error, FormatError, InputError
from embedding_backend.files import sync, written_aside
from embedding_backend.store.manifest import MANIFEST, read_manifest
from serving.model_folder import BACKEND_FILE, CONFIG

_PARALLEL_FILES = 8
# Without a policy Triton serves only the newest version, so the others need no disk.
_VERSION_POLICY = re.compile(rb"^[^#\n]*\bversion_policy\b", re.MULTILINE)


@dataclass(frozen=True)
class Remote:
    """A folder in the bucket, as it was when listed."""

    store: Any
    url: str
    sizes: dict[str, int]  # by path within the folder

    def folders(self) -> dict[str, Self]:
        inside: dict[str, dict[str, int]] = {}
        for path, size in self.sizes.items():
            name, _, rest = path.partition("/")
            if rest:
                inside.setdefault(name, {})[rest] = size
        return {
            name: type(self)(self.store, f"{self.url}/{name}", sizes)
            for name, sizes in sorted(inside.items())
        }

    def read(self, path: str) -> bytes:
        return bytes(self.store.cat_file(f"{self.url}/{path}"))

    def copy(self, path: str, folder: Path) -> str:
        """Download one file, and return its SHA-256."""
        target = folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        self.store.get_file(f"{self.url}/{path}", str(target))
        sync(target)
        with target.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def fetch(url: str, repository: Path, endpoint: str | None = None) -> None:
    """Credentials come from the usual AWS variables, files or workload identity."""
    if not re.fullmatch(r"s3://[^/]+(/.*)?", url):
        raise InputError(f"the repository must be s3://BUCKET or s3://BUCKET/PREFIX, not {url!r}")
    try:
        import botocore.exceptions  # type: ignore[import-untyped]
        import s3fs
    except ImportError as error:
        raise Error("reading S3 needs the s3 extra: pip install '.[s3]'") from error
    try:
        store = s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True)
        _fetch_repository(_listing(store, url.rstrip("/")), repository)
    except Error:
        raise
    except (OSError, ValueError, botocore.exceptions.BotoCoreError) as error:
        raise Error(f"cannot copy {url} to {repository}: {error}") from error


def _listing(store: Any, url: str) -> Remote:
    prefix = f"{url.removeprefix('s3://')}/"
    try:
        store.ls(url)  # unlike `find`, it fails where there is nothing
    except FileNotFoundError:
        raise InputError(f"{url}: there is no such bucket or folder") from None
    sizes = {}
    for key, entry in store.find(url, detail=True).items():
        path = key.removeprefix(prefix)
        # Hidden names are work in progress. Leaving them out also keeps `..` from a local path.
        parts = path.split("/")
        if all(part and part[0] != "." and part != "__pycache__" for part in parts):
            sizes[path] = entry["size"]
    return Remote(store, url, sizes)


def _fetch_repository(remote: Remote, repository: Path) -> None:
    if CONFIG in remote.sizes:
        raise InputError(f"{remote.url} is a model; name its repository, the folder above")
    fetched = False
    for name, model in remote.folders().items():
        if any(MANIFEST in version.sizes for version in _versions(model).values()):
            _fetch_model(model, repository / name)
            fetched = True
        else:
            print(f"skipped {model.url}: no version in it has a {MANIFEST}")
    if not fetched:
        raise InputError(f"{remote.url} holds no model (NAME/<number>/{MANIFEST})")


def _versions(model: Remote) -> dict[str, Remote]:
    """Newest first."""
    folders = model.folders()
    numbers = [name for name in folders if name.isascii() and name.isdigit()]
    return {name: folders[name] for name in sorted(numbers, key=int, reverse=True)}


def _fetch_model(model: Remote, target: Path) -> None:
    if CONFIG not in model.sizes:
        raise FormatError(f"{model.url}/{CONFIG} is missing")
    config = model.read(CONFIG)
    fetched = False
    for number, version in _versions(model).items():
        if lack := _lack(version):
            print(f"skipped {version.url}, which is incomplete: {lack}")
            continue
        _fetch_version(version, target / number)
        fetched = True
        if not _VERSION_POLICY.search(config):
            break
    if not fetched:
        raise FormatError(f"{model.url} has no complete version")
    with written_aside(target / CONFIG) as aside:
        aside.write_bytes(config)


def _lack(version: Remote) -> str | None:
    for path in (MANIFEST, BACKEND_FILE):
        if path not in version.sizes:
            return f"{path} is missing"
    try:
        listed = json.loads(version.read(MANIFEST))["files"]
        expected = {path: int(entry["bytes"]) for path, entry in listed.items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(f"{version.url}/{MANIFEST} is damaged: {error}") from error
    for path, size in expected.items():
        if path not in version.sizes:
            return f"{path} is missing"
        if version.sizes[path] != size:
            return f"{path} has {version.sizes[path]:,} bytes and should have {size:,}"
    return None


def _fetch_version(version: Remote, target: Path) -> None:
    if target.exists():  # an init container may run again in the same pod
        print(f"kept {target}")
        return
    aside = target.with_name(f".{target.name}.partial")
    shutil.rmtree(aside, ignore_errors=True)
    try:
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            copies = pool.map(lambda path: version.copy(path, aside), version.sizes)
            digests = dict(zip(version.sizes, copies, strict=True))
        for path, entry in read_manifest(aside).files.items():
            if digests.get(path) != entry.sha256:
                raise FormatError(f"{version.url}/{path} is damaged: its checksum is wrong")
        aside.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
    print(f"fetched {version.url}: {sum(version.sizes.values()):,} bytes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m serving.deploy.fetch", description=__doc__)
    parser.add_argument("url", metavar="s3://BUCKET/PREFIX")
    parser.add_argument("repository", type=Path, metavar="REPO")
    parser.add_argument("--endpoint", metavar="URL", help="for storage other than Amazon's")
    arguments = parser.parse_args()
    try:
        fetch(arguments.url, arguments.repository, arguments.endpoint)
    except Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
