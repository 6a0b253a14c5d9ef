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
class Stamp:
    size: int
    modified: int  # seconds since 1970


@dataclass(frozen=True)
class Remote:
    """A folder in the bucket, as it was when listed."""

    store: Any
    url: str
    files: dict[str, Stamp]  # by path within the folder

    def folders(self) -> dict[str, Self]:
        inside: dict[str, dict[str, Stamp]] = {}
        for path, stamp in self.files.items():
            name, _, rest = path.partition("/")
            if rest:
                inside.setdefault(name, {})[rest] = stamp
        return {
            name: type(self)(self.store, f"{self.url}/{name}", files)
            for name, files in sorted(inside.items())
        }

    def read(self, path: str) -> bytes:
        return bytes(self.store.cat_file(f"{self.url}/{path}"))

    def copy(self, path: str, folder: Path) -> str:
        """Download one file, whole or not at all, and return its SHA-256."""
        target, modified = folder / path, self.files[path].modified
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as temporary:
            self.store.get_file(f"{self.url}/{path}", str(temporary))
            os.utime(temporary, (modified, modified))
        with target.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def is_copied(self, path: str, folder: Path) -> bool:
        try:
            status = (folder / path).stat()
        except FileNotFoundError:
            return False
        return Stamp(status.st_size, int(status.st_mtime)) == self.files[path]


class Bucket:
    """Credentials come from the usual AWS variables, files or workload identity."""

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
        self._faults = (OSError, ValueError, botocore.exceptions.BotoCoreError)
        self._store = s3fs.S3FileSystem(
            endpoint_url=endpoint, skip_instance_cache=True, use_listings_cache=False
        )

    def listing(self) -> Remote:
        prefix = f"{self._url.removeprefix('s3://')}/"
        try:
            self._store.ls(self._url)  # unlike `find`, it fails where there is nothing
        except FileNotFoundError:
            raise InputError(f"{self._url}: there is no such bucket or folder") from None
        files = {}
        for key, entry in self._store.find(self._url, detail=True).items():
            path = key.removeprefix(prefix)
            # Hidden names are work in progress. Leaving them out also keeps `..` from a local path.
            if all(part and part[0] != "." and part != "__pycache__" for part in path.split("/")):
                files[path] = Stamp(entry["size"], int(entry["LastModified"].timestamp()))
        return Remote(self._store, self._url, files)

    @contextlib.contextmanager
    def copying_to(self, folder: Path) -> Iterator[None]:
        """Turns what the network or the disk raises into one line."""
        try:
            yield
        except Error:
            raise
        except self._faults as error:
            raise Error(f"cannot copy {self._url} to {folder}: {error}") from error
