"""Keep a copy of a model repository in S3-compatible storage: its versions, deltas and pins.

A bucket has no rename, so its newest version may be an upload in progress. A version counts only
once every file that its manifest lists is there at full size, and its checksums are right.
"""

import argparse
import json
import re
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from embedding_backend.base.errors import Error, FormatError, InputError
from embedding_backend.base.files import atomic_write, sync
from embedding_backend.store.history import DELTAS
from embedding_backend.store.manifest import MANIFEST, TABLES, read_manifest
from serving.deploy.bucket import Bucket, Remote, Stamp
from serving.protocol.status import served_versions, status_folder
from serving.repository.layout import BACKEND_FILE, CONFIG, PIN, models, versions

KEPT_VERSIONS = 2  # the newest, and one for the server to fall back on
# Without tables a version is small, and the newest ones may not be in the store yet.
KEPT_VERSIONS_WITHOUT_TABLES = 10

_MARK = ".fetched"  # in each model's folder; one without it is somebody's own, and is left alone
_PARALLEL_FILES = 8
_VERSION_POLICY = re.compile(rb"^[^#\n]*\bversion_policy\b", re.MULTILINE)
_Entry = TypeVar("_Entry")


class Copy:
    def __init__(
        self,
        url: str,
        repository: Path,
        endpoint: str | None = None,
        *,
        tables: bool = True,
        keep: int | None = None,
        only: Sequence[str] = (),
    ) -> None:
        """`keep` counts a model's newest versions; `only` holds NAME or NAME/<number>."""
        self._bucket, self._repository = Bucket(url, endpoint), repository
        self._tables = tables
        self._keep = keep or (KEPT_VERSIONS if tables else KEPT_VERSIONS_WITHOUT_TABLES)
        self._only: dict[str, set[str]] = {}  # version numbers; "" is the pinned or newest ones
        for path in only:
            name, _, number = path.partition("/")
            self._only.setdefault(name, set()).add(number)
        self._damaged: dict[str, tuple[dict[str, Stamp], FormatError]] = {}  # not fetched again
        self._said: set[str] = set()
        self._saying: set[str] = set()

    def update(self) -> list[Error]:
        """Make one pass. Returns what went wrong; one model's fault does not hold up another."""
        self._said, self._saying = self._saying, set()
        faults = []
        try:
            with self._bucket.copying_to(self._repository):
                found = self._models(self._bucket.listing())
                self._repository.mkdir(parents=True, exist_ok=True)
                for model in models(self._repository):
                    if model.name not in found and (model / _MARK).exists():
                        _remove(model)
        except Error as error:
            return [error]
        for name, remote in found.items():
            try:
                with self._bucket.copying_to(self._repository):
                    self._update_model(remote, self._repository / name)
            except Error as error:
                faults.append(error)
        return faults

    def say(self, line: str) -> None:
        """Print a line, unless it was true on the last pass too."""
        if line not in self._said:
            print(line, flush=True)
        self._saying.add(line)

    def _models(self, remote: Remote) -> dict[str, Remote]:
        if CONFIG in remote.files:
            raise InputError(f"{remote.url} is a model; name its repository, the folder above")
        found = {}
        for name, model in remote.folders().items():
            if any(MANIFEST in version.files for version in _versions(model).values()):
                found[name] = model
            else:
                self.say(f"skipped {model.url}: no version in it has a {MANIFEST}")
        if not found:
            raise InputError(f"{remote.url} holds no model (NAME/<number>/{MANIFEST})")
        if absent := sorted(self._only.keys() - found.keys()):
            raise InputError(f"{remote.url} holds no model {absent[0]!r}, only {', '.join(found)}")
        return {name: found[name] for name in self._only or found}

    def _update_model(self, model: Remote, target: Path) -> None:
        """In an order that never shows the server a version without its config, or its pin."""
        if CONFIG not in model.files:
            raise FormatError(f"{model.url}/{CONFIG} is missing")
        config, offered = model.read(CONFIG), _versions(model)
        if versions(target) and not (target / _MARK).exists():
            raise InputError(f"{target} was not copied from a bucket, so it is left as it is")
        target.mkdir(exist_ok=True)
        (target / _MARK).touch()
        _write(target / CONFIG, config)
        wanted = self._only.get(target.name, {""})
        kept = sorted(wanted - {""})
        for number in kept:
            if number not in offered:
                raise InputError(f"{model.url} has no version {number!r}")
            self._update_version(offered[number], target / number)
        if "" in wanted:
            kept += self._update_current(model, target, config)
        served = served_versions(status_folder())
        for version in versions(target):
            if version.name in kept:
                continue
            # While no server says what it serves, it may be about to load any of them.
            needed = served is None or int(version.name) in served.get(target.name, ())
            if needed and version.name in offered:
                _update_deltas(offered[version.name], version)
            else:
                _remove(version)

    def _update_current(self, model: Remote, target: Path, config: bytes) -> list[str]:
        """Copy the pinned version, or else the newest ones, and return their numbers."""
        offered = _versions(model)
        if PIN in model.files:
            pin = model.read(PIN)
            number = pin.decode(errors="replace").strip()
            if number not in offered:
                raise FormatError(f"{model.url}/{PIN} names version {number!r}, which is not there")
            self._update_version(offered[number], target / number)
            _write(target / PIN, pin)
            return [number]
        most = len(offered) if _VERSION_POLICY.search(config) else self._keep
        kept = self._update_newest(offered, target, most)
        (target / PIN).unlink(missing_ok=True)
        return kept

    def _update_newest(self, offered: dict[str, Remote], target: Path, most: int) -> list[str]:
        kept: list[str] = []
        faults = []
        for number, version in offered.items():
            if len(kept) == most:
                break
            try:
                self._update_version(version, target / number)
                kept.append(number)
            except FormatError as fault:
                faults.append(fault)
        if not kept:
            raise FormatError(f"model {target.name} has no complete version: {faults[0]}")
        for each in faults:
            self.say(f"skipped a version: {each}")
        return kept

    def _update_version(self, version: Remote, target: Path) -> None:
        if not self._tables:
            version = replace(version, files=_without_tables(version.files))
        manifest = _complete_manifest(version, tables=self._tables)
        same = (target / MANIFEST).is_file() and (target / MANIFEST).read_bytes() == manifest
        lacks_tables = TABLES.rstrip("/") in version.folders() and not (target / TABLES).is_dir()
        if same and not lacks_tables:
            _update_deltas(version, target)
            return
        files, fault = self._damaged.get(version.url, ({}, None))
        if fault and files == version.files:
            raise FormatError(str(fault))
        try:
            _fetch_version(version, target, tables=self._tables)
        except FormatError as error:
            self._damaged[version.url] = (version.files, error)
            raise


def _versions(model: Remote) -> dict[str, Remote]:
    """Newest first."""
    folders = model.folders()
    numbers = [name for name in folders if name.isascii() and name.isdigit()]
    return {name: folders[name] for name in sorted(numbers, key=int, reverse=True)}


def _without_tables(files: dict[str, _Entry]) -> dict[str, _Entry]:
    return {path: entry for path, entry in files.items() if not path.startswith(TABLES)}


def _complete_manifest(version: Remote, *, tables: bool) -> bytes:
    for path in (MANIFEST, BACKEND_FILE):
        if path not in version.files:
            raise FormatError(f"{version.url}/{path} is missing")
    manifest = version.read(MANIFEST)
    try:
        listed = json.loads(manifest)["files"]
        expected = {path: int(entry["bytes"]) for path, entry in listed.items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(f"{version.url}/{MANIFEST} is damaged: {error}") from error
    for path, size in (expected if tables else _without_tables(expected)).items():
        if path not in version.files:
            raise FormatError(f"{version.url}/{path} is missing")
        if (actual := version.files[path].size) != size:
            raise FormatError(f"{version.url}/{path} has {actual:,} bytes and should have {size:,}")
    return manifest


def _fetch_version(version: Remote, target: Path, *, tables: bool) -> None:
    temporary = target.with_name(f".{target.name}.partial")
    shutil.rmtree(temporary, ignore_errors=True)
    try:
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            copies = pool.map(lambda path: version.copy(path, temporary), version.files)
            digests = dict(zip(version.files, copies, strict=True))
        listed = read_manifest(temporary, tables=tables).files
        for path, entry in (listed if tables else _without_tables(listed)).items():
            if digests.get(path) != entry.sha256:
                raise FormatError(f"{version.url}/{path} is damaged: its checksum is wrong")
        if target.exists():  # its number was used again
            _remove(target)
        temporary.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    size = sum(stamp.size for stamp in version.files.values())
    print(f"fetched {version.url}: {size:,} bytes", flush=True)


def _update_deltas(version: Remote, target: Path) -> None:
    """The server checks each delta, and reports one that is damaged or missing."""
    paths = {path for path in version.files if path.startswith(f"{DELTAS}/")}
    for path in sorted(paths, key=lambda path: (len(path), path)):  # by number
        if not version.is_copied(path, target):
            version.copy(path, target)
            print(f"fetched {version.url}/{path}", flush=True)
    for local in (target / DELTAS).glob("*"):
        if local.is_file() and f"{DELTAS}/{local.name}" not in paths:
            local.unlink()


def _write(path: Path, content: bytes) -> None:
    """Only if it differs: the server takes a new config as a reason to retry a failed version."""
    if not path.is_file() or path.read_bytes() != content:
        with atomic_write(path) as temporary:
            temporary.write_bytes(content)


def _remove(folder: Path) -> None:
    hidden = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    shutil.rmtree(folder.rename(hidden))
    print(f"removed {folder}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m serving.deploy.fetch", description=__doc__)
    parser.add_argument("url", metavar="s3://BUCKET/PREFIX")
    parser.add_argument("repository", type=Path, metavar="REPO")
    parser.add_argument("--endpoint", metavar="URL", help="for storage other than Amazon's")
    parser.add_argument(
        "--every", type=int, metavar="SECONDS", help="keep following, and only log what fails"
    )
    parser.add_argument(
        "--no-tables", action="store_true", help="leave out the rows, for a server with a store"
    )
    parser.add_argument(
        "--keep",
        type=int,
        metavar="N",
        help=f"how many of each model's newest versions to copy (default: {KEPT_VERSIONS}, "
        f"or {KEPT_VERSIONS_WITHOUT_TABLES} with --no-tables)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME[/NUMBER]",
        help="copy just this model or version; may be repeated",
    )
    arguments = parser.parse_args()
    for flag, count in (("--every", arguments.every), ("--keep", arguments.keep)):
        if count is not None and count < 1:
            parser.error(f"{flag} must be 1 or more")
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if arguments.every else 143))
    try:
        copy = Copy(
            arguments.url,
            arguments.repository,
            arguments.endpoint,
            tables=not arguments.no_tables,
            keep=arguments.keep,
            only=arguments.only,
        )
        while arguments.every:
            for fault in copy.update():
                copy.say(f"warning: {fault}")
            time.sleep(arguments.every)
        if faults := copy.update():
            raise faults[0]
    except Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
