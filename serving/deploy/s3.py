"""Reading a repository in S3-compatible storage."""

import contextlib
import hashlib
import os
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from embedding_backend.base.errors import Error, InputError
from embedding_backend.base.files import atomic_write

# Files are read in parts, so that neither the memory used nor the work lost to a broken connection
# grows with a file's size.
_PART_BYTES = 8 << 20
_PARALLEL_PARTS = 8
_PARTS_PER_FLUSH = 8


@dataclass(frozen=True)
class FileInfo:
    """A file's size and time, by which an up-to-date copy is recognised."""

    size: int
    modified: int  # seconds since 1970

    @property
    def part_starts(self) -> range:
        return range(0, self.size, _PART_BYTES)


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

    def download(self, paths: Sequence[str], folder: Path) -> dict[str, str]:
        """Download files in order, each whole or not at all, and return their SHA-256 digests.

        A file that is replaced meanwhile may get parts of both contents, so use none unchecked.
        A version's manifest has its files' checksums, and a delta ends with its own.
        """
        digests = {}
        with contextlib.closing(self._parts(paths)) as parts:
            for path in paths:
                info, target = self.files[path], folder / path
                target.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(target) as temporary:
                    digests[path] = _write(temporary, islice(parts, len(info.part_starts)))
                    os.utime(temporary, (info.modified, info.modified))
        return digests

    def _parts(self, paths: Sequence[str]) -> Generator[bytes, None, None]:
        """Yield the files' parts in order, while the next few are being read."""
        ahead: deque[Future[bytes]] = deque()
        with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
            for path in paths:
                for start in self.files[path].part_starts:
                    ahead.append(pool.submit(self._read_part, path, start))
                    if len(ahead) == _PARALLEL_PARTS:
                        yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _read_part(self, path: str, start: int) -> bytes:
        """Read one part of a file. s3fs tries five times if the reply is cut off or stalls."""
        url, end = f"{self.url}/{path}", min(start + _PART_BYTES, self.files[path].size)
        part: bytes = self.filesystem.cat_file(url, start=start, end=end)
        if len(part) != end - start:
            raise Error(f"{url} changed while it was being copied")
        return part

    def is_copied(self, path: str, folder: Path) -> bool:
        """Whether the local `folder` has this file, with the same size and time."""
        try:
            status = (folder / path).stat()
        except FileNotFoundError:
            return False
        return FileInfo(status.st_size, int(status.st_mtime)) == self.files[path]


def _write(path: Path, parts: Iterable[bytes]) -> str:
    """Write a file and return its SHA-256, leaving little of it in the page cache.

    Cached pages count against a container's memory limit, and cannot be freed until written out.
    """
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for count, part in enumerate(parts, 1):
            digest.update(part)
            file.write(part)
            if count % _PARTS_PER_FLUSH == 0:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return digest.hexdigest()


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
        self._error_types = (
            OSError,
            ValueError,
            botocore.exceptions.BotoCoreError,
            *s3fs.core.S3_RETRYABLE_ERRORS,  # which s3fs raises as they are after its last try
        )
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
