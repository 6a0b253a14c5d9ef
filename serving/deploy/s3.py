"""Reading a repository in S3-compatible storage."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from embedding_backend.base.errors import Error, InputError
from embedding_backend.base.files import atomic_write


@dataclass(frozen=True)
class FileInfo:
    """A file's size and time, by which an up-to-date copy is recognised."""

    size: int
    modified: int  # seconds since 1970


@dataclass(frozen=True)
class S3Folder:
    """A folder in an S3 bucket, as it was when listed."""

    filesystem: Any  # s3fs's
    url: str
    files: dict[str, FileInfo]  # by path within the folder

    def folders(self) -> dict[str, Self]:
        """Return the folders directly within this one, in order of name."""
        inside: dict[str, dict[str, FileInfo]] = {}
        for path, info in self.files.items():
            name, _, rest = path.partition("/")
            if rest:
                inside.setdefault(name, {})[rest] = info
        return {
            name: type(self)(self.filesystem, f"{self.url}/{name}", files)
            for name, files in sorted(inside.items())
        }

    def read(self, path: str) -> bytes:
        return bytes(self.filesystem.cat_file(f"{self.url}/{path}"))

    def download(self, path: str, folder: Path) -> str:
        """Download one file, whole or not at all, and return its SHA-256."""
        target, modified = folder / path, self.files[path].modified
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as temporary:
            self.filesystem.get_file(f"{self.url}/{path}", str(temporary))
            os.utime(temporary, (modified, modified))
        with target.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def is_copied(self, path: str, folder: Path) -> bool:
        """Whether the local `folder` has this file, with the same size and time."""
        try:
            status = (folder / path).stat()
        except FileNotFoundError:
            return False
        return FileInfo(status.st_size, int(status.st_mtime)) == self.files[path]


class S3Repository:
    """A model repository at s3://BUCKET/PREFIX.

    Credentials come from the standard AWS variables, files or workload identity.
    """

    def __init__(self, url: str, endpoint: str | None) -> None:
        if not re.fullmatch(r"s3://[^/]+(/.*)?", url):
            raise InputError(
                f"the repository must be s3://BUCKET or s3://BUCKET/PREFIX, not {url!r}"
            )
        try:
            import botocore.exceptions  # type: ignore[import-untyped]
            import s3fs
        except ImportError as error:
            raise Error("reading S3 needs the s3 extra: pip install '.[s3]'") from error
        self._url = url.rstrip("/")
        self._error_types = (OSError, ValueError, botocore.exceptions.BotoCoreError)
        self._filesystem = s3fs.S3FileSystem(
            endpoint_url=endpoint, skip_instance_cache=True, use_listings_cache=False
        )

    def listing(self) -> S3Folder:
        """List the repository's files, leaving out hidden ones and Python's caches."""
        prefix = f"{self._url.removeprefix('s3://')}/"
        try:
            self._filesystem.ls(self._url)  # unlike `find`, it fails where there is nothing
        except FileNotFoundError:
            raise InputError(f"{self._url}: there is no such bucket or folder") from None
        files = {}
        for key, entry in self._filesystem.find(self._url, detail=True).items():
            path = key.removeprefix(prefix)
            # Hidden names are work in progress. Leaving them out also keeps `..` from a local path.
            if all(part and part[0] != "." and part != "__pycache__" for part in path.split("/")):
                files[path] = FileInfo(entry["size"], int(entry["LastModified"].timestamp()))
        return S3Folder(self._filesystem, self._url, files)

    @contextlib.contextmanager
    def copying_to(self, folder: Path) -> Iterator[None]:
        """Turn what the network or the disk raises within the block into a one-line `Error`."""
        try:
            yield
        except Error:
            raise
        except self._error_types as error:
            raise Error(f"cannot copy {self._url} to {folder}: {error}") from error
